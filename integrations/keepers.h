/*
 * Keepers: a pool of private domains that use keys for a TLS library. Each key lies in a vault of its
 * own, and any keeper can be given it.
 */
#ifndef KEEPERS_H
#define KEEPERS_H

#include "glue.h"

#include <stdbool.h>
#include <stdint.h>

/* Every guest takes these two, and numbers its own requests from OWN_REQUESTS. Neither can fail. */
enum { START, FORGET, OWN_REQUESTS };

/* A guest's own outcomes start at OWN_OUTCOMES. LOST says that the domain has failed. */
enum { DONE, FAILED, NEEDS_KEY, LOST, OWN_OUTCOMES };

/* What a guest exports. `vault` is its copy of the key's vault, or NULL. */
__attribute__((visibility("default"))) int serve(void *shared, int request, uint64_t key, void *vault, size_t size);

struct errand {
    int request;
    /* From new_key_id, so that a guest can keep a key that it has parsed. */
    uint64_t key;
    cofferdam_vault *vault;
    /*
     * ON_DEMAND grants the vault, for reading, only after the outcome NEEDS_KEY. BY_COPY needs no new
     * mapping, and so is quick: the copy is on the guest's heap, and the guest must wipe and free it.
     */
    enum { ON_DEMAND, TO_WRITE, BY_COPY } grant;
    /* `put` writes the request to the shared region, or gives up. `take` follows each that has not. */
    bool (*put)(void *shared, void *context);
    void (*take)(void *shared, int outcome, void *context);
    void *context;
};

/* After each of these fails, cofferdam_error says why. */

/*
 * `shared_size` is that of the region. The guest gets the library that holds the address `in_library`
 * in the host. Once this has succeeded, later calls do nothing.
 */
bool load_keepers(const char *guest, size_t shared_size, const void *in_library, bool allows_swap);
bool run_errand(const struct errand *errand);
/* Copies the file, or with no `path`, makes `size` zeros. */
cofferdam_vault *new_key_vault(const char *path, size_t size);

bool keepers_are_loaded(void);
uint64_t new_key_id(void);
/* Has every keeper drop what it has parsed. */
void forget_key(uint64_t key);

#endif
