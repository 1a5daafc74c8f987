/* A key passes through the agent's buffers when it is added, and through the heap when it signs. */
#include "includes.h"

#include <malloc.h>
#include <stdarg.h>
#include <string.h>

#include "log.h"
#include "sshbuf.h"
#include "ssherr.h"
#include "wiping.h"

void wipe_consumed(struct sshbuf *buffer) {
    /* Such a buffer is a view of another, or has views of its own. */
    if (!sshbuf_mutable_ptr(buffer))
        return;
    struct sshbuf *rest = sshbuf_new();
    if (!rest || sshbuf_putb(rest, buffer))
        fatal_f("out of memory");
    sshbuf_reset(buffer);
    if (sshbuf_putb(buffer, rest))
        fatal_f("out of memory");
    sshbuf_free(rest);
}

/* This is how a request leaves its connection's buffer. */
int agent_sshbuf_get_stringb(struct sshbuf *from, struct sshbuf *to) {
    int result = sshbuf_get_stringb(from, to);
    if (!result)
        wipe_consumed(from);
    return result;
}

void __libc_free(void *block);

/* These two serve OpenSSL as well, which does not wipe all of its temporary numbers. */
void free(void *block) {
    if (block)
        explicit_bzero(block, malloc_usable_size(block));
    __libc_free(block);
}

void *realloc(void *block, size_t size) {
    if (block && !size)
        return free(block), NULL;
    size_t room = malloc_usable_size(block);
    if (block && size <= room)
        return block;
    void *moved = malloc(size);
    if (moved && block)
        memcpy(moved, block, room), free(block);
    return moved;
}
