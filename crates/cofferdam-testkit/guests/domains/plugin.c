/* A server's module, which takes functions from the executable that loads it. */

#ifndef FACTOR
#define FACTOR 2
#endif

long server_log(void), server_stop(void);

long handle(long request) {
    if (request == 1) return server_log();
    if (request == 2) return server_stop();
    return FACTOR * request;
}

#ifdef SANITIZED
/* As -fsanitize=address would, but the test's process could not load that run time. */
void __asan_init(void);
void start(void) { __asan_init(); }
#endif
