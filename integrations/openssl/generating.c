/*
 * Making EC and X25519 keys. A handshake's private half is made in a private domain, once the process
 * has read a key by reference. Every other key is an ordinary one, which its program can write out.
 */
#include "provider.h"

struct generator {
    const char *type;
    int selection;
    EVP_PKEY *template;
    OSSL_PARAM *settings;
    bool is_for_handshake;
};

void free_generator(struct generator *generator) {
    if (generator)
        EVP_PKEY_free(generator->template), OSSL_PARAM_free(generator->settings);
    free(generator);
}

int set_generator(struct generator *generator, const OSSL_PARAM params[]) {
    const OSSL_PARAM *group = OSSL_PARAM_locate_const(params, OSSL_PKEY_PARAM_GROUP_NAME);
    char name[2 * MAX_NAME];
    if (!add_settings(&generator->settings, params))
        return 0;
    if (!group || !OSSL_PARAM_get_utf8_string(group, &(char *){name}, sizeof name) || strncmp(name, HANDSHAKE, strlen(HANDSHAKE)))
        return 1;
    generator->is_for_handshake = true;
    OSSL_PARAM plain[] = {OSSL_PARAM_construct_utf8_string(group->key, name + strlen(HANDSHAKE), 0), OSSL_PARAM_END};
    return add_settings(&generator->settings, plain);
}

struct generator *start_generating(const char *type, int selection, const OSSL_PARAM params[]) {
    struct generator *generator = malloc(sizeof *generator);
    if (generator)
        *generator = (struct generator){.type = type, .selection = selection};
    return generator && set_generator(generator, params) ? generator : (free_generator(generator), NULL);
}

int take_template(struct generator *generator, const struct key *template) {
    generator->is_for_handshake |= template->is_for_handshake;
    if (strcmp(generator->type, "EC"))
        return 1;
    if (!template->known || !EVP_PKEY_up_ref(template->known))
        return 0;
    EVP_PKEY_free(generator->template);
    generator->template = template->known;
    return 1;
}

static int make_here(const struct generator *generator, bool is_pair, EVP_PKEY **made) {
    EVP_PKEY_CTX *maker = generator->template ? EVP_PKEY_CTX_new_from_pkey(public_context, generator->template, NULL)
                                              : EVP_PKEY_CTX_new_from_name(public_context, generator->type, NULL);
    int is_made = maker && (is_pair ? EVP_PKEY_keygen_init : EVP_PKEY_paramgen_init)(maker) > 0 &&
                  (!generator->settings || EVP_PKEY_CTX_set_params(maker, generator->settings) > 0) &&
                  EVP_PKEY_generate(maker, made) > 0;
    EVP_PKEY_CTX_free(maker);
    return is_made;
}

struct key *generate(struct generator *generator, OSSL_CALLBACK *progress, void *context) {
    (void)progress, (void)context;
    unsigned char point[MAX_RESULT];
    struct job job = {.request = GENERATE, .result = point, .result_length = sizeof point};
    struct key *key = new_key(generator->type);
    bool is_pair = generator->selection & OSSL_KEYMGMT_SELECT_KEYPAIR;
    bool is_kept = is_pair && generator->is_for_handshake && keepers_are_loaded();
    int is_made = key && make_here(generator, is_pair && !is_kept, &key->known);
    if (is_made)
        key->is_for_handshake = generator->is_for_handshake;
    if (is_made && is_kept)
        is_made = (key->secret = empty_secret()) && ask(key, &job) &&
                  EVP_PKEY_set1_encoded_public_key(key->known, point, job.result_length) > 0;
    return is_made ? key : (free_key(key), NULL);
}
