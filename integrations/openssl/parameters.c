/*
 * For the checks: a key that is named by reference must give the same answers as its file does.
 *
 *   parameters FOLDER   where rsa, ecdsa and ed25519 each have a .key and a .ref, and peer.key is a P-256 key
 */
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/provider.h>
#include <openssl/ssl.h>
#include <stdbool.h>
#include <string.h>

#define CHECK(condition) ((condition) ? (void)0 : (ERR_print_errors_fp(stderr), fprintf(stderr, "line %d failed: %s\n", __LINE__, #condition), exit(1)))
#define TEXT(key, value) OSSL_PARAM_utf8_string(key, value, strlen(value))
#define BYTES(key, value) OSSL_PARAM_octet_string(key, value, strlen(value))
#define LIST(...) (OSSL_PARAM[]){__VA_ARGS__ __VA_OPT__(, ) OSSL_PARAM_END}

/* A context with no configuration, and so without Cofferdam's provider. */
static OSSL_LIB_CTX *plain;
static const char *folder;
static const unsigned char message[32] = "as long as a digest of SHA-256.";
static EVP_PKEY *peer;

/* Empty after a refusal. */
struct answer {
    size_t length;
    unsigned char bytes[512];
};

/* An operation, in either of OpenSSL's contexts. `early` goes to its start, and `late` is set afterwards. */
typedef struct answer operation(OSSL_LIB_CTX *context, EVP_PKEY *key, OSSL_PARAM *early, OSSL_PARAM *late);

static EVP_PKEY *read_key(OSSL_LIB_CTX *context, const char *name, const char *ending) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s.%s", folder, name, ending);
    BIO *source = BIO_new_file(path, "r");
    EVP_PKEY *key = PEM_read_bio_PrivateKey_ex(source, NULL, NULL, NULL, context, NULL);
    CHECK(key);
    BIO_free(source);
    return key;
}

static bool set(EVP_PKEY_CTX *context, OSSL_PARAM *params) {
    return !params || !params->key || EVP_PKEY_CTX_set_params(context, params) > 0;
}

static struct answer sign(OSSL_LIB_CTX *context, EVP_PKEY *key, OSSL_PARAM *early, OSSL_PARAM *late) {
    struct answer answer = {.length = sizeof answer.bytes};
    EVP_PKEY_CTX *settings;
    EVP_MD_CTX *signer = EVP_MD_CTX_new(), *copy = EVP_MD_CTX_new();
    if (EVP_DigestSignInit_ex(signer, &settings, EVP_PKEY_is_a(key, "ED25519") ? NULL : "SHA256", context, NULL, key, early) <= 0 ||
        !set(settings, late) || !EVP_MD_CTX_copy_ex(copy, signer) || !EVP_MD_CTX_reset(signer) ||
        EVP_DigestSign(copy, answer.bytes, &answer.length, message, sizeof message) <= 0)
        answer.length = 0;
    EVP_MD_CTX_free(signer), EVP_MD_CTX_free(copy);
    return answer;
}

static struct answer sign_digest(OSSL_LIB_CTX *context, EVP_PKEY *key, OSSL_PARAM *early, OSSL_PARAM *late) {
    struct answer answer = {.length = sizeof answer.bytes};
    EVP_PKEY_CTX *signer = EVP_PKEY_CTX_new_from_pkey(context, key, NULL);
    if (EVP_PKEY_sign_init_ex(signer, early) <= 0 || !set(signer, late) ||
        EVP_PKEY_sign(signer, answer.bytes, &answer.length, message, sizeof message) <= 0)
        answer.length = 0;
    EVP_PKEY_CTX_free(signer);
    return answer;
}

static struct answer derive(OSSL_LIB_CTX *context, EVP_PKEY *key, OSSL_PARAM *early, OSSL_PARAM *late) {
    struct answer answer;
    EVP_PKEY_CTX *deriver = EVP_PKEY_CTX_new_from_pkey(context, key, NULL), *copy = NULL;
    if (EVP_PKEY_derive_init_ex(deriver, early) <= 0 || !set(deriver, late) || EVP_PKEY_derive_set_peer(deriver, peer) <= 0 ||
        !(copy = EVP_PKEY_CTX_dup(deriver)) || EVP_PKEY_derive(copy, NULL, &answer.length) <= 0 ||
        answer.length > sizeof answer.bytes || EVP_PKEY_derive(copy, answer.bytes, &answer.length) <= 0)
        answer.length = 0;
    EVP_PKEY_CTX_free(deriver), EVP_PKEY_CTX_free(copy);
    return answer;
}

/* The key seals the message, and then must get it back. The ordinary key checks that it was sealed as asked. */
static struct answer decrypt(OSSL_LIB_CTX *context, EVP_PKEY *key, OSSL_PARAM *early, OSSL_PARAM *late) {
    struct answer sealed = {.length = sizeof sealed.bytes}, answer = sealed;
    EVP_PKEY_CTX *cipher = EVP_PKEY_CTX_new_from_pkey(context, key, NULL), *copy = NULL;
    EVP_PKEY_CTX *judge = EVP_PKEY_CTX_new_from_pkey(plain, read_key(plain, "rsa", "key"), NULL);
    if (EVP_PKEY_encrypt_init_ex(cipher, early) <= 0 || !set(cipher, late) ||
        EVP_PKEY_encrypt(cipher, sealed.bytes, &sealed.length, message, sizeof message) <= 0 ||
        EVP_PKEY_decrypt_init_ex(judge, early ? early : late) <= 0 ||
        EVP_PKEY_decrypt(judge, answer.bytes, &(size_t){sizeof answer.bytes}, sealed.bytes, sealed.length) <= 0 ||
        !memset(answer.bytes, 0, sizeof answer.bytes) || EVP_PKEY_decrypt_init_ex(cipher, early) <= 0 || !set(cipher, late) ||
        !(copy = EVP_PKEY_CTX_dup(cipher)) || EVP_PKEY_decrypt(copy, NULL, &answer.length, sealed.bytes, sealed.length) <= 0 ||
        EVP_PKEY_decrypt(copy, answer.bytes, &answer.length, sealed.bytes, sealed.length) <= 0)
        answer.length = 0;
    EVP_PKEY_CTX_free(cipher), EVP_PKEY_CTX_free(copy), EVP_PKEY_CTX_free(judge);
    return answer;
}

static bool are_same(struct answer a, struct answer b) { return a.length == b.length && !memcmp(a.bytes, b.bytes, a.length); }

static bool is_honoured(operation *run, const char *name, OSSL_PARAM *params) {
    EVP_PKEY *file = read_key(plain, name, "key"), *kept = read_key(NULL, name, "ref");
    struct answer wanted = run(plain, file, NULL, params);
    return wanted.length && are_same(wanted, run(NULL, kept, params, NULL)) && are_same(wanted, run(NULL, kept, NULL, params));
}

static bool names(const char *word) {
    const char *text;
    bool is_named = false;
    while (ERR_get_error_all(NULL, NULL, NULL, &text, NULL))
        is_named |= strstr(text, "cofferdam") && strstr(text, word);
    return is_named;
}

static bool is_refused(operation *run, const char *name, OSSL_PARAM *params) {
    EVP_PKEY *kept = read_key(NULL, name, "ref");
    return !run(NULL, kept, params, NULL).length && names(params->key) && !run(NULL, kept, NULL, params).length && names(params->key);
}

static void check_operations(void) {
    CHECK(is_honoured(sign, "rsa", LIST()) && is_honoured(sign, "ed25519", LIST()) && is_honoured(derive, "ecdsa", LIST()));
    CHECK(is_honoured(sign, "rsa", LIST(TEXT("pad-mode", "pss"), TEXT("saltlen", "0"), TEXT("mgf1-digest", "SHA512"))));
    CHECK(is_honoured(sign, "rsa", LIST(OSSL_PARAM_int("pad-mode", &(int){RSA_X931_PADDING}))));
    CHECK(is_honoured(sign_digest, "rsa", LIST()) && is_honoured(sign_digest, "rsa", LIST(TEXT("digest", "SHA3-256"))));
    CHECK(is_honoured(derive, "ecdsa", LIST(TEXT("kdf-type", "X963KDF"), TEXT("kdf-digest", "SHA384"), BYTES("kdf-ukm", "both know"),
                                            OSSL_PARAM_size_t("kdf-outlen", &(size_t){100}))));
    CHECK(is_honoured(decrypt, "rsa", LIST()));
    CHECK(is_honoured(decrypt, "rsa", LIST(TEXT("pad-mode", "oaep"), TEXT("digest", "SHA256"), BYTES("oaep-label", "a label"))));

    /* OpenSSL ignores these two before 3.2. */
    bool (*is_right)(operation *, const char *, OSSL_PARAM *) = OpenSSL_version_num() >= 0x30200000 ? is_honoured : is_refused;
    CHECK(is_right(sign, "ecdsa", LIST(OSSL_PARAM_uint("nonce-type", &(unsigned){1}))));
    CHECK(is_right(sign, "ed25519", LIST(TEXT("instance", "Ed25519ctx"), BYTES("context-string", "a purpose"))));

    OSSL_PARAM *unknown = LIST(TEXT("no-such-thing", "1"));
    CHECK(is_refused(sign, "rsa", unknown) && is_refused(sign_digest, "ecdsa", unknown) && is_refused(derive, "ecdsa", unknown));
    CHECK(is_refused(decrypt, "rsa", unknown));
    CHECK(EVP_DigestSignInit_ex(EVP_MD_CTX_new(), NULL, "SHA256", NULL, NULL, read_key(NULL, "ed25519", "ref"), NULL) <= 0);
}

static void check_verifying(const char *name) {
    EVP_PKEY *kept = read_key(NULL, name, "ref");
    struct answer signature = sign(NULL, kept, NULL, NULL);
    for (size_t cut = 0; cut < 2; cut++) {
        EVP_MD_CTX *verifier = EVP_MD_CTX_new();
        CHECK(EVP_DigestVerifyInit_ex(verifier, NULL, NULL, NULL, NULL, kept, NULL) > 0);
        CHECK(EVP_DigestVerify(verifier, signature.bytes, signature.length, message, sizeof message - cut) == !cut);
    }
    EVP_PKEY_CTX *checker = EVP_PKEY_CTX_new(kept, NULL);
    CHECK(EVP_PKEY_check(checker) > 0 && EVP_PKEY_private_check(checker) > 0 && EVP_PKEY_public_check(checker) > 0);
}

static EVP_PKEY *generate(OSSL_LIB_CTX *context, const char *type, OSSL_PARAM *params) {
    EVP_PKEY *key = NULL;
    EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(context, type, NULL);
    return EVP_PKEY_keygen_init(maker) > 0 && set(maker, params) && EVP_PKEY_keygen(maker, &key) > 0 ? key : NULL;
}

/* A key that no handshake has asked for is an ordinary one, even in a server that has read a reference. */
static void check_generating(void) {
    OSSL_PARAM *shape = LIST(TEXT("group", "P-384"), TEXT("encoding", "explicit"));
    /* As in a server that has used its key before it sets up TLS. */
    CHECK(SSL_CTX_new(TLS_server_method()));
    EVP_PKEY *made = generate(NULL, "EC", shape);
    CHECK(made && i2d_PrivateKey(made, NULL) > 0 && i2d_PrivateKey(generate(NULL, "X25519", NULL), NULL) > 0);
    CHECK(i2d_PUBKEY(made, NULL) == i2d_PUBKEY(generate(plain, "EC", shape), NULL));
    CHECK(EVP_PKEY_check(EVP_PKEY_CTX_new(made, NULL)) > 0);
    CHECK(sign(NULL, made, NULL, NULL).length && EVP_PKEY_set_int_param(made, "use-cofactor-flag", 1));
    CHECK(!EVP_PKEY_set_int_param(read_key(NULL, "ecdsa", "ref"), "use-cofactor-flag", 1) && names("use-cofactor-flag"));

    OSSL_PARAM *seed = LIST(BYTES("dhkem-ikm", "thirty-two bytes to derive it from"));
    if (OpenSSL_version_num() >= 0x30200000)
        CHECK(EVP_PKEY_eq(generate(NULL, "X25519", seed), generate(plain, "X25519", seed)) == 1);
}

/* Under this configuration, the provider also gets the EC keys that a program builds by itself. */
static void check_hosts_own_key(void) {
    OSSL_PARAM *own, *others;
    CHECK(EVP_PKEY_todata(read_key(plain, "ecdsa", "key"), EVP_PKEY_KEYPAIR, &own) && EVP_PKEY_todata(peer, EVP_PKEY_KEYPAIR, &others));
    for (int is_mixed = 0; is_mixed < 2; is_mixed++) {
        EVP_PKEY *key = NULL;
        EVP_PKEY_CTX *maker = EVP_PKEY_CTX_new_from_name(NULL, "EC", NULL);
        OSSL_PARAM *parts = OSSL_PARAM_merge(own, LIST(*OSSL_PARAM_locate(is_mixed ? others : own, "priv")));
        CHECK(EVP_PKEY_fromdata_init(maker) > 0 && EVP_PKEY_fromdata(maker, &key, EVP_PKEY_KEYPAIR, parts) > 0);
        CHECK((EVP_PKEY_check(EVP_PKEY_CTX_new(key, NULL)) > 0) == !is_mixed);
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 2 && (plain = OSSL_LIB_CTX_new()));
    folder = argv[1], peer = read_key(plain, "peer", "key");
    check_operations();
    check_verifying("rsa"), check_verifying("ecdsa"), check_verifying("ed25519");
    check_generating();
    check_hosts_own_key();
    return 0;
}
