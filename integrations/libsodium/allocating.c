/* libsodium's functions for guarded memory, with the same layout, filling and canary. */
#include <errno.h>
#include <sodium.h>
#include <unistd.h>

#include "allocation.h"
#include "settings.h"

#define CANARY 16
#define FILLING 0xdb
#define MOST_BYTES ((4ul << 30) - CANARY)
#define MOST_SPARES 16

static unsigned char canary[CANARY];
static size_t page_size;

/* Freed vaults of one page, wiped and closed. A new one costs far more than libsodium's mmap. */
static struct allocation *spares[MOST_SPARES];
static size_t first_spare, spare_count;

void complain(const char *why) {
    fprintf(stderr, "cofferdam: %s\n", why);
}

static void destroy(struct allocation *allocation) {
    if (allocation->pages.data)
        set_allocation(allocation->pages, NULL);
    cofferdam_vault_free(allocation->vault);
    free(allocation);
}

static struct allocation *make(size_t size) {
    if (size == page_size && spare_count)
        return spare_count--, spares[first_spare++ % MOST_SPARES];
    if (!strcmp(vault_technique(), "cipher"))
        return complain("a closed allocation must fault: set COFFERDAM_TECHNIQUE to pages or keys"), NULL;
    cofferdam_vault_state state;
    struct allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        return NULL;
    if (cofferdam_vault_make("sodium_malloc", size, vault_technique(), vault_flags(), &allocation->vault) ||
        cofferdam_vault_query(allocation->vault, &state))
        complain(cofferdam_error());
    else if (set_allocation(state.bytes, allocation))
        return allocation->pages = state.bytes, allocation;
    destroy(allocation);
    return NULL;
}

EXPORT void *sodium_malloc(const size_t size) {
    if (size > MOST_BYTES) {
        complain("sodium_malloc cannot have 4 GiB or more");
        return errno = ENOMEM, NULL;
    }
    unsigned char *bytes = NULL;
    pthread_mutex_lock(&allocations_lock);
    if (!page_size) {
        page_size = (size_t)sysconf(_SC_PAGESIZE);
        if (getentropy(canary, CANARY))
            stop("the kernel gives no random bytes: allow getrandom");
    }
    struct allocation *allocation = make((size + CANARY + page_size - 1) / page_size * page_size);
    if (allocation && set_rights(allocation, WRITABLE))
        bytes = allocation->bytes = (unsigned char *)allocation->pages.data + allocation->pages.size - size;
    else if (allocation)
        destroy(allocation);
    pthread_mutex_unlock(&allocations_lock);
    if (!bytes)
        return errno = ENOMEM, NULL;
    memcpy(bytes - CANARY, canary, CANARY);
    return memset(bytes, FILLING, size);
}

EXPORT void *sodium_allocarray(size_t count, size_t size) {
    return __builtin_mul_overflow(count, size, &size) ? errno = ENOMEM, NULL : sodium_malloc(size);
}

static struct allocation *allocation_at(unsigned char *bytes) {
    /* An empty allocation's own address is its guard page. */
    struct allocation *allocation = find_allocation((void *)((uintptr_t)bytes - 1));
    if (!allocation || allocation->bytes != bytes)
        stop("libsodium was given a pointer that is not from sodium_malloc, or is already freed");
    return allocation;
}

static void check_and_wipe(void *pages, size_t size, void *bytes) {
    if (sodium_memcmp((unsigned char *)bytes - CANARY, canary, CANARY))
        stop("the bytes before an allocation from sodium_malloc were overwritten");
    explicit_bzero(pages, size);
}

EXPORT void sodium_free(void *bytes) {
    if (!bytes)
        return;
    pthread_mutex_lock(&allocations_lock);
    struct allocation *allocation = allocation_at(bytes);
    allocation->bytes = NULL, allocation->is_lent = false;
    /* If it cannot be opened, it is parked as ciphertext, or is wiped when it is destroyed. */
    bool is_wiped = !cofferdam_vault_with(allocation->vault, true, check_and_wipe, bytes);
    set_rights(allocation, CLOSED);
    if (is_wiped && allocation->pages.size == page_size && spare_count < MOST_SPARES)
        spares[(first_spare + spare_count++) % MOST_SPARES] = allocation;
    else
        destroy(allocation);
    pthread_mutex_unlock(&allocations_lock);
}

/* A freed vault is used again, so it must stay locked. */
EXPORT int sodium_munlock(void *const bytes, const size_t size) {
    return find_allocation(bytes) ? explicit_bzero(bytes, size), 0 : NEXT(sodium_munlock)(bytes, size);
}

static int protect(void *bytes, enum rights rights, bool is_lent) {
    pthread_mutex_lock(&allocations_lock);
    struct allocation *allocation = allocation_at(bytes);
    /* Another thread's call may need it at any moment between the two states. */
    if (is_lent)
        allocation->is_lent = true;
    bool is_done = set_rights(allocation, rights);
    if (is_done && !is_lent && allocation->is_lent)
        allocation->is_lent = false;
    pthread_mutex_unlock(&allocations_lock);
    return is_done ? 0 : (errno = ENOMEM, -1);
}

EXPORT int sodium_mprotect_noaccess(void *bytes) { return protect(bytes, CLOSED, false); }
EXPORT int sodium_mprotect_readwrite(void *bytes) { return protect(bytes, WRITABLE, false); }

EXPORT int sodium_mprotect_readonly(void *bytes) {
#ifdef STRICT
    return protect(bytes, CLOSED, true);
#else
    return protect(bytes, READABLE, false);
#endif
}
