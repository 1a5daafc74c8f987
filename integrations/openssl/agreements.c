/* Key exchange. */
#include "provider.h"

struct agreement {
    struct operation base;
    EVP_PKEY *peer;
};

static struct agreement *new_agreement(const OSSL_PARAM *settable) {
    struct agreement *agreement = calloc(1, sizeof *agreement);
    if (agreement)
        agreement->base.settable = settable;
    return agreement;
}

static void free_agreement(struct agreement *agreement) {
    if (agreement)
        EVP_PKEY_free(agreement->peer), EVP_PKEY_CTX_free(agreement->base.mirror), clear_operation(&agreement->base);
    free(agreement);
}

static int keep_peer(struct agreement *agreement, EVP_PKEY *peer) {
    if (peer && !EVP_PKEY_up_ref(peer))
        return 0;
    EVP_PKEY_free(agreement->peer);
    agreement->peer = peer;
    return 1;
}

static void *duplicate_agreement(const struct agreement *from) {
    struct agreement *agreement = new_agreement(NULL);
    if (agreement && copy_operation(&agreement->base, &from->base) && keep_peer(agreement, from->peer) &&
        (!from->base.mirror || (agreement->base.mirror = EVP_PKEY_CTX_dup(from->base.mirror))))
        return agreement;
    return free_agreement(agreement), NULL;
}

static int start_agreeing(struct agreement *agreement, const struct key *own, const OSSL_PARAM params[]) {
    return start_operation(&agreement->base, own, EVP_PKEY_derive_init, params);
}

/* OpenSSL has validated the peer's key already, unless the caller said not to. */
static int set_peer(struct agreement *agreement, const struct key *peer) {
    return peer->known && EVP_PKEY_derive_set_peer_ex(agreement->base.mirror, peer->known, 0) > 0 &&
           keep_peer(agreement, peer->known);
}

static int agree(struct agreement *agreement, unsigned char *secret, size_t *length, size_t room) {
    const struct operation *base = &agreement->base;
    if (!secret && strcmp(base->key.type, "X25519"))
        return EVP_PKEY_derive(base->mirror, NULL, length) > 0;
    /* The default provider tells X25519's length only to one who has the private key. */
    if (!secret)
        return *length = (size_t)EVP_PKEY_get_size(base->key.known), 1;
    if (!agreement->peer)
        return refuse("cannot derive a secret", "the peer's key has not been set");
    unsigned char *point = NULL;
    size_t point_length = EVP_PKEY_get1_encoded_public_key(agreement->peer, &point);
    struct job job = {DERIVE, base->settings, point, point_length, secret, room, false};
    int is_agreed = point_length && ask(&base->key, &job);
    if (is_agreed)
        *length = job.result_length;
    OPENSSL_free(point);
    return is_agreed;
}

#define AGREEMENTS(table, name)                                                                    \
    static const OSSL_PARAM *table##_gettable(void) { return DEFAULT_LIST(KEYEXCH, name, gettable_ctx_params); } \
    static const OSSL_PARAM *table##_settable(void) { return DEFAULT_LIST(KEYEXCH, name, settable_ctx_params); } \
    static void *table##_new(void) { return new_agreement(table##_settable()); }                   \
    const OSSL_DISPATCH table[] = {                                                                \
        ENTRY(KEYEXCH_NEWCTX, table##_new),                                                        \
        ENTRY(KEYEXCH_FREECTX, free_agreement),                                                    \
        ENTRY(KEYEXCH_DUPCTX, duplicate_agreement),                                                \
        ENTRY(KEYEXCH_INIT, start_agreeing),                                                       \
        ENTRY(KEYEXCH_SET_PEER, set_peer),                                                         \
        ENTRY(KEYEXCH_DERIVE, agree),                                                              \
        ENTRY(KEYEXCH_GET_CTX_PARAMS, get_settings),                                               \
        ENTRY(KEYEXCH_GETTABLE_CTX_PARAMS, table##_gettable),                                      \
        ENTRY(KEYEXCH_SET_CTX_PARAMS, set_settings),                                               \
        ENTRY(KEYEXCH_SETTABLE_CTX_PARAMS, table##_settable),                                      \
        {0},                                                                                       \
    }

AGREEMENTS(ecdh_agreements, "ECDH");
AGREEMENTS(x25519_agreements, "X25519");
