/* What the preloaded libraries share. */
#ifndef PRELOAD_H
#define PRELOAD_H

#include <cofferdam.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPORT __attribute__((visibility("default")))
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

/* For when going on would leave a secret unprotected. */
__attribute__((noreturn)) static inline void stop(const char *why) {
    fprintf(stderr, "cofferdam: %s\n", why);
    abort();
}

static inline void must(int status) {
    if (status)
        stop(cofferdam_error());
}

static inline void *find_next(void **cache, const char *name) {
    void *function = __atomic_load_n(cache, __ATOMIC_RELAXED);
    if (!function) {
        if (!(function = dlsym(RTLD_NEXT, name)))
            stop(dlerror());
        __atomic_store_n(cache, function, __ATOMIC_RELAXED);
    }
    return function;
}

/* The function that ours of the same name has displaced. */
#define NEXT(name) ({ static void *cache; (__typeof__(&name))find_next(&cache, #name); })

#endif
