// Replaces itself from a second thread, and prints what the new program has inherited.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { KEPT = 20, CLOSED = 21 };

static void handler(int) {}

static void *replace(void *unused) {
    char id[16];
    snprintf(id, sizeof id, "%d", getpid());
    execle("/proc/self/exe", "renamed", id, NULL, (char *[]){"WORD=passed", NULL});
    abort();
    return unused;
}

static void prepare(void) {
    int ends[2];
    if (pipe(ends) || write(ends[1], "x", 1) != 1) abort();
    dup2(ends[0], KEPT);
    dup3(ends[0], CLOSED, O_CLOEXEC);
    signal(SIGUSR1, handler);
    signal(SIGUSR2, SIG_IGN);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGTERM);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    kill(getpid(), SIGTERM);
    alarm(1000);
}

int main(int argc, char **argv) {
    if (argc == 1) {
        pthread_t thread;
        prepare();
        pthread_create(&thread, NULL, replace, NULL);
        for (;;) {}
    }
    char byte;
    sigset_t pending;
    sigpending(&pending);
    printf("%s %s, same id %d\n", argv[0], getenv("WORD"), atoi(argv[1]) == gettid());
    printf("kept %zd, closed %d\n", read(KEPT, &byte, 1), fcntl(CLOSED, F_GETFD));
    printf("handler reset %d\n", signal(SIGUSR1, SIG_DFL) == SIG_DFL);
    printf("still ignored %d\n", signal(SIGUSR2, SIG_DFL) == SIG_IGN);
    printf("pending %d, alarm %d\n", sigismember(&pending, SIGTERM), alarm(0) > 0);
    return 0;
}
