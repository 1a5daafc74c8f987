/* Making EC and X25519 keys. The curve is worked out here, and the private half in a private domain. */
#include "provider.h"

struct generator {
    const char *type;
    int selection;
    EVP_PKEY *template;
    OSSL_PARAM *settings;
};

void free_generator(struct generator *generator) {
    if (generator)
        EVP_PKEY_free(generator->template), OSSL_PARAM_free(generator->settings);
    free(generator);
}

int set_generator(struct generator *generator, const OSSL_PARAM params[]) {
    return !params || (accept_params(params, DEFAULT_LIST(KEYMGMT, generator->type, gen_settable_params)) &&
                       add_settings(&generator->settings, params));
}

struct generator *start_generating(const char *type, int selection, const OSSL_PARAM params[]) {
    struct generator *generator = malloc(sizeof *generator);
    if (generator)
        *generator = (struct generator){.type = type, .selection = selection};
    return generator && set_generator(generator, params) ? generator : (free_generator(generator), NULL);
}

int take_template(struct generator *generator, const struct key *template) {
    if (strcmp(generator->type, "EC"))
        return 1;
    if (!template->known || !EVP_PKEY_up_ref(template->known))
        return 0;
    EVP_PKEY_free(generator->template);
    generator->template = template->known;
    return 1;
}

static int make_curve(const struct generator *generator, EVP_PKEY **curve) {
    EVP_PKEY_CTX *maker = generator->template ? EVP_PKEY_CTX_new_from_pkey(public_context, generator->template, NULL)
                                              : EVP_PKEY_CTX_new_from_name(public_context, generator->type, NULL);
    int is_made = maker && EVP_PKEY_paramgen_init(maker) > 0 &&
                  (!generator->settings || EVP_PKEY_CTX_set_params(maker, generator->settings) > 0) &&
                  EVP_PKEY_paramgen(maker, curve) > 0;
    EVP_PKEY_CTX_free(maker);
    return is_made;
}

struct key *generate(struct generator *generator, OSSL_CALLBACK *progress, void *context) {
    (void)progress, (void)context;
    unsigned char point[MAX_RESULT];
    struct job job = {.request = GENERATE, .settings = generator->settings, .result = point, .result_length = sizeof point};
    struct key *key = new_key(generator->type);
    int is_made = key && make_curve(generator, &key->known);
    if (is_made && generator->selection & OSSL_KEYMGMT_SELECT_KEYPAIR)
        is_made = (key->secret = new_secret(NULL)) && ask(key, &job) &&
                  EVP_PKEY_set1_encoded_public_key(key->known, point, job.result_length) > 0;
    return is_made ? key : (free_key(key), NULL);
}
