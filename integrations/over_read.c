/*
 * Plays an over-read inside a server, when it is preloaded. If the file $OVER_READ.wanted exists, the next
 * thread that accepts a connection removes it, and writes all the memory that it can read to $OVER_READ.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 4096
#define BATCH 65536

/* The kernel reads with this thread's rights, and fails where a load would fault. */
static void write_resident(int output, char *start, size_t pages) {
    static unsigned char is_resident[BATCH];
    for (size_t count; pages; start += count * PAGE, pages -= count) {
        count = pages < BATCH ? pages : BATCH;
        if (mincore(start, count * PAGE, is_resident))
            continue;
        for (size_t page = 0; page < count; page++)
            if (is_resident[page] & 1 && write(output, start + page * PAGE, PAGE) < 0)
                continue;
    }
}

static void over_read(const char *path) {
    char partial[4096], rights[5], *start, *end;
    snprintf(partial, sizeof partial, "%s.partial", path);
    int output = open(partial, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    FILE *maps = fopen("/proc/self/maps", "r");
    if (output < 0 || !maps)
        abort();
    while (fscanf(maps, "%p-%p %4s%*[^\n]", (void **)&start, (void **)&end, rights) == 3)
        if (rights[0] == 'r')
            write_resident(output, start, (size_t)(end - start) / PAGE);
    fclose(maps), close(output), rename(partial, path);
}

int accept4(int listener, __SOCKADDR_ARG address, socklen_t *length, int flags) {
    int client = (int)syscall(SYS_accept4, listener, address.__sockaddr__, length, flags);
    char wanted[4096];
    if (client >= 0 && snprintf(wanted, sizeof wanted, "%s.wanted", getenv("OVER_READ")) > 0 && !unlink(wanted))
        over_read(getenv("OVER_READ"));
    return client;
}

int accept(int listener, __SOCKADDR_ARG address, socklen_t *length) { return accept4(listener, address, length, 0); }
