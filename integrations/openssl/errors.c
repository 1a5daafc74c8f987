/* Saying why something has failed. */
#include "provider.h"

#include <openssl/err.h>
#include <stdio.h>

/* Cofferdam's own message names the C function. */
static const char *hint_for(const char *why) {
    return strstr(why, "allow_swap") ? " (here, `allow_swap = yes` in the provider's section of openssl.cnf)" : "";
}

int refuse(const char *what, const char *why) {
    ERR_raise_data(ERR_LIB_USER, ERR_R_OPERATION_FAIL, "cofferdam: %s: %s%s", what, why, hint_for(why));
    return 0;
}

/* OpenSSL drops the errors of a decoder, and servers those of a handshake. */
int complain(const char *what, const char *why) {
    fprintf(stderr, "cofferdam: %s: %s%s\n", what, why, hint_for(why));
    return refuse(what, why);
}
