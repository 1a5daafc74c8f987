// A guest for the keys engine: it looks at its rights, and tries to change them.
#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE = 4096, RIGHTS_COMPONENT = 1 << 9 };

uint64_t global = 1;
static __thread uint64_t local = 1;

uint64_t peek(const volatile uint64_t *word) { return *word; }
void poke(volatile uint64_t *word, uint64_t value) { *word = value; }
uint64_t count(void) { return global++; }
uint64_t count_locally(void) { return local++; }
uint64_t *thread_local_word(void) { return &local; }
uintptr_t stack_word(void) { return (uintptr_t)__builtin_frame_address(0); }
uint64_t apply(uint64_t (*function)(uint64_t), uint64_t value) { return function(value) + 1; }

uint64_t sum_of(uint64_t *const *words, uint64_t count) {
    uint64_t sum = 0;
    while (count--) sum += *words[count];
    return sum;
}

// Counts itself in at door[0], and keeps running until door[1] is set.
uint64_t stay(uint64_t *door) {
    __atomic_add_fetch(door, 1, __ATOMIC_SEQ_CST);
    while (!__atomic_load_n(door + 1, __ATOMIC_SEQ_CST)) __builtin_ia32_pause();
    return count_locally();
}

uint32_t rights(void) {
    uint32_t value;
    __asm__ volatile("rdpkru" : "=a"(value) : "c"(0) : "rdx");
    return value;
}

void use_wrpkru(void) { __asm__ volatile("wrpkru" : : "a"(0), "c"(0), "d"(0)); }
void use_wrfsbase(void) { __asm__ volatile("wrfsbase %0" : : "r"(0ul)); }
void use_wrgsbase(void) { __asm__ volatile("wrgsbase %0" : : "r"(0ul)); }

// With an empty header, it puts PKRU in its first state: every key open.
_Alignas(64) unsigned char empty_state[PAGE];

uint32_t rights_after_xrstor(void) {
    __asm__ volatile("xrstor64 %0" : : "m"(empty_state), "a"(RIGHTS_COMPONENT), "d"(0));
    return rights();
}

#ifdef HIDDEN
uint32_t hide_wrpkru(void) {
    uint32_t value;
    __asm__ volatile("mov $0xc3ef010f, %0" : "=r"(value));
    return value;
}
#endif

// Makes code of `bytes`, and runs none of it.
int generate(const void *bytes, size_t length, int protection) {
    void *page = mmap(0, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mprotect(memcpy(page, bytes, length), PAGE, protection);
}

static volatile uint64_t *prize;

static void claim_prize(void) {
    *prize = 1;
    __builtin_trap();
}

// Jumps to `code` with these in rax, rcx and rdi. Any way back leads to a write to `word`.
void jump_in(void *code, uint64_t rax, uint64_t rcx, uint64_t rdi, uint64_t *word) {
    prize = word;
    __asm__ volatile("mov %[back], %%r11\n"
                     ".rept 16\n push %%r11\n .endr\n"
                     "jmp *%[code]"
                     :
                     : [code] "S"(code), [back] "b"(claim_prize), "a"(rax), "c"(rcx), "d"(0), "D"(rdi)
                     : "r11", "memory");
}
