// The stub for x86-64. The host only copies these bytes; they run in the child. See x86_64.rs.
//
// It uses no stack, and keeps nothing between commands. rbx points to the mailbox.

.macro label name
    .globl cofferdam_stub_\name
    .hidden cofferdam_stub_\name
cofferdam_stub_\name:
.endm

// The registers that follow r11 in the mailbox, and the one that must be loaded last.
.macro for_others operation
    \operation 0, rcx
    \operation 1, r8
    \operation 2, r9
    \operation 3, r10
    \operation 4, rbp
    \operation 5, r12
    \operation 6, r13
    \operation 7, r14
    \operation 8, r15
    \operation 9, rbx
.endm

.macro load_other index, register
    mov \register, [rbx + {others} + 8 * \index]
.endm

.macro save_other index, register
    mov [r11 + {others} + 8 * \index], \register
.endm

.macro load_registers
    movabs rbx, {mailbox}
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq xmm\n, qword ptr [rbx + {floats} + 8 * \n]
    .endr
    mov rsp, [rbx + {rsp_cell}]
    mov rax, [rbx + {rax_cell}]
    mov rdx, [rbx + {rdx_cell}]
    mov rdi, [rbx + {rdi_cell}]
    mov rsi, [rbx + {rsi_cell}]
    mov r11, [rbx + {r11_cell}]
    for_others load_other
    cld
.endm

.pushsection .rodata.cofferdam_stub, "a", @progbits

label entry
    movabs rbx, {mailbox}
    movabs r12, {first_steps}

// Takes the steps at r12.
.Lcofferdam_next_step:
    mov rax, [r12]
    mov r13d, {steps_taken}
    test rax, rax
    js .Lcofferdam_report
    mov rdi, [r12 + 8]
    mov rsi, [r12 + 16]
    mov rdx, [r12 + 24]
    mov r10, [r12 + 32]
    mov r8, [r12 + 40]
    mov r9, [r12 + 48]
    add r12, 64
    cmp qword ptr [r12 - 8], 0
    je 2f
    // A step that may fail has its own site, at which the filter approves nothing.
    syscall
    jmp .Lcofferdam_next_step
2:  syscall
label after_step
    // A guest that has jumped here cannot hide a failure, whatever its registers hold.
    cmp rax, -4095
    jb .Lcofferdam_next_step
    movabs rbx, {mailbox}
    mov [rbx + {failure}], rax
.Lcofferdam_exit:
    mov edi, 1
    mov eax, {sys_exit_group}
    syscall

// Every signal comes here. The host reads the frame itself.
label handler
    // During a reset the frame may lie where the guest chose. No frame can cover the first word.
    movabs rbx, {mailbox}
    cmp word ptr [rbx], {reset}
    je .Lcofferdam_exit
    cmp edi, {interrupt}
    jne 2f
    lea rcx, [rip + cofferdam_stub_entry]
    cmp [rdx + {frame_rip}], rcx
    jb 2f
    lea rcx, [rip + .Lcofferdam_guest]
    cmp [rdx + {frame_rip}], rcx
    jae 2f
    // The stub itself was running, so there is no guest to stop.
    ret
2:  mov [rbx + {rsi_cell}], rsi
    mov [rbx + {rdx_cell}], rdx
    mov r13d, {signal}
    jmp .Lcofferdam_report

// A trampoline has called here, which tells which one it is.
.Lcofferdam_callback:
    movabs r11, {mailbox}
    pop qword ptr [r11 + {r11_cell}]
    mov [r11 + {rdi_cell}], rdi
    mov [r11 + {rsi_cell}], rsi
    for_others save_other
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq qword ptr [r11 + {floats} + 8 * \n], xmm\n
    .endr
    mov rbx, r11
    mov r13d, {callback}
    jmp 2f

.Lcofferdam_returned:
    movabs rbx, {mailbox}
    movq qword ptr [rbx + {rdi_cell}], xmm0
    movq qword ptr [rbx + {rsi_cell}], xmm1
    mov r13d, {returned}
2:  mov [rbx + {rsp_cell}], rsp
    mov [rbx + {rax_cell}], rax
    mov [rbx + {rdx_cell}], rdx
    stmxcsr [rbx + {modes}]
    fnstcw [rbx + {modes} + 4]
    fnstsw ax
    mov [rbx + {modes} + 6], ax
    test eax, {x87_top}
    jz .Lcofferdam_report
    fnsave [rbx + {x87}]

// Posts the report in r13d, and waits for a command.
.Lcofferdam_report:
    mov rax, [rbx + {wipes}]
    cmp eax, 1
    jb 7f
    je 6f
    cmp eax, 2
    je 5f
    .irp n, 16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31
    vpxord zmm\n, zmm\n, zmm\n
    .endr
5:  vzeroupper
6:  .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15
    xorps xmm\n, xmm\n
    .endr
    .irp register, ecx,edx,esi,edi,r8d,r9d,r10d,r11d,r12d,r14d,r15d
    xor \register, \register
    .endr
7:
    mov ebp, [rbx + {spins}]
    mov eax, r13d
    xchg [rbx], eax
    cmp ebp, {park}
    je .Lcofferdam_park
    test eax, {sleeping}
    jz 3f
    mov esi, {futex_wake}
    mov edx, 1
2:  mov rdi, rbx
    xor r10d, r10d
    mov eax, {sys_futex}
    syscall
3:  mov eax, [rbx]
    test eax, {command}
    jnz 4f
    pause
    sub rbp, 1
    jns 3b
    mov eax, r13d
    lea edx, [r13 + {sleeping}]
    lock cmpxchg [rbx], edx
    mov esi, {futex_wait}
    jmp 2b

// Waits in a system call that the kernel reports to the host. A guest can jump here too, so what
// follows relies on no register.
.Lcofferdam_park:
    mov eax, {sys_park}
    syscall
label after_park
    movabs rbx, {mailbox}
    mov eax, [rbx]
    cmp ax, {reset}
    je .Lcofferdam_reset

4:  cmp ax, {call}
    je cofferdam_stub_call
    cmp ax, {answer}
    je cofferdam_stub_answer
    lea r12, [rbx + {steps}]
    cmp ax, {restore}
    jne .Lcofferdam_next_step
    // The thread pointer is the one register that a frame does not hold.
    mov rsi, [rbx + {thread_pointer}]
    cmp rsi, [rbx + {loaded_thread_pointer}]
    je 2f
    mov [rbx + {loaded_thread_pointer}], rsi
    mov edi, {arch_set_fs}
    mov eax, {sys_arch_prctl}
    syscall
2:  lea rsp, [rbx + {frame}]
label restorer
    mov eax, {sys_rt_sigreturn}
    syscall
    ud2

// Clears all that a guest can change, except its memory. It reads only what it has just written.
.Lcofferdam_reset:
    cld
    lea rdi, [rbx + {registers}]
    mov ecx, {mailbox_bytes} - {registers}
    xor eax, eax
    rep stosb
    // A frame does not restore the ID and NT flags.
    lea rsp, [rbx + {frame}]
    popfq

    // A null selector leaves the base as it is on some CPUs.
    mov ecx, {user_data}
    mov gs, ecx
    .irp segment, ds, es, fs, gs
    mov \segment, eax
    .endr
    mov edi, {arch_set_fs}
    xor esi, esi
    mov eax, {sys_arch_prctl}
    syscall
    test rax, rax
    jnz .Lcofferdam_exit

    // The kernel keeps a signal stack that rsp points into, and none can hold address 0.
    lea rdi, [rbx + {frame} + {frame_stack}]
    movabs rax, {signal_stack}
    mov [rdi], rax
    mov qword ptr [rdi + 16], {signal_stack_bytes}
    xor esp, esp
    mov eax, {sys_sigaltstack}
    syscall
    test rax, rax
    jnz .Lcofferdam_exit

    // A frame with no vector state gives the x87, the vector registers and PKRU their first values.
    lea rsp, [rbx + {frame}]
    lea rax, [rip + 2f]
    mov [rsp + {frame_rip}], rax
    mov word ptr [rsp + {frame_segments}], {user_code}
    mov word ptr [rsp + {frame_segments} + 6], {user_data}
    mov qword ptr [rsp + {frame_blocked}], {blocked}
    jmp cofferdam_stub_restorer

    // The kernel copies the last fault's address into every later frame, so the reset ends in one.
2:  movabs rbx, {mailbox}
    mov dword ptr [rbx], {take_steps}
    mov eax, [rax]
    ud2

label answer
    load_registers
    jmp .Lcofferdam_guest

label call
    load_registers
    jmp 2f

// From here on every register is the guest's, and so is any fault or interrupt.
.Lcofferdam_guest:
    ret
2:  call r11

// The trampolines. The first is the return address of that call.
    .byte 0xe9
    .long .Lcofferdam_returned - . - 4
    .fill {trampoline_stride} - 5, 1, 0xcc
    .rept {trampoline_count} - 1
    .byte 0xe8
    .long .Lcofferdam_callback - . - 4
    .fill {trampoline_stride} - 5, 1, 0xcc
    .endr
label end

.popsection
.purgem label
.purgem for_others
.purgem load_other
.purgem save_other
.purgem load_registers
