// A library that gives its host every kind of company: it counts, crashes, spins and recurses.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

enum { PAGE = 4096, STRIPES = 200 };

static uint64_t counter;

uint64_t count(void) { return ++counter; }

uint64_t load(volatile uint64_t *address) { return *address; }

void store(volatile uint64_t *address, uint64_t value) { *address = value; }

uint64_t call_back(uint64_t (*callback)(uint64_t), uint64_t value) { return callback(value) + 1; }

// Counts, and then fails in one of six ways.
uint64_t fail(uint64_t how) {
    volatile uint64_t zero = 0;
    counter++;
    switch (how) {
    case 0: return *(volatile uint64_t *)(zero + 8);
    case 1: *(volatile uint64_t *)(zero + 8) = 1; return 0;
#ifdef __x86_64__
    case 2: return counter / zero;
#else // Dividing by zero gives zero.
    case 2: return ((uint64_t(*)(void))(zero + 8))();
#endif
    case 3: __builtin_trap();
    case 4: abort();
    default: exit(3);
    }
}

void spin(void) {
    for (;;) __asm__ volatile("");
}

void doze(void) {
    for (;;) sleep(1000);
}

// Sets flags[0], and computes until the host sets flags[1].
uint64_t meet(volatile uint64_t *flags) {
    flags[0] = 1;
    while (!flags[1]) {}
    return flags[1];
}

// Adds up the numbers to `depth`, with a call for each.
__attribute__((noinline)) uint64_t recurse(uint64_t depth) {
    if (depth == 0) return 0;
    uint64_t below = recurse(depth - 1);
    __asm__ volatile("" : "+r"(below));
    return below + depth;
}

#ifdef __x86_64__
// Makes calls that never return, and counts them.
__attribute__((naked)) uint64_t call_without_returning(__attribute__((unused)) uint64_t calls) {
    __asm__("xor %eax, %eax\n"
            "1: call 2f\n"
            "ud2\n"
            "2: pop %rcx\n"
            "inc %rax\n"
            "cmp %rdi, %rax\n"
            "jb 1b\n"
            "ret");
}
#endif

static int compare(const void *a, const void *b) { return strcmp(a, b); }

// Adds up the numbers to `last`, by way of much of the C library.
uint64_t wander(uint64_t last) {
    char (*texts)[32] = calloc(last + 1, sizeof *texts);
    if (!texts) abort();
    for (uint64_t n = 0; n <= last; n++) snprintf(texts[n], sizeof *texts, "%e", (double)n);
    qsort(texts, last + 1, sizeof *texts, compare);
    double sum = 0;
    for (uint64_t n = 0; n <= last; n++) sum += strtod(texts[n], NULL);
    free(texts);
    return (uint64_t)sum;
}

static void *increment(void *value) { return (char *)value + 1; }

uint64_t increment_on_a_thread(uint64_t value) {
    pthread_t thread;
    void *result;
    if (pthread_create(&thread, NULL, increment, (void *)value)) abort();
    if (pthread_join(thread, &result)) abort();
    return (uint64_t)result;
}

// Returns `value` from code that it has just written.
uint64_t compile_and_run(uint64_t value) {
    int rights = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *code = mmap(NULL, PAGE, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (code == MAP_FAILED) abort();
#ifdef __x86_64__
    memcpy(code, "\x48\xb8........\xc3", 11); // movabs rax, value; ret
    memcpy(code + 2, &value, 8);
#else
    memcpy(code, (uint32_t[]){0x58000040, 0xd65f03c0}, 8); // ldr x0, value; ret
    memcpy(code + 8, &value, 8);
    __builtin___clear_cache(code, code + 16);
#endif
    value = ((uint64_t(*)(void))code)();
    munmap(code, PAGE);
    return value;
}

static uint64_t next(uint64_t *state, int is_stale) {
    if (is_stale && getrandom(state, sizeof *state, 0) != sizeof *state) abort();
    return ++*state;
}

// Generators that notice a fork in the two usual ways.
uint64_t random_by_pid(void) {
    static uint64_t state;
    static pid_t seeded_in;
    pid_t before = seeded_in;
    seeded_in = getpid();
    return next(&state, before != seeded_in);
}

uint64_t random_by_wipe(void) {
    static uint64_t *state;
    if (!state) {
        state = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (state == MAP_FAILED || madvise(state, PAGE, MADV_WIPEONFORK)) abort();
    }
    return next(state, *state == 0);
}

// Pages with holes between them, so that each takes a mapping to put back.
static unsigned char *stripes;

void make_stripes(void) {
    stripes = mmap(NULL, 2 * STRIPES * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stripes == MAP_FAILED) abort();
    for (int n = 0; n < STRIPES; n++) {
        if (mprotect(stripes + 2 * n * PAGE, PAGE, PROT_READ | PROT_WRITE)) abort();
        stripes[2 * n * PAGE] = 1;
    }
}

void drop_stripes(void) { munmap(stripes, 2 * STRIPES * PAGE); }

uint64_t count_stripes(void) {
    uint64_t sum = 0;
    for (int n = 0; n < STRIPES; n++) sum += stripes[2 * n * PAGE];
    return sum;
}
