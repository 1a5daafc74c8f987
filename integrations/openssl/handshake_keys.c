/*
 * For the checks: says whether the private half of a handshake's key is "found" or "not found".
 *
 *   handshake_keys GROUP KEY           reads KEY, starts a handshake in X25519, P-256 or P-384, and searches its own heap
 *   handshake_keys search FILE SHARE   searches FILE for the X25519 key whose public half is SHARE, in hexadecimal
 */
#include <fcntl.h>
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (ERR_print_errors_fp(stderr), fprintf(stderr, "failed: %s\n", #condition), exit(1)))

/* A context with no configuration, and so without Cofferdam's provider. */
static OSSL_LIB_CTX *plain;

/* Unlike code, text and pointers, 32 random bytes are nearly all different. */
static int looks_random(const unsigned char *bytes) {
    int different = 0;
    for (int index = 0; index < 32; index++)
        different += !memchr(bytes, bytes[index], (size_t)index);
    return different >= 22;
}

static int has_x25519(const unsigned char *next, const unsigned char *end, const unsigned char *wanted) {
    unsigned char found[32];
    for (; next + 32 <= end; next += 8) {
        /* A private key has these bits fixed. */
        if (next[0] & 7 || next[31] >> 6 != 1 || !looks_random(next))
            continue;
        EVP_PKEY *guess = EVP_PKEY_new_raw_private_key_ex(plain, "X25519", NULL, next, 32);
        CHECK(guess && EVP_PKEY_get_raw_public_key(guess, found, &(size_t){sizeof found}));
        EVP_PKEY_free(guess);
        if (!memcmp(found, wanted, sizeof found))
            return 1;
    }
    return 0;
}

static int has_ecdh(const unsigned char *next, const unsigned char *end, const char *curve, const unsigned char *encoded, size_t length) {
    EC_GROUP *group = EC_GROUP_new_by_curve_name_ex(plain, NULL, EC_curve_nist2nid(curve));
    CHECK(group);
    EC_POINT *wanted = EC_POINT_new(group), *found = EC_POINT_new(group);
    CHECK(wanted && found && EC_POINT_oct2point(group, wanted, encoded, length, NULL));
    /* A number starts an allocation, lowest byte first. */
    for (int size = EC_GROUP_order_bits(group) / 8; next + size <= end; next += 16) {
        if (!looks_random(next))
            continue;
        BIGNUM *guess = BN_lebin2bn(next, size, NULL);
        CHECK(guess && EC_POINT_mul(group, found, guess, NULL, NULL, NULL));
        BN_clear_free(guess);
        if (!EC_POINT_cmp(group, found, wanted, NULL))
            return 1;
    }
    return 0;
}

static int is_on_heap(const unsigned char *heap, const char *group, const char *path) {
    SSL_CTX *settings = SSL_CTX_new(TLS_client_method());
    CHECK(settings && SSL_CTX_use_PrivateKey_file(settings, path, SSL_FILETYPE_PEM) && SSL_CTX_set1_groups_list(settings, group));
    SSL *client = SSL_new(settings);
    EVP_PKEY *key;
    unsigned char *share;
    SSL_set_bio(client, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    CHECK(SSL_get_error(client, SSL_connect(client)) == SSL_ERROR_WANT_READ && SSL_get_tmp_key(client, &key));
    size_t length = EVP_PKEY_get1_encoded_public_key(key, &share);
    CHECK(length);
    return strcmp(group, "X25519") ? has_ecdh(heap, sbrk(0), group, share, length) : has_x25519(heap, sbrk(0), share);
}

static int is_in_file(const char *path, const char *hexadecimal) {
    int file = open(path, O_RDONLY);
    size_t size = (size_t)lseek(file, 0, SEEK_END);
    long length;
    const unsigned char *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0), *share = OPENSSL_hexstr2buf(hexadecimal, &length);
    CHECK(bytes != MAP_FAILED && share && length == 32);
    return has_x25519(bytes, bytes + size, share);
}

int main(int argc, char **argv) {
    const unsigned char *heap = (const unsigned char *)((uintptr_t)malloc(1) & ~(uintptr_t)4095);
    CHECK((argc == 3 || argc == 4) && (plain = OSSL_LIB_CTX_new()));
    puts((argc == 3 ? is_on_heap(heap, argv[1], argv[2]) : is_in_file(argv[2], argv[3])) ? "found" : "not found");
    return 0;
}
