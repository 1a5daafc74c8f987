/*
 * Cofferdam runs a library's functions, or your program's own, in isolated domains inside the
 * process. A crash, a hang or a stray access becomes a status, and the domain is rolled back.
 *
 * A FUNCTION IN A DOMAIN SEES FRESH GLOBALS: they are as constructors left them, before main(),
 * and nothing that it does to them reaches yours. Pass configuration in as data.
 *
 * The host is your program, and a guest is the code in a domain. Throughout:
 *
 *   - A function returns COFFERDAM_OK, which is 0, or says what went wrong, and then leaves its
 *     outputs alone. cofferdam_error() has the details.
 *   - A handle that is null, freed or of another type is COFFERDAM_BAD_HANDLE. No object needs
 *     another's handle to stay alive, so free them in any order.
 *   - Any thread may use any handle. A domain serves one at a time: others get COFFERDAM_BUSY.
 *   - The latest failure and open vaults belong to a thread. If your runtime moves code between
 *     threads, as Go does, hold it on one (runtime.LockOSThread) from a call until you have read
 *     its error or closed its vault, or do both in one C function.
 *   - A guest may use this API too, with no more rights than it has, except where it says
 *     "host only". What it makes counts against its limits, and dies with its next rollback.
 *
 * The guide is docs/c.md.
 */
#ifndef COFFERDAM_H
#define COFFERDAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The simplest use ----------------------------------------------------------------------- */

/*
 * Copies `size` bytes into a fresh domain and runs `function` there. On success (0), copies them
 * back and stores what it returned in `*result`, unless that is NULL. Anything else is a
 * cofferdam_status, and `data` is as it was. Pointers inside `data` mean nothing to the function.
 */
int cofferdam_isolate(int (*function)(void *data, size_t size), void *data, size_t size,
                      int *result);

/* ---- Statuses and errors -------------------------------------------------------------------- */

typedef enum cofferdam_status {
    COFFERDAM_OK = 0,

    /* These end a call, and the domain has been rolled back. */
    COFFERDAM_BAD_READ = 1,
    COFFERDAM_BAD_WRITE = 2,
    COFFERDAM_BAD_JUMP = 3,
    COFFERDAM_ILLEGAL_INSTRUCTION = 4,
    COFFERDAM_DIVISION_BY_ZERO = 5,
    COFFERDAM_STACK_OVERFLOW = 6,
    COFFERDAM_STACK_SMASHED = 7,
    COFFERDAM_HEAP_CORRUPTION = 8,
    COFFERDAM_ABORT = 9,
    COFFERDAM_ASSERTION_FAILED = 10,
    COFFERDAM_UNCAUGHT_EXCEPTION = 11,
    COFFERDAM_EXITED = 12,
    COFFERDAM_KILLED = 13,
    COFFERDAM_TIMEOUT = 14,
    COFFERDAM_CANCELLED = 15,
    COFFERDAM_DEADLOCK = 16,
    COFFERDAM_OUT_OF_MEMORY = 17,   /* also when memory is refused you, with no rollback */
    COFFERDAM_FAILED = 18,          /* the guest called cofferdam_fail() */
    COFFERDAM_CALLBACK_FAILED = 19, /* or a failure has come up from a nested domain */
    COFFERDAM_REFUSED = 20,         /* it lacked a grant, which cofferdam_error() names */

    /* These leave the domain as it is. */
    COFFERDAM_NOT_FOUND = 64,
    COFFERDAM_BAD_FILE = 65,
    COFFERDAM_MISSING_SYMBOL = 66,
    COFFERDAM_BAD_POINTER = 67, /* stale, not the domain's, or leading to no memory */
    COFFERDAM_BAD_HANDLE = 68,
    COFFERDAM_BUSY = 69,
    COFFERDAM_DENIED = 70, /* a guest asked for more than it has */
    COFFERDAM_INVALID_INPUT = 71,
    COFFERDAM_UNSUPPORTED = 72,
    COFFERDAM_UNAVAILABLE = 73, /* the fault budget is spent, or a rollback failed */
    COFFERDAM_SYSTEM = 74,
    COFFERDAM_INTERNAL = 75, /* a bug in Cofferdam */
    COFFERDAM_TAMPERED = 76  /* a vault or a sealed pointer was changed */
} cofferdam_status;

/* Such as "COFFERDAM_BAD_READ". */
const char *cofferdam_status_name(int status);

/*
 * This thread's latest failure, as text that lasts until its next one. Control characters are
 * escaped, except in cofferdam_error_stderr().
 */
const char *cofferdam_error(void);                 /* one line */
const char *cofferdam_error_report(void);          /* that line, its causes, and all of these: */
const char *cofferdam_error_fingerprint(void);     /* the same for the same bug, or else empty */
const char *cofferdam_error_stderr(void);          /* the end of the guest's standard error */
const char *cofferdam_error_frame(size_t index);   /* its backtrace, then NULL */
const char *cofferdam_error_refusal(size_t index); /* what its policy refused, then NULL */

typedef struct cofferdam_details {
    cofferdam_status status;
    cofferdam_status cause; /* the first failure, if this one has come up from a nested domain */
    int signal;             /* that would have ended a process, or 0 */
    int exit_status;        /* or -1 */
    uint64_t address;       /* that was read, written or jumped to, or UINT64_MAX */
} cofferdam_details;

cofferdam_details cofferdam_error_details(void);

/* Keeps the latest failure for later, or for another thread, with no work on its text. Host only. */
typedef struct cofferdam_failure cofferdam_failure;
cofferdam_status cofferdam_failure_keep(cofferdam_failure **failure);
/* Makes it this thread's latest again, and returns its status. */
cofferdam_status cofferdam_failure_recall(cofferdam_failure *failure);
cofferdam_status cofferdam_failure_free(cofferdam_failure *failure);

/* ---- Inside a domain ------------------------------------------------------------------------ */

bool cofferdam_is_guest(void);

/*
 * Ends the call in progress with COFFERDAM_FAILED and this message. The rollback frees all that
 * the guest held, so an error handler needs no longjmp. In the host, it prints it and aborts.
 */
__attribute__((noreturn)) void cofferdam_fail(const char *message);

/* ---- Handles, pointers and values ----------------------------------------------------------- */

typedef struct cofferdam_policy cofferdam_policy;         /* grants and limits */
typedef struct cofferdam_image cofferdam_image;           /* code, loaded and frozen */
typedef struct cofferdam_domain cofferdam_domain;         /* one instance of an image */
typedef struct cofferdam_checkpoint cofferdam_checkpoint; /* a state to start from */
typedef struct cofferdam_region cofferdam_region;         /* memory that is shared */
typedef struct cofferdam_pool cofferdam_pool;             /* domains for many threads */
typedef struct cofferdam_canceller cofferdam_canceller;   /* ends a call from another thread */
typedef struct cofferdam_program cofferdam_program;       /* a whole program */

/*
 * A pointer in a domain. It knows where it came from, and when: in another domain, or once a
 * rollback has taken its memory away, it is COFFERDAM_BAD_POINTER. All zeros is NULL.
 */
typedef struct cofferdam_ptr {
    uint64_t address;
    uint64_t origin;
} cofferdam_ptr;

static inline cofferdam_ptr cofferdam_ptr_add(cofferdam_ptr ptr, size_t bytes) {
    ptr.address += bytes;
    return ptr;
}

/* A function in a domain, with its signature. Copy it freely. Pass `code` as a function pointer. */
typedef struct cofferdam_function {
    cofferdam_ptr code;
    uint64_t signature;
} cofferdam_function;

/* Cast any function of your own to this. */
typedef void (*cofferdam_code)(void);

typedef enum cofferdam_kind {
    COFFERDAM_VOID = 0,
    COFFERDAM_INT = 1,
    COFFERDAM_UINT = 2,
    COFFERDAM_FLOAT = 3,
    COFFERDAM_POINTER = 4,
    COFFERDAM_BYTES = 5 /* a struct, union, _Complex, long double or __int128, in your memory */
} cofferdam_kind;

typedef struct cofferdam_span {
    void *data;
    size_t size;
} cofferdam_span;

/* An argument or a result. Numbers are converted to the signature's types as C would. */
typedef struct cofferdam_value {
    cofferdam_kind kind;
    __extension__ union { /* C99 has no anonymous unions of its own */
        int64_t i;
        uint64_t u;
        double f;
        cofferdam_ptr ptr;
        cofferdam_span bytes;
    };
} cofferdam_value;

#define COFFERDAM_MAKER(name, parameters, tag, assignment)                                         \
    static inline cofferdam_value name parameters {                                                \
        cofferdam_value value;                                                                     \
        value.kind = tag, value.ptr.origin = 0, assignment;                                        \
        return value;                                                                              \
    }
COFFERDAM_MAKER(cofferdam_int, (int64_t i), COFFERDAM_INT, value.i = i)
COFFERDAM_MAKER(cofferdam_uint, (uint64_t u), COFFERDAM_UINT, value.u = u)
COFFERDAM_MAKER(cofferdam_float, (double f), COFFERDAM_FLOAT, value.f = f)
COFFERDAM_MAKER(cofferdam_pointer, (cofferdam_ptr ptr), COFFERDAM_POINTER, value.ptr = ptr)
COFFERDAM_MAKER(cofferdam_null, (void), COFFERDAM_POINTER, value.ptr.address = 0)
COFFERDAM_MAKER(cofferdam_bytes, (void *data, size_t size), COFFERDAM_BYTES,
                (value.bytes.data = data, value.bytes.size = size))
#undef COFFERDAM_MAKER

/* ---- Policies: see docs/policy.md ----------------------------------------------------------- */

/* A new one has no grants, and NULL stands for that wherever a policy is applied. */
cofferdam_status cofferdam_policy_new(cofferdam_policy **policy);
cofferdam_status cofferdam_policy_free(cofferdam_policy *policy);

/* Adds a policy file's grants, and takes its limits. Host only. */
cofferdam_status cofferdam_policy_load(cofferdam_policy *policy, const char *path);
/* Makes a policy from the text of such a file. Host only. */
cofferdam_status cofferdam_policy_parse(const char *toml, cofferdam_policy **policy);

/* "auto", "translate", "keys" or "process". */
cofferdam_status cofferdam_policy_engine(cofferdam_policy *policy, const char *name);

cofferdam_status cofferdam_policy_read(cofferdam_policy *policy, const char *path);
cofferdam_status cofferdam_policy_write(cofferdam_policy *policy, const char *path);
/* Makes a path read as missing, with no error. The most specific path wins, and this wins a tie. */
cofferdam_status cofferdam_policy_hide(cofferdam_policy *policy, const char *path);
/* "system", "fonts", "dns", "certificates" or "users". */
cofferdam_status cofferdam_policy_preset(cofferdam_policy *policy, const char *name);
/* Keeps the guest's standard output and error from yours. */
cofferdam_status cofferdam_policy_discard_output(cofferdam_policy *policy);
cofferdam_status cofferdam_policy_env(cofferdam_policy *policy, const char *name,
                                      const char *value);
cofferdam_status cofferdam_policy_scratch_directory(cofferdam_policy *policy);
/* Gives the guest a duplicate of `fd` as descriptor `number`. Host only. */
cofferdam_status cofferdam_policy_descriptor(cofferdam_policy *policy, int number, int fd);
/* This contains crashes, not attackers. */
cofferdam_status cofferdam_policy_dangerously_allow_all_files_and_network(cofferdam_policy *policy);

/* Closes domains to you too: only regions can be read and written. See docs/vaults.md. */
cofferdam_status cofferdam_policy_private(cofferdam_policy *policy);
/* Does not lock the pages that a private domain writes, which `ulimit -l` otherwise bounds. */
cofferdam_status cofferdam_policy_allow_swap(cofferdam_policy *policy);

/* For the translate engine: a return to a changed address is COFFERDAM_STACK_SMASHED. */
cofferdam_status cofferdam_policy_check_return_addresses(cofferdam_policy *policy);
/* A guest can run the code of its files, and not read it. See docs/vaults.md. */
cofferdam_status cofferdam_policy_execute_only_code(cofferdam_policy *policy);
/* For the keys engine. See docs/engines.md before you allow the second. */
cofferdam_status cofferdam_policy_strict_inspection(cofferdam_policy *policy);
cofferdam_status cofferdam_policy_dangerously_allow_reading_host_memory(cofferdam_policy *policy);

/* For each call. Loading a library gets this or 30 seconds, whichever is longer. */
cofferdam_status cofferdam_policy_timeout(cofferdam_policy *policy, double seconds);
cofferdam_status cofferdam_policy_memory(cofferdam_policy *policy, uint64_t bytes);
cofferdam_status cofferdam_policy_stack(cofferdam_policy *policy, uint64_t bytes);
cofferdam_status cofferdam_policy_max_mappings(cofferdam_policy *policy, size_t count);
cofferdam_status cofferdam_policy_max_descriptors(cofferdam_policy *policy, size_t count);
cofferdam_status cofferdam_policy_max_threads(cofferdam_policy *policy, size_t count);
/* The first process is included. The default is 1, so the guest can start none. */
cofferdam_status cofferdam_policy_max_processes(cofferdam_policy *policy, size_t count);
/* How many of its threads run at once, and so how many CPUs the guest sees. The default is 1. */
cofferdam_status cofferdam_policy_cpus(cofferdam_policy *policy, size_t count);

typedef enum cofferdam_over_budget {
    COFFERDAM_RELOAD = 1, /* load the image again, with a new layout */
    COFFERDAM_REFUSE = 2  /* refuse calls until the period has passed */
} cofferdam_over_budget;

/* Acts once an image's domains have had `faults` crashes and timeouts within `seconds`. */
cofferdam_status cofferdam_policy_fault_budget(cofferdam_policy *policy, size_t faults,
                                               double seconds, cofferdam_over_budget then);

/* A crash or a hang writes a core file there, which cofferdam_error_report() names. Host only. */
cofferdam_status cofferdam_policy_core_directory(cofferdam_policy *policy, const char *path);

/* ---- More for cofferdam_isolate(): host only ------------------------------------------------ */

/* Sets the policy of later calls, in every thread. */
cofferdam_status cofferdam_isolate_set_policy(const cofferdam_policy *policy);
/* Loads and translates now, so that the first call of `function` need not. Set the policy first. */
cofferdam_status cofferdam_isolate_prepare(int (*function)(void *data, size_t size));
/* The last 16 things that calls in any thread were refused, a line each, as a string to free(). */
cofferdam_status cofferdam_isolate_refusals(char **text);

/* See docs/monitoring.md. */
typedef struct cofferdam_metrics {
    uint64_t calls, faults, rollbacks, reloads, refusals, nanoseconds; /* so far */
    uint64_t domains, memory;                                          /* now */
    uint64_t failures[128];                                            /* faults, by their status */
} cofferdam_metrics;

cofferdam_status cofferdam_isolate_metrics(cofferdam_metrics *metrics);

/* ---- Images --------------------------------------------------------------------------------- */

/* Loads a library, which is found as dlopen() would find it. */
cofferdam_status cofferdam_image_open(const char *library, const cofferdam_policy *policy,
                                      cofferdam_image **image);
/* Loads your own executable or shared object: the one that holds `function`. */
cofferdam_status cofferdam_image_containing(cofferdam_code function, const cofferdam_policy *policy,
                                            cofferdam_image **image);
cofferdam_status cofferdam_image_free(cofferdam_image *image);

/*
 * These find something once, for all of the image's domains. A signature is written as in C:
 *
 *     "unsigned long (unsigned long crc, const void *data, unsigned length)"
 *     "struct { int quot, rem; } (int, int)"
 *     "double _Complex (union { float narrow; double wide; })"
 *     "int (const char *format, ..., int, double)"    one for each way that you call it
 *
 * A wrong one can crash the guest, but not the host.
 */
cofferdam_status cofferdam_image_function(cofferdam_image *image, const char *name,
                                          const char *signature, cofferdam_function *function);
cofferdam_status cofferdam_image_own_function(cofferdam_image *image, cofferdam_code code,
                                              const char *signature, cofferdam_function *function);
cofferdam_status cofferdam_image_variable(cofferdam_image *image, const char *name,
                                          cofferdam_ptr *ptr);

/* Translates the library now, so that first calls need not. Other engines have nothing to do. */
cofferdam_status cofferdam_image_prepare(cofferdam_image *image);

typedef struct cofferdam_counters {
    uint64_t calls, faults, rollbacks, reloads; /* so far */
    uint64_t domains, memory;                   /* now */
} cofferdam_counters;

cofferdam_status cofferdam_image_counters(cofferdam_image *image, cofferdam_counters *counters);
/* Those, with failures, refusals and time. Host only. */
cofferdam_status cofferdam_image_metrics(cofferdam_image *image, cofferdam_metrics *metrics);

/* ---- Domains -------------------------------------------------------------------------------- */

enum {
    /* Rolled back only when a call fails. The failure goes to the caller. */
    COFFERDAM_PERSISTENT = 0,
    /* Rolled back after each call. Its results can be read until it next allocates or calls. */
    COFFERDAM_TRANSIENT = 1,
    /* A failed call also fails the call around it: that of the guest or callback that made it. */
    COFFERDAM_ESCALATE = 2
};

cofferdam_status cofferdam_domain_new(cofferdam_image *image, unsigned flags,
                                      cofferdam_domain **domain);
/* Discards it and its memory. One that was leased goes back to its pool instead. */
cofferdam_status cofferdam_domain_free(cofferdam_domain *domain);

typedef struct cofferdam_kept {
    cofferdam_ptr from; /* you say which bytes of the guest's, */
    size_t size;
    void *to;           /* and get a copy to free(), or NULL if `from` is NULL */
} cofferdam_kept;

/* Frees a domain and keeps its results. If any cannot be kept, nothing happens. */
cofferdam_status cofferdam_domain_free_keeping(cofferdam_domain *domain, cofferdam_kept *kept,
                                               size_t count);

cofferdam_status cofferdam_domain_set_flags(cofferdam_domain *domain, unsigned flags);
/* These replace the policy's limits. INFINITY means no deadline. */
cofferdam_status cofferdam_domain_set_timeout(cofferdam_domain *domain, double seconds);
cofferdam_status cofferdam_domain_set_memory_limit(cofferdam_domain *domain, uint64_t bytes);
cofferdam_status cofferdam_domain_timeout(cofferdam_domain *domain, double *seconds);
/* Under the keys engine, keeps it from losing its key to other domains. Host only. */
cofferdam_status cofferdam_domain_set_pinned(cofferdam_domain *domain, bool pinned);

/* The name of the engine that runs it, as a string to free(). */
cofferdam_status cofferdam_domain_engine(cofferdam_domain *domain, char **name);

/* Lets the guest make domains of this image, which must grant no more than the guest's own. */
cofferdam_status cofferdam_domain_give_image(cofferdam_domain *domain, cofferdam_image *image);

/* What its policy has refused since the last rollback, a line each, as a string to free(). */
cofferdam_status cofferdam_domain_refusals(cofferdam_domain *domain, char **text);

/* As for an image, but good in this domain alone, until its next rollback. */
cofferdam_status cofferdam_domain_function(cofferdam_domain *domain, const char *name,
                                           const char *signature, cofferdam_function *function);
cofferdam_status cofferdam_domain_variable(cofferdam_domain *domain, const char *name,
                                           cofferdam_ptr *ptr);

/* ---- Data ----------------------------------------------------------------------------------- */

/* These use the guest's own heap. cofferdam_alloc() gives zeros. */
cofferdam_status cofferdam_alloc(cofferdam_domain *domain, size_t size, cofferdam_ptr *ptr);
cofferdam_status cofferdam_copy_in(cofferdam_domain *domain, const void *data, size_t size,
                                   cofferdam_ptr *ptr);
cofferdam_status cofferdam_copy_in_string(cofferdam_domain *domain, const char *text,
                                          cofferdam_ptr *ptr);
cofferdam_status cofferdam_free(cofferdam_domain *domain, cofferdam_ptr ptr);

cofferdam_status cofferdam_read(cofferdam_domain *domain, cofferdam_ptr from, void *to,
                                size_t size);
cofferdam_status cofferdam_write(cofferdam_domain *domain, cofferdam_ptr to, const void *from,
                                 size_t size);

/* These give you a copy to free(). */
cofferdam_status cofferdam_copy_out(cofferdam_domain *domain, cofferdam_ptr from, size_t size,
                                    void **copy);
cofferdam_status cofferdam_copy_out_string(cofferdam_domain *domain, cofferdam_ptr from,
                                           char **copy);

/* Between pointers and the plain addresses that the guest keeps in its structs. */
cofferdam_status cofferdam_ptr_from_address(cofferdam_domain *domain, uint64_t address,
                                            cofferdam_ptr *ptr);
cofferdam_status cofferdam_ptr_to_address(cofferdam_domain *domain, cofferdam_ptr ptr,
                                          uint64_t *address);

cofferdam_status cofferdam_get_errno(cofferdam_domain *domain, int *value);
cofferdam_status cofferdam_set_errno(cofferdam_domain *domain, int value);

/* ---- Calls and callbacks -------------------------------------------------------------------- */

/* `result` may be NULL. For a result that is bytes, first set it to cofferdam_bytes(room, size). */
cofferdam_status cofferdam_call(cofferdam_domain *domain, const cofferdam_function *function,
                                const cofferdam_value *args, size_t count, cofferdam_value *result);

/* Gives a signature to a function pointer that came from a guest. */
cofferdam_status cofferdam_function_at(cofferdam_ptr code, const char *signature,
                                       cofferdam_function *function);

/*
 * Runs outside the domain, and may use it and others. `result` starts as a zero of the right kind,
 * or as room for bytes. Any status but COFFERDAM_OK ends the guest's call. It must return: no
 * longjmp or exception may leave it.
 */
typedef cofferdam_status cofferdam_callback(cofferdam_domain *domain, const cofferdam_value *args,
                                            cofferdam_value *result, void *context);

/* Makes a function that the guest can call. Like any pointer, it goes stale at a rollback. */
cofferdam_status cofferdam_callback_new(cofferdam_domain *domain, const char *signature,
                                        cofferdam_callback *callback, void *context,
                                        cofferdam_function *function);
cofferdam_status cofferdam_callback_free(cofferdam_domain *domain,
                                         const cofferdam_function *function);

/* For a callback to say why it fails: return cofferdam_callback_error("no such key"). */
cofferdam_status cofferdam_callback_error(const char *message);

/* ---- Checkpoints ---------------------------------------------------------------------------- */

/* Makes the present state the one that rollbacks return to. `checkpoint` may be NULL. */
cofferdam_status cofferdam_domain_checkpoint(cofferdam_domain *domain,
                                             cofferdam_checkpoint **checkpoint);
/*
 * Does the same at the cost of the pages that have been written, but nothing can be spawned from it.
 * A transaction is some calls, and then this or a rollback.
 */
cofferdam_status cofferdam_domain_commit(cofferdam_domain *domain);
cofferdam_status cofferdam_domain_rollback(cofferdam_domain *domain);

typedef cofferdam_status cofferdam_set_up(cofferdam_domain *domain, cofferdam_ptr *output,
                                          void *context);

/*
 * Rolls back, runs `set_up` and takes a checkpoint. If a fault budget reloads the image, it runs
 * again, so `context` must last, and its latest `output` must be asked for each time.
 */
cofferdam_status cofferdam_domain_set_up(cofferdam_domain *domain, cofferdam_set_up *set_up,
                                         void *context, cofferdam_checkpoint **checkpoint);
cofferdam_status cofferdam_domain_set_up_output(cofferdam_domain *domain, cofferdam_ptr *output);

/* A new domain in that state, where the checkpoint's pointers and callbacks are good. */
cofferdam_status cofferdam_checkpoint_spawn(cofferdam_checkpoint *checkpoint, unsigned flags,
                                            cofferdam_domain **domain);
cofferdam_status cofferdam_checkpoint_free(cofferdam_checkpoint *checkpoint);

/* ---- Regions -------------------------------------------------------------------------------- */

typedef enum cofferdam_access {
    COFFERDAM_NO_ACCESS = 0,
    COFFERDAM_READ = 1,
    COFFERDAM_READ_WRITE = 2
} cofferdam_access;

/* Zeros that outlive rollbacks, at the same address in every domain. */
cofferdam_status cofferdam_region_new(size_t size, cofferdam_region **region);
cofferdam_status cofferdam_region_free(cofferdam_region *region);

/* Where domains see it. */
cofferdam_status cofferdam_region_ptr(cofferdam_region *region, cofferdam_ptr *ptr);
/* Where you see it, until you free it. A guest that may write can change it under you. */
cofferdam_status cofferdam_region_span(cofferdam_region *region, cofferdam_span *span);

/*
 * Blocks, aligned to 16, for the host and for any guest that may write the region. Addresses are
 * where the caller sees them. No rollback releases a block, and no guest can change their record.
 */
cofferdam_status cofferdam_region_alloc(cofferdam_region *region, size_t size, void **block);
cofferdam_status cofferdam_region_release(cofferdam_region *region, void *block);
cofferdam_status cofferdam_region_release_all(cofferdam_region *region);
/* Checks that a block starts at a guest's address, and says where you see it, with its padding. */
cofferdam_status cofferdam_region_block(cofferdam_region *region, uint64_t address,
                                        cofferdam_span *block);

/* Sets a domain's rights to it. The guest can then use the handle too, and pass them on. */
cofferdam_status cofferdam_domain_grant(cofferdam_domain *domain, cofferdam_region *region,
                                        cofferdam_access access);

/* ---- Pools and cancellation: host only ------------------------------------------------------ */

/* Makes a domain, on any thread, when the pool needs one. The pool takes the handle. */
typedef cofferdam_status cofferdam_maker(cofferdam_domain **domain, void *context);

/* When its lease ends, a domain goes back to the state that `make` returned, settings included. */
cofferdam_status cofferdam_pool_new(size_t capacity, cofferdam_maker *make, void *context,
                                    cofferdam_pool **pool);
/* Here the next user gets it as it is, and can see all that the last one left. */
cofferdam_status cofferdam_pool_new_keeping_state(size_t capacity, cofferdam_maker *make,
                                                  void *context, cofferdam_pool **pool);
cofferdam_status cofferdam_pool_free(cofferdam_pool *pool);

/* While all are in use, one waits and the other is COFFERDAM_BUSY. Free a domain to return it. */
cofferdam_status cofferdam_pool_lease(cofferdam_pool *pool, cofferdam_domain **domain);
cofferdam_status cofferdam_pool_try_lease(cofferdam_pool *pool, cofferdam_domain **domain);

cofferdam_status cofferdam_canceller_new(cofferdam_domain *domain, cofferdam_canceller **canceller);
cofferdam_status cofferdam_canceller_free(cofferdam_canceller *canceller);

/* Ends the call in progress, or else the next one. */
cofferdam_status cofferdam_cancel(cofferdam_canceller *canceller);
/* Ends it and every later one. */
cofferdam_status cofferdam_cancel_all(cofferdam_canceller *canceller);
/* Takes back a cancellation that no call has met yet. */
cofferdam_status cofferdam_cancel_withdraw(cofferdam_canceller *canceller);

/* ---- Whole programs: host only -------------------------------------------------------------- */

/* `argv` ends with NULL. Its first element is a path, or a name to find on PATH. */
cofferdam_status cofferdam_program_new(const char *const *argv, cofferdam_program **program);
cofferdam_status cofferdam_program_free(cofferdam_program *program);

/* Runs it, once, on this thread. Any ending but an exit is a failure, as a missing grant is. */
cofferdam_status cofferdam_program_run(cofferdam_program *program, const cofferdam_policy *policy,
                                       int *exit_status);
cofferdam_status cofferdam_program_signal(cofferdam_program *program, int signal);
/* What its policy refused before it exited, a line each, as a string to free(). */
cofferdam_status cofferdam_program_refusals(cofferdam_program *program, char **text);

/* ---- Vaults: host only. See docs/vaults.md -------------------------------------------------- */

typedef struct cofferdam_vault cofferdam_vault; /* memory that is closed except inside a scope */

/*
 * `size` secret zeros, or NULL. `technique` is "keys", "pages" or "cipher", and NULL is "pages".
 * Messages call the vault by `name`.
 */
cofferdam_vault *cofferdam_vault_new(const char *name, size_t size, const char *technique);

/*
 * Opens it while `use` runs, which must return. Gives 0 or a cofferdam_status. Scopes nest, and
 * threads that share a vault must order their writes as in any other memory.
 */
int cofferdam_vault_with(cofferdam_vault *vault, int writable,
                         void (*use)(void *bytes, size_t size, void *context), void *context);

/* Wipes it, once no scope is left in any other thread. NULL is ignored. */
void cofferdam_vault_free(cofferdam_vault *vault);

enum {
    COFFERDAM_INTEGRITY_ONLY = 1, /* anybody may read it, and only a scope can write */
    COFFERDAM_ALLOW_SWAP = 2,     /* it is no error if its memory cannot be locked */
    COFFERDAM_EXECUTE_ONLY = 4    /* anybody may run it, and only a scope can read: needs keys */
};

cofferdam_status cofferdam_vault_make(const char *name, size_t size, const char *technique,
                                      unsigned flags, cofferdam_vault **vault);
/* The kernel copies the file straight into the vault. */
cofferdam_status cofferdam_vault_from_file(const char *name, const char *path,
                                           const char *technique, unsigned flags,
                                           cofferdam_vault **vault);
/*
 * Protects whole pages that you already have, which must stay mapped until it is freed. `access`
 * is what they allow now, and will again. They are never wiped, moved or encrypted.
 */
cofferdam_status cofferdam_vault_adopt(const char *name, cofferdam_span pages,
                                       cofferdam_access access, const char *technique,
                                       unsigned flags, cofferdam_vault **vault);

/* A scope in two calls, for retrofitting. Close it on the thread that opened it. */
cofferdam_status cofferdam_vault_open(cofferdam_vault *vault, int writable);
cofferdam_status cofferdam_vault_close(cofferdam_vault *vault);

typedef struct cofferdam_vault_state {
    cofferdam_span bytes;    /* which never move */
    const char *technique;   /* a constant */
    cofferdam_access access; /* that this thread's scopes have */
    int has_key;             /* a scope now need not take a protection key from another vault */
} cofferdam_vault_state;

cofferdam_status cofferdam_vault_query(cofferdam_vault *vault, cofferdam_vault_state *state);
/* Keeps it ready to open: never parked, and under keys, with a key of its own. */
cofferdam_status cofferdam_vault_set_pinned(cofferdam_vault *vault, bool pinned);

/* Blocks within a vault, aligned to 16, which open and close with it. Releasing one wipes it. */
cofferdam_status cofferdam_vault_alloc(cofferdam_vault *vault, size_t size, void **block);
cofferdam_status cofferdam_vault_release(cofferdam_vault *vault, void *block);

typedef cofferdam_status cofferdam_vault_user(cofferdam_domain *domain, const cofferdam_ptr *bytes,
                                              void *context);

/* Gives the guest a copy while `user` runs. What it writes is kept only if `user` succeeds. */
cofferdam_status cofferdam_domain_with_vault(cofferdam_domain *domain, cofferdam_vault *vault,
                                             int writable, cofferdam_vault_user *user,
                                             void *context);

typedef struct cofferdam_stack cofferdam_stack;   /* a stack inside a vault, of 16 KiB or more */
typedef struct cofferdam_thread cofferdam_thread; /* a thread that runs on one */

cofferdam_status cofferdam_stack_new(const char *name, size_t size, const char *technique,
                                     unsigned flags, cofferdam_stack **stack);
cofferdam_status cofferdam_stack_free(cofferdam_stack *stack);
/* Runs `body` there, then wipes the stack and the registers. It must return. */
cofferdam_status cofferdam_stack_run(cofferdam_stack *stack, void (*body)(void *context),
                                     void *context);
/* The same on a new thread, which takes the stack's handle. Joining tells whether `body` ran. */
cofferdam_status cofferdam_stack_spawn(cofferdam_stack *stack, void (*body)(void *context),
                                       void *context, cofferdam_thread **thread);
cofferdam_status cofferdam_thread_join(cofferdam_thread *thread);

/* ---- Sealed pointers: host only ------------------------------------------------------------- */

typedef struct cofferdam_seal cofferdam_seal; /* the right to make pointers to one object */

/* An address and its MAC. Keep it anywhere. */
typedef struct cofferdam_sealed {
    uint64_t words[3];
} cofferdam_sealed;

cofferdam_status cofferdam_seal_new(void *object, cofferdam_seal **seal);
/* Revokes its pointers. Do this before you free the object. */
cofferdam_status cofferdam_seal_free(cofferdam_seal *seal);
/* Makes a pointer that opens only with `context`, such as the address where it is kept. */
cofferdam_status cofferdam_seal_pointer(cofferdam_seal *seal, uint64_t context,
                                        cofferdam_sealed *sealed);
/* COFFERDAM_TAMPERED if it is forged, moved or revoked. */
cofferdam_status cofferdam_sealed_open(const cofferdam_sealed *sealed, uint64_t context,
                                       void **object);

/* ---- A shadow stack for the host ------------------------------------------------------------ */

/*
 * Write this once, at file scope, in a program that gcc builds with -finstrument-functions. Each
 * thread then keeps its return addresses in an integrity-only vault, and a changed one aborts.
 * With clang, the shadow stack in docs/safe-regions.md is far faster.
 */
#define COFFERDAM_SHADOW_STACK(technique)                                                          \
    COFFERDAM_HOOK __cyg_profile_func_enter(void *function, void *from) {                          \
        cofferdam_shadow_enter(technique, function, from);                                         \
    }                                                                                              \
    COFFERDAM_HOOK __cyg_profile_func_exit(void *function, void *to) {                             \
        cofferdam_shadow_leave(function, to);                                                      \
    }
#ifdef __cplusplus
#define COFFERDAM_HOOK extern "C" __attribute__((no_instrument_function)) void
#else
#define COFFERDAM_HOOK __attribute__((no_instrument_function)) void
#endif

void cofferdam_shadow_enter(const char *technique, void *function, void *return_address);
void cofferdam_shadow_leave(void *function, void *return_address);

/* ---- Living in a host: see docs/hosts.md ---------------------------------------------------- */

/* Call this after installing a handler for SIGSEGV or the like that does not chain. Host only. */
cofferdam_status cofferdam_reinstall_signal_handlers(void);

#ifdef __cplusplus
}
#endif

#endif
