/* In the domain: runs nginx's parser on a request that holds just the parser's state. */
#include "exchange.h"

#include <stdbool.h>

static ngx_http_request_t request;

#define TAKE_POINTER(name, field) request.field = pointer_in(shared->text, state->name);
#define TAKE_NUMBER(name) request.name = state->name;
#define GIVE_POINTER(name, field) state->name = offset_in(shared->text, request.field);
#define GIVE_NUMBER(name) state->name = request.name;

static ngx_int_t parse_line(struct exchange *shared, ngx_buf_t *buffer) {
    struct line *state = &shared->line;
    LINE_POINTERS(TAKE_POINTER) LINE_NUMBERS(TAKE_NUMBER)
    ngx_int_t outcome = ngx_http_parse_request_line(&request, buffer);
    LINE_POINTERS(GIVE_POINTER) LINE_NUMBERS(GIVE_NUMBER)
    return outcome;
}

static ngx_int_t parse_header(struct exchange *shared, ngx_buf_t *buffer, struct header *state) {
    static ngx_http_upstream_t upstream;
    HEADER_POINTERS(TAKE_POINTER) HEADER_NUMBERS(TAKE_NUMBER)
    ngx_memcpy(request.lowcase_header, state->lowcase, sizeof state->lowcase);
    request.upstream = shared->is_from_upstream ? &upstream : NULL;
    ngx_int_t outcome = ngx_http_parse_header_line(&request, buffer, shared->allows_underscores);
    HEADER_POINTERS(GIVE_POINTER) HEADER_NUMBERS(GIVE_NUMBER)
    ngx_memcpy(state->lowcase, request.lowcase_header, sizeof state->lowcase);
    return outcome;
}

static void parse_ahead(struct exchange *shared, ngx_buf_t *buffer) {
    u_char *end = shared->text + shared->end_ahead, *feed;
    for (ngx_int_t outcome = NGX_OK; outcome == NGX_OK && shared->lines_ahead < MAX_LINES_AHEAD;) {
        if (!(feed = memchr(buffer->pos, LF, (size_t)(end - buffer->pos))))
            return;
        struct line_ahead *line = &shared->ahead[shared->lines_ahead++];
        *line = (struct line_ahead){.start = (uint32_t)(buffer->pos - shared->text)};
        buffer->last = feed + 1;
        outcome = parse_header(shared, buffer, &line->header);
        line->outcome = (int32_t)outcome, line->position = (uint32_t)(buffer->pos - shared->text);
    }
}

static ngx_int_t parse_uri(struct exchange *shared) {
    struct uri *uri = &shared->uri;
    request.uri_start = shared->text, request.uri_end = shared->text + shared->end;
    request.uri.data = shared->decoded;
    request.args = request.exten = (ngx_str_t){0, NULL};
    request.quoted_uri = uri->is_quoted, request.plus_in_uri = uri->has_plus;
    request.empty_path_in_uri = uri->has_empty_path;
    ngx_int_t outcome = ngx_http_parse_complex_uri(&request, shared->merges_slashes);
    *uri = (struct uri){
        .args_start = offset_in(shared->text, request.args_start),
        .args = offset_in(shared->text, request.args.data),
        .args_length = (uint32_t)request.args.len,
        .extension = offset_in(shared->decoded, request.exten.data),
        .extension_length = (uint32_t)request.exten.len,
        .length = (uint32_t)request.uri.len,
        .is_quoted = request.quoted_uri,
        .has_plus = request.plus_in_uri,
    };
    return outcome;
}

__attribute__((visibility("default"))) ngx_int_t parse(struct exchange *shared, int entry) {
    static ngx_buf_t buffer;
    if (entry == COMPLEX_URI)
        return parse_uri(shared);
    shared->lines_ahead = 0;
    buffer.pos = shared->text + shared->position, buffer.last = shared->text + shared->end;
    bool is_first = entry == REQUEST_LINE;
    ngx_int_t outcome = is_first ? parse_line(shared, &buffer) : parse_header(shared, &buffer, &shared->header);
    shared->position = (uint32_t)(buffer.pos - shared->text);
    /* HTTP/0.9 has no headers. */
    if (outcome == NGX_OK && (!is_first || request.http_version >= NGX_HTTP_VERSION_10))
        parse_ahead(shared, &buffer);
    return outcome;
}
