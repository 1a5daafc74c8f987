/*
 * The agent keeps only the public half of each key. The private half stays in a vault, as the client
 * sent it, and is parsed again for each signature, on a vault's stack. `install` sends the agent's own
 * calls here, and leaves the rest of OpenSSH alone.
 */
#include "includes.h"

#include <stdarg.h>

#include "log.h"
#include "settings.h"
#include "sshbuf.h"
#include "ssherr.h"
#include "sshkey.h"
#include "wiping.h"

#define STACK_BYTES (128 << 10)

struct kept {
    struct sshkey *public;
    cofferdam_vault *private;
    struct kept *next;
};

static struct kept *all;

static struct kept **place_of(const struct sshkey *key) {
    struct kept **place = &all;
    while (*place && (*place)->public != key)
        place = &(*place)->next;
    return place;
}

static bool has_failed(int status) {
    if (status)
        error("cofferdam: %s", cofferdam_error());
    return status;
}

static void on_vault_stack(void (*body)(void *), void *context) {
    static cofferdam_stack *stack;
    if (stack || !has_failed(cofferdam_stack_new("ssh-agent's stack", STACK_BYTES, vault_technique(), vault_flags(), &stack)))
        has_failed(cofferdam_stack_run(stack, body, context));
}

struct adding {
    struct sshbuf *request;
    struct sshkey *key;
    int result;
};

static void fill(void *bytes, size_t size, void *from) { memcpy(bytes, from, size); }

static int keep(struct sshkey *private, const u_char *bytes, size_t size, struct sshkey **public) {
    struct kept *kept = calloc(1, sizeof *kept);
    if (!kept)
        return SSH_ERR_ALLOC_FAIL;
    int result = SSH_ERR_ALLOC_FAIL;
    if (has_failed(cofferdam_vault_make("ssh-agent's key", size, vault_technique(), vault_flags(), &kept->private)) ||
        has_failed(cofferdam_vault_with(kept->private, true, fill, (void *)bytes)) ||
        (result = sshkey_from_private(private, &kept->public))) {
        cofferdam_vault_free(kept->private), free(kept);
        return result;
    }
    kept->next = all, all = kept;
    *public = kept->public;
    return 0;
}

static void add(void *context) {
    struct adding *it = context;
    struct sshkey *private;
    const u_char *bytes = sshbuf_ptr(it->request);
    size_t size = sshbuf_len(it->request);
    if ((it->result = sshkey_private_deserialize(it->request, &private)))
        return;
    /* An authenticator holds the real key, and a helper process signs with its handle. */
    if (sshkey_is_sk(private)) {
        it->key = private;
        return;
    }
    it->result = keep(private, bytes, size - sshbuf_len(it->request), &it->key);
    sshkey_free(private);
}

int agent_sshkey_private_deserialize(struct sshbuf *request, struct sshkey **key) {
    struct adding adding = {request, NULL, SSH_ERR_ALLOC_FAIL};
    on_vault_stack(add, &adding);
    if (adding.result)
        sshbuf_reset(request);
    else
        wipe_consumed(request);
    *key = adding.key;
    return adding.result;
}

struct signing {
    cofferdam_vault *vault;
    u_char **signature;
    size_t *signature_size;
    const u_char *data;
    size_t size;
    const char *algorithm;
    u_int compatibility;
    int result;
};

static void sign(void *bytes, size_t size, void *context) {
    struct signing *it = context;
    struct sshkey *private = NULL;
    struct sshbuf *buffer = sshbuf_from(bytes, size);
    if (buffer && !(it->result = sshkey_private_deserialize(buffer, &private)))
        it->result = sshkey_sign(private, it->signature, it->signature_size, it->data, it->size, it->algorithm, NULL,
                                 NULL, it->compatibility);
    sshkey_free(private), sshbuf_free(buffer);
}

static void open_and_sign(void *context) {
    has_failed(cofferdam_vault_with(((struct signing *)context)->vault, false, sign, context));
}

int agent_sshkey_sign(struct sshkey *key, u_char **signature, size_t *signature_size, const u_char *data, size_t size,
                      const char *algorithm, const char *provider, const char *pin, u_int compatibility) {
    struct kept *kept = *place_of(key);
    if (!kept)
        return sshkey_sign(key, signature, signature_size, data, size, algorithm, provider, pin, compatibility);
    struct signing signing = {kept->private, signature, signature_size, data, size, algorithm, compatibility,
                              SSH_ERR_ALLOC_FAIL};
    on_vault_stack(open_and_sign, &signing);
    return signing.result;
}

/* A public half has nothing to shield. */
int agent_sshkey_shield_private(struct sshkey *key) { return *place_of(key) ? 0 : sshkey_shield_private(key); }

void agent_sshkey_free(struct sshkey *key) {
    struct kept **place = place_of(key), *kept = *place;
    if (kept) {
        *place = kept->next;
        cofferdam_vault_free(kept->private), free(kept);
    }
    sshkey_free(key);
}
