// A user's program, which knows each library only through its wrappers. It is valid C++ too.
#include <stdio.h>
#include <stdlib.h>

#include "sandboxed_expat.h"
#include "sandboxed_png.h"
#include "sandboxed_sqlite3.h"
#include "sandboxed_zlib.h"
#ifndef __cplusplus
#include "sandboxed_awkward.h"
#endif

#define CHECK(fact) ((fact) ? (void)0 : fail(__LINE__))
#define OK(status) CHECK((status) == COFFERDAM_OK)
#define OPEN(name)                                                                                 \
    name##_library library;                                                                        \
    cofferdam_domain *domain;                                                                      \
    OK(name##_library_open(NULL, &library));                                                       \
    OK(cofferdam_domain_new(library.image, COFFERDAM_PERSISTENT, &domain))

static const cofferdam_ptr null = {0, 0};

static void fail(int line) {
    fprintf(stderr, "line %d: %s\n", line, cofferdam_error());
    exit(1);
}

static cofferdam_ptr copy(cofferdam_domain *domain, const void *data, size_t size) {
    cofferdam_ptr ptr;
    OK(cofferdam_copy_in(domain, data, size, &ptr));
    return ptr;
}

static cofferdam_ptr text(cofferdam_domain *domain, const char *text) {
    return copy(domain, text, strlen(text) + 1);
}

static cofferdam_ptr follow(cofferdam_domain *domain, cofferdam_ptr at) {
    uint64_t address;
    OK(cofferdam_read(domain, at, &address, sizeof address));
    OK(cofferdam_ptr_from_address(domain, address, &at));
    return at;
}

static cofferdam_status append(cofferdam_domain *domain, cofferdam_ptr from, void *to) {
    char *copy;
    OK(cofferdam_copy_out_string(domain, from, &copy));
    strncat((char *)to, copy, 15);
    free(copy);
    return COFFERDAM_OK;
}

static void use_zlib(void) {
    OPEN(zlib);
    uLong sum;
    for (int round = 0; round < 2; round++) {
        OK(sandboxed_crc32(&library, domain, 0, text(domain, "hello"), 5, &sum));
        CHECK(sum == 0x3610a686);
        cofferdam_ptr wild = cofferdam_ptr_add(null, 8);
        CHECK(sandboxed_deflate(&library, domain, wild, Z_FINISH, NULL) == COFFERDAM_BAD_POINTER);
        cofferdam_ptr too_short = text(domain, "");
        CHECK(sandboxed_crc32(&library, domain, 0, too_short, ~0u, &sum) == COFFERDAM_BAD_READ);
    }
    OK(zlib_library_close(&library));
}

static void use_png(void) {
    OPEN(png);
    png_uint_32 number;
    OK(sandboxed_png_access_version_number(&library, domain, &number));
    CHECK(number == PNG_LIBPNG_VER);
    int differs;
    OK(sandboxed_png_sig_cmp(&library, domain, text(domain, "\x89PNG\r\n\x1a\n"), 0, 8, &differs));
    CHECK(!differs);
}

static cofferdam_status on_start(cofferdam_domain *domain, cofferdam_ptr data, cofferdam_ptr name,
                                 cofferdam_ptr attributes, void *names) {
    (void)data, (void)attributes;
    return append(domain, name, names);
}

static void use_expat(void) {
    OPEN(expat);
    char names[64] = "";
    sandboxed_XML_StartElementHandler handler = {on_start, names};
    cofferdam_function callback;
    cofferdam_ptr parser;
    enum XML_Status parsed;
    XML_Expat_Version version;
    OK(sandboxed_XML_StartElementHandler_new(domain, &handler, &callback));
    OK(sandboxed_XML_ParserCreate(&library, domain, null, &parser));
    OK(sandboxed_XML_SetStartElementHandler(&library, domain, parser, callback.code));
    OK(sandboxed_XML_Parse(&library, domain, parser, text(domain, "<a><b/></a>"), 11, 1, &parsed));
    CHECK(parsed == XML_STATUS_OK && strcmp(names, "ab") == 0);
    OK(sandboxed_XML_ExpatVersionInfo(&library, domain, &version));
    CHECK(version.major == XML_MAJOR_VERSION);
}

static cofferdam_status on_row(cofferdam_domain *domain, cofferdam_ptr data, int count,
                               cofferdam_ptr values, cofferdam_ptr names, int *stop, void *row) {
    (void)data, (void)names;
    *stop = count != 1;
    return append(domain, follow(domain, values), row);
}

static void use_sqlite(void) {
    OPEN(sqlite3);
    char row[64] = "";
    sandboxed_sqlite3_exec_callback handler = {on_row, row};
    cofferdam_function callback;
    cofferdam_ptr opened = copy(domain, row, 8), query;
    cofferdam_value more[] = {cofferdam_pointer(text(domain, "it's")), cofferdam_int(-42)};
    int code;
    OK(sandboxed_sqlite3_open(&library, domain, text(domain, ":memory:"), opened, NULL));
    OK(sandboxed_sqlite3_mprintf(&library, domain, text(domain, "select %Q || %d"), more, 2, &query));
    OK(sandboxed_sqlite3_exec_callback_new(domain, &handler, &callback));
    OK(sandboxed_sqlite3_exec(&library, domain, follow(domain, opened), query, callback.code, null,
                              null, &code));
    CHECK(code == SQLITE_OK && strcmp(row, "it's-42") == 0);
}

#ifndef __cplusplus
static cofferdam_status shift(cofferdam_domain *domain, struct point at, level by,
                              struct point *result, void *context) {
    (void)domain, (void)context;
    *result = (struct point){at.x + by, at.y};
    return COFFERDAM_OK;
}

static void use_awkward(void) {
    OPEN(awkward);
    sandboxed_visitor handler = {shift, NULL};
    cofferdam_function callback;
    shape it = {.weight = 1.5};
    OK(sandboxed_visitor_new(domain, &handler, &callback));
    OK(sandboxed_visit(&library, domain, callback.code, (struct point){3, 4}, &it.corners[1]));
    OK(sandboxed_grow(&library, domain, it, 2, &it));
    CHECK(it.corners[1].x == 2 && it.corners[1].y == 8 && it.weight == 3 && it.label[39] == 1);

    int64_t wide;
    struct flags flags = {.count = 7, .after = 30};
    OK(sandboxed_widen(&library, domain, (union number){.large = -100}, flags, &wide));
    CHECK(wide == -63);

    float narrow;
    double blended;
    long double _Complex scaled;
    struct wrapped wrapped = {.first = 1, .rest = {.pair = {2, 3}}};
    OK(sandboxed_unwrap(&library, domain, (union real){.value = 1.5}, &narrow));
    OK(sandboxed_blend(&library, domain, wrapped, (union wide){.y = 0.5}, &blended));
    OK(sandboxed_scale(&library, domain, 1 + 2.0j, 3.0fj, &scaled));
    CHECK(narrow == 1.5 && blended == 2.5 && __real__ scaled == -6 && __imag__ scaled == 3);

    double sum;
    cofferdam_value more[127] = {cofferdam_int(1), cofferdam_float(0.5)};
    OK(sandboxed_add_all(&library, domain, text(domain, "id"), more, 2, &sum));
    CHECK(sum == 1.5);
    CHECK(sandboxed_add_all(&library, domain, null, more, 127, NULL) == COFFERDAM_INVALID_INPUT);
    CHECK(sandboxed_not_built(&library, domain, null, NULL) == COFFERDAM_MISSING_SYMBOL);

    cofferdam_ptr counter;
    int number = 6;
    OK(sandboxed_counter(domain, &counter));
    OK(cofferdam_write(domain, counter, &(int){9}, sizeof(int)));
    OK(sandboxed_renamed(&library, domain, &number));
    CHECK(number == 9);
}
#endif

int main(void) {
    use_zlib(), use_png(), use_expat(), use_sqlite();
#ifndef __cplusplus
    use_awkward();
#endif
    return puts("all well") < 0;
}
