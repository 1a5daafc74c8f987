/*
 * libsodium's rights belong to the process, and a vault's scopes to a thread: only that thread can
 * close one, and they end with it. So under `pages`, once a program has a second thread or is
 * exiting, a keeper thread holds the scopes. Under `keys`, rights stay with the calling thread.
 */
#include <semaphore.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "allocation.h"
#include "settings.h"

pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

static LIST_HEAD(, allocation) open_allocations;
static _Atomic bool needs_keeper, main_has_ended;
static bool has_keeper;
static pthread_t keeper;
static sem_t asked, answered;

static struct change {
    struct allocation *allocation;
    enum rights from, to;
    bool has_failed;
} *request;

static bool is_under_keys(void) { return !strcmp(vault_technique(), "keys"); }

static void swap_scopes(void *bytes, size_t size, void *context) {
    (void)bytes, (void)size;
    struct change *change = context;
    if (change->from != CLOSED)
        must(cofferdam_vault_close(change->allocation->vault));
    if (change->to != CLOSED && cofferdam_vault_open(change->allocation->vault, change->to == WRITABLE))
        change->has_failed = true;
}

static void change_here(struct change *change) {
    if (change->from == CLOSED || change->to == CLOSED) {
        swap_scopes(NULL, 0, change);
    } else {
        /* Other threads may be reading, so the vault must not close in between. */
        must(cofferdam_vault_with(change->allocation->vault, false, swap_scopes, change));
        must(change->has_failed);
    }
    if (change->has_failed)
        complain(cofferdam_error());
}

/* A signal may interrupt it, and a request to cancel must wait: the lock is held. */
static void wait_for(sem_t *event) {
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    while (sem_wait(event)) {}
    pthread_setcancelstate(state, NULL);
}

/* Linux still lists the main thread, and gives a directory two links of its own. */
static bool keeper_is_alone(void) {
    struct stat threads;
    return !stat("/proc/self/task", &threads) && threads.st_nlink == 2 + 2;
}

static void *end_process(void *unused) {
    (void)unused;
    exit(0);
}

/* A process ends with its last thread, and the keeper is not one of the program's. */
static void wait_for_request(void) {
    while (main_has_ended) {
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_nsec += 20000000, until.tv_sec += until.tv_nsec / 1000000000, until.tv_nsec %= 1000000000;
        if (!sem_clockwait(&asked, CLOCK_MONOTONIC, &until))
            return;
        /* On this thread, exit() would close every scope before the program's handlers ran. */
        if (keeper_is_alone())
            NEXT(pthread_create)(&(pthread_t){0}, NULL, end_process, NULL);
    }
    wait_for(&asked);
}

static void *keep_scopes(void *unused) {
    for (;;) {
        wait_for_request();
        change_here(request);
        sem_post(&answered);
    }
    return unused;
}

static bool start_keeper(void) {
    pthread_attr_t attributes;
    sigset_t all;
    sigfillset(&all), sem_init(&asked, 0, 0), sem_init(&answered, 0, 0);
    pthread_attr_init(&attributes);
    has_keeper = !pthread_attr_setsigmask_np(&attributes, &all) &&
                 !NEXT(pthread_create)(&keeper, &attributes, keep_scopes, NULL);
    pthread_attr_destroy(&attributes);
    return has_keeper;
}

static void change_in_keeper(struct change *change) {
    if (has_keeper || start_keeper()) {
        request = change;
        sem_post(&asked);
        wait_for(&answered);
    } else {
        complain("cannot start the thread that keeps libsodium's allocations open: raise `ulimit -u`");
        change->has_failed = true;
    }
}

static bool is_held_here(const struct allocation *allocation) {
    return pthread_equal(allocation->holder, pthread_self());
}

static void hand_over_to_keeper(void) {
    struct allocation *each;
    needs_keeper = true;
    LIST_FOREACH(each, &open_allocations, among_open) {
        struct change opening = {each, CLOSED, each->rights, false};
        if (!is_held_here(each))
            continue;
        change_in_keeper(&opening);
        if (opening.has_failed)
            return;
        must(cofferdam_vault_close(each->vault));
        each->holder = keeper;
    }
}

/* exit() comes here too, before the program's own handlers, which may still use their memory. */
static void before_thread_ends(void *unused) {
    (void)unused;
    pthread_mutex_lock(&allocations_lock);
    if (!is_under_keys())
        hand_over_to_keeper();
    for (struct allocation *each = LIST_FIRST(&open_allocations), *next; each; each = next) {
        next = LIST_NEXT(each, among_open);
        if (is_held_here(each))
            set_rights(each, CLOSED);
    }
    pthread_mutex_unlock(&allocations_lock);
}

/* Call this once a scope is open: the last destructor to be registered runs first. */
static void watch_this_thread(void) {
    extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);
    extern void *__dso_handle;
    static THREAD_LOCAL bool is_watched;
    if (!is_watched)
        is_watched = !__cxa_thread_atexit_impl(before_thread_ends, NULL, &__dso_handle);
}

static bool is_kept(const struct allocation *allocation) {
    return has_keeper && pthread_equal(allocation->holder, keeper);
}

/* A child keeps only the scopes of the thread that forked. */
static void before_fork(void) {
    struct allocation *each;
    pthread_mutex_lock(&allocations_lock);
    LIST_FOREACH(each, &open_allocations, among_open) {
        if (is_kept(each))
            must(cofferdam_vault_open(each->vault, each->rights == WRITABLE));
    }
}

static void after_fork_in_parent(void) {
    struct allocation *each;
    LIST_FOREACH(each, &open_allocations, among_open) {
        if (is_kept(each))
            must(cofferdam_vault_close(each->vault));
    }
    pthread_mutex_unlock(&allocations_lock);
}

static void after_fork_in_child(void) {
    for (struct allocation *each = LIST_FIRST(&open_allocations), *next; each; each = next) {
        next = LIST_NEXT(each, among_open);
        if (is_kept(each)) {
            each->holder = pthread_self();
            watch_this_thread();
        } else if (!is_held_here(each)) {
            each->rights = CLOSED;
            LIST_REMOVE(each, among_open);
        }
    }
    needs_keeper = has_keeper = main_has_ended = false;
    pthread_mutex_unlock(&allocations_lock);
}

bool set_rights(struct allocation *allocation, enum rights rights) {
    /* Not before there is a vault: our before_fork() must run ahead of Cofferdam's. */
    static bool watches_forks;
    if (!watches_forks)
        watches_forks = !pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

    struct change change = {allocation, allocation->rights, rights, false};
    bool is_for_keeper = change.from == CLOSED ? needs_keeper : is_kept(allocation);
    if (change.from != CLOSED && !is_for_keeper && !is_held_here(allocation))
        stop(is_under_keys() ? "libsodium's allocation is open in another thread: unset COFFERDAM_TECHNIQUE"
                             : "libsodium's allocation is open in another thread: start threads with pthread_create");
    if (change.from == change.to)
        return true;
    (is_for_keeper ? change_in_keeper : change_here)(&change);
    if (change.has_failed)
        return false;

    allocation->rights = rights;
    if (rights == CLOSED) {
        LIST_REMOVE(allocation, among_open);
    } else if (change.from == CLOSED) {
        LIST_INSERT_HEAD(&open_allocations, allocation, among_open);
        allocation->holder = is_for_keeper ? keeper : pthread_self();
        if (!is_for_keeper)
            watch_this_thread();
    }
    return true;
}

EXPORT void pthread_exit(void *result) {
    if (gettid() == getpid()) {
        pthread_mutex_lock(&allocations_lock);
        main_has_ended = true;
        /* A change of nothing has the keeper look. */
        if (has_keeper)
            change_in_keeper(&(struct change){.from = CLOSED, .to = CLOSED});
        pthread_mutex_unlock(&allocations_lock);
    }
    NEXT(pthread_exit)(result);
    abort();
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument) {
    /* Under keys, Cofferdam starts a thread while it makes the first vault, with the lock held. */
    if (!needs_keeper && !is_under_keys()) {
        pthread_mutex_lock(&allocations_lock);
        hand_over_to_keeper();
        pthread_mutex_unlock(&allocations_lock);
    }
    return NEXT(pthread_create)(thread, attributes, body, argument);
}
