/* Built in several ways, to test loading. */
#include <stdio.h>
#include <stdlib.h>

#if defined NEEDS
int NEEDS(void);
int forward(void) { return NEEDS(); }
#elif defined CONSTRUCTOR
__attribute__((constructor)) static void load(void) {
    fputs("constructing\n", stderr);
    CONSTRUCTOR;
}
#elif defined PROGRAM
int main(void) { return 0; }
#else
static int calls;
int answer(void) { return ANSWER; }
int count_calls(void) { return ++calls; }

/* Far enough into the file that nothing has touched it by the end of loading. */
const char far_data[1 << 18] = {[(1 << 18) - 1] = ANSWER};
#endif
