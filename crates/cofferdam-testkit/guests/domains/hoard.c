// Ways to make the host hold memory. Each gives the MiB that it got, and stops at 256.
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MIB = 1 << 20, PAGE = 4096, ENOUGH = 256 };

static char *map(size_t size) {
    char *block = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return block == MAP_FAILED ? NULL : block;
}

long keep_closed(int rights, int discards) {
    long kept = 0;
    for (char *block; kept < ENOUGH && (block = map(MIB)); kept++) {
        block[0] = 1;
        mprotect(block, MIB, rights);
        if (discards) madvise(block, MIB, MADV_DONTNEED);
    }
    return kept;
}

// With a type of zero, it uses pipes.
long keep_unread(int type, int is_read) {
    static char block[16 * PAGE];
    long kept = 0, more;
    int ends[2];
    while (kept < (long)ENOUGH * MIB &&
           !(type ? socketpair(AF_UNIX, type | SOCK_NONBLOCK, 0, ends) : pipe2(ends, O_NONBLOCK))) {
        fcntl(ends[1], F_SETPIPE_SZ, MIB);
        while ((more = write(ends[1], block, sizeof block)) > 0) kept += more;
        close(ends[1]);
        if (is_read) close(ends[0]);
    }
    return kept / MIB;
}

static char *area;
static long area_size;

void fill(long size) { memset(area = map(area_size = size), 1, size); }

// Gives the number of pages that are wrong afterwards.
long discard_every_other_page(void) {
    long wrong = 0;
    for (long at = 0; at < area_size; at += 2 * PAGE) wrong += madvise(area + at, PAGE, MADV_DONTNEED) != 0;
    for (long at = 0; at < area_size; at += PAGE) wrong += area[at + 9] != at / PAGE % 2;
    return wrong;
}

// Writes a page here and there, and gives the sum of what they held.
long scatter(void) {
    long sum = 0;
    for (long at = 0; at < area_size; at += 2 * PAGE) sum += area[at]++;
    return sum;
}

// Makes mappings until it is refused, and gives their number.
long fragment(void) {
    long made = 0;
    for (char *pair; (pair = map(2 * PAGE)) && !mprotect(pair, PAGE, PROT_READ);) made += 2;
    return made;
}

// Moves a large mapping again and again.
void move_for_ever(void) {
    long size = 1L << 30;
    char *places[] = {map(size), map(size)};
    for (int at = 0;; at = !at)
        if (mremap(places[at], size, size, MREMAP_MAYMOVE | MREMAP_FIXED, places[!at]) == MAP_FAILED) abort();
}

#ifdef __x86_64__
// Runs each of many small functions once, and gives the number that returned what they should.
long generate(long count) {
    unsigned char *code = (unsigned char *)map(8 * count);
    for (long i = 0; i < count; i++) memcpy(code + 8 * i, "\x50\x58\x89\xf8\xc3", 5); // push, pop, mov, ret
    mprotect(code, 8 * count, PROT_READ | PROT_EXEC);
    long right = 0;
    for (int i = 0; i < count; i++) right += ((int (*)(int))(code + 8 * i))(i) == i;
    return right;
}
#endif

char *keep_secret(void) {
    char *page = map(PAGE);
    if (madvise(page, PAGE, MADV_DONTDUMP)) abort();
    return page;
}
