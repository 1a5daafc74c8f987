// Prints what the timers of timer_create do. Nothing printed depends on how fast it runs.
#define _GNU_SOURCE
#include <errno.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { MILLISECOND = 1000000 };

static volatile sig_atomic_t has_rung;
static sem_t notified;

static void ring(int) { has_rung = 1; }
static void notify(union sigval value) { sem_post(value.sival_ptr); }

static timer_t started(struct sigevent *event, int flags, struct itimerspec setting) {
    timer_t timer;
    if (timer_create(CLOCK_MONOTONIC, event, &timer) || timer_settime(timer, flags, &setting, NULL))
        _exit(1);
    return timer;
}

static struct sigevent sending(int value) {
    return (struct sigevent){.sigev_signo = SIGRTMIN, .sigev_value.sival_int = value};
}

int main(void) {
    const struct itimerspec soon = {.it_value.tv_nsec = MILLISECOND}, long_ago = {.it_value.tv_nsec = 1};
    signal(SIGALRM, ring);
    started(NULL, 0, soon);
    while (!has_rung) {}

    sigset_t set;
    siginfo_t first, second;
    sigemptyset(&set), sigaddset(&set, SIGRTMIN), sigprocmask(SIG_BLOCK, &set, NULL);
    struct sigevent three = sending(3), four = sending(4);
    started(&three, 0, soon), started(&four, TIMER_ABSTIME, long_ago);
    usleep(10000);
    sigwaitinfo(&set, &first), sigwaitinfo(&set, &second);
    printf("from a timer %d, values %d\n", first.si_code == SI_TIMER, first.si_int * second.si_int);

    timer_t often = started(&three, 0, (struct itimerspec){soon.it_value, soon.it_value});
    usleep(50000);
    sigwaitinfo(&set, &first);
    printf("overrun %d %d\n", first.si_overrun > 0, timer_getoverrun(often) == first.si_overrun);
    usleep(10000);
    printf("deleted %d, ", timer_delete(often));
    printf("again %d\n", timer_delete(often) == -1 && errno == EINVAL);

    // Older kernels still send the signal of a timer that is gone. None sends another in its place.
    usleep(10000);
    while (sigtimedwait(&set, &first, &long_ago.it_value) > 0)
        if (first.si_code != SI_TIMER) puts("a stray signal");
    started(&four, 0, soon);
    usleep(10000);
    kill(getpid(), SIGRTMIN);
    sigwaitinfo(&set, &first), sigwaitinfo(&set, &second);
    printf("codes %d\n", first.si_code + second.si_code);

    struct itimerspec past = {.it_interval.tv_nsec = 100 * MILLISECOND};
    clock_gettime(CLOCK_MONOTONIC, &past.it_value);
    past.it_value.tv_sec -= 1;
    often = started(&four, TIMER_ABSTIME, past);
    sigwaitinfo(&set, &first);
    printf("made up for %d\n", first.si_overrun >= 10);
    timer_delete(often);

    sem_init(&notified, 0, 0);
    struct sigevent in_thread = {.sigev_notify = SIGEV_THREAD, .sigev_value.sival_ptr = &notified};
    in_thread.sigev_notify_function = notify;
    started(&in_thread, 0, soon);
    printf("in a thread %d\n", sem_wait(&notified));

    struct sigevent silent = {.sigev_notify = SIGEV_NONE};
    struct itimerspec left;
    timer_gettime(started(&silent, 0, (struct itimerspec){{7, 0}, {1000, 0}}), &left);
    printf("every %ld, next in %ld00\n", left.it_interval.tv_sec, (left.it_value.tv_sec + 99) / 100);

    timer_t never;
    three.sigev_signo = 65;
    printf("no such signal %d\n", timer_create(CLOCK_MONOTONIC, &three, &never) == -1 && errno == EINVAL);
    return 0;
}
