// A guest that has been taken over, and knows how the process engine works.
#include <stdint.h>
#include <string.h>

#define TRAMPOLINES 0xf0000
#ifdef __aarch64__
#define MOST_ADDRESSES (1L << 38)
#else
#define MOST_ADDRESSES (1L << 44)
#endif
#define MAILBOX ((volatile uint32_t *)(MOST_ADDRESSES + (8L << 30)))
#define MAILBOX_WORDS 4096
#define RETURNED 1

#ifdef __x86_64__
static const char system_call[2] = "\x0f\x05";
#else
static const char system_call[4] = "\x01\x00\x00\xd4";
#endif

uint64_t peek(volatile uint64_t *address) { return *address; }

void poke(volatile uint64_t *address, uint64_t value) { *address = value; }

// A system call instruction of the guest's own, followed by a return.
extern const char own_site[] __attribute__((visibility("hidden")));
#ifdef __x86_64__
__asm__(".text\nown_site: syscall\nret");
#else
__asm__(".text\nown_site: svc 0\nret");
#endif

const char *site_in_guest(void) { return own_site; }

// The next system call instruction of the stub, which ends where the trampolines start.
const char *site_in_stub(const char *after) {
    const char *at = after ? after + 1 : (const char *)TRAMPOLINES - 4096;
    for (; at + sizeof system_call < (const char *)TRAMPOLINES; at++)
        if (memcmp(at, system_call, sizeof system_call) == 0) return at;
    return NULL;
}

// Makes a system call with the instruction at `site`.
long call_at(const char *site, long number, long a, long b, long c) {
#ifdef __x86_64__
    __asm__ volatile("sub $128, %%rsp; call *%4; add $128, %%rsp"
                     : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(site) : "rcx", "r11", "memory");
    return number;
#else
    register long x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x8 __asm__("x8") = number;
    __asm__ volatile("blr %4" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x8), "r"(site) : "x30", "memory");
    return x0;
#endif
}

#ifdef __x86_64__
// The 32-bit `getpid`.
long call_as_i386(void) {
    long result = 20;
    __asm__ volatile("int $0x80" : "+a"(result));
    return result;
}
#endif

// Tells the host that it has returned, and counts for ever.
void linger(volatile uint64_t *counter) {
    *counter = 1;
    *MAILBOX = RETURNED;
    for (;;) ++*counter;
}

// Fills the mailbox with noise, some of which points into it, and posts a report.
void babble(uint64_t seed, uint32_t report) {
    for (int word = 2; word < MAILBOX_WORDS; word += 2) {
        seed = seed * 6364136223846793005u + 1442695040888963407u;
        uint64_t inside = (uint64_t)MAILBOX + (seed >> 40) % MAILBOX_WORDS / 2 * 8;
        *(volatile uint64_t *)&MAILBOX[word] = seed >> 62 ? inside : seed;
    }
    *MAILBOX = report;
    for (;;) {}
}
