/* Policies, policy files and whole programs. */
#include "check.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/stat.h>

static void put(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static bool can_open(cofferdam_image *image, const char *name, int flags) {
    char path[4200], directory[4096];
    snprintf(path, sizeof path, "%s/%s", name[0] == '/' ? "" : getcwd(directory, sizeof directory), name);
    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function function = find(image, "open", "int (const char *, int, ..., int)");
    cofferdam_value fd;
    cofferdam_status status = cofferdam_call(
        domain, &function, ARGS(cofferdam_pointer(string_in(domain, path)), cofferdam_int(flags), cofferdam_int(0600)), &fd);
    CHECK(status == COFFERDAM_OK || (status == COFFERDAM_REFUSED && strstr(cofferdam_error(), "with cofferdam_policy_")));
    return status == COFFERDAM_OK && fd.i >= 0;
}

static cofferdam_image *libc_under(const cofferdam_policy *policy) {
    cofferdam_image *image;
    OK(cofferdam_image_open("libc.so.6", policy, &image));
    return image;
}

static int64_t call(cofferdam_image *image, const char *name, cofferdam_value a, int b, int c) {
    cofferdam_function function = find(image, name, "int (int, int, int)");
    cofferdam_value result;
    OK(cofferdam_call(spawn(image, 0), &function, ARGS(a, cofferdam_int(b), cofferdam_int(c)), &result));
    return result.i;
}

TEST(grants) {
    CHECK(mkdir("in", 0700) == 0 && mkdir("out", 0700) == 0);
    put("in/file", ""), put("secret", "");
    int ends[2];
    CHECK(pipe(ends) == 0);
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_read(policy, "in"));
    OK(cofferdam_policy_write(policy, "out"));
    put("in/hidden", "");
    OK(cofferdam_policy_hide(policy, "in/hidden"));
    OK(cofferdam_policy_preset(policy, "users"));
    OK(cofferdam_policy_discard_output(policy));
    FAILS(cofferdam_policy_preset(policy, "all"), COFFERDAM_INVALID_INPUT, "fonts");
    OK(cofferdam_policy_env(policy, "COLOUR", "blue"));
    OK(cofferdam_policy_descriptor(policy, 1, ends[1]));
    FAILS(cofferdam_policy_descriptor(policy, 1, -1), COFFERDAM_INVALID_INPUT, "descriptor -1");
    FAILS(cofferdam_policy_descriptor(policy, -1, 1), COFFERDAM_INVALID_INPUT, "0 to 65535");
    FAILS(cofferdam_policy_engine(policy, "steam"), COFFERDAM_INVALID_INPUT, "translate");
    close(ends[1]);
    cofferdam_image *image = libc_under(policy);
    CHECK(can_open(image, "in/file", O_RDONLY) && !can_open(image, "in/file", O_RDWR));
    CHECK(can_open(image, "out/new", O_WRONLY | O_CREAT) && !can_open(image, "secret", O_RDONLY));
    CHECK(can_open(image, "/etc/passwd", O_RDONLY) && !can_open(image, "in/hidden", O_RDONLY));
    cofferdam_function open_socket = find(image, "socket", "int (int, int, int)");
    FAILS(cofferdam_call(spawn(image, 0), &open_socket, ARGS(cofferdam_int(AF_INET), cofferdam_int(SOCK_STREAM), cofferdam_int(0)), NULL),
          COFFERDAM_REFUSED, "cofferdam_policy_dangerously_allow_all_files_and_network");

    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function get = find(image, "getenv", "char *(char *)"), print = find(image, "dprintf", "int (int, char *)");
    cofferdam_value colour;
    char printed[8] = "";
    OK(cofferdam_call(domain, &get, ARGS(cofferdam_pointer(string_in(domain, "COLOUR"))), &colour));
    OK(cofferdam_call(domain, &print, ARGS(cofferdam_int(1), colour), NULL));
    CHECK(read(ends[0], printed, 7) == 4 && strcmp(printed, "blue") == 0);

    /* An image keeps the policy as it was. */
    OK(cofferdam_policy_dangerously_allow_all_files_and_network(policy));
    CHECK(!can_open(image, "secret", O_RDONLY));
    image = libc_under(policy);
    CHECK(can_open(image, "secret", O_RDWR) && call(image, "socket", cofferdam_int(AF_INET), SOCK_STREAM, 0) > 0);

    policy = new_policy();
    OK(cofferdam_policy_scratch_directory(policy));
    CHECK(can_open(libc_under(policy), "/tmp/cofferdam-scratch-test", O_WRONLY | O_CREAT));
    CHECK(access("/tmp/cofferdam-scratch-test", F_OK) == -1);
}

static void *nothing(void *argument) { return argument; }
static int start_thread(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, nothing, NULL);
}

static int use_stack(int kibibytes) {
    volatile char room[1024];
    room[0] = 0;
    return kibibytes > 0 ? use_stack(kibibytes - 1) + room[0] : 0;
}

TEST(limits) {
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_timeout(policy, 60));
    OK(cofferdam_policy_memory(policy, 64 << 20));
    OK(cofferdam_policy_stack(policy, 256 << 10));
    OK(cofferdam_policy_max_descriptors(policy, 10));
    OK(cofferdam_policy_max_threads(policy, 1));
    OK(cofferdam_policy_max_processes(policy, 1));
    OK(cofferdam_policy_cpus(policy, 1));
    FAILS(cofferdam_policy_timeout(policy, -1), COFFERDAM_INVALID_INPUT, "-1");
    cofferdam_image *image = own_image(policy);
    CHECK(call(image, "dup2", cofferdam_int(1), 9, 0) == 9 && call(image, "dup2", cofferdam_int(1), 10, 0) == -1);

    cofferdam_domain *domain = spawn(image, 0);
    cofferdam_function deep = OWN(image, use_stack, "int (int)"), start = OWN(image, start_thread, "int (void)");
    cofferdam_value result;
    cofferdam_ptr ptr;
    CHECK(cofferdam_alloc(domain, 64 << 20, &ptr) == COFFERDAM_OUT_OF_MEMORY);
    OK(cofferdam_call(domain, &deep, ARGS(cofferdam_int(100)), NULL));
    CHECK(cofferdam_call(domain, &deep, ARGS(cofferdam_int(1000)), NULL) == COFFERDAM_STACK_OVERFLOW);
    OK(cofferdam_call(domain, &start, NULL, 0, &result));
    CHECK(result.i != 0);

    OK(cofferdam_policy_max_mappings(policy, 2));
    CHECK(cofferdam_image_open("libc.so.6", policy, &image) != COFFERDAM_OK);
    policy = new_policy();
    OK(cofferdam_policy_timeout(policy, 1e-6));
    OK(cofferdam_image_open("libc.so.6", policy, &image));
}

TEST(options_of_one_engine) {
    cofferdam_image *image;
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_check_return_addresses(policy));
    cofferdam_status status = cofferdam_image_open("libc.so.6", policy, &image);
    CHECK(status == (engine_is("translate") || engine_is("auto") ? COFFERDAM_OK : COFFERDAM_UNSUPPORTED));

    policy = new_policy();
    OK(cofferdam_policy_strict_inspection(policy));
    OK(cofferdam_policy_allow_swap(policy));
    OK(cofferdam_image_open("libz.so.1", policy, &image));
    OK(cofferdam_policy_dangerously_allow_reading_host_memory(policy));
    if (!engine_is("keys")) {
        CHECK(cofferdam_image_open("libc.so.6", policy, &image) == COFFERDAM_UNSUPPORTED);
        return;
    }
    cofferdam_domain *domain = spawn(image = libc_under(policy), 0);
    cofferdam_function length = find(image, "strlen", "size_t (const char *)");
    cofferdam_ptr hosts;
    cofferdam_value result;
    OK(cofferdam_ptr_from_address(domain, (uintptr_t) "the host's", &hosts));
    OK(cofferdam_call(domain, &length, ARGS(cofferdam_pointer(hosts)), &result));
    CHECK(result.u == 10);
}

TEST(policy_files) {
    put("my data", ""), put("other", "");
    put("policy.toml", "\xef\xbb\xbfread = [\"my data\"]\r\ntimeout = \"60s\"\r\n");
    put("wrong.toml", "read = [\"other\"]\nraed = []\n");
    cofferdam_policy *policy = new_policy();
    OK(cofferdam_policy_load(policy, "policy.toml"));
    FAILS(cofferdam_policy_load(policy, "wrong.toml"), COFFERDAM_INVALID_INPUT, "line 2");
    FAILS(cofferdam_policy_load(policy, "absent.toml"), COFFERDAM_NOT_FOUND, "absent.toml");
    cofferdam_image *image = libc_under(policy);
    CHECK(can_open(image, "my data", O_RDONLY) && !can_open(image, "other", O_RDONLY));

    FAILS(cofferdam_policy_parse("memory = 'lots'", &policy), COFFERDAM_INVALID_INPUT, "line 1");
    OK(cofferdam_policy_parse("read = ['other']", &policy));
    CHECK(can_open(libc_under(policy), "other", O_RDONLY));
}

static void *terminate(void *program) {
    OK(cofferdam_program_signal(program, SIGTERM));
    return NULL;
}

TEST(programs) {
    cofferdam_policy *policy = new_policy();
    cofferdam_program *program;
    int status;
    char *refusals;
    OK(cofferdam_program_new((const char *[]){"cat", "/etc/passwd", NULL}, &program));
    FAILS(cofferdam_program_run(program, policy, &status), COFFERDAM_REFUSED, "cofferdam_policy_read");
    CHECK(cofferdam_error_details().exit_status == 1);
    OK(cofferdam_program_refusals(program, &refusals));
    CHECK(strstr(refusals, "/etc/passwd"));
    FAILS(cofferdam_program_run(program, policy, &status), COFFERDAM_INVALID_INPUT, "has run");
    FAILS(cofferdam_program_new((const char *[]){NULL}, &program), COFFERDAM_INVALID_INPUT, "no program");

    pthread_t thread;
    OK(cofferdam_program_new((const char *[]){"sleep", "1000", NULL}, &program));
    FAILS(cofferdam_program_signal(program, 0), COFFERDAM_INVALID_INPUT, "1 to 64");
    CHECK(pthread_create(&thread, NULL, terminate, program) == 0);
    FAILS(cofferdam_program_run(program, policy, &status), COFFERDAM_KILLED, "SIGTERM");
    CHECK(cofferdam_error_details().signal == SIGTERM && pthread_join(thread, NULL) == 0);
}
