#include "check.h"

#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/timerfd.h>
#include <sys/xattr.h>

static mode_t mode_of(const char *name) {
    struct stat status;
    CHECK(stat(name, &status) == 0);
    return status.st_mode & 07777;
}

static void modes(void) {
    mode_t before = umask(0);
    CHECK(mkdir("open", 0777) == 0 && mode_of("open") == 0777);
    CHECK(umask(027) == 0);
    CHECK(close(creat("masked", 0666)) == 0 && mode_of("masked") == 0640);
    CHECK(chmod("open", 02770) == 0 && mode_of("open") == 02770);

    // Version 2, and then the owner, the group and the others.
    const uint32_t acl[] = {2, 0x70001, ~0u, 0x70004, ~0u, 0x40020, ~0u};
    if (setxattr("open", "system.posix_acl_default", acl, sizeof acl, 0) == 0) {
        CHECK(close(creat("open/file", 0666)) == 0 && mode_of("open/file") == 0664);
    } else {
        CHECK(errno == ENOTSUP);
        puts("NOT TESTED: this file system has no ACLs");
    }
    umask(before);
}

static void attributes(void) {
    char value[64] = "";
    int fd = file_with("labelled", "");
    if (fsetxattr(fd, "user.shade", "teal", 4, 0) == -1) {
        CHECK(errno == ENOTSUP);
        puts("NOT TESTED: this file system has no attributes");
        return;
    }
    CHECK(getxattr("labelled", "user.shade", NULL, 0) == 4);
    FAILS(getxattr("labelled", "user.shade", value, 3), ERANGE);
    CHECK(lgetxattr("labelled", "user.shade", value, 64) == 4 && !strcmp(value, "teal"));
    FAILS(setxattr("labelled", "user.shade", "", 0, XATTR_CREATE), EEXIST);
    ssize_t length = flistxattr(fd, value, sizeof value);
    CHECK(length > 0 && memmem(value, length, "user.shade", 11));
    CHECK(removexattr("labelled", "user.shade") == 0);
    FAILS(fgetxattr(fd, "user.shade", value, 64), ENODATA);
}

static void copying(void) {
    int from = file_with("from", "abcdefghij"), to = file_with("to", ""), first[2], second[2];
    off_t offset = 8;
    CHECK(sendfile(to, from, &offset, 100) == 2 && offset == 10);
    CHECK(sendfile(to, from, NULL, 2) == 2 && lseek(from, 0, SEEK_CUR) == 2);
    CHECK(copy_file_range(from, NULL, to, NULL, 3, 0) == 3 && lseek(to, 0, SEEK_CUR) == 7);
    CHECK(pipe(first) == 0 && pipe(second) == 0);
    FAILS(splice(first[0], NULL, to, NULL, 1, SPLICE_F_NONBLOCK), EAGAIN);
    CHECK(splice(from, NULL, first[1], NULL, 2, 0) == 2 && tee(first[0], second[1], 9, 0) == 2);
    CHECK(splice(first[0], NULL, to, NULL, 9, 0) == 2 && splice(second[0], NULL, to, NULL, 9, 0) == 2);
    CHECK(!strcmp(text_of("to"), "ijabcdefgfg"));
}

static void unnamed_files(void) {
    char path[64];
    int fd = open(".", O_TMPFILE | O_RDWR, 0600);
    if (fd == -1) {
        CHECK(errno == ENOTSUP);
        puts("NOT TESTED: this file system has no O_TMPFILE");
    } else {
        sprintf(path, "/proc/self/fd/%d", fd);
        CHECK(write(fd, "late", 4) == 4 && !strcmp(text_of(path), "late"));
        CHECK(linkat(AT_FDCWD, path, AT_FDCWD, "named", AT_SYMLINK_FOLLOW) == 0);
        CHECK(!strcmp(text_of("named"), "late"));
    }
    fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    CHECK(write(fd, "kept", 4) == 4 && fcntl(fd, F_ADD_SEALS, F_SEAL_GROW) == 0);
    CHECK(!memcmp(mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0), "kept", 4));
    FAILS(write(fd, "more", 4), EPERM);
}

static void events(void) {
    int timer = timerfd_create(CLOCK_MONOTONIC, 0), watcher = inotify_init1(IN_NONBLOCK);
    uint64_t expiries;
    CHECK(timerfd_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 2000000}, NULL) == 0);
    CHECK(read(timer, &expiries, 8) == 8 && expiries == 1);

    struct inotify_event *event = (void *)pages(1, MAP_PRIVATE);
    CHECK(mkdir("watched", 0700) == 0 && inotify_add_watch(watcher, "watched", IN_CREATE) >= 0);
    FAILS(read(watcher, event, PAGE), EAGAIN);
    file_with("watched/news", "");
    CHECK(read(watcher, event, PAGE) > 0 && !strcmp(event->name, "news"));

    int set = epoll_create1(0), twin = dup(watcher);
    struct epoll_event wanted = {.events = EPOLLIN}, ready[3];
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, watcher, &wanted) == 0);
    CHECK(epoll_ctl(set, EPOLL_CTL_ADD, twin, &wanted) == 0);
    FAILS(epoll_ctl(set, EPOLL_CTL_ADD, twin, &wanted), EEXIST);
    file_with("watched/more", "");
    CHECK(epoll_wait(set, ready, 3, -1) == 2);
}

static volatile int is_writing;

static void *write_to_fifo(void *unused) {
    usleep(20000);
    is_writing = 1;
    CHECK(open("fifo", O_WRONLY) >= 0);
    return unused;
}

static void ignore(int signal) { (void)signal; }

static void waiting(void) {
    pthread_t writer;
    CHECK(mkfifo("fifo", 0600) == 0 && pthread_create(&writer, NULL, write_to_fifo, NULL) == 0);
    CHECK(open("fifo", O_RDONLY) >= 0 && is_writing && pthread_join(writer, NULL) == 0);

    struct timeval left = {.tv_sec = 1000};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    FAILS(select(0, NULL, NULL, NULL, &left), EINTR);
    CHECK(left.tv_sec < 1000 && left.tv_sec > 900);
    size_t size = 40 << 20;
    int fd = file_with("large", "");
    CHECK(write(fd, pages(size / PAGE, MAP_PRIVATE), size) == (ssize_t)size);
    CHECK(alarm(0) <= 1 && unlink("large") == 0);
}

static void size_limit(void) {
    struct rlimit before;
    int fd = file_with("limited", "");
    signal(SIGXFSZ, SIG_IGN);
    CHECK(getrlimit(RLIMIT_FSIZE, &before) == 0);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){3, before.rlim_max}) == 0);
    ssize_t written = write(fd, "12345", 5), more = write(fd, "45", 2), cut = ftruncate(fd, 4);
    CHECK(setrlimit(RLIMIT_FSIZE, &before) == 0);
    CHECK(written == 3 && more == -1 && cut == -1 && errno == EFBIG);
}

static void checks(void) {
    modes();
    attributes();
    copying();
    unnamed_files();
    events();
    waiting();
    size_limit();
}
