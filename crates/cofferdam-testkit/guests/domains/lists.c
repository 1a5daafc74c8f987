/* Builds results with an allocator that the host has given it. */
#include <stddef.h>
#include <string.h>

struct node { struct node *next; long square; };
static int *volatile nowhere;

/* The squares from 1 to `count`, last first, or as many as there is room for. */
struct node *list_of_squares(void *(*allocate)(size_t), long count, int crashes) {
    struct node *first = NULL, *node;
    for (long number = 1; number <= count && (node = allocate(sizeof *node)); number++) {
        *node = (struct node){first, number * number};
        first = node;
    }
    if (crashes) *nowhere = 0;
    return first;
}

void release(void (*free_block)(void *), void *block) { free_block(block); }
void fill(void *bytes, int value, size_t size) { memset(bytes, value, size); }
