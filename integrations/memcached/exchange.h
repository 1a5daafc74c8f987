/*
 * The region between a worker thread and its domain, which runs memcached's own protocol code.
 *
 * The guest sees no real connection or item. It works on copies, asks for the cache through one
 * callback, and leaves a list of replies. The host checks all that, and only then commits.
 */
#include "memcached.h"

#define MAX_COMMAND (4 << 20)
#define MAX_ITEMS (1 << 17)
#define MAX_OUTPUT (32 << 20)
#define MAX_ANSWER (4 << 20)
/* The longest value that a command makes up itself, which is a counter. */
#define MAX_OWN_VALUE 32
#define NO_ITEM (-1)

#define CONN_READ(X) X(protocol) X(transport) X(sfd) X(rbuf_malloced) X(authenticated)
#define CONN_WRITTEN(X)                                                                            \
    X(state) X(substate) X(cmd) X(noreply) X(set_stale) X(mset_res) X(close_after_write)           \
    X(close_reason) X(sasl_started) X(cas) X(opaque) X(keylen) X(binary_header) X(sbytes)          \
    X(rlbytes) X(last_cmd_time)

#define SETTINGS_READ(X)                                                                           \
    X(dump_enabled) X(flush_enabled) X(lru_crawler) X(lru_maintainer_thread) X(sasl)               \
    X(shutdown_command) X(slab_reassign) X(use_cas) X(watch_enabled)
#define SETTINGS_WRITTEN(X)                                                                        \
    X(verbose) X(detail_enabled) X(oldest_live) X(oldest_cas) X(hot_lru_pct) X(warm_lru_pct)       \
    X(hot_max_factor) X(warm_max_factor) X(lru_crawler_sleep) X(lru_crawler_tocrawl)               \
    X(lru_segmented) X(slab_automove) X(slab_automove_ratio) X(temp_lru) X(temporary_ttl)

struct conn_copy {
#define X(name) __typeof__(((conn *)0)->name) name;
    CONN_READ(X) CONN_WRITTEN(X)
#undef X
};

struct settings_copy {
#define X(name) __typeof__(settings.name) name;
    SETTINGS_READ(X) SETTINGS_WRITTEN(X)
#undef X
};

enum setting_number {
#define X(name) SETTING_##name,
    SETTINGS_WRITTEN(X)
#undef X
};

enum entry { READ_ASCII, READ_AUTH, READ_BINARY, COMPLETE_ASCII, COMPLETE_BINARY };

enum request {
    /* Requests that are part of the command's transaction. */
    GET, GET_LOCKED, ALLOCATE, STORE, LINK, UNLINK, BUMP, ADD_DELTA,
    /* Requests that only read, or that take effect at once. */
    SIZE_FITS, NEXT_CAS, STATS, CACHE_DUMP, PREFIX_DUMP, NOTE_PREFIX, LOG_FAILED_STORE, RESET_STATS,
    AUTHENTICATE, SET_MEMORY_LIMIT, MOVE_SLAB, SWITCH_CRAWLER, CRAWL, WATCH, SHUT_DOWN
};

enum stats_source { SERVER_STATS, SETTINGS_STATS, CONN_STATS, NAMED_STATS };
enum prefix_event { PREFIX_MISS, PREFIX_HIT, PREFIX_SET, PREFIX_DELETE };

/* An item's header, key and flags. Of its value there is no more than the start. */
struct item_copy {
    _Alignas(item) char bytes[sizeof(item) + sizeof(uint64_t) + KEY_MAX_LENGTH + 6 + MAX_OWN_VALUE];
};

/* A reply in the output. Its text follows, with the item's value after the first `before` bytes. */
struct reply {
    uint32_t before, after, value_length;
    int32_t item;
    /* The text is not to be sent, but kept until the command's value has been read. */
    uint32_t is_draft;
    uint32_t skip;
};

struct exchange {
    struct conn_copy conn;
    struct settings_copy settings;
    rel_time_t now;
    time_t process_started;
    uint16_t log_flags;
    uint32_t has_earlier_replies, input_length;
    /* The host has already answered a GET of the key at this place in the input, unless it is empty. */
    struct { uint32_t start, length; int32_t item; } fetched;

    uint32_t changed_settings, consumed, output_length, drops_earlier_replies, wants_more_room;
    int32_t pending_item;
    /* For memcached's tests, which move its clock. */
    int64_t clock_shift;
    uint32_t is_clock_paused;

    /* A request's arguments and results. */
    int64_t words[5];
    uint32_t key_length;
    char key[2 * KEY_MAX_LENGTH + 12];

    /* The guest counts here, and the host adds that in when it is asked for statistics. */
    LIBEVENT_THREAD thread;

    struct item_copy items[MAX_ITEMS];
    _Alignas(64) char input[MAX_COMMAND + 64];
    _Alignas(64) char output[MAX_OUTPUT];
    char answer[MAX_ANSWER];
};

static inline size_t reply_size(const struct reply *reply) {
    return (sizeof *reply + (size_t)reply->before + reply->after + 7) & ~(size_t)7;
}
