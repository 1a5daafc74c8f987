/* Loads libraries after the checkpoint. */

#include <dlfcn.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

typedef long (*Checksum)(long, const char *, unsigned);

/* The CRC of "hello" by zlib, which is loaded after `gap` bytes of other mappings. */
long checksum_late(size_t gap) {
    if (gap) mmap(NULL, gap, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return ((Checksum)dlsym(dlopen("libz.so.1", RTLD_NOW), "crc32"))(0, "hello", 5);
}

/* Likewise, once zlib's function has been overwritten with `mov eax, 7; ret`. */
long checksum_patched(void) {
    static const unsigned char seven[] = {0xb8, 7, 0, 0, 0, 0xc3};
    checksum_late(0);
    volatile unsigned char *code = dlsym(dlopen("libz.so.1", RTLD_NOW), "crc32");
    mprotect((void *)((uintptr_t)code & ~4095ul), 8192, PROT_READ | PROT_WRITE | PROT_EXEC);
    for (size_t at = 0; at < sizeof seven; at++) code[at] = seven[at];
    return checksum_late(0);
}

void *find_late(const char *library, const char *name) {
    return dlsym(dlopen(library, RTLD_NOW), name);
}

int call_address(int (*function)(void)) {
    return 1 + function();
}
