// Bugs for reports to place. The tests find each line by the comment on it.
#include <cstdlib>
#include <thread>

namespace parser {
inline __attribute__((always_inline)) int peek(volatile int *at) {
    return *at; // the read
}

__attribute__((noinline)) int token(volatile int *at) {
    return peek(at) + 1; // the inlined call
}
} // namespace parser

static volatile int depth;
__attribute__((noinline)) static int pong(int count);
__attribute__((noinline)) static int ping(int count) { return pong(count + 1) + depth; }
__attribute__((noinline)) static int pong(int count) { return depth < 0 ? 0 : ping(count + 1) + depth; }

extern "C" {
int parse(int *at) {
    return 2 * parser::token(at); // the outer call
}

int parse_twice(volatile int *first, volatile int *second) { return *first + *second; }

void give_up(int status) {
    if (status)
        std::abort(); // the abort
}

void parse_in_thread(int *at) { std::thread(parse, at).join(); }

int recurse(int padding) {
    *static_cast<volatile char *>(__builtin_alloca(padding + 1)) = 0;
    return ping(0) + depth;
}

void hang() {
    for (;;)
        std::free(std::getenv("UNSET")), depth = std::rand() & 1;
}
}
