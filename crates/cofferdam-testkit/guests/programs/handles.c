// Handles signals in the way that its argument names.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <unistd.h>

#define CASE(name) if (strcmp(argv[1], name) == 0)
#define PAGE 4096

static sigjmp_buf escape;
static siginfo_t last;
static volatile int count;
static int ends[2];

static void handle(int number, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    sigaction(number, &action, NULL);
}

static void tick_every(int microseconds) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void note(int, siginfo_t *info, void *) {
    last = *info;
    count++;
}

static void jump_out(int number, siginfo_t *info, void *context) {
    note(number, info, context);
    siglongjmp(escape, 1);
}

#ifdef __x86_64__
#define SKIPPED "mov $41, %%r11; ud2; mov %%rax, %0" : "=r"(result) : : "r11", "rax"
#define MISALIGNED "movaps 1(%0), %%xmm0" : : "r"(argv) : "xmm0"

// A collector tells reads from writes by the page fault's error code.
static int was_write(mcontext_t *state) { return state->gregs[REG_ERR] & 2; }

static void skip_instruction(int, siginfo_t *, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    registers[REG_RIP] += 2;
    registers[REG_RAX] = registers[REG_R11] + 1;
}
#else
#define SKIPPED "mov x16, 41; udf 0; mov %0, x0" : "=r"(result) : : "x16", "x0"
#define MISALIGNED "ldr x0, [%0]" : : "r"(1L << 50) : "x0"

static int was_write(mcontext_t *state) {
    struct _aarch64_ctx *record = (void *)state->__reserved;
    while (record->magic && record->magic != ESR_MAGIC) record = (void *)record + record->size;
    return record->magic ? ((struct esr_context *)record)->esr >> 6 & 1 : -1;
}

static void skip_instruction(int, siginfo_t *, void *context) {
    mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
    state->pc += 4;
    state->regs[0] = state->regs[16] + 1;
}
#endif

static void open_page(int, siginfo_t *info, void *context) {
    int rights = was_write(&((ucontext_t *)context)->uc_mcontext) ? PROT_WRITE : 0;
    mprotect((void *)((size_t)info->si_addr & -PAGE), PAGE, PROT_READ | rights);
    count++;
}

static void feed_pipe(int, siginfo_t *, void *) {
    if (++count == 3 && write(ends[1], "x", 1) != 1) abort();
}

static void use_registers(int, siginfo_t *, void *) {
    char text[64];
    count += snprintf(text, sizeof text, "%f %Lf", count * 1.5, count * 2.5L) > 0;
}

__attribute__((noinline)) static int recurse(volatile char *outer) {
    volatile char frame[200] = {*outer};
    return count < 0 ? 0 : recurse(frame) + frame[1];
}

static void read_and_escape(volatile char *address) {
    if (!sigsetjmp(escape, 1)) (void)*address;
    printf("signal %d, code %d, there %d\n", last.si_signo, last.si_code, last.si_addr == address);
}

static void overflow_and_escape(void) {
    if (!sigsetjmp(escape, 1)) recurse("");
    printf("overflow %d\n", count);
}

__attribute__((noinline)) static double compute(volatile int *terms) {
    double sum = 0;
    long double product = 1;
    for (int i = 1, end = *terms; i < end; i++) sum += 1.0 / i, product *= 1 + 1e-9L * (i & 3);
    return sum + product;
}

int main(int, char **argv) {
    char *pages = mmap(NULL, 8 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CASE("longjmp") {
        handle(SIGSEGV, jump_out, 0);
        for (int i = 0; i < 3; i++) read_and_escape(i % 2 ? pages + i : (char *)8);
    }
    CASE("mprotect") {
        handle(SIGSEGV, open_page, 0);
        int sum = ((volatile char *)pages)[5];
        memset(pages + 100, 1, 7 * PAGE);
        for (int i = 0; i < 8 * PAGE; i++) sum += pages[i];
        printf("%d faults, sum %d\n", count, sum);
    }
    CASE("skip") {
        handle(SIGILL, skip_instruction, 0);
        long result;
        __asm__ volatile(SKIPPED);
        printf("%ld\n", result);
    }
    CASE("misaligned") {
        handle(SIGSEGV, jump_out, 0);
        if (!sigsetjmp(escape, 1)) __asm__ volatile(MISALIGNED);
        printf("signal %d, code %d, at %p\n", last.si_signo, last.si_code, last.si_addr);
    }
    CASE("overflow") {
        sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, NULL);
        handle(SIGSEGV, jump_out, SA_ONSTACK);
        overflow_and_escape();
        overflow_and_escape();
    }
    CASE("past-the-file") {
        handle(SIGBUS, jump_out, 0);
        int file = open("empty", O_CREAT | O_RDWR, 0600);
        read_and_escape(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, file, 0));
    }
    CASE("restart") {
        char byte;
        if (pipe(ends)) return 1;
        handle(SIGALRM, feed_pipe, SA_RESTART);
        tick_every(10000);
        printf("restarted %zd\n", read(ends[0], &byte, 1));
        handle(SIGALRM, note, 0);
        printf("interrupted %d\n", read(ends[0], &byte, 1) == -1 && errno == EINTR);
        tick_every(0);
    }
    CASE("registers") {
        volatile int terms = 100000;
        double expected = compute(&terms);
        int wrong = 0;
        handle(SIGALRM, use_registers, 0);
        tick_every(1000);
        while (count < 50) wrong += compute(&terms) != expected;
        tick_every(0);
        printf("%d wrong\n", wrong);
    }
    CASE("suspend") {
        sigset_t none, all, after;
        sigemptyset(&none);
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        handle(SIGUSR1, note, 0);
        raise(SIGUSR1);
        printf("before %d\n", count);
        sigsuspend(&none);
        sigprocmask(SIG_SETMASK, NULL, &after);
        printf("after %d, blocked %d\n", count, sigismember(&after, SIGUSR1));
    }
    CASE("queue") {
        sigset_t set;
        sigemptyset(&set);
        sigaddset(&set, SIGRTMIN);
        sigprocmask(SIG_BLOCK, &set, NULL);
        for (int i = 1; i <= 3; i++) sigqueue(getpid(), SIGRTMIN, (union sigval){.sival_int = i});
        while (sigtimedwait(&set, &last, &(struct timespec){0, 0}) > 0)
            printf("code %d, value %d\n", last.si_code, last.si_value.sival_int);
    }
    return 0;
}
