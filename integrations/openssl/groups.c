/*
 * The groups that TLS may use. libssl hands a group's internal name back when it makes a key, so a
 * mark in that name tells a handshake's key from those that a program makes for itself.
 */
#include "provider.h"

#include <openssl/provider.h>
#include <stdio.h>

struct listener {
    OSSL_CALLBACK *callback;
    void *context;
};

static const char *text_of(const OSSL_PARAM params[], const char *key) {
    const char *text;
    return OSSL_PARAM_get_utf8_string_ptr(OSSL_PARAM_locate_const(params, key), &text) ? text : "";
}

static int announce_as(const struct listener *listener, const OSSL_PARAM group[], const char *name, char *marked) {
    OSSL_PARAM names[] = {OSSL_PARAM_construct_utf8_string(OSSL_CAPABILITY_TLS_GROUP_NAME, (char *)name, 0),
                          OSSL_PARAM_construct_utf8_string(OSSL_CAPABILITY_TLS_GROUP_NAME_INTERNAL, marked, 0), OSSL_PARAM_END};
    OSSL_PARAM *merged = OSSL_PARAM_merge(group, names);
    int is_announced = merged && listener->callback(merged, listener->context);
    OSSL_PARAM_free(merged);
    return is_announced;
}

static int announce(const OSSL_PARAM group[], void *listener) {
    const char *type = text_of(group, OSSL_CAPABILITY_TLS_GROUP_ALG), *name = text_of(group, OSSL_CAPABILITY_TLS_GROUP_NAME),
               *internal = text_of(group, OSSL_CAPABILITY_TLS_GROUP_NAME_INTERNAL);
    /* The default provider announces the rest, such as the hybrid groups. */
    if (strcmp(type, "EC") && strcmp(type, "X25519"))
        return 1;
    char marked[2 * MAX_NAME];
    snprintf(marked, sizeof marked, HANDSHAKE "%s", internal);
    /* A configuration may list a group by its internal name too, such as prime256v1. */
    return announce_as(listener, group, name, marked) && (!strcmp(name, internal) || announce_as(listener, group, internal, marked));
}

int announce_groups(OSSL_PROVIDER *from, OSSL_CALLBACK *callback, void *context) {
    return OSSL_PROVIDER_get_capabilities(from, "TLS-GROUP", announce, &(struct listener){callback, context});
}
