/* Each way of passing data that ctypes has, and each way to die. */
#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

int counter;
const char *greeting = "hello";

int count(void) { return ++counter; }
long long add(signed char a, unsigned short b, int c, long long d) { return a + b + c + d; }
double scale(float a, double b, long double c) { return (double)(a * b * c); }
long ninth(long a, long b, long c, long d, long e, long f, long g, long h, long i) {
    return a + b + c + d + e + f + g + h + 100 * i;
}
int fail_with(int number) { return errno += number, -1; }
size_t wide_length(const wchar_t *text) { return wcslen(text); }
void divide(int a, int b, int *quotient, int *remainder) { *quotient = a / b, *remainder = a % b; }
void reverse(int *numbers, int length) {
    for (int i = 0, j = length - 1; i < j; i++, j--) {
        int first = numbers[i];
        numbers[i] = numbers[j], numbers[j] = first;
    }
}
double total(int length, ...) {
    va_list args;
    va_start(args, length);
    double sum = 0;
    while (length--)
        sum += va_arg(args, double);
    va_end(args);
    return sum;
}

struct point { double x; int y; };
struct large { long words[5]; const char *name; };
struct node { int value; struct node *next; };

struct point mirror(struct point point) { return (struct point){-point.x, -point.y}; }
struct large rename_large(struct large large) {
    large.words[4] = (long)strlen(large.name), large.name = greeting;
    return large;
}
int double_list(struct node *node) { return node ? (node->value *= 2) + double_list(node->next) : 0; }
struct node *make_list(int length) {
    struct node *node = length ? malloc(sizeof *node) : NULL;
    if (node)
        *node = (struct node){length, make_list(length - 1)};
    return node;
}
void *same(void *pointer) { return pointer; }
size_t address_of(void *pointer) { return (size_t)pointer; }
int (*counter_function(void))(void) { return count; }

static char *kept;
void keep(char *buffer) { kept = buffer; }
void write_kept(int byte) { kept[0] = (char)byte; }
int read_kept(void) { return kept[0]; }
int read_through_kept(void) { return **(char **)kept; }
int around(int (*callback)(void)) {
    kept[0]++;
    int answer = callback();
    return 100 * answer + kept[0];
}
int repeat(unsigned char *bytes, int times, void (*callback)(void)) {
    while (times--)
        bytes[0]++, callback();
    return bytes[1];
}

/* Other places in which to keep a pointer. */
static struct __attribute__((packed)) { char before; uintptr_t tagged; } odd;
static uintptr_t disguised;
void keep_oddly(char *buffer) { odd.tagged = (uintptr_t)buffer | (uintptr_t)0xfff9 << 48; }
void write_oddly(int byte) { *(char *)(odd.tagged << 16 >> 16) = (char)byte; }
void keep_disguised(char *buffer) { disguised = ~(uintptr_t)buffer; }
void write_disguised(int byte) { *(char *)~disguised = (char)byte; }
void keep_in(char **state, char *buffer) { *state = buffer; }
void write_in(char **state, int byte) { **state = (char)byte; }

static pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
static pthread_t worker;
static void *work(void *buffer) {
    pthread_mutex_lock(&gate), *(char *)buffer = 'w', pthread_mutex_unlock(&gate);
    return NULL;
}
void start_worker(char *buffer) { pthread_mutex_lock(&gate), pthread_create(&worker, NULL, work, buffer); }
void finish_worker(void) { pthread_mutex_unlock(&gate), pthread_join(worker, NULL); }

static unsigned char *slots[4];
void hold(int slot, unsigned char *bytes) { slots[slot] = bytes; }
int bump(int slot, int index) { return ++slots[slot][index]; }
long between(char *first, char *second) { return second - first; }
int byte_at(unsigned char *bytes, long index) { return bytes[index]; }
void put_byte(unsigned char *bytes, long index, int byte) { bytes[index] = (unsigned char)byte; }
void accumulate(unsigned char *in, unsigned char *out, int length) {
    for (int i = 0; i < length; i++)
        out[i] += in[i];
}

int errno_around(int before, void (*callback)(void)) { return errno = before, callback(), errno; }
static void farewell(void) { printf("counted %d\n", counter); }
void greet(void) { printf("hello, "), atexit(farewell); }

int visit(int (*visitor)(const char *, const struct point *)) {
    struct point point = {1.5, 2};
    return visitor("name", &point) + 1;
}

void crash(char *buffer) {
    if (buffer)
        buffer[0] = '!';
    *(volatile int *)(size_t)(counter & 0) = 1;
}
void complain(void) { fputs("\033[31mbad\n", stderr), abort(); }
void leave(int status) { exit(status); }
void spin(void) {
    for (;;)
        __asm__ volatile("");
}
void hoard(void) {
    for (;;) {
        volatile char *block = malloc(1 << 20);
        block[0] = 1;
    }
}
