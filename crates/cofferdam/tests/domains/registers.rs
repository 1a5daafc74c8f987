//! What crosses the gate in the CPU's own state.
#![allow(unsafe_code, reason = "it reads and sets the host's registers")]

use std::arch::asm;
use std::sync::LazyLock;

use cofferdam::{ErrorKind, Function, Image};
use testkit::{fails, guest_library, open};

use crate::support::{Guest, SOON};

static IMAGE: LazyLock<Image> = LazyLock::new(|| open(guest_library("domains/registers.c", &[])));

const SECRET: u64 = 0x5ec2_e75e_c2e7_5ec2;
const DEFAULT_MODES: u64 = 0x1f80 << 32 | 0x037f;
const DISORDERED_MODES: u64 = 0x7f80 << 32 | 0x0c7f;

/// Leaves the secret in every vector, mask and x87 register that this CPU has.
#[inline(always)]
fn scatter_secret() {
    let secrets = [SECRET; 8];
    macro_rules! fill {
        ($($line:literal),*) => {
            // SAFETY: the CPU has these instructions, and they change only what a call may.
            unsafe { asm!($($line,)* in("rdi") &secrets, clobber_abi("C")) }
        };
    }
    fill!(".irp n,0,1,2,3,4,5,6,7", r"movq mm\n, [rdi]", ".endr", "emms");
    if is_x86_feature_detected!("avx512bw") {
        fill!(".irp n,0,1,2,3,4,5,6,7", r"kmovq k\n, [rdi]", ".endr");
        fill!(".irp n,1,2,7,8,15,16,17,24,31", r"vmovups zmm\n, [rdi]", ".endr");
    } else if is_x86_feature_detected!("avx") {
        fill!(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", r"vmovups ymm\n, [rdi]", ".endr");
    } else {
        fill!(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", r"movups xmm\n, [rdi]", ".endr");
    }
}

#[track_caller]
fn saw_nothing_but(guest: &Guest, allowed: &[u64]) {
    let general: [u64; 15] = guest.read(IMAGE.variable("general").unwrap()).unwrap();
    assert!(general.iter().all(|value| allowed.contains(value)), "{general:x?}");
    let extended: Vec<u64> = guest.copy_out(IMAGE.variable("extended").unwrap(), 512).unwrap();
    assert_eq!(extended[0] & 0xffff, 0x037f, "the guest has saved no state");
    assert_eq!(extended.iter().position(|&word| word == SECRET), None);
}

#[test]
fn registers_carry_no_host_data_into_a_call() {
    let mut guest = Guest::of(&IMAGE);
    let record = guest.function::<fn()>("record_registers").unwrap();
    // The first call takes slow paths that later ones do not.
    for _ in 0..3 {
        scatter_secret();
        guest.call(&record, ()).unwrap();
        saw_nothing_but(&guest, &[0, record.address()]);
    }
}

#[test]
fn registers_carry_no_host_data_out_of_a_callback() {
    let mut guest = Guest::of(&IMAGE);
    let host = guest.callback::<fn()>(|_, ()| {
        scatter_secret();
        Ok(())
    });
    let host = host.unwrap();
    for _ in 0..3 {
        guest.run::<fn(Function<fn()>)>("record_after_callback", (host,));
        saw_nothing_but(&guest, &[0, 7, host.address()]);
    }
}

/// As the guest's `modes` gives them. The direction flag must be clear and the x87 stack empty.
fn host_modes() -> u64 {
    let (mut mxcsr, mut x87, flags): (u32, [u32; 7], u64);
    (mxcsr, x87) = (0, [0; 7]);
    // SAFETY: it writes the two variables, and reloads the x87 state that it has just stored.
    unsafe {
        asm!("stmxcsr [{0}]", "fnstenv [{1}]", "fldenv [{1}]", "pushfq", "pop {2}",
            in(reg) &mut mxcsr, in(reg) &mut x87, out(reg) flags);
    }
    assert_eq!(flags & 1 << 10, 0, "the direction flag is set");
    assert_eq!(x87[2] & 0xffff, 0xffff, "the x87 stack is not empty");
    u64::from(mxcsr & !0x3f) << 32 | u64::from(x87[0] & 0xffff)
}

fn set_host_modes(modes: u64) {
    let (mxcsr, control) = ((modes >> 32) as u32, modes as u16);
    // SAFETY: exceptions stay masked, and the test's thread depends on no rounding.
    unsafe { asm!("ldmxcsr [{}]", "fldcw [{}]", in(reg) &mxcsr, in(reg) &control) };
}

#[test]
fn the_host_keeps_its_floating_point_modes_and_direction_flag() {
    type Disorder = fn(i32, Function<fn()>) -> u64;
    for modes in [0x9fc0 << 32 | 0x027f, DEFAULT_MODES] {
        let mut guest = Guest::of(&IMAGE);
        set_host_modes(modes);
        let host = guest.callback::<fn()>(move |_, ()| {
            assert_eq!(host_modes(), modes);
            Ok(())
        });
        let host = host.unwrap();
        guest.checkpoint().unwrap();
        for ending in 0..4 {
            assert_eq!(guest.run::<fn() -> u64>("modes", ()), DEFAULT_MODES);
            guest.set_timeout(SOON.filter(|_| ending == 3));
            let result = guest.attempt::<Disorder>("disorder", (ending, host));
            assert_eq!(host_modes(), modes, "after ending {ending}");
            match ending {
                0 | 1 => assert_eq!(result.unwrap(), DISORDERED_MODES),
                2 => drop(fails(result, ErrorKind::IllegalInstruction, "")),
                _ => drop(fails(result, ErrorKind::Timeout, "")),
            }
            guest.set_timeout(None);
            guest.rollback().unwrap();
        }
    }
}
