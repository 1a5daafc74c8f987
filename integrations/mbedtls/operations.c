/*
 * For the checks: compares a key that is read from its file, and so kept, with the same key read from memory.
 *
 *   operations KEY PASSWORD OTHER_KEY
 */
#include <mbedtls/pk.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d failed: %s\n", __LINE__, #condition), exit(1)))
/* More than a domain keeps parsed. */
#define COPIES 18

static const unsigned char hash[32] = "as long as a digest of SHA-256.";
static mbedtls_pk_context plain, kept[COPIES], other;

static int draw(void *unused, unsigned char *bytes, size_t length) { return (void)unused, getrandom(bytes, length, 0) < 0; }

static void read_from_memory(mbedtls_pk_context *key, const char *path, const char *password) {
    unsigned char *file;
    size_t length;
    CHECK(!mbedtls_pk_load_file(path, &file, &length));
    CHECK(!mbedtls_pk_parse_key(key, file, length, (const unsigned char *)password, strlen(password)));
}

static void check_signing(mbedtls_pk_context *key) {
    unsigned char signature[MBEDTLS_PK_SIGNATURE_MAX_SIZE];
    size_t length;
    CHECK(!mbedtls_pk_sign(key, MBEDTLS_MD_SHA256, hash, 0, signature, &length, draw, NULL));
    CHECK(!mbedtls_pk_verify(&plain, MBEDTLS_MD_SHA256, hash, 0, signature, length));
    CHECK(!mbedtls_pk_verify(key, MBEDTLS_MD_SHA256, hash, 0, signature, length));
}

static void check_rsa(int padding) {
    unsigned char sealed[512], text[512];
    size_t length, got;
    mbedtls_rsa_set_padding(mbedtls_pk_rsa(plain), padding, MBEDTLS_MD_SHA256);
    mbedtls_rsa_set_padding(mbedtls_pk_rsa(*kept), padding, MBEDTLS_MD_SHA256);
    check_signing(kept);
    CHECK(!mbedtls_pk_encrypt(&plain, hash, sizeof hash, sealed, &length, sizeof sealed, draw, NULL));
    CHECK(!mbedtls_pk_decrypt(kept, sealed, length, text, &got, sizeof text, draw, NULL) && got == sizeof hash && !memcmp(text, hash, got));
    CHECK(mbedtls_pk_decrypt(kept, sealed, length, text, &got, 8, draw, NULL) == MBEDTLS_ERR_RSA_OUTPUT_TOO_LARGE);
    memset(sealed, 0, length);
    int wanted = mbedtls_pk_decrypt(&plain, sealed, length, text, &got, sizeof text, draw, NULL);
    CHECK(wanted && mbedtls_pk_decrypt(kept, sealed, length, text, &got, sizeof text, draw, NULL) == wanted);
}

int main(int argc, char **argv) {
    CHECK(argc == 4);
    read_from_memory(&plain, argv[1], argv[2]), read_from_memory(&other, argv[3], "");
    CHECK(mbedtls_pk_parse_keyfile(kept, "/no such file", NULL) == MBEDTLS_ERR_PK_FILE_IO_ERROR);
    CHECK(mbedtls_pk_parse_keyfile(kept, argv[0], NULL) < 0);
    CHECK(!*argv[2] || mbedtls_pk_parse_keyfile(kept, argv[1], NULL) < 0);
    CHECK(!*argv[2] || mbedtls_pk_parse_keyfile(kept, argv[1], "wrong") < 0);
    for (int index = 0; index < COPIES; index++)
        CHECK(!mbedtls_pk_parse_keyfile(&kept[index], argv[1], argv[2]));
    for (int index = 0; index < COPIES; index++)
        check_signing(&kept[index]);

    int status;
    if (!fork())
        check_signing(kept), _exit(0);
    CHECK(waitpid(-getpgrp(), &status, 0) > 0 && status == 0);

    static unsigned char text[8192];
    CHECK(!mbedtls_pk_check_pair(&plain, kept) && mbedtls_pk_check_pair(&other, kept) == mbedtls_pk_check_pair(&other, &plain));
    CHECK(mbedtls_pk_write_key_der(kept, text, sizeof text) < 0 && mbedtls_pk_write_key_pem(kept, text, sizeof text) < 0);
    CHECK(!mbedtls_pk_write_key_pem(&plain, text, sizeof text) && !mbedtls_pk_write_pubkey_pem(kept, text, sizeof text));
    CHECK(!mbedtls_pk_check_pair(kept, &plain));
    if (mbedtls_pk_get_type(kept) == MBEDTLS_PK_RSA)
        check_rsa(MBEDTLS_RSA_PKCS_V15), check_rsa(MBEDTLS_RSA_PKCS_V21);
    else
        CHECK(mbedtls_ecp_write_key(mbedtls_pk_ec(*kept), text, 66) < 0 && !mbedtls_ecp_write_key(mbedtls_pk_ec(plain), text, 66));
    /* The two now have different paddings. */
    CHECK(!mbedtls_pk_check_pair(&kept[1], kept));
    for (int index = 0; index < COPIES; index++)
        mbedtls_pk_free(&kept[index]);
    return 0;
}
