/*
 * Code that was not recompiled keeps all its variables on the safe stack, and may pass their
 * addresses to a callback. So the callback may write to such a frame, but not to its return address.
 */
#include <string.h>
#include <unwind.h>

#include "runtime.h"

struct search {
    uintptr_t start, end;
    /* The frame that was seen last, whose top is the next one's bottom. */
    uintptr_t bottom;
    bool is_foreign;
    bool is_allowed;
};

static bool is_foreign(uintptr_t function) {
    uint64_t tag = SAFE_FRAME_TAG;
    return function && memcmp((char *)function - sizeof tag, &tag, sizeof tag);
}

static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *argument) {
    struct search *search = argument;
    uintptr_t top = _Unwind_GetCFA(frame);
    /* A signal handler's frames may be on another stack. */
    if (is_within(search->bottom, STACKS, top) && top < HEAP && is_within(search->start, search->bottom, top)) {
        search->is_allowed = search->is_foreign && search->end <= top - sizeof(void *);
        return _URC_NORMAL_STOP;
    }
    search->bottom = top;
    search->is_foreign = is_foreign(_Unwind_GetRegionStart(frame));
    return _URC_NO_REASON;
}

/* Under SafeStack, each unmarked access that overlaps the zone comes here. */
EXPORT __attribute__((preserve_most)) void __cofferdam_check_stack(uintptr_t start, size_t size, bool writes) {
    bool is_on_stack = is_within(start, STACKS, HEAP) && size <= HEAP - start;
    if (!writes) {
        /* Variable arguments are on the safe stack. */
        if (!is_on_stack)
            __cofferdam_stop_read(start);
        return;
    }
    struct search search = {.start = start, .end = start + size};
    uintptr_t own_top = (uintptr_t)__builtin_frame_address(0) + 2 * sizeof(void *);
    if (is_on_stack && !(is_within(own_top, STACKS, HEAP) && start < own_top))
        _Unwind_Backtrace(visit_frame, &search);
    if (!search.is_allowed)
        __cofferdam_stop_write(start);
}
