// Keeps state in every kind of place that a parked domain must remember.
#include <fenv.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static long global;
static __thread long local;
static long *heap, *large, *closed;
static long (*generated)(void);

void remember(long value) { global = value; }

long recall(void) { return global; }

void remember_everywhere(long value) {
    global = local = value;
    *(heap = malloc(64)) = value;
    (large = malloc(1 << 18))[10000] = value;
    closed = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *closed = value;
    mprotect(closed, 4096, PROT_NONE);
    fesetround(value % 2 ? FE_UPWARD : FE_DOWNWARD);

    uint8_t code[] = {0xb8, 0, 0, 0, 0, 0xc3}; // mov eax, value; ret
    memcpy(code + 1, &value, 4);
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(page, code, sizeof code);
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    generated = (long (*)(void))page;
}

// The value, if every place agrees on it.
long recall_everywhere(void) {
    mprotect(closed, 4096, PROT_READ);
    long values[] = {local, *heap, large[10000], *closed, generated()};
    mprotect(closed, 4096, PROT_NONE);
    for (size_t i = 0; i < sizeof values / sizeof *values; i++)
        if (values[i] != global) return -1;
    return fegetround() == (global % 2 ? FE_UPWARD : FE_DOWNWARD) ? global : -2;
}

long load(volatile long *from) { return *from; }
