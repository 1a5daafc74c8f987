/*
 * MariaDB keeps some objects on one thread's stack for another to use, such as a commit's place in
 * the binary log's queue. Touching one faults. If the code is a listed function or its callee, the
 * stack is opened for that one instruction. So it is for the server's background threads. A thread
 * that a connection has started, as a parallel repair does, gets that connection's stack until it
 * ends. Any other access, by a connection's thread, stops the server.
 */
#include <cpuid.h>
#include <errno.h>
#include <execinfo.h>
#include <string.h>
#include <unwind.h>

#include "stacks.h"

static const char *const SHARING[] = {
    /* KILL and SHUTDOWN, of a connection that waits */
    "_ZN3THD14awake_no_mutexE12killed_state",
    "_ZN3THD18notify_shared_lockEP17MDL_context_ownerb",
    "_ZN3THD23abort_current_cond_waitEb",
    /* showing what a connection is doing, whose text may be on its stack */
    "_Z21mysqld_list_processesP3THDb",
    "_Z23fill_schema_processlistP3THDP10TABLE_LISTP4Item",
    "thd_get_error_context_description",
    "thd_query_safe",
    /* SHOW EXPLAIN and SHOW ANALYZE */
    "_ZN10Apc_target20process_apc_requestsEb",
    "_ZN10Apc_target13make_apc_callEP3THDPNS_8Apc_callEiPb",
    /* group commit, and the positions of the binary log's readers */
    "_ZN11TC_LOG_MMAP13log_and_orderEP3THDybbb",
    "_ZN13MYSQL_BIN_LOG37binlog_trigger_immediate_group_commitEv",
    "_ZN13MYSQL_BIN_LOG22queue_for_group_commitEPNS_18group_commit_entryE",
    "_ZN13MYSQL_BIN_LOG23trx_group_commit_leaderEPNS_18group_commit_entryE",
    "_ZN13MYSQL_BIN_LOG34write_transaction_to_binlog_eventsEPNS_18group_commit_entryE",
    "_Z10log_in_usePKc",
    "_Z20adjust_linfo_offsetsy",
    /* Aria's list of the files that are being flushed */
    "flush_pagecache_blocks_with_filter",
    /* MASTER_GTID_WAIT */
    "_ZN12gtid_waiting13wait_for_gtidEP3THDP8rpl_gtidP8timespec",
    /* waiting for a table's flush, and the search for deadlocks */
    "_Z17tdc_release_shareP11TABLE_SHARE",
    "_Z27tdc_remove_referenced_shareP3THDP11TABLE_SHARE",
    "_Z16tdc_remove_tableP3THDPKcS2_",
    "_Z9tdc_purgeb",
    "_ZN11TDC_element12flush_unusedEb",
    "_ZN11MDL_context14visit_subgraphEP26MDL_wait_for_graph_visitor",
    "_ZN11TABLE_SHARE20wait_for_old_versionEP3THDP8timespecj",
};

#define MOST_FUNCTIONS 1024
#define FRAMES_TO_SHOW 20
#define JUMP 0xe9
#define PKRU_COMPONENT 9

static void *functions[MOST_FUNCTIONS];
static size_t function_count;
static unsigned rights_offset;
static struct sigaction displaced[NSIG];

/* One instruction has at most two operands in memory, and the stack pointer. */
static THREAD_LOCAL struct stack *visited[3];
static THREAD_LOCAL size_t visit_count;

struct helper {
    void *(*body)(void *), *argument;
    struct stack *stack;
    pid_t parent;
    bool is_visiting;
};

static THREAD_LOCAL struct helper helper;

static uint64_t *components_in(const ucontext_t *frame) { return (uint64_t *)(frame->uc_mcontext.fpregs + 1); }
static unsigned *rights_in(const ucontext_t *frame) { return (unsigned *)((char *)frame->uc_mcontext.fpregs + rights_offset); }

void take_rights_from(const ucontext_t *frame) {
    unsigned rights = *components_in(frame) >> PKRU_COMPONENT & 1 ? *rights_in(frame) : 0;
    __asm__ volatile("wrpkru" : : "a"(rights), "c"(0), "d"(0) : "memory");
}

void leave_rights_in(ucontext_t *frame) {
    __asm__ volatile("rdpkru" : "=a"(*rights_in(frame)) : "c"(0) : "rdx", "memory");
    *components_in(frame) |= 1 << PKRU_COMPONENT;
}

static bool is_listed(const void *function) {
    for (size_t index = 0; index < function_count; index++)
        if (functions[index] == function)
            return true;
    return false;
}

static _Unwind_Reason_Code look_at_frame(struct _Unwind_Context *frame, void *is_found) {
    *(bool *)is_found = is_listed((void *)_Unwind_GetRegionStart(frame));
    return *(bool *)is_found ? _URC_END_OF_STACK : _URC_NO_REASON;
}

static bool is_sharing(void) {
    bool is_found = false;
    _Unwind_Backtrace(look_at_frame, &is_found);
    return is_found;
}

static void pass_on(int number, siginfo_t *info, void *frame) {
    if (displaced[number].sa_handler == SIG_DFL || displaced[number].sa_handler == SIG_IGN)
        signal(number, SIG_DFL), raise(number);
    else
        displaced[number].sa_sigaction(number, info, frame);
}

static void *helper_main(void *context) {
    helper = *(struct helper *)context;
    free(context);
    void *result = helper.body(helper.argument);
    if (helper.is_visiting)
        end_visit(helper.stack);
    return result;
}

int start_helper(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument) {
    struct helper *start = malloc(sizeof *start);
    if (!start)
        return EAGAIN;
    *start = (struct helper){.body = body, .argument = argument, .stack = own_stack, .parent = own_stack->thread};
    int error = NEXT(pthread_create)(thread, attributes, helper_main, start);
    if (error)
        free(start);
    return error;
}

/* Opens `stack` to the code that has faulted on it, if that code may have it. */
static bool admit(struct stack *stack, greg_t *registers) {
    if (stack == helper.stack && stack->thread == helper.parent && !helper.is_visiting)
        return helper.is_visiting = begin_visit(stack);
    /* A thread's own stack is closed to its signal handlers, and while it waits. */
    bool may_visit = !own_stack || stack == own_stack || is_sharing();
    if (may_visit && visit_count < sizeof visited / sizeof *visited && begin_visit(stack)) {
        visited[visit_count++] = stack;
        registers[REG_EFL] |= TRAP_FLAG;
        return true;
    }
    fputs("cofferdam: this code has touched another connection's stack. If that is no bug, add one of its\n"
          "functions to COFFERDAM_MARIADB_SHARING:\n", stderr);
    void *frames[FRAMES_TO_SHOW];
    backtrace_symbols_fd(frames, backtrace(frames, FRAMES_TO_SHOW), fileno(stderr));
    return false;
}

static void on_fault(int signal, siginfo_t *info, void *context) {
    ucontext_t *frame = context;
    struct stack *stack = info->si_code > 0 ? stack_at(info->si_addr) : NULL;
    int error = errno;
    take_rights_from(frame);
    if (!stack || !admit(stack, frame->uc_mcontext.gregs))
        return pass_on(signal, info, frame);
    leave_rights_in(frame);
    errno = error;
}

static void on_step(int signal, siginfo_t *info, void *context) {
    ucontext_t *frame = context;
    int error = errno;
    take_rights_from(frame);
    if (!visit_count)
        return pass_on(signal, info, frame);
    while (visit_count)
        end_visit(visited[--visit_count]);
    frame->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
    leave_rights_in(frame);
    errno = error;
}

static void list(void *function) {
    if (function_count == MOST_FUNCTIONS)
        stop("COFFERDAM_MARIADB_SHARING names too many functions: name a caller that they have in common");
    functions[function_count++] = function;
}

/*
 * A tail call leaves no frame of its caller, and a static function cannot be named. So any function
 * with no symbol that a listed one jumps to is listed too. Bytes that only look like a jump do not
 * lead to the start of a function.
 */
static void allow(const char *name) {
    cofferdam_span code = server_symbol(name);
    list(code.data);
    for (unsigned char *at = code.data; at + 5 <= (unsigned char *)code.data + code.size; at++) {
        int32_t distance;
        memcpy(&distance, at + 1, sizeof distance);
        unsigned char *target = at + 5 + distance;
        Dl_info symbol;
        if (*at == JUMP && _Unwind_FindEnclosingFunction(target + 1) == target && !is_listed(target) &&
            dladdr(target, &symbol) && !symbol.dli_sname)
            list(target);
    }
}

void start_sharing(void) {
    for (size_t index = 0; index < sizeof SHARING / sizeof *SHARING; index++)
        allow(SHARING[index]);
    char *names = strdup(getenv("COFFERDAM_MARIADB_SHARING") ?: ""), *rest;
    for (char *name = names; name && (name = strtok_r(name, ", \t\r\n", &rest)); name = rest)
        allow(name);
    free(names);

    unsigned unused;
    __cpuid_count(0xd, PKRU_COMPONENT, unused, rights_offset, unused, unused);
    /* The first backtrace loads the unwinder, which a handler must not do. */
    backtrace(&(void *){0}, 1);
    /* Only a fault of its own may interrupt a handler, for the server to report. */
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_NODEFER};
    sigfillset(&action.sa_mask), sigdelset(&action.sa_mask, SIGSEGV), sigdelset(&action.sa_mask, SIGTRAP);
    sigaction(SIGSEGV, &action, &displaced[SIGSEGV]);
    action.sa_sigaction = on_step;
    sigaction(SIGTRAP, &action, &displaced[SIGTRAP]);
}

/* No handler can start on a protected stack. */
EXPORT int sigaction(int signal, const struct sigaction *action, struct sigaction *old) {
    struct sigaction moved;
    if (action)
        moved = *action, moved.sa_flags |= SA_ONSTACK;
    return NEXT(sigaction)(signal, action ? &moved : NULL, old);
}
