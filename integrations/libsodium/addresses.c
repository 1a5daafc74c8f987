/* From an address to its allocation: a table of two levels, like a page table. */
#include <sys/mman.h>

#include "allocation.h"

#define PAGE_BITS 12
#define LEVEL_BITS 18
#define ENTRIES (1ul << LEVEL_BITS)

typedef struct allocation *_Atomic entry;
static entry *_Atomic leaves[ENTRIES];

struct allocation *find_allocation(const void *address) {
    uintptr_t page = (uintptr_t)address >> PAGE_BITS;
    entry *leaf = page / ENTRIES < ENTRIES ? leaves[page / ENTRIES] : NULL;
    return leaf ? leaf[page % ENTRIES] : NULL;
}

bool set_allocation(cofferdam_span pages, struct allocation *allocation) {
    uintptr_t first = (uintptr_t)pages.data >> PAGE_BITS, end = first + (pages.size >> PAGE_BITS);
    for (uintptr_t index = first / ENTRIES; index <= (end - 1) / ENTRIES; index++) {
        if (index >= ENTRIES)
            return false;
        if (leaves[index])
            continue;
        void *leaf = mmap(NULL, ENTRIES * sizeof(entry), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (leaf == MAP_FAILED)
            return false;
        leaves[index] = leaf;
    }
    for (uintptr_t page = first; page < end; page++)
        leaves[page / ENTRIES][page % ENTRIES] = allocation;
    return true;
}
