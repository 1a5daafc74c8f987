/* What the provider and its private domains share. No private key ever passes through their region. */
#include <openssl/evp.h>
#include <openssl/params.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The longest message that Ed25519 signs. For the others it is a digest. */
#define MAX_MESSAGE (1 << 20)
#define MAX_RESULT 4096
#define MAX_NAME 64
#define MAX_PARAMS 24
#define MAX_PARAM_BYTES 8192

enum request {
    /* Takes no key, and only makes the domain run. */
    START,
    /* With a key from a vault. The guest keeps those that it has lately parsed. */
    DESCRIBE,
    /* Makes a key that exists only in this domain. */
    GENERATE,
    /* With either. */
    CHECK_PRIVATE,
    CHECK_PAIR,
    SIGN_DIGEST,
    SIGN_MESSAGE,
    DERIVE,
    FORGET
};

/* After FAILED, the result says why. */
enum outcome { DONE, FAILED, NEEDS_KEY };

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
    /* No two keys in a process have the same. */
    uint64_t key;
    /* The type and all that is public of a key that has no vault. */
    char type[MAX_NAME];
    struct packed_params known;
    /* What the caller has set for the operation. */
    struct packed_params settings;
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
