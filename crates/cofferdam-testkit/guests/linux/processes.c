#include "check.h"

#include <dirent.h>
#include <sched.h>
#include <semaphore.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

// Starts a child that runs the statements, and exits with 0 if they let it.
#define CHILD(...)                                                                                 \
    ({                                                                                             \
        pid_t started = fork();                                                                    \
        CHECK(started >= 0);                                                                       \
        if (started == 0) {                                                                        \
            __VA_ARGS__;                                                                           \
            _exit(0);                                                                              \
        }                                                                                          \
        started;                                                                                   \
    })

#define EXITED(status) ((status) << 8)

static int ending(pid_t child) {
    int status;
    CHECK(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child);
    return status & ~WCOREFLAG;
}

static void linger(void) {
    for (;;) pause();
}

static void await(int fd) {
    char byte;
    CHECK(read(fd, &byte, 1) >= 0);
}

static sigset_t only(int signal) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, signal);
    return set;
}

static int global = 1;

static void memory_is_copied(void) {
    char *plain = pages(3, MAP_PRIVATE), *closed = pages(1, MAP_PRIVATE);
    char *wiped = pages(1, MAP_PRIVATE), *absent = pages(1, MAP_PRIVATE);
    int fd = file_with("mapped", "file");
    char *file = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    *closed = *wiped = *absent = 'x';
    *file = 0;
    CHECK(mprotect(closed, PAGE, PROT_NONE) == 0 && madvise(wiped, PAGE, MADV_WIPEONFORK) == 0);
    CHECK(madvise(absent, PAGE, MADV_DONTFORK) == 0);
    // Nothing that one child does may show in the next.
    for (int round = 0; round < 4; round++) {
        plain[0] = round;
        pid_t child = CHILD({
            CHECK(global == 1 && plain[0] == round && plain[PAGE] == 0 && *wiped == 0);
            CHECK(memcmp(file, "\0ile", 4) == 0);
            CHECK(mprotect(closed, PAGE, PROT_READ | PROT_WRITE) == 0 && *closed == 'x');
            FAILS(mprotect(absent, PAGE, PROT_READ), ENOMEM);
            global = plain[0] = plain[PAGE] = *wiped = *closed = file[1] = 9;
            if (round % 2) CHECK(mprotect(closed, PAGE, PROT_NONE) == 0);
        });
        plain[0] = 100;
        CHECK(ending(child) == 0 && global == 1 && plain[0] == 100 && plain[PAGE] == 0);
    }
    CHECK(*wiped == 'x' && *absent == 'x' && close(fd) == 0);
}

static void statuses(void) {
    pid_t own = getpid();
    FAILS(wait(NULL), ECHILD);
    CHECK(ending(CHILD(CHECK(getppid() == own && getpid() == gettid()); _exit(0x107))) == EXITED(7));
    CHECK(ending(CHILD(raise(SIGTERM))) == SIGTERM);
    pid_t child = CHILD(linger());
    siginfo_t info = {.si_pid = 1};
    CHECK(waitpid(child, NULL, WNOHANG) == 0);
    CHECK(waitid(P_ALL, 0, &info, WEXITED | WNOHANG) == 0 && info.si_pid == 0);
    FAILS(waitpid(child, NULL, 0x100), EINVAL);

    int status;
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &status, WUNTRACED) == child);
    CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == SIGSTOP);
    CHECK(kill(child, SIGCONT) == 0 && waitpid(child, &status, WCONTINUED) == child);
    CHECK(WIFCONTINUED(status));
    CHECK(kill(child, SIGSTOP) == 0 && waitid(P_PID, child, &info, WSTOPPED) == 0);
    CHECK(kill(child, SIGKILL) == 0 && waitid(P_PID, child, &info, WEXITED | WNOWAIT) == 0);
    CHECK(info.si_pid == child && info.si_code == CLD_KILLED && info.si_status == SIGKILL);
    CHECK(kill(child, 0) == 0 && ending(child) == SIGKILL);
    FAILS(kill(child, 0), ESRCH);

    struct rusage usage;
    child = CHILD(while (seconds(CLOCK_PROCESS_CPUTIME_ID) < 0.03) {});
    CHECK(wait4(child, NULL, 0, &usage) == child);
    CHECK(usage.ru_utime.tv_sec + usage.ru_utime.tv_usec + usage.ru_stime.tv_usec > 0);
}

static volatile siginfo_t heard;

static void hear(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)context;
    heard = *info;
}

static void signals(void) {
    struct sigaction action = {.sa_sigaction = hear, .sa_flags = SA_SIGINFO};
    sigset_t child_ended = only(SIGCHLD), user = only(SIGUSR1), before;
    CHECK(sigprocmask(SIG_BLOCK, &child_ended, &before) == 0);
    CHECK(sigaction(SIGCHLD, &action, NULL) == 0);
    pid_t child = CHILD(prctl(PR_SET_DUMPABLE, 0); *(volatile int *)(uintptr_t)global = 0);
    FAILS(sigsuspend(&before), EINTR);
    CHECK(heard.si_pid == child && heard.si_status == SIGSEGV && ending(child) == SIGSEGV);

    struct signalfd_siginfo record;
    int fd = signalfd(-1, &child_ended, 0);
    child = CHILD(_exit(3));
    CHECK(read(fd, &record, sizeof record) == sizeof record && close(fd) == 0);
    CHECK((pid_t)record.ssi_pid == child && record.ssi_status == 3 && ending(child) == EXITED(3));

    CHECK(sigprocmask(SIG_SETMASK, &user, NULL) == 0 && signal(SIGCHLD, SIG_IGN) != SIG_ERR);
    CHILD();
    FAILS(wait(NULL), ECHILD);
    CHECK(signal(SIGCHLD, SIG_DFL) != SIG_ERR);

    siginfo_t info;
    child = CHILD({
        CHECK(sigwaitinfo(&user, &info) == SIGUSR1 && info.si_pid == getppid());
        CHECK(sigqueue(getppid(), SIGUSR1, (union sigval){.sival_int = 5}) == 0);
    });
    CHECK(kill(child, SIGUSR1) == 0 && TEMP_FAILURE_RETRY(sigwaitinfo(&user, &info)) == SIGUSR1);
    CHECK(info.si_pid == child && info.si_value.sival_int == 5 && ending(child) == 0);
    CHECK(sigprocmask(SIG_SETMASK, &before, NULL) == 0);

    // A child that never waits still gives way, and one that always does still has its timers.
    child = CHILD(for (;;) {});
    CHECK(ending(CHILD(ualarm(1000, 0); linger())) == SIGALRM);
    CHECK(kill(child, SIGINT) == 0 && kill(child, SIGKILL) == 0 && WIFSIGNALED(ending(child)));
}

static void groups(void) {
    pid_t leader = CHILD(linger()), member = CHILD(linger());
    CHECK(getpgid(leader) == getpgrp() && getsid(leader) == getsid(0));
    FAILS(setpgid(member, leader), EPERM);
    CHECK(setpgid(leader, 0) == 0 && setpgid(member, leader) == 0 && getpgid(member) == leader);
    CHECK(kill(-leader, SIGTERM) == 0 && waitpid(-leader, NULL, 0) > 0 && waitpid(-leader, NULL, 0) > 0);
    FAILS(kill(-leader, 0), ESRCH);
    CHECK(ending(CHILD({
        CHECK(setsid() == getpid() && getsid(0) == getpid() && getpgrp() == getpid());
        FAILS(setsid(), EPERM);
        kill(0, SIGTERM);
    })) == SIGTERM);

    // The pipe ends when the grandchild does.
    int ready[2], alive[2];
    CHECK(pipe(ready) == 0 && pipe(alive) == 0);
    CHECK(ending(CHILD({
        CHILD(CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && write(ready[1], "", 1) == 1); linger());
        await(ready[0]);
    })) == 0);
    close(alive[1]);
    await(alive[0]);
    close(alive[0]), close(ready[0]), close(ready[1]);
}

static void files(void) {
    int fd = file_with("log", ""), ends[2];
    CHECK(ending(CHILD(CHECK(write(fd, "child ", 6) == 6 && close(fd) == 0 && chdir("/") == 0))) == 0);
    CHECK(write(fd, "parent", 6) == 6 && strcmp(text_of("log"), "child parent") == 0);
    CHECK(ending(CHILD(fcntl(fd, F_SETFL, O_APPEND); fcntl(fd, F_SETFD, FD_CLOEXEC))) == 0);
    CHECK(fcntl(fd, F_GETFL) & O_APPEND && fcntl(fd, F_GETFD) == 0);

    // More than a pipe holds.
    static char bytes[1 << 18];
    CHECK(pipe(ends) == 0);
    pid_t child = CHILD(CHECK(write(ends[1], bytes, sizeof bytes) == sizeof bytes));
    size_t total = close(ends[1]);
    for (ssize_t count; (count = read(ends[0], bytes, sizeof bytes)) > 0;) total += count;
    CHECK(total == sizeof bytes && ending(child) == 0 && close(ends[0]) == 0);

    // A record lock is one process's, and `flock` belongs to the open file.
    struct flock lock = {.l_type = F_WRLCK}, other = lock;
    CHECK(fcntl(fd, F_SETLK, &lock) == 0 && flock(fd, LOCK_EX) == 0);
    CHECK(ending(CHILD({
        FAILS(fcntl(fd, F_SETLK, &lock), EAGAIN);
        CHECK(fcntl(fd, F_GETLK, &other) == 0 && other.l_pid == getppid());
        CHECK(flock(fd, LOCK_EX | LOCK_NB) == 0 && close(fd) == 0);
        FAILS(flock(open("log", O_RDONLY), LOCK_EX | LOCK_NB), EAGAIN);
    })) == 0);
    CHECK(ending(CHILD(FAILS(fcntl(fd, F_SETLK, &lock), EAGAIN))) == 0);
    child = CHILD(CHECK(fcntl(fd, F_SETLKW, &lock) == 0));
    CHECK(close(fd) == 0 && ending(child) == 0);
}

static void shared_memory(void) {
    struct {
        sem_t turns[2];
        pthread_mutex_t mutex;
        int count;
    } *shared = (void *)pages(1, MAP_SHARED);
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    CHECK(pthread_mutex_init(&shared->mutex, &kind) == 0);
    CHECK(sem_init(&shared->turns[0], 1, 0) == 0 && sem_init(&shared->turns[1], 1, 0) == 0);
    shared->count = 1000;
    pid_t child = CHILD({
        CHECK(pthread_mutex_lock(&shared->mutex) == 0);
        for (int i = 0; i < 50; i++) {
            CHECK(sem_wait(&shared->turns[0]) == 0 && shared->count++ == 1000 + i);
            CHECK(sem_post(&shared->turns[1]) == 0);
        }
    });
    for (int i = 0; i < 50; i++) CHECK(sem_post(&shared->turns[0]) == 0 && sem_wait(&shared->turns[1]) == 0);
    CHECK(pthread_mutex_lock(&shared->mutex) == EOWNERDEAD && shared->count == 1050);
    CHECK(pthread_mutex_consistent(&shared->mutex) == 0 && pthread_mutex_unlock(&shared->mutex) == 0);
    CHECK(ending(child) == 0 && munmap(shared, PAGE) == 0);
}

static const char *output_of(const char *command) {
    static char text[100];
    FILE *stream = popen(command, "r");
    CHECK(stream != NULL);
    text[fread(text, 1, sizeof text - 1, stream)] = 0;
    CHECK(pclose(stream) == 0);
    return text;
}

static void borrowed_memory(void) {
    pid_t child = vfork();
    if (child == 0) {
        global = 2;
        _exit(5);
    }
    CHECK(ending(child) == EXITED(5) && global == 2);
}

static void programs(void) {
    pid_t child;
    CHECK(system("exit 3") == EXITED(3) && system("kill $$") == SIGTERM);
    CHECK(strcmp(output_of("echo a b | { read x y; printf $y$x; }"), "ba") == 0);

    char *arguments[] = {"env", NULL}, *variables[] = {"B=1", "A=2", NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 1, "out", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    CHECK(posix_spawn(&child, "missing", NULL, NULL, arguments, variables) == ENOENT);
    CHECK(posix_spawn(&child, "/usr/bin/env", &actions, NULL, arguments, variables) == 0);
    CHECK(ending(child) == 0 && strcmp(text_of("out"), "B=1\nA=2\n") == 0);
    CHECK(ending(CHILD(fexecve(open("/usr/bin/env", O_PATH), arguments, variables + 2); abort())) == 0);
}

static void *same(void *value) {
    return value;
}

static void *forks(void *unused) {
    CHECK(ending(CHILD(CHECK(gettid() == getpid()); CHECK(in_thread(same, &global) == &global))) == 0);
    CHECK(system("true") == 0);
    return unused;
}

static void descriptors_stand_for_processes(void) {
    siginfo_t info;
    pid_t child = CHILD(linger());
    struct pollfd handle = {syscall(SYS_pidfd_open, child, O_NONBLOCK), POLLIN, 0};
    CHECK(fcntl(handle.fd, F_GETFD) == FD_CLOEXEC && poll(&handle, 1, 0) == 0);
    FAILS(read(handle.fd, &info, sizeof info), EINVAL);
    FAILS(waitid(P_PIDFD, handle.fd, &info, WEXITED), EAGAIN);
    CHECK(syscall(SYS_pidfd_send_signal, handle.fd, SIGKILL, NULL, 0) == 0 && poll(&handle, 1, -1) == 1);
    CHECK(waitid(P_PIDFD, handle.fd, &info, WEXITED) == 0 && info.si_pid == child);
    FAILS(syscall(SYS_pidfd_send_signal, handle.fd, 0, NULL, 0), ESRCH);
    FAILS(syscall(SYS_pidfd_open, child, 0), ESRCH);
    CHECK(close(handle.fd) == 0);

    child = syscall(SYS_clone, CLONE_PIDFD | SIGCHLD, NULL, &handle.fd, NULL, NULL);
    if (child == 0) _exit(3);
    CHECK(poll(&handle, 1, -1) == 1 && ending(child) == EXITED(3) && close(handle.fd) == 0);
}

// This is how a child gets rid of its parent's descriptors before it runs a program.
static void descriptors_can_be_closed_as_they_are_listed(void) {
    _Alignas(8) char entry[32];
    int listing = open("/proc/self/fd", O_RDONLY | O_DIRECTORY), closed = 0;
    for (int fd = 100; fd < 110; fd++) CHECK(dup2(listing, fd) == fd);
    while (getdents64(listing, entry, sizeof entry) > 0) {
        int fd = atoi(entry + offsetof(struct dirent64, d_name));
        closed += fd >= 100 && fd < 110 && close(fd) == 0;
    }
    CHECK(closed == 10 && close(listing) == 0);
}

static void *join_and_exit(void *thread) { _exit(pthread_join(*(pthread_t *)thread, NULL) ? 1 : 4); }

static void a_childs_first_thread_can_be_joined(void) {
    static pthread_t first, second;
    CHECK(ending(CHILD(first = pthread_self(); CHECK(pthread_create(&second, NULL, join_and_exit, &first) == 0);
                       syscall(SYS_exit, 0))) == EXITED(4));
}

static void checks(void) {
    a_childs_first_thread_can_be_joined();
    descriptors_can_be_closed_as_they_are_listed();
    descriptors_stand_for_processes();
    memory_is_copied();
    statuses();
    signals();
    groups();
    files();
    shared_memory();
    borrowed_memory();
    programs();
    in_thread(forks, NULL);
    FAILS(wait(NULL), ECHILD);
}
