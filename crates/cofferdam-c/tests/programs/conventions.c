/* Unions, complex numbers and long doubles travel as the compiler's own code has them. */
#include "check.h"

#include <complex.h>

static cofferdam_domain *domain;
static cofferdam_image *image;

/* What a function got: `size` bytes of each of three values. */
static struct {
    _Alignas(16) unsigned char values[3][64];
    bool is_rest_right;
} seen;

static void *find_seen(void) { return &seen; }

static cofferdam_status take_in_host(cofferdam_domain *caller, const cofferdam_value *args,
                                     cofferdam_value *result, void *context) {
    (void)caller, (void)context;
    for (int index = 0; index < 3; index++)
        memcpy(seen.values[index], args[1 + 2 * index].bytes.data, result->bytes.size);
    seen.is_rest_right = args[0].i == 1 && args[2].f == 2.5 && args[4].i == 3 && args[6].f == 4.5;
    memcpy(result->bytes.data, args[3].bytes.data, result->bytes.size);
    return COFFERDAM_OK;
}

/* Bytes that differ from each other, and that are good numbers of any type wherever they lie. */
static void fill(unsigned char *bytes, int which) {
    for (int at = 0; at < 64; at++)
        bytes[at] = (unsigned char)(0x80 + (at + 16 * which) % 59);
}

/* With `is_extended`, only the ten bytes that the x87 keeps of each sixteen. */
static bool is_filled(const unsigned char *bytes, int which, size_t size, bool is_extended) {
    unsigned char expected[64];
    fill(expected, which);
    for (size_t at = 0; at < size; at++)
        if (bytes[at] != expected[at] && !(is_extended && at % 16 >= 10))
            return false;
    return true;
}

static void check_all(const unsigned char *result, size_t size, bool is_extended) {
    CHECK(seen.is_rest_right && is_filled(result, 1, size, is_extended));
    for (int index = 0; index < 3; index++)
        CHECK(is_filled(seen.values[index], index, size, is_extended));
    memset(&seen, 0, sizeof seen);
}

static void agrees(const char *type, size_t size, bool is_extended, cofferdam_code take, cofferdam_code give) {
    char signature[1024];
    snprintf(signature, sizeof signature, "%s (long, %s, double, %s, long, %s, double)", type, type, type, type);
    _Alignas(16) unsigned char values[3][64], returned[64];
    for (int index = 0; index < 3; index++)
        fill(values[index], index);
    image = own_image(new_policy()), domain = spawn(image, 0);
    cofferdam_function taker = OWN(image, take, signature), giver = OWN(image, give, "void (void *, void *, void *)");
    cofferdam_function finder = OWN(image, find_seen, "void *(void)"), host;
    cofferdam_value guests_seen;
    cofferdam_ptr in, out;
    OK(cofferdam_call(domain, &finder, NULL, 0, &guests_seen));
    OK(cofferdam_callback_new(domain, signature, take_in_host, NULL, &host));
    OK(cofferdam_copy_in(domain, values, sizeof values, &in));
    OK(cofferdam_alloc(domain, sizeof returned, &out));

    /* Nine rounds would overflow the x87's stack, if each left something on it. */
    for (int round = 0; round < 9; round++) {
        cofferdam_value result = cofferdam_bytes(returned, size);
        OK(cofferdam_call(domain, &taker,
                          ARGS(cofferdam_int(1), cofferdam_bytes(values[0], size), cofferdam_float(2.5),
                               cofferdam_bytes(values[1], size), cofferdam_int(3),
                               cofferdam_bytes(values[2], size), cofferdam_float(4.5)),
                          &result));
        OK(cofferdam_read(domain, guests_seen.ptr, &seen, sizeof seen));
        check_all(returned, size, is_extended);

        OK(cofferdam_call(domain, &giver,
                          ARGS(cofferdam_pointer(host.code), cofferdam_pointer(in), cofferdam_pointer(out)), NULL));
        OK(cofferdam_read(domain, out, returned, size));
        check_all(returned, size, is_extended);
    }
}

/* The signature has the very text that the compiler reads. No type here has padding of its own. */
#define CASE(name, is_extended, ...)                                                               \
    __extension__ typedef __VA_ARGS__ name##_t;                                                    \
    static name##_t take_##name(long a, name##_t x, double b, name##_t y, long c, name##_t z, double d) { \
        memcpy(seen.values[0], &x, sizeof x), memcpy(seen.values[1], &y, sizeof y);                \
        memcpy(seen.values[2], &z, sizeof z);                                                      \
        seen.is_rest_right = a == 1 && b == 2.5 && c == 3 && d == 4.5;                             \
        return y;                                                                                  \
    }                                                                                              \
    static void give_##name(__typeof__(take_##name) *host, unsigned char (*in)[64], void *out) {   \
        name##_t x, y, z;                                                                          \
        memcpy(&x, in[0], sizeof x), memcpy(&y, in[1], sizeof y), memcpy(&z, in[2], sizeof z);     \
        x = host(1, x, 2.5, y, 3, z, 4.5);                                                         \
        memcpy(out, &x, sizeof x);                                                                 \
    }                                                                                              \
    TEST(name) {                                                                                   \
        agrees(#__VA_ARGS__, sizeof(name##_t), is_extended, (cofferdam_code)take_##name,           \
               (cofferdam_code)give_##name);                                                       \
    }

CASE(complex_float, false, float _Complex)
CASE(complex_double, false, double complex)
CASE(complex_extended, true, _Complex long double)
CASE(complex_across_eightbytes, false, struct { int a; float _Complex z; })
CASE(complex_extended_in_a_struct, true, struct { long double _Complex z; })
CASE(two_extended, true, struct { long double re, im; })
CASE(floats, false, union { float narrow; double wide; })
CASE(floats_alike, false, union { float one; float three[3]; })
CASE(float_or_bits, false, union { float value; uint32_t bits; })
CASE(half_floats, false, union { double pair[2]; long first; })
CASE(large, false, union { char bytes[24]; double first; })
CASE(union_across_eightbytes, false, struct { float a; union { float pair[2]; int first; } u; })
CASE(array_of_unions, false, struct { union { float f; float g; } four[4]; })
CASE(anonymous_union, false, struct { long tag; union { double d; float _Complex z; }; })
CASE(extended_alone, true, union { long double x; struct { long double y; } s; })
CASE(extended_or_int, true, union { long double x; int i; })
CASE(extended_or_double, true, union { long double x; double d; })
CASE(extended_or_longs, false, union { long double x; long pair[2]; })
CASE(longs_before_a_clash, false, union { long pair[2]; double d; long double x; })
CASE(longs_after_a_clash, false, union { long double x; double d; long pair[2]; })
CASE(nested_clash, false, union { long pair[2]; union { long double x; int i; } inner; })

static long double same_extended(long double number) { return number; }
static float same_float(float number) { return number; }

TEST(an_integer_is_rounded_once_at_most) {
    image = own_image(new_policy()), domain = spawn(image, 0);
    cofferdam_function extended = OWN(image, same_extended, "long double (long double)");
    cofferdam_function narrow = OWN(image, same_float, "float (float)");
    static const int64_t numbers[] = {0, 1, -1, INT64_MIN, INT64_MAX, (1L << 53) + 1, (1L << 60) + (1L << 36) + 1};
    for (size_t index = 0; index < sizeof numbers / sizeof *numbers; index++) {
        int64_t number = numbers[index];
        long double got;
        cofferdam_value result = cofferdam_bytes(&got, sizeof got);
        OK(cofferdam_call(domain, &extended, ARGS(cofferdam_int(number)), &result));
        CHECK(got == (long double)number);
        OK(cofferdam_call(domain, &extended, ARGS(cofferdam_uint((uint64_t)number)), &result));
        CHECK(got == (long double)(uint64_t)number);
        OK(cofferdam_call(domain, &narrow, ARGS(cofferdam_int(number)), &result));
        CHECK(result.f == (float)number);
    }
}
