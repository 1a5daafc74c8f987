/*
 * A table of function pointers that a bug elsewhere cannot change.
 *
 *   clang function_table.c $(pkg-config --cflags --libs cofferdam-safe-regions)
 *   ./a.out attack
 */
#include <cofferdam_safe_regions.h>
#include <stdio.h>

typedef void handler(void);

static void greet(void) { puts("hello"); }
static void part(void) { puts("goodbye"); }
static void grant_root(void) { puts("HIJACKED"); }

enum { HANDLERS = 2 };
static COFFERDAM_SAFE_GLOBAL handler *handlers[HANDLERS] = {greet};

/* Marked code is trusted, so it is short and checks its index. */
COFFERDAM_SAFE_ACCESS static void set_handler(unsigned event, handler *function) {
    handlers[event % HANDLERS] = function;
}

COFFERDAM_SAFE_ACCESS static void dispatch(unsigned event) { handlers[event % HANDLERS](); }

/* The planted bug: an attacker chooses both the address and the value. */
static void write_anywhere(void *volatile address, handler *value) { *(handler **)address = value; }

int main(int argc, char **argv) {
    (void)argv;
    setvbuf(stdout, NULL, _IONBF, 0);
    set_handler(1, part);
    dispatch(0);
    if (argc > 1)
        write_anywhere(&handlers[1], grant_root);
    dispatch(1);
}
