/* A caller's parameters, on their way to a private domain. Each is honoured there, or refused here. */
#include "provider.h"

const OSSL_PARAM no_params[] = {OSSL_PARAM_END};

int accept_params(const OSSL_PARAM params[], const OSSL_PARAM settable[]) {
    const char *unknown = first_unknown(params, settable);
    return !unknown || refuse(unknown, "this operation has no such parameter in this version of OpenSSL");
}

/* A later value takes the place of an earlier one. */
int add_settings(OSSL_PARAM **settings, const OSSL_PARAM more[]) {
    if (!more || !more->key)
        return 1;
    OSSL_PARAM *merged = OSSL_PARAM_merge(*settings, more), *copy = merged ? OSSL_PARAM_dup(merged) : NULL;
    OSSL_PARAM_free(merged);
    if (copy)
        OSSL_PARAM_free(*settings), *settings = copy;
    return copy != NULL;
}

int pack_params(struct packed_params *packed, const OSSL_PARAM params[]) {
    uint32_t count = 0, used = 0;
    for (; params && params->key; params++) {
        bool is_pointer = params->data_type == OSSL_PARAM_UTF8_PTR || params->data_type == OSSL_PARAM_OCTET_PTR;
        size_t size = params->data_size;
        if (is_pointer || (size && !params->data))
            return refuse(params->key, "give the value itself, and not a pointer to it");
        if (count == MAX_PARAMS || strlen(params->key) >= MAX_NAME || size >= MAX_PARAM_BYTES - used)
            return refuse(params->key, "an operation's parameters can have 8 KiB in all");
        struct packed_param *param = &packed->list[count++];
        *param = (struct packed_param){.type = params->data_type, .offset = used, .size = (uint32_t)size};
        strcpy(param->key, params->key);
        if (size)
            memcpy(packed->values + used, params->data, size);
        packed->values[used + size] = 0;
        used += ((uint32_t)size + 16) & ~15u;
    }
    packed->count = count;
    return 1;
}
