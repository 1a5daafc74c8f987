/* Single cases, chosen by name. */
#include <cofferdam_safe_regions.h>
#include <stdint.h>
#include <string.h>

#include "abi.h"
#include "check.h"

#define SECRET 0x0123456789abcdef

COFFERDAM_SAFE_ACCESS static long peek(volatile long *at) { return *at; }
COFFERDAM_SAFE_ACCESS static void poke(long *at, long value) { *at = value; }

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
    } else if (!strcmp(argv[1], "ciphertext")) {
        long *block = (long *)(find_ciphertext() + 2 * ((uintptr_t)region - HEAP));
        CHECK(block[0] && block[0] != SECRET && block[1] != SECRET);
        block[0] ^= 1;
    }
    return peek(region) != SECRET;
}
