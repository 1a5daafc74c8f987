/*
 * Plays an over-read of the whole process, when it is preloaded. SIGRTMAX, or a call of sweep(),
 * writes each page that the thread can read to the file that OVER_READ names, after its address.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#define PAGE 4096
#define BATCH 65536

/* The kernel reads with this thread's rights, and fails where a load would fault. */
static void write_resident(int output, off_t *length, char *page, char *end) {
    static unsigned char is_resident[BATCH];
    while (page < end) {
        size_t bytes = end - page < BATCH * PAGE ? (size_t)(end - page) : BATCH * PAGE;
        if (mincore(page, bytes, is_resident))
            return;
        for (size_t index = 0; index < bytes / PAGE; index++, page += PAGE) {
            struct iovec record[] = {{&page, sizeof page}, {page, PAGE}};
            if (is_resident[index] & 1 && pwritev(output, record, 2, *length) == sizeof page + PAGE)
                *length += sizeof page + PAGE;
        }
    }
}

void sweep(void) {
    static char maps[4 << 20], partial[4096];
    const char *path = getenv("OVER_READ");
    strcpy(stpcpy(partial, path), ".partial");
    int output = open(partial, O_WRONLY | O_CREAT | O_TRUNC, 0666), input = open("/proc/self/maps", O_RDONLY);
    if (output < 0 || input < 0)
        abort();
    char *end = maps;
    for (ssize_t count; (count = read(input, end, maps + sizeof maps - end)) > 0;)
        end += count;
    off_t length = 0;
    for (char *line = maps; line < end; line = rawmemchr(line, '\n') + 1) {
        char *first = (char *)strtoul(line, &line, 16), *last = (char *)strtoul(line + 1, &line, 16);
        if (line[1] == 'r')
            write_resident(output, &length, first, last);
    }
    if (ftruncate(output, length) || close(output) || close(input) || rename(partial, path))
        abort();
}

/* A handler starts with every protection key closed, which would flatter a vault under keys. */
static void take_rights_from(const ucontext_t *interrupted) {
#ifdef __x86_64__
    unsigned size, offset, features, unused;
    if (!__get_cpuid_count(7, 0, &size, &offset, &features, &unused) || !(features & bit_OSPKE))
        return;
    __cpuid_count(0xd, 9, size, offset, features, unused);
    unsigned rights = *(const unsigned *)((const char *)interrupted->uc_mcontext.fpregs + offset);
    __asm__ volatile("wrpkru" : : "a"(rights), "c"(0), "d"(0) : "memory");
#else
    (void)interrupted;
#endif
}

static void on_signal(int signal, siginfo_t *info, void *interrupted) {
    (void)signal, (void)info;
    take_rights_from(interrupted);
    sweep();
}

__attribute__((constructor)) static void listen_for_signal(void) {
    sigaction(SIGRTMAX, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL);
}
