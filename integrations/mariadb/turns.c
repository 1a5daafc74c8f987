/*
 * There are about a dozen keys for any number of connections.
 *
 * Moving a key takes two system calls that interrupt every CPU. If busy connections took keys in
 * strict rotation, each request would pay for that. So while the CPUs are kept busy by connections
 * that have keys, one that has none waits for them to do a batch of requests.
 *
 * A statement may also compute for hours. So while others wait, a signal makes it step aside.
 */
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "stacks.h"

#define BATCH 48
/* No request waits longer for its turn. */
#define PATIENCE_NS 30000000
/* A yield that comes back sooner has found no other thread to run. */
#define IDLE_NS 8000
#define TICK_US 5000
#define PREEMPT (SIGRTMAX - 1)

THREAD_LOCAL volatile bool has_been_signalled;

static _Atomic unsigned long tick = 1, served_with_key;
static _Atomic unsigned waiters;
static void *allocator;

bool try_open(cofferdam_vault *vault) {
    waiters++;
    cofferdam_status status = cofferdam_vault_open(vault, true);
    waiters--;
    if (status != COFFERDAM_UNAVAILABLE)
        must(status);
    return !status;
}

void open_own_stack(void) {
    while (!try_open(own_stack->vault)) {}
    atomic_store_explicit(&own_stack->running_since, tick, memory_order_relaxed);
}

void close_own_stack(void) {
    atomic_store_explicit(&own_stack->running_since, 0, memory_order_relaxed);
    must(cofferdam_vault_close(own_stack->vault));
}

static long long now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Yields, and says whether this CPU had other work while connections with keys were served. */
static bool others_are_busy(void) {
    unsigned long before = served_with_key;
    long long start = now(CLOCK_MONOTONIC);
    NEXT(sched_yield)();
    return served_with_key != before && now(CLOCK_MONOTONIC) - start > IDLE_NS;
}

void await_turn(void) {
    static pthread_mutex_t turnstile = PTHREAD_MUTEX_INITIALIZER;
    cofferdam_vault_state state;
    must(cofferdam_vault_query(own_stack->vault, &state));
    if (state.has_key) {
        atomic_fetch_add_explicit(&served_with_key, 1, memory_order_relaxed);
    } else if (others_are_busy()) {
        long long end = now(CLOCK_MONOTONIC) + PATIENCE_NS;
        if (!pthread_mutex_clocklock(&turnstile, CLOCK_MONOTONIC, &(struct timespec){end / 1000000000, end % 1000000000})) {
            unsigned long first = served_with_key;
            while (served_with_key - first < BATCH && now(CLOCK_MONOTONIC) < end && others_are_busy()) {}
            pthread_mutex_unlock(&turnstile);
        }
    }
}

void step_aside(void) {
    bool is_open = own_stack && own_stack->running_since;
    if (is_open)
        close_own_stack();
    NEXT(usleep)(1000);
    if (is_open)
        open_own_stack();
}

static void *object_at(void *address) {
    struct dl_find_object found;
    return _dl_find_object(address, &found) ? NULL : found.dlfo_link_map;
}

/* True if the signal has interrupted a system call that waits, and that no allocator makes. */
static bool was_blocked(const greg_t *registers) {
    static const long restarted[] = {SYS_read, SYS_write, SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_connect, SYS_openat,
                                     SYS_flock, SYS_fcntl, SYS_wait4};
    static const char instruction[] = {0x0f, 0x05};
    const char *next = (const char *)registers[REG_RIP];
    for (size_t index = 0; index < sizeof restarted / sizeof *restarted; index++)
        if (registers[REG_RAX] == restarted[index])
            return !memcmp(next, instruction, sizeof instruction);
    return registers[REG_RAX] == -EINTR && !memcmp(next - sizeof instruction, instruction, sizeof instruction);
}

/* Opening a vault may allocate, and Cofferdam's own locks are never held on a protected stack. */
static void on_preempt(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    ucontext_t *frame = context;
    greg_t *registers = frame->uc_mcontext.gregs;
    has_been_signalled = true;
    if (!is_on_own_stack((void *)registers[REG_RSP]) || registers[REG_EFL] & TRAP_FLAG ||
        (object_at((void *)registers[REG_RIP]) == allocator && !was_blocked(registers)))
        return;
    int error = errno;
    take_rights_from(frame);
    step_aside();
    leave_rights_in(frame);
    errno = error;
}

static void *preempt_long_runners(void *unused) {
    for (size_t next = 0;; tick++) {
        NEXT(usleep)(TICK_US);
        for (size_t left = stack_count, wanted = waiters; left && wanted; left--) {
            struct stack *stack = &stacks[next++ % stack_count];
            unsigned long since = stack->running_since;
            if (since && since < tick)
                tgkill(getpid(), stack->thread, PREEMPT), wanted--;
        }
    }
    return unused;
}

void start_turns(void) {
    allocator = object_at(dlsym(RTLD_DEFAULT, "malloc"));
    sigaction(PREEMPT, &(struct sigaction){.sa_sigaction = on_preempt, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
    pthread_t thread;
    if (NEXT(pthread_create)(&thread, NULL, preempt_long_runners, NULL))
        stop("cannot start the thread that shares the protection keys: raise `ulimit -u`");
}
