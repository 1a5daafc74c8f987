/* Guests that use the API themselves. Each function here that ends in `_guest` runs in a domain. */
#include "check.h"

#include <fcntl.h>
#include <math.h>
#include <sys/stat.h>

#define MIB (1l << 20)

/* In a guest, these are its own copies. */
static cofferdam_image *image;
static cofferdam_domain *child;

/* Calls a function that takes up to two words and returns one. */
#define CALL(domain, code, a, b) call_words(domain, (cofferdam_code)(code), (long)(a), (long)(b))
static long returned;

static cofferdam_status call_words(cofferdam_domain *domain, cofferdam_code code, long a, long b) {
    cofferdam_function function = find_own(image, code, "long (long, long)");
    cofferdam_value result = cofferdam_int(0);
    cofferdam_status status = cofferdam_call(domain, &function, ARGS(cofferdam_int(a), cofferdam_int(b)), &result);
    returned = result.i;
    return status;
}

static cofferdam_domain *first_domain(const cofferdam_policy *policy, unsigned flags) {
    return spawn(image = own_image(policy), flags);
}

static uint64_t domains_now(void) {
    cofferdam_counters counters;
    OK(cofferdam_image_counters(image, &counters));
    return counters.domains;
}

static long count_guest(void) {
    static long calls;
    return ++calls;
}

static int increment(void *data, size_t size) {
    if (size != sizeof(int))
        crash();
    return ++*(int *)data, (int)count_guest();
}

struct pair { long double scale; char tag; };
#define PAIR "struct { long double scale; char tag; }"

static struct pair consult(long (*parent)(const char *, struct pair), const char *name, struct pair pair) {
    pair.scale *= parent(name, pair);
    return pair;
}

static cofferdam_status measure(cofferdam_domain *domain, const cofferdam_value *args,
                                cofferdam_value *result, void *context) {
    CHECK(cofferdam_is_guest() && domain == child && ((struct pair *)args[1].bytes.data)->tag == 'x');
    if (!context)
        crash();
    if (!has_string(domain, args[0].ptr, "four"))
        return cofferdam_callback_error("not four");
    result->i = *(long *)context;
    return COFFERDAM_OK;
}

static cofferdam_status consult_in_child(const char *name, void *context, struct pair *pair) {
    cofferdam_function callback, function = OWN(image, consult, PAIR "(void *, char *, " PAIR ")");
    OK(cofferdam_callback_new(child, "long (char *, " PAIR ")", measure, context, &callback));
    cofferdam_value value = cofferdam_bytes(pair, sizeof *pair);
    return cofferdam_call(child, &function,
                          ARGS(cofferdam_pointer(callback.code), cofferdam_pointer(string_in(child, name)), value), &value);
}

static cofferdam_status count_once(cofferdam_domain *domain, cofferdam_ptr *output, void *text) {
    OK(CALL(domain, count_guest, 0, 0));
    return cofferdam_copy_in_string(domain, text, output);
}

static void whole_api_guest(void) {
    int number = 41, result;
    for (int call = 0; call < 2; call++)
        CHECK(cofferdam_isolate(increment, &number, sizeof number, &result) == 0 && result == 1);
    FAILS(cofferdam_isolate(increment, &number, 1, &result), COFFERDAM_BAD_WRITE, "0x8");
    CHECK(number == 43 && cofferdam_error_details().address == 8 && strstr(cofferdam_error_report(), "increment"));

    child = first_domain(NULL, 0);
    struct pair pair = {1.5L, 'x'};
    long four = 4;
    OK(consult_in_child("four", &four, &pair));
    CHECK(pair.scale == 6);
    FAILS(consult_in_child("five", &four, &pair), COFFERDAM_CALLBACK_FAILED, "not four");

    cofferdam_kept kept = {.size = 5};
    OK(cofferdam_domain_set_up(child, count_once, "kept", NULL));
    CHECK(CALL(child, crash, 0, 0) == COFFERDAM_BAD_WRITE);
    CHECK(CALL(child, count_guest, 0, 0) == COFFERDAM_OK && returned == 2);
    OK(cofferdam_domain_set_up_output(child, &kept.from));
    OK(cofferdam_domain_free_keeping(child, &kept, 1));
    CHECK(strcmp(kept.to, "kept") == 0 && count_guest() == 1);
    free(kept.to);
    FAILS(cofferdam_domain_free(child), COFFERDAM_BAD_HANDLE, "has been freed");
}

static void crash_in_callback_guest(void) {
    child = first_domain(NULL, 0);
    consult_in_child("four", NULL, &(struct pair){1, 'x'});
    abort();
}

TEST(a_guest_uses_the_api) {
    cofferdam_domain *parent = first_domain(new_policy(), COFFERDAM_TRANSIENT);
    OK(CALL(parent, whole_api_guest, 0, 0));
    FAILS(CALL(parent, crash_in_callback_guest, 0, 0), COFFERDAM_BAD_WRITE, "0x8");
    CHECK(domains_now() == 1);
}

/* Each level makes the next, and the last one crashes. Returns the level that heard of it. */
static long descend_guest(long level, long escalating_from) {
    if (level == 3)
        crash();
    child = first_domain(NULL, level + 1 >= escalating_from ? COFFERDAM_ESCALATE : 0);
    if (CALL(child, descend_guest, level + 1, escalating_from) == COFFERDAM_OK)
        return returned;
    CHECK(cofferdam_error_details().cause == COFFERDAM_BAD_WRITE);
    return level;
}

TEST(a_failure_goes_up_as_far_as_it_is_sent) {
    cofferdam_domain *parent = first_domain(new_policy(), COFFERDAM_TRANSIENT);
    for (long level = 2; level >= 0; level--)
        CHECK(CALL(parent, descend_guest, 0, level + 2) == COFFERDAM_OK && returned == level);
    FAILS(CALL(parent, descend_guest, 0, 1), COFFERDAM_CALLBACK_FAILED, "bad write to 0x8");
    CHECK(cofferdam_error_details().cause == COFFERDAM_BAD_WRITE);
}

static cofferdam_domain *make_family_guest(long depth) {
    child = first_domain(NULL, 0);
    if (depth > 1)
        OK(CALL(child, make_family_guest, depth - 1, 0));
    return child;
}

static long roll_back_guest(cofferdam_domain *domain) { return cofferdam_domain_rollback(domain); }

TEST(children_die_with_their_parents_rollback) {
    cofferdam_domain *parent = first_domain(new_policy(), 0);
    for (int ending = 0; ending < 5; ending++) {
        OK(CALL(parent, make_family_guest, 2, 0));
        long handle = returned;
        OK(CALL(parent, count_guest, 0, 0));
        CHECK(domains_now() == 3);
        switch (ending) {
        case 0: OK(cofferdam_domain_rollback(parent)); break;
        case 1: CHECK(CALL(parent, crash, 0, 0) == COFFERDAM_BAD_WRITE); break;
        case 2: OK(cofferdam_domain_checkpoint(parent, NULL)); break;
        case 3:
            OK(cofferdam_domain_set_flags(parent, COFFERDAM_TRANSIENT));
            OK(CALL(parent, count_guest, 0, 0));
            OK(cofferdam_domain_set_flags(parent, COFFERDAM_PERSISTENT));
            break;
        case 4: OK(cofferdam_domain_free(parent)), parent = spawn(image, 0); break;
        }
        CHECK(domains_now() == 1);
        CHECK(CALL(parent, roll_back_guest, handle, 0) == COFFERDAM_OK && returned == COFFERDAM_BAD_HANDLE);
    }
}

static void use_image_guest(cofferdam_image *zlib, long is_given) {
    if (!is_given) {
        FAILS(cofferdam_domain_new(zlib, 0, &child), COFFERDAM_BAD_HANDLE, "nor given to it");
        return;
    }
    cofferdam_function bound = find(zlib, "compressBound", "long (long)");
    cofferdam_value result;
    cofferdam_counters counters;
    OK(cofferdam_call(spawn(zlib, 0), &bound, ARGS(cofferdam_int(0)), &result));
    CHECK(result.i == 13);
    FAILS(cofferdam_image_free(zlib), COFFERDAM_DENIED, "was given");
    FAILS(cofferdam_image_counters(zlib, &counters), COFFERDAM_DENIED, "only the host");
}

TEST(a_guest_names_only_what_it_made_or_was_given) {
    cofferdam_domain *parent = first_domain(new_policy(), 0), *other = spawn(image, 0);
    OK(CALL(parent, make_family_guest, 1, 0));
    cofferdam_domain *grandchild = (cofferdam_domain *)returned;
    CHECK(CALL(parent, roll_back_guest, grandchild, 0) == COFFERDAM_OK && returned == COFFERDAM_OK);
    CHECK(CALL(other, roll_back_guest, grandchild, 0) == COFFERDAM_OK && returned == COFFERDAM_BAD_HANDLE);
    CHECK(CALL(other, roll_back_guest, parent, 0) == COFFERDAM_OK && returned == COFFERDAM_BAD_HANDLE);
    CHECK(CALL(other, roll_back_guest, other, 0) == COFFERDAM_OK && returned == COFFERDAM_BAD_HANDLE);
    CHECK(cofferdam_domain_rollback(grandchild) == COFFERDAM_BAD_HANDLE);

    cofferdam_image *zlib = library("libz.so.1"), *privileged;
    OK(CALL(parent, use_image_guest, zlib, false));
    OK(cofferdam_domain_give_image(parent, zlib));
    OK(CALL(parent, use_image_guest, zlib, true));
    OK(CALL(other, use_image_guest, zlib, false));

    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_read(policy, "."));
    OK(cofferdam_image_open("libz.so.1", policy, &privileged));
    FAILS(cofferdam_domain_give_image(parent, privileged), COFFERDAM_DENIED, "no more than the guest");

    /* An image is loaded already, so it cannot take on what is hidden from the guest. */
    OK(cofferdam_policy_hide(policy, "secret"));
    FAILS(cofferdam_domain_give_image(first_domain(policy, 0), privileged), COFFERDAM_DENIED, "hidden");
}

static long open_guest(long flags) { return open(getenv("FILE") ? getenv("FILE") : "in/file", (int)flags) >= 0; }

static cofferdam_status never(cofferdam_domain **domain, void *context) { return (void)domain, (void)context, COFFERDAM_FAILED; }

static const char *within(const char *name) {
    static char path[4200];
    snprintf(path, sizeof path, "%s/%s", getenv("HERE"), name);
    return path;
}

static void policy_guest(void) {
    cofferdam_policy *policy = new_policy();
    FAILS(cofferdam_policy_read(policy, getenv("HERE")), COFFERDAM_DENIED, "not itself one of its grants");
    FAILS(cofferdam_policy_read(policy, within("in/..")), COFFERDAM_DENIED, "not itself one of its grants");
    FAILS(cofferdam_policy_write(policy, within("in")), COFFERDAM_DENIED, "not itself one of its grants");
    FAILS(cofferdam_policy_read(policy, within("out/inner")), COFFERDAM_DENIED, "could be replaced");
    FAILS(cofferdam_policy_env(policy, "LD_PRELOAD", "libz.so.1"), COFFERDAM_DENIED, "LD_PRELOAD");
    FAILS(cofferdam_policy_env(policy, "HERE", "there"), COFFERDAM_DENIED, "HERE");
    FAILS(cofferdam_policy_scratch_directory(policy), COFFERDAM_DENIED, "scratch");
    FAILS(cofferdam_policy_dangerously_allow_all_files_and_network(policy), COFFERDAM_DENIED, "network");
    FAILS(cofferdam_policy_dangerously_allow_reading_host_memory(policy), COFFERDAM_DENIED, "host's memory");
    FAILS(cofferdam_policy_engine(policy, engine_is("keys") ? "process" : "keys"), COFFERDAM_DENIED, "engine");
    FAILS(cofferdam_image_open("libz.so.1", NULL, &image), COFFERDAM_DENIED, "only its own code");

    cofferdam_pool *pool;
    cofferdam_program *program;
    CHECK(cofferdam_policy_descriptor(policy, 3, 1) == COFFERDAM_DENIED);
    CHECK(cofferdam_policy_load(policy, within("in/file")) == COFFERDAM_DENIED);
    CHECK(cofferdam_policy_parse("pass_env = ['HOME']", &policy) == COFFERDAM_DENIED);
    CHECK(cofferdam_isolate_set_policy(policy) == COFFERDAM_DENIED);
    CHECK(cofferdam_pool_new(1, never, NULL, &pool) == COFFERDAM_DENIED);
    CHECK(cofferdam_program_new((const char *[]){"true", NULL}, &program) == COFFERDAM_DENIED);
    CHECK(cofferdam_reinstall_signal_handlers() == COFFERDAM_DENIED);

    /* A child has nothing until it is granted, and no limit above its parent's. */
    CHECK(open_guest(O_RDONLY));
    CHECK(CALL(first_domain(NULL, 0), open_guest, O_RDONLY, 0) == COFFERDAM_OK && !returned);
    OK(cofferdam_policy_read(policy, within("in")));
    OK(cofferdam_policy_write(policy, within("out")));
    OK(cofferdam_policy_env(policy, "FILE", getenv("FILE")));
    OK(cofferdam_policy_max_descriptors(policy, 1000));
    child = first_domain(policy, 0);
    CHECK(CALL(child, open_guest, O_RDWR, 0) == COFFERDAM_OK && !returned);
    /* A refusal would tell this guest that the file exists. */
    char *refusals;
    OK(cofferdam_domain_refusals(child, &refusals));
    CHECK(*refusals == 0);
    for (int fd = 3; fd <= 8; fd++)
        CHECK(CALL(child, open_guest, O_RDONLY, 0) == COFFERDAM_OK && returned == (fd < 8));
}

TEST(a_childs_policy_is_at_most_its_parents) {
    CHECK(mkdir("in", 0700) == 0 && mkdir("out", 0700) == 0 && mkdir("out/inner", 0700) == 0);
    CHECK(creat("in/file", 0600) >= 0 && setenv("HERE", realpath(".", NULL), 1) == 0);
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_read(policy, within("in")));
    OK(cofferdam_policy_read(policy, within("out/inner")));
    OK(cofferdam_policy_write(policy, within("out")));
    OK(cofferdam_policy_env(policy, "HERE", getenv("HERE")));
    OK(cofferdam_policy_env(policy, "FILE", within("in/file")));
    OK(cofferdam_policy_env(policy, "COFFERDAM_TEST_ENGINE", getenv("COFFERDAM_TEST_ENGINE")));
    OK(cofferdam_policy_max_descriptors(policy, 8));
    /* The guest has returned, so its own checks have held. */
    FAILS(CALL(first_domain(policy, 0), policy_guest, 0, 0), COFFERDAM_REFUSED, "in/file");
    CHECK(cofferdam_error_details().exit_status == -1);
}

static long take_guest(long mebibytes) {
    static void *volatile block;
    free(block);
    return (block = malloc(mebibytes * MIB)) != NULL;
}

static void memory_guest(void) {
    child = first_domain(NULL, 0);
    OK(cofferdam_domain_set_memory_limit(child, UINT64_MAX));
    CHECK(CALL(child, take_guest, 60, 0) == COFFERDAM_OK && returned && !take_guest(60));
    OK(cofferdam_domain_rollback(child));
    CHECK(take_guest(60) && CALL(child, take_guest, 60, 0) == COFFERDAM_OK && !returned);

    cofferdam_region *region;
    FAILS(cofferdam_region_new(60 * MIB, &region), COFFERDAM_OUT_OF_MEMORY, "counts against it");
    CHECK(take_guest(0));
    OK(cofferdam_region_new(60 * MIB, &region));
    /* It is paid for while anybody has it. */
    OK(cofferdam_domain_grant(child, region, COFFERDAM_READ));
    OK(cofferdam_region_free(region));
    CHECK(!take_guest(60));
    OK(cofferdam_domain_free(child));
    CHECK(take_guest(60));

    int children = 0;
    while (cofferdam_domain_new(image, 0, &child) == COFFERDAM_OK)
        children++;
    CHECK(cofferdam_error_details().status == COFFERDAM_OUT_OF_MEMORY && children >= 1 && children <= 4);
}

static void hoard_guest(void) {
    cofferdam_policy *policy;
    int count = 0;
    while (cofferdam_policy_new(&policy) == COFFERDAM_OK)
        count++;
    CHECK(count == 256 && strstr(cofferdam_error(), "256 handles"));
}

TEST(what_a_guest_makes_counts_against_it) {
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_memory(policy, 100 * MIB));
    cofferdam_domain *parent = first_domain(policy, COFFERDAM_TRANSIENT);
    OK(CALL(parent, memory_guest, 0, 0));
    CHECK(CALL(parent, take_guest, 80, 0) == COFFERDAM_OK && returned);
    OK(CALL(parent, hoard_guest, 0, 0));
    OK(CALL(parent, hoard_guest, 0, 0));
}

static void spin_guest(void) {
    for (;;)
        continue;
}

static void wait_for_child_guest(long has_own_deadline) {
    if (!child)
        make_family_guest(1);
    OK(cofferdam_domain_set_timeout(child, has_own_deadline ? 0.02 : INFINITY));
    CHECK(CALL(child, spin_guest, 0, 0) == COFFERDAM_TIMEOUT);
}

TEST(a_childs_time_is_its_parents) {
    cofferdam_domain *parent = first_domain(new_policy(), 0);
    OK(CALL(parent, wait_for_child_guest, true, 0));
    OK(cofferdam_domain_set_timeout(parent, 0.1));
    CHECK(CALL(parent, wait_for_child_guest, false, 0) == COFFERDAM_TIMEOUT && domains_now() == 1);
}

static long *view(cofferdam_region *region) {
    cofferdam_span span;
    OK(cofferdam_region_span(region, &span));
    return span.data;
}

static long add_guest(long *place, long amount) { return amount ? *place += amount : *place; }

static long share_guest(cofferdam_region *region, long access) {
    if (!child)
        make_family_guest(1);
    return cofferdam_domain_grant(child, region, (cofferdam_access)access);
}

static long child_adds_guest(long *place, long amount) { return CALL(child, add_guest, place, amount); }

static long *own_region_guest(void) {
    cofferdam_region *region;
    OK(cofferdam_region_new(8, &region));
    *view(region) = 5;
    OK(share_guest(region, COFFERDAM_READ_WRITE));
    CHECK(child_adds_guest(view(region), 1) == COFFERDAM_OK && *view(region) == 6);
    long *freed = view(region);
    OK(cofferdam_domain_grant(child, region, COFFERDAM_NO_ACCESS));
    OK(cofferdam_region_free(region));
    CHECK(child_adds_guest(freed, 0) == COFFERDAM_BAD_READ);

    OK(cofferdam_region_new(8, &region));
    return view(region);
}

TEST(rights_to_a_region_pass_down_and_are_taken_back) {
    cofferdam_domain *parent = first_domain(new_policy(), 0);
    cofferdam_region *region;
    cofferdam_ptr ptr;
    OK(cofferdam_region_new(8, &region));
    OK(cofferdam_region_ptr(region, &ptr));
    CHECK(CALL(parent, share_guest, region, COFFERDAM_READ) == COFFERDAM_OK && returned == COFFERDAM_BAD_HANDLE);
    OK(cofferdam_domain_grant(parent, region, COFFERDAM_READ_WRITE));
    CHECK(CALL(parent, share_guest, region, COFFERDAM_READ_WRITE) == COFFERDAM_OK && returned == COFFERDAM_OK);
    CHECK(CALL(parent, child_adds_guest, ptr.address, 3) == COFFERDAM_OK && *view(region) == 3);

    OK(cofferdam_domain_grant(parent, region, COFFERDAM_READ));
    CHECK(CALL(parent, child_adds_guest, ptr.address, 3) == COFFERDAM_OK && returned == COFFERDAM_BAD_WRITE);
    CHECK(CALL(parent, child_adds_guest, ptr.address, 0) == COFFERDAM_OK && returned == COFFERDAM_OK);
    CHECK(CALL(parent, share_guest, region, COFFERDAM_READ_WRITE) == COFFERDAM_OK && returned == COFFERDAM_DENIED);
    OK(cofferdam_domain_grant(parent, region, COFFERDAM_NO_ACCESS));
    CHECK(CALL(parent, child_adds_guest, ptr.address, 0) == COFFERDAM_OK && returned == COFFERDAM_BAD_READ);

    OK(CALL(parent, own_region_guest, 0, 0));
    long own = returned;
    OK(CALL(parent, add_guest, own, 1));
    OK(cofferdam_domain_rollback(parent));
    CHECK(CALL(parent, add_guest, own, 0) == COFFERDAM_BAD_READ);
}

static void bad_pointers_guest(char *hosts, cofferdam_region *read_only) {
    child = first_domain(NULL, 0);
    cofferdam_ptr text = string_in(child, "from the child"), ptr;
    cofferdam_function function = OWN(image, count_guest, "long (struct { long a, b, c; })");
    char *const places[] = {hosts, (char *)8, (char *)-8l};
    for (size_t index = 0; index < 3; index++) {
        void *bad = places[index];
        CHECK(cofferdam_copy_in(child, bad, 8, &ptr) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_copy_in_string(child, bad, &ptr) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_read(child, text, bad, 8) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_alloc(child, 8, bad) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_call(child, bad, NULL, 0, NULL) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_call(child, &function, bad, 1, NULL) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_call(child, &function, ARGS(cofferdam_bytes(bad, 24)), NULL) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_isolate(increment, bad, 4, NULL) == COFFERDAM_BAD_POINTER);
        CHECK(cofferdam_isolate((int (*)(void *, size_t))(uintptr_t)bad, NULL, 0, NULL) == COFFERDAM_MISSING_SYMBOL);
    }
    CHECK(cofferdam_read(child, text, view(read_only), 8) == COFFERDAM_BAD_POINTER);
    CHECK(cofferdam_read(child, text, &ptr, 3000 * MIB) == COFFERDAM_BAD_POINTER);
    CHECK(cofferdam_copy_in(child, &ptr, SIZE_MAX, &ptr) == COFFERDAM_INVALID_INPUT);
    CHECK(cofferdam_call(child, &function, NULL, SIZE_MAX, NULL) == COFFERDAM_INVALID_INPUT);
    CHECK(cofferdam_domain_free_keeping(child, (cofferdam_kept[]){{.size = 0}}, SIZE_MAX) == COFFERDAM_INVALID_INPUT);
}

TEST(a_guests_pointers_lead_only_to_its_own_memory) {
    cofferdam_domain *parent = first_domain(new_policy(), 0);
    cofferdam_region *region;
    OK(cofferdam_region_new(8, &region));
    OK(cofferdam_domain_grant(parent, region, COFFERDAM_READ));
    char hosts[] = "the host's own";
    OK(CALL(parent, bad_pointers_guest, hosts, region));
    CHECK(strcmp(hosts, "the host's own") == 0 && *view(region) == 0);
}

static cofferdam_status while_loading;

__attribute__((constructor)) static void ask_too_early(void) {
    cofferdam_policy *policy;
    while_loading = cofferdam_policy_new(&policy);
}

static long early_status_guest(void) { return while_loading; }

TEST(a_guests_constructors_cannot_use_the_api) {
    OK(while_loading);
    CHECK(CALL(first_domain(new_policy(), 0), early_status_guest, 0, 0) == COFFERDAM_OK && returned == COFFERDAM_UNAVAILABLE);
}
