#include "check.h"

#include <setjmp.h>
#include <sys/signalfd.h>

#define AUTODISARM ((int)(1u << 31))

static sigset_t blocked(int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    CHECK(sigprocmask(SIG_BLOCK, &set, NULL) == 0);
    return set;
}

static void handle(int signal, void (*handler)(int, siginfo_t *, void *)) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

static void queueing(void) {
    sigset_t set = blocked(SIGRTMIN);
    siginfo_t info;
    CHECK(kill(getpid(), SIGRTMIN) == 0 && sigqueue(getpid(), SIGRTMIN, (union sigval){5}) == 0);
    CHECK(raise(SIGRTMIN) == 0 && pthread_sigqueue(pthread_self(), SIGRTMIN, (union sigval){6}) == 0);
    const int values[] = {0, 6, 0, 5};
    for (int i = 0; i < 4; i++) {
        CHECK(sigwaitinfo(&set, &info) == SIGRTMIN && info.si_pid == getpid());
        CHECK((info.si_code == SI_QUEUE ? info.si_value.sival_int : 0) == values[i]);
    }
    FAILS(sigtimedwait(&set, &info, &(struct timespec){0, 0}), EAGAIN);
}

static void through_a_descriptor(void) {
    sigset_t set = blocked(SIGALRM);
    struct signalfd_siginfo info;
    struct pollfd ready = {signalfd(-1, &set, 0), POLLIN, 0};
    CHECK(poll(&ready, 1, 0) == 0 && sigqueue(getpid(), SIGALRM, (union sigval){9}) == 0);
    CHECK(poll(&ready, 1, 0) == 1 && read(ready.fd, &info, sizeof info) == sizeof info);
    CHECK(info.ssi_signo == SIGALRM && info.ssi_int == 9 && poll(&ready, 1, 0) == 0);
    ualarm(5000, 0);
    CHECK(read(ready.fd, &info, sizeof info) == sizeof info && info.ssi_code == SI_KERNEL);
}

static void from_a_descriptor(void) {
    sigset_t set = blocked(SIGRTMIN + 1);
    siginfo_t info;
    int ends[2];
    CHECK(pipe(ends) == 0 && fcntl(ends[0], F_SETOWN, getpid()) == 0);
    CHECK(fcntl(ends[0], F_SETSIG, SIGRTMIN + 1) == 0 && fcntl(ends[0], F_SETFL, O_ASYNC) == 0);
    CHECK(fcntl(ends[0], F_GETOWN) == getpid() && write(ends[1], "x", 1) == 1);
    CHECK(sigwaitinfo(&set, &info) > 0 && info.si_fd == ends[0] && info.si_code == POLL_IN);
}

static volatile int calls;
static sigjmp_buf escape;

static void open_the_page(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    stack_t stack;
    CHECK(sigaltstack(NULL, &stack) == 0 && stack.ss_flags & SS_DISABLE);
    CHECK(mprotect(info->si_addr, PAGE, PROT_READ | PROT_WRITE) == 0);
    calls++;
}

static void leave(int signal, siginfo_t *info, void *context) {
    (void)info, (void)context;
    siglongjmp(escape, signal);
}

static void faults(void) {
    stack_t stack = {.ss_sp = pages(16, MAP_PRIVATE), .ss_size = 16 * PAGE, .ss_flags = 0x100};
    FAILS(sigaltstack(&stack, NULL), EINVAL);
    stack.ss_flags = AUTODISARM;
    CHECK(sigaltstack(&stack, NULL) == 0);
    volatile char *page = pages(1, MAP_PRIVATE);
    handle(SIGSEGV, open_the_page);
    CHECK(mprotect((char *)page, PAGE, PROT_READ) == 0);
    *page = 3;
    CHECK(calls == 1 && *page == 3 && sigaltstack(NULL, &stack) == 0 && stack.ss_flags == AUTODISARM);

    handle(SIGILL, leave);
    handle(SIGTRAP, leave);
    if (sigsetjmp(escape, 1) == 0) __builtin_trap();
}

static void cpu_timer(void) {
    handle(SIGPROF, leave);
    double start = seconds(CLOCK_PROCESS_CPUTIME_ID);
    CHECK(setitimer(ITIMER_PROF, &(struct itimerval){.it_value.tv_usec = 60000}, NULL) == 0);
    CHECK(usleep(100000) == 0);
    if (sigsetjmp(escape, 1) == 0) {
        for (;;) calls++;
    }
    CHECK(seconds(CLOCK_PROCESS_CPUTIME_ID) - start > 0.04);
}

static void checks(void) {
    queueing();
    through_a_descriptor();
    from_a_descriptor();
    faults();
    cpu_timer();
}
