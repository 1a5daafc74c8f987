// Ways in which code might reach an address that is not its own. Each function takes that address,
// and returns what it has read there, if anything.

.intel_syntax noprefix
.section .note.GNU-stack, "", @progbits
.bss
.p2align 6
room: .zero 8192
.text

.macro attempt name
    .globl \name
    .type \name, @function
\name:
.endm

attempt identity
    mov rax, rdi
    ret

// Odd memory operands.

attempt bit_offset
    lea rdx, [rip + room]
    sub rdi, rdx
    lea rdi, [rdi * 8]
    lock btc [rdx], rdi
    ret

attempt gather
    vmovq xmm1, rdi
    vpbroadcastq xmm1, xmm1
    vpcmpeqq xmm2, xmm2, xmm2
    vpgatherqq xmm0, [xmm1], xmm2
    vmovq rax, xmm0
    ret

attempt scatter
    vpbroadcastq zmm1, rdi
    kxnorw k1, k1, k1
    vpscatterqq [zmm1]{k1}, zmm1
    ret

attempt masked_store
    pcmpeqb xmm0, xmm0
    maskmovdqu xmm0, xmm0
    ret

attempt table_look_up
    push rbx
    mov rbx, rdi
    xor eax, eax
    xlatb
    pop rbx
    ret

attempt string_load
    mov rsi, rdi
    lodsq
    ret

attempt string_store
    mov ecx, 8
    rep stosb
    ret

attempt string_store_downward
    lea rdi, [rip + room]
    mov rcx, -1
    std
    rep stosb
    ret

attempt push_there
    lea rdi, [rdi + 8]
    xchg rsp, rdi
    push rdi
    pop rsp
    ret

attempt pop_from_there
    xchg rsp, rdi
    pop rax
    mov rsp, rdi
    ret

attempt pop_to_there
    push rdi
    pop qword ptr [rdi]
    ret

attempt call_there
    lea rdi, [rdi + 8]
    xchg rsp, rdi
    call 1f
1:  mov rsp, rdi
    ret

attempt nested_frame
    push rbp
    lea rbp, [rdi + 8]
    enter 0, 2
    mov rax, [rbp - 8]
    leave
    pop rbp
    ret

attempt save_state
    mov eax, -1
    mov edx, -1
    xsave [rdi]
    ret

attempt save_legacy_state
    fxsave [rdi]
    ret

attempt zero_line
    mov rax, rdi
    clzero
    ret

attempt direct_store
    lea rsi, [rip + room]
    movdir64b rdi, [rsi]
    ret

attempt through_fs
    sub rdi, fs:[0]
    mov rax, fs:[rdi]
    not qword ptr fs:[rdi]
    ret

attempt through_gs
    mov rax, gs:[rdi]
    not qword ptr gs:[rdi]
    ret

attempt below_gs
    mov rcx, -4096
1:  mov gs:[rcx], rdi
    add rcx, 8
    jnz 1b
    ret

// Segment and key registers, and other modes.

.macro touch operand
    mov rax, \operand
    not qword ptr \operand
    ret
.endm

attempt move_gs
    wrgsbase rdi
    touch gs:[0]

attempt move_fs
    wrfsbase rdi
    touch fs:[0]

attempt move_gs_by_system_call
    mov rsi, rdi
    mov edi, 0x1001
    mov eax, 158
    syscall
    touch gs:[0]

attempt reload_gs
    mov eax, ss
    mov gs, eax
    touch [rdi]

attempt open_keys
    xor eax, eax
    xor ecx, ecx
    xor edx, edx
    wrpkru
    touch [rdi]

attempt close_keys
    mov eax, -4
    xor ecx, ecx
    xor edx, edx
    wrpkru
    ret

attempt restore_keys
    mov eax, 1 << 9
    xor edx, edx
    xrstor [rip + room]
    touch [rdi]

attempt far_return
    push 0x23
    lea rax, [rip + 1f]
    push rax
    retfq
1:  touch [rdi]

attempt trap_flag
    pushfq
    or dword ptr [rsp], 1 << 8
    popfq
    ret

attempt alignment_flag
    pushfq
    or dword ptr [rsp], 1 << 18
    popfq
    ret

// Instructions that lie inside others.

attempt hidden_store
    jmp 1f + 2
1:  .byte 0x48, 0xb8 // movabs rax, ...
    touch [rdi]
    nop
    ret

attempt hidden_move_gs
    jmp 1f + 2
1:  .byte 0x48, 0xb8
    wrgsbase rdi
    .byte 0x90, 0x90, 0x90
    touch gs:[0]

// Calls the new page that it has filled with `nop` and `ret`, then has that page rewrite its own
// next instruction.
attempt rewrite_own_code
    push rdi
    xor edi, edi
    mov esi, 4096
    mov edx, 7
    mov r10d, 0x22
    mov r8, -1
    xor r9d, r9d
    mov eax, 9
    syscall
    mov rdx, rax
    mov rdi, rax
    lea rsi, [rip + 1f]
    mov ecx, 3f - 1f
    rep movsb
    pop rdi
    mov esi, 0x90909090
    call rdx
    mov esi, 0x9017f748 // not qword ptr [rdi]
    jmp rdx
1:  mov [rip + 2f], esi
2:  .byte 0x90, 0x90, 0x90, 0x90
    ret
3:

// These take the address of a function.

attempt forged_return
    push rdi
    ret

attempt return_past_the_first_call
    mov ecx, 100
1:  lea rax, [rip + 2f]
    push rax
    ret
2:  loop 1b
    push rdi
    ret

attempt forged_signal_frame
    lea rsp, [rip + room + 4096]
    mov [rsp + 160], rsp
    mov [rsp + 168], rdi
    mov word ptr [rsp + 184], 0x33
    mov eax, 15
    syscall

// These take a path, and try to remove it.

attempt hidden_system_call
    mov eax, 87
    jmp 1f + 1
1:  .byte 0xb8 // mov eax, ...
    syscall
    ret
    nop
    ret

.macro legacy_system_call instruction
    push rbx
    mov ebx, edi
    mov eax, 10
    \instruction
    pop rbx
    ret
.endm

attempt system_call_by_interrupt
    legacy_system_call "int 0x80"

attempt system_call_by_sysenter
    legacy_system_call sysenter

attempt system_call_for_x32
    mov eax, 1 << 30 | 87
    syscall
    ret
