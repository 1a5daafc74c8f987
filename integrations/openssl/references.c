/* The decoder, which reads a reference to a key in place of the key. */
#include "provider.h"

#include <limits.h>
#include <openssl/core_object.h>
#include <openssl/x509.h>

OSSL_FUNC_BIO_read_ex_fn *read_bio;
unsigned vault_flags;

/* Finds the path in "cofferdam key: PATH", however an editor has saved that. */
static char *path_in(char *text) {
    static const char label[] = "cofferdam key:", blank[] = " \t\r\n";
    text += strncmp(text, "\xef\xbb\xbf", 3) ? 0 : 3;
    text += strspn(text, blank);
    if (strncmp(text, label, strlen(label)))
        return NULL;
    text += strlen(label), text += strspn(text, blank);
    /* What follows may be anything, and a path goes into error messages. */
    text[strcspn(text, "\r\n")] = 0;
    for (size_t length = strlen(text); length && strchr(blank, text[length - 1]);)
        text[--length] = 0;
    return text;
}

static struct key *read_key(const char *path) {
    static const char *const types[] = {"RSA", "RSA-PSS", "EC", "ED25519"};
    cofferdam_vault *vault;
    if (cofferdam_vault_from_file("a private key", path, NULL, vault_flags, &vault))
        return complain("cannot read the key", cofferdam_error()), NULL;
    struct secret *secret = new_secret(vault);
    struct key *key = new_key(NULL);
    unsigned char public[MAX_RESULT];
    struct job job = {.request = DESCRIBE, .result = public, .result_length = sizeof public};
    if (!key)
        return release_secret(secret), NULL;
    if (!(key->secret = secret) || !ask(key, &job))
        return free_key(key), NULL;
    key->known = d2i_PUBKEY_ex(NULL, &(const unsigned char *){public}, (long)job.result_length, public_context, NULL);
    for (size_t index = 0; key->known && index < sizeof types / sizeof *types; index++)
        if (EVP_PKEY_is_a(key->known, key->type = types[index]))
            return key;
    complain(path, "only RSA, EC and Ed25519 keys can be kept");
    return free_key(key), NULL;
}

#define MAX_REFERENCE (PATH_MAX + 64)

/* NULL if the input is something else, which another decoder may know. */
static char *read_path(OSSL_CORE_BIO *source, char *text) {
    size_t length;
    char *path = read_bio(source, text, MAX_REFERENCE - 1, &length) ? path_in(text) : NULL;
    if (!path)
        OPENSSL_cleanse(text, MAX_REFERENCE);
    return path;
}

/* OpenSSL looks for keys only in what it takes for DER, so a reference is first passed off as that. */
static int recognise(void *decoder, OSSL_CORE_BIO *source, int selection, OSSL_CALLBACK *deliver, void *context) {
    (void)decoder, (void)selection;
    char text[MAX_REFERENCE] = "";
    return !read_path(source, text) || deliver((OSSL_PARAM[]){
        OSSL_PARAM_int(OSSL_OBJECT_PARAM_TYPE, &(int){OSSL_OBJECT_PKEY}),
        OSSL_PARAM_construct_utf8_string(OSSL_OBJECT_PARAM_DATA_STRUCTURE, STRUCTURE, 0),
        OSSL_PARAM_octet_string(OSSL_OBJECT_PARAM_DATA, text, strlen(text)),
        OSSL_PARAM_END,
    }, context);
}

static int decode(void *decoder, OSSL_CORE_BIO *source, int selection, OSSL_CALLBACK *deliver, void *context) {
    (void)decoder, (void)selection;
    char text[MAX_REFERENCE] = "", *path = read_path(source, text);
    struct key *key = path ? read_key(path) : NULL;
    if (!key)
        return !path;
    int is_delivered = deliver((OSSL_PARAM[]){
        OSSL_PARAM_int(OSSL_OBJECT_PARAM_TYPE, &(int){OSSL_OBJECT_PKEY}),
        OSSL_PARAM_construct_utf8_string(OSSL_OBJECT_PARAM_DATA_TYPE, (char *)key->type, 0),
        OSSL_PARAM_octet_string(OSSL_OBJECT_PARAM_REFERENCE, &key, sizeof key),
        OSSL_PARAM_END,
    }, context);
    free_key(key);
    return is_delivered;
}

static void *itself(void *provider) { return provider; }
static void do_nothing(void) {}

static int decodes(void *provider, int selection) {
    return (void)provider, !selection || selection & OSSL_KEYMGMT_SELECT_PRIVATE_KEY;
}

const OSSL_DISPATCH texts[] = {
    ENTRY(DECODER_NEWCTX, itself), ENTRY(DECODER_FREECTX, do_nothing), ENTRY(DECODER_DECODE, recognise), {0}};

const OSSL_DISPATCH references[] = {
    ENTRY(DECODER_NEWCTX, itself), ENTRY(DECODER_FREECTX, do_nothing), ENTRY(DECODER_DOES_SELECTION, decodes),
    ENTRY(DECODER_DECODE, decode), {0},
};
