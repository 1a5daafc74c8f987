/*
 * For `scripts/bench vaults`, with and without the library. It answers as the benchmarks' subjects do.
 *
 *   subject open-close | allocate | threaded
 */
#include <pthread.h>
#include <sodium.h>
#include <string.h>
#include <time.h>

#define BYTES 32

static volatile unsigned char *key;

static int open_and_close(void) {
    if (sodium_mprotect_readonly((void *)key))
        abort();
    int byte = key[0];
    sodium_mprotect_noaccess((void *)key);
    return byte;
}

static int allocate(void) {
    volatile unsigned char *bytes = sodium_malloc(BYTES);
    int byte = bytes[0];
    sodium_free((void *)bytes);
    return byte;
}

static void *nothing(void *unused) { return unused; }

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc != 2 || sodium_init() < 0 || !(key = sodium_malloc(BYTES)) || sodium_mprotect_noaccess((void *)key))
        return 1;
    if (!strcmp(argv[1], "threaded") && (pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL)))
        return 1;
    int (*operation)(void) = strcmp(argv[1], "allocate") ? open_and_close : allocate;
    for (long long count; scanf("%lld", &count) == 1; fflush(stdout)) {
        int byte = 0;
        long long start = now();
        while (count--)
            byte = operation();
        printf("%lld %d\n", now() - start, byte);
    }
}
