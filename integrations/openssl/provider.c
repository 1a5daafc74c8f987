/* The provider's entry point: its settings, and what it offers. */
#include "provider.h"

#include <openssl/provider.h>
#include <pthread.h>

OSSL_LIB_CTX *public_context;
static OSSL_PROVIDER *default_provider;
static OSSL_FUNC_core_get_libctx_fn *context_of;

/* openssl.cnf prefers the first, so that handshakes' keys are made here, and avoids the last. */
#define FIRST "provider=cofferdam,cofferdam.first=yes"
#define LAST "provider=cofferdam,cofferdam.last=yes"

static const OSSL_ALGORITHM *algorithms(void *provider, int operation, int *is_uncacheable) {
    static const OSSL_ALGORITHM keys[] = {{"RSA:rsaEncryption", LAST, rsa_keys, NULL},
                                          {"RSA-PSS:RSASSA-PSS", LAST, rsa_pss_keys, NULL},
                                          {"ED25519", LAST, ed25519_keys, NULL},
                                          {"EC:id-ecPublicKey", FIRST, ec_keys, NULL},
                                          {"X25519", FIRST, x25519_keys, NULL},
                                          {0}};
    static const OSSL_ALGORITHM signing[] = {{"RSA:rsaEncryption", LAST, rsa_signatures, NULL},
                                             {"ECDSA", LAST, ecdsa_signatures, NULL},
                                             {"ED25519", LAST, ed25519_signatures, NULL},
                                             {0}};
    static const OSSL_ALGORITHM agreeing[] = {{"ECDH", LAST, ecdh_agreements, NULL}, {"X25519", LAST, x25519_agreements, NULL}, {0}};
    static const OSSL_ALGORITHM decrypting[] = {{"RSA:rsaEncryption", LAST, rsa_ciphers, NULL}, {0}};
    static const OSSL_ALGORITHM decoding[] = {{"DER", LAST ",input=pem", texts, NULL},
                                              {"RSA", LAST ",input=der,structure=" STRUCTURE, references, NULL},
                                              {"RSA-PSS", LAST ",input=der,structure=" STRUCTURE, references, NULL},
                                              {"EC", LAST ",input=der,structure=" STRUCTURE, references, NULL},
                                              {"ED25519", LAST ",input=der,structure=" STRUCTURE, references, NULL},
                                              {0}};
    (void)provider;
    *is_uncacheable = 0;
    switch (operation) {
    case OSSL_OP_KEYMGMT: return keys;
    case OSSL_OP_SIGNATURE: return signing;
    case OSSL_OP_KEYEXCH: return agreeing;
    case OSSL_OP_ASYM_CIPHER: return decrypting;
    case OSSL_OP_DECODER: return decoding;
    default: return NULL;
    }
}

/*
 * OpenSSL's cache gives out the default provider's EC keys, whatever is preferred, if a signature has
 * needed those first. A server that checks its certificate early would make its handshakes' keys there.
 */
static void regain_preference(const OSSL_CORE_HANDLE *handle) {
    OSSL_LIB_CTX *context = (OSSL_LIB_CTX *)context_of(handle);
    for (int pass = 0; pass < 2; pass++) {
        bool is_ours = true;
        for (const char *const *type = (const char *[]){"EC", "X25519", NULL}; *type; type++) {
            EVP_KEYMGMT *keys = EVP_KEYMGMT_fetch(context, *type, NULL);
            is_ours &= !keys || OSSL_PROVIDER_get0_provider_ctx(EVP_KEYMGMT_get0_provider(keys)) == handle;
            EVP_KEYMGMT_free(keys);
        }
        if (is_ours || pass)
            return;
        /* Setting the properties, even as they were, empties the cache. */
        EVP_default_properties_enable_fips(context, EVP_default_properties_is_fips_enabled(context));
    }
}

/* TLS uses a group only if the provider that makes its keys has announced it. */
static int capabilities(void *provider, const char *kind, OSSL_CALLBACK *callback, void *context) {
    if (strcmp(kind, "TLS-GROUP"))
        return 1;
    /* This call is the first sign that handshakes will come. */
    regain_preference(provider);
    return announce_groups(default_provider, callback, context);
}

static const OSSL_PARAM *descriptions(void) {
    static const OSSL_PARAM params[] = {OSSL_PARAM_utf8_ptr(OSSL_PROV_PARAM_NAME, NULL, 0),
                                        OSSL_PARAM_utf8_ptr(OSSL_PROV_PARAM_VERSION, NULL, 0),
                                        OSSL_PARAM_int(OSSL_PROV_PARAM_STATUS, NULL), OSSL_PARAM_END};
    return params;
}

static int describe(void *provider, OSSL_PARAM params[]) {
    (void)provider;
    OSSL_PARAM *name = OSSL_PARAM_locate(params, OSSL_PROV_PARAM_NAME),
               *version = OSSL_PARAM_locate(params, OSSL_PROV_PARAM_VERSION),
               *status = OSSL_PARAM_locate(params, OSSL_PROV_PARAM_STATUS);
    return (!name || OSSL_PARAM_set_utf8_ptr(name, "Cofferdam")) && (!version || OSSL_PARAM_set_utf8_ptr(version, VERSION)) &&
           (!status || OSSL_PARAM_set_int(status, 1));
}

/* The domains serve the whole process, so every library context must ask for the same. None starts until a key is read. */
static int set_up(const char *allow_swap) {
    bool is_allowed = !strcmp(allow_swap, "yes");
    if (!is_allowed && strcmp(allow_swap, "no"))
        return complain("allow_swap", "it must be yes or no");
    if (default_provider)
        return is_allowed == allows_swap || complain("allow_swap", "this process has loaded the provider with the other value");
    allows_swap = is_allowed;
    if (!public_context)
        public_context = OSSL_LIB_CTX_new();
    return public_context && (default_provider = OSSL_PROVIDER_load(public_context, "default"));
}

__attribute__((visibility("default"))) int OSSL_provider_init(const OSSL_CORE_HANDLE *handle, const OSSL_DISPATCH *core,
                                                              const OSSL_DISPATCH **functions, void **provider) {
    static const OSSL_DISPATCH ours[] = {ENTRY(PROVIDER_QUERY_OPERATION, algorithms), ENTRY(PROVIDER_GET_CAPABILITIES, capabilities),
                                         ENTRY(PROVIDER_GETTABLE_PARAMS, descriptions), ENTRY(PROVIDER_GET_PARAMS, describe), {0}};
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    const char *allow_swap = "no";
    pthread_mutex_lock(&one_at_a_time);
    for (; core->function_id; core++) {
        if (core->function_id == OSSL_FUNC_BIO_GETS)
            read_line = OSSL_FUNC_BIO_gets(core);
        if (core->function_id == OSSL_FUNC_CORE_GET_LIBCTX)
            context_of = OSSL_FUNC_core_get_libctx(core);
        if (core->function_id == OSSL_FUNC_CORE_GET_PARAMS)
            OSSL_FUNC_core_get_params(core)(handle, (OSSL_PARAM[]){OSSL_PARAM_utf8_ptr("allow_swap", &allow_swap, 0), OSSL_PARAM_END});
    }
    int is_ready = read_line && context_of && set_up(allow_swap);
    pthread_mutex_unlock(&one_at_a_time);
    *functions = ours, *provider = (void *)handle;
    return is_ready;
}
