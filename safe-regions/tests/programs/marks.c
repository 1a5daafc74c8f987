/* Marked accesses give the answers that they would give in ordinary memory. */
#include <cofferdam_safe_regions.h>
#include <emmintrin.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#include "check.h"

struct link {
    struct link *next;
    long words[7];
};

extern COFFERDAM_SAFE_GLOBAL int shared[4];
static COFFERDAM_SAFE_GLOBAL struct link head = {&head, {1, 2, 3}};
static COFFERDAM_SAFE_GLOBAL char aligned[3] __attribute__((aligned(256)));
static int *const last_shared = &shared[3];
static int seen_by_constructor;

COFFERDAM_SAFE_ACCESS __attribute__((constructor)) static void construct(void) { seen_by_constructor = shared[1]; }

COFFERDAM_SAFE_ACCESS static void globals(void) {
    static COFFERDAM_SAFE_GLOBAL int calls = 5;
    CHECK(head.next == &head && head.words[2] == 3 && ++calls == 6);
    CHECK(*last_shared == 40 && seen_by_constructor == 20);
    char *volatile address = aligned;
    CHECK((uintptr_t)address % 256 == 0);
}

OPAQUE long sum(struct link copy) { return copy.words[0] + copy.words[6]; }
OPAQUE static void set(COFFERDAM_SAFE_ACCESS long *parameter, long value) { *parameter = value; }

static void pointers(void) {
    struct {
        COFFERDAM_SAFE_ACCESS struct link *field;
    } holder = {cofferdam_safe_alloc(sizeof(struct link))};
    COFFERDAM_SAFE_ACCESS struct link *local = holder.field;
    long next = 1;
    for (long *copy = local->words; copy < local->words + 7; copy++)
        *copy = next++;
    set(&local->words[0], 10);
    CHECK(holder.field->words[6] == 7 && sum(*local) == 17);
    cofferdam_safe_free(local);
}

COFFERDAM_SAFE_ACCESS static void strings_and_vectors(void) {
    char *text = cofferdam_safe_alloc(64), outside[64];
    volatile size_t five = 5;
    strcpy(text, "hello, regions");
    CHECK(strlen(text) == 14 && strchr(text, ',') == text + 5 && *strchr(text, 'r') == 'r');
    memmove(text + 3, text, five + 6);
    memmove(text, text + 1, five);
    memset(text + 13, '!', five);
    memcpy(outside, text, five + 20);
    CHECK(!strcmp(outside, "elhelllo, reg!!!!!") && !memcmp(text, outside, five));
    CHECK(snprintf(text, 64, "%d", 1234) == 4 && atoi(text) == 1234);
    _mm_storeu_si128((__m128i *)(text + 1), _mm_set1_epi8('v'));
    _mm_maskmoveu_si128(_mm_set1_epi8('m'), _mm_set_epi64x(0, 0xff), text + 2);
    __asm__ volatile("incb %0" : "+m"(text[3]));
    CHECK(!strncmp(text, "1vmwv", five));
    *(long double *)(text + 32) = 1.5L;
    CHECK(*(volatile long double *)(text + 32) == 1.5L);
    cofferdam_safe_free(text);
}

enum { THREADS = 4, ROUNDS = 100 };
static COFFERDAM_SAFE_GLOBAL struct {
    atomic_int total;
    volatile unsigned char own[THREADS];
    volatile int signals;
} counts;

COFFERDAM_SAFE_ACCESS static void on_signal(int number) { counts.signals = number; }

COFFERDAM_SAFE_ACCESS static void *count(void *index) {
    for (int round = 0; round < ROUNDS; round++) {
        counts.total++;
        counts.own[(uintptr_t)index]++;
    }
    return NULL;
}

COFFERDAM_SAFE_ACCESS static void threads_signals_and_fork(void) {
    pthread_t threads[THREADS];
    signal(SIGUSR1, on_signal);
    for (uintptr_t index = 0; index < THREADS; index++) {
        CHECK(!pthread_create(&threads[index], NULL, count, (void *)index));
        pthread_kill(threads[index], SIGUSR1);
    }
    if (!fork()) {
        counts.total = -1;
        _exit(counts.total != -1);
    }
    int status;
    CHECK(wait(&status) > 0 && status == 0);
    for (int index = 0; index < THREADS; index++)
        CHECK(!pthread_join(threads[index], NULL) && counts.own[index] == ROUNDS);
    raise(SIGUSR1);
    CHECK(counts.total == THREADS * ROUNDS && counts.signals == SIGUSR1);
}

COFFERDAM_SAFE_ACCESS static void allocation(void) {
    for (size_t size = 1; size < 200000; size *= 7) {
        char *first = cofferdam_safe_alloc(size), *second = cofferdam_safe_alloc(size);
        CHECK((uintptr_t)first % 16 == 0 && (size_t)labs(second - first) >= size);
        first[0] = first[size - 1] = 1;
        cofferdam_safe_free(first);
        CHECK(cofferdam_safe_alloc(size) == first && !first[0] && !first[size - 1]);
    }
    CHECK(cofferdam_safe_alloc(0) && !cofferdam_safe_alloc(SIZE_MAX) && errno == ENOMEM);
    cofferdam_safe_free(NULL);
}

static void unmarked_accesses_that_miss(void) {
    volatile size_t none = 0;
    volatile char *low = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    CHECK(++*low == 1);
    memset(shared, 0, none);
}

int main(void) {
    globals();
    pointers();
    strings_and_vectors();
    threads_signals_and_fork();
    allocation();
    unmarked_accesses_that_miss();
    puts("ok");
}
