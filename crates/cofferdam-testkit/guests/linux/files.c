#include "check.h"

#include <sys/epoll.h>
#include <sys/inotify.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/timerfd.h>

static void modes(void) {
    mode_t before = umask(0);
    CHECK(mkdir("open", 0777) == 0 && mode_of("open") == 0777);
    CHECK(umask(027) == 0);
    CHECK(close(creat("masked", 0666)) == 0 && mode_of("masked") == 0640);
    CHECK(chmod("open", 02770) == 0 && mode_of("open") == 02770);
    umask(before);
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

static void memory_files(void) {
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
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
    copying();
    memory_files();
    events();
    waiting();
    size_limit();
}
