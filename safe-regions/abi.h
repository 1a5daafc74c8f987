/* What the pass and the runtime agree on. */
#ifndef COFFERDAM_SAFE_REGIONS_ABI_H
#define COFFERDAM_SAFE_REGIONS_ABI_H

#include <stdint.h>

#define GIB (UINT64_C(1) << 30)

/*
 * All that is protected lies in the zone. Its place is a constant, which no write can change, and
 * is below wherever Linux puts stacks, libraries and position-independent programs.
 *
 *   ZONE    STACKS        HEAP           MIRROR         MIRROR_END  ZONE_END
 *   │ guard │ safe stacks │ safe regions │ shadow stack │ guard     │
 */
#define GUARD_SIZE (256 * GIB)
#define ZONE (64 * GIB)
#define STACKS (ZONE + GUARD_SIZE)
#define HEAP (STACKS + 448 * GIB)
#define HEAP_SIZE (248 * GIB)
#define MIRROR (HEAP + HEAP_SIZE)
#define MIRROR_SIZE (MIRROR_PERIOD + 8 * GIB)
#define MIRROR_END (MIRROR + MIRROR_SIZE)
#define ZONE_END (MIRROR_END + GUARD_SIZE)

/*
 * The copy of the word at A is at MIRROR_BASE + A % MIRROR_PERIOD. A CPU's first cache confuses two
 * addresses with the same low bits, so the base is not round.
 */
#define MIRROR_PERIOD (4096 * GIB)
#define MIRROR_BASE (MIRROR + (1 << 27) + PAGE / 2)

/* The word that a switch with no access of its own reads. */
#define PROBE HEAP

#define PAGE 4096

/* A fixed protection key keeps loads out of a switch. Others allocate from the lowest. */
#define PROTECTION_KEY 15
#define PKRU_CLOSED (UINT32_C(1) << (2 * PROTECTION_KEY))
#define PKRU_BITS (UINT32_C(3) << (2 * PROTECTION_KEY))

/* The 8 bytes before each function whose frame holds only what SafeStack has proved safe. */
#define SAFE_FRAME_TAG UINT64_C(0x6b63617473666173)

enum technique { MASK_BOTH = 1, MASK_WRITES, MASK_READS, KEYS, PAGES, CIPHER };

/* What a module tells the runtime about its functions. */
enum { USES_SHADOW_STACK = 1, USES_SAFE_STACK = 2, USES_ORDINARY_STACK = 4 };

#endif
