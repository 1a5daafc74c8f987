/*
 * Each connection's thread runs on a stack that is a vault, under a protection key.
 *
 *   connections.c   finds the threads, and checks the server's settings
 *   stacks.c        makes the stacks, and opens and closes them
 *   waiting.c       gives a key up while its thread waits
 *   turns.c         shares the keys fairly, and moves them seldom
 *   sharing.c       lets the few functions that must reach another's stack do so
 */
#ifndef STACKS_H
#define STACKS_H

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "preload.h"

struct stack {
    cofferdam_span pages;
    cofferdam_vault *vault;
    /* Stands in for each condition variable on the stack, since the kernel cannot wait on a closed one. */
    pthread_cond_t wakeup;
    pid_t thread;
    /* The tick at which the thread began to run there, or zero while it is not. */
    _Atomic unsigned long running_since;
    _Atomic bool is_alive;
    _Atomic unsigned visitors;
    struct stack *next_free;
} __attribute__((aligned(64)));

/* NULL on a thread that serves no connection. */
extern THREAD_LOCAL struct stack *own_stack;

/* Those that have ever been used. */
extern struct stack *stacks;
extern _Atomic size_t stack_count;

/* The stack that has this address, or NULL. */
struct stack *stack_at(const void *address);

static inline bool is_on_own_stack(const void *address) {
    return own_stack && (uintptr_t)address - (uintptr_t)own_stack->pages.data < own_stack->pages.size;
}

int start_protected(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument);

/* Closes this thread's stack while `wait` runs elsewhere, so that another thread can have its key. */
void without_stack(void (*wait)(void *context), void *context);

/* From within without_stack: wipes all that is below the frames in use. */
void wipe_unused_stack(void);

/* Lets this thread reach another's stack. False if that thread has ended. */
bool begin_visit(struct stack *stack);
void end_visit(struct stack *stack);

void open_own_stack(void);
void close_own_stack(void);
/* False if no key could be had yet. */
bool try_open(cofferdam_vault *vault);
/* Lets the threads that wait for a key have this thread's for a moment. Not on its own stack. */
void step_aside(void);
/* Waits until taking a key for this client's next request costs the others little. */
void await_turn(void);
void start_turns(void);
/* Set by the signal that asks a thread to step aside, which may come late and interrupt a wait. */
extern THREAD_LOCAL volatile bool has_been_signalled;

/* In RFLAGS: the thread traps after one instruction, which may be visiting. */
#define TRAP_FLAG 0x100
void start_sharing(void);
/* Starts a thread on behalf of this one's connection. */
int start_helper(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *), void *argument);

/* A signal's handler starts with every key closed, and its changes of rights end with it. */
void take_rights_from(const ucontext_t *frame);
void leave_rights_in(ucontext_t *frame);

/* MariaDB starts a connection's thread after it accepts the connection, and before it polls again. */
extern THREAD_LOCAL bool has_accepted;
/* A thread that waits for a condition in here is between two connections. */
extern cofferdam_span thread_cache_span;

/* A function or a variable of the server's. */
cofferdam_span server_symbol(const char *name);

#endif
