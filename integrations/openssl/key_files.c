/* Loading the key that a reference names. Only its public half comes back. */
#include "provider.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/pem.h>
#include <openssl/x509.h>
#include <unistd.h>

/* The file's first line, as in `openssl -passin file:PATH`. No buffer of stdio's keeps a copy. */
static int read_passphrase(const char *path, char *passphrase, size_t room, size_t *length) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t count = file < 0 ? -1 : 1;
    for (*length = 0; count > 0 && *length < room; ++*length)
        if ((count = TEMP_FAILURE_RETRY(read(file, passphrase + *length, 1))) <= 0 || passphrase[*length] == '\n')
            break;
    int is_read = count < 0 ? complain(path, strerror(errno)) : *length < room || complain(path, "a passphrase can have 1,023 bytes");
    if (file >= 0)
        close(file);
    return is_read;
}

static int unlock(struct key *key, const char *path, const char *passphrase_path, OSSL_PASSPHRASE_CALLBACK *prompt, void *context) {
    char passphrase[PEM_BUFSIZE];
    struct job job = {.request = UNLOCK, .input = passphrase};
    OSSL_PARAM about[] = {OSSL_PARAM_construct_utf8_string(OSSL_PASSPHRASE_PARAM_INFO, (char *)path, 0), OSSL_PARAM_END};
    int is_given = passphrase_path ? read_passphrase(passphrase_path, passphrase, sizeof passphrase, &job.input_length)
                                   : (prompt && prompt(passphrase, sizeof passphrase, &job.input_length, about, context)) ||
                                         complain(path, "it is encrypted, and the program has given no passphrase: put the line "
                                                        "`cofferdam passphrase: FILE` before the reference");
    int is_unlocked = is_given && ask(key, &job);
    OPENSSL_cleanse(passphrase, sizeof passphrase);
    return is_unlocked;
}

struct key *read_key(const char *path, const char *passphrase_path, OSSL_PASSPHRASE_CALLBACK *prompt, void *context) {
    static const char *const types[] = {"RSA", "RSA-PSS", "EC", "ED25519"};
    unsigned char public[MAX_RESULT];
    struct job job = {.request = DESCRIBE, .result = public, .result_length = sizeof public};
    struct key *key = new_key(NULL);
    if (!key || !(key->secret = secret_from_file(path)))
        return free_key(key), NULL;
    if (!ask(key, &job) && !(job.needs_passphrase && unlock(key, path, passphrase_path, prompt, context) && ask(key, &job)))
        return free_key(key), NULL;
    key->known = d2i_PUBKEY_ex(NULL, &(const unsigned char *){public}, (long)job.result_length, public_context, NULL);
    for (size_t index = 0; key->known && index < sizeof types / sizeof *types; index++)
        if (EVP_PKEY_is_a(key->known, key->type = types[index]))
            return key;
    complain(path, "only RSA, EC and Ed25519 keys can be kept");
    return free_key(key), NULL;
}
