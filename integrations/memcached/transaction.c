/*
 * In the host: the cache, as one command sees it.
 *
 * A change is made under its key's lock, which is kept until the command ends, so nobody sees it
 * before then. If the command fails, the item that was there before is linked again.
 */
#include "host.h"

#include <limits.h>
#include <string.h>

/* What a command may change in an item's header, besides its time and its CAS value. */
#define EDITABLE (ITEM_STALE | ITEM_TOKEN_SENT | ITEM_KEY_BINARY)
/* As in memcached. The count has 16 bits. */
#define MAX_REFERENCES 60000

static item *copy_of(struct command *command, struct held *held) {
    return (item *)&command->shared->items[held - command->held];
}

static void show(struct command *command, struct held *held) {
    item *it = held->item, *copy = copy_of(command, held);
    memcpy(copy, it, (size_t)(ITEM_data(it) - (char *)it));
    copy->next = copy->prev = copy->h_next = NULL;
    copy->it_flags &= ~ITEM_CHUNKED;
    held->exptime = copy->exptime, held->flags = copy->it_flags;
    held->cas = it->it_flags & ITEM_CAS ? copy->data->cas : 0;
}

/* With `applies`, makes the guest's changes to the header. Says whether there are any. */
static bool edit(struct command *command, struct held *held, bool applies) {
    item *it = held->item, *copy = copy_of(command, held);
    rel_time_t exptime = TAKE(copy->exptime);
    uint16_t flags = TAKE(copy->it_flags), toggled = (flags ^ held->flags) & EDITABLE;
    uint64_t cas = held->flags & ITEM_CAS ? TAKE(copy->data->cas) : 0;
    if (applies && exptime != held->exptime)
        it->exptime = exptime;
    if (applies && toggled)
        it->it_flags = (it->it_flags & ~toggled) | (flags & toggled);
    if (applies && cas != held->cas)
        it->data->cas = cas;
    return exptime != held->exptime || toggled || cas != held->cas;
}

long hold(struct command *command, item *it) {
    if (!it)
        return NO_ITEM;
    command->held[command->held_count] = (struct held){.item = it, .has_value = true};
    show(command, &command->held[command->held_count]);
    return command->held_count++;
}

struct held *held_numbered(struct command *command, int64_t number) {
    return number >= 0 && number < command->held_count ? &command->held[number] : NULL;
}

static bool is_locked_key(struct command *command, const char *key, size_t length) {
    return command->is_locked && length == command->key_length && !memcmp(key, command->key, length);
}

/* Two locks could deadlock, and no command needs them. */
static bool lock_key(struct command *command, const char *key, size_t length) {
    if (command->is_locked)
        return is_locked_key(command, key, length);
    memcpy(command->key, key, command->key_length = length);
    item_lock(command->hash = hash(key, length));
    if ((command->before = assoc_find(key, length, command->hash))) {
        refcount_incr(command->before);
        command->cas_before = ITEM_get_cas(command->before), command->time_before = command->before->time;
    }
    return command->is_locked = true;
}

static long get(struct command *command, char *key, size_t length, bool bumps) {
    conn *c = command->conn;
    if (command->is_locked && !is_locked_key(command, key, length))
        return REFUSED;
    item *it = command->is_locked ? do_item_get(key, length, command->hash, c, bumps)
                                  : item_get(key, length, c, bumps);
    if (it && it->refcount > MAX_REFERENCES) {
        (command->is_locked ? do_item_remove : item_remove)(it);
        it = NULL;
    }
    return hold(command, it);
}

static long allocate(struct command *command, char *key, size_t length, const int64_t *words) {
    if (words[2] < 2 || words[2] > INT_MAX)
        return NO_ITEM;
    long number = hold(command, item_alloc(key, length, (int)words[0], (rel_time_t)words[1], (int)words[2]));
    if (number != NO_ITEM)
        command->held[number].is_fresh = true, command->held[number].has_value = false;
    return number;
}

/* Fills in an item that is about to be linked. Its memory must not show what it held before. */
static bool publish(struct command *command, struct held *held) {
    item *it = held->item;
    if (!held->is_fresh || (!held->has_value && it->nbytes > MAX_OWN_VALUE))
        return false;
    if (!held->has_value) {
        char *value = (char *)copy_of(command, held) + (ITEM_data(it) - (char *)it);
        memcpy(ITEM_data(it), value, (size_t)it->nbytes);
    }
    edit(command, held, true);
    held->is_fresh = false, held->has_value = true;
    return true;
}

static long change(struct command *command, enum request request, const int64_t *words) {
    struct held *held = held_numbered(command, words[0]);
    if (!held || !lock_key(command, ITEM_key(held->item), held->item->nkey))
        return REFUSED;
    conn *c = command->conn;
    long outcome = 0;
    if (request == UNLINK) {
        do_item_unlink(held->item, command->hash);
        return 0;
    } else if (request == BUMP) {
        do_item_bump(c, held->item, command->hash);
        return 0;
    } else if (request == LINK) {
        if (assoc_find(command->key, command->key_length, command->hash) || !publish(command, held))
            return REFUSED;
        outcome = do_item_link(held->item, command->hash);
    } else {
        if (words[1] < NREAD_ADD || words[1] > NREAD_CAS || !publish(command, held))
            return REFUSED;
        c->set_stale = words[2] != 0;
        outcome = do_store_item(held->item, (int)words[1], c, command->hash);
        command->shared->words[0] = (int64_t)c->cas;
    }
    show(command, held);
    return outcome;
}

/* The reference to `before` keeps memcached from changing the value in place. */
static long count(struct command *command, const int64_t *words) {
    char text[INCR_MAX_STORAGE_LEN] = "";
    uint64_t cas = (uint64_t)words[2];
    long outcome = do_add_delta(command->conn, command->key, command->key_length, words[0] != 0,
                                words[1], text, &cas, command->hash, NULL);
    item *changed = outcome == OK ? assoc_find(command->key, command->key_length, command->hash) : NULL;
    if (changed)
        refcount_incr(changed);
    memcpy(command->shared->answer, text, sizeof text);
    command->shared->words[0] = (int64_t)cas, command->shared->words[1] = hold(command, changed);
    return outcome;
}

long serve_cache(struct command *command, enum request request, const int64_t *words, char *key,
                 size_t length) {
    bool takes_key = request == GET || request == GET_LOCKED || request == ALLOCATE || request == ADD_DELTA;
    if (takes_key && (length > KEY_MAX_LENGTH || command->held_count == MAX_ITEMS))
        return REFUSED;
    switch (request) {
    case GET: return get(command, key, length, words[0]);
    case GET_LOCKED: return lock_key(command, key, length) ? get(command, key, length, words[0]) : REFUSED;
    case ALLOCATE: return allocate(command, key, length, words);
    case ADD_DELTA: return lock_key(command, key, length) ? count(command, words) : REFUSED;
    default: return change(command, request, words);
    }
}

static void put_back(struct command *command) {
    item *before = command->before, *now = assoc_find(command->key, command->key_length, command->hash);
    if (now == before)
        return;
    if (now)
        do_item_unlink(now, command->hash);
    if (before) {
        do_item_link(before, command->hash);
        /* memcached also uses these two fields to tell that an item has been flushed. */
        ITEM_set_cas(before, command->cas_before);
        before->time = command->time_before;
    }
}

void finish(struct command *command, bool commits) {
    struct held *const end = command->held + command->held_count;
    if (command->is_locked) {
        for (struct held *held = command->held; commits && held < end; held++)
            if (is_locked_key(command, ITEM_key(held->item), held->item->nkey))
                edit(command, held, true);
        if (!commits)
            put_back(command);
        if (command->before)
            do_item_remove(command->before);
        item_unlock(command->hash);
    }
    for (struct held *held = command->held; held < end; held++) {
        item *it = held->item;
        if (it && commits && edit(command, held, false) && !is_locked_key(command, ITEM_key(it), it->nkey)) {
            uint32_t hv = hash(ITEM_key(it), it->nkey);
            item_lock(hv);
            edit(command, held, true);
            item_unlock(hv);
        }
        if (!held->is_passed_on)
            item_remove(it);
    }
}
