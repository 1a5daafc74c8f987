/*
 * For the checks: what servers do around their signatures.
 *
 *   hosts fork REFERENCE     forks while threads sign, and signs in each child
 *   hosts worker REFERENCE   forks a worker that drops root and forbids itself processes and threads
 *   hosts daemon REFERENCE   closes all descriptors, and gives their numbers to a file of its own
 *   hosts busy REFERENCE     fills every domain with keys, within an ordinary user's locked memory
 *   hosts keyless REFERENCE  takes every protection key first, and so runs as on a CPU with none
 */
#define _GNU_SOURCE
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (ERR_print_errors_fp(stderr), fprintf(stderr, "failed: %s\n", #condition), _exit(1)))
#define THREADS 12
#define KEYS 20
#define CONNECTIONS 40

static EVP_PKEY *keys[KEYS];
static SSL_CTX *settings;
static pthread_barrier_t all;

static void load(const char *path, int count) {
    for (int index = 0; index < count; index++) {
        BIO *source = BIO_new_file(path, "r");
        CHECK((keys[index] = PEM_read_bio_PrivateKey(source, NULL, NULL, NULL)));
        BIO_free(source);
    }
}

static void sign(EVP_PKEY *key) {
    unsigned char signature[512];
    EVP_MD_CTX *signer = EVP_MD_CTX_new();
    CHECK(EVP_DigestSignInit(signer, NULL, NULL, NULL, key) > 0);
    CHECK(EVP_DigestSign(signer, signature, &(size_t){sizeof signature}, (unsigned char *)"text", 4) > 0);
    EVP_MD_CTX_free(signer);
}

static void *sign_for_ever(void *key) {
    for (;;)
        sign(key);
    return NULL;
}

/* A server keeps a handshake's key for as long as the connection. */
static void *shake_hands(void *count) {
    pthread_barrier_wait(&all);
    for (long index = 0; index < (long)count; index++) {
        SSL *client = SSL_new(settings);
        CHECK(client && SSL_set1_groups_list(client, index % 2 ? "P-256" : "X25519"));
        SSL_set_bio(client, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
        CHECK(SSL_get_error(client, SSL_connect(client)) == SSL_ERROR_WANT_READ);
        sign(keys[index % KEYS] ? keys[index % KEYS] : keys[0]);
    }
    return NULL;
}

static void serve(long count, void (*once_started)(void)) {
    pthread_t threads[THREADS];
    pthread_barrier_init(&all, NULL, THREADS + 1);
    for (int index = 0; index < THREADS; index++)
        CHECK(!pthread_create(&threads[index], NULL, shake_hands, (void *)count));
    once_started();
    pthread_barrier_wait(&all);
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
}

static void drop_root(void) {
    struct rlimit limit;
    CHECK(!getrlimit(RLIMIT_MEMLOCK, &limit));
    limit.rlim_cur = limit.rlim_max < 8 << 20 ? limit.rlim_max : 8 << 20;
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &limit) && (geteuid() || !setuid(65534)));
}

static void harden(void) {
    drop_root();
    CHECK(!setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0}));
}

static void await_child(void) {
    int status;
    CHECK(waitpid(-getpgrp(), &status, 0) > 0 && status == 0);
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    while (!strcmp(argv[1], "keyless") && pkey_alloc(0, 0) >= 0)
        continue;
    CHECK((settings = SSL_CTX_new(TLS_client_method())));
    load(argv[2], strcmp(argv[1], "busy") ? 2 : KEYS);
    if (!strcmp(argv[1], "fork")) {
        sign(keys[0]);
        for (int index = 0; index < 2; index++)
            CHECK(!pthread_create(&(pthread_t){0}, NULL, sign_for_ever, keys[0]));
        for (int round = 0; round < 10; round++) {
            if (!fork())
                alarm(60), sign(keys[0]), EVP_PKEY_free(keys[1]), _exit(0);
            await_child();
        }
    } else if (!strcmp(argv[1], "worker")) {
        if (!fork())
            serve(4, harden), _exit(0);
        await_child();
    } else if (!strcmp(argv[1], "daemon")) {
        sign(keys[0]);
        closefrom(3);
        int own = memfd_create("own", 0);
        char kept[4];
        CHECK(write(own, "mine", 4) == 4);
        while (dup(own) < 100)
            continue;
        sign(keys[0]), serve(2, drop_root);
        for (int number = own; number <= 100; number++)
            CHECK(pread(number, kept, 4, 0) == 4 && !memcmp(kept, "mine", 4) && lseek(number, 0, SEEK_END) == 4);
    } else if (!strcmp(argv[1], "keyless")) {
        serve(2, drop_root);
    } else {
        serve(CONNECTIONS, drop_root);
    }
    _exit(0);
}
