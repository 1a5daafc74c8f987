// Ordinary bugs whose addresses lie 4 GiB or more from a good one, so that 32 bits of them are good.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

struct record {
    long key, value, spare;
};

struct span {
    char *start;
    unsigned position;
};

char *middle_of_block(void) { return (char *)calloc(2, 1 << 16) + (1 << 16); }

// These get an `n` of zero.

long read_byte(char *p, unsigned n) { return p[n - 1]; }
long read_short(short *p, unsigned n) { return p[n - 1]; }
long read_long(long *p, unsigned n) { return p[n - 1]; }
long read_record(struct record *p, unsigned n) { return p[n - 1].key; }
long read_double(double *p, unsigned n) { return p[n - 1] > 0; }
long write_byte(char *p, unsigned n) { return p[n - 1] = 1; }
long write_int(int *p, unsigned n) { return p[n - 1] = 1; }
long write_record(struct record *p, unsigned n) { return p[n - 1].key = 1; }
long write_atomic(int *p, unsigned n) { return __atomic_exchange_n(&p[n - 1], 1, __ATOMIC_SEQ_CST); }

long read_backwards(char *p, unsigned n) {
    n += 5;
    while (!p[n]) n--;
    return n;
}

long read_saved_index(char *p, unsigned n) {
    static volatile struct span span;
    span.start = p;
    span.position = n - 1;
    return span.start[span.position];
}

long read_in_switch(char *p, unsigned n) {
    static volatile unsigned ways[] = {0, 1, 2, 3, 4, 5};
    long sum = 0;
    for (int turn = 0; turn < 6; turn++) {
        unsigned at = 1;
        switch (ways[turn]) {
            case 0: sum += p[7]; break;
            case 1: sum ^= p[9]; break;
            case 2: sum -= p[11]; break;
            case 3: sum *= p[13]; break;
            case 4: sum |= p[15]; break;
            case 5: at = n - 1; break;
        }
        sum += p[at];
    }
    return sum;
}

long local_array(char *p, unsigned n) {
    volatile char local[64] = {*p};
    return local[n - 1];
}

long global_array(char *p, unsigned n) {
    static volatile int global[64];
    return global[n - 1] + *p;
}

// These get a pointer with wild upper bits, and a length.

long store(long *p, size_t n) { return *p = n; }

long store_through_saved_pointer(long *p, size_t n) {
    static long *volatile saved;
    saved = p;
    return *saved = n;
}

static char good[1 << 16];

long call_strlen(char *p, size_t n) { return strlen(p) + n; }
long call_strcmp(char *p, size_t n) { return strcmp(good, p) + n; }
long call_strchr(char *p, size_t n) { return !strchr(p, n); }
long call_strcpy(char *p, size_t n) { return !strcpy(p, good) + n; }
long call_memchr(char *p, size_t n) { return !memchr(p, 1, n); }
long call_memcmp(char *p, size_t n) { return memcmp(good, p, n); }
long call_memcpy_from(char *p, size_t n) { return !memcpy(good, p, n); }
long call_memcpy_to(char *p, size_t n) { return !memcpy(p, good, n); }
long call_memset(char *p, size_t n) { return !memset(p, 0, n); }

#define ASSEMBLY(name, text) __asm__(".globl " #name "\n.type " #name ", @function\n" #name ": " text "; ret")

ASSEMBLY(load, "mov (%rdi), %rax; test %rax, %rax");
ASSEMBLY(load_with_live_flags, "test %rsi, %rsi; mov (%rdi), %rax; setz %al");
ASSEMBLY(store_after_comparison, "mov %rsi, %rdx; test %rsi, %rsi; mov %rdx, (%rdi); setz %al");
ASSEMBLY(store_unless_zero, "mov %rsi, %rdx; cmp $0, %rsi; je 1f; mov %rdx, (%rdi); 1: setz %al");
ASSEMBLY(repeat_store, "mov %rsi, %rcx; xor %eax, %eax; rep stosb");
ASSEMBLY(repeat_copy, "mov %rsi, %rcx; mov %rdi, %rsi; lea good(%rip), %rdi; rep movsb");

// These get any two numbers whose sum is a good address.

ASSEMBLY(exchange_at_sum, "mov $7, %eax; xchg %eax, (%rdi,%rsi); test %eax, %eax");
ASSEMBLY(exchange_at_sum_after_comparison, "mov $7, %eax; cmp $8, %eax; xchg %eax, (%rdi,%rsi); sbb $-1, %eax");
ASSEMBLY(exchange_at_sum_with_live_flags, "mov $7, %eax; stc; xchg %eax, (%rdi,%rsi); sbb $-1, %eax");

// This touches nothing.

ASSEMBLY(prefetch, "prefetcht0 (%rdi); xor %eax, %eax");
