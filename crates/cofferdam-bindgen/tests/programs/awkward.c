#include "awkward.h"

int counter = 5;
const char motto[] = "dry";

struct point visit(visitor callback, struct point start) { return callback(start, LOW); }

shape grow(shape self, float by) {
    self.corners[1].y *= by;
    self.weight *= by;
    self.label[39]++;
    return self;
}

int64_t widen(union number in, struct flags flags) { return in.large + flags.count + flags.after; }

size_t sum_holder(const struct holder *it) {
    return it->first + it->wire.length + it->spaced + it->a + (it->links.next == it) + it->type;
}

float unwrap(union real real) { return real.value; }
double blend(struct wrapped it, union wide wide) { return it.first + it.rest.pair[1] * wide.y; }
long double _Complex scale(long double _Complex z, float _Complex by) { return z * by; }

int negate(int number) { return -number; }
operation *pick(bool negative) { return negative ? negate : NULL; }
int (*pick_again(int which))(int) { return pick(which); }
int(open)(signed char match, char result, u8 domain) { return match + result + domain; }
int old_name(void) { return counter; }

double add_all(const char *kinds, ...) {
    va_list list;
    double sum = 0;
    va_start(list, kinds);
    for (; *kinds; kinds++) sum += *kinds == 'i' ? va_arg(list, int) : va_arg(list, double);
    va_end(list);
    return sum;
}
