// What runs before any signal handler, once the keys engine is in use. See wrap.rs.

.pushsection .text.cofferdam_keys_signals, "ax", @progbits
.globl cofferdam_keys_stubs
.hidden cofferdam_keys_stubs
.balign {stub_bytes}
cofferdam_keys_stubs:
    .cfi_startproc
    .set .Lstub, 0
    .rept {stubs}
    mov r10d, offset .Lstub
    jmp 2f
    .balign {stub_bytes}, 0xcc
    .set .Lstub, .Lstub + 1
    .endr

    // Before Linux 6.12 the stack is closed. On later kernels a jump to the wrpkru leads nowhere.
2:  cmp dword ptr [rip + {stack_key_bits}], 0
    je 3f
    mov r9, rdx
    xor ecx, ecx
    rdpkru
    or eax, [rip + {stack_key_bits}]
    xor eax, [rip + {stack_key_bits}]
    wrpkru
    cmp dword ptr [rip + {stack_key_bits}], 0
    je cofferdam_keys_forged
    mov rdx, r9

    // The kernel leaves alignment checks as the guest set them.
3:  pushfq
    .cfi_adjust_cfa_offset 8
    test dword ptr [rsp], {alignment_flag}
    jz 4f
    xor dword ptr [rsp], {alignment_flag}
    popfq
    pushfq

    // A guest can change fs and gs, but not the thread's id.
4:  rdfsbase rax
    .irp value, 0, rax, 0, rdx, rsi, rdi
    push \value
    .cfi_adjust_cfa_offset 8
    .endr
    mov eax, {gettid}
    syscall
    mov rdx, [rip + {table}]
    mov rdx, [rdx + 8 * rax]
    test rdx, rdx
    jz 5f
    mov rax, [rdx + {host_fs}]
    wrfsbase rax
5:  mov rdi, rsp
    mov rsi, r10
    call {arrive}

    add rsp, rdx
    test rax, rax
    jz 6f
    mov r11, rax
    mov rdi, [rsp]
    mov rsi, [rsp + 8]
    mov rdx, [rsp + 16]
    xor eax, eax
    call r11

    // The stack pointer goes first, so that another signal lands below the copy.
    mov rdi, rsp
    mov rsi, [rsp + 40]
    test rsi, rsi
    jz 6f
    add rsp, rsi
    call {shift}
6:  cmp qword ptr [rsp + 24], 0
    je 7f
    mov rax, [rsp + 32]
    wrfsbase rax
7:  add rsp, 56
    .cfi_adjust_cfa_offset -56
    ret
    .cfi_endproc
.popsection
