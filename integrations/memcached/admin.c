/* In the host: statistics, and the commands that manage the server, which are never undone. */
#include "authfile.h"
#include "host.h"

#include <limits.h>
#include <signal.h>
#include <string.h>

struct collector {
    char *start;
    size_t length;
};

/* memcached passes this where it expects a connection, and only ever passes it on. */
static void collect(const char *name, uint16_t name_length, const char *value, uint32_t value_length,
                    const void *cookie) {
    struct collector *answer = (struct collector *)cookie;
    uint32_t sizes[] = {name_length, value_length};
    size_t size = sizeof sizes + name_length + value_length + 2;
    if (size > MAX_ANSWER - answer->length)
        return;
    char *next = memset(answer->start + answer->length, 0, size);
    memcpy(next, sizes, sizeof sizes);
    if (name_length)
        memcpy(next + sizeof sizes, name, name_length);
    if (value_length)
        memcpy(next + sizeof sizes + name_length + 1, value, value_length);
    answer->length += size;
}

static long gather_stats(struct exchange *shared, int64_t source, const char *name, size_t length) {
    struct collector answer = {shared->answer, 0};
    if (source == SERVER_STATS)
        server_stats(collect, (conn *)&answer);
    else if (source == SETTINGS_STATS)
        process_stat_settings(collect, &answer);
    else if (source == CONN_STATS)
        process_stats_conns(collect, &answer);
    else if (!get_stats(length ? name : NULL, (int)length, collect, &answer))
        return -1;
    return (long)answer.length;
}

static long answer_with(struct exchange *shared, char *text, size_t length) {
    bool fits = text && length <= MAX_ANSWER;
    if (fits)
        memcpy(shared->answer, text, length);
    free(text);
    return fits ? (long)length : -1;
}

static long authenticate(struct command *command, int64_t user_size, int64_t size) {
    char *copy = 0 < user_size && user_size < size && size <= MAX_ANSWER ? malloc((size_t)size) : NULL;
    if (!copy)
        return REFUSED;
    memcpy(copy, command->shared->answer, (size_t)size);
    copy[user_size - 1] = copy[size - 1] = 0;
    int outcome = authfile_check(copy, copy + user_size);
    free(copy);
    command->conn->authenticated |= outcome == 1;
    return outcome;
}

static long hand_over(struct command *command, long outcome, long success) {
    if (outcome == success) {
        conn_set_state(command->conn, conn_watch);
        event_del(&command->conn->event);
        command->is_handed_over = true;
    }
    return outcome;
}

long serve_admin(struct command *command, enum request request, const int64_t *words, char *key,
                 size_t length) {
    conn *c = command->conn;
    unsigned size = 0;
    char *text;
    /* Most of these take locks of their own. */
    bool is_harmless = request == SIZE_FITS || request == NEXT_CAS || request == LOG_FAILED_STORE;
    if ((command->is_locked && !is_harmless) || command->is_handed_over)
        return REFUSED;
    switch (request) {
    case SIZE_FITS: return item_size_ok((size_t)words[0] & 0xff, (int)words[1], (int)words[2]);
    case NEXT_CAS: return (long)get_cas_id();
    case STATS: return gather_stats(command->shared, words[0], key, length);
    case CACHE_DUMP:
        if (!settings.dump_enabled || (uint64_t)words[0] >= MAX_NUMBER_OF_SLAB_CLASSES)
            return REFUSED;
        text = item_cachedump((unsigned)words[0], (unsigned)words[1], &size);
        return answer_with(command->shared, text, size);
    case PREFIX_DUMP:
        text = stats_prefix_dump((int *)&size);
        return answer_with(command->shared, text, size);
    case NOTE_PREFIX:
        if (words[0] == PREFIX_SET)
            stats_prefix_record_set(key, length);
        else if (words[0] == PREFIX_DELETE)
            stats_prefix_record_delete(key, length);
        else
            stats_prefix_record_get(key, length, words[0] == PREFIX_HIT);
        return 0;
    case LOG_FAILED_STORE:
        if ((words[0] != TOO_LARGE && words[0] != NO_MEMORY) || (uint64_t)words[1] > NREAD_CAS || length > KEY_MAX_LENGTH)
            return REFUSED;
        LOGGER_LOG(c->thread->l, LOG_MUTATIONS, LOGGER_ITEM_STORE, NULL, (int)words[0], (int)words[1],
                   key, (int)length, 0, 0, 0, c->sfd);
        return 0;
    case RESET_STATS: stats_reset(); return 0;
    case AUTHENTICATE: return settings.auth_file ? authenticate(command, words[0], words[1]) : REFUSED;
    case SET_MEMORY_LIMIT: return slabs_adjust_mem_limit((size_t)words[0]);
    case MOVE_SLAB: return settings.slab_reassign ? (long)slabs_reassign((int)words[0], (int)words[1]) : REFUSED;
    case SWITCH_CRAWLER: return words[0] ? start_item_crawler_thread() : stop_item_crawler_thread(CRAWLER_NOWAIT);
    case CRAWL:
        if (!words[0])
            return lru_crawler_crawl(key, CRAWLER_EXPIRED, NULL, 0, (unsigned)words[1]);
        if (!settings.dump_enabled)
            return REFUSED;
        return hand_over(command, lru_crawler_crawl(key, CRAWLER_METADUMP, c, c->sfd, (unsigned)words[1]), CRAWLER_OK);
    case WATCH:
        if (!settings.watch_enabled)
            return REFUSED;
        return hand_over(command, logger_add_watcher(c, c->sfd, (uint16_t)words[0]), LOGGER_ADD_WATCHER_OK);
    case SHUT_DOWN: return settings.shutdown_command ? raise(words[0] == SIGUSR1 ? SIGUSR1 : SIGINT) : REFUSED;
    default: return REFUSED;
    }
}

/* Each guest's counters, which are words from the end of the mutex on. They are never freed. */
static struct counters {
    uint64_t *words;
    struct counters *next;
} *all_counters;
static pthread_mutex_t counters_lock = PTHREAD_MUTEX_INITIALIZER;

#define COUNTER_WORDS ((sizeof(struct thread_stats) - sizeof(pthread_mutex_t)) / sizeof(uint64_t))

static uint64_t *words_of(struct thread_stats *stats) { return (uint64_t *)(&stats->mutex + 1); }

void count_guest_stats(struct thread_stats *stats) {
    struct counters *counters = malloc(sizeof *counters);
    if (!counters)
        cofferdam_fail("out of memory");
    pthread_mutex_lock(&counters_lock);
    *counters = (struct counters){words_of(stats), all_counters};
    all_counters = counters;
    pthread_mutex_unlock(&counters_lock);
}

void __real_threadlocal_stats_aggregate(struct thread_stats *sum);
void __real_threadlocal_stats_reset(void);

void __wrap_threadlocal_stats_aggregate(struct thread_stats *sum) {
    __real_threadlocal_stats_aggregate(sum);
    pthread_mutex_lock(&counters_lock);
    for (struct counters *each = all_counters; each; each = each->next) {
        for (size_t index = 0; index < COUNTER_WORDS; index++)
            words_of(sum)[index] += TAKE(each->words[index]);
        /* A hit is counted by its LRU, and reported by its slab class. */
        uint64_t *hits = each->words + (sum->lru_hits - words_of(sum));
        for (int lru = 0; lru < POWER_LARGEST; lru++)
            sum->slab_stats[CLEAR_LRU(lru)].get_hits += TAKE(hits[lru]);
    }
    pthread_mutex_unlock(&counters_lock);
}

void __wrap_threadlocal_stats_reset(void) {
    __real_threadlocal_stats_reset();
    pthread_mutex_lock(&counters_lock);
    for (struct counters *each = all_counters; each; each = each->next)
        memset(each->words, 0, COUNTER_WORDS * sizeof(uint64_t));
    pthread_mutex_unlock(&counters_lock);
}
