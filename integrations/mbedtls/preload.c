/*
 * Preloaded into a program that uses mbed TLS. A key that it reads with mbedtls_pk_parse_keyfile goes to a
 * vault, and the program gets the public half, with a kind of key whose private operations run in a keeper.
 */
#include "exchange.h"

#include <dlfcn.h>
#include <mbedtls/ecdh.h>
#include <mbedtls/pk_internal.h>
#include <mbedtls/platform_util.h>
#include <stdio.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define THEIRS(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

struct kept {
    /* First, since mbedtls_pk_rsa and mbedtls_pk_ec cast the context. */
    union {
        mbedtls_rsa_context rsa;
        mbedtls_ecp_keypair ec;
    } public;
    mbedtls_pk_info_t kind;
    uint64_t id;
    cofferdam_vault *vault;
};

static int complain(int status, const char *what, const char *why) {
    fprintf(stderr, "cofferdam: %s: %s%s\n", what, why, strstr(why, "allow_swap") ? " (here, COFFERDAM_ALLOW_SWAP=1)" : "");
    return status;
}

struct job {
    const struct kept *key;
    int digest, status;
    const unsigned char *input;
    size_t input_length, room, result_length;
    unsigned char result[MAX_BYTES];
};

static bool put_request(void *region, void *context) {
    struct exchange *shared = region;
    const struct job *job = context;
    if (job->key->kind.type == MBEDTLS_PK_RSA)
        shared->padding = job->key->public.rsa.padding, shared->padding_digest = job->key->public.rsa.hash_id;
    shared->digest = job->digest, shared->room = (uint32_t)job->room;
    memcpy(shared->input, job->input, shared->input_length = (uint32_t)job->input_length);
    return true;
}

/* This does the same work whether or not a decryption has succeeded, since TLS must not show which. */
static void take_result(void *region, int outcome, void *context) {
    struct exchange *shared = region;
    struct job *job = context;
    size_t length = TAKE(shared->result_length);
    if (outcome == DONE && length <= job->room)
        job->status = TAKE(shared->status), job->result_length = length, memcpy(job->result, shared->result, job->room);
    mbedtls_platform_zeroize(shared, sizeof *shared);
}

static int ask(int request, struct job *job) {
    if (job->input_length > MAX_BYTES)
        return MBEDTLS_ERR_PK_BAD_INPUT_DATA;
    struct errand errand = {request, job->key->id, job->key->vault, request == LOAD ? TO_WRITE : ON_DEMAND, put_request, take_result, job};
    job->status = MBEDTLS_ERR_PK_HW_ACCEL_FAILED;
    return run_errand(&errand) ? job->status : complain(MBEDTLS_ERR_PK_HW_ACCEL_FAILED, "the private domain has failed", cofferdam_error());
}

typedef int generator(void *, unsigned char *, size_t);

static int sign(void *context, mbedtls_md_type_t digest, const unsigned char *hash, size_t hash_length, unsigned char *signature,
                size_t *length, generator *unused, void *unused_state) {
    const struct kept *key = context;
    size_t bits = key->kind.get_bitlen(key);
    size_t room = key->kind.type == MBEDTLS_PK_RSA ? (bits + 7) / 8 : MBEDTLS_ECDSA_MAX_SIG_LEN(bits);
    struct job job = {.key = key, .digest = digest, .input = hash, .input_length = hash_length, .room = room};
    int status = ask(SIGN, &job);
    if (!status)
        memcpy(signature, job.result, *length = job.result_length);
    return (void)unused, (void)unused_state, status;
}

static int decrypt(void *context, const unsigned char *sealed, size_t sealed_length, unsigned char *plain, size_t *length, size_t room,
                   generator *unused, void *unused_state) {
    const struct kept *key = context;
    /* PKCS #1's padding takes 11 bytes. mbed TLS too writes all the rest, whatever the text's length. */
    size_t most = mbedtls_rsa_get_len(&key->public.rsa) - 11;
    struct job job = {.key = key, .input = sealed, .input_length = sealed_length, .room = room < most ? room : most};
    int status = ask(DECRYPT, &job);
    if (job.room)
        memcpy(plain, job.result, job.room);
    *length = job.result_length;
    mbedtls_platform_zeroize(job.result, job.room);
    return (void)unused, (void)unused_state, status;
}

static void free_kept(void *context) {
    struct kept *key = context;
    if (key->kind.type == MBEDTLS_PK_RSA)
        mbedtls_rsa_free(&key->public.rsa);
    else if (key->kind.type != MBEDTLS_PK_NONE)
        mbedtls_ecp_keypair_free(&key->public.ec);
    forget_key(key->id), cofferdam_vault_free(key->vault), free(key);
}

static int take_public_half(struct kept *key, const unsigned char *der, size_t length) {
    mbedtls_pk_context public;
    mbedtls_pk_init(&public);
    int status = mbedtls_pk_parse_public_key(&public, der, length);
    if (status)
        return status;
    key->kind = *public.pk_info;
    key->kind.sign_func = sign, key->kind.ctx_free_func = free_kept;
#if defined(MBEDTLS_ECDSA_C) && defined(MBEDTLS_ECP_RESTARTABLE)
    key->kind.sign_rs_func = NULL;
#endif
    if (key->kind.type == MBEDTLS_PK_RSA) {
        key->kind.decrypt_func = decrypt;
        mbedtls_rsa_init(&key->public.rsa, MBEDTLS_RSA_PKCS_V15, 0);
        status = mbedtls_rsa_copy(&key->public.rsa, mbedtls_pk_rsa(public));
    } else {
        mbedtls_ecp_keypair_init(&key->public.ec);
        if (!(status = mbedtls_ecp_group_copy(&key->public.ec.grp, &mbedtls_pk_ec(public)->grp)))
            status = mbedtls_ecp_copy(&key->public.ec.Q, &mbedtls_pk_ec(public)->Q);
    }
    mbedtls_pk_free(&public);
    return status;
}

EXPORT int mbedtls_pk_parse_keyfile(mbedtls_pk_context *context, const char *path, const char *password) {
    const char *allows_swap = secure_getenv("COFFERDAM_ALLOW_SWAP");
    if (mbedtls_version_get_number() >> 16 != MBEDTLS_VERSION_NUMBER >> 16)
        return complain(MBEDTLS_ERR_PK_FEATURE_UNAVAILABLE, path, "the program does not use mbed TLS " MBEDTLS_VERSION_STRING
                                                                  ": install the library again, with the program's headers");
    if (context->pk_info)
        return MBEDTLS_ERR_PK_BAD_INPUT_DATA;
    if (!load_keepers(GUEST, sizeof(struct exchange), dlsym(RTLD_NEXT, "mbedtls_pk_sign"), allows_swap && !strcmp(allows_swap, "1")))
        return complain(MBEDTLS_ERR_PK_HW_ACCEL_FAILED, "cannot load " GUEST, cofferdam_error());
    struct kept *key = calloc(1, sizeof *key);
    if (!key)
        return MBEDTLS_ERR_PK_ALLOC_FAILED;
    key->id = new_key_id();
    if (!(key->vault = new_key_vault(path, 0)))
        return free(key), complain(MBEDTLS_ERR_PK_FILE_IO_ERROR, "cannot read the key", cofferdam_error());
    password = password ? password : "";
    struct job job = {.key = key, .input = (const unsigned char *)password, .input_length = strlen(password), .room = MAX_BYTES};
    int status = ask(LOAD, &job);
    if (status || (status = take_public_half(key, job.result, job.result_length)))
        return free_kept(key), status;
    *context = (mbedtls_pk_context){.pk_info = &key->kind, .pk_ctx = key};
    return 0;
}

static bool is_kept(const mbedtls_pk_context *key) { return key->pk_info && key->pk_info->ctx_free_func == free_kept; }

static bool have_same_public_half(const mbedtls_pk_context *one, const mbedtls_pk_context *other) {
    const mbedtls_rsa_context *rsa[] = {one->pk_ctx, other->pk_ctx};
    const mbedtls_ecp_keypair *ec[] = {one->pk_ctx, other->pk_ctx};
    if (mbedtls_pk_get_type(one) == MBEDTLS_PK_RSA)
        return !mbedtls_mpi_cmp_mpi(&rsa[0]->N, &rsa[1]->N) && !mbedtls_mpi_cmp_mpi(&rsa[0]->E, &rsa[1]->E);
    return ec[0]->grp.id == ec[1]->grp.id && !mbedtls_ecp_point_cmp(&ec[0]->Q, &ec[1]->Q);
}

/* A signature shows that the domain's private half belongs to the kept public one. */
EXPORT int mbedtls_pk_check_pair(const mbedtls_pk_context *public, const mbedtls_pk_context *private) {
    if (!is_kept(private)) {
        mbedtls_pk_context plain = *public;
        if (is_kept(public))
            plain.pk_info = mbedtls_pk_info_from_type(mbedtls_pk_get_type(public));
        return THEIRS(mbedtls_pk_check_pair)(&plain, private);
    }
    if (!public->pk_info)
        return MBEDTLS_ERR_PK_BAD_INPUT_DATA;
    mbedtls_pk_type_t type = mbedtls_pk_get_type(private);
    if (mbedtls_pk_get_type(public) != type)
        return MBEDTLS_ERR_PK_TYPE_MISMATCH;
    unsigned char hash[32] = {1}, signature[MAX_BYTES];
    size_t length;
    int status = sign(private->pk_ctx, MBEDTLS_MD_SHA256, hash, sizeof hash, signature, &length, NULL, NULL);
    if (status || (have_same_public_half(public, private) &&
                   !private->pk_info->verify_func(private->pk_ctx, MBEDTLS_MD_SHA256, hash, sizeof hash, signature, length)))
        return status;
    return type == MBEDTLS_PK_RSA ? MBEDTLS_ERR_RSA_KEY_CHECK_FAILED : MBEDTLS_ERR_ECP_BAD_INPUT_DATA;
}

/* mbed TLS would write zeros for the private half. */
static int refuse_to_write(void) {
    return complain(MBEDTLS_ERR_PK_FEATURE_UNAVAILABLE, "cannot write the key", "a vault holds it: run this program without the preload");
}

EXPORT int mbedtls_pk_write_key_der(mbedtls_pk_context *key, unsigned char *bytes, size_t room) {
    return is_kept(key) ? refuse_to_write() : THEIRS(mbedtls_pk_write_key_der)(key, bytes, room);
}

EXPORT int mbedtls_pk_write_key_pem(mbedtls_pk_context *key, unsigned char *text, size_t room) {
    return is_kept(key) ? refuse_to_write() : THEIRS(mbedtls_pk_write_key_pem)(key, text, room);
}

EXPORT int mbedtls_ecp_write_key(mbedtls_ecp_keypair *key, unsigned char *bytes, size_t room) {
    return mbedtls_mpi_cmp_int(&key->d, 0) ? THEIRS(mbedtls_ecp_write_key)(key, bytes, room) : refuse_to_write();
}

/* Static ECDH copies the private half straight out of the key. */
EXPORT int mbedtls_ecdh_get_params(mbedtls_ecdh_context *exchange, const mbedtls_ecp_keypair *key, mbedtls_ecdh_side side) {
    if (side == MBEDTLS_ECDH_OURS && !mbedtls_mpi_cmp_int(&key->d, 0))
        return complain(MBEDTLS_ERR_ECP_FEATURE_UNAVAILABLE, "cannot use the key for static ECDH", "a vault holds it: use an ECDHE suite");
    return THEIRS(mbedtls_ecdh_get_params)(exchange, key, side);
}
