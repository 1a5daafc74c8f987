// What the checks of Linux's behaviour share. Each file defines `checks`, and is built both as a
// program and as a library. It runs natively too, which shows that it expects the right values.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, strerror(errno));          \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

#define FAILS(call, error) CHECK((long)(call) == -1 && errno == (error))

static inline char *pages(size_t count, int sharing) {
    char *start = mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    return start;
}

static inline int file_with(const char *name, const char *text) {
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    CHECK(pwrite(fd, text, strlen(text), 0) == (ssize_t)strlen(text));
    return fd;
}

static inline const char *text_of(const char *name) {
    static char text[1 << 16];
    int fd = open(name, O_RDONLY);
    size_t length = 0;
    for (ssize_t count; (count = read(fd, text + length, 100)) > 0;) length += count;
    CHECK(close(fd) == 0);
    text[length] = 0;
    return text;
}

static inline mode_t mode_of(const char *name) {
    struct stat status;
    CHECK(stat(name, &status) == 0);
    return status.st_mode & 07777;
}

static inline double seconds(clockid_t clock) {
    struct timespec now;
    CHECK(clock_gettime(clock, &now) == 0);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static inline void *in_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, body, argument) == 0);
    CHECK(pthread_join(thread, &argument) == 0);
    return argument;
}

static void checks(void);

int check_in(const char *directory) {
    CHECK(chdir(directory) == 0);
    checks();
    return 42;
}

int main(int count, char **arguments) { return count == 2 ? check_in(arguments[1]) : 1; }
