/* Dies in every way, each time after spoiling its globals, its heap and a lock. */
#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static int global = 1;
static __thread int thread_local = 2;
static int *on_heap;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The compiler may assume nothing about these. */
static volatile int zero;
static void *volatile opaque;
static void *hide(const void *pointer) { opaque = (void *)pointer; return opaque; }

__attribute__((constructor)) static void load(void) {
    on_heap = malloc(sizeof *on_heap);
    *on_heap = 3;
}

/* 123 as loaded, or -1 if the lock is held. */
int state(void) {
    if (pthread_mutex_trylock(&lock) != 0) return -1;
    pthread_mutex_unlock(&lock);
    return 100 * global + 10 * thread_local + *on_heap;
}

void spoil(void) {
    global = thread_local = *on_heap = 9;
    hide(malloc(100));
    pthread_mutex_lock(&lock);
}

#define DEATH(name) \
    static void name##_now(void); \
    void name(void) { spoil(); name##_now(); zero = 0; } \
    static inline __attribute__((always_inline)) void name##_now(void)

DEATH(read_null) { zero = *(int *)hide((void *)8); }
DEATH(write_null) { *(int *)hide((void *)16) = 1; }
DEATH(write_constant) { *(char *)hide("constant") = 1; }
DEATH(write_code) { *(char *)hide(state) = 1; }
DEATH(jump_to_null) { ((void (*)(void))hide((void *)24))(); }
DEATH(jump_to_data) { ((void (*)(void))hide(on_heap))(); }
#ifdef __x86_64__
DEATH(undefined_instruction) { __asm__ volatile("ud2"); }
DEATH(privileged_instruction) { __asm__ volatile("hlt"); }
#else
DEATH(undefined_instruction) { __asm__ volatile("udf 0"); }
DEATH(privileged_instruction) { __asm__ volatile("eret"); }
#endif
DEATH(divide_by_zero) { zero = 100 / zero; }
DEATH(call_abort) { abort(); }
DEATH(fail_assertion) { assert(zero == 42); }
DEATH(call_exit) { exit(7); }
DEATH(terminate) { raise(SIGTERM); }
DEATH(lock_twice) { pthread_mutex_lock(&lock); }
DEATH(spin) { while (!zero) {} }
DEATH(free_twice) { void *block = malloc(32); free(hide(block)); free(opaque); }
DEATH(exhaust_memory) { for (;;) *(char *)hide(malloc(1 << 20)) = 1; }

DEATH(use_unmapped) {
    int *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(page, 4096);
    zero = *(int *)hide(page);
}

DEATH(overrun_heap) {
    memset(hide(malloc(5000)), 0xff, 5100 + zero);
    hide(malloc(6000));
}

DEATH(smash_canary) {
    char buffer[16];
    memset(hide(buffer), 'x', 64 + zero);
}

int recurse(int depth) {
    volatile int frame[32] = {depth};
    return zero ? 0 : recurse(depth + 1) + frame[0];
}
DEATH(overflow_stack) { zero = recurse(0); }

static void *read_null_in_thread(void *unused) { return *(void **)hide(unused); }
DEATH(crash_a_thread) {
    pthread_t thread;
    pthread_create(&thread, NULL, read_null_in_thread, NULL);
    pthread_join(thread, NULL);
}

static void *recurse_in_thread(void *unused) { zero = recurse(0); return unused; }
DEATH(overflow_a_thread) {
    pthread_t thread;
    pthread_create(&thread, NULL, recurse_in_thread, NULL);
    pthread_join(thread, NULL);
}

static void ignore(int signal) { (void)signal; }
DEATH(crash_with_a_handler) {
    signal(SIGSEGV, ignore);
    zero = *(int *)hide(NULL);
}

/* Weak, so that the C++ guest can be linked in or left out. */
extern void throw_uncaught(void) __attribute__((weak));
DEATH(throw_exception) { throw_uncaught(); }

__attribute__((noipa)) static int hidden_leaf(int *pointer) { return *pointer + zero; }
__attribute__((noinline)) int middle(int *pointer) { return hidden_leaf(pointer) + zero; }
int complain_and_crash(int lines, const char *path) {
    for (int line = 0; line < lines; line++) fprintf(stderr, "line %d \033[31m\n", line);
    return middle(hide(fopen(path, "r"))) + zero;
}
