//! Guests that have, or reach for, the instructions that change rights.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use cofferdam::ErrorKind::{BadJump, IllegalInstruction, Unsupported};
use cofferdam::{Image, Ptr};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};
use testkit::guest_library;

use crate::support::*;

const RIGHTS_COMPONENT: u64 = 1 << 9;

#[test]
fn instructions_that_change_rights_are_traps() {
    with_keys(|| {
        let mut guest = Guest::under(policy().strict_inspection());
        for with_checkpoint in [false, true] {
            for name in ["wrpkru", "wrfsbase", "wrgsbase"] {
                let trap = guest.attempt::<fn()>(&format!("use_{name}"), ()).unwrap_err();
                assert_eq!(trap.kind(), IllegalInstruction);
                assert!(trap.to_string().contains(&format!("({name})")), "{trap}");
            }
            let trap = guest.attempt::<fn(i32, u32) -> i32>("pkey_set", (0, 0)).unwrap_err();
            assert_eq!(trap.kind(), IllegalInstruction, "{with_checkpoint}");
            guest.checkpoint().unwrap();
        }
    });
}

#[test]
fn xrstor_leaves_the_rights_alone() {
    with_keys(|| {
        let mut guest = Guest::under(policy());
        let before = guest.run::<fn() -> u32>("rights", ());
        assert_eq!(before & 0b11, 0b11, "key 0 is open");
        assert_eq!(guest.run::<fn() -> u32>("rights_after_xrstor", ()), before);
    });
}

#[test]
fn strict_inspection_refuses_a_library_that_hides_such_bytes() {
    let library = guest_library("keyed.c", &["-DHIDDEN"]);
    with_keys(|| {
        let refusal = Image::open_with(&library, &policy().strict_inspection()).unwrap_err();
        assert_eq!(refusal.kind(), Unsupported);
        let text = refusal.to_string();
        assert!(
            text.contains("the bytes of `wrpkru` at") && text.contains("keyed.so+0x"),
            "{text}"
        );
        assert_eq!(Guest::of(&Image::open_with(&library, &policy()).unwrap()).count(), 1);
    });
}

#[test]
fn strict_inspection_refuses_generated_code_that_has_them_or_could_get_them() {
    use libc::{PROT_EXEC, PROT_WRITE};
    with_keys(|| {
        let (mut strict, mut lenient) =
            (Guest::under(policy().strict_inspection()), Guest::under(policy()));
        let generate = |guest: &mut Guest, code: &[u8], protection| {
            let args = (guest.copy_in(code).unwrap(), code.len(), protection);
            guest.attempt::<fn(Ptr<u8>, usize, i32) -> i32>("generate", args)
        };
        for (code, protection, finding) in [
            (&[0x0f, 0x01, 0xef][..], PROT_EXEC, "`wrpkru`"),
            (&[0xb8, 0x0f, 0xae, 0x2f, 0x00], PROT_EXEC, "`xrstor`"),
            (&[0xc3], PROT_EXEC | PROT_WRITE, "writable code"),
        ] {
            let refusal = generate(&mut strict, code, protection).unwrap_err();
            assert!(refusal.to_string().contains(finding), "{refusal}");
            assert_eq!(generate(&mut strict, &[0xc3], PROT_EXEC).unwrap(), 0);
            assert_eq!(generate(&mut lenient, code, protection).unwrap(), 0);
        }
    });
}

/// The gate's instructions, from this program's own copy of it.
fn gate() -> Vec<Instruction> {
    unsafe extern "C" {
        static cofferdam_keys_start: u8;
        static cofferdam_keys_end: u8;
    }
    let (start, end) = (&raw const cofferdam_keys_start, &raw const cofferdam_keys_end);
    // SAFETY: the two labels enclose code, which can be read and does not change.
    let code = unsafe { std::slice::from_raw_parts(start, end.addr() - start.addr()) };
    Decoder::with_ip(64, code, start.addr() as u64, DecoderOptions::NONE).into_iter().collect()
}

#[test]
fn each_write_of_the_rights_in_the_gate_is_checked() {
    static PRIZE: AtomicU64 = AtomicU64::new(0);
    with_keys(|| {
        let (mut guest, mut tried) = (Guest::under(policy()), 0);
        for instruction in gate() {
            let state = guest.variable::<u8>("empty_state").unwrap().address();
            let base = state.wrapping_sub(instruction.memory_displacement64());
            let (rax, rcx, rdi) = match (instruction.mnemonic(), instruction.memory_base()) {
                (Mnemonic::Wrpkru, _) => (0, 0, 0),
                (Mnemonic::Xrstor64, Register::RCX | Register::RDI) => {
                    (RIGHTS_COMPONENT, base, base)
                }
                (Mnemonic::Xrstor64 | Mnemonic::Xrstor, _) => {
                    panic!("the test must learn {instruction}")
                }
                _ => continue,
            };
            let args = (instruction.ip(), rax, rcx, rdi, host_pointer(&PRIZE));
            let fault =
                guest.attempt::<fn(u64, u64, u64, u64, Ptr<u64>)>("jump_in", args).unwrap_err();
            assert_eq!(fault.kind(), BadJump, "{fault}");
            assert!(fault.to_string().contains("in the gate"), "{fault}");
            assert_eq!((PRIZE.load(SeqCst), guest.count()), (0, 1));
            tried += 1;
        }
        assert!(tried >= 8, "{tried}");
    });
}
