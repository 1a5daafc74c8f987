/* RSA's decryption, in a private domain, and its encryption, which the mirror does. */
#include "provider.h"

static const OSSL_PARAM *gettable(void) { return DEFAULT_LIST(ASYM_CIPHER, "RSA", gettable_ctx_params); }
static const OSSL_PARAM *settable(void) { return DEFAULT_LIST(ASYM_CIPHER, "RSA", settable_ctx_params); }

static void *new_cipher(void) {
    struct operation *cipher = calloc(1, sizeof *cipher);
    if (cipher)
        cipher->settable = settable();
    return cipher;
}

static void free_cipher(struct operation *cipher) {
    if (cipher)
        EVP_PKEY_CTX_free(cipher->mirror), clear_operation(cipher);
    free(cipher);
}

static void *duplicate_cipher(const struct operation *from) {
    struct operation *cipher = new_cipher();
    if (cipher && copy_operation(cipher, from) && (!from->mirror || (cipher->mirror = EVP_PKEY_CTX_dup(from->mirror))))
        return cipher;
    return free_cipher(cipher), NULL;
}

static int start_encrypting(struct operation *cipher, const struct key *key, const OSSL_PARAM params[]) {
    return start_operation(cipher, key, EVP_PKEY_encrypt_init, params);
}

static int start_decrypting(struct operation *cipher, const struct key *key, const OSSL_PARAM params[]) {
    return start_operation(cipher, key, EVP_PKEY_decrypt_init, params);
}

static int encrypt_with(struct operation *cipher, unsigned char *sealed, size_t *length, size_t room, const unsigned char *plain,
                        size_t plain_length) {
    *length = room;
    return EVP_PKEY_encrypt(cipher->mirror, sealed, length, plain, plain_length) > 0;
}

static int decrypt_with(struct operation *cipher, unsigned char *plain, size_t *length, size_t room, const unsigned char *sealed,
                        size_t sealed_length) {
    if (!plain)
        return EVP_PKEY_decrypt(cipher->mirror, NULL, length, sealed, sealed_length) > 0;
    struct job job = {DECRYPT, cipher->settings, sealed, sealed_length, plain, room, false};
    return ask(&cipher->key, &job) && (*length = job.result_length, 1);
}

const OSSL_DISPATCH rsa_ciphers[] = {
    ENTRY(ASYM_CIPHER_NEWCTX, new_cipher),
    ENTRY(ASYM_CIPHER_FREECTX, free_cipher),
    ENTRY(ASYM_CIPHER_DUPCTX, duplicate_cipher),
    ENTRY(ASYM_CIPHER_ENCRYPT_INIT, start_encrypting),
    ENTRY(ASYM_CIPHER_ENCRYPT, encrypt_with),
    ENTRY(ASYM_CIPHER_DECRYPT_INIT, start_decrypting),
    ENTRY(ASYM_CIPHER_DECRYPT, decrypt_with),
    ENTRY(ASYM_CIPHER_GET_CTX_PARAMS, get_settings),
    ENTRY(ASYM_CIPHER_GETTABLE_CTX_PARAMS, gettable),
    ENTRY(ASYM_CIPHER_SET_CTX_PARAMS, set_settings),
    ENTRY(ASYM_CIPHER_SETTABLE_CTX_PARAMS, settable),
    {0},
};
