// The stub for aarch64. The host only copies these bytes; they run in the child. See aarch64.rs.
//
// It uses no stack, and keeps nothing between commands. x17 points to the mailbox.

.macro label name
    .globl cofferdam_stub_\name
    .hidden cofferdam_stub_\name
cofferdam_stub_\name:
.endm

// Loads or stores the registers in the mailbox, with x9 for the stack pointer.
.macro move_registers pair
    \pair x9, x16, [x17, {general}]
    \pair x0, x1, [x17, {general} + 16]
    \pair x2, x3, [x17, {general} + 32]
    \pair x4, x5, [x17, {general} + 48]
    \pair x6, x7, [x17, {general} + 64]
    \pair x8, x18, [x17, {general} + 80]
    \pair x19, x20, [x17, {general} + 96]
    \pair x21, x22, [x17, {general} + 112]
    \pair x23, x24, [x17, {general} + 128]
    \pair x25, x26, [x17, {general} + 144]
    \pair x27, x28, [x17, {general} + 160]
    \pair x29, x30, [x17, {general} + 176]
    \pair q0, q1, [x17, {vectors}]
    \pair q2, q3, [x17, {vectors} + 32]
    \pair q4, q5, [x17, {vectors} + 64]
    \pair q6, q7, [x17, {vectors} + 96]
    \pair d8, d9, [x17, {kept_floats}]
    \pair d10, d11, [x17, {kept_floats} + 16]
    \pair d12, d13, [x17, {kept_floats} + 32]
    \pair d14, d15, [x17, {kept_floats} + 48]
.endm

.pushsection .rodata.cofferdam_stub, "a", @progbits
.balign 8

label entry
    // A return address that one child has signed would not pass in the next, so none signs any.
    mov x0, {set_enabled_keys}
    mov x1, 0xf
    .irp register, x2, x3, x4
    mov \register, 0
    .endr
    mov x8, {sys_prctl}
    svc 0
    mov x17, {mailbox}
    mov x12, {first_steps}

// Takes the steps at x12.
.Lcofferdam_next_step:
    ldp x8, x0, [x12]
    mov w13, {steps_taken}
    tbnz x8, 63, .Lcofferdam_report
    ldp x1, x2, [x12, 16]
    ldp x3, x4, [x12, 32]
    ldp x5, x9, [x12, 48]
    svc 0
label after_step
    add x12, x12, 64
    cmn x0, 4095
    b.lo .Lcofferdam_next_step
    cbnz x9, .Lcofferdam_next_step
    str x0, [x17, {failure}]
    mov x0, 1
    mov x8, {sys_exit_group}
    svc 0

// Every signal comes here. The host reads the frame itself.
label handler
    cmp w0, {interrupt}
    b.ne 2f
    ldr x9, [x2, {frame_pc}]
    adr x10, .Lcofferdam_guest
    cmp x9, x10
    b.hs 2f
    adr x10, .Lcofferdam_next_step
    cmp x9, x10
    b.lo 2f
    // The stub itself was running, so there is no guest to stop.
    ret
2:  mov x17, {mailbox}
    stp x1, x2, [x17, {handler_arguments}]
    mov w13, {signal}
    b 3f

.Lcofferdam_returned:
    mov w13, {returned}
    b 2f

// A trampoline has put its address in x16.
.Lcofferdam_callback:
    mov w13, {callback}
2:  mov x17, {mailbox}
    mov x9, sp
    move_registers stp
    mrs x9, fpcr
    mrs x10, fpsr
    stp x9, x10, [x17, {modes}]
3:  mrs x9, tpidr_el0
    str x9, [x17, {thread_pointer}]

// Posts the report in w13, and waits for a command.
.Lcofferdam_report:
    ldr x9, [x17, {wipes}]
    cbz x9, 5f
    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    movi v\n\().16b, 0
    .endr
    .irp n, 0,1,2,3,4,5,6,7,8,10,11,12,15,16,18,19,20,21,22,23,24,25,26,27,28,29,30
    mov x\n, 0
    .endr
5:
    ldr w14, [x17, {spins}]
1:  ldaxr w9, [x17]
    stlxr w10, w13, [x17]
    cbnz w10, 1b
    tst w9, {sleeping}
    b.eq 3f
    mov x1, {futex_wake}
    mov x2, 1
2:  mov x0, x17
    mov x3, 0
    mov x8, {sys_futex}
    svc 0
3:  ldar w9, [x17]
    tst w9, {command}
    b.ne 4f
    isb
    subs x14, x14, 1
    b.pl 3b
    mov x1, {futex_wait}
    orr w2, w13, {sleeping}
1:  ldxr w9, [x17]
    cmp w9, w13
    b.ne 2b
    stxr w10, w2, [x17]
    cbnz w10, 1b
    b 2b

4:  and w9, w9, 0xffff
    cmp w9, {call}
    b.eq .Lcofferdam_enter
    cmp w9, {answer}
    b.eq .Lcofferdam_enter
    add x12, x17, {steps}
    cmp w9, {restore}
    b.ne .Lcofferdam_next_step
    // The thread pointer is the one register that a frame does not hold.
    ldr x9, [x17, {thread_pointer}]
    msr tpidr_el0, x9
    add sp, x17, {frame}
label restorer
    mov x8, {sys_rt_sigreturn}
    svc 0
    udf 0

// A call and an answer differ only in the address in x16.
label enter
.Lcofferdam_enter:
    mov x17, {mailbox}
    move_registers ldp
    mov sp, x9

// From here on every register is the guest's, and so is any fault or interrupt.
.Lcofferdam_guest:
    br x16

// A guest's signal handler returns here, and unwinders look for just these two instructions. The
// filter sees the address after them, which is a trampoline's, so the call goes to the monitor.
    mov x8, {sys_rt_sigreturn}
    svc 0

// The trampolines. The first is the return address of a call.
    b .Lcofferdam_returned
    udf 0
    .rept {trampoline_count} - 1
    adr x16, .
    b .Lcofferdam_callback
    .endr
label end

.popsection
.purgem label
.purgem move_registers
