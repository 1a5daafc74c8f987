/* In the strict library, what the program has made read-only is open only inside libsodium. */
#include <string.h>

#include "allocation.h"

/* How much stack is wiped after a call, for what libsodium has spilled there. */
#define STACK_BYTES (16 << 10)

/* libsodium calls its own functions through ours. */
static THREAD_LOCAL bool is_inside;

struct loan begin_loan(const void *const *arguments, size_t count, cofferdam_vault **opened) {
    struct loan loan = {.opened = opened};
    if (is_inside)
        return loan;
    for (size_t index = 0; index < count; index++) {
        struct allocation *allocation = find_allocation(arguments[index]);
        if (allocation && allocation->is_lent)
            must(cofferdam_vault_open(opened[loan.count++] = allocation->vault, false));
    }
    is_inside = loan.count > 0;
    return loan;
}

__attribute__((noinline)) static void wipe_stack(void) {
    unsigned char spilled[STACK_BYTES];
    explicit_bzero(spilled, sizeof spilled);
}

void end_loan(struct loan *loan) {
    if (!loan->count)
        return;
    wipe_stack();
    while (loan->count)
        must(cofferdam_vault_close(loan->opened[--loan->count]));
    is_inside = false;
}
