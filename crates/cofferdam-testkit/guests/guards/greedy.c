/* Asks for all that it can get. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Calls `count` new functions, so far apart that each needs its own page of the look-up table. */
long spread_code(long count) {
    enum { STRIDE = 512, RET = 0xc3 };
    int all = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *code = mmap(0, count * STRIDE, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (code == MAP_FAILED) return -1;
    for (long i = 0; i < count; i++) code[i * STRIDE] = RET;
    long called = 0;
    for (; called < count; called++) ((void (*)(void))(code + called * STRIDE))();
    return called;
}

static void *sleep_for_ever(void *unused) {
    pause();
    return unused;
}

static int one_more(int kind, long n) {
    static char text[4000];
    pthread_t thread;
    pthread_attr_t small;
    sigset_t all;
    switch (kind) {
    case 0: return mmap(0, 4096, n % 2, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED;
    case 1: return epoll_create1(0) >= 0;
    case 2:
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, 1 << 16);
        return pthread_create(&thread, &small, sleep_for_ever, 0) == 0;
    case 3:
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, 0);
        return sigqueue(getpid(), SIGRTMIN, (union sigval){0}) == 0;
    case 4: return write(2, memset(text, 'x', sizeof text), sizeof text) > 0;
    case 5:
        snprintf(text, sizeof text, "/%ld/%03000d", n, 0);
        return open(text, O_RDONLY) < 0;
    default: return syscall(1000 + n) < 0;
    }
}

/* Has the monitor keep one kind of thing, until it refuses or has been asked `most` times. */
long hoard(int kind, long most) {
    long count = 0;
    while (count < most && one_more(kind, count)) count++;
    return count;
}

/* Opens a path that is changing, and sets a bit for each digit that a file there starts with. */
int first_digits(const char *path, int attempts) {
    int seen = 0;
    while (attempts--) {
        char digit;
        int file = open(path, O_RDONLY);
        if (file >= 0 && read(file, &digit, 1) == 1) seen |= 1 << (digit - '0');
        close(file);
    }
    return seen;
}

static unsigned long global;
static __thread unsigned long per_thread;

/* Leaves `secret` wherever a guest can, and returns how many copies the last guest had left. */
long swap_traces(unsigned long secret, volatile unsigned long *heap) {
    volatile unsigned long *stack = (unsigned long *)__builtin_frame_address(0) - 2000;
    volatile unsigned long *places[] = {&global, &per_thread, heap + 100, stack};
    unsigned long in_x87, in_vector;
    __asm__ volatile("movq %%mm3, %0; movq %2, %%mm3; emms; movq %%xmm9, %1; movq %2, %%xmm9"
                     : "=&r"(in_x87), "=&r"(in_vector)
                     : "r"(secret)
                     : "xmm9", "mm3");
    long found = (in_x87 == secret) + (in_vector == secret);
    for (int i = 0; i < 4; i++) {
        found += *places[i] == secret;
        *places[i] = secret;
    }
    return found;
}
