/* SafeStack as clang's own runtime has it: the safe stack is the ordinary one, and is only hidden. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <threads.h>

_Thread_local void *__safestack_unsafe_stack_ptr;

struct start {
    void *(*function)(void *);
    void *argument;
};

#define UNCHANGED __attribute__((no_sanitize("safe-stack")))

UNCHANGED __attribute__((constructor)) static void make_unsafe_stack(void) {
    __safestack_unsafe_stack_ptr = (char *)malloc(1 << 20) + (1 << 20);
}

UNCHANGED static void *enter(void *start) {
    make_unsafe_stack();
    return ((struct start *)start)->function(((struct start *)start)->argument);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *function(void *), void *argument) {
    struct start *start = malloc(sizeof *start);
    *start = (struct start){function, argument};
    return ((__typeof__(&pthread_create))dlsym(RTLD_NEXT, "pthread_create"))(thread, attributes, enter, start);
}

int thrd_create(thrd_t *thread, thrd_start_t function, void *argument) {
    return pthread_create(thread, NULL, (void *(*)(void *))(void *)function, argument);
}
