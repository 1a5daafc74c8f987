/* Signing, in a private domain, and verifying, which the mirror does. */
#include "provider.h"

struct signer {
    struct operation base;
    /* The digest context, which owns the mirror unless the caller makes the digest. */
    EVP_MD_CTX *whole;
    /* Of what is to be signed. NULL for Ed25519, which signs the message itself. */
    EVP_MD_CTX *digest;
    bool is_verifying;
};

static struct signer *new_signer(const OSSL_PARAM *settable) {
    struct signer *signer = calloc(1, sizeof *signer);
    if (signer)
        signer->base.settable = settable;
    return signer;
}

static void drop_mirror(struct signer *signer) {
    if (!signer->whole)
        EVP_PKEY_CTX_free(signer->base.mirror);
    EVP_MD_CTX_free(signer->whole), EVP_MD_CTX_free(signer->digest);
    signer->base.mirror = NULL, signer->whole = signer->digest = NULL;
}

static void free_signer(struct signer *signer) {
    if (signer)
        drop_mirror(signer), clear_operation(&signer->base);
    free(signer);
}

static bool copy_digest(EVP_MD_CTX **to, const EVP_MD_CTX *from) {
    return !from || ((*to = EVP_MD_CTX_new()) && EVP_MD_CTX_copy_ex(*to, from));
}

static void *duplicate_signer(const struct signer *from) {
    struct signer *signer = new_signer(NULL);
    if (!signer || !copy_operation(&signer->base, &from->base) || !copy_digest(&signer->whole, from->whole) ||
        !copy_digest(&signer->digest, from->digest))
        return free_signer(signer), NULL;
    signer->is_verifying = from->is_verifying;
    if (from->base.mirror && !(signer->base.mirror = signer->whole ? EVP_MD_CTX_get_pkey_ctx(signer->whole)
                                                                   : EVP_PKEY_CTX_dup(from->base.mirror)))
        return free_signer(signer), NULL;
    return signer;
}

/* Starts a signature. With no key, it uses the signer's previous key. */
static int restart(struct signer *signer, const struct key *key, bool is_verifying) {
    drop_mirror(signer);
    signer->is_verifying = is_verifying;
    if (key && !use_key(&signer->base, key))
        return 0;
    /* The default provider keeps a context's settings, except for RSA's padding. */
    if (signer->base.key.known && (key || !strncmp(signer->base.key.type, "RSA", 3)))
        OSSL_PARAM_free(signer->base.settings), signer->base.settings = NULL;
    return signer->base.key.known != NULL;
}

static int apply_settings(struct signer *signer, const OSSL_PARAM params[]) {
    const OSSL_PARAM *kept = signer->base.settings;
    return (!kept || EVP_PKEY_CTX_set_params(signer->base.mirror, kept) > 0) && set_settings(&signer->base, params);
}

static int start_on_digest(struct signer *signer, const struct key *key, const OSSL_PARAM params[], int (*start)(EVP_PKEY_CTX *)) {
    return restart(signer, key, start != EVP_PKEY_sign_init) &&
           (signer->base.mirror = EVP_PKEY_CTX_new_from_pkey(public_context, signer->base.key.known, NULL)) &&
           start(signer->base.mirror) > 0 && apply_settings(signer, params);
}

static int start_on_message(struct signer *signer, const char *digest, const struct key *key, const OSSL_PARAM params[],
                            bool is_verifying) {
    EVP_PKEY_CTX *mirror;
    if (!restart(signer, key, is_verifying) || !(signer->whole = EVP_MD_CTX_new()) ||
        (is_verifying ? EVP_DigestVerifyInit_ex : EVP_DigestSignInit_ex)(
            signer->whole, &mirror, digest && *digest ? digest : NULL, public_context, NULL, signer->base.key.known, NULL) <= 0)
        return 0;
    signer->base.mirror = mirror;
    if (!apply_settings(signer, params))
        return 0;
    if (is_verifying || !strcmp(signer->base.key.type, "ED25519"))
        return 1;
    const EVP_MD *method = EVP_MD_CTX_get0_md(signer->whole);
    return method && (signer->digest = EVP_MD_CTX_new()) && EVP_DigestInit_ex2(signer->digest, method, NULL) &&
           add_settings(&signer->base.settings, (OSSL_PARAM[]){
               OSSL_PARAM_construct_utf8_string(OSSL_SIGNATURE_PARAM_DIGEST, (char *)EVP_MD_get0_name(method), 0),
               OSSL_PARAM_END});
}

static int start_signing_digest(struct signer *signer, const struct key *key, const OSSL_PARAM params[]) {
    return start_on_digest(signer, key, params, EVP_PKEY_sign_init);
}

static int start_verifying_digest(struct signer *signer, const struct key *key, const OSSL_PARAM params[]) {
    return start_on_digest(signer, key, params, EVP_PKEY_verify_init);
}

static int start_recovering(struct signer *signer, const struct key *key, const OSSL_PARAM params[]) {
    return start_on_digest(signer, key, params, EVP_PKEY_verify_recover_init);
}

static int start_signing(struct signer *signer, const char *digest, const struct key *key, const OSSL_PARAM params[]) {
    return start_on_message(signer, digest, key, params, false);
}

static int start_verifying(struct signer *signer, const char *digest, const struct key *key, const OSSL_PARAM params[]) {
    return start_on_message(signer, digest, key, params, true);
}

static int ask_to_sign(struct signer *signer, enum request request, unsigned char *signature, size_t *length, size_t room,
                       const unsigned char *input, size_t input_length) {
    if (!signature)
        return *length = (size_t)EVP_PKEY_get_size(signer->base.key.known), 1;
    struct job job = {request, signer->base.settings, input, input_length, signature, room, false};
    return ask(&signer->base.key, &job) && (*length = job.result_length, 1);
}

static int sign_digest(struct signer *signer, unsigned char *signature, size_t *length, size_t room,
                       const unsigned char *digest, size_t digest_length) {
    return ask_to_sign(signer, SIGN_DIGEST, signature, length, room, digest, digest_length);
}

static int add_to_message(struct signer *signer, const unsigned char *bytes, size_t length) {
    if (signer->is_verifying)
        return EVP_DigestVerifyUpdate(signer->whole, bytes, length);
    return signer->digest ? EVP_DigestUpdate(signer->digest, bytes, length)
                          : refuse("cannot sign in pieces", "Ed25519 takes the whole message at once");
}

static int finish_signing(struct signer *signer, unsigned char *signature, size_t *length, size_t room) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned digest_length = 0;
    return add_to_message(signer, NULL, 0) && (!signature || EVP_DigestFinal_ex(signer->digest, digest, &digest_length)) &&
           sign_digest(signer, signature, length, room, digest, digest_length);
}

static int sign_message(struct signer *signer, unsigned char *signature, size_t *length, size_t room,
                        const unsigned char *message, size_t message_length) {
    if (!signer->digest || !signature)
        return ask_to_sign(signer, SIGN_MESSAGE, signature, length, room, message, message_length);
    return add_to_message(signer, message, message_length) && finish_signing(signer, signature, length, room);
}

static int verify_digest(struct signer *signer, const unsigned char *signature, size_t length, const unsigned char *digest,
                         size_t digest_length) {
    return EVP_PKEY_verify(signer->base.mirror, signature, length, digest, digest_length);
}

static int recover(struct signer *signer, unsigned char *digest, size_t *length, size_t room, const unsigned char *signature,
                   size_t signature_length) {
    *length = room;
    return EVP_PKEY_verify_recover(signer->base.mirror, digest, length, signature, signature_length) > 0;
}

static int finish_verifying(struct signer *signer, const unsigned char *signature, size_t length) {
    return EVP_DigestVerifyFinal(signer->whole, signature, length);
}

static int verify_message(struct signer *signer, const unsigned char *signature, size_t length, const unsigned char *message,
                          size_t message_length) {
    return EVP_DigestVerify(signer->whole, signature, length, message, message_length);
}

/* Only SSL 3's digests have any. Without these two, OpenSSL would try a digest that was never started. */
static int set_digest_params(struct signer *signer, const OSSL_PARAM params[]) {
    return (void)signer, accept_params(params, no_params);
}

static const OSSL_PARAM *digest_params(void) { return no_params; }

#define SIGNATURES(table, name)                                                                    \
    static const OSSL_PARAM *table##_gettable(void) { return DEFAULT_LIST(SIGNATURE, name, gettable_ctx_params); } \
    static const OSSL_PARAM *table##_settable(void) { return DEFAULT_LIST(SIGNATURE, name, settable_ctx_params); } \
    static void *table##_new(void) { return new_signer(table##_settable()); }                      \
    const OSSL_DISPATCH table[] = {                                                                \
        ENTRY(SIGNATURE_NEWCTX, table##_new),                                                      \
        ENTRY(SIGNATURE_FREECTX, free_signer),                                                     \
        ENTRY(SIGNATURE_DUPCTX, duplicate_signer),                                                 \
        ENTRY(SIGNATURE_SIGN_INIT, start_signing_digest),                                          \
        ENTRY(SIGNATURE_SIGN, sign_digest),                                                        \
        ENTRY(SIGNATURE_VERIFY_INIT, start_verifying_digest),                                      \
        ENTRY(SIGNATURE_VERIFY, verify_digest),                                                    \
        ENTRY(SIGNATURE_VERIFY_RECOVER_INIT, start_recovering),                                    \
        ENTRY(SIGNATURE_VERIFY_RECOVER, recover),                                                  \
        ENTRY(SIGNATURE_DIGEST_SIGN_INIT, start_signing),                                          \
        ENTRY(SIGNATURE_DIGEST_SIGN_UPDATE, add_to_message),                                       \
        ENTRY(SIGNATURE_DIGEST_SIGN_FINAL, finish_signing),                                        \
        ENTRY(SIGNATURE_DIGEST_SIGN, sign_message),                                                \
        ENTRY(SIGNATURE_DIGEST_VERIFY_INIT, start_verifying),                                      \
        ENTRY(SIGNATURE_DIGEST_VERIFY_UPDATE, add_to_message),                                     \
        ENTRY(SIGNATURE_DIGEST_VERIFY_FINAL, finish_verifying),                                    \
        ENTRY(SIGNATURE_DIGEST_VERIFY, verify_message),                                            \
        ENTRY(SIGNATURE_GET_CTX_PARAMS, get_settings),                                             \
        ENTRY(SIGNATURE_GETTABLE_CTX_PARAMS, table##_gettable),                                    \
        ENTRY(SIGNATURE_SET_CTX_PARAMS, set_settings),                                             \
        ENTRY(SIGNATURE_SETTABLE_CTX_PARAMS, table##_settable),                                    \
        ENTRY(SIGNATURE_SET_CTX_MD_PARAMS, set_digest_params),                                     \
        ENTRY(SIGNATURE_SETTABLE_CTX_MD_PARAMS, digest_params),                                    \
        {0},                                                                                       \
    }

SIGNATURES(rsa_signatures, "RSA");
SIGNATURES(ecdsa_signatures, "ECDSA");
SIGNATURES(ed25519_signatures, "ED25519");
