/*
 * An ordinary user of OpenSSL, for the checks.
 *
 *   many_keys FOLDER COUNT   makes that many keys, loads them all by reference, and signs with each
 *   many_keys GROUP          says whether the private half of a new X25519, P-256 or P-384 key is on the heap
 */
#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/provider.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define THREADS 4
#define CHECK(condition) ((condition) ? (void)0 : (ERR_print_errors_fp(stderr), fprintf(stderr, "failed: %s\n", #condition), exit(1)))

/* A context with no configuration, and so without Cofferdam's provider. */
static OSSL_LIB_CTX *plain;
static EVP_PKEY **originals, **loaded;
static long count;

static EVP_PKEY *through_files(const char *folder, EVP_PKEY *key) {
    char path[4096], reference[4200];
    snprintf(path, sizeof path, "%s/one.key", folder);
    FILE *file = fopen(path, "w");
    CHECK(file && PEM_write_PrivateKey_ex(file, key, NULL, NULL, 0, NULL, NULL, plain, NULL) && !fclose(file));
    BIO *source = BIO_new_mem_buf(reference, snprintf(reference, sizeof reference, "cofferdam key: %s\n", path));
    EVP_PKEY *kept = PEM_read_bio_PrivateKey(source, NULL, NULL, NULL);
    CHECK(kept && !strcmp(OSSL_PROVIDER_get0_name(EVP_PKEY_get0_provider(kept)), "cofferdam"));
    BIO_free(source);
    return kept;
}

static void *sign_with_each(void *first) {
    for (long index = (long)first; index < count; index += THREADS) {
        unsigned char signature[128];
        size_t length = sizeof signature;
        EVP_MD_CTX *signer = EVP_MD_CTX_new(), *verifier = EVP_MD_CTX_new();
        CHECK(EVP_DigestSignInit_ex(signer, NULL, NULL, NULL, NULL, loaded[index], NULL) > 0);
        CHECK(EVP_DigestSign(signer, signature, &length, (unsigned char *)"text", 4) > 0);
        CHECK(EVP_DigestVerifyInit_ex(verifier, NULL, NULL, plain, NULL, originals[index], NULL) > 0);
        CHECK(EVP_DigestVerify(verifier, signature, length, (unsigned char *)"text", 4) == 1);
        EVP_MD_CTX_free(signer), EVP_MD_CTX_free(verifier);
    }
    return NULL;
}

static void hold_many(const char *folder) {
    pthread_t threads[THREADS];
    CHECK((originals = calloc((size_t)count, sizeof *originals)) && (loaded = calloc((size_t)count, sizeof *loaded)));
    for (long index = 0; index < count; index++) {
        originals[index] = EVP_PKEY_Q_keygen(plain, NULL, index % 2 ? "EC" : "ED25519", "P-256");
        loaded[index] = through_files(folder, originals[index]);
    }
    for (long first = 0; first < THREADS; first++)
        CHECK(!pthread_create(&threads[first], NULL, sign_with_each, (void *)first));
    for (long first = 0; first < THREADS; first++)
        pthread_join(threads[first], NULL);
    CHECK(!PEM_write_PrivateKey(stdout, loaded[1], NULL, NULL, 0, NULL, NULL));
    printf("%ld keys\n", count);
}

static int x25519_is_on_heap(const unsigned char *heap) {
    unsigned char wanted[32], found[32];
    size_t length = sizeof wanted;
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "X25519");
    CHECK(key && EVP_PKEY_get_raw_public_key(key, wanted, &length));
    for (const unsigned char *next = heap, *end = sbrk(0); next + 32 <= end; next += 8) {
        /* A private key has these bits fixed, and few zeros. */
        if (next[0] & 7 || next[31] >> 6 != 1 || !(next[7] | next[15] | next[23]))
            continue;
        EVP_PKEY *guess = EVP_PKEY_new_raw_private_key_ex(plain, "X25519", NULL, next, 32);
        CHECK(guess && EVP_PKEY_get_raw_public_key(guess, found, &length));
        EVP_PKEY_free(guess);
        if (!memcmp(found, wanted, sizeof wanted))
            return 1;
    }
    return 0;
}

static int ecdh_is_on_heap(const unsigned char *heap, const char *curve) {
    unsigned char *encoded;
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "EC", curve);
    EC_GROUP *group = EC_GROUP_new_by_curve_name_ex(plain, NULL, EC_curve_nist2nid(curve));
    CHECK(key && group);
    size_t length = EVP_PKEY_get1_encoded_public_key(key, &encoded);
    EC_POINT *wanted = EC_POINT_new(group), *found = EC_POINT_new(group);
    CHECK(wanted && found && EC_POINT_oct2point(group, wanted, encoded, length, NULL));
    int size = EC_GROUP_order_bits(group) / 8;
    for (const unsigned char *next = heap, *end = sbrk(0); next + size <= end; next += 16) {
        /* A number starts an allocation, lowest byte first. Unlike pointers, its words have high bits. */
        if (!(next[6] | next[7] | next[14] | next[15]) || !(next[22] | next[23] | next[30] | next[31]))
            continue;
        BIGNUM *guess = BN_lebin2bn(next, size, NULL);
        CHECK(guess && EC_POINT_mul(group, found, guess, NULL, NULL, NULL));
        BN_clear_free(guess);
        if (!EC_POINT_cmp(group, found, wanted, NULL))
            return 1;
    }
    return 0;
}

int main(int argc, char **argv) {
    const unsigned char *heap = (const unsigned char *)((uintptr_t)malloc(1) & ~(uintptr_t)4095);
    CHECK(argc > 1 && (plain = OSSL_LIB_CTX_new()));
    if (argc == 3)
        count = atol(argv[2]), hold_many(argv[1]);
    else
        puts((strcmp(argv[1], "X25519") ? ecdh_is_on_heap(heap, argv[1]) : x25519_is_on_heap(heap)) ? "found" : "not found");
    return 0;
}
