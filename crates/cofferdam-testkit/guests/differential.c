// Runs pieces of machine code from given states, and writes out the states that they end in.
// It has no C library, so that its memory and its fs base are the same natively and in a domain.
// The layout and the records are described in ../differential/harness.rs.
//
// Standard input holds a header and the cases. The code is the file that argv[1] names.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <ucontext.h>

enum { PAGE = 4096, DATA = 2 * PAGE, DATA_PAGES = 4, CODE = 8 * PAGE, CODE_IN_FILE = 64 << 10 };
enum { SA_RESTORER = 0x4000000 };

struct header {
    uint64_t code_bytes, code_is_written, ticks;
};

struct state {
    uint64_t general[16], flags;
};

struct test_case {
    struct state state;
    uint64_t entry, seed, closed_pages;
};

struct outcome {
    struct state end, at_fault;
    uint64_t signal, fault_ip, fault_address, last_signal, vectors, x87, memory;
};

// What a case's last instructions use. It is the first page of the arena.
struct exit_page {
    uint64_t flags, stack_pointer, leave;
};

struct xsave_area {
    _Alignas(64) uint16_t control;
    uint16_t status, tags, opcode;
    uint64_t x87_pointers[2];
    uint32_t mxcsr, mxcsr_mask;
    uint64_t x87[16], xmm[32], reserved[12], header[8], upper[264];
};

extern char arena[];
void enter(void), capture(void), leave(void), restorer(void);

struct test_case current;
struct outcome outcome;
struct xsave_area before, after;
uint64_t harness_stack;
static volatile uint64_t ticks, closed_pages;
static char signal_stack[1 << 16];

__asm__(".intel_syntax noprefix\n"
        ".pushsection .arena, \"aw\", @nobits\n"
        "arena: .skip 64 << 20\n"
        ".popsection\n"
        ".macro each_register operation\n"
        "  .set number, 0\n"
        "  .irp register, rax,rcx,rdx,rbx,rsp,rbp,rsi,rdi,r8,r9,r10,r11,r12,r13,r14,r15\n"
        "    \\operation \\register\n"
        "    .set number, number + 1\n"
        "  .endr\n"
        ".endm\n"
        ".macro load register\n mov \\register, [rip + current + 8 * number]\n .endm\n"
        ".macro save register\n mov [rip + outcome + 8 * number], \\register\n .endm\n"
        ".globl _start\n"
        "_start: mov rdi, [rsp + 16]\n call run\n"
        "restorer: mov eax, 15\n syscall\n"
        "enter:\n"
        "  .irp register, rbx,rbp,r12,r13,r14,r15\n push \\register\n .endr\n"
        "  mov [rip + harness_stack], rsp\n"
        "  mov eax, 0xe7\n xor edx, edx\n xrstor [rip + before]\n"
        "  each_register load\n"
        "  jmp [rip + current + 8 * 17]\n"
        "capture: mov [rip + arena + 8], rsp\n lea rsp, [rip + arena + 8]\n pushfq\n"
        "leave:\n"
        "  each_register save\n"
        "  mov eax, 0xe7\n xor edx, edx\n xsave [rip + after]\n"
        "  cld\n mov rsp, [rip + harness_stack]\n"
        "  .irp register, r15,r14,r13,r12,rbp,rbx\n pop \\register\n .endr\n"
        "  ret\n"
        ".att_syntax\n");

// Only mmap takes a sixth argument.
static long call_kernel(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = CODE_IN_FILE;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

// Any failure ends the program, with the number of the call as its status.
static long must(long number, long a, long b, long c, long d, long e) {
    long result = call_kernel(number, a, b, c, d, e);
    return result < 0 ? call_kernel(SYS_exit_group, number + 1, 0, 0, 0, 0) : result;
}

static void protect(long offset, long bytes, int rights) {
    must(SYS_mprotect, (long)arena + offset, bytes, rights, 0, 0);
}

static void open_data(void) {
    if (closed_pages) protect(DATA, DATA_PAGES * PAGE, PROT_READ | PROT_WRITE);
    closed_pages = 0;
}

// Records the first fault. If pages were closed on purpose, opens them and tries again.
static void on_fault(int signal, siginfo_t *info, void *context) {
    static const int order[16] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP,
                                  REG_RSI, REG_RDI, REG_R8,  REG_R9,  REG_R10, REG_R11,
                                  REG_R12, REG_R13, REG_R14, REG_R15};
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    if (!outcome.signal) {
        for (int n = 0; n < 16; n++) outcome.at_fault.general[n] = registers[order[n]];
        outcome.at_fault.flags = registers[REG_EFL];
        outcome.signal = signal;
        outcome.fault_ip = registers[REG_RIP];
        outcome.fault_address = signal == SIGSEGV ? (uint64_t)info->si_addr : 0;
    }
    if (!closed_pages) {
        outcome.last_signal = signal;
        registers[REG_RIP] = (greg_t)capture;
    }
    open_data();
}

static void on_tick(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    ticks++;
}

static void handle(int signal, void (*handler)(int, siginfo_t *, void *)) {
    long action[4] = {(long)handler, SA_SIGINFO | SA_ONSTACK | SA_RESTART | SA_RESTORER,
                      (long)restorer, -1};
    must(SYS_rt_sigaction, signal, (long)action, 0, 8, 0);
}

static void fill(uint64_t *words, int count, uint64_t *seed) {
    while (count--) {
        *seed = *seed * 6364136223846793005u + 1442695040888963407u;
        *words++ = *seed ^ *seed >> 32;
    }
}

static uint64_t hash(const uint64_t *words, int count) {
    uint64_t sum = 0;
    while (count--) sum = (sum << 23 | sum >> 41) * 0x9e3779b97f4a7c15u + *words++;
    return sum;
}

static void run_case(void) {
    struct exit_page *exit_page = (struct exit_page *)arena;
    uint64_t *data = (uint64_t *)(arena + DATA), seed = current.seed;
    fill(data, DATA_PAGES * PAGE / 8, &seed);
    fill(before.xmm, 32, &seed);
    fill(before.upper, 264, &seed);
    fill(before.x87, 16, &seed);
    // Ordinary numbers, in four of the eight x87 registers.
    for (int n = 0; n < 16; n += 2) before.x87[n] |= 1ul << 63, before.x87[n + 1] = 0x3ffc + n;
    before.control = 0x37f, before.tags = 0x0f, before.mxcsr = 0x1f80;
    outcome = (struct outcome){0};
    exit_page->flags = current.state.flags;
    closed_pages = current.closed_pages;
    if (closed_pages) protect(DATA, closed_pages * PAGE, PROT_NONE);

    enter();

    open_data();
    outcome.end.general[4] = exit_page->stack_pointer;
    outcome.end.flags = exit_page->flags;
    outcome.vectors = hash(after.xmm, 32) + hash(after.upper, 264) + after.mxcsr;
    outcome.x87 = hash(after.x87, 16) + after.control + ((uint64_t)after.status << 16) +
                  ((uint64_t)after.tags << 32);
    outcome.memory = hash(data, DATA_PAGES * PAGE / 8);
}

// Repeats the case until the timer has struck often enough, or the outcome changes.
static void run_case_under_timer(uint64_t wanted) {
    enum { WORDS = sizeof outcome / 8 };
    run_case();
    uint64_t first = hash((uint64_t *)&outcome, WORDS);
    for (ticks = 0; ticks < wanted && hash((uint64_t *)&outcome, WORDS) == first;) run_case();
}

static void load_code(const char *path, const struct header *header) {
    long file = must(SYS_open, (long)path, O_RDONLY, 0, 0, 0), at = (long)arena + CODE;
    if (header->code_is_written) {
        must(SYS_pread64, file, at, header->code_bytes, CODE_IN_FILE, 0);
        protect(CODE, header->code_bytes, PROT_READ | PROT_WRITE | PROT_EXEC);
    } else {
        int as_a_library = MAP_PRIVATE | MAP_FIXED | MAP_DENYWRITE;
        must(SYS_mmap, at, header->code_bytes, PROT_READ | PROT_EXEC, as_a_library, file);
    }
}

void run(const char *code_path) {
    struct header header = {0};
    must(SYS_read, 0, (long)&header, sizeof header, 0, 0);
    load_code(code_path, &header);
    protect(PAGE, PAGE, PROT_NONE);
    protect(DATA + DATA_PAGES * PAGE, 2 * PAGE, PROT_NONE);
    ((struct exit_page *)arena)->leave = (uint64_t)leave;
    must(SYS_arch_prctl, ARCH_SET_FS, (long)arena + DATA + PAGE / 2, 0, 0, 0);

    uint32_t components, high;
    __asm__("xgetbv" : "=a"(components), "=d"(high) : "c"(0));
    before.header[0] = components & 0xe7;

    stack_t stack = {.ss_sp = signal_stack, .ss_size = sizeof signal_stack};
    must(SYS_sigaltstack, (long)&stack, 0, 0, 0, 0);
    handle(SIGSEGV, on_fault), handle(SIGBUS, on_fault), handle(SIGILL, on_fault);
    handle(SIGFPE, on_fault), handle(SIGALRM, on_tick);
    struct itimerval often = {{0, 200}, {0, 200}};
    if (header.ticks) must(SYS_setitimer, ITIMER_REAL, (long)&often, 0, 0, 0);

    while (must(SYS_read, 0, (long)&current, sizeof current, 0, 0)) {
        run_case_under_timer(header.ticks);
        must(SYS_write, 1, (long)&outcome, sizeof outcome, 0, 0);
    }
    must(SYS_exit_group, 0, 0, 0, 0, 0);
}
