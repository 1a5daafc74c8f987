// One thread changes what another has given to the monitor or the translator.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PAGE 4096

static atomic_int must_stop;
static atomic_long changes;
static void (*change)(long);
static __thread sigjmp_buf retry;

static void start_over(int number) { siglongjmp(retry, number); }

static void *keep_changing(void *unused) {
    sigsetjmp(retry, 1);
    while (!must_stop) change(changes++);
    return unused;
}

// Returns how many attempts gained something. Each begins while the other thread is at work.
static long race(void (*changer)(long), int (*attempt)(void), long attempts) {
    static volatile long left, gains;
    pthread_t thread;
    signal(SIGSEGV, start_over), signal(SIGILL, start_over), signal(SIGTRAP, start_over);
    change = changer;
    must_stop = 0;
    left = attempts, gains = 0;
    pthread_create(&thread, NULL, keep_changing, NULL);
    sigsetjmp(retry, 1);
    while (left-- > 0) {
        for (long until = changes + 2000; changes < until;) continue;
        gains += attempt();
    }
    must_stop = 1;
    pthread_join(thread, NULL);
    return gains;
}

static const char *forbidden;
static char path[256];

static void swap_path(long turn) { strcpy(path, turn % 2 ? forbidden : "/dev/null"); }

static int read_path(void) {
    char byte;
    int file = open(path, O_RDONLY), has_read = read(file, &byte, 1) == 1;
    close(file);
    return has_read;
}

long race_path(const char *file, long attempts) {
    forbidden = file;
    return race(swap_path, read_path, attempts);
}

static uint64_t host, own;
static volatile struct iovec part;
static int zeros;

static void swap_buffer(long turn) { part.iov_base = turn % 2 ? (void *)host : &own; }
static int read_into_buffer(void) { return readv(zeros, (struct iovec *)&part, 1) > 8; }

long race_buffer(uint64_t address, long attempts) {
    host = address, part.iov_len = 8, zeros = open("/dev/zero", O_RDONLY);
    return race(swap_buffer, read_into_buffer, attempts);
}

static uint8_t elsewhere[PAGE];
static volatile uint8_t *volatile page = elsewhere;

static void scribble(long turn) { page[turn % PAGE] = 1; }

// The scribbler must leave nothing in pages that have been unmapped, and perhaps kept for reuse.
static int replace_page(void) {
    uint8_t *fresh = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int is_used = memchr(fresh, 1, PAGE) != NULL;
    page = fresh;
    for (long until = changes + 2000; changes < until;) continue;
    munmap(fresh, PAGE);
    page = elsewhere;
    for (long until = changes + 2; changes < until;) continue;
    return is_used;
}

long race_mapping(long attempts) { return race(scribble, replace_page, attempts); }

static volatile uint16_t *instruction;

// Between two no-ops and a system call.
static void swap_code(long turn) { *instruction = turn % 2 ? 0x050f : 0x9090; }

// The kernel would give another id than the monitor does.
static int run_code(void) {
    long result = ((long (*)(void))((uintptr_t)instruction - 6))();
    return result != SYS_getpid && result != getpid();
}

long race_code(long attempts) {
    uint8_t *code = mmap(NULL, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    // mov eax, SYS_getpid; nop; the two bytes; ret
    memcpy(code, (uint8_t[]){0xb8, SYS_getpid, 0, 0, 0, 0x90, 0x90, 0x90, 0xc3}, 9);
    instruction = (uint16_t *)(code + 6);
    return race(swap_code, run_code, attempts);
}
