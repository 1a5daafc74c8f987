/* Keeps a secret, and handles it in each way that could leave a copy in the host. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#define WORDS 8

static uint64_t secret[WORDS];

void *where(void) { return secret; }

/* Each writes one byte in every `step` of new memory: by itself, and through a system call. */
char *scribble(size_t length, size_t step) {
    char *pages = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t at = 0; at < length; at += step)
        pages[at] = 1;
    return pages;
}

char *have_scribbled(size_t length, size_t step) {
    char *pages = scribble(length, length);
    for (size_t at = 0; at < length; at += step)
        if (getrandom(pages + at, 1, 0) != 1)
            return NULL;
    return pages;
}

void generate(void) {
    if (getrandom(secret, sizeof secret, 0) != sizeof secret)
        _exit(1);
}

void take(const void *bytes) { memcpy(secret, bytes, sizeof secret); }

void reveal_masked(volatile uint8_t *to, int mask) {
    for (size_t index = 0; index < sizeof secret; index++)
        to[index] = ((volatile uint8_t *)secret)[index] ^ mask;
}

/* Leaves it in vector registers, and in the general ones that carry no result. */
static inline void spread(void) {
#ifdef __x86_64__
    __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n movups (%0), %%xmm\\n\n .endr\n"
                     ".irp r, rdx,rcx,rsi,r8,r9,r10,r11\n mov 16(%0), %%\\r\n .endr"
                     :
                     : "D"(secret)
                     : "rdx", "rcx", "rsi", "r8", "r9", "r10", "r11", "memory");
#else
    __asm__ volatile(".irp n, 0,1,2,3,4,5,6,7,16,31\n ldr q\\n, [%0]\n .endr\n"
                     "ldr x1, [%0, 16]\n ldr x9, [%0, 24]"
                     :
                     : "r"(secret)
                     : "x1", "x9", "memory");
#endif
}

void compute(void) { spread(); }

void make_system_call(void) {
    spread();
    getppid();
}

void spin(long count) {
    spread();
    while (count--)
        __asm__ volatile("");
}

void crash(void) {
    volatile uint64_t copy[WORDS];
    for (int index = 0; index < WORDS; index++)
        copy[index] = secret[index];
    spread();
    *(volatile char *)(copy[0] & 8) = 0;
}

static void ignore(int signal) { (void)signal; }

void signal_itself(void) {
    signal(SIGUSR1, ignore);
    spread();
    raise(SIGUSR1);
}

void pass_through_a_pipe(void) {
    int ends[2];
    if (pipe(ends) || write(ends[1], secret, sizeof secret) < 0 || read(ends[0], secret, sizeof secret) < 0)
        _exit(1);
    close(ends[0]), close(ends[1]);
}

void move_a_mapping(void) {
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(pages + 64, secret, sizeof secret);
    if (mremap(pages, 4096, 1 << 20, MREMAP_MAYMOVE) == MAP_FAILED)
        _exit(1);
}

/* A callback sees the general registers and the first vector ones, so those are cleared. */
void call_back(void (*callback)(long, long, long, long, long, long, double, double, double, double,
                                double, double, double, double)) {
    make_system_call();
#ifdef __x86_64__
    __asm__ volatile("xor %%r10d, %%r10d; xor %%r11d, %%r11d" ::: "r10", "r11");
#else
    __asm__ volatile("mov x9, xzr" ::: "x9");
#endif
    callback(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
}

static volatile int started;

static void *hold_it(void *waits) {
    for (started++;; waits ? pause() : 0)
        spread();
    return NULL;
}

/* Leaves it in the registers of one thread that computes, and of one that waits. */
void start_threads(void) {
    pthread_t threads[3];
    void *result;
    for (long waits = 0; waits < 2; waits++)
        if (pthread_create(&threads[waits], NULL, hold_it, (void *)waits))
            _exit(1);
    while (started < 2)
        spread();
    if (pthread_create(&threads[2], NULL, (void *(*)(void *))(void (*)(void))where, NULL) ||
        pthread_join(threads[2], &result) || result != secret)
        _exit(2);
}
