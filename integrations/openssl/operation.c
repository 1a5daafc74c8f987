/* What signatures, decryptions and key exchanges have in common: a key, a mirror and settings. */
#include "provider.h"

static void drop_key(struct operation *operation) {
    release_secret(operation->key.secret);
    EVP_PKEY_free(operation->key.known);
}

int use_key(struct operation *operation, const struct key *key) {
    if (!key->known || !EVP_PKEY_up_ref(key->known))
        return refuse("cannot use the key", "it is empty");
    if (key->secret)
        key->secret->references++;
    drop_key(operation);
    operation->key = *key;
    return 1;
}

/* With a new mirror, and no settings but `params`. */
int start_operation(struct operation *operation, const struct key *key, int (*start)(EVP_PKEY_CTX *), const OSSL_PARAM params[]) {
    EVP_PKEY_CTX_free(operation->mirror), OSSL_PARAM_free(operation->settings);
    operation->mirror = NULL, operation->settings = NULL;
    return key && use_key(operation, key) && (operation->mirror = EVP_PKEY_CTX_new_from_pkey(public_context, key->known, NULL)) &&
           start(operation->mirror) > 0 && set_settings(operation, params);
}

/* All but the mirror. `to` holds zeros. */
int copy_operation(struct operation *to, const struct operation *from) {
    to->settable = from->settable;
    return (!from->key.known || use_key(to, &from->key)) && add_settings(&to->settings, from->settings);
}

/* All but the mirror. */
void clear_operation(struct operation *operation) {
    drop_key(operation);
    OSSL_PARAM_free(operation->settings);
}

int get_settings(struct operation *operation, OSSL_PARAM params[]) {
    return !params || !params->key || (operation->mirror && EVP_PKEY_CTX_get_params(operation->mirror, params) > 0);
}

int set_settings(struct operation *operation, const OSSL_PARAM params[]) {
    if (!params || !params->key)
        return 1;
    return operation->mirror && accept_params(params, operation->settable) &&
           EVP_PKEY_CTX_set_params(operation->mirror, params) > 0 && add_settings(&operation->settings, params);
}
