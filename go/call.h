/* A whole call in one C function, since each crossing from Go costs more than the call itself. */
#include <cofferdam.h>

enum { MAX_ARGUMENTS = 32 };

typedef enum { NO_COPY, COPY_IN, COPY_IN_AND_BACK } copying;

/* A number or a pointer in `word` and `origin`, or `size` bytes of Go's, of which the guest gets a copy. */
typedef struct {
    copying copy;
    cofferdam_kind kind;
    uint64_t word, origin;
    uintptr_t data; /* pinned for the call. As a pointer, Go's collector would follow it afterwards */
    size_t size;
} argument;

typedef struct {
    cofferdam_domain *domain;
    cofferdam_function function;
    size_t count;
    /* The domain is given `timeout` whenever that differs from the one that it has. */
    double timeout, current_timeout;
    /* A failure is kept here, because the goroutine may move to another thread before it reads it. */
    cofferdam_failure *failure;
    argument result, arguments[MAX_ARGUMENTS];
} call_frame;

/* Takes a call_frame's address. Given a pointer, cgo would search it for Go's own at each call. */
cofferdam_status cofferdam_go_call(uintptr_t address);
