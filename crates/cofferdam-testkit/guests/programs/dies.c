// Ends, or fails to end, in the way that its argument names.
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define CASE(name) if (strcmp(argv[1], name) == 0)

static char *volatile nowhere = (char *)8;
static volatile int zero;

__attribute__((noinline)) static int recurse(volatile char *outer) {
    volatile char frame[64] = {*outer};
    return zero ? 0 : recurse(frame) + frame[1];
}

static void raise_again(int number) {
    signal(number, SIG_DFL);
    raise(number);
}

static void allocate_without_checking(void) {
    for (;;) *(volatile char *)malloc(1 << 20) = 1;
}

int main(int argc, char **argv) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    CASE("read") return *nowhere;
    CASE("write") *nowhere = 1;
    CASE("jump") ((void (*)(void))nowhere)();
    CASE("overflow") return recurse(argv[0]);
    CASE("divide") return argc / zero;
#ifdef __x86_64__
    CASE("trap") __asm__ volatile("ud2");
    CASE("breakpoint") __asm__ volatile("int3");
#else
    CASE("trap") __asm__ volatile("udf 0");
    CASE("breakpoint") __asm__ volatile("brk 0");
#endif
    CASE("abort") abort();
    CASE("assert") assert(zero);
    CASE("raise") raise(SIGSEGV);
    CASE("spin") for (;;) {}
    CASE("stubborn") {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_BLOCK, &all, NULL);
        for (;;) {}
    }
    CASE("deadlock") {
        static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
        for (;;) pthread_mutex_lock(&mutex);
    }
    CASE("fill") {
        int count = 0, flags = MAP_PRIVATE | MAP_ANONYMOUS;
        while (mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) count++;
        printf("%d %s\n", count, strerror(errno));
    }
    CASE("unchecked") allocate_without_checking();
    CASE("unchecked-with-handler") {
        signal(SIGSEGV, raise_again);
        allocate_without_checking();
    }
    return 0;
}
