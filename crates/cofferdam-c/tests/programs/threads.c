/* Pools, cancellation and signal handlers. */
#include "check.h"

#include <pthread.h>
#include <signal.h>

static cofferdam_image *image;
static cofferdam_function tally;
static _Atomic int made;

static int count(void) {
    static int calls;
    return ++calls;
}

static cofferdam_status make(cofferdam_domain **domain, void *flags) {
    made++;
    return cofferdam_domain_new(image, *(unsigned *)flags, domain);
}

static int count_in(cofferdam_domain *domain) {
    cofferdam_value result;
    OK(cofferdam_call(domain, &tally, NULL, 0, &result));
    return (int)result.i;
}

static void *work(void *pool) {
    for (int request = 0; request < 20; request++) {
        cofferdam_domain *domain;
        OK(cofferdam_pool_lease(pool, &domain));
        CHECK(count_in(domain) == 1);
        OK(cofferdam_domain_free(domain));
    }
    return NULL;
}

TEST(threads_share_a_pool) {
    image = own_image(new_policy());
    tally = OWN(image, count, "int (void)");
    unsigned flags = COFFERDAM_TRANSIENT;
    cofferdam_pool *pool;
    OK(cofferdam_pool_new(2, make, &flags, &pool));
    pthread_t threads[5];
    for (int index = 0; index < 5; index++)
        CHECK(pthread_create(&threads[index], NULL, work, pool) == 0);
    for (int index = 0; index < 5; index++)
        CHECK(pthread_join(threads[index], NULL) == 0);
    CHECK(made <= 2);
}

TEST(a_lease_ends_when_its_handle_is_freed) {
    image = own_image(new_policy());
    tally = OWN(image, count, "int (void)");
    unsigned flags = 64;
    cofferdam_pool *pool;
    cofferdam_domain *first, *second;
    FAILS(cofferdam_pool_new(0, make, &flags, &pool), COFFERDAM_INVALID_INPUT, "capacity");
    OK(cofferdam_pool_new_keeping_state(1, make, &flags, &pool));
    FAILS(cofferdam_pool_lease(pool, &first), COFFERDAM_INVALID_INPUT, "not a flag");
    flags = COFFERDAM_PERSISTENT;
    OK(cofferdam_pool_try_lease(pool, &first));
    FAILS(cofferdam_pool_try_lease(pool, &second), COFFERDAM_BUSY, "in use");
    CHECK(count_in(first) == 1);
    OK(cofferdam_domain_free(first));
    OK(cofferdam_pool_lease(pool, &second));
    CHECK(cofferdam_domain_rollback(first) == COFFERDAM_BAD_HANDLE);
    OK(cofferdam_pool_free(pool));
    CHECK(cofferdam_pool_free(pool) == COFFERDAM_BAD_HANDLE && count_in(second) == 2);
}

static cofferdam_status make_and_count(cofferdam_domain **domain, void *flags) {
    OK(make(domain, flags));
    CHECK(count_in(*domain) == 1);
    return COFFERDAM_OK;
}

static int can_use(cofferdam_region *region) {
    cofferdam_span span;
    return cofferdam_region_span(region, &span) == COFFERDAM_OK;
}

TEST(nothing_of_one_lease_reaches_the_next) {
    image = own_image(new_policy());
    tally = OWN(image, count, "int (void)");
    cofferdam_function use = OWN(image, can_use, "int (uintptr_t)");
    unsigned flags = COFFERDAM_PERSISTENT;
    cofferdam_pool *pool;
    cofferdam_region *region;
    OK(cofferdam_pool_new(1, make_and_count, &flags, &pool));
    OK(cofferdam_region_new(8, &region));
    for (int user = 0; user < 3; user++) {
        cofferdam_domain *domain;
        cofferdam_ptr block;
        cofferdam_value result;
        OK(cofferdam_pool_lease(pool, &domain));
        CHECK(count_in(domain) == 2 && count_in(domain) == 3);
        OK(cofferdam_call(domain, &use, ARGS(cofferdam_uint((uintptr_t)region)), &result));
        CHECK(result.i == 0);
        OK(cofferdam_alloc(domain, 32 << 20, &block));
        OK(cofferdam_free(domain, block));

        OK(cofferdam_domain_grant(domain, region, COFFERDAM_READ));
        OK(cofferdam_call(domain, &use, ARGS(cofferdam_uint((uintptr_t)region)), &result));
        CHECK(result.i == 1);
        OK(cofferdam_domain_checkpoint(domain, NULL));
        OK(cofferdam_domain_set_flags(domain, COFFERDAM_TRANSIENT));
        OK(cofferdam_domain_set_memory_limit(domain, 16 << 20));
        OK(cofferdam_domain_free(domain));
    }
    CHECK(made == 1);
}

static cofferdam_region *own_region;

static int count_in_own_region(void) {
    cofferdam_span span;
    if (!own_region)
        OK(cofferdam_region_new(1, &own_region));
    OK(cofferdam_region_span(own_region, &span));
    return ++*(char *)span.data;
}

TEST(what_a_guest_makes_for_the_maker_is_there_for_each_user) {
    image = own_image(new_policy());
    tally = OWN(image, count_in_own_region, "int (void)");
    unsigned flags = COFFERDAM_PERSISTENT;
    cofferdam_pool *pool;
    OK(cofferdam_pool_new(1, make_and_count, &flags, &pool));
    for (int user = 0; user < 2; user++) {
        cofferdam_domain *domain;
        OK(cofferdam_pool_lease(pool, &domain));
        CHECK(count_in(domain) == 2);
        OK(cofferdam_domain_free(domain));
    }
}

static void spin(volatile int *has_started) {
    for (*has_started = 1;;)
        continue;
}

static cofferdam_span started;

static void *cancel_once_it_has_started(void *canceller) {
    while (!*(volatile int *)started.data)
        usleep(1000);
    OK(cofferdam_cancel(canceller));
    return NULL;
}

TEST(another_thread_cancels_a_call) {
    image = own_image(new_policy());
    tally = OWN(image, count, "int (void)");
    cofferdam_function function = OWN(image, spin, "void (int *)");
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_canceller *canceller;
    cofferdam_region *region;
    cofferdam_ptr flag;
    pthread_t thread;
    OK(cofferdam_region_new(sizeof(int), &region));
    OK(cofferdam_region_span(region, &started));
    OK(cofferdam_region_ptr(region, &flag));
    OK(cofferdam_domain_grant(domain, region, COFFERDAM_READ_WRITE));
    OK(cofferdam_canceller_new(domain, &canceller));
    CHECK(pthread_create(&thread, NULL, cancel_once_it_has_started, canceller) == 0);
    CHECK(cofferdam_call(domain, &function, ARGS(cofferdam_pointer(flag)), NULL) == COFFERDAM_CANCELLED);
    CHECK(pthread_join(thread, NULL) == 0 && count_in(domain) == 1);

    OK(cofferdam_cancel_all(canceller));
    for (int call = 0; call < 2; call++)
        CHECK(cofferdam_call(domain, &tally, NULL, 0, NULL) == COFFERDAM_CANCELLED);
    OK(cofferdam_cancel_withdraw(canceller));
    CHECK(count_in(domain) == 1);
    OK(cofferdam_domain_free(domain));
    OK(cofferdam_cancel(canceller));
}

TEST(the_handlers_can_be_put_back_in_front) {
    image = own_image(new_policy());
    cofferdam_function function = OWN(image, crash, "void (void)");
    signal(SIGSEGV, _exit);
    OK(cofferdam_reinstall_signal_handlers());
    CHECK(cofferdam_call(spawn(image, 0), &function, NULL, 0, NULL) == COFFERDAM_BAD_WRITE);
}

static cofferdam_status status_before_cancellation;

static void *sleep_while_cancelled(void *unused) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0);
    cofferdam_function doze = find(libc, "sleep", "unsigned (unsigned)");
    OK(cofferdam_domain_set_timeout(domain, 0.02));
    pthread_cancel(pthread_self());
    status_before_cancellation = cofferdam_call(domain, &doze, ARGS(cofferdam_uint(1000)), NULL);
    pthread_testcancel();
    return unused;
}

TEST(a_cancelled_thread_finishes_its_call_first) {
    pthread_t thread;
    void *result;
    CHECK(pthread_create(&thread, NULL, sleep_while_cancelled, NULL) == 0);
    CHECK(pthread_join(thread, &result) == 0 && result == PTHREAD_CANCELED);
    CHECK(status_before_cancellation == COFFERDAM_TIMEOUT);
}
