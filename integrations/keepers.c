/* Cofferdam's own pool cannot serve here: its domains start on demand, which a server may have forbidden by then. */
#include "keepers.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* So many fit in an ordinary user's 8 MiB of locked memory, with room left for connections' keys. */
#define KEEPERS 6
#define DEADLINE_SECONDS 30.0

static struct keeper {
    pthread_mutex_t lock;
    /* The domain, which is made when it is first needed. */
    struct worker worker;
    cofferdam_function serve;
    /* The domain has answered in this process. Until then, it may need a process or a thread to start. */
    _Atomic bool is_running;
} keepers[KEEPERS] = {[0 ... KEEPERS - 1] = {.lock = PTHREAD_MUTEX_INITIALIZER}};

static const char *guest_path;
static size_t region_size;
static long most_running;
static unsigned vault_flags;
static const char *technique;
static cofferdam_policy *policy;
static _Atomic(cofferdam_image *) image;

/* The second in which one last failed to start. Until the next, those that run do all the work. */
static _Atomic time_t failed_at;

/* A crash reporter may fork from a signal handler, on a thread that holds a keeper. */
static _Thread_local bool holds_keeper;

static bool take(struct keeper *keeper, bool may_wait) {
    holds_keeper = true;
    return holds_keeper = (may_wait ? pthread_mutex_lock : pthread_mutex_trylock)(&keeper->lock) == 0;
}

static void give_back(struct keeper *keeper) {
    pthread_mutex_unlock(&keeper->lock);
    holds_keeper = false;
}

struct attempt {
    struct keeper *keeper;
    int request;
    uint64_t key;
    size_t vault_size;
    cofferdam_value outcome;
};

static cofferdam_status call(cofferdam_domain *domain, const cofferdam_ptr *vault, void *context) {
    struct attempt *attempt = context;
    cofferdam_value args[] = {attempt->keeper->worker.region_in_guest, cofferdam_int(attempt->request), cofferdam_uint(attempt->key),
                              cofferdam_pointer(*vault), cofferdam_uint(attempt->vault_size)};
    return cofferdam_call(domain, &attempt->keeper->serve, args, 5, &attempt->outcome);
}

/* For the requests that cannot fail unless the domain does. */
static bool tell(struct keeper *keeper, int request, uint64_t key) {
    return !call(keeper->worker.domain, &(cofferdam_ptr){0}, &(struct attempt){.keeper = keeper, .request = request, .key = key});
}

static bool start_afresh(struct keeper *keeper, cofferdam_image *from) {
    free_worker(&keeper->worker);
    return !cofferdam_image_function(from, "serve", "int (void *, int, uint64_t, void *, size_t)", &keeper->serve) &&
           !new_worker(from, region_size, &keeper->worker) && tell(keeper, START, 0);
}

/* A daemon that closes all of its descriptors takes the image with them. Other threads may still name the old one. */
static bool start_from_new_image(struct keeper *keeper) {
    cofferdam_image *fresh;
    if (cofferdam_image_open(guest_path, policy, &fresh))
        return false;
    image = fresh;
    return start_afresh(keeper, fresh);
}

static bool any_is_running(void) {
    for (int index = 0; index < KEEPERS; index++)
        if (keepers[index].is_running)
            return true;
    return false;
}

/* After a failure, cofferdam_error says why. */
static bool start(struct keeper *keeper) {
    if (!keeper->is_running)
        keeper->is_running = (keeper->worker.domain && tell(keeper, START, 0)) || start_afresh(keeper, image) ||
                             (!any_is_running() && failed_at != time(NULL) && start_from_new_image(keeper));
    if (!keeper->is_running)
        failed_at = time(NULL);
    return keeper->is_running;
}

static void before_fork(void) {
    for (int index = 0; !holds_keeper && index < KEEPERS; index++)
        pthread_mutex_lock(&keepers[index].lock);
}

static void after_fork(void) {
    for (int index = 0; !holds_keeper && index < KEEPERS; index++)
        pthread_mutex_unlock(&keepers[index].lock);
}

static void after_fork_in_child(void) {
    bool was_in_use = any_is_running();
    for (int index = 0; index < KEEPERS; index++)
        keepers[index].is_running = false;
    after_fork();
    /* A worker may forbid itself new processes and threads before its first handshake, as haproxy's do. */
    if (was_in_use && !holds_keeper)
        take(keepers, true), start(keepers), give_back(keepers);
}

/* The guest must know every parameter that the host's library does, so it gets the same one. */
static cofferdam_status use_own_library(const void *in_library) {
    Dl_info library;
    char path[PATH_MAX];
    if (!dladdr(in_library, &library) || !realpath(library.dli_fname, path))
        return COFFERDAM_OK;
    return cofferdam_policy_env(policy, "LD_LIBRARY_PATH", dirname(path));
}

/* Under keys, a vault stays closed to other threads even while it is copied to a domain. The CPU or the host may leave none. */
static const char *best_technique(void) {
    cofferdam_vault *trial = NULL;
    bool has_keys = !cofferdam_vault_make("a trial", 1, "keys", COFFERDAM_ALLOW_SWAP, &trial) && !cofferdam_vault_open(trial, 0) &&
                    !cofferdam_vault_close(trial);
    cofferdam_vault_free(trial);
    return has_keys ? "keys" : "pages";
}

/* Under the keys engine, more domains than CPUs would only take protection keys from each other. */
static long best_count(void) {
    const char *engine = getenv("COFFERDAM_ENGINE");
    return engine && !strcmp(engine, "keys") ? sysconf(_SC_NPROCESSORS_ONLN) : KEEPERS;
}

bool keepers_are_loaded(void) { return image; }

bool load_keepers(const char *guest, size_t shared_size, const void *in_library, bool allows_swap) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    cofferdam_image *first;
    if (image)
        return true;
    pthread_mutex_lock(&one_at_a_time);
    if (!image) {
        guest_path = guest, region_size = shared_size, vault_flags = allows_swap ? COFFERDAM_ALLOW_SWAP : 0;
        technique = best_technique(), most_running = best_count();
        if (!new_policy(DEADLINE_SECONDS, &policy) && !cofferdam_policy_private(policy) &&
            !(allows_swap && cofferdam_policy_allow_swap(policy)) && !use_own_library(in_library) &&
            !cofferdam_image_open(guest, policy, &first) &&
            /* These handlers are registered after Cofferdam's own, so they run around them. */
            !pthread_atfork(before_fork, after_fork, after_fork_in_child))
            image = first;
    }
    pthread_mutex_unlock(&one_at_a_time);
    return image;
}

/* An idle one that runs, or else a new one, or else the next that runs. */
static struct keeper *take_any(void) {
    static _Atomic unsigned turn;
    for (struct keeper *keeper = keepers; keeper < keepers + KEEPERS; keeper++)
        if (keeper->is_running && take(keeper, false))
            return keeper;
    for (struct keeper *keeper = keepers; keeper < keepers + KEEPERS && keeper - keepers < most_running && failed_at != time(NULL); keeper++) {
        if (!take(keeper, false))
            continue;
        if (start(keeper))
            return keeper;
        give_back(keeper);
    }
    struct keeper *keeper = keepers;
    for (unsigned first = turn++, step = 0; step < KEEPERS; step++)
        if (keepers[(first + step) % KEEPERS].is_running)
            keeper = &keepers[(first + step) % KEEPERS];
    return take(keeper, true), keeper;
}

static cofferdam_status call_with_copy(struct keeper *keeper, cofferdam_vault *vault, cofferdam_span bytes, struct attempt *attempt) {
    cofferdam_ptr copy;
    cofferdam_status status = cofferdam_vault_open(vault, 0);
    if (status)
        return status;
    status = cofferdam_copy_in(keeper->worker.domain, bytes.data, bytes.size, &copy);
    cofferdam_status closed = cofferdam_vault_close(vault);
    return status ? status : closed ? closed : call(keeper->worker.domain, &copy, attempt);
}

static bool try_errand(struct keeper *keeper, const struct errand *errand) {
    struct worker *worker = &keeper->worker;
    cofferdam_vault_state state;
    if (!start(keeper) || cofferdam_vault_query(errand->vault, &state))
        return false;
    if (!errand->put(worker->shared, errand->context))
        return true;
    struct attempt attempt = {keeper, errand->request, errand->key, state.bytes.size, cofferdam_int(NEEDS_KEY)};
    cofferdam_status status = errand->grant == ON_DEMAND ? call(worker->domain, &(cofferdam_ptr){0}, &attempt) : COFFERDAM_OK;
    if (errand->grant == BY_COPY)
        status = call_with_copy(keeper, errand->vault, state.bytes, &attempt);
    else if (!status && attempt.outcome.i == NEEDS_KEY)
        status = cofferdam_domain_with_vault(worker->domain, errand->vault, errand->grant == TO_WRITE, call, &attempt);
    errand->take(worker->shared, status ? LOST : (int)attempt.outcome.i, errand->context);
    return keeper->is_running = !status;
}

bool run_errand(const struct errand *errand) {
    struct keeper *keeper = take_any();
    /* The domain may have been lost while it was idle. No key is lost with it. */
    bool was_running = keeper->is_running, has_run = try_errand(keeper, errand) || (was_running && try_errand(keeper, errand));
    give_back(keeper);
    return has_run;
}

cofferdam_vault *new_key_vault(const char *path, size_t size) {
    static const char name[] = "a private key";
    cofferdam_vault *vault;
    cofferdam_status status = path ? cofferdam_vault_from_file(name, path, technique, vault_flags, &vault)
                                   : cofferdam_vault_make(name, size, technique, vault_flags, &vault);
    return status ? NULL : vault;
}

uint64_t new_key_id(void) {
    static _Atomic uint64_t count;
    return ++count;
}

/* A domain that cannot be made to run is dropped, so that it keeps no copy of the key either. */
void forget_key(uint64_t key) {
    for (struct keeper *keeper = keepers; keeper < keepers + KEEPERS; keeper++) {
        take(keeper, true);
        if (keeper->worker.domain && !tell(keeper, FORGET, key))
            free_worker(&keeper->worker), keeper->is_running = false;
        give_back(keeper);
    }
}
