// Jobs whose cost lies in the pages that they write.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

#ifndef STATIC_BYTES
#define STATIC_BYTES (32 << 20)
#endif

enum { PAGE = 4096 };

static _Alignas(PAGE) volatile uint8_t pages[STATIC_BYTES];

// Writes one byte in each page, at a different place in each. The sum shows any earlier call.
EXPORT uint64_t write_pages(uint64_t bytes) {
    uint64_t sum = 0;
    for (uint64_t page = 0; page < bytes / PAGE; page++) sum += ++pages[page * PAGE + page * 64 % PAGE];
    return sum;
}

EXPORT uint64_t allocate(uint64_t bytes) {
    uint8_t *block = malloc(bytes);
    if (!block) abort();
    memset(block, 1, bytes);
    __asm__ volatile("" : : "r"(block) : "memory");
    free(block);
    return bytes;
}

#ifndef __wasm__
// The native side's rollback: a copy of as many bytes as a job has written.
EXPORT uint64_t copy_back(uint64_t bytes) {
    static uint8_t *saved;
    // The pages must be real ones, and not the kernel's one page of zeros.
    if (!saved) explicit_bzero(saved = malloc(sizeof pages), sizeof pages);
    memcpy((uint8_t *)pages, saved, bytes);
    return 0;
}
#endif
