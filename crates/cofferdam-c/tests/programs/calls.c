/* Calls, values, data and errors. */
#include "check.h"

#include <errno.h>
#include <math.h>
#include <signal.h>

TEST(a_library_crashes_and_works_again) {
    cofferdam_image *zlib = library("libz.so.1");
    cofferdam_function crc32 = find(zlib, "crc32", "unsigned long (unsigned long, const Bytef *, unsigned)");
    cofferdam_domain *domain = spawn(zlib, COFFERDAM_PERSISTENT);
    cofferdam_ptr text = string_in(domain, "hello");
    cofferdam_value sum;
    OK(cofferdam_call(domain, &crc32, ARGS(cofferdam_int(0), cofferdam_pointer(text), cofferdam_int(5)), &sum));
    CHECK(sum.kind == COFFERDAM_UINT && sum.u == 0x3610a686);

    FAILS(cofferdam_call(domain, &crc32, ARGS(cofferdam_int(0), cofferdam_pointer(text), cofferdam_int(-1)), &sum),
          COFFERDAM_BAD_READ, "libz.so");
    CHECK(sum.u == 0x3610a686);
    FAILS(cofferdam_call(domain, &crc32, ARGS(cofferdam_int(0), cofferdam_pointer(text), cofferdam_int(5)), &sum),
          COFFERDAM_BAD_POINTER, "in argument 2");
    text = string_in(domain, "hello");
    OK(cofferdam_call(domain, &crc32, ARGS(cofferdam_int(0), cofferdam_pointer(text), cofferdam_int(5)), NULL));

    cofferdam_counters counters;
    OK(cofferdam_image_prepare(zlib));
    OK(cofferdam_image_counters(zlib, &counters));
    CHECK(counters.calls == 3 && counters.faults == 1 && counters.rollbacks == 1);
    CHECK(counters.reloads == 0 && counters.domains == 1 && counters.memory > 8 << 20);

    char *engine;
    OK(cofferdam_domain_engine(domain, &engine));
    CHECK(engine_is(engine) || engine_is("auto"));
    free(engine);
}

struct large {
    char tag;
    long items[3];
    struct { float x, y; } point;
    const char *name;
};
#define LARGE "struct { char tag; long items[3]; struct { float x, y; } point; const char *name; }"

static struct large scale(struct large value, short factor, long double offset) {
    value.items[2] *= factor;
    value.point.y += (float)offset;
    return value;
}

TEST(structs_long_doubles_and_variadic_calls) {
    cofferdam_image *image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0);

    cofferdam_function function = OWN(image, scale, LARGE "(" LARGE ", short, long double)");
    struct large value = {'a', {1, 2, 3}, {0.5f, 1.5f}, NULL};
    cofferdam_value result = cofferdam_bytes(&value, sizeof value);
    OK(cofferdam_call(domain, &function, ARGS(result, cofferdam_int(-7), cofferdam_float(2)), &result));
    CHECK(value.tag == 'a' && value.items[2] == -21 && value.point.y == 3.5f);

    function = find(image, "div", "struct { int quot, rem; } div(int numerator, int denominator);");
    div_t division;
    result = cofferdam_int(0);
    FAILS(cofferdam_call(domain, &function, ARGS(cofferdam_int(17), cofferdam_int(5)), &result),
          COFFERDAM_INVALID_INPUT, "cofferdam_bytes(room, 8)");
    result = cofferdam_bytes(&division, sizeof division);
    OK(cofferdam_call(domain, &function, ARGS(cofferdam_int(17), cofferdam_int(5)), &result));
    CHECK(division.quot == 3 && division.rem == 2);

    function = find(image, "strtold", "long double (const char *restrict, char **restrict)");
    long double number;
    result = cofferdam_bytes(&number, sizeof number);
    OK(cofferdam_call(domain, &function, ARGS(cofferdam_pointer(string_in(domain, "0.1")), cofferdam_null()), &result));
    CHECK(number == 0.1L);

    function = find(image, "snprintf", "int (char buffer[], size_t, const char *, ..., char, float, long double)");
    cofferdam_ptr buffer;
    OK(cofferdam_alloc(domain, 64, &buffer));
    OK(cofferdam_call(domain, &function,
                      ARGS(cofferdam_pointer(buffer), cofferdam_uint(64), cofferdam_pointer(string_in(domain, "%c %.2f %.1Lf")),
                           cofferdam_int('x'), cofferdam_float(0.25), result),
                      &result));
    CHECK(result.kind == COFFERDAM_INT && result.i == 10 && has_string(domain, buffer, "x 0.25 0.1"));
}

static uint64_t same(uint64_t value) { return value; }

TEST(each_integer_type_has_its_size_and_sign) {
    cofferdam_image *image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0);
    const uint64_t bits = 0x8182838485868788;
#define AGREES(type)                                                                               \
    do {                                                                                           \
        cofferdam_function function = OWN(image, same, #type " (uint64_t)");                       \
        cofferdam_value result;                                                                    \
        OK(cofferdam_call(domain, &function, ARGS(cofferdam_uint(bits)), &result));                \
        CHECK(result.u == (uint64_t)(type)bits);                                                   \
    } while (0)
    AGREES(char); AGREES(signed char); AGREES(unsigned char); AGREES(short); AGREES(unsigned short int);
    AGREES(int); AGREES(unsigned); AGREES(signed); AGREES(long); AGREES(long unsigned int); AGREES(long long);
    AGREES(int8_t); AGREES(uint16_t); AGREES(int32_t); AGREES(uint32_t); AGREES(size_t); AGREES(ssize_t);
    AGREES(bool);
}

TEST(a_bad_signature_names_its_mistake) {
    static const char *const cases[][2] = {
        {"", "expected a type, but found the end"},
        {"int", "expected `(`"},
        {"int (int", "expected `)`"},
        {"int (int) x", "expected the end, but found `x`"},
        {"uLong (uLong)", "`uLong` is unknown"},
        {"int (struct point)", "write `struct { fields }`"},
        {"int (struct { int, double })", "with `;`"},
        {"int (union number)", "write `union { fields }`"},
        {"int (struct __attribute__((packed)) { char a; int b; })", "takes a pointer"},
        {"int (_Float128)", "takes a pointer"},
        {"int (_Complex _Float16)", "takes a pointer"},
        {"int (__m128)", "takes a pointer"},
        {"int (struct { int a : 3; })", "found `:`"},
        {"int (struct { int a[N]; })", "decimal length"},
        {"int (struct { char a[99999999]; })", "1 MiB"},
        {"int (int _Complex)", "`int _Complex` is not a type"},
        {"int (int32_t _Complex)", "found `_Complex`"},
        {"int (long char)", "`long char` is not a type"},
        {"int (int, void)", "void"},
        {"int (\xc3\xa9)", "found `\xc3\xa9`"},
        {"int (\xff)", "not UTF-8"},
    };
    cofferdam_function function;
    cofferdam_ptr null = {0, 0};
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++)
        FAILS(cofferdam_function_at(null, cases[index][0], &function), COFFERDAM_INVALID_INPUT, cases[index][1]);

    static char text[20000];
    for (int depth = 0; depth < 1000; depth++)
        strcat(text, "struct{");
    FAILS(cofferdam_function_at(null, text, &function), COFFERDAM_INVALID_INPUT, "at most 16 deep");
    memset(text, ' ', sizeof text - 1);
    FAILS(cofferdam_function_at(null, text, &function), COFFERDAM_INVALID_INPUT, "8,192 bytes");

    OK(cofferdam_function_at(null, "extern void\r\n\tqsort(void *, size_t, size_t, int (*compare)(const void *, const void *));", &function));
    OK(cofferdam_function_at(null, "struct node *(*)(enum colour, FILE *const *, char *argv[])", &function));
    OK(cofferdam_function_at(null, "void (void)", &function));
}

TEST(arguments_that_do_not_fit_are_refused) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0), *other = spawn(libc, 0);
    cofferdam_function length = find(libc, "strlen", "size_t (const char *)");
    cofferdam_ptr kept = string_in(domain, "kept"), hosts = {(uintptr_t) "host", 0}, ptr;
    cofferdam_value rubbish;
    memset(&rubbish, 0x55, sizeof rubbish);

    FAILS(cofferdam_call(domain, &length, NULL, 0, NULL), COFFERDAM_INVALID_INPUT, "1 arguments, not 0");
    FAILS(cofferdam_call(domain, &length, NULL, 1, NULL), COFFERDAM_INVALID_INPUT, "NULL");
    FAILS(cofferdam_call(domain, &length, &rubbish, 1, NULL), COFFERDAM_INVALID_INPUT, "no valid kind");
    FAILS(cofferdam_call(domain, &length, ARGS(cofferdam_uint(hosts.address)), NULL), COFFERDAM_INVALID_INPUT, "an integer");
    FAILS(cofferdam_call(domain, &length, ARGS(cofferdam_bytes(&hosts, 8)), NULL), COFFERDAM_INVALID_INPUT, "8 bytes");
    FAILS(cofferdam_call(domain, &length, ARGS(cofferdam_pointer(hosts)), NULL), COFFERDAM_BAD_POINTER, "not the domain's");
    FAILS(cofferdam_call(other, &length, ARGS(cofferdam_pointer(kept)), NULL), COFFERDAM_BAD_POINTER, "another domain");
    FAILS(cofferdam_ptr_from_address(domain, hosts.address, &ptr), COFFERDAM_BAD_POINTER, "not the domain's");
    FAILS(cofferdam_free(domain, hosts), COFFERDAM_BAD_POINTER, "not the domain's");
    FAILS(cofferdam_call(spawn(library("libz.so.1"), 0), &length, ARGS(cofferdam_null()), NULL), COFFERDAM_BAD_POINTER, "another domain");
    CHECK(has_string(domain, kept, "kept"));
}

TEST(data_goes_in_and_out) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0);
    cofferdam_function parse = find(libc, "strtol", "long (const char *, char **, int)");
    cofferdam_ptr text, end, rest;
    OK(cofferdam_copy_in(domain, "99999999999999999999 pears", 27, &text));
    OK(cofferdam_write(domain, cofferdam_ptr_add(text, 21), "plums", 5));
    OK(cofferdam_alloc(domain, sizeof(char *), &end));
    OK(cofferdam_set_errno(domain, 0));
    OK(cofferdam_call(domain, &parse, ARGS(cofferdam_pointer(text), cofferdam_pointer(end), cofferdam_int(10)), NULL));

    int error;
    uint64_t address, expected;
    OK(cofferdam_get_errno(domain, &error));
    OK(cofferdam_read(domain, end, &address, sizeof address));
    OK(cofferdam_ptr_from_address(domain, address, &rest));
    OK(cofferdam_ptr_to_address(domain, cofferdam_ptr_add(text, 20), &expected));
    CHECK(error == ERANGE && address == expected && has_string(domain, rest, " plums"));

    void *copy = NULL;
    FAILS(cofferdam_copy_out(domain, rest, 1 << 30, &copy), COFFERDAM_BAD_POINTER, "no memory");
    FAILS(cofferdam_copy_out(domain, rest, SIZE_MAX, &copy), COFFERDAM_BAD_POINTER, "no domain holds");
    FAILS(cofferdam_alloc(domain, SIZE_MAX, &end), COFFERDAM_INVALID_INPUT, "4 GiB");
    CHECK(copy == NULL);
    OK(cofferdam_copy_out(domain, rest, 3, &copy));
    CHECK(memcmp(copy, " pl", 3) == 0);
    free(copy);
    OK(cofferdam_copy_in(domain, NULL, 0, &end));
    OK(cofferdam_free(domain, text));
}

TEST(variables_and_function_pointers) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0);
    cofferdam_ptr everywhere, here;
    int value = 7;
    OK(cofferdam_image_variable(libc, "optind", &everywhere));
    OK(cofferdam_domain_variable(domain, "optind", &here));
    OK(cofferdam_write(domain, here, &value, sizeof value));
    OK(cofferdam_read(spawn(libc, 0), everywhere, &value, sizeof value));
    CHECK(value == 1);
    OK(cofferdam_read(domain, everywhere, &value, sizeof value));
    CHECK(value == 7);

    cofferdam_function look_up, absolute;
    cofferdam_value result;
    OK(cofferdam_domain_function(domain, "dlsym", "void *(void *, const char *)", &look_up));
    OK(cofferdam_call(domain, &look_up, ARGS(cofferdam_null(), cofferdam_pointer(string_in(domain, "abs"))), &result));
    OK(cofferdam_function_at(result.ptr, "int (int)", &absolute));
    OK(cofferdam_call(domain, &absolute, ARGS(cofferdam_int(-4)), &result));
    CHECK(result.i == 4);
    FAILS(cofferdam_image_function(libc, "no_such", "int ()", &absolute), COFFERDAM_MISSING_SYMBOL, "no_such");
    FAILS(cofferdam_image_open("libabsent.so", NULL, &libc), COFFERDAM_NOT_FOUND, "libabsent.so");
}

static int count(void) {
    static int calls;
    return ++calls;
}

TEST(transient_and_persistent) {
    cofferdam_image *image = own_image(new_policy());
    cofferdam_function function = OWN(image, count, "int (void)");
    cofferdam_domain *domain = spawn(image, COFFERDAM_TRANSIENT);
    cofferdam_value result;
    for (int call = 0; call < 3; call++) {
        OK(cofferdam_call(domain, &function, NULL, 0, &result));
        CHECK(result.i == 1);
    }
    OK(cofferdam_domain_set_flags(domain, COFFERDAM_PERSISTENT));
    for (int call = 1; call <= 3; call++) {
        OK(cofferdam_call(domain, &function, NULL, 0, &result));
        CHECK(result.i == call);
    }
    FAILS(cofferdam_domain_set_flags(domain, 64), COFFERDAM_INVALID_INPUT, "0x40");
}

struct greeting {
    char *text;
    size_t length;
};

static struct greeting greet(const char *name) {
    struct greeting greeting;
    greeting.length = (size_t)asprintf(&greeting.text, "hello, %s", name);
    return greeting;
}

TEST(a_domain_is_freed_and_its_results_are_kept) {
    cofferdam_image *image = own_image(new_policy());
    cofferdam_function function = OWN(image, greet, "struct { char *text; size_t length; } (char *)");
    cofferdam_domain *domain = spawn(image, COFFERDAM_TRANSIENT);
    struct greeting greeting;
    cofferdam_value result = cofferdam_bytes(&greeting, sizeof greeting);
    OK(cofferdam_call(domain, &function, ARGS(cofferdam_pointer(string_in(domain, "world"))), &result));

    cofferdam_kept kept[3] = {{.size = greeting.length + 1}, {.size = 9}, {.size = 1 << 30}};
    OK(cofferdam_ptr_from_address(domain, (uintptr_t)greeting.text, &kept[0].from));
    kept[2].from = kept[0].from;
    FAILS(cofferdam_domain_free_keeping(domain, kept, 3), COFFERDAM_BAD_POINTER, "no memory");
    CHECK(kept[0].to == NULL);
    OK(cofferdam_domain_free_keeping(domain, kept, 2));
    CHECK(strcmp(kept[0].to, "hello, world") == 0 && kept[1].to == NULL);
    free(kept[0].to);
    CHECK(cofferdam_domain_free(domain) == COFFERDAM_BAD_HANDLE);
}

__attribute__((noinline)) static void complain_and_crash(void) {
    fputs("last \033[31mwords\n", stderr);
    CHECK(fopen("/etc/passwd", "r") == NULL);
    crash();
}

TEST(a_report_tells_all) {
    CHECK(strcmp(cofferdam_error(), "no error") == 0 && cofferdam_error_details().status == COFFERDAM_OK);
    cofferdam_image *image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function function = OWN(image, complain_and_crash, "void (void)");
    FAILS(cofferdam_call(domain, &function, NULL, 0, NULL), COFFERDAM_BAD_WRITE, "bad write to 0x8 in ");
    const char *line = cofferdam_error();

    /* A success changes nothing. */
    OK(cofferdam_domain_rollback(domain));
    cofferdam_details details = cofferdam_error_details();
    CHECK(details.status == COFFERDAM_BAD_WRITE && details.cause == COFFERDAM_BAD_WRITE);
    CHECK(details.signal == SIGSEGV && details.address == 8 && details.exit_status == -1);
    CHECK(strstr(cofferdam_error_frame(0), "crash") && !cofferdam_error_frame(100));
    CHECK(strstr(cofferdam_error_refusal(0), "/etc") && !cofferdam_error_refusal(100));
    CHECK(strcmp(cofferdam_error_stderr(), "last \033[31mwords\n") == 0);
    CHECK(strstr(cofferdam_error_report(), "words") && !strchr(cofferdam_error_report(), '\033'));
    CHECK(strncmp(cofferdam_error_report(), line, strlen(line)) == 0);

    function = find(image, "exit", "void (int)");
    FAILS(cofferdam_call(domain, &function, ARGS(cofferdam_int(3)), NULL), COFFERDAM_EXITED, "status 3");
    CHECK(cofferdam_error_details().exit_status == 3 && cofferdam_error_details().address == UINT64_MAX);
}

TEST(limits_of_one_domain) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0);
    cofferdam_function nap = find(libc, "usleep", "int (unsigned)");
    OK(cofferdam_domain_set_timeout(domain, 0.02));
    FAILS(cofferdam_call(domain, &nap, ARGS(cofferdam_int(100000000)), NULL), COFFERDAM_TIMEOUT, "after 20ms");
    OK(cofferdam_domain_set_timeout(domain, INFINITY));
    OK(cofferdam_call(domain, &nap, ARGS(cofferdam_int(40000)), NULL));
    FAILS(cofferdam_domain_set_timeout(domain, NAN), COFFERDAM_INVALID_INPUT, "NaN");
    FAILS(cofferdam_domain_set_timeout(domain, 0), COFFERDAM_INVALID_INPUT, "above zero");

    cofferdam_ptr ptr;
    OK(cofferdam_domain_set_memory_limit(domain, 32 << 20));
    FAILS(cofferdam_alloc(domain, 64 << 20, &ptr), COFFERDAM_OUT_OF_MEMORY, "limit");
    OK(cofferdam_alloc(domain, 1 << 20, &ptr));
    OK(cofferdam_domain_set_pinned(domain, true));
}
