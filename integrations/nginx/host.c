/*
 * In the host: stands in for nginx's three parsers, and runs them in the worker's domain.
 *
 * nginx subtracts the parser's pointers from each other and writes through them. So none is taken
 * unless it is in the buffer, and a finished line's must be in order.
 */
#include "exchange.h"
#include "glue.h"

#define DEADLINE_SECONDS 1.0
/* The result of a failed call. No parser returns this value. */
#define FAILED (-100)

/* The guest's file name, which the build chooses: with or without planted bugs. */
extern const char guest_library[];

/* The master makes the domain, and each worker process gets a copy when it is forked. */
static struct worker worker;
static cofferdam_function parse;

/* The lines that the last call parsed ahead: the next one, how many there are, and under which settings. */
static struct {
    uint32_t next, count;
    bool allows_underscores, is_from_upstream;
} ahead;

ngx_cycle_t *__real_ngx_init_cycle(ngx_cycle_t *old);

ngx_cycle_t *__wrap_ngx_init_cycle(ngx_cycle_t *old) {
    cofferdam_policy *policy;
    cofferdam_image *image;
    if (!worker.domain &&
        (new_policy(DEADLINE_SECONDS, &policy) || cofferdam_image_open(guest_library, policy, &image) ||
         cofferdam_image_function(image, "parse", "long (void *, int)", &parse) ||
         new_worker(image, sizeof(struct exchange), &worker))) {
        ngx_log_error(NGX_LOG_EMERG, old->log, 0, "cofferdam: %s", cofferdam_error());
        return NULL;
    }
    return __real_ngx_init_cycle(old);
}

static ngx_int_t fail(ngx_http_request_t *r, const char *why) {
    ngx_log_error(NGX_LOG_ERR, r->connection->log, 0, "cofferdam: the parser has failed: %s", why);
    return FAILED;
}

static ngx_int_t distrust(ngx_http_request_t *r) {
    cofferdam_domain_rollback(worker.domain);
    ahead.count = 0;
    return fail(r, "its outcome makes no sense");
}

static ngx_int_t call(ngx_http_request_t *r, enum entry entry) {
    cofferdam_value outcome, args[] = {worker.region_in_guest, cofferdam_int(entry)};
    ahead.next = ahead.count = 0;
    return cofferdam_call(worker.domain, &parse, args, 2, &outcome) ? fail(r, cofferdam_error()) : outcome.i;
}

/* The header line from `b->pos` to `end`, if the guest has parsed the same text, at the same place, in the same way. */
static const struct line_ahead *find_ahead(const struct exchange *shared, const ngx_buf_t *b, const u_char *end) {
    const struct line_ahead *line = &shared->ahead[ahead.next];
    size_t start = (size_t)(b->pos - b->start);
    bool is_same = ahead.next < ahead.count && TAKE(line->start) == start && end[-1] == LF &&
                   ahead.allows_underscores == shared->allows_underscores &&
                   ahead.is_from_upstream == shared->is_from_upstream &&
                   !ngx_memcmp(shared->text + start, b->pos, (size_t)(end - b->pos));
    return is_same ? (ahead.next++, line) : NULL;
}

/* Parses the text from `b->pos` to `end`, and then looks ahead. */
static ngx_int_t call_on_text(ngx_http_request_t *r, const ngx_buf_t *b, enum entry entry, u_char *first, u_char *end) {
    struct exchange *shared = worker.shared;
    size_t end_ahead = (size_t)ngx_min(ngx_min(b->last - b->start, end - b->start + MAX_TEXT_AHEAD), MAX_TEXT);
    ngx_memcpy(shared->text + (first - b->start), first, end_ahead - (size_t)(first - b->start));
    shared->position = (uint32_t)(b->pos - b->start), shared->end = (uint32_t)(end - b->start);
    shared->end_ahead = (uint32_t)end_ahead;
    ahead.allows_underscores = shared->allows_underscores, ahead.is_from_upstream = shared->is_from_upstream;
    ngx_int_t outcome = call(r, entry);
    if (outcome == NGX_OK)
        ahead.count = TAKE(shared->lines_ahead) % (MAX_LINES_AHEAD + 1);
    return outcome;
}

/* Parses up to the next line feed. The guest is also shown the text from `first` on. */
static ngx_int_t parse_piece(ngx_http_request_t *r, ngx_buf_t *b, enum entry entry, u_char *first) {
    struct exchange *shared = worker.shared;
    u_char *feed = memchr(b->pos, LF, (size_t)(b->last - b->pos)), *end = feed ? feed + 1 : b->last;
    if (end - b->start > MAX_TEXT)
        return fail(r, "the buffer is over 1 MiB long");
    const struct line_ahead *line = entry == HEADER_LINE && !r->state ? find_ahead(shared, b, end) : NULL;
    if (line)
        shared->header = line->header, shared->position = line->position;
    ngx_int_t outcome = line ? TAKE(line->outcome) : call_on_text(r, b, entry, first, end);
    if (outcome == FAILED)
        return FAILED;
    u_char *reached = b->start + TAKE(shared->position);
    if (reached < b->pos || reached > end || ((outcome == NGX_AGAIN || outcome == NGX_OK) && reached != end))
        return distrust(r);
    b->pos = reached;
    return outcome;
}

static bool are_in_order(uint32_t first, uint32_t second) { return first && first <= second; }

static bool is_whole_line(const struct line *line) {
    uint32_t path_end = line->args_start ? line->args_start - 1 : line->uri_end;
    return are_in_order(line->request_start, line->method_end) && line->method_end < line->request_end &&
           are_in_order(line->uri_start, path_end) && path_end <= line->uri_end && line->uri_start < line->uri_end &&
           (!line->uri_ext || (line->uri_start <= line->uri_ext && line->uri_ext <= path_end)) &&
           (!line->schema_end || are_in_order(line->schema_start, line->schema_end)) &&
           (!line->host_end || are_in_order(line->host_start, line->host_end)) &&
           line->protocol <= line->request_end;
}

/* When nginx moves a line to a larger buffer, it also moves the pointers that are not set yet. */
#define GIVE_POINTER(name, field)                                                                  \
    state->name = b->start <= r->field && r->field <= b->pos ? offset_in(b->start, r->field) : 0;
#define GIVE_NUMBER(name) state->name = r->name;
#define IS_PAST_END(name, field) || taken.name > limit
#define TAKE_POINTER(name, field) r->field = pointer_in(b->start, taken.name);
#define TAKE_NUMBER(name) r->name = taken.name;

static ngx_int_t parse_line(ngx_http_request_t *r, ngx_buf_t *b) {
    struct exchange *shared = worker.shared;
    struct line *state = &shared->line;
    ngx_http_core_srv_conf_t *server = ngx_http_get_module_srv_conf(r, ngx_http_core_module);
    shared->allows_underscores = server->underscores_in_headers != 0, shared->is_from_upstream = false;
    LINE_POINTERS(GIVE_POINTER) LINE_NUMBERS(GIVE_NUMBER)
    /* After blank lines alone, nginx may have started the buffer again. */
    if (!r->state)
        state->request_start = 0;
    ngx_int_t outcome = parse_piece(r, b, REQUEST_LINE, r->state ? r->request_start : b->pos);
    if (outcome == FAILED)
        return NGX_HTTP_PARSE_INVALID_REQUEST;
    struct line taken = TAKE(*state);
    if (outcome != NGX_OK && outcome != NGX_AGAIN) {
        /* The form of the refusal depends on these. */
        r->method = taken.method, r->http_version = taken.http_version;
        return outcome == NGX_HTTP_PARSE_INVALID_VERSION ? outcome : NGX_HTTP_PARSE_INVALID_REQUEST;
    }
    uint32_t limit = (uint32_t)(b->pos - b->start) + (outcome == NGX_AGAIN);
    if (false LINE_POINTERS(IS_PAST_END) || (outcome == NGX_OK ? !is_whole_line(&taken) : taken.state && !taken.request_start))
        return distrust(r), NGX_HTTP_PARSE_INVALID_REQUEST;
    LINE_POINTERS(TAKE_POINTER) LINE_NUMBERS(TAKE_NUMBER)
    return outcome;
}

ngx_int_t __wrap_ngx_http_parse_request_line(ngx_http_request_t *r, ngx_buf_t *b) {
    ngx_int_t outcome = NGX_AGAIN;
    while (outcome == NGX_AGAIN && b->pos < b->last)
        outcome = parse_line(r, b);
    return outcome;
}

static ngx_int_t parse_header(ngx_http_request_t *r, ngx_buf_t *b, ngx_uint_t allows_underscores) {
    struct exchange *shared = worker.shared;
    struct header *state = &shared->header;
    *state = (struct header){0};
    if (r->state) {
        HEADER_POINTERS(GIVE_POINTER) HEADER_NUMBERS(GIVE_NUMBER)
        ngx_memcpy(state->lowcase, r->lowcase_header, sizeof state->lowcase);
    }
    bool is_resumed = r->state && b->start <= r->header_name_start && r->header_name_start <= b->pos;
    shared->allows_underscores = allows_underscores != 0, shared->is_from_upstream = r->upstream != NULL;
    ngx_int_t outcome = parse_piece(r, b, HEADER_LINE, is_resumed ? r->header_name_start : b->pos);
    struct header taken = TAKE(*state);
    /* Each pointer leads to a byte that has arrived. */
    uint32_t limit = (uint32_t)(b->last - b->start);
    bool is_sound = outcome == NGX_HTTP_PARSE_HEADER_DONE;
    if (outcome == NGX_OK)
        is_sound = are_in_order(taken.name_start, taken.name_end) && are_in_order(taken.value_start, taken.value_end);
    else if (outcome == NGX_AGAIN)
        is_sound = taken.name_start || !taken.state;
    else if (outcome == NGX_HTTP_PARSE_INVALID_HEADER)
        is_sound = are_in_order(taken.name_start, taken.value_end);
    if (!is_sound HEADER_POINTERS(IS_PAST_END) || taken.lowcase_index >= sizeof taken.lowcase) {
        if (outcome != FAILED)
            distrust(r);
        /* nginx logs the text between these two. */
        r->header_name_start = r->header_end = b->last - 1;
        return NGX_HTTP_PARSE_INVALID_HEADER;
    }
    HEADER_POINTERS(TAKE_POINTER) HEADER_NUMBERS(TAKE_NUMBER)
    ngx_memcpy(r->lowcase_header, taken.lowcase, sizeof taken.lowcase);
    return outcome;
}

ngx_int_t __wrap_ngx_http_parse_header_line(ngx_http_request_t *r, ngx_buf_t *b, ngx_uint_t allows_underscores) {
    ngx_int_t outcome = NGX_AGAIN;
    while (outcome == NGX_AGAIN && b->pos < b->last)
        outcome = parse_header(r, b, allows_underscores);
    return outcome;
}

static bool is_within(uint32_t offset, size_t length, size_t size) {
    return offset ? offset - 1 + length <= size : !length;
}

/* `r->uri` is the room for the decoded path. */
ngx_int_t __wrap_ngx_http_parse_complex_uri(ngx_http_request_t *r, ngx_uint_t merges_slashes) {
    struct exchange *shared = worker.shared;
    size_t length = (size_t)(r->uri_end - r->uri_start);
    if (length >= MAX_TEXT)
        return fail(r, "the URI is over 1 MiB long"), NGX_HTTP_PARSE_INVALID_REQUEST;
    *ngx_cpymem(shared->text, r->uri_start, length) = ' ';
    shared->end = (uint32_t)length, shared->merges_slashes = (uint32_t)merges_slashes;
    shared->uri = (struct uri){.is_quoted = r->quoted_uri, .has_plus = r->plus_in_uri, .has_empty_path = r->empty_path_in_uri};
    if (call(r, COMPLEX_URI) != NGX_OK)
        return NGX_HTTP_PARSE_INVALID_REQUEST;
    struct uri uri = TAKE(shared->uri);
    if (!uri.length || uri.length > r->uri.len || !is_within(uri.args_start, 0, length) ||
        !is_within(uri.args, uri.args_length, length) || !is_within(uri.extension, uri.extension_length, uri.length))
        return distrust(r), NGX_HTTP_PARSE_INVALID_REQUEST;
    ngx_memcpy(r->uri.data, shared->decoded, r->uri.len = uri.length);
    r->args = (ngx_str_t){uri.args_length, pointer_in(r->uri_start, uri.args)};
    r->exten = (ngx_str_t){uri.extension_length, pointer_in(r->uri.data, uri.extension)};
    r->args_start = pointer_in(r->uri_start, uri.args_start), r->uri_ext = NULL;
    r->quoted_uri = uri.is_quoted != 0, r->plus_in_uri = uri.has_plus != 0;
    return NGX_OK;
}
