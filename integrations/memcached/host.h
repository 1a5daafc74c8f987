/* What the files of the host share. */
#include "exchange.h"
#include "glue.h"

/* A reference that the command holds, and the item's header as the guest was shown it. */
struct held {
    /* NULL once a reply that had taken it over has been dropped. */
    item *item;
    rel_time_t exptime;
    uint16_t flags;
    uint64_t cas;
    /* The item has been allocated, and no other command can see it yet. */
    bool is_fresh;
    bool has_value;
    /* A reply or the connection has taken the reference over. */
    bool is_passed_on;
};

/* One step of one command. */
struct command {
    conn *conn;
    struct exchange *shared;
    struct held *held;
    int held_count;

    /* A command may change one key, and keeps that key's lock until the command ends. */
    bool is_locked;
    uint32_t hash;
    size_t key_length;
    char key[KEY_MAX_LENGTH + 1];
    item *before;
    uint64_t cas_before;
    rel_time_t time_before;

    /* The logger or the crawler has taken the connection. */
    bool is_handed_over;
};

/* The result of a request that no correct guest makes. */
#define REFUSED LONG_MIN

/* transaction.c */
long hold(struct command *command, item *it);
struct held *held_numbered(struct command *command, int64_t number);
long serve_cache(struct command *command, enum request request, const int64_t *words, char *key,
                 size_t key_length);
void finish(struct command *command, bool commits);

/* admin.c */
long serve_admin(struct command *command, enum request request, const int64_t *words, char *key,
                 size_t key_length);
void count_guest_stats(struct thread_stats *counters);
