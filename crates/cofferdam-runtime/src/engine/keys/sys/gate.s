// The gate of the keys engine. See gate.rs. gs points to this thread's Thread.
//
// Entries take the context in rdi and the address to come back to in rax. They are jumped to and
// they jump back, so the CPU's return predictions stay those of the guest across a callback.

.macro routine name
    .globl \name
    .hidden \name
\name:
.endm

// Clobbers rax, rcx and rdx. A jump straight to the wrpkru gains no rights but the agreed ones,
// and what follows it on the way out takes no address from a register.
.macro take_rights which
    mov eax, gs:[\which]
    xor ecx, ecx
    xor edx, edx
    wrpkru
    cmp eax, gs:[\which]
    jne cofferdam_keys_forged
.endm

.macro load registers:vararg
    .irp register, \registers
    mov \register, [rdi + {general} + 8 * .Lnumber_\register]
    .endr
.endm

.macro save registers:vararg
    .irp register, \registers
    mov [rax + {general} + 8 * .Lnumber_\register], \register
    .endr
.endm

.set .Lcount, 0
.irp register, rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
.set .Lnumber_\register, .Lcount
.set .Lcount, .Lcount + 1
.endr

.set .Lx87_control, 0x37f
.set .Lx87_all_empty, 0xffff

.macro leave_host
    mov [rdi + {host_ip}], rax
    mov [rdi + {host_sp}], rsp
    stmxcsr [rdi + {host_mxcsr}]
    fnstcw [rdi + {host_x87_control}]
    mov gs:[{running}], rdi
.endm

.macro take_guest_fs
    mov rax, [rdi + {thread_pointer}]
    wrfsbase rax
.endm

// For a call or a return: no x87 or vector register keeps anything of the host's.
.macro load_floats
    // Swapping the x87 is slow. While both sides have it as it starts, wiping it is enough.
    fnstsw ax
    or ax, [rdi + {x87} + 4]
    movzx ecx, word ptr [rdi + {host_x87_control}]
    xor ecx, .Lx87_control
    or eax, ecx
    movzx ecx, word ptr [rdi + {x87}]
    xor ecx, .Lx87_control
    or ax, cx
    jz 2f
    frstor [rdi + {x87}]
    jmp 3f
2:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    pxor mm\n, mm\n
    .endr
    emms
3:  ldmxcsr [rdi + {mxcsr}]
    cmp byte ptr [rdi + {has_avx}], 0
    je 4f
    vzeroupper
    cmp byte ptr [rdi + {has_avx_512}], 0
    je 4f
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpxord xmm\n, xmm\n, xmm\n
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kxorw k\n, k\n, k\n
    .endr
4:  .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq xmm\n, qword ptr [rdi + {floats} + 8 * \n]
    .endr
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\n, xmm\n
    .endr
.endm

.pushsection .text.cofferdam_keys_gate, "ax", @progbits
routine cofferdam_keys_start

// Goes on at any instruction, with every register. The landing page holds rax, rcx, rdx and a
// frame for iretq.
routine cofferdam_keys_resume
    leave_host
    frstor [rdi + {x87}]
    mov eax, [rdi + {components}]
    xor edx, edx
    xrstor64 [rdi + {vector}]
    test eax, {rights_component}
    jnz cofferdam_keys_forged
    take_guest_fs
    mov rsp, [rdi + {target}]
    load rbx, rbp, rsi, r8, r9, r10, r11, r12, r13, r14, r15, rdi
    take_rights {guest_rights}
    pop rax
    pop rcx
    pop rdx
    iretq

// Returns from a callback.
.p2align 4
routine cofferdam_keys_answer
    leave_host
    load_floats
    take_guest_fs
    mov r10, [rdi + {general} + 8 * .Lnumber_rax]
    mov r11, [rdi + {general} + 8 * .Lnumber_rdx]
    load rbx, rsp, rbp, rsi, r8, r9, r12, r13, r14, r15, rdi
    take_rights {guest_rights}
    mov rax, r10
    mov rdx, r11
    ret

// Calls the function at `target`, from the slot, where pushing the return address may fault.
.p2align 4
routine cofferdam_keys_call
    leave_host
    load_floats
    take_guest_fs
    mov r10, [rdi + {general} + 8 * .Lnumber_rax]
    mov rbx, [rdi + {general} + 8 * .Lnumber_rcx]
    mov rbp, [rdi + {general} + 8 * .Lnumber_rdx]
    mov r11, [rdi + {target}]
    load rsp, rsi, r8, r9, rdi
    add rsp, 8
    take_rights {guest_rights}
    mov rax, r10
    mov rcx, rbx
    mov rdx, rbp
    .irp register, ebx, ebp, r10d, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr
    jmp qword ptr gs:[{call_site}]

// Leaves after a signal, whose handler has saved the general registers.
routine cofferdam_keys_caught
    take_rights {host_rights}
    mov rdi, gs:[{running}]
    mov eax, [rdi + {components}]
    xsave64 [rdi + {vector}]
    jmp 7f

// A callback, whose number is in r11d: leaves with what the calling convention passes or keeps.
.p2align 4
routine cofferdam_keys_called
    movq xmm8, rax
    movq xmm9, rcx
    mov r10, rdx
    take_rights {host_rights}
    mov rax, gs:[{running}]
    movq qword ptr [rax + {general} + 8 * .Lnumber_rax], xmm8
    movq qword ptr [rax + {general} + 8 * .Lnumber_rcx], xmm9
    save rbx, rbp, rsi, rdi, r8, r9, r12, r13, r14, r15
    .irp n, 2, 3, 4, 5, 6, 7
    movq qword ptr [rax + {floats} + 8 * \n], xmm\n
    .endr
    mov rdi, rax
    jmp 5f

// A return: leaves with the results.
.p2align 4
routine cofferdam_keys_returned
    xor r11d, r11d
    mov rsi, rax
    mov r10, rdx
    take_rights {host_rights}
    mov rdi, gs:[{running}]
    mov [rdi + {general} + 8 * .Lnumber_rax], rsi
5:  mov [rdi + {general} + 8 * .Lnumber_rdx], r10
    mov [rdi + {general} + 8 * .Lnumber_rsp], rsp
    mov [rdi + {trampoline}], r11d
    movq qword ptr [rdi + {floats}], xmm0
    movq qword ptr [rdi + {floats} + 8], xmm1
    stmxcsr [rdi + {mxcsr}]
    fnstcw [rdi + {x87}]
    fnstsw ax
    movzx ecx, word ptr [rdi + {x87}]
    xor ecx, .Lx87_control
    or ax, cx
    jnz 7f
    emms
    mov word ptr [rdi + {x87} + 4], ax
    mov word ptr [rdi + {x87} + 8], .Lx87_all_empty
    jmp 8f

    // Whatever the guest did, the host gets its floating-point modes and its flags back.
7:  fnsave [rdi + {x87}]
8:  cmp word ptr [rdi + {host_x87_control}], .Lx87_control
    je 2f
    fldcw [rdi + {host_x87_control}]
2:  ldmxcsr [rdi + {host_mxcsr}]
    cmp byte ptr [rdi + {has_avx}], 0
    je 3f
    vzeroupper
3:  mov rsp, [rdi + {host_sp}]
    pushfq
    pop rax
    test eax, {unusual_flags}
    jz 4f
    push 0
    popfq
4:  mov rax, gs:[{host_fs}]
    wrfsbase rax
    mov qword ptr gs:[{running}], 0
    jmp qword ptr [rdi + {host_ip}]

// Stands in for a guest's xrstor. Whatever that loads, the next instruction ends the run.
routine cofferdam_keys_xrstor
    xrstor64 [rcx]
routine cofferdam_keys_xrstor_done
    ud2

routine cofferdam_keys_forged
    ud2

routine cofferdam_keys_end

// Loads a word. If that faults, the signal handler skips the load.
routine cofferdam_keys_peek
    xor eax, eax
routine cofferdam_keys_peeking
    mov rax, [rdi]
routine cofferdam_keys_peeked
    ret
.popsection
.purgem routine
.purgem take_rights
.purgem load
.purgem save
.purgem leave_host
.purgem take_guest_fs
.purgem load_floats
