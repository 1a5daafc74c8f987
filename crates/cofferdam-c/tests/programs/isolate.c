/* cofferdam_isolate and cofferdam_fail. */
#include "check.h"

#include <ctype.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

static int shout(void *data, size_t size) {
    for (char *text = data; text < (char *)data + size; text++)
        *text = (char)toupper(*text);
    return (int)size;
}

static void shouts(void) {
    char text[] = "quiet";
    int result;
    OK(cofferdam_isolate(shout, text, 5, &result));
    CHECK(result == 5 && strcmp(text, "QUIET") == 0);
}

static int is_null(void *data, size_t size) { return !data && !size && cofferdam_is_guest(); }

TEST(data_is_copied_in_and_back) {
    shouts();
    int result = 0;
    OK(cofferdam_isolate(is_null, NULL, 0, &result));
    CHECK(result == 1 && !cofferdam_is_guest());

    size_t size = 8 << 20;
    char *large = memset(malloc(size), 'a', size);
    OK(cofferdam_isolate(shout, large, size, NULL));
    CHECK(large[0] == 'A' && large[size - 1] == 'A');

    FAILS(cofferdam_isolate(NULL, large, 1, NULL), COFFERDAM_INVALID_INPUT, "`function` is NULL");
    FAILS(cofferdam_isolate(shout, NULL, 1, NULL), COFFERDAM_INVALID_INPUT, "NULL");
    FAILS(cofferdam_isolate(shout, large, SIZE_MAX, NULL), COFFERDAM_INVALID_INPUT, "more than a domain holds");
    int (*not_code)(void *, size_t) = (int (*)(void *, size_t))(uintptr_t)large;
    FAILS(cofferdam_isolate(not_code, NULL, 0, NULL), COFFERDAM_INVALID_INPUT, "compiled function");
    shouts();
}

static int setting = 1, from_constructor;
__attribute__((constructor)) static void construct(void) { from_constructor = 20; }

static int look_around(void *data, size_t size) {
    (void)data, (void)size;
    /* What an earlier call left on the heap would be here. */
    char *volatile leftovers = malloc(1000);
    int has_leftovers = memmem(leftovers, 1000, "earlier", 7) != NULL;
    strcpy(leftovers + 100, "earlier");
    __asm__ volatile("" : : : "memory");
    free(leftovers);
    return 100 * has_leftovers + from_constructor + setting++;
}

TEST(each_call_sees_fresh_globals) {
    setting = 5;
    for (int call = 0, result; call < 3; call++) {
        OK(cofferdam_isolate(look_around, NULL, 0, &result));
        CHECK(result == 21 && setting == 5);
    }
}

static int misbehave(void *data, size_t size) {
    char how = *(char *)data;
    memset(data, '!', size);
    switch (how) {
    case 'w': crash(); break;
    case 'a': abort();
    case 'e': exit(0);
    case 'f': cofferdam_fail("bad \033[1mheader");
    case 'n': cofferdam_fail(NULL);
    case 'u': munmap((void *)(((uintptr_t)data + size - 8192) & ~4095ul), 4096); break;
    case 's': for (;;) continue;
    }
    return 0;
}

TEST(a_failure_leaves_the_data_and_the_result_alone) {
    static const struct { char how; int status; const char *words; } cases[] = {
        {'w', COFFERDAM_BAD_WRITE, "0x8"},
        {'a', COFFERDAM_ABORT, "abort"},
        {'e', COFFERDAM_EXITED, "status 0"},
        {'f', COFFERDAM_FAILED, "mheader"},
        {'n', COFFERDAM_FAILED, "no message"},
        {'u', COFFERDAM_BAD_POINTER, "no memory"},
    };
    static char data[1 << 20];
    for (size_t index = 0; index < sizeof cases / sizeof *cases; index++) {
        int result = 77;
        data[0] = cases[index].how;
        FAILS(cofferdam_isolate(misbehave, data, sizeof data, &result), cases[index].status, cases[index].words);
        CHECK(result == 77 && data[0] == cases[index].how && !memchr(data, '!', sizeof data));
        CHECK(!strchr(cofferdam_error(), '\033'));
        shouts();
    }
}

TEST(a_policy_applies_to_later_calls) {
    shouts();
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_memory(policy, 32 << 20));
    OK(cofferdam_isolate_set_policy(policy));
    char *large = calloc(40, 1 << 20);
    CHECK(cofferdam_isolate(shout, large, 40 << 20, NULL) == COFFERDAM_OUT_OF_MEMORY);
    shouts();

    /* It is the same status whether the time runs out in the call or in loading. */
    OK(cofferdam_policy_timeout(policy, 0.2));
    OK(cofferdam_isolate_set_policy(policy));
    CHECK(cofferdam_isolate(misbehave, (char[]){'s'}, 1, NULL) == COFFERDAM_TIMEOUT);
}

static void *shout_and_crash(void *unused) {
    for (int call = 0; call < 10; call++) {
        shouts();
        CHECK(cofferdam_isolate(misbehave, (char[]){'w'}, 1, NULL) == COFFERDAM_BAD_WRITE);
    }
    return unused;
}

TEST(threads_and_forked_children_isolate_at_once) {
    pthread_t threads[3];
    for (int index = 0; index < 3; index++)
        CHECK(pthread_create(&threads[index], NULL, shout_and_crash, NULL) == 0);
    /* The first child is forked while the threads are loading, and the rest inherit a domain. */
    for (int child = 0, status; child < 3; child++) {
        pid_t pid = fork();
        shout_and_crash(NULL);
        if (pid == 0)
            _exit(0);
        CHECK(waitpid(pid, &status, 0) == pid && status == 0);
    }
    for (int index = 0; index < 3; index++)
        CHECK(pthread_join(threads[index], NULL) == 0);
}

static void shout_from_a_destructor(void *unused) { (void)unused, shouts(); }

static void *shout_now_and_at_the_end(void *key) {
    pthread_setspecific(*(pthread_key_t *)key, key);
    shouts();
    return NULL;
}

TEST(it_works_while_a_thread_or_the_process_ends) {
    pthread_key_t key;
    pthread_t thread;
    CHECK(pthread_key_create(&key, shout_from_a_destructor) == 0 && atexit(shouts) == 0);
    CHECK(pthread_create(&thread, NULL, shout_now_and_at_the_end, &key) == 0 && pthread_join(thread, NULL) == 0);
    shouts();
}

TEST(failing_outside_a_domain_aborts) {
    int ends[2], status;
    char said[100] = "";
    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        dup2(ends[1], 2);
        cofferdam_fail("bad header");
    }
    CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    CHECK(read(ends[0], said, 99) > 0 && strstr(said, "outside a domain: bad header"));
}

static int try_to_read(void *path, size_t size) {
    if (!size)
        crash();
    return access(path, R_OK);
}

TEST(it_has_prepare_refusals_and_metrics) {
    char path[] = "secret", *refusals;
    fclose(fopen(path, "w"));
    OK(cofferdam_isolate_prepare(try_to_read));
    cofferdam_metrics metrics;
    OK(cofferdam_isolate_metrics(&metrics));
    CHECK(metrics.calls == 0 && metrics.domains == 1);

    shouts();
    FAILS(cofferdam_isolate(try_to_read, path, sizeof path, NULL), COFFERDAM_REFUSED, "secret");
    FAILS(cofferdam_isolate(try_to_read, NULL, 0, NULL), COFFERDAM_BAD_WRITE, "0x8");
    OK(cofferdam_isolate_metrics(&metrics));
    CHECK(metrics.calls == 3 && metrics.faults == 2 && metrics.refusals == 1 && metrics.nanoseconds);
    CHECK(metrics.failures[COFFERDAM_REFUSED] == 1 && metrics.failures[COFFERDAM_BAD_WRITE] == 1);
    OK(cofferdam_isolate_refusals(&refusals));
    CHECK(strstr(refusals, "secret") && strstr(refusals, "cofferdam_policy_read"));
    free(refusals);
}

TEST(a_failure_can_be_kept_and_recalled) {
    cofferdam_failure *failure;
    FAILS(cofferdam_isolate(try_to_read, NULL, 0, NULL), COFFERDAM_BAD_WRITE, "0x8");
    char *fingerprint = strdup(cofferdam_error_fingerprint());
    OK(cofferdam_failure_keep(&failure));
    FAILS(cofferdam_isolate(NULL, NULL, 0, NULL), COFFERDAM_INVALID_INPUT, "NULL");
    CHECK(strlen(fingerprint) == 16 && !*cofferdam_error_fingerprint());
    FAILS(cofferdam_failure_recall(failure), COFFERDAM_BAD_WRITE, "0x8");
    CHECK(strcmp(fingerprint, cofferdam_error_fingerprint()) == 0);
    OK(cofferdam_failure_free(failure));
    FAILS(cofferdam_failure_recall(failure), COFFERDAM_BAD_HANDLE, "failure");
    free(fingerprint);
}

static int pry(void *data, size_t size) {
    (void)data, (void)size;
    cofferdam_metrics metrics;
    char *refusals;
    FAILS(cofferdam_isolate_metrics(&metrics), COFFERDAM_DENIED, "only the host");
    FAILS(cofferdam_isolate_refusals(&refusals), COFFERDAM_DENIED, "only the host");
    FAILS(cofferdam_policy_core_directory(new_policy(), "/tmp"), COFFERDAM_DENIED, "only the host");
    return 0;
}

TEST(a_guest_sees_no_refusals_and_places_no_core_files) { OK(cofferdam_isolate(pry, NULL, 0, NULL)); }
