/* The decoder, which reads a reference to a key in place of the key. */
#include "provider.h"

#include <limits.h>
#include <openssl/core_object.h>
#include <stdio.h>

OSSL_FUNC_BIO_gets_fn *read_line;

#define KEY "cofferdam key:"
#define PASSPHRASE "cofferdam passphrase:"
#define MAX_LINE (PATH_MAX + 64)

/* Two paths. The second is empty unless a line before the key's has given it. */
struct reference {
    char key[MAX_LINE], passphrase[MAX_LINE];
};

/* Copies the path from "LABEL PATH", however an editor has saved that. */
static bool take_path(const char *line, const char *label, char *path) {
    static const char blank[] = " \t\r\n";
    line += strncmp(line, "\xef\xbb\xbf", 3) ? 0 : 3;
    line += strspn(line, blank);
    if (strncmp(line, label, strlen(label)))
        return false;
    line += strlen(label), line += strspn(line, blank);
    size_t length = strcspn(line, "\r\n");
    while (length && strchr(blank, line[length - 1]))
        length--;
    memcpy(path, line, length), path[length] = 0;
    return true;
}

/*
 * Like PEM's decoder, this skips other text and reads one object. It stops where a PEM block begins, so
 * that the caller gets a file's certificates, keys and references in their order.
 */
static bool find_reference(OSSL_CORE_BIO *source, struct reference *reference) {
    char line[MAX_LINE];
    bool is_found = false;
    reference->passphrase[0] = 0;
    while (!is_found && read_line(source, line, sizeof line) > 0 && !strstr(line, "-----BEGIN "))
        is_found = !take_path(line, PASSPHRASE, reference->passphrase) && take_path(line, KEY, reference->key);
    /* It may have been an ordinary key in DER. */
    OPENSSL_cleanse(line, sizeof line);
    return is_found;
}

/* OpenSSL looks for keys only in what it takes for DER, so a reference is first passed off as that. */
static int recognise(void *decoder, OSSL_CORE_BIO *source, int selection, OSSL_CALLBACK *deliver, void *context) {
    (void)decoder, (void)selection;
    struct reference reference;
    char text[sizeof reference + sizeof PASSPHRASE KEY "\n\n"];
    if (!find_reference(source, &reference))
        return 1;
    int length = snprintf(text, sizeof text, PASSPHRASE "%s\n" KEY "%s\n", reference.passphrase, reference.key);
    return deliver((OSSL_PARAM[]){
        OSSL_PARAM_int(OSSL_OBJECT_PARAM_TYPE, &(int){OSSL_OBJECT_PKEY}),
        OSSL_PARAM_construct_utf8_string(OSSL_OBJECT_PARAM_DATA_STRUCTURE, STRUCTURE, 0),
        OSSL_PARAM_octet_string(OSSL_OBJECT_PARAM_DATA, text, (size_t)length),
        OSSL_PARAM_END,
    }, context);
}

static int decode(void *decoder, OSSL_CORE_BIO *source, int selection, OSSL_CALLBACK *deliver, void *context,
                  OSSL_PASSPHRASE_CALLBACK *prompt, void *prompt_context) {
    (void)decoder, (void)selection;
    struct reference reference;
    if (!find_reference(source, &reference))
        return 1;
    struct key *key = read_key(reference.key, *reference.passphrase ? reference.passphrase : NULL, prompt, prompt_context);
    if (!key)
        return 0;
    int is_delivered = deliver((OSSL_PARAM[]){
        OSSL_PARAM_int(OSSL_OBJECT_PARAM_TYPE, &(int){OSSL_OBJECT_PKEY}),
        OSSL_PARAM_construct_utf8_string(OSSL_OBJECT_PARAM_DATA_TYPE, (char *)key->type, 0),
        OSSL_PARAM_octet_string(OSSL_OBJECT_PARAM_REFERENCE, &key, sizeof key),
        OSSL_PARAM_END,
    }, context);
    free_key(key);
    return is_delivered;
}

static void *itself(void *provider) { return provider; }
static void do_nothing(void) {}

static int decodes(void *provider, int selection) {
    return (void)provider, !selection || selection & OSSL_KEYMGMT_SELECT_PRIVATE_KEY;
}

const OSSL_DISPATCH texts[] = {
    ENTRY(DECODER_NEWCTX, itself), ENTRY(DECODER_FREECTX, do_nothing), ENTRY(DECODER_DECODE, recognise), {0}};

const OSSL_DISPATCH references[] = {
    ENTRY(DECODER_NEWCTX, itself), ENTRY(DECODER_FREECTX, do_nothing), ENTRY(DECODER_DOES_SELECTION, decodes),
    ENTRY(DECODER_DECODE, decode), {0},
};
