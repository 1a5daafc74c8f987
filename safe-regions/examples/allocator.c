/*
 * An allocator whose free list a bug elsewhere cannot change. Its blocks are ordinary memory.
 *
 *   clang allocator.c $(pkg-config --cflags --libs cofferdam-safe-regions)
 *   ./a.out attack
 */
#include <cofferdam_safe_regions.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCKS = 64, BLOCK_SIZE = 32 };

struct metadata {
    size_t free_count;
    char *free_blocks[BLOCKS];
};

/* Accesses through this pointer are marked. It is in a region too, so nothing can redirect it. */
static COFFERDAM_SAFE_GLOBAL COFFERDAM_SAFE_ACCESS struct metadata *pool;

static void give_back(char *block) {
    if (pool->free_count == BLOCKS)
        abort();
    pool->free_blocks[pool->free_count++] = block;
}

static char *take(void) { return pool->free_count ? pool->free_blocks[--pool->free_count] : NULL; }

static void make_pool(void) {
    static char blocks[BLOCKS][BLOCK_SIZE];
    if (!(pool = cofferdam_safe_alloc(sizeof *pool)))
        abort();
    for (size_t index = 0; index < BLOCKS; index++)
        give_back(blocks[index]);
}

/* The planted bug: an attacker chooses both the address and the value. */
static void write_anywhere(void *volatile address, char *value) { *(char **)address = value; }

int main(int argc, char **argv) {
    (void)argv;
    static char role[BLOCK_SIZE] = "guest";
    make_pool();
    give_back(take());
    /* The next block would be the role, for the user's name to overwrite. */
    if (argc > 1)
        write_anywhere(&pool->free_blocks[BLOCKS - 1], role);
    strcpy(take(), "HIJACKED");
    printf("role: %s\n", role);
}
