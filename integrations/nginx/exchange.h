/*
 * The region between a worker process and its domain, which runs nginx's own parser.
 *
 * The parser's state stays in the request, and crosses with each call. A pointer crosses as one
 * more than its offset in the text, with 0 for NULL.
 */
#include <ngx_config.h>
#include <ngx_core.h>
#include <ngx_http.h>

/* The largest buffer of headers. nginx's default is 8 KiB. */
#define MAX_TEXT (1 << 20)
/* How much the guest parses past the line that it was asked for, in bytes and in lines. */
#define MAX_TEXT_AHEAD 8192
#define MAX_LINES_AHEAD 64

#define LINE_POINTERS(X)                                                                           \
    X(request_start, request_start) X(request_end, request_end) X(method_end, method_end)          \
    X(schema_start, schema_start) X(schema_end, schema_end) X(host_start, host_start)              \
    X(host_end, host_end) X(port_end, port_end) X(uri_start, uri_start) X(uri_end, uri_end)        \
    X(uri_ext, uri_ext) X(args_start, args_start) X(protocol, http_protocol.data)
#define LINE_NUMBERS(X)                                                                            \
    X(state) X(method) X(http_major) X(http_minor) X(http_version) X(complex_uri) X(quoted_uri)    \
    X(plus_in_uri) X(empty_path_in_uri)

#define HEADER_POINTERS(X)                                                                         \
    X(name_start, header_name_start) X(name_end, header_name_end) X(value_start, header_start)     \
    X(value_end, header_end)
#define HEADER_NUMBERS(X) X(state) X(header_hash) X(lowcase_index) X(invalid_header)

#define OFFSET(name, field) uint32_t name;
#define NUMBER(name) ngx_uint_t name;

struct line {
    LINE_POINTERS(OFFSET) LINE_NUMBERS(NUMBER)
};

struct header {
    HEADER_POINTERS(OFFSET) HEADER_NUMBERS(NUMBER)
    u_char lowcase[NGX_HTTP_LC_HEADER_LEN];
};

struct uri {
    uint32_t args_start, args, args_length, extension, extension_length, length;
    uint8_t is_quoted, has_plus, has_empty_path;
};

/* A whole header line, parsed before nginx asks for it, so that a request takes one call. */
struct line_ahead {
    uint32_t start, position;
    int32_t outcome;
    struct header header;
};

enum entry { REQUEST_LINE, HEADER_LINE, COMPLEX_URI };

struct exchange {
    uint32_t position, end, end_ahead, lines_ahead;
    uint32_t allows_underscores, merges_slashes, is_from_upstream;
    union {
        struct line line;
        struct header header;
        struct uri uri;
    };
    struct line_ahead ahead[MAX_LINES_AHEAD];
    u_char text[MAX_TEXT + 1], decoded[MAX_TEXT + 1];
};

static inline uint32_t offset_in(const u_char *text, const u_char *pointer) {
    return pointer ? (uint32_t)(pointer - text) + 1 : 0;
}

static inline u_char *pointer_in(u_char *text, uint32_t offset) {
    return offset ? text + offset - 1 : NULL;
}
