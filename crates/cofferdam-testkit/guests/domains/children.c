// A library that starts processes.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static int value = 1, to_server, from_server;

// A child's status, or the negative of the error.
int reap(int child) {
    int status;
    return child < 0 || waitpid(child, &status, 0) < 0 ? -errno : status;
}

// Starts a child that answers each byte with the sum so far.
int start_server(void) {
    int requests[2], replies[2];
    if (pipe(requests) || pipe(replies)) return -errno;
    pid_t child = fork();
    if (child == 0) {
        for (char byte; read(requests[0], &byte, 1) == 1;) {
            value += byte;
            if (write(replies[1], &value, sizeof value) < 0) break;
        }
        _exit(0);
    }
    to_server = requests[1], from_server = replies[0];
    return child;
}

int ask(int number) {
    char byte = number;
    int answer;
    return write(to_server, &byte, 1) == 1 && read(from_server, &answer, sizeof answer) > 0 ? answer : -1;
}

void set_value(int new_value) {
    value = new_value;
}

int lock_in_child(const char *path) {
    int locked[2];
    char byte;
    if (pipe(locked)) return -errno;
    if (fork() == 0) {
        if (lockf(open(path, O_RDWR), F_LOCK, 0) == 0 && write(locked[1], "", 1) == 1) pause();
        _exit(1);
    }
    return read(locked[0], &byte, 1);
}

__attribute__((noinline)) void crash_here(void) {
    *(volatile int *)(long)value = 0;
}

int outlive_crash(void) {
    pid_t child = fork();
    if (child == 0) crash_here();
    return reap(child);
}

void abort_after_crash(void) {
    outlive_crash();
    abort();
}

int outlive_vfork(void) {
    pid_t child = vfork();
    if (child == 0) _exit(7);
    return WEXITSTATUS(reap(child));
}

int wait_for_spinner(void) {
    pid_t child = fork();
    while (child == 0) {}
    return reap(child);
}

int wait_for_stopped_child(void) {
    pid_t child = fork();
    if (child == 0) raise(SIGSTOP);
    return reap(child);
}

int return_in_child(void) {
    pid_t child = fork();
    return child == 0 ? 0 : reap(child);
}

// Every process forks until it cannot. Returns why the first could not.
int multiply(void) {
    pid_t first = getpid();
    while (fork() >= 0) {}
    while (getpid() != first) pause();
    return errno;
}

// How many children can each take this much memory, and keep it.
int count_hoarders(long bytes) {
    for (int count = 0;; count++) {
        int done[2];
        char has_memory = 0;
        pid_t child = pipe(done) ? -1 : fork();
        if (child == 0) {
            void *volatile block = malloc(bytes);
            has_memory = block != NULL;
            if (write(done[1], &has_memory, 1) == 1) pause();
        }
        if (child < 0 || read(done[0], &has_memory, 1) != 1 || !has_memory) return count;
    }
}

// The error that a child gets for signalling this process.
int signal_from_child(int process) {
    pid_t child = fork();
    if (child == 0) _exit(kill(process, SIGURG) ? errno : 0);
    return WEXITSTATUS(reap(child));
}
