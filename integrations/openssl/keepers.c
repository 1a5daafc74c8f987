/* A pool of private domains. Cofferdam's cannot serve: a handshake must return to the domain with its key. */
#define _GNU_SOURCE
#include "provider.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <openssl/err.h>
#include <pthread.h>
#include <stdio.h>
#include <time.h>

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
} keepers[KEEPERS];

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
    enum request request;
    size_t file_length;
    cofferdam_value outcome;
};

static cofferdam_status call(cofferdam_domain *domain, const cofferdam_ptr *file, void *context) {
    struct attempt *attempt = context;
    cofferdam_value args[] = {attempt->keeper->worker.region_in_guest, cofferdam_int(attempt->request),
                              cofferdam_pointer(*file), cofferdam_uint(attempt->file_length)};
    return cofferdam_call(domain, &attempt->keeper->serve, args, 4, &attempt->outcome);
}

/* For the requests that cannot fail unless the domain does. */
static bool tell(struct keeper *keeper, enum request request) {
    return !call(keeper->worker.domain, &(cofferdam_ptr){0}, &(struct attempt){.keeper = keeper, .request = request});
}

static bool start_afresh(struct keeper *keeper, cofferdam_image *from) {
    free_worker(&keeper->worker);
    return !cofferdam_image_function(from, "serve", "int (void *, int, const void *, size_t)", &keeper->serve) &&
           !new_worker(from, sizeof(struct exchange), &keeper->worker) && tell(keeper, START);
}

/* A daemon that closes all of its descriptors takes the image with them. Other threads may still name the old one. */
static bool start_from_new_image(struct keeper *keeper) {
    cofferdam_image *fresh;
    if (cofferdam_image_open(GUEST, policy, &fresh))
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
        keeper->is_running = (keeper->worker.domain && tell(keeper, START)) || start_afresh(keeper, image) ||
                             (!any_is_running() && failed_at != time(NULL) && start_from_new_image(keeper));
    if (!keeper->is_running)
        failed_at = time(NULL);
    return keeper->is_running;
}

/* A server may forbid itself new processes and threads before its first handshake, as haproxy does. */
void start_a_keeper(void) {
    take(keepers, true);
    start(keepers);
    give_back(keepers);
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
    if (was_in_use && !holds_keeper)
        start_a_keeper();
}

/* The guest must know every parameter that the host's OpenSSL does, so it gets the same one. */
static cofferdam_status use_own_openssl(cofferdam_policy *policy) {
    Dl_info library;
    char path[PATH_MAX];
    if (!dladdr(OpenSSL_version(OPENSSL_VERSION), &library) || !realpath(library.dli_fname, path))
        return COFFERDAM_OK;
    return cofferdam_policy_env(policy, "LD_LIBRARY_PATH", dirname(path));
}

/* Not called again once it has succeeded. */
int load_keepers(bool allows_swap) {
    cofferdam_image *first;
    for (int index = 0; index < KEEPERS; index++)
        pthread_mutex_init(&keepers[index].lock, NULL);
    bool is_loaded = !new_policy(DEADLINE_SECONDS, &policy) && !cofferdam_policy_private(policy) &&
                     !(allows_swap && cofferdam_policy_allow_swap(policy)) && !use_own_openssl(policy) &&
                     !cofferdam_image_open(GUEST, policy, &first);
    if (!is_loaded)
        return complain("cannot load " GUEST, cofferdam_error());
    image = first;
    /* These handlers are registered after Cofferdam's own, so they run around them. */
    return !pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/* An idle one that runs, or else a new one, or else the next that runs. */
static struct keeper *take_any(void) {
    static _Atomic unsigned turn;
    for (struct keeper *keeper = keepers; keeper < keepers + KEEPERS; keeper++)
        if (keeper->is_running && take(keeper, false))
            return keeper;
    for (struct keeper *keeper = keepers; keeper < keepers + KEEPERS && failed_at != time(NULL); keeper++) {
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

static int pack_known(const OSSL_PARAM params[], void *packed) { return pack_params(packed, params); }

/* A domain keeps only the private half of a key that it has made, and is told the rest each time. */
static int put_request(struct exchange *shared, const struct key *key, const struct job *job) {
    shared->key = key->secret->id;
    shared->type[0] = 0, shared->known.count = 0;
    shared->room = (uint32_t)(job->result_length < MAX_RESULT ? job->result_length : MAX_RESULT);
    if ((shared->input_length = (uint32_t)job->input_length))
        memcpy(shared->input, job->input, job->input_length);
    if (!key->secret->vault) {
        snprintf(shared->type, MAX_NAME, "%s", key->type);
        bool has_any = job->request != GENERATE || !strcmp(key->type, "EC");
        int selection = job->request == GENERATE ? EVP_PKEY_KEY_PARAMETERS : EVP_PKEY_PUBLIC_KEY;
        if (has_any && !EVP_PKEY_export(key->known, selection, pack_known, &shared->known))
            return 0;
    }
    return pack_params(&shared->settings, job->settings);
}

static int take_result(struct exchange *shared, int64_t outcome, struct job *job) {
    size_t length = TAKE(shared->result_length);
    if (outcome == DONE && length <= job->result_length && length <= MAX_RESULT) {
        if ((job->result_length = length))
            memcpy(job->result, shared->result, length);
        OPENSSL_cleanse(shared->result, length);
        return 1;
    }
    char why[256] = "";
    memcpy(why, shared->result, sizeof why - 1);
    if (outcome == NEEDS_KEY)
        return refuse("cannot use the key", "it was lost when its private domain failed");
    /* Any client can make a key exchange fail, so that is not logged. */
    return (job->request == DESCRIBE ? complain : refuse)("cannot use the key", why);
}

static int ask_keeper(struct keeper *keeper, const struct key *key, struct job *job) {
    struct worker *worker = &keeper->worker;
    cofferdam_vault *vault = key->secret->vault;
    if (!start(keeper))
        return complain("cannot start a private domain", cofferdam_error());
    if (!put_request(worker->shared, key, job))
        return 0;
    struct attempt attempt = {.keeper = keeper, .request = job->request};
    cofferdam_vault_state state;
    cofferdam_status status = call(worker->domain, &(cofferdam_ptr){0}, &attempt);
    if (!status && attempt.outcome.i == NEEDS_KEY && vault && !(status = cofferdam_vault_query(vault, &state))) {
        attempt.file_length = state.bytes.size;
        status = cofferdam_domain_with_vault(worker->domain, vault, 0, call, &attempt);
    }
    keeper->is_running = !status;
    if (status)
        return complain("the private domain has failed", cofferdam_error());
    return take_result(worker->shared, attempt.outcome.i, job);
}

int ask(const struct key *key, struct job *job) {
    if (!key->secret)
        return refuse("cannot use the key", "no private domain holds it: leave it to the default provider");
    if (job->input_length > MAX_MESSAGE)
        return refuse("cannot sign", "the message is over 1 MiB long");
    struct keeper *keeper = key->secret->home;
    if (keeper)
        take(keeper, true);
    else
        keeper = take_any();
    if (job->request == GENERATE)
        key->secret->home = keeper;
    ERR_set_mark();
    int is_done = ask_keeper(keeper, key, job);
    /* The domain may have been lost while it was idle. Only a key that was made in it is lost with it. */
    if (!is_done && !keeper->is_running && (key->secret->vault || job->request == GENERATE) && start(keeper))
        ERR_pop_to_mark(), is_done = ask_keeper(keeper, key, job);
    else
        ERR_clear_last_mark();
    give_back(keeper);
    return is_done;
}

struct secret *new_secret(cofferdam_vault *vault) {
    static _Atomic uint64_t count;
    struct secret *secret = malloc(sizeof *secret);
    if (secret)
        *secret = (struct secret){.references = 1, .id = ++count, .vault = vault};
    else if (vault)
        cofferdam_vault_free(vault);
    return secret;
}

/* A domain that cannot be made to run is dropped, so that it keeps no copy of the key either. */
static void forget(struct keeper *keeper, uint64_t id) {
    struct worker *worker = &keeper->worker;
    take(keeper, true);
    if (worker->domain) {
        ((struct exchange *)worker->shared)->key = id;
        keeper->is_running = tell(keeper, FORGET);
        if (!keeper->is_running)
            free_worker(worker);
    }
    give_back(keeper);
}

void release_secret(struct secret *secret) {
    if (!secret || --secret->references > 0)
        return;
    for (struct keeper *keeper = keepers; keeper < keepers + KEEPERS; keeper++)
        if (secret->vault || keeper == secret->home)
            forget(keeper, secret->id);
    if (secret->vault)
        cofferdam_vault_free(secret->vault);
    free(secret);
}
