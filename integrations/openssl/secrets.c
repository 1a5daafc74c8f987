/* The vault of each private key, and the requests that a private domain serves with it. */
#include "provider.h"

#include <stdatomic.h>
#include <stdio.h>
#include <sys/random.h>

bool allows_swap;

/* Wiped vaults of handshakes' keys. Making one takes far longer than wiping it. */
#define SPARES 64
static _Atomic(cofferdam_vault *) spares[SPARES];

static struct secret *new_secret(uint64_t id, cofferdam_vault *vault) {
    struct secret *secret = malloc(sizeof *secret);
    if (secret)
        *secret = (struct secret){.references = 1, .id = id, .vault = vault};
    else
        cofferdam_vault_free(vault);
    return secret;
}

struct secret *secret_from_file(const char *path) {
    if (!load_keepers(GUEST, sizeof(struct exchange), OpenSSL_version(OPENSSL_VERSION), allows_swap))
        return complain("cannot load " GUEST, cofferdam_error()), NULL;
    cofferdam_vault *vault = new_key_vault(path, 0);
    return vault ? new_secret(new_key_id(), vault) : (complain("cannot read the key", cofferdam_error()), NULL);
}

struct secret *empty_secret(void) {
    cofferdam_vault *vault = NULL;
    for (int index = 0; !vault && index < SPARES; index++)
        if (spares[index])
            vault = atomic_exchange(&spares[index], NULL);
    if (!vault && !(vault = new_key_vault(NULL, sizeof(struct private_half))))
        return complain("cannot make a vault for a handshake's key", cofferdam_error()), NULL;
    return new_secret(0, vault);
}

static void wipe(void *bytes, size_t size, void *unused) { (void)unused, OPENSSL_cleanse(bytes, size); }

static bool keep_as_spare(cofferdam_vault *vault) {
    if (cofferdam_vault_with(vault, 1, wipe, NULL))
        return false;
    for (int index = 0; index < SPARES; index++)
        if (!spares[index] && atomic_compare_exchange_strong(&spares[index], &(cofferdam_vault *){NULL}, vault))
            return true;
    return false;
}

void release_secret(struct secret *secret) {
    if (!secret || --secret->references > 0)
        return;
    if (secret->id)
        forget_key(secret->id);
    if (secret->id || !keep_as_spare(secret->vault))
        cofferdam_vault_free(secret->vault);
    free(secret);
}

struct question {
    const struct key *key;
    struct job *job;
    bool is_answered;
};

/* The kernel writes straight to the vault. */
static void draw_mask(void *bytes, size_t size, void *is_drawn) { *(bool *)is_drawn = getrandom(bytes, size, 0) == (ssize_t)size; }

static void unmask(void *bytes, size_t size, void *masked) {
    for (size_t index = 0; index < size; index++)
        ((unsigned char *)bytes)[index] ^= ((const unsigned char *)masked)[index];
}

static int pack_known(const OSSL_PARAM params[], void *packed) { return pack_params(packed, params); }

/* The vault of a handshake's key has only its private half, so the domain is told the rest each time. */
static bool put_request(void *region, void *context) {
    struct exchange *shared = region;
    const struct key *key = ((struct question *)context)->key;
    const struct job *job = ((struct question *)context)->job;
    shared->type[0] = 0, shared->known.count = 0;
    shared->room = (uint32_t)(job->result_length < MAX_RESULT ? job->result_length : MAX_RESULT);
    if (!key->secret->id) {
        snprintf(shared->type, MAX_NAME, "%s", key->type);
        bool has_any = job->request != GENERATE || !strcmp(key->type, "EC");
        int selection = job->request == GENERATE ? EVP_PKEY_KEY_PARAMETERS : EVP_PKEY_PUBLIC_KEY;
        if (has_any && !EVP_PKEY_export(key->known, selection, pack_known, &shared->known))
            return false;
    }
    bool is_drawn = false;
    if (job->request == GENERATE && (cofferdam_vault_with(key->secret->vault, 1, draw_mask, &is_drawn) || !is_drawn))
        return complain("cannot make a handshake's key", "its vault cannot be filled with random bytes");
    if (!pack_params(&shared->settings, job->settings))
        return false;
    if ((shared->input_length = (uint32_t)job->input_length))
        memcpy(shared->input, job->input, job->input_length);
    return true;
}

static void take_result(void *region, int outcome, void *context) {
    struct exchange *shared = region;
    struct question *question = context;
    struct job *job = question->job;
    size_t length = TAKE(shared->result_length);
    if (job->request == UNLOCK)
        OPENSSL_cleanse(shared->input, job->input_length);
    job->needs_passphrase = outcome == NEEDS_PASSPHRASE;
    question->is_answered = outcome == DONE && length <= job->result_length && length <= MAX_RESULT;
    if (question->is_answered) {
        if (job->request == GENERATE) {
            question->is_answered = !cofferdam_vault_with(question->key->secret->vault, 1, unmask, shared->masked) ||
                                    complain("cannot keep a handshake's key", cofferdam_error());
            OPENSSL_cleanse(shared->masked, sizeof shared->masked);
        }
        if ((job->result_length = length))
            memcpy(job->result, shared->result, length);
        OPENSSL_cleanse(shared->result, length);
    } else if (outcome != LOST && !job->needs_passphrase) {
        char why[256] = "";
        memcpy(why, shared->result, sizeof why - 1);
        /* Any client can make a key exchange or a decryption fail, so those are not logged. */
        (job->request == DESCRIBE || job->request == UNLOCK ? complain : refuse)("cannot use the key", why);
    }
}

int ask(const struct key *key, struct job *job) {
    if (!key->secret)
        return refuse("cannot use the key", "no private domain holds it: leave it to the default provider");
    if (job->input_length > MAX_MESSAGE)
        return refuse("cannot use the key", "the message is over 1 MiB long");
    struct question question = {key, job, false};
    struct errand errand = {job->request, key->secret->id, key->secret->vault, ON_DEMAND, put_request, take_result, &question};
    if (job->request == UNLOCK)
        errand.grant = TO_WRITE;
    else if (!key->secret->id)
        errand.grant = BY_COPY;
    return run_errand(&errand) ? question.is_answered : complain("the private domain has failed", cofferdam_error());
}
