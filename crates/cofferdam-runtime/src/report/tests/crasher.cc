// Dies in the way that its argument names. Its signal handler then writes what a monitor would
// capture: the registers, ip, fault address, signal, 16 KiB of stack, and the memory map.

#include <cassert>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <stdexcept>
#include <sys/uio.h>
#include <ucontext.h>
#include <unistd.h>

#define FRAME __attribute__((noinline, visibility("default")))

static void emit(const void *bytes, ssize_t size) {
    if (write(1, bytes, size) != size) _exit(1);
}

static void capture(int signal, siginfo_t *info, void *context) {
    mcontext_t &saved = static_cast<ucontext_t *>(context)->uc_mcontext;
#ifdef __x86_64__
    long sp = saved.gregs[REG_RSP];
    for (int index : {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                      REG_R8, REG_R9, REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15, REG_RIP})
        emit(&saved.gregs[index], 8);
#else
    long sp = saved.sp;
    emit(saved.regs, sizeof saved.regs);
    emit(&saved.sp, 8);
    emit(&saved.pc, 8);
#endif
    long number = signal;
    emit(&info->si_addr, 8);
    emit(&number, 8);

    // A word at a time, so that what is not mapped stays zero.
    static long stack[2048];
    for (int i = 0; i < 2048; i++) {
        iovec to = {&stack[i], 8}, from = {reinterpret_cast<long *>(sp) + i, 8};
        process_vm_readv(getpid(), &to, 1, &from, 1, 0);
    }
    emit(stack, sizeof stack);

    int maps = open("/proc/self/maps", O_RDONLY);
    for (ssize_t size; (size = read(maps, stack, sizeof stack)) > 0;) emit(stack, size);
    _exit(0);
}

// The compiler cannot see what these hold.
static char *volatile wild = reinterpret_cast<char *>(8);
static volatile long sink, forty = 40;

namespace parser {
FRAME void peek(int) { sink = *wild; }
}

extern "C" {
FRAME void bad_read() { parser::peek(sink); }
FRAME void bad_jump() { reinterpret_cast<void (*)()>(wild)(); }
FRAME void bad_string() { sink = strlen(wild); }
FRAME void in_handler() {
    signal(SIGUSR1, [](int) { bad_read(); });
    raise(SIGUSR1);
}
FRAME void pong();
FRAME void ping() { if (forty) pong(); }
FRAME void pong() { if (forty) ping(); }
FRAME void asserts() { assert(forty == 42); }
FRAME void aborts() { abort(); }
FRAME void throws() { throw std::runtime_error("free(): invalid\npointer"); }
FRAME void frees_twice() {
    void *volatile block = malloc(24);
    free(block);
    free(block);
}
FRAME void overruns() {
    char small[8];
    memset(small, 'x', forty);
    emit(small, 0);
}

// Its variable frame has to be unwound through rbp, which its callees may save and reuse.
FRAME void outer(void (*die)()) {
    sink = reinterpret_cast<long>(__builtin_alloca(forty));
    die();
}
}

int main(int, char **arguments) {
    static char signal_stack[1 << 16];
    stack_t stack = {signal_stack, 0, sizeof signal_stack};
    sigaltstack(&stack, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = capture;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGABRT}) sigaction(signal, &action, nullptr);

#define CASE(name) if (!strcmp(arguments[1], #name)) outer(name);
    CASE(bad_read) CASE(bad_jump) CASE(bad_string) CASE(in_handler) CASE(ping)
    CASE(asserts) CASE(aborts) CASE(throws) CASE(frees_twice) CASE(overruns)
    return 1;
}
