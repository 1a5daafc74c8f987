/* Checkpoints, set-ups, fault budgets and regions. */
#include "check.h"

static long total;
static long add(long amount) { return total += amount; }
static long exchange(long *place, long value) {
    long old = *place;
    if (value)
        *place = value;
    return old;
}

static cofferdam_image *image;

static long add_in(cofferdam_domain *domain, long amount) {
    cofferdam_function function = OWN(image, add, "long (long)");
    cofferdam_value result;
    OK(cofferdam_call(domain, &function, ARGS(cofferdam_int(amount)), &result));
    return result.i;
}

static void crash_in(cofferdam_domain *domain) {
    cofferdam_function function = OWN(image, crash, "void (void)");
    CHECK(cofferdam_call(domain, &function, NULL, 0, NULL) == COFFERDAM_BAD_WRITE);
}

static cofferdam_status note_the_caller(cofferdam_domain *domain, const cofferdam_value *args,
                                        cofferdam_value *result, void *caller) {
    (void)args, (void)result;
    *(cofferdam_domain **)caller = domain;
    return COFFERDAM_OK;
}

TEST(rollbacks_and_clones_start_from_the_checkpoint) {
    image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0), *clone, *caller;
    cofferdam_ptr text = string_in(domain, "configuration");
    cofferdam_function callback;
    cofferdam_checkpoint *checkpoint;
    OK(cofferdam_callback_new(domain, "void (void)", note_the_caller, &caller, &callback));
    add_in(domain, 40);
    OK(cofferdam_domain_checkpoint(domain, &checkpoint));
    CHECK(add_in(domain, 1) == 41);
    crash_in(domain);
    CHECK(add_in(domain, 2) == 42 && has_string(domain, text, "configuration"));
    OK(cofferdam_domain_rollback(domain));
    CHECK(add_in(domain, 0) == 40);

    if (engine_is("keys")) {
        FAILS(cofferdam_checkpoint_spawn(checkpoint, 0, &clone), COFFERDAM_UNSUPPORTED, "clone");
        return;
    }
    OK(cofferdam_checkpoint_spawn(checkpoint, COFFERDAM_TRANSIENT, &clone));
    OK(cofferdam_checkpoint_free(checkpoint));
    CHECK(add_in(clone, 5) == 45 && add_in(clone, 5) == 45 && has_string(clone, text, "configuration"));
    OK(cofferdam_call(clone, &callback, NULL, 0, NULL));
    CHECK(caller == clone);
}

TEST(a_commit_keeps_what_a_transient_call_did) {
    image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, COFFERDAM_TRANSIENT);
    for (long round = 1; round <= 3; round++) {
        CHECK(add_in(domain, 1) == round);
        OK(cofferdam_domain_commit(domain));
        CHECK(add_in(domain, 100) == round + 100);
        crash_in(domain);
    }
}

struct node { struct node *next; long number; };

static struct node *count_up_to(cofferdam_region *region, long count) {
    struct node *first = NULL;
    for (void *block; count > 0; count--) {
        if (cofferdam_region_alloc(region, sizeof *first, &block) == COFFERDAM_DENIED)
            return NULL;
        *(struct node *)block = (struct node){first, count};
        first = block;
    }
    return first;
}

TEST(a_guest_builds_a_list_in_a_region) {
    image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function function = OWN(image, count_up_to, "uint64_t (long, long)");
    cofferdam_region *region;
    cofferdam_value first;
    cofferdam_span block;
    void *own;
    OK(cofferdam_region_new(64, &region));
    OK(cofferdam_region_alloc(region, 1, &own));
    cofferdam_value args[] = {cofferdam_int((intptr_t)region), cofferdam_int(3)};
    OK(cofferdam_domain_grant(domain, region, COFFERDAM_READ));
    OK(cofferdam_call(domain, &function, args, 2, &first));
    CHECK(first.u == 0);
    OK(cofferdam_domain_grant(domain, region, COFFERDAM_READ_WRITE));
    OK(cofferdam_call(domain, &function, args, 2, &first));
    crash_in(domain);
    FAILS(cofferdam_region_alloc(region, 1, &own), COFFERDAM_OUT_OF_MEMORY, "no room");

    long expected = 1;
    for (uint64_t next = first.u; next; expected++) {
        OK(cofferdam_region_block(region, next, &block));
        struct node *node = block.data;
        CHECK(block.size == sizeof *node && node->number == expected);
        next = (uintptr_t)node->next;
        OK(cofferdam_region_release(region, node));
    }
    CHECK(expected == 4);
    FAILS(cofferdam_region_block(region, first.u, &block), COFFERDAM_BAD_POINTER, "no block");
    FAILS(cofferdam_region_release(region, &block), COFFERDAM_BAD_POINTER, "not in the region");
    OK(cofferdam_region_release(region, NULL));
    OK(cofferdam_region_release_all(region));
    OK(cofferdam_region_alloc(region, 64, &own));
}

static cofferdam_status load_dictionary(cofferdam_domain *domain, cofferdam_ptr *output, void *runs) {
    if (!runs)
        return add_in(domain, 1), cofferdam_callback_error("no dictionary");
    ++*(int *)runs;
    add_in(domain, 100);
    return cofferdam_copy_in_string(domain, "dictionary", output);
}

TEST(a_set_up_is_repeated_after_a_reload) {
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_fault_budget(policy, 2, 3600, COFFERDAM_RELOAD));
    image = own_image(policy);
    cofferdam_domain *domain = spawn(image, 0), *clone;
    cofferdam_checkpoint *checkpoint;
    cofferdam_ptr before, after;
    int runs = 0;
    FAILS(cofferdam_domain_set_up_output(domain, &before), COFFERDAM_INVALID_INPUT, "no set-up");
    FAILS(cofferdam_domain_set_up(domain, load_dictionary, NULL, NULL), COFFERDAM_CALLBACK_FAILED, "no dictionary");
    OK(cofferdam_domain_set_up(domain, load_dictionary, &runs, &checkpoint));
    OK(cofferdam_domain_set_up_output(domain, &before));

    crash_in(domain), crash_in(domain);
    OK(cofferdam_domain_set_up_output(domain, &after));
    CHECK(runs == 2 && add_in(domain, 0) == 100 && has_string(domain, after, "dictionary"));
    CHECK(cofferdam_free(domain, before) == COFFERDAM_BAD_POINTER);
    if (!engine_is("keys")) {
        OK(cofferdam_checkpoint_spawn(checkpoint, 0, &clone));
        CHECK(runs == 3 && add_in(clone, 0) == 100);
    }
}

TEST(a_spent_budget_refuses_calls) {
    cofferdam_policy *policy = new_policy();
    FAILS(cofferdam_policy_fault_budget(policy, 1, 3600, 0), COFFERDAM_INVALID_INPUT, "COFFERDAM_REFUSE");
    OK(cofferdam_policy_fault_budget(policy, 1, 3600, COFFERDAM_REFUSE));
    image = own_image(policy);
    cofferdam_domain *domain = spawn(image, 0);
    crash_in(domain);
    cofferdam_function function = OWN(image, add, "long (long)");
    FAILS(cofferdam_call(domain, &function, ARGS(cofferdam_int(1)), NULL), COFFERDAM_UNAVAILABLE, "budget");
}

TEST(each_domain_has_its_own_rights_to_a_region) {
    image = own_image(new_policy());
    cofferdam_domain *writer = spawn(image, COFFERDAM_TRANSIENT), *reader = spawn(image, 0);
    cofferdam_function function = OWN(image, exchange, "long (long *, long)");
    cofferdam_region *region;
    cofferdam_span span;
    cofferdam_ptr ptr;
    cofferdam_value old;
    FAILS(cofferdam_region_new(SIZE_MAX, &region), COFFERDAM_INVALID_INPUT, "would not fit");
    OK(cofferdam_region_new(sizeof(long), &region));
    OK(cofferdam_region_span(region, &span));
    OK(cofferdam_region_ptr(region, &ptr));
    CHECK(span.size == sizeof(long));
    *(long *)span.data = 7;
    cofferdam_value read[] = {cofferdam_pointer(ptr), cofferdam_int(0)}, write[] = {read[0], cofferdam_int(8)};

    CHECK(cofferdam_call(reader, &function, read, 2, &old) == COFFERDAM_BAD_READ);
    FAILS(cofferdam_domain_grant(reader, region, 3), COFFERDAM_INVALID_INPUT, "cofferdam_access");
    OK(cofferdam_domain_grant(reader, region, COFFERDAM_READ));
    OK(cofferdam_domain_grant(writer, region, COFFERDAM_READ_WRITE));
    OK(cofferdam_call(writer, &function, write, 2, &old));
    CHECK(old.i == 7 && *(long *)span.data == 8);
    CHECK(cofferdam_call(reader, &function, write, 2, &old) == COFFERDAM_BAD_WRITE);
    OK(cofferdam_call(reader, &function, read, 2, &old));
    CHECK(old.i == 8);

    OK(cofferdam_domain_grant(reader, region, COFFERDAM_NO_ACCESS));
    CHECK(cofferdam_call(reader, &function, read, 2, &old) == COFFERDAM_BAD_READ);
    OK(cofferdam_region_free(region));
    OK(cofferdam_call(writer, &function, read, 2, &old));
    CHECK(old.i == 8);
}

#ifdef __x86_64__
TEST(execute_only_code_cannot_be_read) {
    cofferdam_policy *policy;
    OK(cofferdam_policy_new(&policy));
    OK(cofferdam_policy_execute_only_code(policy));
    image = own_image(policy);
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function function = OWN(image, exchange, "long (long *, long)");
    CHECK(add_in(domain, 1) == 1);
    FAILS(cofferdam_call(domain, &function, ARGS(cofferdam_pointer(function.code), cofferdam_int(0)), NULL),
          COFFERDAM_BAD_READ, "cofferdam_policy_execute_only_code");
}
#endif
