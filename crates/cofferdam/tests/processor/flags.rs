//! The flags that programs toggle to learn what CPU they are on.

use cofferdam::Engine;
use testkit::{engine, guest_library, open};

const AC: u64 = 1 << 18;
const ID: u64 = 1 << 21;

fn flags_after(function: &str, wanted: &[u64]) -> Vec<u64> {
    let image = open(guest_library("processor/flags.S", &[]));
    let function = image.function::<fn(u64) -> u64>(function).unwrap();
    let mut domain = image.spawn().unwrap();
    domain.set_transient(true);
    wanted.iter().map(|&flags| domain.call(&function, (flags,)).unwrap() & (AC | ID)).collect()
}

#[test]
fn pushf_shows_what_popf_has_set() {
    let wanted = [AC, ID, AC | ID, 0];
    assert_eq!(flags_after("set_and_get", &wanted), wanted);
}

#[test]
fn a_system_call_keeps_them() {
    // Under keys the flag is the CPU's own, and each exit clears it for the host's sake.
    let wanted = if engine() == Engine::Keys { [ID, 0] } else { [AC | ID, 0] };
    assert_eq!(flags_after("set_across_system_call", &wanted), wanted);
}

#[test]
fn a_rollback_clears_the_alignment_check() {
    let found = flags_after("exchange", &[AC, AC, 0]);
    assert!(found.iter().all(|flags| flags & AC == 0), "{found:x?}");
}
