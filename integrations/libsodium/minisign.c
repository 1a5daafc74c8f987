/*
 * minisign never closes its guarded memory, and reads the key's number straight from it. So before
 * it opens a file to sign, this moves the key itself to a vault that opens only for a signature.
 */
#include <sodium.h>

#include "allocation.h"
#include "settings.h"

/* minisign keeps its key as the key file has it. */
#define RECORD_BYTES 158
#define KEY_OFFSET 62
#define STACK_BYTES (64 << 10)

static unsigned char *record, *moved_from;
static cofferdam_vault *key;
static cofferdam_stack *stack;

/* allocating.c, as `install` renames them. */
void *guarded_malloc(size_t size);
void guarded_free(void *bytes);

EXPORT void *sodium_malloc(const size_t size) {
    void *bytes = guarded_malloc(size);
    if (size == RECORD_BYTES)
        record = bytes;
    return bytes;
}

EXPORT void sodium_free(void *bytes) {
    if (bytes && bytes == record) {
        cofferdam_vault_free(key);
        key = NULL, record = moved_from = NULL;
    }
    guarded_free(bytes);
}

/* A key is a seed, and then the public key that it gives. */
static void move_key(void *bytes, size_t size, void *unused) {
    (void)unused;
    unsigned char public_key[crypto_sign_PUBLICKEYBYTES], *from = record + KEY_OFFSET;
    if (crypto_sign_seed_keypair(public_key, bytes, from) || sodium_memcmp(bytes, from, size))
        stop("minisign's key is damaged, or is not where 0.11 keeps it: check the key and the version");
    explicit_bzero(from, crypto_sign_SEEDBYTES);
    moved_from = from;
}

static void open_and_move_key(void *unused) { must(cofferdam_vault_with(key, true, move_key, unused)); }

EXPORT FILE *fopen(const char *path, const char *mode) {
    bool is_message = !strcmp(mode, "rb");
    if (is_message && record && !key) {
        if (!stack)
            must(cofferdam_stack_new("minisign's stack", STACK_BYTES, vault_technique(), vault_flags(), &stack));
        must(cofferdam_vault_make("minisign's key", crypto_sign_SECRETKEYBYTES, vault_technique(), vault_flags(), &key));
        must(cofferdam_stack_run(stack, open_and_move_key, NULL));
    }
    FILE *file = NEXT(fopen)(path, mode);
    /* A buffer would leave the key file's text in the heap. */
    if (file && !is_message)
        setvbuf(file, NULL, _IONBF, 0);
    return file;
}

EXPORT FILE *fopen64(const char *path, const char *mode) { return fopen(path, mode); }

/* And this one, the password. */
__attribute__((constructor)) static void unbuffer_input(void) { setvbuf(stdin, NULL, _IONBF, 0); }

struct signing {
    unsigned char *signature;
    unsigned long long *signature_length, length;
    const unsigned char *message;
    int result;
};

static void sign(void *bytes, size_t size, void *context) {
    (void)size;
    struct signing *it = context;
    it->result = NEXT(crypto_sign_detached)(it->signature, it->signature_length, it->message, it->length, bytes);
}

static void open_and_sign(void *context) { must(cofferdam_vault_with(key, false, sign, context)); }

EXPORT int crypto_sign_detached(unsigned char *signature, unsigned long long *signature_length,
                                const unsigned char *message, unsigned long long length, const unsigned char *secret) {
    if (secret != moved_from)
        stop("this program does not keep its key as minisign 0.11 does: run it with cofferdam-sodium");
    struct signing signing = {signature, signature_length, length, message, -1};
    must(cofferdam_stack_run(stack, open_and_sign, &signing));
    return signing.result;
}
