// Built without canaries. Some functions change a return address, and the rest only seem to.

#include <csetjmp>
#include <csignal>
#include <cstring>
#include <pthread.h>
#include <semaphore.h>
#include <stdexcept>
#include <ucontext.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define RETURN_ADDRESS (static_cast<void *volatile *>(__builtin_frame_address(0))[1])

APART static void hijacked() { _exit(42); }

APART static void overflow(const void *from, size_t length) {
    char buffer[16];
    memcpy(buffer, from, length);
    asm volatile("" : : "r"(buffer) : "memory");
}

APART static void return_to(void *address) { RETURN_ADDRESS = address; }

APART static void return_past_caller() {
    return_to(__builtin_return_address(0));
    asm volatile("");
}

APART static long descend(long depth, void (*at_bottom)()) {
    if (depth == 0) at_bottom();
    long below = depth == 0 ? 0 : descend(depth - 1, at_bottom);
    asm volatile("" : "+r"(below));
    return below + 1;
}

static jmp_buf landing;
static ucontext_t outer, inner;
static sem_t asleep, woken;
static pthread_t sleeper;
static void *volatile *sleepers_return_address;
static volatile long ticks;

APART static void *sleep_in_a_call(void *) {
    sleepers_return_address = &RETURN_ADDRESS;
    sem_post(&asleep);
    sem_wait(&woken);
    return reinterpret_cast<void *>(7);
}

extern "C" {

void overflow_a_buffer() {
    void (*addresses[8])();
    for (auto &address : addresses) address = hijacked;
    overflow(addresses, sizeof addresses);
}

void skip_a_caller() {
    return_past_caller();
    _exit(42);
}

void change_it_after_longjmp() {
    if (!setjmp(landing)) descend(10, [] { longjmp(landing, 1); });
    return_to(reinterpret_cast<void *>(hijacked));
}

void change_it_before_a_callback(void (*callback)()) {
    RETURN_ADDRESS = reinterpret_cast<void *>(hijacked);
    callback();
}

long jump_far() {
    if (setjmp(landing)) return 7;
    return descend(100, [] { longjmp(landing, 1); });
}

long throw_far() {
    try {
        return descend(100, [] { throw std::runtime_error("seven!!"); });
    } catch (const std::exception &error) {
        return strlen(error.what());
    }
}

long recurse_deeply() { return descend(100000, [] {}) - 99994; }

long handle_signals() {
    ticks = 0;
    signal(SIGUSR1, [](int) { ticks = ticks + 1; });
    while (ticks < 7) raise(SIGUSR1);
    return ticks;
}

long switch_contexts() {
    static char stack[1 << 16];
    ticks = 0;
    getcontext(&inner);
    inner.uc_stack = {stack, 0, sizeof stack};
    makecontext(&inner, [] { for (;;) ticks = ticks + 1, swapcontext(&inner, &outer); }, 0);
    while (ticks < 4) swapcontext(&outer, &inner);
    getcontext(&outer);
    ticks = ticks + 1;
    if (ticks < 7) setcontext(&outer);
    return ticks;
}

void start_sleeper() {
    sem_init(&asleep, 0, 0);
    sem_init(&woken, 0, 0);
    pthread_create(&sleeper, nullptr, sleep_in_a_call, nullptr);
    sem_wait(&asleep);
}

void change_the_sleepers() { *sleepers_return_address = reinterpret_cast<void *>(hijacked); }

long join_sleeper() {
    void *result;
    sem_post(&woken);
    pthread_join(sleeper, &result);
    return reinterpret_cast<long>(result);
}
}
