/* Opening and closing the regions, where the pass does not do it inline. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "runtime.h"

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local unsigned depth;
static _Thread_local sigset_t old_signals;

void lock(void) {
    if (!depth) {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &old_signals);
        pthread_mutex_lock(&mutex);
    }
    depth++;
}

void unlock(void) {
    if (--depth)
        return;
    pthread_mutex_unlock(&mutex);
    pthread_sigmask(SIG_SETMASK, &old_signals, NULL);
}

/* A marked access may also be to ordinary memory. */
static bool needs_switch(uintptr_t start, size_t size) { return size && is_within(start, HEAP, MIRROR_END); }

static void protect_range(uintptr_t start, size_t size, int rights) {
    uintptr_t first = round_down(start, PAGE);
    protect(first, round_up(start + size, PAGE) - first, rights);
}

EXPORT void __cofferdam_open(uintptr_t start, size_t size) {
    if (settings.technique < KEYS || !needs_switch(start, size))
        return;
    if (settings.technique == KEYS) {
        switch_key(true);
        return;
    }
    lock();
    protect_range(start, size, PROT_READ | PROT_WRITE);
    if (settings.technique == CIPHER)
        cipher_expose(start, start + size);
}

EXPORT void __cofferdam_close(uintptr_t start, size_t size) {
    if (settings.technique < KEYS || !needs_switch(start, size))
        return;
    if (settings.technique == KEYS) {
        switch_key(false);
        return;
    }
    if (settings.technique == CIPHER)
        cipher_conceal(start, start + size);
    protect_range(start, size, PROT_NONE);
    unlock();
}

static void move(uintptr_t to, uintptr_t from, size_t size, uintptr_t region) {
    if (settings.technique == CIPHER) {
        __cofferdam_cipher_move(to, from, size);
        return;
    }
    __cofferdam_open(region, size);
    memcpy((void *)to, (void *)from, size);
    __cofferdam_close(region, size);
}

void read_region(void *to, uintptr_t from, size_t size) { move((uintptr_t)to, from, size, from); }
void write_region(uintptr_t to, const void *from, size_t size) { move(to, (uintptr_t)from, size, to); }

void zero_region(uintptr_t start, size_t size) {
    if (settings.technique == CIPHER) {
        cipher_zero(start, size);
        return;
    }
    /* This fails for locked pages. */
    int saved_errno = errno;
    bool is_given_back = size >= 16 * PAGE && !madvise((void *)start, size, MADV_DONTNEED);
    errno = saved_errno;
    if (is_given_back)
        return;
    __cofferdam_open(start, size);
    memset((void *)start, 0, size);
    __cofferdam_close(start, size);
}
