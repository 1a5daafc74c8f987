/* Small things for a host to call. Most tests call the C library's own functions beside them. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/times.h>
#include <time.h>
#include <unistd.h>

long counter;
__thread long per_thread = 5;
static void *volatile opaque;

long count(void) { return ++counter; }
long get_per_thread(void) { return per_thread; }
long peek(volatile long *address) { return *address; }
void poke(volatile long *address, long value) { *address = value; }
void crash(void) { *(volatile int *)opaque = 0; }

/* The least that a clock of CPU time shows for much work and no system call, in microseconds. */
long cpu_time_of_work(long steps) {
    struct rusage before, after;
    struct tms ticks_before, ticks_after;
    long least = -clock();
    getrusage(RUSAGE_SELF, &before), times(&ticks_before);
    for (volatile long product = 1; steps > 0; steps--) product = product * 3 % 1000003;
    getrusage(RUSAGE_SELF, &after), times(&ticks_after);
    least += clock();
    timersub(&after.ru_utime, &before.ru_utime, &after.ru_utime);
    long used = after.ru_utime.tv_sec * 1000000 + after.ru_utime.tv_usec;
    long ticked = (ticks_after.tms_utime - ticks_before.tms_utime) * 10000;
    return used < least && used < ticked ? used : ticked < least ? ticked : least;
}

typedef long (*unary)(long);
static unary remembered;

long twice(long number) { return 2 * number; }
unary get_twice(void) { return twice; }
void remember(unary function) { remembered = function; }
long call_remembered(long number) { return remembered(number); }

/* Counts, so that a rollback shows, and keeps a frame alive across the call. */
long apply(unary function, long number) {
    volatile long frame[8] = {number};
    counter++;
    long result = function(number);
    return frame[0] == number ? result : -1;
}

int errno_after(unary function) {
    errno = EDOM;
    function(0);
    return errno;
}

static jmp_buf escape;
void jump_out(void) { longjmp(escape, 1); }
int set_jump_and_call(unary function) {
    if (setjmp(escape)) return 1;
    function(0);
    return 0;
}

/* Takes ownership unless told otherwise, as SQLite's bind functions do. */
int is_transient(void (*destructor)(void *)) { return destructor == (void (*)(void *))-1; }

struct picture { unsigned char height; unsigned char **rows; long sum; };
void sum_rows(struct picture *picture, int width) {
    for (int row = 0; row < picture->height; row++)
        for (int column = 0; column < width; column++) picture->sum += picture->rows[row][column];
}

void spin(void) { for (;;) opaque = NULL; }
void call_then_spin(unary function) { function(0); spin(); }
void call_then_sleep(unary function) { function(0); sleep(100000); }
void call_for_ever(unary function) { for (;;) function(0); }
void churn_heap(void) { for (;;) free(opaque = malloc(1 << 20)); }
void leak_heap(void) { for (;;) opaque = malloc(1 << 16); }
void sleep_long(void) { sleep(100000); }

void read_empty_pipe(void) {
    int ends[2];
    if (pipe(ends) == 0 && read(ends[0], ends, 1) < 0) abort();
}

void block_signals_and_spin(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    spin();
}

long use_stack(long kib) {
    volatile char frame[1024];
    frame[0] = 1;
    return kib == 0 ? 0 : use_stack(kib - 1) + frame[0];
}

static void *idle(void *unused) { sleep(100000); return unused; }

/* Each of these takes as many as it can get, up to `most`, and says how many that was. */
int take_threads(int most) {
    pthread_t thread;
    int taken = 0;
    while (taken < most && pthread_create(&thread, NULL, idle, NULL) == 0) taken++;
    return taken;
}

int take_descriptors(int most) {
    int taken = 0;
    while (taken < most && dup(0) >= 0) taken++;
    return taken;
}

int take_mappings(int most) {
    int taken = 0;
    while (taken < most && mmap(NULL, 4096, taken % 2 ? PROT_READ : PROT_NONE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) taken++;
    return taken;
}

static volatile sig_atomic_t caught;
static void note(int signal) { caught = 100 * caught + signal; }

/* The signals in the order of their arrival, two digits each. */
int signal_self(void) {
    sigset_t held;
    sigemptyset(&held);
    sigaddset(&held, SIGUSR1);
    caught = 0;
    signal(SIGUSR1, note);
    signal(SIGUSR2, note);
    signal(SIGTERM, note);
    sigprocmask(SIG_BLOCK, &held, NULL);
    raise(SIGUSR1);
    kill(getpid(), SIGUSR2);
    pthread_kill(pthread_self(), SIGTERM);
    sigprocmask(SIG_UNBLOCK, &held, NULL);
    return caught;
}

int pause_until_alarm(void) {
    sigset_t held, none;
    sigemptyset(&held);
    sigaddset(&held, SIGALRM);
    caught = 0;
    signal(SIGALRM, note);
    sigprocmask(SIG_BLOCK, &held, &none);
    alarm(1);
    return sigsuspend(&none) < 0 && errno == EINTR ? caught : -1;
}

int spin_until_timer(void) {
    caught = 0;
    signal(SIGALRM, note);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 2000}, NULL);
    while (!caught) {}
    return caught;
}

static unsigned char *code;

/* Makes a generated function that returns `number`. */
void compile(int number) {
    if (!code)
        code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef __x86_64__
    code[0] = 0xb8;
    memcpy(code + 1, &number, 4);
    code[5] = 0xc3;
#else
    const unsigned load_and_return[] = {0x18000040, 0xd65f03c0, (unsigned)number};
    memcpy(code, load_and_return, sizeof load_and_return);
    __builtin___clear_cache(code, code + sizeof load_and_return);
#endif
}

/* Makes one that adds 1 to the constant in its own next instruction, and then returns that. */
void compile_self_rewriting(void) {
    static const unsigned char bytes[] = {0xff, 0x05, 1, 0, 0, 0, 0xb8, 0, 0, 0, 0, 0xc3};
    compile(0);
    memcpy(code, bytes, sizeof bytes);
}

void *compiled(void) { return code; }
int run_compiled(void) { return ((int (*)(void))code)(); }

int sum_of_recompiled(int rounds, int flip_rights) {
    int sum = 0;
    compile(0);
    for (int round = 1; round <= rounds; round++) {
        if (flip_rights) mprotect(code, 4096, PROT_READ | PROT_WRITE);
        compile(round);
        if (flip_rights) mprotect(code, 4096, PROT_READ | PROT_EXEC);
        sum += run_compiled();
    }
    return sum;
}
