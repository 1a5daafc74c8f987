/*
 * An ordinary user of OpenSSL, for the checks.
 *
 *   many_keys FOLDER COUNT   makes that many keys, loads them all by reference, and signs with each
 */
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/provider.h>
#include <pthread.h>
#include <string.h>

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

int main(int argc, char **argv) {
    CHECK(argc == 3 && (plain = OSSL_LIB_CTX_new()));
    count = atol(argv[2]), hold_many(argv[1]);
    return 0;
}
