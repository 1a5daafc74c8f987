// Features that not every file system has. FEATURE names the one to check.
#include "check.h"

#include <sys/xattr.h>

void acls(void) {
    // Version 2, and then the owner, the group and the others.
    const uint32_t acl[] = {2, 0x70001, ~0u, 0x70004, ~0u, 0x40020, ~0u};
    mode_t before = umask(027);
    CHECK(mkdir("open", 0777) == 0);
    CHECK(setxattr("open", "system.posix_acl_default", acl, sizeof acl, 0) == 0);
    CHECK(close(creat("open/file", 0666)) == 0 && mode_of("open/file") == 0664);
    umask(before);
}

void attributes(void) {
    char value[64] = "";
    int fd = file_with("labelled", "");
    CHECK(fsetxattr(fd, "user.shade", "teal", 4, 0) == 0);
    CHECK(getxattr("labelled", "user.shade", NULL, 0) == 4);
    FAILS(getxattr("labelled", "user.shade", value, 3), ERANGE);
    CHECK(lgetxattr("labelled", "user.shade", value, 64) == 4 && !strcmp(value, "teal"));
    FAILS(setxattr("labelled", "user.shade", "", 0, XATTR_CREATE), EEXIST);
    ssize_t length = flistxattr(fd, value, sizeof value);
    CHECK(length > 0 && memmem(value, length, "user.shade", 11));
    CHECK(removexattr("labelled", "user.shade") == 0);
    FAILS(fgetxattr(fd, "user.shade", value, 64), ENODATA);
}

void unnamed_files(void) {
    char path[64];
    int fd = open(".", O_TMPFILE | O_RDWR, 0600);
    sprintf(path, "/proc/self/fd/%d", fd);
    CHECK(write(fd, "late", 4) == 4 && !strcmp(text_of(path), "late"));
    CHECK(linkat(AT_FDCWD, path, AT_FDCWD, "named", AT_SYMLINK_FOLLOW) == 0);
    CHECK(!strcmp(text_of("named"), "late"));
}

static void checks(void) { FEATURE(); }
