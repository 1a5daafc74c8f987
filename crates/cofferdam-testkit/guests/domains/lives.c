// State that must differ from one life of a domain to the next. Built with every frame protected.
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>
#include <ucontext.h>

void crash(void) { abort(); }

#ifdef __x86_64__
uint64_t canary(void) {
    uint64_t value;
    __asm__ volatile("mov %%fs:0x28, %0" : "=r"(value));
    return value;
}
#endif

static ucontext_t caller, coroutine;
static pthread_t thread;
static sem_t go;
static int finished;

static void yield_once(void) {
    swapcontext(&coroutine, &caller);
    finished++;
}

static void *wait_once(void *unused) {
    sem_wait(&go);
    finished++;
    return unused;
}

void suspend_frames(void) {
    sem_init(&go, 0, 0);
    pthread_create(&thread, NULL, wait_once, NULL);
    sched_yield();
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, yield_once, 0);
    swapcontext(&caller, &coroutine);
}

int finish_frames(void) {
    swapcontext(&caller, &coroutine);
    sem_post(&go);
    pthread_join(thread, NULL);
    return finished;
}

// A generator that knows of forks only through its handlers, and holds its lock across them.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t state;

static void take(void) { pthread_mutex_lock(&lock); }
static void give(void) { pthread_mutex_unlock(&lock); }
static void forget(void) {
    if (pthread_mutex_trylock(&lock) == 0) abort();
    state = 0;
    give();
}

void watch_forks(int others) {
    while (others-- > 0) pthread_atfork(NULL, NULL, NULL);
    pthread_atfork(take, give, forget);
}

uint64_t draw(void) {
    take();
    if (state == 0 && getrandom(&state, sizeof state, 0) != sizeof state) abort();
    uint64_t value = ++state;
    give();
    return value;
}

uint64_t draw_after(double (*callback)(void)) { return callback() == 2.5 ? draw() : 0; }
