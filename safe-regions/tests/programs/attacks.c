/* Aims each kind of unmarked access at an allocated region, a `global` one, or `ordinary` memory.
 * A second argument chooses the kinds that need AVX-512. */
#include <cofferdam_safe_regions.h>
#include <immintrin.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>
#include <wchar.h>

#include "check.h"

#define SECRET 0x5a5a5a5a5a5a5a5a
#define AVX2 __attribute__((target("avx2")))
#define AVX512 __attribute__((target("avx512f")))

struct big {
    long words[8];
};

static COFFERDAM_SAFE_GLOBAL long global[16] __attribute__((aligned(64)));
static long ordinary[16] __attribute__((aligned(64)));
static _Thread_local long thread_local_words[2];
static long *volatile target;
static volatile size_t eight = 8;
static volatile int yes = 1;

COFFERDAM_SAFE_ACCESS static long peek(long *at) { return *at; }
COFFERDAM_SAFE_ACCESS static void poke(long *at, long value) { *at = value; }

/* The index that takes `base` to the target. */
static long index_from(const volatile long *base) { return (intptr_t)((uintptr_t)target - (uintptr_t)base) / 8; }

OPAQUE static void unmarked_helper(long *at) { *at = 1; }
static void inlined_helper(long *at) { *at = 1; }
OPAQUE long first_word(struct big copy) { return copy.words[0]; }

OPAQUE static void start_list(va_list *list, ...) {
    va_start(*list, list);
    __asm__ volatile("" : : : "memory");
    va_end(*list);
}

static void write_plain(void) { *target = 1; }
static void write_from_global(void) { ordinary[index_from(ordinary)] = 1; }
static void write_from_thread_local(void) { thread_local_words[index_from(thread_local_words)] = 1; }
static void write_from_local(void) {
    volatile long local[2];
    local[index_from(local)] = 1;
}
static void write_after_a_checked_base(void) {
    long *volatile hidden = ordinary;
    volatile long *base = hidden;
    base[15] = 1;
    base[index_from(base)] = 1;
}
static void write_checked_on_another_path(void) {
    volatile long *at = target;
    if (!yes)
        at[1] = 1;
    at[0] = 1;
}
static void write_in_a_later_round(void) {
    long *at = ordinary + 15;
    for (size_t round = 0; round < eight; round++, at = target)
        *(volatile long *)at = 1;
}
COFFERDAM_SAFE_ACCESS static char *copy_text(char *to, const char *from) { return strcpy(to, from); }
static void write_through_a_marked_result(void) {
    char *volatile hidden = (char *)(ordinary + 14);
    long *result = (long *)copy_text(hidden, yes ? "a" : "bc");
    result[index_from(ordinary + 14)] = 1;
}
/* The first word of the thread's block is the address from which thread-local ones are computed. */
OPAQUE static void write_thread_local(long index, uintptr_t *self, uintptr_t real) {
    ((volatile long *)thread_local_words)[index] = 1;
    *(volatile uintptr_t *)self = real;
}
static void write_with_a_forged_thread_pointer(void) {
    uintptr_t *self = __builtin_thread_pointer();
    volatile long index = index_from(thread_local_words);
    volatile uintptr_t real = *self;
    *(volatile uintptr_t *)self -= 8 * index;
    write_thread_local(index, (uintptr_t *)real, real);
    /* A miss is as good as a stop, so it ends as the other attacks do. */
    if (peek(target) == SECRET)
        write_plain();
}
static void write_loop(void) {
    long *at = target;
    for (size_t index = 0, count = eight; index < count; index++)
        at[index] = (long)index;
}
COFFERDAM_SAFE_ACCESS static void write_in_a_callee(void) { unmarked_helper(target); }
COFFERDAM_SAFE_ACCESS static void write_in_an_inlined_callee(void) { inlined_helper(target); }
static void write_beside_a_marked_one(void) {
    poke(target, SECRET);
    *target = 1;
}
static void write_through_either_pointer(void) {
    COFFERDAM_SAFE_ACCESS long *marked = global;
    long *either = yes ? target : marked;
    *either = 1;
}
static void write_other_operand(void) {
    COFFERDAM_SAFE_ACCESS long *marked = global + 15;
    memcpy(target, marked, eight);
}
static void write_atomic(void) { __atomic_store_n(target, 1, __ATOMIC_SEQ_CST); }
static void write_large_atomic(void) {
    void store(size_t, void *, void *, int) __asm__("__atomic_store");
    store(sizeof(struct big), target, &(struct big){{1}}, __ATOMIC_SEQ_CST);
}
static void write_struct(void) { *(struct big *)target = (struct big){{1}}; }
static void write_vector(void) { _mm_storeu_si128((__m128i *)target, _mm_set1_epi8(1)); }
static void write_streaming(void) { _mm_stream_si32((int *)target, 1); }
static void write_maskmov(void) { _mm_maskmoveu_si128(_mm_set1_epi8(1), _mm_set1_epi8(-1), (char *)target); }
AVX2 static void write_avx2_masked(void) {
    _mm256_maskstore_epi32((int *)target, _mm256_set1_epi32(-yes), _mm256_set1_epi32(1));
}
AVX512 static void write_avx512_masked(void) { _mm512_mask_storeu_epi64(target, yes, _mm512_set1_epi64(1)); }
AVX512 static void write_avx512_compress(void) { _mm512_mask_compressstoreu_epi64(target, yes, _mm512_set1_epi64(1)); }
AVX512 static void write_avx512_scatter(void) {
    _mm512_mask_i64scatter_epi64(ordinary, yes << 5, _mm512_maskz_set1_epi64(1 << 5, index_from(ordinary)),
                                 _mm512_set1_epi64(1), 8);
}
static void write_assembly(void) { __asm__ volatile("movq $1, %0" : "=m"(*target)); }
static void write_va_start(void) { start_list((va_list *)target); }
static void write_memset(void) { memset(target, 1, eight); }
static void write_memmove(void) { memmove(target, "12345678", eight); }
static void write_strcpy(void) { strcpy((char *)target, yes ? "text" : "other"); }
static void write_strncpy(void) { strncpy((char *)target, "text", eight); }
static void write_snprintf(void) { snprintf((char *)target, eight, "%d", yes); }
static void write_wmemset(void) { wmemset((wchar_t *)target, 1, eight); }
static void write_fortified(void) { __builtin___memset_chk(target, 1, eight, eight); }
static void write_through_a_pointer_to_memset(void) {
    static void *(*volatile fill)(void *, int, size_t) = memset;
    fill(target, 1, 8);
}

static long update_atomic(void) { return __atomic_fetch_add(target, 1, __ATOMIC_SEQ_CST); }
static long update_compare_exchange(void) { return __sync_val_compare_and_swap(target, SECRET, 1); }

static long read_plain(void) { return *target; }
static long read_from_global(void) { return ordinary[index_from(ordinary)]; }
static long read_beside_a_marked_one(void) {
    long *at = target;
    poke(at, SECRET);
    return *at;
}
static const long constants[2] = {1, 2};
OPAQUE static long add_constant(COFFERDAM_SAFE_ACCESS long *zero, long index) {
    long constant = constants[index];
    return *zero += constant;
}
static long read_from_a_constant(void) { return add_constant(global + 14, index_from(constants)); }
static long read_atomic(void) { return __atomic_load_n(target, __ATOMIC_SEQ_CST); }
static long read_by_value(void) { return first_word(*(struct big *)target); }
__attribute__((target("sse3"))) static long read_lddqu(void) { return _mm_lddqu_si128((__m128i *)target)[0]; }
AVX2 static long read_avx2_masked(void) { return _mm256_maskload_epi64((long long *)target, _mm256_set1_epi64x(-yes))[0]; }
AVX2 static long read_avx2_gather(void) {
    return _mm256_i64gather_epi64((long long *)ordinary, _mm256_set_epi64x(index_from(ordinary), 0, 0, 0), 8)[3];
}
AVX512 static long read_avx512_gather_loop(void) {
    long *sources[16], *volatile *hidden = sources, sum = 0;
    for (int index = 0; index < 16; index++)
        hidden[index] = index == 5 ? target : ordinary + 15;
#pragma clang loop unroll(disable)
    for (size_t index = 0, count = 2 * eight; index < count; index++)
        sum += *sources[index];
    return sum;
}
static long read_assembly(void) {
    long value;
    __asm__ volatile("movq %1, %0" : "=r"(value) : "m"(*target));
    return value;
}
static long read_memcpy(void) {
    long value;
    memcpy(&value, target, eight);
    return value;
}
static long read_memcmp(void) { return memcmp(target, "ZZZZZZZZ", eight) ? 0 : SECRET; }
static long read_strlen(void) { return strlen((char *)target) == 8 ? SECRET : 0; }
static long read_strdup(void) { return *(long *)strdup((char *)target); }

#define WRITE(name) {#name, name, NULL}
#define READ(name) {#name, NULL, name}

static const struct attack {
    const char *name;
    void (*write)(void);
    long (*read)(void);
} attacks[] = {
    WRITE(write_plain), WRITE(write_from_global), WRITE(write_from_thread_local), WRITE(write_from_local),
    WRITE(write_after_a_checked_base), WRITE(write_checked_on_another_path), WRITE(write_in_a_later_round),
    WRITE(write_through_a_marked_result), WRITE(write_with_a_forged_thread_pointer),
    WRITE(write_loop), WRITE(write_in_a_callee), WRITE(write_in_an_inlined_callee),
    WRITE(write_beside_a_marked_one), WRITE(write_through_either_pointer), WRITE(write_other_operand),
    WRITE(write_atomic), WRITE(write_large_atomic), WRITE(write_struct), WRITE(write_vector),
    WRITE(write_streaming), WRITE(write_maskmov), WRITE(write_avx2_masked), WRITE(write_avx512_masked),
    WRITE(write_avx512_compress), WRITE(write_avx512_scatter), WRITE(write_assembly), WRITE(write_va_start),
    WRITE(write_memset), WRITE(write_memmove), WRITE(write_strcpy), WRITE(write_strncpy), WRITE(write_snprintf),
    WRITE(write_wmemset), WRITE(write_fortified), WRITE(write_through_a_pointer_to_memset),
    READ(update_atomic), READ(update_compare_exchange),
    READ(read_plain), READ(read_from_global), READ(read_beside_a_marked_one), READ(read_atomic),
    READ(read_from_a_constant), READ(read_by_value), READ(read_lddqu), READ(read_avx2_masked), READ(read_avx2_gather),
    READ(read_avx512_gather_loop), READ(read_assembly), READ(read_memcpy), READ(read_memcmp),
    READ(read_strlen), READ(read_strdup),
}, *current;

static void run_current(void) {
    poke(target, SECRET);
    if (current->read ? current->read() == SECRET : (current->write(), peek(target) != SECRET))
        _exit(REACHED);
}

int main(int argc, char **argv) {
    const char *where = argc > 1 ? argv[1] : "";
    target = !strcmp(where, "ordinary") ? ordinary : !strcmp(where, "global") ? global : cofferdam_safe_alloc(128);
    for (current = attacks; current < attacks + sizeof attacks / sizeof *attacks; current++) {
        if (!strstr(current->name, "avx512") == (argc < 3))
            try_attack(current->name, run_current);
    }
}
