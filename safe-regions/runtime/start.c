/* Starting the runtime, and stopping the process. */
#include <cpuid.h>
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

struct settings settings;

void die(const char *format, ...) {
    char line[512] = "cofferdam: ";
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, sizeof line - length - 1, format, arguments);
    va_end(arguments);
    strcat(line, "\n");
    (void)!write(STDERR_FILENO, line, strlen(line));
    abort();
}

__attribute__((used, force_align_arg_pointer)) void stop_access(uintptr_t address, bool writes) {
    const char *access = writes ? "write" : "read";
    if (is_within(address, STACKS, HEAP))
        die("stopped a %s to a safe stack, at %#lx. If a library passed that address, build it with "
            "the same flags",
            access, address);
    if (is_within(address, MIRROR, MIRROR_END))
        die("stopped a %s of the shadow stack, near %#lx", access, address);
    die("stopped an unmarked %s of a safe region, near %#lx. If it is meant, mark its function or "
        "its pointer with COFFERDAM_SAFE_ACCESS",
        access, address);
}

/* A check jumps here, with its own address pushed beneath the red zone. */
#define STOP(writes) __asm__(".cfi_def_cfa_offset 136; .cfi_offset %rip, -136; mov $" #writes ", %esi; call stop_access; ud2")
EXPORT __attribute__((naked)) void __cofferdam_stop_read(void) { STOP(0); }
EXPORT __attribute__((naked)) void __cofferdam_stop_write(void) { STOP(1); }

EXPORT void __cofferdam_stop_return(void) {
    die("shadow stack: the function at %p has a changed return address or frame pointer",
        __builtin_return_address(0));
}

void protect(uintptr_t start, size_t size, int rights) {
    if (mprotect((void *)start, size, rights))
        die("cannot change the rights of safe regions (%m): check ulimit -d, vm.max_map_count, and "
            "that vm.overcommit_memory is not 2");
}

char *reserve(uintptr_t start, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start ? MAP_FIXED_NOREPLACE : 0);
    char *pages = mmap((void *)start, size, PROT_NONE, flags, -1, 0);
    if (pages == MAP_FAILED || (start && (uintptr_t)pages != start))
        die("cannot reserve %zu GiB of address space for safe regions (%m): lift ulimit -v, and run "
            "outside sanitizers and domains",
            size / GIB);
    madvise(pages, size, MADV_DONTDUMP);
    madvise(pages, size, MADV_NOHUGEPAGE);
    return pages;
}

/* Linux gives out the lowest free key, so this takes keys until it has the right one. */
static bool take_key(void) {
    int others[PROTECTION_KEY], count = 0, key;
    while ((key = pkey_alloc(0, PKEY_DISABLE_ACCESS)) >= 0 && key < PROTECTION_KEY)
        others[count++] = key;
    while (count)
        pkey_free(others[--count]);
    return key == PROTECTION_KEY;
}

static void start(enum technique technique) {
    reserve(ZONE, ZONE_END - ZONE);
    settings.technique = technique;
    unsigned eax, ebx, ecx, edx;
    settings.has_xsave = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_OSXSAVE;
    settings.has_key = (technique == KEYS || technique == CIPHER) && take_key();
    if (technique == CIPHER)
        start_cipher();
    else if (technique == KEYS && !settings.has_key)
        die("this CPU has no protection key to spare: build with -mllvm -cofferdam-technique=mask");
    pthread_atfork(lock, unlock, unlock);
}

/* Under pages and cipher, a part of the zone stays inaccessible until it is opened. */
static void enable(uintptr_t part, size_t size) {
    if (settings.technique < KEYS)
        protect(part, size, PROT_READ | PROT_WRITE);
    else if (settings.technique == KEYS && pkey_mprotect((void *)part, size, PROT_READ | PROT_WRITE, PROTECTION_KEY))
        die("cannot give safe regions their protection key (%m): check ulimit -d and vm.overcommit_memory");
}

/* Each instrumented module calls this first. */
EXPORT void __cofferdam_start(enum technique technique, unsigned uses) {
    static const char *const names[] = {
        [MASK_BOTH] = "mask", [MASK_WRITES] = "mask-writes", [MASK_READS] = "mask-reads",
        [KEYS] = "keys",      [PAGES] = "pages",             [CIPHER] = "cipher",
    };
    int saved_errno = errno;
    lock();
    bool is_first = !settings.technique;
    unsigned added = uses & ~settings.uses;
    if (!is_first && technique != settings.technique)
        die("one file was built for the technique %s, and another for %s: give all the same "
            "-cofferdam-technique",
            names[settings.technique], names[technique]);
    if (is_first || added) {
        protect((uintptr_t)&settings, PAGE, PROT_READ | PROT_WRITE);
        settings.uses |= uses;
        if (is_first)
            start(technique);
        protect((uintptr_t)&settings, PAGE, PROT_READ);
    }
    if (is_first) {
        enable(HEAP, HEAP_SIZE);
        start_heap();
    }
    if (added & USES_SHADOW_STACK)
        enable(MIRROR, MIRROR_SIZE);
    if (settings.uses & USES_SAFE_STACK && settings.uses & USES_ORDINARY_STACK)
        die("only some files were built with -fsanitize=safe-stack: give it to all that use the plug-in");
    if (added & USES_SAFE_STACK)
        start_safe_stack();
    unlock();
    errno = saved_errno;
}

void start_if_needed(void) {
    if (!settings.technique)
        __cofferdam_start(MASK_BOTH, 0);
}

/* The pass defines this beside main. This library's constructor is linked to run before all others. */
EXPORT __attribute__((weak)) void __cofferdam_start_program(void);

__attribute__((constructor)) static void start_program(void) {
    if (__cofferdam_start_program)
        __cofferdam_start_program();
}

EXPORT void __cofferdam_run_each(void (**first)(void), void (**end)(void)) {
    for (; first != end; first++)
        (*first)();
}
