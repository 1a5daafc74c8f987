/*
 * The allocator of safe regions. Each power of two has an arena, so a block's address gives its size
 * and its alignment. The allocator's own state is in arena 0, and is protected like any region.
 */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

#pragma GCC visibility push(default)
#include "cofferdam_safe_regions.h"
#pragma GCC visibility pop

#define ARENA_SIZE (8 * GIB)
#define ARENAS (HEAP_SIZE / ARENA_SIZE)
#define MIN_BLOCK UINT64_C(16)
#define MAX_BLOCK (4 * GIB)

struct arena {
    uintptr_t used, first_free;
};

/* The start of a free block. The rest is zeros. */
struct free_block {
    uintptr_t next, tag;
};

static uintptr_t start_of(size_t arena) { return HEAP + arena * ARENA_SIZE; }
static size_t block_size(size_t arena) { return MIN_BLOCK << (arena - 1); }
static uintptr_t free_tag(uintptr_t block) { return block ^ UINT64_C(0xf4eeb10cf4eeb10c); }

/* Arena 0 needs no state, which leaves its place to PROBE. */
static uintptr_t state_of(size_t arena) { return HEAP + arena * sizeof(struct arena); }

static struct arena load(size_t arena) {
    struct arena state;
    read_region(&state, state_of(arena), sizeof state);
    return state;
}

void start_heap(void) { zero_region(HEAP, ARENAS * sizeof(struct arena)); }

void visit_heap(uintptr_t start, uintptr_t end, void visit(uintptr_t, uintptr_t)) {
    for (size_t arena = 1; arena < ARENAS; arena++) {
        uintptr_t first = start_of(arena);
        if (end <= first || start >= first + ARENA_SIZE)
            continue;
        uintptr_t last = first + load(arena).used;
        visit(start > first ? start : first, end < last ? end : last);
    }
}

static uintptr_t take_block(size_t arena) {
    struct arena state = load(arena);
    uintptr_t block = state.first_free;
    if (block) {
        read_region(&state.first_free, block, sizeof state.first_free);
        zero_region(block, sizeof(struct free_block));
    } else if (state.used < ARENA_SIZE) {
        block = start_of(arena) + state.used;
        state.used += block_size(arena);
        zero_region(block, block_size(arena));
    }
    write_region(state_of(arena), &state, sizeof state);
    return block;
}

void *cofferdam_safe_alloc(size_t size) {
    uintptr_t block = 0;
    if (size <= MAX_BLOCK) {
        size_t arena = 1;
        while (block_size(arena) < size)
            arena++;
        lock();
        start_if_needed();
        block = take_block(arena);
        unlock();
    }
    if (!block)
        errno = ENOMEM;
    return (void *)block;
}

static bool is_live(uintptr_t block, size_t arena) {
    if (!settings.technique || !is_within(arena, 1, ARENAS) || block % block_size(arena) ||
        block - start_of(arena) >= load(arena).used)
        return false;
    uintptr_t tag;
    read_region(&tag, block + offsetof(struct free_block, tag), sizeof tag);
    bool is_free = tag == free_tag(block);
    explicit_bzero(&tag, sizeof tag);
    return !is_free;
}

void cofferdam_safe_free(void *region) {
    uintptr_t block = (uintptr_t)region;
    if (!block)
        return;
    size_t arena = (block - HEAP) / ARENA_SIZE;
    lock();
    if (!is_live(block, arena))
        die("cofferdam_safe_free: %p is already free, or is not from cofferdam_safe_alloc", region);
    struct arena state = load(arena);
    zero_region(block, block_size(arena));
    write_region(block, &(struct free_block){state.first_free, free_tag(block)}, sizeof(struct free_block));
    state.first_free = block;
    write_region(state_of(arena), &state, sizeof state);
    unlock();
}

/* Each module that defines an inline variable places it, and the first one wins. */
EXPORT void __cofferdam_place_global(void **slot, size_t size, void *first_value, size_t first_size) {
    if (!*slot) {
        if (!(*slot = cofferdam_safe_alloc(size)))
            die("there is no room for a safe global of %zu bytes: the limit is 4 GiB", size);
        if (first_size)
            write_region((uintptr_t)*slot, first_value, first_size);
        protect((uintptr_t)slot, PAGE, PROT_READ);
    }
    if (first_size)
        explicit_bzero(first_value, first_size);
}
