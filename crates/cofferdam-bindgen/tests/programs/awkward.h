/* What is hard to wrap. awkward.c defines it. */
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define API extern __attribute__((visibility("default")))
#define BEGIN {
#define BEGIN_TOO BEGIN
#define SHIFTED (1UL << 40 | sizeof(struct point))
#define NEGATIVE (-'a')
#define RATIO 0.25f
#define GREETING "say \"hi\"" "\n"
#define LATIN_1 "caf\xe9"
#define NOWHERE ((visitor)-1)
#define TWICE(x) (2 * (x))
#define UNKNOWN_ONE missing
#define UNKNOWN_TWO missing + 1
#define new_name old_name

enum { FIRST = 1, BIG = 0x7fffffff };
typedef enum level { LOW = -1, HIGH = FIRST << 4 } level;
#define HIGH HIGH

struct point { float x, y; };
typedef struct { struct point corners[2]; char label[40]; long double weight; } shape;
struct flags { char tag; unsigned ready : 1, count : 11; int after; };
struct __attribute__((packed)) wire { char tag; uint32_t length; };
union number { int32_t small; int64_t large; };
union real { int32_t bits; float value; };
union wide { long double x; double y; };
struct wrapped { float first; union { float f; float pair[2]; } rest; };
union link { union link *next; int (*visit)(union link); struct holder *owner; };
struct gapped { float a; int : 32; float b; };
struct holder {
    char first;
    struct wire wire;
    int spaced __attribute__((aligned(16)));
    union { short a; char b[3]; };
    struct { struct holder *next; } links;
    int type;
    unsigned char tail[];
};
typedef struct hidden *handle;
typedef int u8;
typedef struct point (*visitor)(struct point, level);
typedef int operation(int);

API int counter;
API const char motto[];
API __thread int per_thread;
API struct point visit(visitor callback, struct point start);
API shape grow(shape self, float by);
API int64_t widen(union number in, struct flags flags);
API size_t sum_holder(const struct holder *holder);
API operation *pick(bool negate), negate;
API int (*pick_again(int which))(int);
API int (open)(signed char match, char result, u8 domain);
API int old_name(void);
API int renamed(void) __asm__("old_name");
API double add_all(const char *kinds, ...);
API int not_built(handle);
API float unwrap(union real real);
API double blend(struct wrapped wrapped, union wide wide);
API long double _Complex scale(long double _Complex z, float _Complex by);

API double add_list(const char *kinds, va_list list);
API float across(struct gapped gapped);
API int on_wire(struct wire wire);
static inline int in_header(void) { return 1; }
