/* Finding the threads that serve connections, and refusing a server that has none of its own. */
#include <link.h>
#include <sys/socket.h>

#include "stacks.h"

THREAD_LOCAL bool has_accepted;
cofferdam_span thread_cache_span;

cofferdam_span server_symbol(const char *name) {
    void *address = dlsym(RTLD_DEFAULT, name);
    const ElfW(Sym) *symbol;
    if (!address || !dladdr1(address, &(Dl_info){0}, (void **)&symbol, RTLD_DL_SYMENT) || !symbol) {
        fprintf(stderr, "cofferdam: this program has no symbol %s\n", name);
        stop("name the mariadbd of Debian's MariaDB 10.11 itself, and only its own functions in COFFERDAM_MARIADB_SHARING");
    }
    return (cofferdam_span){address, symbol->st_size};
}

/* The programs that the server starts are not servers. */
__attribute__((constructor)) static void check_program(void) {
    thread_cache_span = server_symbol("thread_cache");
    unsetenv("LD_PRELOAD");
}

static void start(void) {
    if (*(const unsigned long *)server_symbol("thread_handling").data)
        stop("connections would share stacks: set thread_handling = one-thread-per-connection");
    cofferdam_vault *trial;
    if (cofferdam_vault_make("a connection's stack", 1, "keys", COFFERDAM_ALLOW_SWAP, &trial))
        stop("connections' stacks need protection keys, and none is to be had: use a CPU that has them");
    cofferdam_vault_free(trial);
    start_sharing();
    start_turns();
}

/* By now the server has read its settings, and installed its signal handlers. */
static void start_once(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
}

EXPORT int listen(int socket, int backlog) {
    start_once();
    return NEXT(listen)(socket, backlog);
}

EXPORT int accept4(int socket, __SOCKADDR_ARG address, socklen_t *length, int flags) {
    /* A server that systemd has given its sockets does not call listen(). */
    start_once();
    int connection = NEXT(accept4)(socket, address, length, flags);
    has_accepted = connection >= 0;
    return connection;
}

static THREAD_LOCAL struct creating {
    pthread_t thread;
    pthread_attr_t attributes;
    bool has_attributes;
    void *(*body)(void *), *argument;
    int error;
} creating;

static void create(void *context) {
    struct creating *it = context;
    it->error = start_helper(&it->thread, it->has_attributes ? &it->attributes : NULL, it->body, it->argument);
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument) {
    if (has_accepted)
        return has_accepted = false, start_protected(thread, attributes, body, argument);
    if (!is_on_own_stack(&thread))
        return NEXT(pthread_create)(thread, attributes, body, argument);
    /* A thread that started while the stack is open would keep its key. */
    creating = (struct creating){.has_attributes = attributes, .body = body, .argument = argument};
    if (attributes)
        creating.attributes = *attributes;
    without_stack(create, &creating);
    *thread = creating.thread;
    return creating.error;
}
