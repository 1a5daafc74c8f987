/* gcc's idea of how each kind of value is laid out, passed and returned. */
#include <complex.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

/* Five values among other arguments, so that the registers run out part of the way through. */
#define CASE(name, T, ...) \
    const T samples_##name[2] = {__VA_ARGS__}; \
    T take_##name(long a, T v, double b, T w, T x, T y, T z, long c, double d, T *seen) { \
        if (a == 1 && b == 2.5 && c == 3 && d == 4.5) \
            seen[0] = v, seen[1] = w, seen[2] = x, seen[3] = y, seen[4] = z; \
        return samples_##name[1]; \
    } \
    void give_##name(T (*host)(long, T, double, T, T, T, T, long, double), T *seen) { \
        const T *s = samples_##name; \
        *seen = host(1, s[0], 2.5, s[1], s[1], s[0], s[1], 3, 4.5); \
    }

typedef struct { char a, b, c; } Bytes;
typedef struct { long a, b; } Longs;
typedef struct { float a, b, c; } Floats;
typedef struct { int a; float b; } Shared;
typedef struct { double a; int b; } DoubleInt;
typedef struct { short a; double b; } ShortDouble;
typedef struct { Shared a; float b[2]; } Nested;
typedef struct { char a; long b[3]; double c; } Large;
typedef struct { long double a; } Extended;
typedef struct { char a; __int128 b; } Aligned;
typedef union { double wide; float narrow; } Real;
typedef union { long pair[2]; DoubleInt mixed; } Halves;
typedef union { double pair[2]; long double extended; } Clash;

CASE(i8, signed char, -5, 100)
CASE(u16, unsigned short, 65535, 7)
CASE(i32, int, -70000, 9)
CASE(u64, unsigned long, -1ul, 1ul << 40)
CASE(i128, __int128, -3, (__int128)5 << 100)
CASE(boolean, bool, true, false)
CASE(f32, float, 1.5f, -0.25f)
CASE(f64, double, 1e300, -0.125)
CASE(f80, long double, 1.5L, -1024.25L)
CASE(complex_double, double complex, 1 + 2 * I, 3 + 4 * I)
CASE(complex_float, float complex, 1 + 2 * I, 3 + 4 * I)
CASE(complex_extended, long double complex, 1 + 2 * I, 3 + 4 * I)
CASE(real, Real, {1.5}, {-2.5})
CASE(halves, Halves, {{1, 2}}, {{3, 4}})
CASE(clash, Clash, {{1, 2}}, {{3, 4}})
CASE(bytes, Bytes, {1, 2, 3}, {-4, 5, 6})
CASE(longs, Longs, {1, -2}, {3, 4})
CASE(floats, Floats, {1, 2, 3}, {4, 5, 6})
CASE(shared, Shared, {1, 2}, {-3, 4})
CASE(double_int, DoubleInt, {1, 2}, {3, -4})
CASE(short_double, ShortDouble, {1, 2}, {-3, 4})
CASE(nested, Nested, {{1, 2}, {3, 4}}, {{5, 6}, {7, 8}})
CASE(large, Large, {1, {2, 3, 4}, 5}, {6, {7, 8, 9}, 10})
CASE(extended, Extended, {1.5L}, {-2.5L})
CASE(aligned, Aligned, {1, 2}, {3, -4})

/* Each argument counts by its position, so no two can change places unseen. */
double weigh(const char *kinds, ...) {
    va_list args;
    va_start(args, kinds);
    double sum = 0;
    for (int at = 0; kinds[at]; at++)
        sum += (at + 1) * (kinds[at] == 'd' ? va_arg(args, double) : va_arg(args, int));
    va_end(args);
    return sum;
}

/* More of each kind than there are registers for. */
double give_many(double (*host)(int, ...)) {
    return host(1, 2., 3, 4., 5, 6., 7, 8., 9, 10., 11, 12., 13, 14., 15, 16., 17, 18., 19, 20.);
}

static int chosen(void) { return 77; }
static int (*choose(void))(void) { return chosen; }
int indirect(void) __attribute__((ifunc("choose")));

__attribute__((symver("versioned@V1"))) int versioned_old(void) { return 1; }
__attribute__((symver("versioned@@V2"))) int versioned_new(void) { return 2; }
