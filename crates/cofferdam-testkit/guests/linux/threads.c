#include "check.h"

#include <dirent.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/random.h>

static int first, second;

static long futex(int *word, int command, int value, long count, int *other, int last) {
    return syscall(SYS_futex, word, command | FUTEX_PRIVATE_FLAG, value, count, other, last);
}

static void *await_first(void *unused) {
    CHECK(futex(&first, FUTEX_WAIT, 0, 0, NULL, 0) == 0);
    return unused;
}

static void futexes(void) {
    pthread_t waiter;
    char name[16];
    CHECK(pthread_create(&waiter, NULL, await_first, NULL) == 0);
    CHECK(pthread_setname_np(waiter, "sleeper") == 0 && pthread_getname_np(waiter, name, 16) == 0);
    CHECK(!strcmp(name, "sleeper") && strstr(text_of("/proc/self/status"), "Threads:\t2\n"));
    CHECK(pthread_getname_np(pthread_self(), name, 16) == 0 && strcmp(name, "sleeper"));

    while (futex(&first, FUTEX_CMP_REQUEUE, 0, 1, &second, 0) == 0) usleep(1000);
    CHECK(futex(&first, FUTEX_WAKE, 1, 0, NULL, 0) == 0);
    int add_three_if_zero = FUTEX_OP(FUTEX_OP_ADD, 3, FUTEX_OP_CMP_EQ, 0);
    CHECK(futex(&first, FUTEX_WAKE_OP, 1, 1, &second, add_three_if_zero) == 1 && second == 3);
    CHECK(pthread_join(waiter, NULL) == 0);
}

static pthread_mutex_t mutex;

static void *die_holding(void *unused) {
    CHECK(pthread_mutex_lock(&mutex) == 0);
    __atomic_store_n(&first, 1, __ATOMIC_SEQ_CST);
    usleep(20000);
    return unused;
}

static void inheritance(void) {
    pthread_mutexattr_t how;
    pthread_t holder;
    pthread_mutexattr_init(&how);
    pthread_mutexattr_setprotocol(&how, PTHREAD_PRIO_INHERIT);
    pthread_mutexattr_setrobust(&how, PTHREAD_MUTEX_ROBUST);
    CHECK(pthread_mutex_init(&mutex, &how) == 0 && pthread_mutex_lock(&mutex) == 0);
    CHECK(pthread_create(&holder, NULL, die_holding, NULL) == 0 && usleep(20000) == 0 && !first);
    CHECK(pthread_mutex_unlock(&mutex) == 0);
    while (!__atomic_load_n(&first, __ATOMIC_SEQ_CST)) usleep(1000);
    CHECK(pthread_mutex_lock(&mutex) == EOWNERDEAD && pthread_join(holder, NULL) == 0);
}

static void *compute(void *unused) {
    CHECK(gettid() != getpid());
    while (seconds(CLOCK_THREAD_CPUTIME_ID) < 0.2) {}
    return unused;
}

static void identity(void) {
    CHECK(gettid() == getpid() && atoi(text_of("/proc/self/stat")) == getpid());
    FAILS(kill((1 << 22) - 1, 0), ESRCH);
    CHECK(getppid() == 0 || kill(getppid(), 0) == 0 || errno == EPERM);

    double own = seconds(CLOCK_THREAD_CPUTIME_ID), all = seconds(CLOCK_PROCESS_CPUTIME_ID);
    in_thread(compute, NULL);
    CHECK(seconds(CLOCK_THREAD_CPUTIME_ID) - own < 0.2 && seconds(CLOCK_PROCESS_CPUTIME_ID) - all >= 0.2);

    struct rusage usage;
    char *bytes = pages(3000, MAP_PRIVATE);
    CHECK(getrandom(bytes, 3000 * PAGE, 0) == 3000 * PAGE);
    FAILS(getrandom(bytes, 1, 0x100), EINVAL);
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_maxrss >= 11000);
    CHECK(sched_get_priority_max(SCHED_FIFO) == 99 && sched_getscheduler(0) == SCHED_OTHER);
}

static void own_files(void) {
    char path[64], target[PAGE] = "";
    int fd = open(".", O_RDONLY), found = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) found += atoi(entry->d_name) == fd;
    sprintf(path, "/proc/self/fd/%d", fd);
    CHECK(found == 1 && readlink(path, target, PAGE) > 0 && !strcmp(target, get_current_dir_name()));
    file_with("near", "here");
    CHECK(!strcmp(text_of(strcat(path, "/near")), "here") && !strcmp(text_of("/proc/self/cwd/near"), "here"));
    CHECK(strstr(text_of("/proc/self/maps"), "/libc.so.6\n") && strstr(text_of("/proc/self/maps"), "[stack]\n"));
    CHECK(sysconf(_SC_NPROCESSORS_ONLN) >= 1 && *text_of("/sys/devices/system/cpu/online") == '0');
}

static void checks(void) {
    futexes();
    inheritance();
    identity();
    own_files();
}
