/*
 * In a private domain, with its own OpenSSL: all that needs a private key.
 *
 * Every page that it writes is locked, so it keeps little.
 */
#include "exchange.h"

#include <openssl/core_names.h>
#include <openssl/decoder.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PARSED 16

/* Keys from files. Each can be parsed again, so a newer one may take its place. */
static struct {
    uint64_t id;
    EVP_PKEY *key;
} parsed[PARSED];

/* Why the request has failed, where OpenSSL does not say. */
static const char *cause;

static bool needs_passphrase;

static bool fail(const char *why) { return cause = why, false; }

/* What is built now lies in the image, which all domains share. It draws no random number. */
__attribute__((constructor)) static void prepare(void) {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_LOAD_CRYPTO_STRINGS, NULL);
    EVP_KEYMGMT_free(EVP_KEYMGMT_fetch(NULL, "EC", NULL));
    EVP_SIGNATURE_free(EVP_SIGNATURE_fetch(NULL, "ECDSA", NULL));
    EVP_KEYEXCH_free(EVP_KEYEXCH_fetch(NULL, "ECDH", NULL));
    EVP_MD_free(EVP_MD_fetch(NULL, "SHA256", NULL));
    EVP_CIPHER_free(EVP_CIPHER_fetch(NULL, "AES-256-CTR", NULL));
    EVP_RAND_free(EVP_RAND_fetch(NULL, "CTR-DRBG", NULL));
    OSSL_DECODER_free(OSSL_DECODER_fetch(NULL, "EC", NULL));
}

/* `params` has room for one more at its end. */
static OSSL_PARAM *unpack(struct packed_params *packed, OSSL_PARAM params[MAX_PARAMS + 2]) {
    for (uint32_t index = 0; index < packed->count; index++) {
        struct packed_param *param = &packed->list[index];
        params[index] = (OSSL_PARAM)OSSL_PARAM_DEFN(param->key, param->type, packed->values + param->offset, param->size);
    }
    params[packed->count] = params[packed->count + 1] = OSSL_PARAM_construct_end();
    return params;
}

static bool apply_settings(struct exchange *shared, EVP_PKEY_CTX *operation) {
    OSSL_PARAM params[MAX_PARAMS + 2];
    if (first_unknown(unpack(&shared->settings, params), EVP_PKEY_CTX_settable_params(operation)))
        return fail("the private domain's OpenSSL does not know one of the parameters");
    return !params->key || EVP_PKEY_CTX_set_params(operation, params) > 0;
}

static void forget(uint64_t id) {
    if (parsed[id % PARSED].id == id)
        EVP_PKEY_free(parsed[id % PARSED].key), parsed[id % PARSED].id = 0, parsed[id % PARSED].key = NULL;
}

static int keep_private_half(const OSSL_PARAM params[], void *place) {
    const OSSL_PARAM *half = OSSL_PARAM_locate_const(params, OSSL_PKEY_PARAM_PRIV_KEY);
    struct private_half *made = place;
    if (!half || half->data_size > sizeof made->bytes)
        return 0;
    made->type = (unsigned char)half->data_type, made->size = (unsigned char)half->data_size;
    memcpy(made->bytes, half->data, made->size);
    return 1;
}

/* From what the host knows, with the private half if there is one yet. */
static EVP_PKEY *assemble(struct exchange *shared, struct private_half *made) {
    OSSL_PARAM params[MAX_PARAMS + 2];
    unpack(&shared->known, params);
    if (made)
        params[shared->known.count] = (OSSL_PARAM)OSSL_PARAM_DEFN(OSSL_PKEY_PARAM_PRIV_KEY, made->type, made->bytes, made->size);
    EVP_PKEY *key = NULL;
    EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(NULL, shared->type, NULL);
    if (maker && EVP_PKEY_fromdata_init(maker) > 0)
        EVP_PKEY_fromdata(maker, &key, made ? EVP_PKEY_KEYPAIR : EVP_PKEY_KEY_PARAMETERS, params);
    EVP_PKEY_CTX_free(maker);
    return key;
}

static bool generate(struct exchange *shared, const unsigned char *mask, size_t *length) {
    struct private_half half = {0};
    EVP_PKEY *curve = shared->known.count ? assemble(shared, NULL) : NULL, *key = NULL;
    EVP_PKEY_CTX *maker = shared->known.count ? EVP_PKEY_CTX_new_from_pkey(NULL, curve, NULL)
                                              : EVP_PKEY_CTX_new_from_name(NULL, shared->type, NULL);
    bool is_made = maker && EVP_PKEY_keygen_init(maker) > 0 && EVP_PKEY_keygen(maker, &key) > 0 &&
                   EVP_PKEY_get_octet_string_param(key, OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY, shared->result, *length, length) &&
                   EVP_PKEY_export(key, EVP_PKEY_KEYPAIR, keep_private_half, &half);
    for (size_t index = 0; is_made && index < sizeof half; index++)
        shared->masked[index] = ((unsigned char *)&half)[index] ^ mask[index];
    OPENSSL_cleanse(&half, sizeof half);
    EVP_PKEY_CTX_free(maker), EVP_PKEY_free(curve), EVP_PKEY_free(key);
    return is_made;
}

/* `shared` is NULL unless its input is the passphrase. */
static int give_passphrase(char *buffer, int room, int is_writing, void *shared) {
    const struct exchange *from = shared;
    (void)is_writing;
    needs_passphrase = true;
    if (!from || from->input_length > (uint32_t)room)
        return -1;
    memcpy(buffer, from->input, from->input_length);
    return (int)from->input_length;
}

static EVP_PKEY *decode(const unsigned char *file, size_t length, struct exchange *with_passphrase) {
    BIO *source = BIO_new_mem_buf(file, (int)length);
    EVP_PKEY *key = source ? PEM_read_bio_PrivateKey(source, NULL, give_passphrase, with_passphrase) : NULL;
    if (!key && source && !needs_passphrase && BIO_reset(source) > 0)
        key = d2i_PKCS8PrivateKey_bio(source, NULL, give_passphrase, with_passphrase);
    if (!key && !needs_passphrase)
        key = d2i_AutoPrivateKey(NULL, &file, (long)length);
    BIO_free(source);
    if (!key)
        fail(needs_passphrase ? "the passphrase is wrong, or the key's cipher is not one of OpenSSL's default provider"
                              : "the file must hold a private key in PEM or DER");
    return key;
}

/* Deriving a key from a passphrase is slow by design, so it is done once. The plain key is the shorter. */
static bool unlock(struct exchange *shared, unsigned char *file, size_t length) {
    EVP_PKEY *key = decode(file, length, shared);
    PKCS8_PRIV_KEY_INFO *plain = key ? EVP_PKEY2PKCS8(key) : NULL;
    int needed = plain ? i2d_PKCS8_PRIV_KEY_INFO(plain, NULL) : 0;
    bool is_unlocked = needed > 0 && (size_t)needed <= length;
    if (is_unlocked)
        memset(file, 0, length), is_unlocked = i2d_PKCS8_PRIV_KEY_INFO(plain, &file) > 0;
    PKCS8_PRIV_KEY_INFO_free(plain), EVP_PKEY_free(key);
    return is_unlocked;
}

static EVP_PKEY *parse(uint64_t id, const unsigned char *file, size_t length) {
    EVP_PKEY *key = decode(file, length, NULL);
    if (!key)
        return NULL;
    forget(parsed[id % PARSED].id);
    parsed[id % PARSED].id = id, parsed[id % PARSED].key = key;
    return EVP_PKEY_up_ref(key) ? key : NULL;
}

/* OpenSSL's own check tests RSA's primes too, which takes a hundred times as long. */
static bool halves_match(EVP_PKEY *key) {
    unsigned char signature[MAX_RESULT];
    size_t length = sizeof signature;
    EVP_MD_CTX *signer = EVP_MD_CTX_new(), *verifier = EVP_MD_CTX_new();
    bool is_signed = signer && verifier && EVP_DigestSignInit(signer, NULL, NULL, NULL, key) > 0 &&
                     EVP_DigestSign(signer, signature, &length, (unsigned char *)"", 0) > 0;
    bool is_right = is_signed && EVP_DigestVerifyInit(verifier, NULL, NULL, NULL, key) > 0 &&
                    EVP_DigestVerify(verifier, signature, length, (unsigned char *)"", 0) == 1;
    EVP_MD_CTX_free(signer), EVP_MD_CTX_free(verifier);
    return is_right || fail(is_signed ? "its private half does not match its public half" : "only RSA, EC and Ed25519 keys can be kept");
}

static bool describe(struct exchange *shared, EVP_PKEY *key, size_t *length) {
    unsigned char *next = shared->result;
    int needed = halves_match(key) ? i2d_PUBKEY(key, NULL) : 0;
    return needed > 0 && (size_t)needed <= *length && (*length = (size_t)i2d_PUBKEY(key, &next));
}

static bool sign_message(struct exchange *shared, EVP_PKEY *key, size_t *length) {
    EVP_PKEY_CTX *operation;
    EVP_MD_CTX *signer = EVP_MD_CTX_new();
    bool is_signed = signer && EVP_DigestSignInit(signer, &operation, NULL, NULL, key) > 0 && apply_settings(shared, operation) &&
                     EVP_DigestSign(signer, shared->result, length, shared->input, shared->input_length) > 0;
    EVP_MD_CTX_free(signer);
    return is_signed;
}

static bool derive(struct exchange *shared, EVP_PKEY_CTX *operation, size_t *length) {
    EVP_PKEY *peer = EVP_PKEY_new();
    /* Setting the point checks that it is on the curve. The host has done the rest of the checks. */
    bool is_derived = peer && EVP_PKEY_copy_parameters(peer, EVP_PKEY_CTX_get0_pkey(operation)) > 0 &&
                      EVP_PKEY_set1_encoded_public_key(peer, shared->input, shared->input_length) > 0 &&
                      EVP_PKEY_derive_init(operation) > 0 && apply_settings(shared, operation) &&
                      EVP_PKEY_derive_set_peer_ex(operation, peer, 0) > 0 && EVP_PKEY_derive(operation, shared->result, length) > 0;
    EVP_PKEY_free(peer);
    return is_derived;
}

static bool use(struct exchange *shared, enum request request, EVP_PKEY *key, size_t *length) {
    if (request == DESCRIBE || request == SIGN_MESSAGE)
        return (request == DESCRIBE ? describe : sign_message)(shared, key, length);
    EVP_PKEY_CTX *operation = EVP_PKEY_CTX_new(key, NULL);
    bool is_done = operation;
    if (request == CHECK_PRIVATE || request == CHECK_PAIR)
        is_done = is_done && (request == CHECK_PAIR ? EVP_PKEY_pairwise_check : EVP_PKEY_private_check)(operation) > 0;
    else if (request == DERIVE)
        is_done = is_done && derive(shared, operation, length);
    else if (request == DECRYPT)
        is_done = is_done && EVP_PKEY_decrypt_init(operation) > 0 && apply_settings(shared, operation) &&
                  EVP_PKEY_decrypt(operation, shared->result, length, shared->input, shared->input_length) > 0;
    else
        is_done = is_done && EVP_PKEY_sign_init(operation) > 0 && apply_settings(shared, operation) &&
                  EVP_PKEY_sign(operation, shared->result, length, shared->input, shared->input_length) > 0;
    EVP_PKEY_CTX_free(operation);
    return is_done;
}

int serve(void *region, int request, uint64_t id, void *vault, size_t size) {
    struct exchange *shared = region;
    if (request == FORGET)
        forget(id);
    if (request == FORGET || request == START)
        return DONE;
    bool is_parsed = id && parsed[id % PARSED].id == id, is_done;
    if (!is_parsed && !vault)
        return NEEDS_KEY;

    EVP_PKEY *key = NULL;
    size_t length = shared->room;
    cause = NULL, needs_passphrase = false;
    if (request == GENERATE) {
        is_done = generate(shared, vault, &length);
    } else if (request == UNLOCK) {
        is_done = unlock(shared, vault, size);
    } else {
        if (is_parsed)
            EVP_PKEY_up_ref(key = parsed[id % PARSED].key);
        else
            key = id ? parse(id, vault, size) : assemble(shared, vault);
        is_done = key && use(shared, request, key, &length);
    }
    if (!id)
        OPENSSL_cleanse(vault, size), free(vault);
    shared->result_length = (uint32_t)length;
    if (!is_done) {
        cause = cause ? cause : ERR_reason_error_string(ERR_peek_error());
        snprintf((char *)shared->result, MAX_RESULT, "%s", cause ? cause : "OpenSSL has refused the operation");
    }
    EVP_PKEY_free(key);
    ERR_clear_error();
    return is_done ? DONE : needs_passphrase && request == DESCRIBE ? NEEDS_PASSPHRASE : FAILED;
}
