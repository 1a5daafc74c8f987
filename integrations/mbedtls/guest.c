/* In a private domain, with its own mbed TLS: all that needs a private key. */
#include "exchange.h"

#include <mbedtls/entropy.h>
#include <mbedtls/platform_util.h>
#include <string.h>
#include <sys/random.h>

#define PARSED 16

/* Each can be parsed again from its vault, so a newer one may take its place. */
static struct parsed {
    uint64_t id;
    mbedtls_pk_context key;
} parsed[PARSED];

/* The program's own generator will not do: an over-read finds its state, and a nonce gives the key away. */
static int draw(void *unused, unsigned char *bytes, size_t length) {
    (void)unused;
    return getrandom(bytes, length, 0) == (ssize_t)length ? 0 : MBEDTLS_ERR_ENTROPY_SOURCE_FAILED;
}

static void forget(struct parsed *place) { mbedtls_pk_free(&place->key), place->id = 0; }

static int parse(struct parsed *place, uint64_t id, const void *file, size_t size, const unsigned char *password, size_t length) {
    unsigned char *text = calloc(size + 1, 1);
    if (!text)
        return MBEDTLS_ERR_PK_ALLOC_FAILED;
    memcpy(text, file, size);
    forget(place);
    /* mbed TLS counts the zero after PEM, and not after DER. */
    int status = mbedtls_pk_parse_key(&place->key, text, size + !!strstr((char *)text, "-----BEGIN "), password, length);
    mbedtls_platform_zeroize(text, size), free(text);
    place->id = status ? 0 : id;
    return status;
}

/* With the plain key in the vault, no later domain needs the password. mbed TLS writes DER at the end of a buffer. */
static int load(struct exchange *shared, struct parsed *place, uint64_t id, unsigned char *file, size_t size, size_t *length) {
    int status = parse(place, id, file, size, NULL, 0);
    if (status && shared->input_length && !(status = parse(place, id, file, size, shared->input, shared->input_length))) {
        int written = mbedtls_pk_write_key_der(&place->key, file, size);
        if (written < 0)
            return written;
        memmove(file, file + size - written, (size_t)written), memset(file + written, 0, size - (size_t)written);
        status = parse(place, id, file, size, NULL, 0);
    }
    int written = status ? status : mbedtls_pk_write_pubkey_der(&place->key, shared->result, MAX_BYTES);
    if (written < 0)
        return written;
    memmove(shared->result, shared->result + MAX_BYTES - written, *length = (size_t)written);
    return 0;
}

static int use(struct exchange *shared, int request, mbedtls_pk_context *key, size_t *length) {
    if (mbedtls_pk_get_type(key) == MBEDTLS_PK_RSA)
        mbedtls_rsa_set_padding(mbedtls_pk_rsa(*key), shared->padding, shared->padding_digest);
    if (request == SIGN)
        return mbedtls_pk_sign(key, shared->digest, shared->input, shared->input_length, shared->result, length, draw, NULL);
    return mbedtls_pk_decrypt(key, shared->input, shared->input_length, shared->result, length, shared->room, draw, NULL);
}

int serve(void *region, int request, uint64_t id, void *vault, size_t size) {
    struct exchange *shared = region;
    struct parsed *place = &parsed[id % PARSED];
    if (request == FORGET && place->id == id)
        forget(place);
    if (request == FORGET || request == START)
        return DONE;
    if (place->id != id && !vault)
        return NEEDS_KEY;

    size_t length = 0;
    int status = request == LOAD ? load(shared, place, id, vault, size, &length) : place->id == id ? 0 : parse(place, id, vault, size, NULL, 0);
    if (request != LOAD && !status)
        status = use(shared, request, &place->key, &length);
    shared->status = status, shared->result_length = (uint32_t)length;
    return DONE;
}
