/* Hosts that move from thread to thread, or end in the midst of calls. */
#include "check.h"

#include <pthread.h>
#include <semaphore.h>

static cofferdam_image *image;
static cofferdam_domain *domain;
static cofferdam_pool *pool;
static cofferdam_function tally, relay, callback;

static int count(void) {
    static int calls;
    return ++calls;
}

static void call_back(void (*host)(void)) { host(); }

static void load(void) {
    image = own_image(new_policy());
    tally = OWN(image, count, "int (void)"), relay = OWN(image, call_back, "void (void *)");
}

static int counted(cofferdam_domain *in) {
    cofferdam_value result;
    OK(cofferdam_call(in, &tally, NULL, 0, &result));
    return (int)result.i;
}

static cofferdam_status make(cofferdam_domain **made, void *context) {
    return (void)context, cofferdam_domain_new(image, 0, made);
}

static cofferdam_status count_within(cofferdam_domain *in, const cofferdam_value *args,
                                     cofferdam_value *result, void *context) {
    return (void)args, (void)result, (void)context, counted(in), COFFERDAM_OK;
}

static void *take_step(void *step) {
    cofferdam_ptr null = {0, 0};
    switch ((intptr_t)step) {
    case 0: load(); break;
    case 1: OK(cofferdam_pool_new(1, make, NULL, &pool)); break;
    case 2: case 9: OK(cofferdam_pool_lease(pool, &domain)); break;
    case 3: OK(cofferdam_domain_set_timeout(domain, 3600)); break;
    case 4: case 10: CHECK(counted(domain) == 1); break;
    case 5: OK(cofferdam_callback_new(domain, "void (void)", count_within, NULL, &callback)); break;
    case 6: OK(cofferdam_call(domain, &relay, ARGS(cofferdam_pointer(callback.code)), NULL)); break;
    case 7: CHECK(counted(domain) == 3); break;
    case 8: case 12: OK(cofferdam_domain_free(domain)); break;
    case 11: CHECK(cofferdam_call(domain, &relay, ARGS(cofferdam_pointer(null)), NULL) == COFFERDAM_BAD_JUMP); break;
    default: OK(cofferdam_pool_free(pool)), OK(cofferdam_image_free(image));
    }
    return NULL;
}

TEST(each_step_can_be_on_a_thread_that_then_ends) {
    for (intptr_t step = 0; step < 14; step++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, take_step, (void *)step) == 0 && pthread_join(thread, NULL) == 0);
    }
}

static void *close_elsewhere(void *vault) {
    FAILS(cofferdam_vault_close(vault), COFFERDAM_INVALID_INPUT, "LockOSThread");
    return NULL;
}

TEST(closing_a_vault_on_another_thread_names_the_fix) {
    pthread_t thread;
    cofferdam_vault *vault = cofferdam_vault_new("key", 8, NULL);
    OK(cofferdam_vault_open(vault, false));
    CHECK(pthread_create(&thread, NULL, close_elsewhere, vault) == 0 && pthread_join(thread, NULL) == 0);
    OK(cofferdam_vault_close(vault));
}

static sem_t inside;

static cofferdam_status linger(cofferdam_domain *in, const cofferdam_value *args,
                               cofferdam_value *result, void *for_ever) {
    (void)in, (void)args, (void)result;
    sem_post(&inside);
    while (for_ever)
        pause();
    return COFFERDAM_OK;
}

static void *keep_calling(void *for_ever) {
    cofferdam_domain *own = spawn(image, 0);
    cofferdam_function host;
    OK(cofferdam_callback_new(own, "void (void)", linger, for_ever, &host));
    for (;;)
        OK(cofferdam_call(own, &relay, ARGS(cofferdam_pointer(host.code)), NULL));
    return NULL;
}

TEST(main_can_return_while_threads_are_in_callbacks) {
    load();
    sem_init(&inside, 0, 0);
    for (int index = 0; index < 2; index++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, keep_calling, index ? NULL : &inside) == 0);
        CHECK(sem_wait(&inside) == 0);
    }
}

static int add_one(void *data, size_t size) { return (void)size, ++*(int *)data; }

static void call_once_more(void) {
    int number = 1;
    OK(cofferdam_isolate(add_one, &number, sizeof number, NULL));
    CHECK(number == 2 && counted(spawn(image, 0)) == 1);
    puts("passed");
}

static cofferdam_status leave(cofferdam_domain *in, const cofferdam_value *args,
                              cofferdam_value *result, void *context) {
    (void)in, (void)args, (void)result, (void)context;
    exit(0);
}

TEST(a_callback_can_exit_and_exit_handlers_can_call) {
    int number = 0;
    cofferdam_canceller *canceller;
    load(), domain = spawn(image, 0);
    OK(cofferdam_isolate(add_one, &number, sizeof number, NULL));
    OK(cofferdam_canceller_new(domain, &canceller));
    OK(cofferdam_callback_new(domain, "void (void)", leave, NULL, &callback));
    atexit(call_once_more);
    cofferdam_call(domain, &relay, ARGS(cofferdam_pointer(callback.code)), NULL);
    CHECK(!"it returned");
}
