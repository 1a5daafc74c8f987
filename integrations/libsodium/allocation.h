/* One of libsodium's guarded allocations, in a vault of its own. */
#ifndef ALLOCATION_H
#define ALLOCATION_H

#include <pthread.h>
#include <sys/queue.h>

#include "preload.h"

enum rights { CLOSED, READABLE, WRITABLE };

struct allocation {
    cofferdam_vault *vault;
    cofferdam_span pages;
    unsigned char *bytes; /* which end at the guard page, or NULL once they are freed */
    _Atomic bool is_lent; /* closed to the program, and readable in its calls of libsodium */

    enum rights rights;
    pthread_t holder; /* whose scope gives those rights */
    LIST_ENTRY(allocation) among_open;
};

/* addresses.c. Finding takes no lock, and gives NULL for other memory. */
struct allocation *find_allocation(const void *address);
bool set_allocation(cofferdam_span pages, struct allocation *allocation);

/* rights.c. Every change to an allocation is made under this lock. */
extern pthread_mutex_t allocations_lock;
/* Returns false, having said why, if the vault cannot be opened. */
bool set_rights(struct allocation *allocation, enum rights rights);

/* Prints why something has failed, since libsodium's callers only learn errno. */
void complain(const char *why);

/* lending.c. Opens the lent allocations among a call's arguments, until the loan ends. */
struct loan {
    cofferdam_vault **opened;
    size_t count;
};
struct loan begin_loan(const void *const *arguments, size_t count, cofferdam_vault **opened);
void end_loan(struct loan *loan);

#define LEND(...)                                                                                  \
    const void *arguments[] = {__VA_ARGS__};                                                       \
    cofferdam_vault *opened[sizeof arguments / sizeof *arguments];                                 \
    __attribute__((cleanup(end_loan))) struct loan loan =                                          \
        begin_loan(arguments, sizeof arguments / sizeof *arguments, opened)

#endif
