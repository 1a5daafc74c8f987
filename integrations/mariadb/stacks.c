/*
 * The stacks lie side by side in one reservation, each above a guard, so an address names its stack.
 * A thread waits, handles signals and calls Cofferdam on the ordinary stack that glibc gave it.
 */
#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "stacks.h"

#define PAGE 4096
#define GUARD (64 << 10)
#define SIGNAL_BYTES (96 << 10)
#define WAITING_BYTES (64 << 10)
/* Above the largest max_connections, with the thread cache full. */
#define MOST_STACKS (1 << 17)

THREAD_LOCAL struct stack *own_stack;
struct stack *stacks;
_Atomic size_t stack_count;

static THREAD_LOCAL char *waiting_top, *lowest_in_use;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct stack *free_stacks;
static char *reservation;
static size_t stride;

struct stack *stack_at(const void *address) {
    size_t count = stack_count, offset = (uintptr_t)address - (uintptr_t)reservation;
    return count && offset < count * stride && offset % stride >= GUARD ? &stacks[offset / stride] : NULL;
}

static void *reserve(void *place, size_t size, int protection) {
    return mmap(place, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (place ? MAP_FIXED : 0), -1, 0);
}

/* All have the size of the first, as thread_stack cannot change. The caller holds the lock. */
static struct stack *unused_stack(size_t size) {
    if (!reservation) {
        stride = GUARD + ((size + PAGE - 1) & -PAGE);
        reservation = reserve(NULL, MOST_STACKS * stride, PROT_NONE);
        stacks = reserve(NULL, MOST_STACKS * sizeof *stacks, PROT_READ | PROT_WRITE);
        if (reservation == MAP_FAILED || stacks == MAP_FAILED)
            stop("cannot reserve addresses for the connections' stacks: raise `ulimit -v`, or lower thread_stack");
    }
    struct stack *stack = free_stacks;
    if (stack)
        return free_stacks = stack->next_free, stack;
    if (stack_count == MOST_STACKS)
        return NULL;
    stack = &stacks[stack_count];
    stack->pages = (cofferdam_span){reservation + stack_count * stride + GUARD, stride - GUARD};
    stack_count++;
    return stack;
}

static void give_back(struct stack *stack) {
    stack->is_alive = false;
    while (stack->visitors)
        usleep(1000);
    /* Freeing the vault opens its pages to all, so they are emptied first. The server may have locked them. */
    munlock(stack->pages.data, stack->pages.size);
    if (madvise(stack->pages.data, stack->pages.size, MADV_DONTNEED))
        stop("cannot empty a connection's stack: turn memlock off");
    cofferdam_vault_free(stack->vault);
    stack->vault = NULL;
    mprotect(stack->pages.data, stack->pages.size, PROT_NONE);
    NEXT(pthread_mutex_lock)(&lock);
    stack->next_free = free_stacks, free_stacks = stack;
    pthread_mutex_unlock(&lock);
}

static struct stack *new_stack(size_t size) {
    NEXT(pthread_mutex_lock)(&lock);
    struct stack *stack = unused_stack(size);
    pthread_mutex_unlock(&lock);
    if (!stack)
        return NULL;
    stack->is_alive = !mprotect(stack->pages.data, stack->pages.size, PROT_READ | PROT_WRITE) &&
        !cofferdam_vault_adopt("a connection's stack", stack->pages, COFFERDAM_READ_WRITE, "keys", COFFERDAM_ALLOW_SWAP, &stack->vault);
    /* The kernel would walk a locked stack again each time that it gets a key. Its data can swap anyway. */
    munlock(stack->pages.data, stack->pages.size);
    return stack->is_alive ? stack : (give_back(stack), NULL);
}

bool begin_visit(struct stack *stack) {
    stack->visitors++;
    if (!stack->is_alive) {
        stack->visitors--;
        return false;
    }
    /* Every key's holder could be waiting here for a second one. */
    while (!try_open(stack->vault))
        step_aside();
    return true;
}

void end_visit(struct stack *stack) {
    must(cofferdam_vault_close(stack->vault));
    stack->visitors--;
}

/* Calls body(context) with the stack pointer at `top`. Backtraces pass through it. */
void call_on(void *context, void (*body)(void *), void *top);
__asm__(".pushsection .text\n"
        ".globl call_on\n.hidden call_on\n.type call_on, @function\n"
        "call_on: .cfi_startproc\n"
        "push %rbp\n.cfi_def_cfa_offset 16\n.cfi_offset %rbp, -16\n"
        "mov %rsp, %rbp\n.cfi_def_cfa_register %rbp\n"
        "mov %rdx, %rsp\n"
        "call *%rsi\n"
        "leave\n.cfi_def_cfa %rsp, 8\n"
        "ret\n.cfi_endproc\n"
        ".popsection");

static THREAD_LOCAL void (*waiting)(void *);

static void wait_closed(void *context) {
    close_own_stack();
    waiting(context);
    int error = errno;
    open_own_stack();
    errno = error;
}

void without_stack(void (*wait)(void *), void *context) {
    /* This frame and call_on's take far less than the margin. */
    waiting = wait, lowest_in_use = (char *)__builtin_frame_address(0) - 256;
    call_on(context, wait_closed, waiting_top);
}

void wipe_unused_stack(void) {
    char *bottom = own_stack->pages.data, *last_page = (char *)((uintptr_t)lowest_in_use & -PAGE);
    open_own_stack();
    char *from = madvise(bottom, last_page - bottom, MADV_DONTNEED) ? bottom : last_page;
    explicit_bzero(from, lowest_in_use - from);
    close_own_stack();
}

struct start {
    struct stack *stack;
    void *(*body)(void *);
    void *value; /* its argument, and then its result */
};

static void run_body(void *context) {
    struct start *start = context;
    start->value = start->body(start->value);
}

static void *protected_main(void *context) {
    struct start start = *(struct start *)context;
    free(context);
    char for_signals[SIGNAL_BYTES] __attribute__((aligned(16)));
    char for_waiting[WAITING_BYTES] __attribute__((aligned(16)));
    waiting_top = for_waiting + sizeof for_waiting;
    if (sigaltstack(&(stack_t){.ss_sp = for_signals, .ss_size = sizeof for_signals}, NULL))
        stop("cannot give a connection's thread a stack for signals");

    own_stack = start.stack, own_stack->thread = gettid();
    open_own_stack();
    call_on(&start, run_body, (char *)own_stack->pages.data + own_stack->pages.size);
    close_own_stack();
    own_stack = NULL;
    give_back(start.stack);
    sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
    return start.value;
}

int start_protected(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument) {
    pthread_attr_t own;
    size_t size;
    int state, error = EAGAIN;
    pthread_attr_init(&own);
    pthread_attr_getstacksize(attributes ? attributes : &own, &size);
    pthread_attr_getdetachstate(attributes ? attributes : &own, &state);
    /* The rest is for thread-local variables and their destructors. */
    pthread_attr_setstacksize(&own, SIGNAL_BYTES + WAITING_BYTES + size);
    pthread_attr_setdetachstate(&own, state);

    struct start *start = malloc(sizeof *start);
    struct stack *stack = start ? new_stack(size) : NULL;
    if (stack) {
        *start = (struct start){stack, body, argument};
        if ((error = NEXT(pthread_create)(thread, &own, protected_main, start)))
            give_back(stack);
    }
    if (error)
        free(start);
    pthread_attr_destroy(&own);
    return error;
}

/* MariaDB measures its depth from the top of what this gives. */
EXPORT int pthread_getattr_np(pthread_t thread, pthread_attr_t *attributes) {
    int error = NEXT(pthread_getattr_np)(thread, attributes);
    if (!error && own_stack && pthread_equal(thread, pthread_self()))
        pthread_attr_setstack(attributes, own_stack->pages.data, own_stack->pages.size);
    return error;
}
