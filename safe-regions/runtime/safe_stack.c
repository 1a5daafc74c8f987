/*
 * A runtime for clang's SafeStack that runs each thread on a stack in the zone. The stack that Linux
 * or glibc made stays where it is, since the arguments or the thread-local variables are on it.
 */
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <threads.h>
#include <unistd.h>

#include "runtime.h"

#define STACK_GUARD (UINT64_C(1) << 20)
#define MAX_MAIN_STACK (4 * GIB)

/* The definition that this library hides. */
#define NEXT(function) ((__typeof__(&function))dlsym(RTLD_NEXT, #function))

EXPORT _Thread_local void *__safestack_unsafe_stack_ptr;

/* A safe stack and its unsafe one. This lies at the top of the safe stack. */
struct __attribute__((aligned(16))) stacks {
    struct stacks *next_retired;
    size_t size;
    char *unsafe_top;
    /* The thread that has retired these, and may still be running on them. */
    pid_t last_user;
    void *(*function)(void *);
    int (*c11_function)(void *);
    void *argument;
};

static struct registry {
    size_t used;
    struct stacks *retired, *main;
} *const registry = (void *)STACKS;

static bool is_too_late;

/* Calls function(stacks) on the safe stack. Unwinding ends here, and nothing returns. */
__attribute__((naked, noreturn)) static void run_on(__attribute__((unused)) struct stacks *stacks,
                                                    __attribute__((unused)) void function(struct stacks *)) {
    __asm__(".cfi_undefined %rip; mov %rdi, %rsp; xor %ebp, %ebp; call *%rsi; ud2");
}

static struct stacks *reuse(size_t size) {
    for (struct stacks **link = &registry->retired; *link; link = &(*link)->next_retired) {
        struct stacks *stacks = *link;
        if (stacks->size == size && (!stacks->last_user || tgkill(getpid(), stacks->last_user, 0))) {
            *link = stacks->next_retired;
            return stacks;
        }
    }
    return NULL;
}

static struct stacks *make(size_t size) {
    size_t whole = STACK_GUARD + size + STACK_GUARD;
    if (size > HEAP - STACKS || registry->used + whole > HEAP - STACKS - PAGE)
        return NULL;
    char *safe = (char *)STACKS + PAGE + registry->used + STACK_GUARD;
    char *unsafe = mmap(NULL, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (unsafe == MAP_FAILED)
        return NULL;
    if (mprotect(unsafe + STACK_GUARD, size, PROT_READ | PROT_WRITE) || mprotect(safe, size, PROT_READ | PROT_WRITE)) {
        munmap(unsafe, whole);
        return NULL;
    }
    madvise(safe, size, MADV_DODUMP);
    registry->used += STACK_GUARD + size;
    struct stacks *stacks = (struct stacks *)(safe + size) - 1;
    *stacks = (struct stacks){.size = size, .unsafe_top = unsafe + STACK_GUARD + size};
    return stacks;
}

/* Sizes are powers of two, so that a retired stack is likely to fit a later thread. */
static struct stacks *take(size_t least) {
    size_t size = 16 * PAGE;
    while (size < least && size <= HEAP - STACKS)
        size *= 2;
    int saved_errno = errno;
    lock();
    struct stacks *stacks = reuse(size);
    stacks = stacks ? stacks : make(size);
    unlock();
    errno = saved_errno;
    return stacks;
}

static void retire(struct stacks *stacks, pid_t last_user) {
    lock();
    stacks->last_user = last_user;
    stacks->next_retired = registry->retired;
    registry->retired = stacks;
    unlock();
}

void start_safe_stack(void) {
    /* In a program that does not link this library, nothing calls its __libc_start_main. */
    Dl_info ours, first;
    dladdr((void *)start_safe_stack, &ours);
    dladdr(dlsym(RTLD_DEFAULT, "__libc_start_main"), &first);
    if (is_too_late || ours.dli_fbase != first.dli_fbase)
        die("the program has started on an ordinary stack: build its main with the plug-in and "
            "-fsanitize=safe-stack");
    struct rlimit limit;
    getrlimit(RLIMIT_STACK, &limit);
    protect(STACKS, PAGE, PROT_READ | PROT_WRITE);
    if (!(registry->main = take(limit.rlim_cur < MAX_MAIN_STACK ? limit.rlim_cur : MAX_MAIN_STACK)))
        die("cannot map a safe stack: lower ulimit -s");
    __safestack_unsafe_stack_ptr = registry->main->unsafe_top;
}

/* ---- The main thread */

typedef int start_main(void *main, int argc, char **argv, void *init, void *fini, void *loader_fini, void *stack_end);
EXPORT start_main __libc_start_main;

struct main_call {
    start_main *real;
    void *main, *init, *fini, *loader_fini, *stack_end;
    int argc;
    char **argv;
};

static void call_main(const struct main_call *call) {
    call->real(call->main, call->argc, call->argv, call->init, call->fini, call->loader_fini, call->stack_end);
}

static void run_main(struct stacks *stacks) { call_main(stacks->argument); }

/* The executable's constructors, main and the exit handlers all run beneath this. */
int __libc_start_main(void *main, int argc, char **argv, void *init, void *fini, void *loader_fini, void *stack_end) {
    struct main_call call = {dlsym(RTLD_NEXT, "__libc_start_main"), main, init, fini, loader_fini, stack_end, argc, argv};
    if (settings.uses & USES_SAFE_STACK) {
        registry->main->argument = &call;
        run_on(registry->main, run_main);
    }
    is_too_late = true;
    call_main(&call);
    __builtin_unreachable();
}

/* ---- Other threads */

static void retire_own(void *stacks) { retire(stacks, gettid()); }

/* A return would use an address on the thread's first stack, which is not protected. */
static void run_thread(struct stacks *stacks) {
    pthread_cleanup_push(retire_own, stacks);
    pthread_exit(stacks->function ? stacks->function(stacks->argument)
                                  : (void *)(intptr_t)stacks->c11_function(stacks->argument));
    pthread_cleanup_pop(false);
}

static void *enter_thread(void *stacks) {
    __safestack_unsafe_stack_ptr = ((struct stacks *)stacks)->unsafe_top;
    run_on(stacks, run_thread);
}

static int create_thread(pthread_t *thread, const pthread_attr_t *attributes, void *function(void *),
                         int c11_function(void *), void *argument) {
    pthread_attr_t defaults;
    size_t size;
    pthread_attr_init(&defaults);
    pthread_attr_getstacksize(attributes ? attributes : &defaults, &size);
    pthread_attr_destroy(&defaults);

    struct stacks *stacks = take(size);
    if (!stacks)
        return EAGAIN;
    stacks->function = function;
    stacks->c11_function = c11_function;
    stacks->argument = argument;
    int error = NEXT(pthread_create)(thread, attributes, enter_thread, stacks);
    if (error)
        retire(stacks, 0);
    return error;
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *function(void *), void *argument) {
    if (settings.uses & USES_SAFE_STACK)
        return create_thread(thread, attributes, function, NULL, argument);
    return NEXT(pthread_create)(thread, attributes, function, argument);
}

EXPORT int thrd_create(thrd_t *thread, thrd_start_t function, void *argument) {
    if (settings.uses & USES_SAFE_STACK)
        return create_thread(thread, NULL, NULL, function, argument) ? thrd_error : thrd_success;
    return NEXT(thrd_create)(thread, function, argument);
}
