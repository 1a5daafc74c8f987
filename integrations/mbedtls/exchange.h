/* What the preloaded library and its private domains share. No private key ever passes through their region. */
#include "keepers.h"

#include <mbedtls/pk.h>
#include <mbedtls/version.h>

#if MBEDTLS_VERSION_MAJOR != 2
#error "This needs the headers of mbed TLS 2. Later ones do not let a program add a kind of key."
#endif

/* Enough for a public key, a signature or a plain text of the largest RSA key. */
#define MAX_BYTES (2 * MBEDTLS_MPI_MAX_SIZE + 64)

/* LOAD's input is the password, and its result the public key in DER. It leaves the vault decrypted. */
enum { LOAD = OWN_REQUESTS, SIGN, DECRYPT };

struct exchange {
    /* What mbedtls_rsa_set_padding has set on the program's key. */
    int padding, padding_digest;
    int digest;
    /* What mbed TLS has returned. */
    int status;
    uint32_t input_length, room, result_length;
    unsigned char input[MAX_BYTES], result[MAX_BYTES];
};
