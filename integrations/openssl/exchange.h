/* What the provider and its private domains share. No private key ever passes through their region. */
#include "keepers.h"

#include <openssl/evp.h>
#include <openssl/params.h>

/* The longest message that Ed25519 signs. For the others it is a digest. */
#define MAX_MESSAGE (1 << 20)
#define MAX_RESULT 4096
#define MAX_NAME 64
#define MAX_PARAMS 24
#define MAX_PARAM_BYTES 8192

enum request {
    /* With a key from a file. The guest keeps those that it has lately parsed. */
    DESCRIBE = OWN_REQUESTS,
    /* Decrypts the file in its vault. The input is the passphrase. */
    UNLOCK,
    /* Makes a handshake's key. The vault holds random bytes, with which `masked` hides the private half on its way there. */
    GENERATE,
    /* With either kind of key. */
    CHECK_PRIVATE,
    CHECK_PAIR,
    SIGN_DIGEST,
    SIGN_MESSAGE,
    DECRYPT,
    DERIVE
};

/* After this and FAILED, the result says why. */
enum { NEEDS_PASSPHRASE = OWN_OUTCOMES };

/* What the vault of a handshake's key holds: the value of an OSSL_PARAM. */
struct private_half {
    unsigned char bytes[126], type, size;
};

/* A list of OSSL_PARAM, with no pointer in it. A zero follows each value. */
struct packed_params {
    uint32_t count;
    struct packed_param {
        char key[MAX_NAME];
        uint32_t type, offset, size;
    } list[MAX_PARAMS];
    _Alignas(16) unsigned char values[MAX_PARAM_BYTES];
};

struct exchange {
    /* The type and all that is public of a handshake's key. Empty for a key from a file. */
    char type[MAX_NAME];
    struct packed_params known;
    /* What the caller has set for the operation. */
    struct packed_params settings;
    unsigned char masked[sizeof(struct private_half)];
    uint32_t input_length, room, result_length;
    unsigned char result[MAX_RESULT];
    unsigned char input[MAX_MESSAGE];
};

/* The first of `params` that is not in `settable`, and that OpenSSL would ignore. NULL if there is none. */
static inline const char *first_unknown(const OSSL_PARAM *params, const OSSL_PARAM *settable) {
    for (; params && params->key; params++)
        if (!OSSL_PARAM_locate_const(settable, params->key))
            return params->key;
    return NULL;
}
