// A library whose threads run at the same time.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

atomic_long beats;
static atomic_int must_stop;
static void (*_Atomic errand)(void);
static pthread_t worker;

static void *beat(void *unused) {
    while (!must_stop) {
        void (*job)(void) = errand;
        if (job) job(), errand = NULL;
        beats++;
    }
    return unused;
}

int start(void) {
    must_stop = 0;
    return pthread_create(&worker, NULL, beat, NULL);
}

int stop(void) {
    must_stop = 1;
    return pthread_join(worker, NULL);
}

// Looks this many times for a beat within a span that is too short for a change of thread.
int sees_overlap(long looks) {
    while (looks--) {
        uint64_t start = __rdtsc();
        _mm_lfence();
        long before = beats;
        _mm_pause();
        long after = beats;
        _mm_lfence();
        if (after != before && __rdtsc() - start < 1000) return 1;
    }
    return 0;
}

// Makes no system call, so the worker has to run elsewhere.
void await_beats(void) {
    for (long until = beats + 10000; beats < until;) continue;
}

// Has the worker run `job` while this thread runs too.
void on_worker(void (*job)(void)) {
    await_beats();
    errand = job;
    while (errand) continue;
}

void beside_worker(void (*job)(void)) {
    await_beats();
    job();
}

static volatile int *volatile nowhere;
static void crash_on_purpose(void) { *nowhere = 1; }
static void trap_on_purpose(void) { __asm__ volatile("int3; nop"); }
int table[4];
static volatile unsigned zero;
static __attribute__((noinline)) void use(int number) { beats += number; }
static void read_wildly(void) { use(table[zero - 1]), use(0); }
static void hang(void) { for (;;) beats++; }
static void leave(void) { _exit(7); }

void end_on_worker(int how) {
    on_worker((void (*[])(void)){crash_on_purpose, trap_on_purpose, hang, leave, read_wildly}[how]);
}

static void *toil(void *reads_clock) {
    for (struct timespec time; !must_stop;)
        for (int count = 0; count < 100000; count++, beats++)
            if (reads_clock && !count) clock_gettime(CLOCK_MONOTONIC, &time);
    return NULL;
}

// Sleeps while there are more busy threads than CPUs.
int sleep_in_crowd(void) {
    pthread_t threads[3];
    for (long index = 0; index < 3; index++) pthread_create(&threads[index], NULL, toil, (void *)(long)!index);
    for (int naps = 0; naps < 4; naps++) usleep(20000);
    must_stop = 1;
    return pthread_join(threads[0], NULL) + pthread_join(threads[1], NULL) + pthread_join(threads[2], NULL);
}

static char pages[64][4096];
static void fill(void) { memset(pages, 1, sizeof pages); }

// Returns how many pages were filled before.
int fill_on_worker(void) {
    int filled = 0;
    for (int index = 0; index < 64; index++) filled += pages[index][100];
    on_worker(fill);
    return filled;
}

static __thread volatile int is_signalled;
static void note_signal(int number) { is_signalled = number; }
static void await_signal(void) { while (!is_signalled) beats++; }

void signal_worker(void) {
    signal(SIGUSR1, note_signal);
    errand = await_signal;
    await_beats();
    pthread_kill(worker, SIGUSR1);
    while (errand) continue;
}

int pin(int own_cpu, int workers_cpu) {
    cpu_set_t own, theirs, found;
    CPU_ZERO(&own);
    CPU_ZERO(&theirs);
    CPU_SET(own_cpu, &own);
    CPU_SET(workers_cpu, &theirs);
    return pthread_setaffinity_np(worker, sizeof theirs, &theirs) ||
           sched_setaffinity(0, sizeof own, &own) || sched_getaffinity(0, sizeof found, &found) ||
           !CPU_EQUAL(&own, &found) || sched_getcpu() != own_cpu;
}

// Zero unless every way of asking gives the same number.
long count_cpus(void) {
    cpu_set_t set;
    long count = sched_getaffinity(0, sizeof set, &set) ? 0 : CPU_COUNT(&set);
    return count == sysconf(_SC_NPROCESSORS_ONLN) && count == sysconf(_SC_NPROCESSORS_CONF) ? count : 0;
}

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// Returns only once the worker's clock has been charged for 20 ms.
void await_workers_time(void) {
    clockid_t clock;
    pthread_getcpuclockid(worker, &clock);
    while (seconds(clock) < 0.02) await_beats();
}

static struct {
    pthread_mutex_t lock;
    pthread_barrier_t barrier;
    long sum, rounds;
} team = {.lock = PTHREAD_MUTEX_INITIALIZER};

// Mixes computing with locks, barriers, mappings, thread-local and floating-point state.
static void *labour(void *seed) {
    static __thread uint64_t state;
    state = (uintptr_t)seed + 1;
    long double total = 0;
    for (long round = 0; round < team.rounds; round++) {
        size_t count = round % 8 ? 20000 : 50000;
        uint32_t *numbers = malloc(count * sizeof *numbers);
        for (size_t index = 0; index < count; index++)
            numbers[index] = (state = state * 6364136223846793005u + 1) >> 40;
        for (size_t index = 0; index < count; index++) total += numbers[index] / 3.0;
        free(numbers);
        pthread_mutex_lock(&team.lock);
        team.sum += (long)total % 1000;
        pthread_mutex_unlock(&team.lock);
        if (round % 4 == 0) pthread_barrier_wait(&team.barrier);
    }
    return NULL;
}

long work_in_team(long size, long rounds) {
    pthread_t threads[8];
    team.sum = 0, team.rounds = rounds;
    pthread_barrier_init(&team.barrier, NULL, size);
    for (long index = 1; index < size; index++) pthread_create(&threads[index], NULL, labour, (void *)index);
    labour(NULL);
    for (long index = 1; index < size; index++) pthread_join(threads[index], NULL);
    return team.sum;
}

static int (*generated)(void);
static atomic_int seen;
static void run_generated(void) { seen = generated(); }

// Rewrites a function that the worker has run. Returns how often it then gave the new answer.
int rewrite_code(int rounds) {
    uint8_t *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    generated = (int (*)(void))code;
    int right = 0;
    for (int answer = 0; answer < rounds; answer++) {
        memcpy(code, (uint8_t[]){0xb8, answer, 0, 0, 0, 0xc3}, 6);
        on_worker(run_generated);
        right += seen == answer;
    }
    return right;
}
