// Switches between contexts or threads, in the way that its argument names.
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

#define CASE(name) if (strcmp(argv[1], name) == 0)

static ucontext_t consumer, producer;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t started;
static pthread_t first;
static volatile long value;

static pthread_t start(void *(*function)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, function, argument)) abort();
    return thread;
}

static void yield_tree(int depth) {
    if (depth == 0) return;
    yield_tree(depth - 1);
    value = value * 3 % 1000003 + depth;
    swapcontext(&producer, &consumer);
    yield_tree(depth - 1);
}

static void say(void *text) { puts(text); }

static void *await_cancellation(void *how) {
    int ends[2];
    pthread_cleanup_push(say, how);
    pthread_barrier_wait(&started);
    if (strcmp(how, "sleeping") == 0) sleep(1000);
    if (strcmp(how, "reading") == 0 && pipe(ends) == 0) value = read(ends[0], ends, 1);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    for (;;) value++;
    pthread_cleanup_pop(0);
    return NULL;
}

static void *add(void *unused) {
    for (int i = 0; i < 100000; i++) {
        pthread_mutex_lock(&mutex);
        value++;
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

static void *end_holding_mutex(void *unused) {
    pthread_mutex_lock(&mutex);
    pthread_barrier_wait(&started);
    usleep(10000);
    return unused;
}

static void *outlive_first(void *unused) {
    printf("joined %d\n", pthread_join(first, NULL));
    return unused;
}

int main(int, char **argv) {
    pthread_barrier_init(&started, NULL, 2);
    CASE("contexts") {
        getcontext(&producer);
        producer.uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
        producer.uc_link = &consumer;
        makecontext(&producer, (void (*)(void))yield_tree, 1, 10);
        for (volatile int i = 0; i < 1 << 10; i++) swapcontext(&consumer, &producer);
        printf("%ld\n", value);
    }
    CASE("cancel") {
        char *ways[] = {"sleeping", "reading", "computing"};
        for (int i = 0; i < 3; i++) {
            void *result;
            pthread_t thread = start(await_cancellation, ways[i]);
            pthread_barrier_wait(&started);
            usleep(10000);
            pthread_cancel(thread);
            pthread_join(thread, &result);
            printf("cancelled %d\n", result == PTHREAD_CANCELED);
        }
    }
    CASE("contend") {
        pthread_t threads[8];
        for (int i = 0; i < 8; i++) threads[i] = start(add, NULL);
        for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
        printf("%ld\n", value);
    }
    CASE("robust") {
        pthread_mutexattr_t robust;
        pthread_mutexattr_init(&robust);
        pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
        pthread_mutex_init(&mutex, &robust);
        start(end_holding_mutex, NULL);
        pthread_barrier_wait(&started);
        printf("owner died %d\n", pthread_mutex_lock(&mutex) == EOWNERDEAD);
    }
    CASE("outlive") {
        first = pthread_self();
        start(outlive_first, NULL);
        pthread_exit(NULL);
    }
    return 0;
}
