/* Uses of libsodium's guarded memory. check.py runs each with and without the library. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sodium.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define BYTES 32

static unsigned char *key;
static const char *argument;

static void touch(unsigned char *byte) { (void)*(volatile unsigned char *)byte; }
static void poke(unsigned char *byte) { *(volatile unsigned char *)byte ^= 1; }

static void in_thread(void *(*body)(void *)) {
    pthread_t thread;
    assert(!pthread_create(&thread, NULL, body, NULL) && !pthread_join(thread, NULL));
}

static void sizes(void) {
    static const size_t all[] = {0, 1, 33, 4080, 4081, 4096, 1 << 20, 33};
    for (size_t index = 0; index < sizeof all / sizeof *all; index++) {
        size_t size = all[index];
        unsigned char *bytes = sodium_malloc(size);
        assert(bytes && (uintptr_t)(bytes + size) % 4096 == 0);
        for (size_t at = 0; at < size; at++)
            assert(bytes[at] == 0xdb);
        memset(bytes, 7, size);
        assert(!sodium_mprotect_noaccess(bytes) && !sodium_mprotect_readonly(bytes));
        assert(!size || bytes[size - 1] == 7);
        assert(!sodium_mprotect_readwrite(bytes));
        memset(bytes, 8, size);
        assert(!sodium_mprotect_readonly(bytes));
        sodium_free(bytes);
    }
    sodium_free(sodium_allocarray(3, 5)), sodium_free(NULL);
    assert(!sodium_malloc(SIZE_MAX) && errno == ENOMEM && !sodium_allocarray(SIZE_MAX / 2, 4));
}

static void overrun(void) { touch(key + BYTES); }
static void underrun(void) { poke(key - 1), sodium_free(key); }
static void read_closed(void) { sodium_mprotect_noaccess(key), touch(key); }
static void read_readonly(void) { sodium_mprotect_readonly(key), touch(key); }
static void write_readonly(void) { sodium_mprotect_readonly(key), poke(key); }
static void read_freed(void) { sodium_free(key), touch(key); }
static void free_twice(void) { sodium_free(key), sodium_free(key); }

static void *replace_key(void *unused) {
    sodium_free(key);
    memset(key = sodium_malloc(BYTES), 9, BYTES);
    return unused;
}

static void *close_key(void *unused) { return assert(!sodium_mprotect_noaccess(key)), unused; }
static void read_closed_elsewhere(void) { in_thread(close_key), touch(key); }

static void forks(void) {
    int status;
    key[0] = 1;
    if (!fork()) {
        assert(key[0]++ == 1 && !sodium_mprotect_noaccess(key) && !sodium_mprotect_readonly(key) && key[0] == 2);
        sodium_free(key), exit(0);
    }
    assert(wait(&status) > 0 && !status && key[0]++ == 1);
}

static void threads(void) {
    in_thread(replace_key);
    assert(key[0] == 9);
    forks();
    in_thread(close_key);
    assert(!sodium_mprotect_readwrite(key) && key[0] == 2);
}

static void clean_up(void) { poke(key), sodium_free(key), sodium_free(sodium_malloc(1)); }
static void at_exit(void) { atexit(clean_up); }

static void main_ends_first(void) { in_thread(replace_key), atexit(clean_up), pthread_exit(NULL); }

static long locked_kibibytes(void) {
    char line[256];
    long size = -1;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status) && sscanf(line, "VmLck: %ld", &size) != 1) {}
    return fclose(status), size;
}

static void unlocked_then_reused(void) {
    long before = locked_kibibytes();
    key[0] = 1;
    assert(!sodium_munlock(key, BYTES) && !key[0]);
    sodium_free(key);
    assert(sodium_malloc(BYTES) && locked_kibibytes() == before);
}

static void hashes(void) {
    unsigned char expected[crypto_auth_BYTES];
    crypto_auth(expected, key, BYTES, key);
    sodium_mprotect_readonly(key);
    assert(!crypto_auth_verify(expected, key, BYTES, key));
}

static void hash_closed(void) {
    unsigned char hash[crypto_auth_BYTES];
    sodium_mprotect_noaccess(key), crypto_auth(hash, key, BYTES, key);
}

static void many(void) {
    size_t count = strtoul(argument, NULL, 10), **all = calloc(count, sizeof *all);
    for (size_t index = 0; index < count; index++) {
        if (!(all[index] = sodium_malloc(sizeof index)))
            exit(1);
        *all[index] = index;
        if (sodium_mprotect_noaccess(all[index]))
            exit(1);
    }
    for (size_t index = 0; index < count; index++) {
        assert(!sodium_mprotect_readonly(all[index]) && *all[index] == index);
        sodium_free(all[index]);
    }
}

/* Reads a key from its input, uses it, and then suffers an over-read. */
static void leak(void) {
    assert(read(0, key, BYTES) == BYTES);
    hashes();
    raise(SIGRTMAX);
}

int main(int argc, char **argv) {
#define CASE(name) {#name, name}
    static const struct { const char *name; void (*run)(void); } cases[] = {
        CASE(sizes), CASE(overrun), CASE(underrun), CASE(read_closed), CASE(read_readonly), CASE(write_readonly),
        CASE(read_freed), CASE(free_twice), CASE(read_closed_elsewhere), CASE(forks), CASE(threads), CASE(at_exit),
        CASE(hashes), CASE(hash_closed), CASE(many), CASE(leak), CASE(main_ends_first), CASE(unlocked_then_reused),
    };
    if (argc < 2 || sodium_init() < 0 || !(key = sodium_malloc(BYTES)))
        return 1;
    argument = argv[2];
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        if (!strcmp(argv[1], cases[index].name))
            return cases[index].run(), 0;
    return 2;
}
