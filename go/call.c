#include "call.h"

static cofferdam_status attempt(call_frame *frame, cofferdam_value *values, size_t *passed) {
    cofferdam_status status;
    if (frame->timeout != frame->current_timeout) {
        if ((status = cofferdam_domain_set_timeout(frame->domain, frame->timeout)))
            return status;
        frame->current_timeout = frame->timeout;
    }
    for (; *passed < frame->count; ++*passed) {
        const argument *given = &frame->arguments[*passed];
        cofferdam_value *value = &values[*passed];
        *value = (cofferdam_value){.kind = given->kind, .ptr = {given->word, given->origin}};
        if (given->copy && (status = cofferdam_copy_in(frame->domain, (void *)given->data, given->size, &value->ptr)))
            return status;
    }
    cofferdam_value result = {0};
    if ((status = cofferdam_call(frame->domain, &frame->function, values, frame->count, &result)))
        return status;
    frame->result = (argument){.kind = result.kind, .word = result.ptr.address, .origin = result.ptr.origin};
    for (size_t index = 0; index < frame->count && !status; index++) {
        const argument *given = &frame->arguments[index];
        if (given->copy == COPY_IN_AND_BACK && given->size)
            status = cofferdam_read(frame->domain, values[index].ptr, (void *)given->data, given->size);
    }
    return status;
}

static cofferdam_status keep(call_frame *frame, cofferdam_status status) {
    if (status && cofferdam_failure_keep(&frame->failure))
        frame->failure = NULL;
    return status;
}

cofferdam_status cofferdam_go_call(uintptr_t address) {
    call_frame *frame = (call_frame *)address;
    cofferdam_value values[MAX_ARGUMENTS];
    size_t passed = 0;
    cofferdam_status status = keep(frame, attempt(frame, values, &passed));
    for (size_t index = 0; index < passed; index++) {
        if (frame->arguments[index].copy) {
            /* After a rollback the copy has gone already. Otherwise this can find the heap damaged. */
            cofferdam_status freed = cofferdam_free(frame->domain, values[index].ptr);
            status = status ? status : keep(frame, freed);
        }
    }
    return status;
}
