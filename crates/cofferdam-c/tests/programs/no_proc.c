/* A host that has no /proc. */
#include "check.h"

#include <sched.h>
#include <sys/mount.h>

static int add_one(void *data, size_t size) { return (void)size, ++*(int *)data; }

__attribute__((noinline)) static int stumble(void *data, size_t size) { return (void)data, crash(), (int)size; }

TEST(all_works_with_no_proc) {
    if (access("/proc/self", F_OK) == 0) {
        char self[4096] = {0};
        CHECK(readlink("/proc/self/exe", self, sizeof self - 1) > 0);
        CHECK(unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 && mount("none", "/proc", "tmpfs", 0, NULL) == 0);
        /* It starts again by a relative path, and then leaves the directory. */
        CHECK(symlink(self, "host") == 0);
        CHECK(execl("./host", "another name", "all_works_with_no_proc", (char *)NULL) == 0);
    }
    int number = 1;
    CHECK(chdir("/") == 0);
    OK(cofferdam_isolate(add_one, &number, sizeof number, NULL));
    CHECK(number == 2 && cofferdam_isolate(stumble, NULL, 0, NULL) == COFFERDAM_BAD_WRITE);
    CHECK(strstr(cofferdam_error_report(), "stumble"));
    find(library("libz.so.1"), "crc32", "void (void)");
}
