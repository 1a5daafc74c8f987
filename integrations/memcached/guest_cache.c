/*
 * In the domain: what memcached's protocol code calls to reach the cache. The linker sends each of
 * those calls here. Anything else finds the guest's own cache, which is empty and has no memory.
 */
#include "guest.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

void put_key(const char *key, size_t length) {
    if (length >= sizeof exchange->key)
        length = sizeof exchange->key - 1;
    memcpy(exchange->key, key, exchange->key_length = (uint32_t)length);
}

/* The host takes locks as it needs them, and gives up locks and references when the command ends. */
void __wrap_item_lock(uint32_t hv) {}
void __wrap_item_unlock(uint32_t hv) {}
void __wrap_item_remove(item *it) {}
void __wrap_do_item_remove(item *it) {}
int __wrap_pthread_mutex_lock(pthread_mutex_t *mutex) { return 0; }
int __wrap_pthread_mutex_unlock(pthread_mutex_t *mutex) { return 0; }
int __wrap_event_del(struct event *event) { return 0; }

static uint32_t no_hash(const void *key, size_t length) { return 0; }
__attribute__((constructor)) static void do_without_hashes(void) { hash = no_hash; }

item *__wrap_item_get(const char *key, size_t nkey, conn *c, bool bumps) {
    if (bumps && nkey && nkey == exchange->fetched.length && key == exchange->input + exchange->fetched.start) {
        exchange->fetched.length = 0;
        return item_numbered(exchange->fetched.item);
    }
    put_key(key, nkey);
    return item_numbered(ask(GET, bumps, 0, 0));
}

item *__wrap_item_get_locked(const char *key, size_t nkey, conn *c, bool bumps, uint32_t *hv) {
    put_key(key, nkey);
    return item_numbered(ask(GET_LOCKED, bumps, 0, 0));
}

item *__wrap_item_touch(const char *key, size_t nkey, uint32_t exptime, conn *c) {
    item *it = __wrap_item_get(key, nkey, c, true);
    if (it)
        it->exptime = exptime;
    return it;
}

item *__wrap_item_alloc(char *key, size_t nkey, int flags, rel_time_t exptime, int nbytes) {
    put_key(key, nkey);
    return item_numbered(ask(ALLOCATE, flags, exptime, nbytes));
}

enum store_item_type __wrap_store_item(item *it, int how, conn *c) {
    enum store_item_type outcome = ask(STORE, number_of(it), how, c->set_stale);
    if (outcome == STORED)
        c->cas = (uint64_t)exchange->words[0];
    return outcome;
}

enum store_item_type __wrap_do_store_item(item *it, int how, conn *c, uint32_t hv) {
    return __wrap_store_item(it, how, c);
}

int __wrap_do_item_link(item *it, uint32_t hv) { return (int)ask(LINK, number_of(it), 0, 0); }
void __wrap_item_unlink(item *it) { ask(UNLINK, number_of(it), 0, 0); }
void __wrap_do_item_unlink(item *it, uint32_t hv) { __wrap_item_unlink(it); }
void __wrap_do_item_bump(conn *c, item *it, uint32_t hv) { ask(BUMP, number_of(it), 0, 0); }

enum delta_result_type __wrap_do_add_delta(conn *c, const char *key, size_t nkey, bool adds,
                                           int64_t amount, char *text, uint64_t *cas, uint32_t hv,
                                           item **changed) {
    put_key(key, nkey);
    enum delta_result_type outcome = ask(ADD_DELTA, adds, amount, cas ? (int64_t)*cas : 0);
    if (outcome != OK)
        return outcome;
    memcpy(text, exchange->answer, INCR_MAX_STORAGE_LEN);
    if (cas)
        *cas = (uint64_t)exchange->words[0];
    if (changed)
        *changed = item_numbered(exchange->words[1]);
    return OK;
}

enum delta_result_type __wrap_add_delta(conn *c, const char *key, size_t nkey, bool adds,
                                        int64_t amount, char *text, uint64_t *cas) {
    return __wrap_do_add_delta(c, key, nkey, adds, amount, text, cas, 0, NULL);
}

bool __wrap_item_size_ok(size_t nkey, int flags, int nbytes) {
    return ask(SIZE_FITS, (int64_t)nkey, flags, nbytes);
}

uint64_t __wrap_get_cas_id(void) { return (uint64_t)ask(NEXT_CAS, 0, 0, 0); }

/* The answer is a list of two lengths, a name and a value. */
static bool relay_stats(enum stats_source source, ADD_STAT add, void *c) {
    long length = ask(STATS, source, 0, 0);
    for (char *next = exchange->answer; next < exchange->answer + length;) {
        uint32_t sizes[2];
        memcpy(sizes, next, sizeof sizes);
        next += sizeof sizes;
        add(sizes[0] ? next : NULL, (uint16_t)sizes[0], sizes[1] ? next + sizes[0] + 1 : NULL, sizes[1], c);
        next += sizes[0] + sizes[1] + 2;
    }
    return length >= 0;
}

void __wrap_server_stats(ADD_STAT add, conn *c) { relay_stats(SERVER_STATS, add, c); }
void __wrap_process_stat_settings(ADD_STAT add, void *c) { relay_stats(SETTINGS_STATS, add, c); }
void __wrap_process_stats_conns(ADD_STAT add, void *c) { relay_stats(CONN_STATS, add, c); }

bool __wrap_get_stats(const char *name, int length, ADD_STAT add, void *c) {
    put_key(name ? name : "", name ? (size_t)length : 0);
    return relay_stats(NAMED_STATS, add, c);
}

static char *copy_of_answer(long length) {
    char *copy = length < 0 ? NULL : calloc((size_t)length + 1, 1);
    return copy ? memcpy(copy, exchange->answer, (size_t)length) : NULL;
}

char *__wrap_item_cachedump(unsigned class, unsigned limit, unsigned *length) {
    return copy_of_answer((int)(*length = (unsigned)ask(CACHE_DUMP, class, limit, 0)));
}

char *__wrap_stats_prefix_dump(int *length) {
    return copy_of_answer(*length = (int)ask(PREFIX_DUMP, 0, 0, 0));
}

static void note_prefix(const char *key, size_t nkey, enum prefix_event event) {
    put_key(key, nkey);
    ask(NOTE_PREFIX, event, 0, 0);
}

void __wrap_stats_prefix_record_get(const char *key, size_t nkey, bool is_hit) {
    note_prefix(key, nkey, is_hit ? PREFIX_HIT : PREFIX_MISS);
}

void __wrap_stats_prefix_record_set(const char *key, size_t nkey) { note_prefix(key, nkey, PREFIX_SET); }
void __wrap_stats_prefix_record_delete(const char *key, size_t nkey) { note_prefix(key, nkey, PREFIX_DELETE); }

/* The one event that the protocol code logs is a store for which there was no room. */
enum logger_ret_type __wrap_logger_log(logger *l, enum log_entry_type event, const void *entry, ...) {
    va_list args;
    va_start(args, entry);
    int outcome = va_arg(args, int), how = va_arg(args, int);
    const char *key = va_arg(args, const char *);
    put_key(key, (size_t)va_arg(args, int));
    va_end(args);
    ask(LOG_FAILED_STORE, outcome, how, 0);
    return LOGGER_RET_OK;
}

int __wrap_authfile_check(const char *user, const char *password) {
    size_t user_size = strlen(user) + 1, size = user_size + strlen(password) + 1;
    if (size > MAX_ANSWER)
        return 0;
    strcpy(strcpy(exchange->answer, user) + user_size, password);
    return (int)ask(AUTHENTICATE, (int64_t)user_size, (int64_t)size, 0);
}

void __wrap_stats_reset(void) { ask(RESET_STATS, 0, 0, 0); }
bool __wrap_slabs_adjust_mem_limit(size_t bytes) { return ask(SET_MEMORY_LIMIT, (int64_t)bytes, 0, 0); }
enum reassign_result_type __wrap_slabs_reassign(int from, int to) { return ask(MOVE_SLAB, from, to, 0); }
int __wrap_start_item_crawler_thread(void) { return (int)ask(SWITCH_CRAWLER, true, 0, 0); }
int __wrap_stop_item_crawler_thread(bool waits) { return (int)ask(SWITCH_CRAWLER, false, 0, 0); }
int __wrap_raise(int signal) { return (int)ask(SHUT_DOWN, signal, 0, 0); }

enum crawler_result_type __wrap_lru_crawler_crawl(char *classes, enum crawler_run_type type, void *c,
                                                  int sfd, unsigned remaining) {
    put_key(classes, strlen(classes));
    return ask(CRAWL, type == CRAWLER_METADUMP, remaining, 0);
}

enum logger_add_watcher_ret __wrap_logger_add_watcher(void *c, int sfd, uint16_t flags) {
    return ask(WATCH, flags, 0, 0);
}
