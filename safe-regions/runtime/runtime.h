/* What the runtime's files share. The runtime is not instrumented, so masking never stops it. */
#ifndef COFFERDAM_SAFE_REGIONS_RUNTIME_H
#define COFFERDAM_SAFE_REGIONS_RUNTIME_H

#include <stdbool.h>
#include <stddef.h>

#include "abi.h"

#define EXPORT __attribute__((visibility("default")))

static inline bool is_within(uintptr_t address, uintptr_t start, uintptr_t end) {
    return address - start < end - start;
}

static inline uintptr_t round_down(uintptr_t value, uintptr_t unit) { return value & -unit; }
static inline uintptr_t round_up(uintptr_t value, uintptr_t unit) { return (value + unit - 1) & -unit; }

static inline void switch_key(bool opens) {
    uint32_t rights;
    __asm__ volatile("rdpkru" : "=a"(rights) : "c"(0) : "edx");
    rights = opens ? rights & ~PKRU_BITS : rights | PKRU_CLOSED;
    __asm__ volatile("wrpkru" : : "a"(rights), "c"(0), "d"(0) : "memory");
}

/* ---- start.c */

/* A page that is read-only once the runtime has started. */
extern struct __attribute__((aligned(PAGE))) settings {
    enum technique technique;
    unsigned uses;
    bool has_key, has_xsave;
    char *ciphertext, *snapshot;
} settings;

/* Without the pass, nothing starts the runtime before the first allocation. */
void start_if_needed(void);
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void protect(uintptr_t start, size_t size, int rights);
/* Inaccessible address space that costs no memory and stays out of core dumps. Anywhere, for 0. */
char *reserve(uintptr_t start, size_t size);
_Noreturn void stop_access(uintptr_t address, bool writes);

/* ---- switches.c */

/* One recursive lock. It blocks signals, since a handler may make a marked access. */
void lock(void);
void unlock(void);
/* As a marked memmove would, under whichever technique is in use. Only one side is in a region. */
void read_region(void *to, uintptr_t from, size_t size);
void write_region(uintptr_t to, const void *from, size_t size);
void zero_region(uintptr_t start, size_t size);

/* ---- heap.c */

void start_heap(void);
/* Calls `visit` for the part of each arena in the range that has ever been allocated. */
void visit_heap(uintptr_t start, uintptr_t end, void visit(uintptr_t start, uintptr_t end));

/* ---- cipher.c */

void start_cipher(void);
EXPORT void __cofferdam_cipher_move(uintptr_t to, uintptr_t from, size_t size);
void cipher_zero(uintptr_t start, size_t size);
/* Decrypt a range of open pages in place, and encrypt what has changed there. Both need the lock. */
void cipher_expose(uintptr_t start, uintptr_t end);
void cipher_conceal(uintptr_t start, uintptr_t end);

/* ---- safe_stack.c */

void start_safe_stack(void);

#endif
