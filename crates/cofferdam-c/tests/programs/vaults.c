#include "check.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#define EACH_TECHNIQUE(technique)                                                                  \
    for (const char *const *next_ = techniques(), *technique; (technique = *next_++);)

static const char *const *techniques(void) {
    static const char *const all[] = {"keys", "pages", "cipher", NULL};
    cofferdam_vault *probe = cofferdam_vault_new("probe", 1, "keys");
    CHECK(probe || strstr(cofferdam_error(), "protection keys"));
    cofferdam_vault_free(probe);
    return probe ? all : all + 1;
}

static void put(void *bytes, size_t size, void *text) { snprintf(bytes, size, "%s", (char *)text); }
static void get(void *bytes, size_t size, void *text) { memcpy(text, bytes, size < 32 ? size : 32); }

static bool holds(cofferdam_vault *vault, const char *expected) {
    char text[33] = "";
    OK(cofferdam_vault_with(vault, 0, get, text));
    return strcmp(text, expected) == 0;
}

static cofferdam_vault_state state_of(cofferdam_vault *vault) {
    cofferdam_vault_state state;
    OK(cofferdam_vault_query(vault, &state));
    return state;
}

/* What a stray read would see: the kernel fails where the CPU would fault. */
static bool shows(const void *address, const char *text) {
    int ends[2];
    char seen[32] = "";
    CHECK(pipe(ends) == 0);
    bool is_read = write(ends[1], address, strlen(text)) > 0 && read(ends[0], seen, sizeof seen) > 0;
    close(ends[0]), close(ends[1]);
    return is_read && strcmp(seen, text) == 0;
}

static bool write_stops_process(char *address, const char *words) {
    int ends[2], status;
    char said[512] = "";
    CHECK(pipe(ends) == 0);
    if (fork() == 0) {
        dup2(ends[1], STDERR_FILENO);
        *(volatile char *)address = 1;
        _exit(0);
    }
    close(ends[1]);
    CHECK(wait(&status) > 0 && read(ends[0], said, sizeof said - 1) >= 0);
    return WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV && strstr(said, words);
}

TEST(a_secret_is_there_only_inside_a_scope) {
    EACH_TECHNIQUE(technique) {
        cofferdam_vault *vault = cofferdam_vault_new("key", 32, technique);
        CHECK(holds(vault, ""));
        OK(cofferdam_vault_with(vault, 1, put, "sesame"));
        cofferdam_vault_state state = state_of(vault);
        CHECK(holds(vault, "sesame") && !shows(state.bytes.data, "sesame"));
        CHECK(state.bytes.size == 32 && strcmp(state.technique, technique) == 0);
        cofferdam_vault_free(vault);
        FAILS(cofferdam_vault_with(vault, 0, get, NULL), COFFERDAM_BAD_HANDLE, "freed");
    }
}

TEST(mistakes_are_errors) {
    CHECK(!cofferdam_vault_new("key", 32, "magic") && strstr(cofferdam_error(), "pages or cipher"));
    CHECK(!cofferdam_vault_new(NULL, 32, NULL) && strstr(cofferdam_error(), "`name` is NULL"));
    CHECK(!cofferdam_vault_new("key", SIZE_MAX, NULL) && strstr(cofferdam_error(), "4 GiB"));
    cofferdam_vault *vault = cofferdam_vault_new("key", 32, NULL);
    FAILS(cofferdam_vault_with(NULL, 0, get, NULL), COFFERDAM_BAD_HANDLE, "NULL");
    FAILS(cofferdam_vault_with(vault, 0, NULL, NULL), COFFERDAM_INVALID_INPUT, "NULL");
    FAILS(cofferdam_vault_close(vault), COFFERDAM_INVALID_INPUT, "has not opened");
    FAILS(cofferdam_vault_make("key", 1, NULL, 8, &vault), COFFERDAM_INVALID_INPUT, "flags");
    FAILS(cofferdam_vault_make("key", 1, "cipher", COFFERDAM_EXECUTE_ONLY, &vault), COFFERDAM_INVALID_INPUT,
          "execute-only");
    cofferdam_vault_free(vault), cofferdam_vault_free(vault), cofferdam_vault_free(NULL);
}

TEST(open_and_close_nest_and_a_closed_vault_names_itself) {
    cofferdam_vault *vault = cofferdam_vault_new("session key", 32, NULL);
    char *bytes = state_of(vault).bytes.data;
    OK(cofferdam_vault_set_pinned(vault, true));
    OK(cofferdam_vault_open(vault, 0));
    CHECK(state_of(vault).access == COFFERDAM_READ);
    OK(cofferdam_vault_open(vault, 1));
    CHECK(state_of(vault).access == COFFERDAM_READ_WRITE);
    strcpy(bytes, "sesame");
    OK(cofferdam_vault_close(vault));
    CHECK(shows(bytes, "sesame"));
    OK(cofferdam_vault_close(vault));
    CHECK(state_of(vault).access == COFFERDAM_NO_ACCESS && write_stops_process(bytes, "session key"));
}

static void *free_it(void *vault) { return cofferdam_vault_free(vault), NULL; }

TEST(a_scope_can_be_closed_after_another_thread_has_freed_the_vault) {
    cofferdam_vault *vault = cofferdam_vault_new("key", 32, NULL);
    char *bytes = state_of(vault).bytes.data;
    pthread_t thread;
    OK(cofferdam_vault_open(vault, 1));
    CHECK(!pthread_create(&thread, NULL, free_it, vault) && !pthread_join(thread, NULL));
    CHECK(shows(strcpy(bytes, "sesame"), "sesame"));
    OK(cofferdam_vault_close(vault));
    CHECK(!shows(bytes, "sesame"));
}

TEST(anybody_can_read_an_integrity_only_vault) {
    cofferdam_vault *vault;
    OK(cofferdam_vault_make("table", 32, NULL, COFFERDAM_INTEGRITY_ONLY, &vault));
    OK(cofferdam_vault_with(vault, 1, put, "public"));
    char *bytes = state_of(vault).bytes.data;
    CHECK(strcmp(bytes, "public") == 0 && write_stops_process(bytes, "table"));
}

TEST(a_file_is_read_into_one) {
    FILE *file = fopen("key", "w");
    CHECK(fputs("from a file", file) > 0 && fclose(file) == 0);
    cofferdam_vault *vault;
    OK(cofferdam_vault_from_file("key", "key", NULL, 0, &vault));
    CHECK(holds(vault, "from a file") && state_of(vault).bytes.size == 11);
    FAILS(cofferdam_vault_from_file("key", "none", NULL, 0, &vault), COFFERDAM_NOT_FOUND, "none");
}

TEST(adopted_pages_are_given_back_as_they_were) {
    size_t size = (size_t)getpagesize();
    char *page = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    strcpy(page, "mine");
    cofferdam_vault *vault;
    cofferdam_span whole = {page, size}, part = {page, 10};
    FAILS(cofferdam_vault_adopt("page", part, COFFERDAM_READ_WRITE, NULL, 0, &vault),
          COFFERDAM_INVALID_INPUT, "whole pages");
    OK(cofferdam_vault_adopt("page", whole, COFFERDAM_READ_WRITE, NULL, 0, &vault));
    CHECK(!shows(page, "mine") && holds(vault, "mine"));
    cofferdam_vault_free(vault);
    CHECK(shows(page, "mine"));
}

TEST(a_block_is_wiped_when_it_is_released) {
    cofferdam_vault *vault = cofferdam_vault_new("small keys", 32, NULL);
    void *first, *second, *third;
    OK(cofferdam_vault_alloc(vault, 16, &first)), OK(cofferdam_vault_alloc(vault, 16, &second));
    FAILS(cofferdam_vault_alloc(vault, 1, &third), COFFERDAM_OUT_OF_MEMORY, "no room");
    OK(cofferdam_vault_with(vault, 1, put, "sesame"));
    FAILS(cofferdam_vault_release(vault, &third), COFFERDAM_INVALID_INPUT, "no block");
    OK(cofferdam_vault_release(vault, first));
    CHECK(holds(vault, "") && (char *)second == (char *)first + 16);
}

static void capitalise(char *text) { text[0] -= 'a' - 'A'; }

static cofferdam_status call_with_bytes(cofferdam_domain *domain, const cofferdam_ptr *bytes, void *function) {
    return cofferdam_call(domain, function, ARGS(cofferdam_pointer(*bytes)), NULL);
}

TEST(a_domain_is_granted_one) {
    cofferdam_image *image = own_image(new_policy());
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function function = OWN(image, capitalise, "void (char *)");
    cofferdam_vault *vault = cofferdam_vault_new("key", 32, NULL);
    OK(cofferdam_vault_with(vault, 1, put, "sesame"));
    CHECK(cofferdam_domain_with_vault(domain, vault, 0, call_with_bytes, &function) == COFFERDAM_BAD_WRITE);
    CHECK(holds(vault, "sesame"));
    OK(cofferdam_domain_with_vault(domain, vault, 1, call_with_bytes, &function));
    CHECK(holds(vault, "Sesame"));
}

static int reach_for(void *vault, size_t size) {
    (void)size;
    CHECK(!cofferdam_vault_new("mine", 1, NULL) && cofferdam_error_details().status == COFFERDAM_DENIED);
    return cofferdam_vault_with(*(cofferdam_vault **)vault, 1, put, "stolen");
}

TEST(a_guest_can_neither_make_nor_name_one) {
    cofferdam_vault *vault = cofferdam_vault_new("key", 32, NULL);
    int status;
    OK(cofferdam_isolate(reach_for, &vault, sizeof vault, &status));
    CHECK(status == COFFERDAM_BAD_HANDLE && holds(vault, ""));
}

static void spill(void *where) {
    volatile char local[] = "spilt";
    *(volatile uintptr_t *)where = (uintptr_t)local;
}

TEST(what_is_spilt_on_a_vaults_stack_cannot_be_found) {
    EACH_TECHNIQUE(technique) {
        cofferdam_stack *stack;
        cofferdam_thread *thread;
        intptr_t here = 0, there = 0;
        OK(cofferdam_stack_new("signer", 64 << 10, technique, 0, &stack));
        OK(cofferdam_stack_run(stack, spill, &here));
        CHECK(here && !shows((char *)here, "spilt"));
        OK(cofferdam_stack_spawn(stack, spill, &there, &thread));
        OK(cofferdam_thread_join(thread));
        CHECK(there && labs(there - here) < 64 << 10);
        FAILS(cofferdam_stack_free(stack), COFFERDAM_BAD_HANDLE, "freed");
    }
}

TEST(a_sealed_pointer_cannot_be_forged_moved_or_kept) {
    int object;
    void *opened = NULL;
    cofferdam_seal *seal;
    cofferdam_sealed sealed;
    OK(cofferdam_seal_new(&object, &seal));
    OK(cofferdam_seal_pointer(seal, (uintptr_t)&sealed, &sealed));
    OK(cofferdam_sealed_open(&sealed, (uintptr_t)&sealed, &opened));
    CHECK(opened == &object);
    cofferdam_sealed copy = sealed;
    FAILS(cofferdam_sealed_open(&copy, (uintptr_t)&copy, &opened), COFFERDAM_TAMPERED, "context");
    copy.words[0] += 4;
    FAILS(cofferdam_sealed_open(&copy, (uintptr_t)&sealed, &opened), COFFERDAM_TAMPERED, "forged");
    OK(cofferdam_seal_free(seal));
    FAILS(cofferdam_sealed_open(&sealed, (uintptr_t)&sealed, &opened), COFFERDAM_TAMPERED, "revoked");
}

static char *keep_secret(void) { return strdup("sesame"); }

static int ask_private_child(void *unused, size_t size) {
    (void)unused, (void)size;
    cofferdam_policy *policy;
    OK(cofferdam_policy_new(&policy)), OK(cofferdam_policy_private(policy));
    cofferdam_image *image = own_image(policy);
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function function = OWN(image, keep_secret, "char *(void)");
    cofferdam_value secret;
    char text[7], *engine;
    OK(cofferdam_call(domain, &function, NULL, 0, &secret));
    FAILS(cofferdam_read(domain, secret.ptr, text, sizeof text), COFFERDAM_BAD_POINTER, "private");
    OK(cofferdam_domain_engine(domain, &engine));
    return engine[0];
}

TEST(a_private_domain_is_closed_to_its_parent) {
    int engine = ask_private_child(NULL, 0);
    CHECK(engine == 'k' || engine == 'p');
    OK(cofferdam_isolate(ask_private_child, NULL, 0, &engine));
    CHECK(engine == (engine_is("keys") ? 'k' : 'p'));
}
