/*
 * Safe regions: memory that only marked accesses can reach. See docs/safe-regions.md.
 *
 *   clang program.c $(pkg-config --cflags --libs cofferdam-safe-regions)
 *
 * The protection comes from the plug-in that those flags load.
 */
#ifndef COFFERDAM_SAFE_REGIONS_H
#define COFFERDAM_SAFE_REGIONS_H

#include <stddef.h>

/* Makes a global or static variable a safe region. Put it on each `extern` declaration too. */
#define COFFERDAM_SAFE_GLOBAL __attribute__((section("cofferdam_safe")))

/*
 * Marks accesses that may reach safe regions: those in a function's own body, or those through a
 * pointer variable, parameter or field.
 */
#define COFFERDAM_SAFE_ACCESS __attribute__((annotate("cofferdam.safe")))

#ifdef __cplusplus
extern "C" {
#endif

/* A safe region of zeros, of up to 4 GiB, aligned as by malloc. NULL and ENOMEM if there is no room. */
void *cofferdam_safe_alloc(size_t size);

/* Wipes and frees a region. Does nothing for NULL, and aborts for anything else but a live region. */
void cofferdam_safe_free(void *region);

#ifdef __cplusplus
}
#endif

#endif
