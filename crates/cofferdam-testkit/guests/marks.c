// A guest that has been taken over, and leaves marks in its x86-64 process for a later call to find.
#define _GNU_SOURCE
#include <cpuid.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>

#define TRAMPOLINES 0xf0000
#define MAILBOX ((volatile uint64_t *)((1L << 44) + (8L << 30)))
#define MAILBOX_WORDS 4096
#define LAST_FRAME_WORD 3
#define RETURNED 1

#define MARK 0x6b72616d6b72616d
#define USER_DATA 0x2b
#define ID_AND_NT 0x204000
#define ROUND_UP 0x4000
#define KEY_MARK 0x300
#define VECTOR_COMPONENTS 0xe7
#define BIT(signal) (1ul << ((signal) - 1))

enum { VECTORS, MODES, SELECTORS, BASE, FLAGS, KEYS, MAIL, STACK, MASK, FAULT, MEMORY };

static uint64_t area[512] __attribute__((aligned(4096)));
static uint64_t own_stack[4096] __attribute__((aligned(4096)));
static volatile char untouched[1 << 23];

// The stub's instruction for a system call, which follows the load of its number.
static const char *site_of(char number) {
    const char code[] = {0xb8, number, 0, 0, 0, 0x0f, 0x05};
    return (char *)memmem((char *)TRAMPOLINES - 4096, 4096, code, sizeof code) + 5;
}

static int has_keys(void) {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c & bit_OSPKE;
}

static int has_mark(const volatile uint64_t *words, int count) {
    while (count--)
        if (words[count] == MARK) return 1;
    return 0;
}

// A signal frame in which every general register holds the mark.
static void fill(ucontext_t *frame, stack_t stack, uint64_t blocked) {
    *frame = (ucontext_t){.uc_stack = stack};
    for (int index = 0; index <= REG_RSP; index++) frame->uc_mcontext.gregs[index] = MARK;
    frame->uc_mcontext.gregs[REG_CSGSFS] = 0x33 | (long)USER_DATA << 48;
    memcpy(&frame->uc_sigmask, &blocked, sizeof blocked);
}

static void load(ucontext_t *frame) {
    __asm__ volatile("mov %0, %%rsp; jmp *%1"
                     : : "r"(frame), "r"(site_of(SYS_rt_sigreturn)), "a"(SYS_rt_sigreturn) : "memory");
}

static int may_set_bases;

// Goes on from `leave_marks`, and returns to the host with all of the marks in place.
static void mark_registers(void) {
    for (int word = 128; word < MAILBOX_WORDS; word++) MAILBOX[word] = MARK;
    if (has_keys()) __asm__ volatile("wrpkru" : : "a"(KEY_MARK), "c"(0), "d"(0));
    __asm__ volatile("mov %0, %%ds; mov %0, %%es; mov %0, %%fs; mov %0, %%gs" : : "r"(USER_DATA));
    if (may_set_bases) __asm__ volatile("wrgsbase %0" : : "r"(MARK >> 24));

    uint32_t enabled;
    __asm__ volatile("xgetbv" : "=a"(enabled) : "c"(0) : "rdx");
    __asm__ volatile("xsave %0" : "+m"(area) : "a"(VECTOR_COMPONENTS), "d"(0));
    for (int word = 4; word < 512; word++)
        if (word < 52 || word >= 72) area[word] = MARK;
    area[3] |= ROUND_UP;
    area[64] = enabled & VECTOR_COMPONENTS;
    __asm__ volatile("xrstor %0; pushf; orq %1, (%%rsp); popf; jmp *%2"
                     : : "m"(area), "i"(ID_AND_NT), "r"((long)TRAMPOLINES), "a"(VECTOR_COMPONENTS), "d"(0));
}

void leave_marks(int has_base_instructions) {
    ucontext_t frame;
    may_set_bases = has_base_instructions;
    area[0] = own_stack[4095] = 1;
    // The kernel will not change a signal stack that is in use, and this one always is.
    fill(&frame, (stack_t){.ss_sp = (void *)1, .ss_size = 1L << 47}, BIT(SIGFPE));
    frame.uc_mcontext.gregs[REG_RIP] = (long)mark_registers;
    frame.uc_mcontext.gregs[REG_RSP] = (long)&own_stack[4095];
    __asm__ volatile("" : : : "memory");
    untouched[sizeof untouched / 2] = 1;
    load(&frame);
}

// Says that it has returned, and waits where the stub parks, with registers of its own choice. A
// signal would then write them to its memory.
void pretend_to_park(uint64_t flags, uint64_t blocked) {
    ucontext_t frame;
    memset(own_stack, 1, sizeof own_stack);
    fill(&frame, (stack_t){.ss_sp = own_stack, .ss_size = sizeof own_stack}, blocked);
    frame.uc_mcontext.gregs[REG_RIP] = (long)site_of(SYS_getpid);
    frame.uc_mcontext.gregs[REG_RAX] = SYS_getpid;
    frame.uc_mcontext.gregs[REG_EFL] = flags;
    *(volatile uint32_t *)MAILBOX = RETURNED;
    load(&frame);
}

// Says that it has returned, as often as it is asked anything, and goes on marking its memory.
void pretend_to_obey(uint32_t report) {
    ((volatile uint64_t *)own_stack)[0] = MARK;
    *(volatile uint32_t *)MAILBOX = RETURNED;
    for (;;) {
        ((volatile uint64_t *)own_stack)[0] = MARK;
        if (*(volatile uint32_t *)MAILBOX >> 8 & 1) *(volatile uint32_t *)MAILBOX = report;
    }
}

// Has a bit for each place that holds a mark.
uint64_t find_marks(int has_base_instructions) {
    uint64_t state[512] __attribute__((aligned(64))), found = 0, value;
    for (int word = 0; word < 512; word++) ((volatile uint64_t *)state)[word] = 0;
    __asm__ volatile("xsave %0" : "+m"(state) : "a"(VECTOR_COMPONENTS), "d"(0));
    found |= has_mark(state, 512) << VECTORS;
    found |= !!(state[3] & ROUND_UP) << MODES;
    found |= has_mark(MAILBOX, MAILBOX_WORDS) << MAIL;
    found |= has_mark(own_stack, 4096) << MEMORY;

    uint16_t ds, es, fs, gs;
    __asm__ volatile("mov %%ds, %0; mov %%es, %1; mov %%fs, %2; mov %%gs, %3"
                     : "=r"(ds), "=r"(es), "=r"(fs), "=r"(gs));
    found |= !!(ds | es | fs | gs) << SELECTORS;
    if (has_base_instructions) {
        __asm__ volatile("rdgsbase %0" : "=r"(value));
        found |= !!value << BASE;
    }
    found |= !!(__builtin_ia32_readeflags_u64() & ID_AND_NT) << FLAGS;
    if (has_keys()) {
        __asm__ volatile("rdpkru" : "=a"(value) : "c"(0) : "rdx");
        found |= (value == KEY_MARK) << KEYS;
    }

    // A system call leaves a frame, in which the kernel describes the process.
    __asm__ volatile("syscall" : "=a"(value) : "0"((long)SYS_getuid) : "rcx", "r11", "memory");
    const ucontext_t *frame = (const ucontext_t *)MAILBOX[LAST_FRAME_WORD];
    uint64_t fault = frame->uc_mcontext.gregs[REG_CR2];
    found |= (frame->uc_stack.ss_sp < (void *)MAILBOX) << STACK;
    found |= sigismember(&frame->uc_sigmask, SIGFPE) << MASK;
    found |= (fault - (uint64_t)untouched < sizeof untouched) << FAULT;
    return found;
}
