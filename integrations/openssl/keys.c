/* Key management. Whatever is public is left to an ordinary key, and the rest is never exported. */
#include "provider.h"

#define PRIVATE OSSL_KEYMGMT_SELECT_PRIVATE_KEY
#define PUBLIC OSSL_KEYMGMT_SELECT_PUBLIC_KEY
#define PAIR OSSL_KEYMGMT_SELECT_KEYPAIR

struct key *new_key(const char *type) {
    struct key *key = calloc(1, sizeof *key);
    if (key)
        key->type = type;
    return key;
}

void free_key(struct key *key) {
    if (key) {
        release_secret(key->secret);
        EVP_PKEY_free(key->known);
    }
    free(key);
}

/* A reference is the address of a key that the decoder has made, and gives up. */
static void *load(struct key **reference, size_t size) {
    struct key *key = size == sizeof key ? *reference : NULL;
    if (key)
        *reference = NULL;
    return key;
}

static int holds_private(const OSSL_PARAM params[], void *unused) {
    (void)unused;
    return OSSL_PARAM_locate_const(params, OSSL_PKEY_PARAM_PRIV_KEY) || OSSL_PARAM_locate_const(params, OSSL_PKEY_PARAM_RSA_D);
}

static int holds_public(const OSSL_PARAM params[], void *unused) {
    (void)unused;
    return OSSL_PARAM_locate_const(params, OSSL_PKEY_PARAM_PUB_KEY) || OSSL_PARAM_locate_const(params, OSSL_PKEY_PARAM_RSA_N);
}

/* A key that came from the host's own memory may have a private half in `known`. */
static int has(const struct key *key, int selection) {
    if (!key || !key->known)
        return key && !selection;
    return key->secret || ((!(selection & PRIVATE) || EVP_PKEY_export(key->known, EVP_PKEY_KEYPAIR, holds_private, NULL)) &&
                           (!(selection & PUBLIC) || EVP_PKEY_export(key->known, EVP_PKEY_PUBLIC_KEY, holds_public, NULL)));
}

static int import(struct key *key, int selection, OSSL_PARAM params[]) {
    if (key->secret)
        return refuse("cannot change the key", "its private half would no longer match");
    EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(public_context, key->type, NULL);
    int is_made = maker && EVP_PKEY_fromdata_init(maker) > 0 && EVP_PKEY_fromdata(maker, &key->known, selection, params) > 0;
    EVP_PKEY_CTX_free(maker);
    return is_made;
}

/* Refusing is also what makes OpenSSL turn to this provider's operations, so it raises no error. */
static int export(const struct key *key, int selection, OSSL_CALLBACK *callback, void *context) {
    return key->known && !(key->secret && selection & PRIVATE) &&
           EVP_PKEY_export(key->known, selection, callback, context);
}

static const OSSL_PARAM *parts_of(const char *type, int selection) {
    EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(public_context, type, NULL);
    const OSSL_PARAM *parts = maker ? EVP_PKEY_fromdata_settable(maker, selection) : NULL;
    EVP_PKEY_CTX_free(maker);
    return parts;
}

static int get_params(const struct key *key, OSSL_PARAM params[]) {
    return !key->known || EVP_PKEY_get_params(key->known, params);
}

static int set_params(struct key *key, OSSL_PARAM params[]) {
    /* The others say only how the public half is written or checked. */
    static const char *const of_private_half[] = {OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY, OSSL_PKEY_PARAM_USE_COFACTOR_ECDH};
    if (!params || !params->key)
        return 1;
    for (size_t index = 0; key->secret && index < sizeof of_private_half / sizeof *of_private_half; index++)
        if (OSSL_PARAM_locate(params, of_private_half[index]))
            return refuse(of_private_half[index], "it cannot be changed in a key that a private domain holds");
    return key->known && (!key->secret || accept_params(params, EVP_PKEY_settable_params(key->known))) &&
           EVP_PKEY_set_params(key->known, params);
}

/* A key with a secret is only ever made with halves that match, so the public ones tell. */
static int match(const struct key *a, const struct key *b, int selection) {
    return a->known && b->known && (selection & PAIR ? EVP_PKEY_eq : EVP_PKEY_parameters_eq)(a->known, b->known) == 1;
}

static int validate(const struct key *key, int selection, int depth) {
    if (!key->known)
        return 0;
    if (key->secret && selection & PRIVATE)
        return ask(key, &(struct job){.request = selection & PUBLIC ? CHECK_PAIR : CHECK_PRIVATE});
    bool is_quick = depth == OSSL_KEYMGMT_VALIDATE_QUICK_CHECK;
    int (*check)(EVP_PKEY_CTX *) = is_quick ? EVP_PKEY_param_check_quick : EVP_PKEY_param_check;
    if (selection & PRIVATE)
        check = selection & PUBLIC ? EVP_PKEY_pairwise_check : EVP_PKEY_private_check;
    else if (selection & PUBLIC)
        check = is_quick ? EVP_PKEY_public_check_quick : EVP_PKEY_public_check;
    EVP_PKEY_CTX *checker = EVP_PKEY_CTX_new_from_pkey(public_context, key->known, NULL);
    int is_valid = checker && check(checker) > 0;
    EVP_PKEY_CTX_free(checker);
    return is_valid;
}

static void *duplicate(const struct key *from, int selection) {
    struct key *key = new_key(from->type);
    if (!key || !from->known)
        return key;
    key->is_for_handshake = from->is_for_handshake;
    key->known = selection & PAIR ? EVP_PKEY_dup(from->known) : EVP_PKEY_new();
    if (!key->known || (!(selection & PAIR) && EVP_PKEY_copy_parameters(key->known, from->known) <= 0))
        return free_key(key), NULL;
    if (selection & PRIVATE && (key->secret = from->secret))
        key->secret->references++;
    return key;
}

/* OpenSSL passes the provider's context to each of these, and none needs it. */
#define KEYS(table, type, ...)                                                                     \
    static void *table##_new(void) { return new_key(type); }                                       \
    static const OSSL_PARAM *table##_parts(int selection) { return parts_of(type, selection); }    \
    static const OSSL_PARAM *table##_gettable(void) { return DEFAULT_LIST(KEYMGMT, type, gettable_params); } \
    static const OSSL_PARAM *table##_settable(void) { return DEFAULT_LIST(KEYMGMT, type, settable_params); } \
    const OSSL_DISPATCH table[] = {                                                                \
        ENTRY(KEYMGMT_NEW, table##_new),         ENTRY(KEYMGMT_FREE, free_key),                    \
        ENTRY(KEYMGMT_LOAD, load),               ENTRY(KEYMGMT_DUP, duplicate),                    \
        ENTRY(KEYMGMT_HAS, has),                 ENTRY(KEYMGMT_MATCH, match),                      \
        ENTRY(KEYMGMT_IMPORT, import),           ENTRY(KEYMGMT_IMPORT_TYPES, table##_parts),       \
        ENTRY(KEYMGMT_EXPORT, export),           ENTRY(KEYMGMT_EXPORT_TYPES, table##_parts),       \
        ENTRY(KEYMGMT_GET_PARAMS, get_params),   ENTRY(KEYMGMT_GETTABLE_PARAMS, table##_gettable), \
        ENTRY(KEYMGMT_SET_PARAMS, set_params),   ENTRY(KEYMGMT_SETTABLE_PARAMS, table##_settable), \
        ENTRY(KEYMGMT_VALIDATE, validate),       __VA_ARGS__ __VA_OPT__(, ) {0},                   \
    }

#define GENERATING(start, settable)                                                                \
    ENTRY(KEYMGMT_GEN_INIT, start), ENTRY(KEYMGMT_GEN_SET_TEMPLATE, take_template),                \
        ENTRY(KEYMGMT_GEN_SET_PARAMS, set_generator), ENTRY(KEYMGMT_GEN_SETTABLE_PARAMS, settable), \
        ENTRY(KEYMGMT_GEN, generate), ENTRY(KEYMGMT_GEN_CLEANUP, free_generator)

static void *start_ec(void *provider, int selection, const OSSL_PARAM params[]) {
    return (void)provider, start_generating("EC", selection, params);
}

static void *start_x25519(void *provider, int selection, const OSSL_PARAM params[]) {
    return (void)provider, start_generating("X25519", selection, params);
}

static const OSSL_PARAM *ec_settings(void) { return DEFAULT_LIST(KEYMGMT, "EC", gen_settable_params); }
static const OSSL_PARAM *x25519_settings(void) { return DEFAULT_LIST(KEYMGMT, "X25519", gen_settable_params); }

static const char *ec_operation(int operation) {
    return operation == OSSL_OP_KEYEXCH ? "ECDH" : operation == OSSL_OP_SIGNATURE ? "ECDSA" : NULL;
}

static const char *rsa_operation(void) { return "RSA"; }

KEYS(rsa_keys, "RSA");
KEYS(rsa_pss_keys, "RSA-PSS", ENTRY(KEYMGMT_QUERY_OPERATION_NAME, rsa_operation));
KEYS(ed25519_keys, "ED25519");
KEYS(x25519_keys, "X25519", GENERATING(start_x25519, x25519_settings));
KEYS(ec_keys, "EC", GENERATING(start_ec, ec_settings), ENTRY(KEYMGMT_QUERY_OPERATION_NAME, ec_operation));
