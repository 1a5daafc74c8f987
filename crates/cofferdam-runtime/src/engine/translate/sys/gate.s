// The gate: the only code that runs between the host and translated code. See gate.rs.
//
// Entries take the context in rdi and the address to come back to in rax, unless they say
// otherwise. They are jumped to and they jump back, so the CPU's return predictions stay those of
// the guest across a callback.
//
// build.rs makes a second copy for lanes, in which the context is at an offset from fs.

.macro routine name
    .globl \name
    .hidden \name
\name:
.endm

.macro for_general operation
    \operation 0, rax
    \operation 1, rcx
    \operation 2, rdx
    \operation 3, rbx
    \operation 5, rbp
    \operation 6, rsi
    \operation 7, rdi
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    \operation \n, r\n
    .endr
.endm

.macro load_general number, register
    mov \register, gs:[{base} + {general} + 8 * \number]
.endm

.macro save_general number, register
    mov gs:[{base} + {general} + 8 * \number], \register
.endm

.macro leave_host context=rdi, back=rax
    mov [\context + {host_ip}], \back
    mov [\context + {host_sp}], rsp
    stmxcsr [\context + {host_mxcsr}]
.endm

// For a call or a return: but for xmm0 to xmm7, no vector register keeps anything of the host's.
.macro clear_vectors context=rdi
    ldmxcsr [\context + {mxcsr}]
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    xorps xmm\n, xmm\n
    .endr
    cmp byte ptr [\context + {has_avx}], 0
    je 3f
    vzeroupper
    cmp byte ptr [\context + {has_avx_512}], 0
    je 3f
    .irp n, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
    vpxord xmm\n, xmm\n, xmm\n
    .endr
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    kxorw k\n, k\n, k\n
    .endr
3:
.endm

// Whatever the guest did, the host gets its floating-point modes and direction flag back.
.macro return_to_host
    cld
    ldmxcsr [rdi + {host_mxcsr}]
    cmp byte ptr [rdi + {has_avx}], 0
    je 3f
    vzeroupper
3:  cmp dword ptr [rdi + {x87_claimed}], 0
    jne .Lrelease_x87
    jmp qword ptr [rdi + {host_ip}]
.endm

.macro leave_through_trampoline
    movq qword ptr [rdi + {floats}], xmm0
    movq qword ptr [rdi + {floats} + 8], xmm1
    mov dword ptr [rdi + {reason}], {trampoline}
    // Reading MXCSR is slow, and a guest that never touches it cannot miss its status bits.
    cmp dword ptr [rdi + {uses_mxcsr}], 0
    jne .Lkeep_mxcsr
    return_to_host
.endm

.macro find_context
    mov rdi, gs:[{base} + {address}]
    mov rsp, [rdi + {host_sp}]
.endm

.pushsection .text.cofferdam_gate, "ax", @progbits

// Goes on at any instruction, with every register.
routine cofferdam_resume
    leave_host
    cmp dword ptr [rdi + {x87_claimed}], 0
    je 2f
    fnstcw [rdi + {host_x87_control}]
    frstor [rdi + {x87}]
2:  mov eax, [rdi + {components}]
    xor edx, edx
    xrstor64 [rdi + {vector}]
    test dword ptr [rdi + {flags}], {trap_flag}
    jnz 3f
    push qword ptr [rdi + {flags}]
    popfq
    mov rsp, [rdi + {private_sp}]
    for_general load_general
    jmp qword ptr gs:[{base} + {resume_ip}]
    // Only iretq can set the trap flag for the guest's first instruction and none of ours.
3:  mov eax, ss
    push rax
    push qword ptr [rdi + {private_sp}]
    push qword ptr [rdi + {flags}]
    mov eax, cs
    push rax
    push qword ptr [rdi + {resume_ip}]
    for_general load_general
    iretq

// Returns from a callback.
.p2align 4
routine cofferdam_answer
    leave_host
    clear_vectors
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movq xmm\n, qword ptr [rdi + {floats} + 8 * \n]
    .endr
    mov rsp, [rdi + {private_sp}]
    xor eax, eax
    for_general load_general
    ret

// Calls the function at r12, with the arguments in place and the guest's stack pointer in r11.
// Takes the context in r10, and the address to come back to in rbx.
.p2align 6
routine cofferdam_gate_call
    leave_host r10, rbx
    clear_vectors r10
    lea rsp, [r10 + {private_top}]
    mov [r10 + {target}], r12d
    mov [rsp - 16], rcx
    mov rcx, [r10 + {table}]
    mov rcx, [rcx + r12 * 8]
    lea rbx, [rip + .Lentry_of_look_up]
    test rcx, rcx
    cmovz rcx, rbx
    .irp register, ebx, ebp, r10d, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr

// From here to cofferdam_guest_end any fault is the guest's.
routine cofferdam_guest_start
    mov qword ptr gs:[r11d], {return_address}
2:  call rcx
    // The bottom of the private stack: a return that no landing has matched.
routine cofferdam_sentinel
    mov [rsp - 16], rcx
    mov ecx, gs:[r11d]
    lea r11, [r11 + 8]
    mov gs:[{base} + {target}], ecx
    lea ecx, [rcx - {return_address}]
    jrcxz .Lreturned
    lea rcx, [rip + .Lentry_of_look_up]
    jmp 2b

.Lentry_of_look_up:
    mov rcx, [rsp - 8]
// Goes on at `target`. Like the sentinel, it changes no flag.
routine cofferdam_look_up
    mov [rsp - 8], rcx
    mov [rsp - 16], rdx
    mov edx, gs:[{base} + {target}]
    mov rcx, gs:[{base} + {table}]
    mov rcx, [rcx + rdx * 8]
    jrcxz 3f
    mov rdx, [rsp - 16]
    jmp rcx
3:  lea ecx, [rdx - {return_address}]
    bswap ecx
    movzx ecx, cx
    jrcxz 5f
routine cofferdam_guest_end

    jmp .Lmissed
5:  jmp .Lcalled_back

// Leaves with the results. Only this way out sets rsi.
.Lreturned:
    lea rcx, [rsp - 8]
    find_context
    mov [rdi + {private_sp}], rcx
    mov [rdi + {general} + 8 * 0], rax
    mov [rdi + {general} + 8 * 2], rdx
    mov [rdi + {general} + 8 * 11], r11
    mov esi, 1
    leave_through_trampoline

// Leaves with what the calling convention passes or keeps.
.p2align 4
.Lcalled_back:
    mov rcx, [rsp - 8]
    mov rdx, [rsp - 16]
    for_general save_general
    mov gs:[{base} + {private_sp}], rsp
    find_context
    .irp n, 2, 3, 4, 5, 6, 7
    movq qword ptr [rdi + {floats} + 8 * \n], xmm\n
    .endr
    xor esi, esi
    leave_through_trampoline

.Lmissed:
    mov rcx, [rsp - 8]
    mov rdx, [rsp - 16]
    mov dword ptr gs:[{base} + {reason}], {missed}
    jmp cofferdam_exit

routine cofferdam_link
    mov dword ptr gs:[{base} + {reason}], {unlinked}

// Leaves with every register.
routine cofferdam_exit
    for_general save_general
    mov gs:[{base} + {private_sp}], rsp
    find_context
    pushfq
    pop qword ptr [rdi + {flags}]
    mov eax, [rdi + {components}]
    xor edx, edx
    xsave64 [rdi + {vector}]
    xor esi, esi
    return_to_host

.Lkeep_mxcsr:
    stmxcsr [rdi + {mxcsr}]
    return_to_host

.Lrelease_x87:
    fnsave [rdi + {x87}]
    fldcw [rdi + {host_x87_control}]
    jmp qword ptr [rdi + {host_ip}]

// The two halves of a checked return. Neither changes a flag.
.macro find_in_shadow
    mov [rsp - 8], rcx
    mov [rsp - 16], rdx
    mov rdx, gs:[{base} + {shadow}]
    mov ecx, r11d
    lea rdx, [rdx + rcx]
    mov rcx, gs:[{base} + {return_word}]
.endm

routine cofferdam_note_return
    find_in_shadow
2:  mov [rdx], rcx
    mov rcx, [rsp - 8]
    mov rdx, [rsp - 16]
    ret

routine cofferdam_check_return
    find_in_shadow
    mov [rsp - 24], rax
    mov rax, [rdx]
    not rax
    lea rcx, [rcx + rax + 1]
    mov rax, [rsp - 24]
    // A return address is good once.
    jrcxz 2b
    mov rcx, [rsp - 8]
    mov rdx, [rsp - 16]
    mov dword ptr gs:[{base} + {reason}], {changed_return}
    jmp cofferdam_exit

// Few guests use the x87, so its slow swap waits until one does. Changes no flag.
routine cofferdam_claim_x87
    mov gs:[{base} + {scratch}], rcx
    mov ecx, gs:[{base} + {x87_claimed}]
    jrcxz 3f
2:  mov rcx, gs:[{base} + {scratch}]
    ret
3:  fnstcw gs:[{base} + {host_x87_control}]
    frstor gs:[{base} + {x87}]
    mov dword ptr gs:[{base} + {x87_claimed}], 1
    mov dword ptr gs:[{base} + {uses_mxcsr}], 1
    jmp 2b

.popsection
.purgem routine
.purgem for_general
.purgem load_general
.purgem save_general
.purgem leave_host
.purgem clear_vectors
.purgem return_to_host
.purgem leave_through_trampoline
.purgem find_context
.purgem find_in_shadow
