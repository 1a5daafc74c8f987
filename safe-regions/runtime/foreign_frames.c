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

static __attribute__((noinline)) bool may_write(uintptr_t start, size_t size) {
    struct search search = {.start = start, .end = start + size};
    _Unwind_Backtrace(visit_frame, &search);
    return search.is_allowed;
}

/* What a check leaves on the stack. */
struct request {
    uintptr_t return_address, rax, start, size, writes;
    char red_zone[128];
};

/* The compiler does not know that a check makes a call, so this keeps the vector registers. */
static __attribute__((used, target("no-sse"))) void check_stack(const struct request *request) {
    uintptr_t start = request->start, callers_bottom = (uintptr_t)(request + 1);
    bool is_on_stack = is_within(start, STACKS, HEAP) && request->size <= HEAP - start;
    if (!request->writes) {
        /* Variable arguments are on the safe stack. */
        if (!is_on_stack)
            stop_access(start, false);
        return;
    }
    if (!is_on_stack || (is_within(callers_bottom, STACKS, HEAP) && start < callers_bottom))
        stop_access(start, true);

    /* The parts from x87's to AVX-512's, and where their header lies. */
    enum { PARTS = 0xe7, WORDS = 2688 / 8, HEADER = 512 / 8 };
    _Alignas(64) volatile uint64_t state[WORDS];
    for (int index = 0; index < 8; index++)
        state[HEADER + index] = 0;
    if (settings.has_xsave)
        __asm__ volatile("xsave64 %0" : "+m"(state) : "a"(PARTS), "d"(0));
    else
        __asm__ volatile("fxsave64 %0" : "+m"(state));
    if (!may_write(start, request->size))
        stop_access(start, true);
    if (settings.has_xsave)
        __asm__ volatile("xrstor64 %0" : : "m"(state), "a"(PARTS), "d"(0));
    else
        __asm__ volatile("fxrstor64 %0" : : "m"(state));
}

_Static_assert(sizeof(struct request) == 168, "the assembly has this size");

/* Under SafeStack, each unmarked access that overlaps the zone jumps here. */
EXPORT __attribute__((naked)) void __cofferdam_check_stack(void) {
    __asm__(".cfi_def_cfa_offset 168; .cfi_offset %rip, -168\n"
            "push %rbp; .cfi_def_cfa_offset 176; .cfi_offset %rbp, -176\n"
            "mov %rsp, %rbp; .cfi_def_cfa_register %rbp\n"
            ".irp name, rcx, rdx, rsi, rdi, r8, r9, r10, r11\n push %\\name\n .endr\n"
            "lea 8(%rbp), %rdi; and $-16, %rsp; call check_stack; lea -64(%rbp), %rsp\n"
            ".irp name, r11, r10, r9, r8, rdi, rsi, rdx, rcx\n pop %\\name\n .endr\n"
            "pop %rbp; .cfi_def_cfa %rsp, 168; .cfi_restore %rbp\n"
            "mov 8(%rsp), %rax; ret $160");
}
