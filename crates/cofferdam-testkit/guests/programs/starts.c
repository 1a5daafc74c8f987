// Prints what start-up code has set up.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

extern char _start[];

static __thread int own = 7;
static int constructed;
static char zeros[1 << 20];
static const char *const words[] = {"relocated", "pointers"};

static int chosen(void) { return 42; }
static int (*choose(void))(void) { return chosen; }
int indirect(void) __attribute__((ifunc("choose")));

__attribute__((constructor)) static void construct(void) { constructed = 1; }
__attribute__((destructor)) static void destruct(void) { puts("destructed"); }

static void *in_thread(void *unused) {
    printf("thread %d, first %d\n", ++own, gettid() == getpid());
    return unused;
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) printf("%s %s\n", argv[i], words[i % 2]);
    zeros[argc] = 1;
    printf("%d %d %d\n", constructed, indirect(), zeros[argc * 1000]);
    printf("page %lu, entry %d\n", getauxval(AT_PAGESZ), getauxval(AT_ENTRY) == (size_t)_start);
    printf("same ids %d %d\n", setuid(getuid()), setegid(getegid()));
    pthread_t thread;
    if (pthread_create(&thread, NULL, in_thread, NULL) || pthread_join(thread, NULL)) return 1;
    printf("main %d, first %d\n", own, gettid() == getpid());
    return 0;
}
