// Each function loads its argument into the flags, and returns the flags as it has seen them.
.intel_syntax noprefix

.macro function name
    .globl \name
    .type \name, @function
\name:
.endm

function set_and_get
    push rdi
    popfq
1:  pushfq
    pop rax
    push 0
    popfq
    ret

function set_across_system_call
    push rdi
    popfq
    mov eax, 39 // getpid
    syscall
    jmp 1b

// Returns the flags that it was called with, and leaves the new ones set.
function exchange
    pushfq
    pop rax
    push rdi
    popfq
    ret

.section .note.GNU-stack, "", @progbits
