/* In the host: stands in for memcached's protocol code, and runs that in the thread's domain. */
#include "host.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#define DEADLINE_SECONDS 1.0
/* memcached decides about a line that has no end yet from less than this. */
#define UNFINISHED_LINE 4096

#define OR_STOP(call) ((call) == COFFERDAM_OK ? (void)0 : cofferdam_fail(cofferdam_error()))

/* The guest's file name, which the build chooses: with or without planted bugs. */
extern const char guest_library[];

static cofferdam_image *image;
static cofferdam_function run_step;

static _Thread_local struct {
    struct worker worker;
    cofferdam_function callback;
    struct command command;
    struct held *held;
} thread;

static bool is_admitted(const conn *c) { return !settings.auth_file || c->authenticated; }

static cofferdam_status serve(cofferdam_domain *domain, const cofferdam_value *args,
                              cofferdam_value *result, void *context) {
    (void)domain;
    struct command *command = context;
    struct exchange *shared = command->shared;
    int64_t request = args[0].i, words[] = {TAKE(shared->words[0]), TAKE(shared->words[1]), TAKE(shared->words[2])};
    char key[sizeof shared->key];
    size_t length = TAKE(shared->key_length) % sizeof key;
    memcpy(key, shared->key, length);
    key[length] = 0;
    if (request != AUTHENTICATE && !is_admitted(command->conn))
        return cofferdam_callback_error("the client has not logged in");
    bool is_for_cache = request >= GET && request <= ADD_DELTA;
    result->i = (is_for_cache ? serve_cache : serve_admin)(command, (enum request)request, words, key, length);
    return result->i == REFUSED ? cofferdam_callback_error("the request is not allowed") : COFFERDAM_OK;
}

void __real_memcached_thread_init(int count, void *argument);

void __wrap_memcached_thread_init(int count, void *argument) {
    cofferdam_policy *policy;
    OR_STOP(new_policy(DEADLINE_SECONDS, &policy));
    if (settings.verbose > 1)
        OR_STOP(cofferdam_policy_descriptor(policy, STDERR_FILENO, STDERR_FILENO));
    OR_STOP(cofferdam_image_open(guest_library, policy, &image));
    OR_STOP(cofferdam_image_function(image, "run_step", "int (void *, void *, int)", &run_step));
    OR_STOP(cofferdam_policy_free(policy));
    __real_memcached_thread_init(count, argument);
}

static bool start_worker(void) {
    if (!thread.held && !(thread.held = calloc(MAX_ITEMS, sizeof *thread.held)))
        return false;
    if (new_worker(image, sizeof(struct exchange), &thread.worker))
        return false;
    if (cofferdam_callback_new(thread.worker.domain, "long (int)", serve, &thread.command, &thread.callback) ||
        cofferdam_domain_checkpoint(thread.worker.domain, NULL)) {
        free_worker(&thread.worker);
        return false;
    }
    count_guest_stats(&((struct exchange *)thread.worker.shared)->thread.stats);
    return true;
}

static void give_state(conn *c, struct exchange *shared, const char *input, size_t length) {
#define X(name) shared->conn.name = c->name;
    CONN_READ(X) CONN_WRITTEN(X)
#undef X
#define X(name) shared->settings.name = settings.name;
    SETTINGS_READ(X) SETTINGS_WRITTEN(X)
#undef X
    shared->now = current_time, shared->process_started = process_started;
    shared->log_flags = c->thread->l->eflags, shared->has_earlier_replies = c->resp_head != NULL;
    shared->changed_settings = shared->output_length = shared->fetched.length = 0;
    shared->drops_earlier_replies = shared->wants_more_room = false;
    memcpy(shared->input, input, shared->input_length = (uint32_t)length);
    shared->input[length] = 0;
#ifdef MEMCACHED_DEBUG
    shared->is_clock_paused = is_paused;
#endif
}

/* The byte that is `back` from the end of a value, which may be in chunks. */
static char byte_from_end(item *it, int back) {
    if (!(it->it_flags & ITEM_CHUNKED))
        return ITEM_data(it)[it->nbytes - back];
    int offset = it->nbytes - back;
    item_chunk *chunk = (item_chunk *)ITEM_schunk(it);
    for (; offset >= chunk->used; chunk = chunk->next)
        offset -= chunk->used;
    return chunk->data[offset];
}

/* A binary client sends no line ending, and every stored value has one. */
static void end_value(conn *c, item *it) {
    if (!(it->it_flags & ITEM_CHUNKED)) {
        memcpy(ITEM_data(it) + it->nbytes - 2, "\r\n", 2);
        return;
    }
    item_chunk *chunk = (item_chunk *)c->ritem;
    for (const char *byte = "\r\n"; *byte; chunk->data[chunk->used++] = *byte++)
        while (chunk->used == chunk->size)
            chunk = chunk->next;
}

/* Of the value that has just been read, the guest needs only the end. */
static void show_read_item(struct command *command, enum entry entry) {
    item *it = command->conn->item, *copy = (item *)command->shared->items;
    if (entry == COMPLETE_BINARY)
        end_value(command->conn, it);
    command->conn->item = NULL;
    command->held[hold(command, it)].is_fresh = true;
    char *value = (char *)copy + (ITEM_data(it) - (char *)it);
    copy->nbytes = 2, value[0] = byte_from_end(it, 2), value[1] = byte_from_end(it, 1);
}

static bool add_reply(struct command *command, const struct reply *reply, const char *text) {
    mc_resp *resp = command->conn->resp;
    size_t length = (size_t)reply->before + reply->after;
    struct held *held = held_numbered(command, reply->item);
    /* To memcached, a value in chunks cannot be the first piece. */
    if (held && (held->is_fresh || held->is_passed_on || !reply->before ||
                 reply->value_length > (uint32_t)held->item->nbytes))
        return false;
    char *copy = length <= WRITE_BUFFER_SIZE ? resp->wbuf : (resp->write_and_free = malloc(length));
    if (!copy || (reply->is_draft && (copy != resp->wbuf || held)))
        return false;
    memcpy(copy, text, length);
    resp->skip = reply->skip != 0;
    resp->wbytes = reply->is_draft ? (int)length : 0;
    if (reply->is_draft)
        return true;
    if (reply->before)
        resp_add_iov(resp, copy, (int)reply->before);
    if (held && held->item->it_flags & ITEM_CHUNKED)
        resp_add_chunked_iov(resp, held->item, (int)reply->value_length);
    else if (held)
        resp_add_iov(resp, ITEM_data(held->item), (int)reply->value_length);
    if (held)
        resp->item = held->item, held->is_passed_on = true;
    if (reply->after)
        resp_add_iov(resp, copy + reply->before, (int)reply->after);
    return true;
}

/* memcached may limit the memory for replies, and only a get of many keys makes several. */
static bool refuse_many_keys(struct command *command) {
    conn *c = command->conn;
    if (command->is_locked)
        return false;
    conn_release_items(c);
    for (int index = 0; index < command->held_count; index++)
        if (command->held[index].is_passed_on)
            command->held[index].item = NULL;
    if (!resp_start(c))
        return false;
    out_of_memory(c, "SERVER_ERROR out of memory writing get response");
    return true;
}

/* With `continues`, the first reply is the one that the connection has begun. */
static bool add_replies(struct command *command, bool continues) {
    const char *next = command->shared->output;
    size_t left = TAKE(command->shared->output_length);
    if (left > MAX_OUTPUT)
        return false;
    for (struct reply reply; left >= sizeof reply; continues = false) {
        reply = TAKE(*(const struct reply *)next);
        size_t size = reply_size(&reply);
        if (!continues && !resp_start(command->conn))
            return next != command->shared->output && refuse_many_keys(command);
        if (size > left || !add_reply(command, &reply, next + sizeof reply))
            return false;
        next += size, left -= size;
    }
    return true;
}

static bool is_sound(const struct command *command, const struct conn_copy *state) {
    const conn *c = command->conn;
    switch (state->state) {
    case conn_nread:
    case conn_swallow:
    case conn_mwrite:
        if (!c->resp)
            return false;
        break;
    case conn_new_cmd:
    case conn_parse_cmd:
    case conn_closing: break;
    default: return false;
    }
    return state->sbytes >= 0 && state->rlbytes >= 0 && (unsigned)state->close_reason <= SHUTDOWN_CLOSE;
}

/* Nothing is sent before the command has been committed, and if it fails, nothing is. */
static bool take_outcome(struct command *command, bool continues, size_t input_length, bool is_handled) {
    conn *c = command->conn;
    struct exchange *shared = command->shared;
    struct conn_copy state = TAKE(shared->conn);
    size_t consumed = continues ? 0 : TAKE(shared->consumed);
    uint32_t changed = TAKE(shared->changed_settings), flush = 1u << SETTING_oldest_live | 1u << SETTING_oldest_cas;
    /* memcached would go on for ever with a command that does nothing. */
    bool is_stuck = !continues && is_handled && !consumed && state.state != conn_closing;
    if (consumed > input_length || is_stuck || (changed && !is_admitted(c)) || (changed & flush && !settings.flush_enabled))
        return false;
    c->rcurr += consumed, c->rbytes -= (int)consumed;
    if (command->is_handed_over)
        return true;
    if (TAKE(shared->drops_earlier_replies)) {
        /* Giving up an item takes its lock. */
        if (command->is_locked || continues)
            return false;
        conn_release_items(c);
    }
    if (!add_replies(command, continues) || !is_sound(command, &state) || (continues && state.state == conn_parse_cmd))
        return false;
    if (TAKE(shared->wants_more_room) && !c->rbuf_malloced && !rbuf_switch_to_malloc(c))
        return false;
    if (state.state == conn_nread) {
        struct held *held = held_numbered(command, TAKE(shared->pending_item));
        if (!held || held->has_value || continues || c->resp->iovcnt)
            return false;
        c->item = held->item, c->ritem = ITEM_data(held->item), held->is_passed_on = true;
        state.rlbytes = held->item->nbytes - (c->protocol == binary_prot ? 2 : 0);
    }
#define X(name) c->name = state.name;
    CONN_WRITTEN(X)
#undef X
#define X(name)                                                                                    \
    if (changed & 1u << SETTING_##name)                                                            \
        settings.name = TAKE(shared->settings.name);
    if (changed) {
        SETTINGS_WRITTEN(X)
    }
#undef X
#ifdef MEMCACHED_DEBUG
    if (shared->clock_shift)
        delta += shared->clock_shift, current_time += (rel_time_t)delta;
    is_paused = shared->is_clock_paused;
#endif
    return true;
}

static int close_connection(conn *c, const char *why) {
    fprintf(stderr, "cofferdam: closing connection %d: %s\n", c->sfd, why);
    conn_set_state(c, conn_closing);
    return 1;
}

/*
 * Most commands are a plain `get`, whose callback would cost as much as the call. So its first key is
 * fetched beforehand. This is only a guess: the guest still parses the line, and may ask for another.
 */
static void fetch_ahead(struct command *command, const char *line, size_t length) {
    static const char get[] = "get ";
    size_t start = sizeof get - 1, end = start;
    if (length <= start || memcmp(line, get, start) || line[length - 1] != '\n' || !is_admitted(command->conn))
        return;
    end += strcspn(line + start, " \r\n");
    if (end == start || end - start > KEY_MAX_LENGTH || (line[end] != ' ' && (line[end] != '\r' || end + 2 != length)))
        return;
    char key[KEY_MAX_LENGTH + 1];
    memcpy(key, line + start, end - start), key[end - start] = 0;
    command->shared->fetched.item = (int32_t)serve_cache(command, GET, (int64_t[]){true}, key, end - start);
    command->shared->fetched.start = (uint32_t)start, command->shared->fetched.length = (uint32_t)(end - start);
}

static int step(conn *c, enum entry entry, const char *input, size_t length) {
    if (length > MAX_COMMAND)
        return close_connection(c, "the command is over 4 MiB long");
    if (!thread.worker.domain && !start_worker())
        return close_connection(c, cofferdam_error());
    struct command *command = &thread.command;
    command->conn = c, command->shared = thread.worker.shared, command->held = thread.held;
    command->held_count = 0, command->is_locked = command->is_handed_over = false;
    bool continues = entry == COMPLETE_ASCII || entry == COMPLETE_BINARY;
    give_state(c, command->shared, input, length);
    if (continues)
        show_read_item(command, entry);
    else if (entry == READ_ASCII)
        fetch_ahead(command, input, length);

    cofferdam_value result, args[] = {thread.worker.region_in_guest, cofferdam_pointer(thread.callback.code), cofferdam_int(entry)};
    cofferdam_status status = cofferdam_call(thread.worker.domain, &run_step, args, 3, &result);
    bool is_done = !status && take_outcome(command, continues, length, result.i != 0);
    finish(command, is_done);
    if (is_done || command->is_handed_over)
        return status || result.i != 0;
    if (!status)
        cofferdam_domain_rollback(thread.worker.domain);
    return close_connection(c, status ? cofferdam_error() : "the command's outcome makes no sense");
}

static size_t at_most(int available, size_t wanted) {
    return (size_t)available < wanted ? (size_t)available : wanted;
}

/* The host only finds where a command ends, so as not to copy those that follow it. */
int __wrap_try_read_command_ascii(conn *c) {
    char *end = c->rbytes ? memchr(c->rcurr, '\n', (size_t)c->rbytes) : NULL;
    size_t length = end ? (size_t)(end + 1 - c->rcurr) : at_most(c->rbytes, UNFINISHED_LINE);
    if (c->rbytes > MAX_COMMAND && !end)
        length = (size_t)c->rbytes;
    return length ? step(c, READ_ASCII, c->rcurr, length) : 0;
}

int __wrap_try_read_command_asciiauth(conn *c) {
    int outcome = step(c, READ_AUTH, c->rcurr, (size_t)c->rbytes);
    if (c->authenticated)
        c->try_read_command = __wrap_try_read_command_ascii;
    return outcome;
}

int __wrap_try_read_command_binary(conn *c) {
    protocol_binary_request_header header;
    if ((size_t)c->rbytes < sizeof header)
        return 0;
    memcpy(&header, c->rcurr, sizeof header);
    size_t length = sizeof header + header.request.extlen + ntohs(header.request.keylen);
    return step(c, READ_BINARY, c->rcurr, at_most(c->rbytes, length));
}

void __wrap_complete_nread_ascii(conn *c) {
    step(c, COMPLETE_ASCII, c->resp->wbuf, (size_t)c->resp->wbytes);
}

void __wrap_complete_nread_binary(conn *c) {
    step(c, COMPLETE_BINARY, c->resp->wbuf, (size_t)c->resp->wbytes);
}
