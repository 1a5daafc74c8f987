/* Callbacks, and failures in and around them. */
#include "check.h"

#include <ucontext.h>

static cofferdam_status compare(cofferdam_domain *domain, const cofferdam_value *args,
                                cofferdam_value *result, void *expected_domain) {
    int a, b;
    CHECK(domain == expected_domain && result->kind == COFFERDAM_INT && result->i == 0);
    OK(cofferdam_read(domain, args[0].ptr, &a, sizeof a));
    OK(cofferdam_read(domain, args[1].ptr, &b, sizeof b));
    result->i = (a > b) - (a < b);
    return COFFERDAM_OK;
}

TEST(qsort_compares_in_the_host) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0);
    cofferdam_function sort = find(libc, "qsort", "void (void *, size_t, size_t, void *)"), ascending;
    OK(cofferdam_callback_new(domain, "int (const void *, const void *)", compare, domain, &ascending));
    int numbers[] = {3, -1, 2};
    cofferdam_ptr copy;
    OK(cofferdam_copy_in(domain, numbers, sizeof numbers, &copy));
    cofferdam_value args[] = {cofferdam_pointer(copy), cofferdam_int(3), cofferdam_int(4), cofferdam_pointer(ascending.code)};
    OK(cofferdam_call(domain, &sort, args, 4, NULL));
    OK(cofferdam_read(domain, copy, numbers, sizeof numbers));
    CHECK(numbers[0] == -1 && numbers[1] == 2 && numbers[2] == 3);

    OK(cofferdam_callback_free(domain, &ascending));
    FAILS(cofferdam_callback_free(domain, &ascending), COFFERDAM_BAD_POINTER, "not one of");
    CHECK(cofferdam_call(domain, &sort, args, 4, NULL) == COFFERDAM_BAD_JUMP);
}

static ucontext_t scheduler, tasks[2];
static int running, sorted;

static cofferdam_status yield(cofferdam_domain *domain, const cofferdam_value *args,
                              cofferdam_value *result, void *unused) {
    (void)result, (void)unused;
    int first;
    swapcontext(&tasks[running], &scheduler);
    return cofferdam_read(domain, args[0].ptr, &first, sizeof first);
}

/* The first task's deadline passes while it waits, and the second has none. */
static void sort_in_task(void) {
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_domain *domain = spawn(libc, 0);
    cofferdam_function sort = find(libc, "qsort", "void (void *, size_t, size_t, void *)"), order;
    cofferdam_ptr pair;
    int has_deadline = running == 0;
    OK(cofferdam_callback_new(domain, "int (const void *, const void *)", yield, NULL, &order));
    OK(cofferdam_alloc(domain, 8, &pair));
    if (has_deadline) OK(cofferdam_domain_set_timeout(domain, 0.5));
    cofferdam_value args[] = {cofferdam_pointer(pair), cofferdam_int(2), cofferdam_int(4), cofferdam_pointer(order.code)};
    cofferdam_status status = cofferdam_call(domain, &sort, args, 4, NULL);
    CHECK(status == COFFERDAM_OK || (has_deadline && status == COFFERDAM_TIMEOUT));
    sorted++;
}

TEST(callbacks_can_switch_coroutines_and_end_in_any_order) {
    enum { STACK = 1 << 17 };
    char *stacks = malloc(2 * STACK);
    for (running = 0; running < 2; running++) {
        getcontext(&tasks[running]);
        tasks[running].uc_stack = (stack_t){.ss_sp = stacks + (1 - running) * STACK, .ss_size = STACK};
        tasks[running].uc_link = &scheduler;
        makecontext(&tasks[running], sort_in_task, 0);
        swapcontext(&scheduler, &tasks[running]);
        if (running == 0) usleep(600000);
    }
    for (running = 0; sorted < 2; running++) swapcontext(&scheduler, &tasks[running]);
    free(stacks);
    cofferdam_image *libc = library("libc.so.6");
    cofferdam_function absolute = find(libc, "abs", "int (int)");
    OK(cofferdam_call(spawn(libc, 0), &absolute, ARGS(cofferdam_int(-1)), NULL));
}

struct odd { char bytes[3]; };
struct wide { long double number; int count; };

static double ask(struct wide (*host)(struct odd, long double, float)) {
    struct wide answer = host((struct odd){{1, 2, 3}}, 0.5L, 2.0f);
    return (double)answer.number + answer.count;
}

static cofferdam_status answer(cofferdam_domain *domain, const cofferdam_value *args,
                               cofferdam_value *result, void *context) {
    (void)domain, (void)context;
    CHECK(args[0].bytes.size == 3 && result->bytes.size == sizeof(struct wide));
    CHECK((uintptr_t)args[1].bytes.data % 16 == 0 && (uintptr_t)result->bytes.data % 16 == 0);
    struct wide *wide = result->bytes.data;
    wide->number = *(long double *)args[1].bytes.data * args[2].f;
    wide->count = ((struct odd *)args[0].bytes.data)->bytes[2];
    return COFFERDAM_OK;
}

TEST(structs_and_long_doubles_arrive_aligned) {
    cofferdam_image *image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function callback, function = OWN(image, ask, "double (void *)");
    OK(cofferdam_callback_new(domain, "struct { long double a; int b; } (struct { char a[3]; }, long double, float)",
                              answer, NULL, &callback));
    cofferdam_value result;
    OK(cofferdam_call(domain, &function, ARGS(cofferdam_pointer(callback.code)), &result));
    CHECK(result.kind == COFFERDAM_FLOAT && result.f == 4);
}

static int calls;
static int count_and_call(int (*host)(void)) { return host(), ++calls; }

static cofferdam_image *image;
static cofferdam_domain *outer, *inner;

/* Each way in which a callback can end. */
enum ending { SUCCEED, SAY_WHY, JUST_A_STATUS, CRASH_HERE, CRASH_AND_HIDE_IT, CRASH_AND_PASS_IT_ON, MISUSE };

static cofferdam_status end(cofferdam_domain *domain, const cofferdam_value *args,
                            cofferdam_value *result, void *ending) {
    (void)args, (void)result;
    cofferdam_function crasher = OWN(image, crash, "void (void)");
    switch ((enum ending)(uintptr_t)ending) {
    case SAY_WHY:
        return cofferdam_callback_error("no such key");
    case JUST_A_STATUS:
        return COFFERDAM_NOT_FOUND;
    case CRASH_HERE:
        return cofferdam_call(domain, &crasher, NULL, 0, NULL);
    case CRASH_AND_HIDE_IT:
        CHECK(cofferdam_call(inner, &crasher, NULL, 0, NULL) == COFFERDAM_BAD_WRITE);
        return COFFERDAM_OK;
    case CRASH_AND_PASS_IT_ON:
        return cofferdam_call(inner, &crasher, NULL, 0, NULL);
    case MISUSE:
        FAILS(cofferdam_domain_rollback(domain), COFFERDAM_INVALID_INPUT, "inside a callback");
        CHECK(cofferdam_call(inner, &crasher, ARGS(cofferdam_int(1)), NULL) == COFFERDAM_INVALID_INPUT);
        return COFFERDAM_OK;
    default:
        return COFFERDAM_OK;
    }
}

static cofferdam_value counted;

static cofferdam_status call_ending(enum ending ending) {
    cofferdam_function callback, function = OWN(image, count_and_call, "int (void *)");
    OK(cofferdam_callback_new(outer, "int (void)", end, (void *)(uintptr_t)ending, &callback));
    return cofferdam_call(outer, &function, ARGS(cofferdam_pointer(callback.code)), &counted);
}

TEST(a_callback_that_fails_ends_the_call) {
    image = own_image(new_policy());
    outer = spawn(image, 0);
    OK(call_ending(SUCCEED));
    FAILS(call_ending(SAY_WHY), COFFERDAM_CALLBACK_FAILED, "no such key");
    FAILS(call_ending(JUST_A_STATUS), COFFERDAM_CALLBACK_FAILED, "COFFERDAM_NOT_FOUND");
    FAILS(call_ending(CRASH_HERE), COFFERDAM_BAD_WRITE, "0x8");
    OK(call_ending(SUCCEED));
    CHECK(counted.i == 1);
}

TEST(a_failure_goes_to_the_caller_or_further_up) {
    image = own_image(new_policy());
    outer = spawn(image, 0), inner = spawn(image, 0);
    OK(call_ending(CRASH_AND_HIDE_IT));
    FAILS(call_ending(CRASH_AND_PASS_IT_ON), COFFERDAM_CALLBACK_FAILED, "bad write");
    CHECK(cofferdam_error_details().cause == COFFERDAM_BAD_WRITE);

    OK(cofferdam_domain_set_flags(inner, COFFERDAM_ESCALATE));
    FAILS(call_ending(CRASH_AND_HIDE_IT), COFFERDAM_CALLBACK_FAILED, "bad write");
    CHECK(cofferdam_error_details().cause == COFFERDAM_BAD_WRITE);
    OK(call_ending(MISUSE));
    CHECK(counted.i == 1);

    /* With no call around it, there is only the caller. */
    cofferdam_function crasher = OWN(image, crash, "void (void)");
    CHECK(cofferdam_call(inner, &crasher, NULL, 0, NULL) == COFFERDAM_BAD_WRITE);
}

static cofferdam_function forever;

static cofferdam_status recurse(cofferdam_domain *domain, const cofferdam_value *args,
                                cofferdam_value *result, void *context) {
    (void)args, (void)context;
    return cofferdam_call(domain, &forever, NULL, 0, result);
}

TEST(endless_recursion_spares_the_hosts_stack) {
    cofferdam_domain *domain = spawn(library("libc.so.6"), 0);
    OK(cofferdam_callback_new(domain, "void (void)", recurse, NULL, &forever));
    FAILS(cofferdam_call(domain, &forever, NULL, 0, NULL), COFFERDAM_STACK_OVERFLOW, "nested too deeply");
}
