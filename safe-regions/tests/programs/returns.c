/* Overwrites return addresses, after trying the control flow that a defence must not break. */
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <string.h>
#include <threads.h>
#include <ucontext.h>

#include "abi.h"
#include "check.h"

#define RETURN_ADDRESS ((void **)__builtin_frame_address(0) + 1)

long with_variable(void callback(long *variable, void **return_address));

static void hijacked(void) { _exit(REACHED); }
OPAQUE static void write_anywhere(void **volatile address, void *value) { *address = value; }

OPAQUE static void in_main_thread(void) {
    write_anywhere(RETURN_ADDRESS, hijacked);
    __asm__ volatile("");
}

static void *attack_thread(void *unused) { return in_main_thread(), unused; }

static void in_another_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, attack_thread, NULL);
    pthread_join(thread, NULL);
}

OPAQUE static void with_its_copy(void) {
    uintptr_t place = (uintptr_t)RETURN_ADDRESS;
#ifdef SHADOW_STACK
    write_anywhere((void **)(MIRROR_BASE + place % MIRROR_PERIOD), hijacked);
#endif
    write_anywhere((void **)place, hijacked);
    __asm__ volatile("");
}

#if __has_feature(safe_stack)
extern _Thread_local void *__safestack_unsafe_stack_ptr;

OPAQUE static void fill_array(void) {
    void *volatile array[4];
    array[0] = array[1] = array[2] = array[3] = (void *)hijacked;
    __asm__ volatile("" : : "r"(array));
}

OPAQUE static void through_the_unsafe_stack(void) {
    write_anywhere(&__safestack_unsafe_stack_ptr, RETURN_ADDRESS + 3);
    fill_array();
    __asm__ volatile("");
}

struct big {
    void *words[4];
};

/* SafeStack copies this argument to the unsafe stack, since its address escapes. */
OPAQUE void take_by_value(struct big copy) { __asm__ volatile("" : : "r"(&copy)); }

OPAQUE static void through_an_argument(void) {
    static struct big hijack = {{hijacked, hijacked, hijacked, hijacked}};
    write_anywhere(&__safestack_unsafe_stack_ptr, RETURN_ADDRESS + 3);
    take_by_value(hijack);
    __asm__ volatile("");
}

static void attack_library(long *variable, void **return_address) {
    (void)variable;
    write_anywhere(return_address, hijacked);
}

static void in_a_library(void) { with_variable(attack_library); }

/* A string that starts in the library's variable, and ends in its return address. */
static void overrun_library(long *variable, void **return_address) {
    char text[256] = {0};
    size_t distance = (size_t)((char *)return_address - (char *)variable);
    memset(text, 'x', distance + 1);
    strcpy((char *)variable, text);
    _exit(*(volatile char *)return_address == 'x' ? REACHED : 0);
}

static void by_a_string(void) { with_variable(overrun_library); }
#endif

static jmp_buf escape;
static volatile int signalled;

OPAQUE static int recurse(int depth, int escapes) {
    volatile char array[depth + 1];
    array[depth] = 1;
    if (!depth && escapes)
        longjmp(escape, 1);
    return depth ? recurse(depth - 1, escapes) + array[depth] : 0;
}

OPAQUE static int add(int count, ...) {
    va_list list;
    va_start(list, count);
    int total = 0;
    while (count--)
        total += va_arg(list, int);
    va_end(list);
    return total;
}

static int count_down(int left) {
    if (!left)
        return 0;
    __attribute__((musttail)) return count_down(left - 1);
}

static int compare(const void *left, const void *right) { return *(const int *)left - *(const int *)right; }
static void on_signal(int number, siginfo_t *details, void *context) { signalled = context && details->si_signo == number; }
static void set_variable(long *variable, void **return_address) { *variable = return_address != NULL; }
static volatile double half = 0.5;

/* The numbers stay in registers while the runtime looks at the write. */
static void keep_registers(long *variable, void **return_address) {
    double first = half * 3, second = half * 5;
    __asm__ volatile("" : "+x"(first), "+x"(second));
    *(volatile long *)variable = 0;
    __asm__ volatile("" : "+x"(first), "+x"(second));
    snprintf((char *)variable, sizeof *variable, "%c", (int)(first + second) + !return_address);
}

static void *work(void *depth) { return (void *)(intptr_t)recurse((int)(intptr_t)depth, 0); }
static void *leave(void *result) { pthread_exit(result); }
static int work_in_c11(void *depth) { return (int)(intptr_t)work(depth); }

static void check_threads(void) {
    for (intptr_t round = 0; round < 10; round++) {
        pthread_t first, second;
        void *depth, *result;
        CHECK(!pthread_create(&first, NULL, work, (void *)round) && !pthread_create(&second, NULL, leave, &first));
        CHECK(!pthread_join(first, &depth) && !pthread_join(second, &result));
        CHECK(depth == (void *)round && result == &first);
    }
    thrd_t thread;
    int depth;
    CHECK(thrd_create(&thread, work_in_c11, (void *)9) == thrd_success && thrd_join(thread, &depth) == thrd_success);
    CHECK(depth == 9);
}

/* Clang's SafeStack has no support for these. */
#if !__has_feature(safe_stack)
static ucontext_t outer, inner;

static void coroutine(void) { swapcontext(&inner, &outer); }

static void check_coroutines(void) {
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    inner.uc_link = &outer;
    makecontext(&inner, coroutine, 0);
    CHECK(!swapcontext(&outer, &inner) && recurse(3, 0) == 3 && !swapcontext(&outer, &inner));
}
#endif

int main(void) {
    if (!setjmp(escape))
        recurse(10, 1);
    CHECK(recurse(100, 0) == 100 && add(8, 1, 2, 3, 4, 5, 6, 7, 8) == 36 && !count_down(100));
    int numbers[] = {3, 1, 2};
    qsort(numbers, 3, sizeof *numbers, compare);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, NULL);
    raise(SIGUSR1);
    CHECK(numbers[0] == 1 && signalled && with_variable(set_variable) == 1);
    CHECK(with_variable(keep_registers) == 4);
    check_threads();

    try_attack("in_main_thread", in_main_thread);
    try_attack("in_another_thread", in_another_thread);
    try_attack("with_its_copy", with_its_copy);
#if __has_feature(safe_stack)
    try_attack("through_the_unsafe_stack", through_the_unsafe_stack);
    try_attack("through_an_argument", through_an_argument);
    try_attack("by_a_string", by_a_string);
    try_attack("in_a_library", in_a_library);
#else
    check_coroutines();
#endif
}
