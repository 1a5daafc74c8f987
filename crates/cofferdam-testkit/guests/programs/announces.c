// A library that says when it has been loaded.
#include <stdio.h>

__attribute__((constructor)) static void announce(void) {
    puts("loaded");
}
