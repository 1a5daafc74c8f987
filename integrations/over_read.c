/*
 * Starts sweep.c's over-read on a server's own thread. If the file $OVER_READ.wanted exists, the next
 * thread that accepts a connection removes it, and sweeps.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

void sweep(void);

int accept4(int listener, __SOCKADDR_ARG address, socklen_t *length, int flags) {
    int client = (int)syscall(SYS_accept4, listener, address.__sockaddr__, length, flags);
    char wanted[4096];
    if (client >= 0 && snprintf(wanted, sizeof wanted, "%s.wanted", getenv("OVER_READ")) > 0 && !unlink(wanted))
        sweep();
    return client;
}

int accept(int listener, __SOCKADDR_ARG address, socklen_t *length) { return accept4(listener, address, length, 0); }
