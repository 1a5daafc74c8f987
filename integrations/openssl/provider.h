/* What the files of the provider share. */
#include "exchange.h"

#include <openssl/core_dispatch.h>
#include <openssl/core_names.h>
#include <string.h>

/* A library context with only the default provider, for all that needs no secret. */
extern OSSL_LIB_CTX *public_context;

/* Where a private key is. Reference-counted, since copies of a key share one secret. */
struct secret {
    _Atomic int references;
    /* 0 for a handshake's key, of which no domain keeps a copy. */
    uint64_t id;
    /* It holds the key's file, or the private half of a handshake's key. */
    cofferdam_vault *vault;
};

struct key {
    const char *type;
    /* An ordinary key with all that is public, or NULL while there is nothing. */
    EVP_PKEY *known;
    /* NULL for an ordinary key, which `known` holds whole. */
    struct secret *secret;
    /* libssl has made it, so the keys that are made from it are a handshake's too. */
    bool is_for_handshake;
};

/* One request. Fill it in, and `ask` fills in the result. */
struct job {
    enum request request;
    const OSSL_PARAM *settings;
    const void *input;
    size_t input_length;
    unsigned char *result;
    /* The room for the result, and then its length. */
    size_t result_length;
    bool needs_passphrase;
};

/* errors.c. Each adds to OpenSSL's error queue, and returns 0. A complaint goes to standard error too. */
int refuse(const char *what, const char *why);
int complain(const char *what, const char *why);

/* secrets.c */
extern bool allows_swap;
struct secret *secret_from_file(const char *path);
struct secret *empty_secret(void);
void release_secret(struct secret *secret);
int ask(const struct key *key, struct job *job);

/* key_files.c. With no `passphrase_path`, an encrypted key's passphrase comes from `prompt`. */
struct key *read_key(const char *path, const char *passphrase_path, OSSL_PASSPHRASE_CALLBACK *prompt, void *context);

/* references.c */
#define STRUCTURE "cofferdam"
extern OSSL_FUNC_BIO_gets_fn *read_line;
extern const OSSL_DISPATCH texts[], references[];

/* groups.c. libssl names a group to the provider with HANDSHAKE before it, and nobody else does. */
#define HANDSHAKE "cofferdam-handshake:"
int announce_groups(OSSL_PROVIDER *from, OSSL_CALLBACK *callback, void *context);

/* keys.c */
struct key *new_key(const char *type);
void free_key(struct key *key);

/* generating.c */
struct generator;
struct generator *start_generating(const char *type, int selection, const OSSL_PARAM params[]);
int set_generator(struct generator *generator, const OSSL_PARAM params[]);
int take_template(struct generator *generator, const struct key *template);
struct key *generate(struct generator *generator, OSSL_CALLBACK *progress, void *context);
void free_generator(struct generator *generator);

/* settings.c */
int accept_params(const OSSL_PARAM params[], const OSSL_PARAM settable[]);
int add_settings(OSSL_PARAM **settings, const OSSL_PARAM more[]);
int pack_params(struct packed_params *packed, const OSSL_PARAM params[]);

/* A signature, a decryption or a key exchange. OpenSSL comes here only with a key that it could not export. */
struct operation {
    /* A share of the caller's key. */
    struct key key;
    /* The same operation on the public half, which checks the settings and answers queries. */
    EVP_PKEY_CTX *mirror;
    /* All that the default provider honours, and what of that the caller has set. */
    const OSSL_PARAM *settable;
    OSSL_PARAM *settings;
};

/* operation.c */
int use_key(struct operation *operation, const struct key *key);
int start_operation(struct operation *operation, const struct key *key, int (*start)(EVP_PKEY_CTX *), const OSSL_PARAM params[]);
int copy_operation(struct operation *to, const struct operation *from);
void clear_operation(struct operation *operation);
int get_settings(struct operation *operation, OSSL_PARAM params[]);
int set_settings(struct operation *operation, const OSSL_PARAM params[]);

/* One of the default provider's constant lists of parameters. They outlive the method. */
#define DEFAULT_LIST(KIND, name, list)                                                             \
    ({                                                                                             \
        EVP_##KIND *method = EVP_##KIND##_fetch(public_context, name, NULL);                       \
        const OSSL_PARAM *found = method ? EVP_##KIND##_##list(method) : NULL;                     \
        EVP_##KIND##_free(method);                                                                 \
        found ? found : no_params;                                                                 \
    })

extern const OSSL_PARAM no_params[];

#define ENTRY(number, function) {OSSL_FUNC_##number, (void (*)(void))(function)}

extern const OSSL_DISPATCH rsa_keys[], rsa_pss_keys[], ec_keys[], ed25519_keys[], x25519_keys[];
extern const OSSL_DISPATCH rsa_signatures[], ecdsa_signatures[], ed25519_signatures[];
extern const OSSL_DISPATCH ecdh_agreements[], x25519_agreements[], rsa_ciphers[];
