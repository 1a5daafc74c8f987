/*
 * There are fewer keys than connections, so a thread gives up its key whenever it waits. Otherwise
 * those that wait for a lock could take every key from the one that holds it.
 */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>
#include <sys/select.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "stacks.h"

#define ARGUMENTS 6

typedef long function(long, long, long, long, long, long);

static THREAD_LOCAL struct call {
    function *function;
    long arguments[ARGUMENTS], result;
    long copy[8];
    enum { ANYTHING, A_REQUEST, A_CONNECTION } awaited;
} call;

static void make_call(void *context) {
    struct call *it = context;
    long *a = it->arguments;
    if (it->awaited == A_CONNECTION)
        wipe_unused_stack();
    do {
        has_been_signalled = false;
        it->result = it->function(a[0], a[1], a[2], a[3], a[4], a[5]);
    } while ((int)it->result == -1 && errno == EINTR && has_been_signalled);
    int error = errno;
    if (it->awaited == A_REQUEST)
        await_turn();
    it->awaited = ANYTHING, errno = error;
}

/*
 * The argument at `index` points to `size` bytes, which move off the stack for the wait. If the
 * call needs anything else that is there, the thread keeps its key.
 */
static long wait_in(void *next, int index, size_t size, const long arguments[ARGUMENTS]) {
    void *original = (void *)arguments[index];
    bool moves = size && size <= sizeof call.copy && is_on_own_stack(original), can_close = is_on_own_stack(arguments);
    for (int other = 0; other < ARGUMENTS; other++)
        can_close &= !is_on_own_stack((void *)arguments[other]) || (moves && other == index);
    if (!can_close) {
        call.awaited = ANYTHING;
        return ((function *)next)(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5]);
    }

    call.function = next;
    memcpy(call.arguments, arguments, sizeof call.arguments);
    if (moves)
        call.arguments[index] = (long)memcpy(call.copy, original, size);
    without_stack(make_call, &call);
    if (moves)
        memcpy(original, call.copy, size);
    return call.result;
}

#define WAIT(name, index, size, ...) wait_in(NEXT(name), index, size, (const long[ARGUMENTS]){__VA_ARGS__})

EXPORT int __poll_chk(struct pollfd *files, nfds_t count, int timeout, size_t size) {
    has_accepted = false;
    if (count > size / sizeof *files)
        abort();
    if (!timeout)
        return NEXT(poll)(files, count, 0);
    call.awaited = count == 1 && files->events & POLLIN ? A_REQUEST : ANYTHING;
    return WAIT(poll, 0, count * sizeof *files, (long)files, count, timeout);
}

EXPORT int poll(struct pollfd *files, nfds_t count, int timeout) { return __poll_chk(files, count, timeout, SIZE_MAX); }

EXPORT int select(int count, fd_set *reading, fd_set *writing, fd_set *failing, struct timeval *timeout) {
    return WAIT(select, 4, sizeof *timeout, count, (long)reading, (long)writing, (long)failing, (long)timeout);
}

EXPORT int nanosleep(const struct timespec *time, struct timespec *left) {
    static THREAD_LOCAL struct timespec remaining;
    int result = WAIT(nanosleep, 0, sizeof *time, (long)time, (long)&remaining);
    if (result && errno == EINTR && left)
        *left = remaining;
    return result;
}

EXPORT int usleep(useconds_t time) { return WAIT(usleep, 0, 0, time); }
EXPORT unsigned sleep(unsigned time) { return WAIT(sleep, 0, 0, time); }
EXPORT int sched_yield(void) { return WAIT(sched_yield, 0, 0, 0); }
EXPORT int pthread_join(pthread_t thread, void **result) { return WAIT(pthread_join, 1, sizeof *result, thread, (long)result); }

EXPORT int pthread_mutex_lock(pthread_mutex_t *lock) {
    return pthread_mutex_trylock(lock) ? WAIT(pthread_mutex_lock, 0, 0, (long)lock) : 0;
}

EXPORT int pthread_rwlock_rdlock(pthread_rwlock_t *lock) {
    return pthread_rwlock_tryrdlock(lock) ? WAIT(pthread_rwlock_rdlock, 0, 0, (long)lock) : 0;
}

EXPORT int pthread_rwlock_wrlock(pthread_rwlock_t *lock) {
    return pthread_rwlock_trywrlock(lock) ? WAIT(pthread_rwlock_wrlock, 0, 0, (long)lock) : 0;
}

static pthread_cond_t *reachable(pthread_cond_t *condition) {
    struct stack *stack = stack_at(condition);
    return stack ? &stack->wakeup : condition;
}

/* The waiter that is meant may not be the first of those that share a stand-in. */
EXPORT int pthread_cond_signal(pthread_cond_t *condition) {
    return stack_at(condition) ? pthread_cond_broadcast(condition) : NEXT(pthread_cond_signal)(condition);
}

EXPORT int pthread_cond_broadcast(pthread_cond_t *condition) { return NEXT(pthread_cond_broadcast)(reachable(condition)); }

EXPORT int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock) {
    return WAIT(pthread_cond_wait, 0, 0, (long)reachable(condition), (long)lock);
}

EXPORT int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *lock, const struct timespec *until) {
    if ((uintptr_t)condition - (uintptr_t)thread_cache_span.data < thread_cache_span.size)
        call.awaited = A_CONNECTION;
    return WAIT(pthread_cond_timedwait, 2, sizeof *until, (long)reachable(condition), (long)lock, (long)until);
}

EXPORT int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *lock, clockid_t clock,
                                  const struct timespec *until) {
    return WAIT(pthread_cond_clockwait, 3, sizeof *until, (long)reachable(condition), (long)lock, clock, (long)until);
}

/* InnoDB's locks wait like this. */
EXPORT long syscall(long number, ...) {
    long a[ARGUMENTS];
    va_list list;
    va_start(list, number);
    for (int index = 0; index < ARGUMENTS; index++)
        a[index] = va_arg(list, long);
    va_end(list);
    if (number == SYS_futex && (a[1] & FUTEX_CMD_MASK & 0xff) == FUTEX_WAIT)
        return WAIT(syscall, 4, sizeof(struct timespec), number, a[0], (int)a[1], (int)a[2], a[3]);
    return NEXT(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
}
