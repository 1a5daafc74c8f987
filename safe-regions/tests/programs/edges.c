/* Single cases, chosen by name. */
#include <cofferdam_safe_regions.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "abi.h"
#include "check.h"

#define SECRET 0x0123456789abcdef

COFFERDAM_SAFE_ACCESS static long peek(volatile long *at) { return *at; }
COFFERDAM_SAFE_ACCESS static void poke(long *at, long value) { *at = value; }

OPAQUE void write_row(long *table, int *row) { table[*row * 65536] = 1; }

OPAQUE void write_always(volatile long *at, unsigned count) {
    while (count--)
        at[count % 2] = 1;
}

OPAQUE void write_if_asked(volatile long *at, const volatile char *asks, unsigned count) {
    while (count--)
        if (*asks)
            at[count % 2] = 1;
}

/* Where the cipher keeps the heap's blocks: the start of the largest mapping outside the zone. */
static char *find_ciphertext(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    uintptr_t start, end;
    while (fscanf(maps, "%lx-%lx%*[^\n]", &start, &end) == 2)
        if (start >= ZONE_END && end - start >= 2 * (MIRROR_END - HEAP))
            return (char *)end - 2 * (MIRROR_END - HEAP);
    exit(1);
}

int main(int argc, char **argv) {
    long *region = cofferdam_safe_alloc(sizeof *region);
    char *volatile heap = malloc(1);
    poke(region, SECRET);
    CHECK(argc == 2);
    if (!strcmp(argv[1], "free-twice")) {
        cofferdam_safe_free(region);
        cofferdam_safe_free(region);
    } else if (!strcmp(argv[1], "free-other")) {
        cofferdam_safe_free(heap);
    } else if (!strcmp(argv[1], "long-copy")) {
        memmove(heap + 1, heap, (uintptr_t)region - (uintptr_t)heap);
    } else if (!strcmp(argv[1], "long-array")) {
        volatile char array[(uintptr_t)&region - (uintptr_t)region];
        array[0] = 1;
    } else if (!strcmp(argv[1], "overflowing-index")) {
        /* In 32 bits the product is zero, and in 64 it is the distance to the region. */
        char *table = (char *)region + (1L << 46);
        CHECK(mmap(table, PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == table);
        write_row((long *)table, &(int){-(1 << 27)});
    } else if (!strcmp(argv[1], "loop-hits")) {
        write_always(region, 1);
    } else if (!strcmp(argv[1], "loop-misses")) {
        write_always(region, argc - 2);
        write_if_asked(region, "", argc);
    } else if (!strcmp(argv[1], "ciphertext")) {
        long *block = (long *)(find_ciphertext() + 2 * ((uintptr_t)region - HEAP));
        CHECK(block[0] && block[0] != SECRET && block[1] != SECRET);
        block[0] ^= 1;
    }
    return peek(region) != SECRET;
}
