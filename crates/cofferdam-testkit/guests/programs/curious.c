// A library that wants more than the default policy gives.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void load(void) {
    if (fopen("/etc/passwd", "r") != NULL) fopen("/proc/\033[31m\xc2\x9b\xe2\x80\xae\nsuch", "r");
    if (getenv("CRASH")) abort();
}

int start_another(void) { return fork(); }

#ifdef __x86_64__
void end_transaction(void) { __asm__ volatile("xend; xend"); }
#endif
