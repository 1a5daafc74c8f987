// Has libxml2 parse a document. The library is linked, or else is loaded by each call.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static char *text;
static int length;

uint64_t make_document(uint64_t elements) {
    text = malloc(64 * elements + 64);
    length = sprintf(text, "<list>");
    for (unsigned index = 0; index < elements; index++)
        length += sprintf(text + length, "<item id=\"%u\">value %u</item>", index, index * 7);
    return length += sprintf(text + length, "</list>");
}

// Returns the number of elements.
uint64_t parse(uint64_t unused) {
    (void)unused;
    void *library = dlopen("libxml2.so.2", RTLD_NOW);
    if (!library) abort();
    void *(*read_memory)(const char *, int, const char *, const char *, int) = dlsym(library, "xmlReadMemory");
    void *(*root_of)(void *) = dlsym(library, "xmlDocGetRootElement");
    unsigned long (*count_children)(void *) = dlsym(library, "xmlChildElementCount");
    void (*free_document)(void *) = dlsym(library, "xmlFreeDoc");
    void *document = read_memory(text, length, NULL, NULL, 0);
    uint64_t count = count_children(root_of(document));
    free_document(document);
    return count;
}
