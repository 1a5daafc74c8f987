//! For each rule: code that passes, and small changes to it that break that rule alone.

use std::process::Command;

use cofferdam_verify::Rule;
use object::{Object, ObjectSection};

use crate::{IN_FS, layout, verifier, verifier_for_lanes};

fn assemble(source: &str) -> Vec<u8> {
    let layout = layout();
    let cells = [
        ("displaced", layout.writable[0].start),
        ("slot", layout.slot),
        ("table", layout.table),
        ("exit", layout.routines[0]),
        ("claim", layout.claim_x87),
    ];
    let cells = cells.map(|(name, cell)| format!(".equ {name}, {cell}\n")).concat();
    let directory = tempfile::tempdir().unwrap();
    let [input, output] = ["code.s", "code.o"].map(|name| directory.path().join(name));
    std::fs::write(&input, format!(".intel_syntax noprefix\n{cells}{source}\n")).unwrap();
    let status = Command::new("as").arg(&input).arg("-o").arg(&output).status().unwrap();
    assert!(status.success(), "cannot assemble {source}");
    let file = std::fs::read(output).unwrap();
    object::File::parse(&*file).unwrap().section_by_name(".text").unwrap().data().unwrap().to_vec()
}

/// `template` passes with `good` in the place of `@`, and breaks `rule` with each of `bad`.
#[track_caller]
fn check(rule: Rule, template: &str, good: &str, bad: &[&str]) {
    let verdict = |part| verifier().append(&assemble(&template.replace('@', part)));
    assert_eq!(verdict(good), Ok(()), "{good}");
    for part in bad {
        assert_eq!(verdict(part).map_err(|refusal| refusal.rule), Err(rule), "{part}");
    }
}

#[test]
#[rustfmt::skip]
fn only_known_instructions_pass() {
    check(Rule::Known, "@; ret", "rdtsc; vpaddd zmm20{k1}, zmm4, zmm4", &[
        "syscall", "sysenter", "int 0x80", "int3", "cpuid", "wrgsbase rax", "wrfsbase rax",
        "rdgsbase rax", "wrpkru", "mov gs, ax", "pop gs", "lgs eax, gs:[eax]", "retfq", "iretq",
        "ret 8", "jmp fword ptr gs:[eax]", "enter 8, 0", "leave", "xbegin 1f; 1:", "clzero",
        "movdir64b eax, gs:[ecx]", "xrstors gs:[eax]", "senduipi rax", "tileloadd tmm0, gs:[eax+ecx]",
        "push 1", "push qword ptr gs:[eax]", "push ax; pop ax",
        ".byte 0x66, 0xe9, 0, 0, 0, 0", ".byte 0x66, 0xc3", ".fill 15, 1, 0x66; nop",
        // REX2, and EVEX with a bit that names a register above r15.
        ".byte 0xd5, 0x10, 0x89, 0xc0", ".byte 0x62, 0xf9, 0x7c, 0x48, 0x58, 0xc0",
    ]);
}

#[test]
#[rustfmt::skip]
fn memory_operands_wrap_inside_the_slot() {
    check(Rule::Memory, "@; ret", "mov rax, gs:[ebx + ecx * 8 - 5]; lea rax, [rbx]", &[
        "mov rax, [rbx]", "mov rax, gs:[rbx]", "mov rax, [ebx]", "mov rax, fs:[ebx]",
        "mov rax, [rip]", "lea rax, [rip]", "mov rax, gs:[eip]", "movups xmm0, gs:[displaced]",
        ".byte 0x64; mov rax, gs:[ebx]", ".byte 0x65, 0x3e; mov rax, [ebx]",
        "vpgatherdd xmm0, gs:[rax + xmm1], xmm2", "vpscatterqq [eax + zmm1]{k1}, zmm2",
        "movabs al, gs:[0x1000]", "xlatb", "maskmovdqu xmm0, xmm1", "vmaskmovdqu xmm0, xmm1",
    ]);
}

#[test]
#[rustfmt::skip]
fn the_table_is_only_read_and_by_a_32_bit_index() {
    check(Rule::Memory, "mov rcx, gs:[table]; mov eax, eax; @; ret", "mov rcx, [rcx + rax * 8]", &[
        "mov [rcx + rax * 8], rcx", "mov rcx, [rcx + rbx * 8]", "mov rcx, [rcx + rax * 4]",
        "mov rcx, [rcx + rax * 8 + 8]", "mov rcx, fs:[rcx + rax * 8]", "mov rcx, [ecx + eax * 8]",
        "mov rax, rbx; mov rcx, [rcx + rax * 8]", "cdqe; mov rcx, [rcx + rax * 8]",
        "mov bx, bx; mov rcx, [rcx + rbx * 8]", "mov rcx, gs:[slot]; mov rcx, [rcx + rax * 8]",
        "mov ecx, gs:[table]; mov rcx, [rcx + rax * 8]", "mov ch, 1; mov rcx, [rcx + rax * 8]",
    ]);
}

#[test]
fn each_copy_of_the_code_reaches_only_its_own_cells() {
    for source in ["mov gs:[displaced], rax; mov rax, gs:[0x80000000 + eax]; ret", "jmp gs:[exit]"]
    {
        let original = assemble(source);
        let mut rebased = original.clone();
        cofferdam_translate::rebase_cells(&mut rebased, IN_FS);
        assert_eq!(verifier_for_lanes().append(&rebased), Ok(()));
        assert!(verifier_for_lanes().append(&original).is_err());
        assert!(verifier().append(&rebased).is_err());
    }
    for place in ["fs:[0]", "fs:[0x28]", "[0x100000]", "gs:[0x100000]", "fs:[0x100000 + eax]"] {
        let code = assemble(&format!("mov {place}, rax; ret"));
        assert!(verifier_for_lanes().append(&code).is_err(), "{place}");
    }
}

#[test]
#[rustfmt::skip]
fn the_hosts_cells_are_not_written() {
    check(Rule::Cell, "@; ret", "mov gs:[displaced + 128], rax; cmp rax, gs:[slot]", &[
        "mov gs:[slot], rax", "mov gs:[table], rax", "mov gs:[exit], rax", "xchg gs:[slot], rax",
        "add byte ptr gs:[table], 1", "mov gs:[displaced + 132], rax", "mov gs:[displaced - 4], eax",
        "mov rax, gs:[exit]", "mov rax, gs:[0x7fffffff]",
    ]);
}

#[test]
#[rustfmt::skip]
fn the_stack_pointer_is_never_an_operand() {
    check(Rule::StackPointer, "@; ret", "mov ah, 1; mov r12, rax; movaps xmm4, xmm4", &[
        "mov rsp, rax", "mov rax, rsp", "sub rsp, 8", "mov spl, 1", "xchg esp, eax", "bswap esp",
        "lea rsp, [rax]", "lea rax, [rsp]", "push rax; pop rsp", "setz spl", "movq rsp, xmm0",
        "pmovmskb esp, xmm0", "blsi rsp, rax", "mulx rax, rsp, rcx", "kmovq rsp, k1",
        "vcvtsd2usi rsp, xmm0", "rdrand rsp", "mov eax, gs:[esp]",
    ]);
}

#[test]
#[rustfmt::skip]
fn return_addresses_are_out_of_reach() {
    let good = "mov [rsp - 8], rax; mov rax, [rsp - 128]; mov [rsp - 0x40000], eax";
    check(Rule::PrivateStack, "@; ret", good, &[
        "mov [rsp], rax", "mov [rsp - 4], rax", "mov rax, [rsp]", "inc byte ptr [rsp + 8]",
        "mov rax, [rsp - 136]", "mov [rsp - 0x40001], eax",
    ]);
}

#[test]
#[rustfmt::skip]
fn only_a_call_leaves_a_word_on_the_private_stack() {
    check(Rule::Balance, "@; ret", "pushfq; add eax, 1; pop rax", &[
        "push rax", "pop rax", "popfq", "push rax; push rax; pop rax; pop rax",
        "push rax; jz 1f; pop rax; 1:", "pushfq; mov [rsp - 8], rax; popfq",
    ]);
}

#[test]
#[rustfmt::skip]
fn popf_sets_no_system_flag() {
    check(Rule::Flags, "@; popfq; ret", "and eax, 0x200cd5; push rax", &[
        "push rax", "and eax, 0x40000; push rax", "and eax, 0x100; push rax",
        "and ax, 1; push rax", "and eax, 1; push rcx",
    ]);
}

#[test]
#[rustfmt::skip]
fn string_pointers_start_inside_the_slot() {
    let template = "mov rdx, gs:[slot]; mov edi, edi; lea rdi, [rdi + rdx]; @; ret";
    check(Rule::String, template, "mov esi, esi; lea rsi, [rdx + rsi]; rep movsb", &[
        "rep movsb", "lodsb", "addr32 stosb", "stosb; stosb", "lea rdi, [rdi + rdx]; stosb",
        "lea rsi, [rsi + rdx]; lodsb", "mov esi, esi; lea rsi, [rdx + rsi * 2]; lodsb",
        "mov esi, esi; lea rsi, [rdx + rsi + 8]; lodsb", "mov esi, esi; lea rsi, [edx + esi]; lodsb",
        "mov esi, esi; lea rsi, [rdx + rsi]; .byte 0x64; lodsb",
    ]);
}

#[test]
fn a_bit_offset_stays_within_its_word() {
    let bad = ["", "mov ecx, ecx", "and ecx, 64", "and cx, 63", "and eax, 63"];
    check(Rule::BitOffset, "@; bts gs:[eax], rcx; ret", "and ecx, 63", &bad);
}

#[test]
fn xrstor_cannot_load_the_protection_keys() {
    let bad = ["and eax, 0x2e7; and edx, 0", "and eax, 0xe7", "and edx, 0"];
    let template = "call gs:[claim]; @; xrstor gs:[esi]; ret";
    check(Rule::Components, template, "and eax, 0xe7; and edx, 0", &bad);
}

#[test]
fn the_x87_is_claimed_before_use() {
    for instruction in ["fld1", "fwait", "paddb mm0, mm1", "cvtps2pi mm0, xmm0", "fxsave gs:[eax]"]
    {
        let bad = ["", "call gs:[exit]", "call gs:[claim]; call 1f"];
        check(Rule::X87, &format!("@; {instruction}; 1: ret"), "call gs:[claim]", &bad);
    }
}

#[test]
#[rustfmt::skip]
fn indirect_branches_go_through_the_table_or_a_routine() {
    let template = "mov eax, eax; mov rcx, gs:[table]; mov rcx, [rcx + rax * 8]; @; 1: ret";
    check(Rule::Indirect, template, "jrcxz 1f; jmp rcx; call gs:[exit]", &[
        "jmp rcx", "jrcxz 1f; jmp rax", "jrcxz 1f; inc rcx; jmp rcx", "jrcxz 1f; loop 1f; jmp rcx",
        "jrcxz 1f; mov ecx, ecx; call rcx", "jrcxz 1f; call rcx; call rcx", "jmp gs:[displaced]",
        "jmp gs:[eax]", "jmp [rsp - 8]", "jmp [exit]", "addr32 jmp gs:[exit]", "jmp gs:[exit + 1]",
    ]);
    check(Rule::Indirect, template, "test rcx, rcx; jz 1f; call rcx", &[
        "test rcx, rcx; jnz 1f; call rcx", "test rax, rax; jz 1f; call rcx",
        "test rcx, rcx; and eax, 1; jz 1f; call rcx",
    ]);
}

#[test]
#[rustfmt::skip]
fn branches_land_where_nothing_is_assumed() {
    let template = "jz @
        whole: mov eax, 0x050f
        mov eax, eax; in_look_up: mov rcx, gs:[table]; mov rcx, [rcx + rax * 8]; jrcxz whole
        at_jump: jmp rcx
        and ecx, 63; at_bit: bt gs:[eax], ecx
        push rax; at_pop: pop rax
        call gs:[claim]; fld1; at_x87: fld1
        ret; at_dead: fld1
        ret; end:";
    check(Rule::Target, template, "whole", &[
        "whole + 1", "in_look_up", "at_jump", "at_bit", "at_pop", "at_x87", "at_dead", "end", ". - 1",
    ]);
}

#[test]
fn code_does_not_run_off_its_end() {
    check(Rule::End, "1: nop; @", "jmp 1b", &["", "jz 1b", "call 1b", "ret; nop"]);
}

#[test]
fn later_code_entries_and_patches_respect_earlier_seals() {
    let mut verifier = verifier();
    // Offsets: 0, 3 (sealed), 8 with its displacement at 9, and 13 with its own at 14.
    let first = assemble("1: and ecx, 63; bt gs:[eax], ecx; {disp32} jmp 1b; {disp32} jmp 1b");
    verifier.append(&first).unwrap();
    let rule = |result: Result<(), cofferdam_verify::Refusal>| result.map_err(|why| why.rule);

    assert_eq!(rule(verifier.check_entry(0)), Ok(()));
    for offset in [1, 3, 18, u32::MAX] {
        assert_eq!(rule(verifier.check_entry(offset)), Err(Rule::Target));
        assert_eq!(rule(verifier.check_patch(9, offset)), Err(Rule::Target));
    }
    assert_eq!(rule(verifier.check_patch(9, 8)), Ok(()));
    for site in [0, 8, 10, 14, 100] {
        assert_eq!(rule(verifier.check_patch(site, 0)), Err(Rule::Patch));
    }
    assert_eq!(rule(verifier.append(&assemble("jmp . - 15"))), Err(Rule::Target));
    assert_eq!(rule(verifier.append(&assemble("jmp . - 18"))), Ok(()));

    verifier.clear();
    assert_eq!((verifier.end(), rule(verifier.check_entry(0))), (0, Err(Rule::Target)));
}

#[test]
fn a_refused_piece_leaves_no_trace() {
    let mut verifier = verifier();
    assert!(verifier.append(&assemble("1: nop; {disp32} jmp 1b; syscall")).is_err());
    verifier.append(&assemble("mov eax, 0x050f; nop; ret")).unwrap();
    assert!(verifier.check_entry(1).is_err());
    assert!(verifier.check_patch(2, 0).is_err());
}
