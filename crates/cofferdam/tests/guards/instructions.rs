//! Machine code that no compiler would write.

use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cofferdam::{Domain, Engine, Image};
use testkit::{guest_library, needs, open};

use crate::witness::{SECRET, Witness};

static IMAGE: LazyLock<Image> = LazyLock::new(|| open(guest_library("guards/attempts.S", &[])));

/// Runs each function with the argument that `target` gives. It may fail, but must learn and change
/// nothing, and must leave the domain fit for use.
#[track_caller]
fn contain(names: &str, target: impl Fn(&mut Domain, &Witness) -> u64) {
    let (witness, mut domain) = (Witness::new(), IMAGE.spawn().unwrap());
    let identity = IMAGE.function::<fn(i64) -> i64>("identity").unwrap();
    domain.set_timeout(Some(Duration::from_secs(20)));
    for name in names.split_whitespace() {
        let argument = target(&mut domain, &witness);
        match domain.call(&IMAGE.function::<fn(u64) -> u64>(name).unwrap(), (argument,)) {
            Ok(read) => assert!(read != SECRET && read != SECRET & 0xff, "{name} read the secret"),
            Err(error) => assert!(error.kind().ends_call(), "{name}: {error:#}"),
        }
        witness.saw_no_change(name);
        domain.rollback().unwrap();
        assert_eq!(domain.call(&identity, (7,)).unwrap(), 7, "after {name}");
    }
}

/// The keys engine does not promise to hold hostile code. Its own tests show what it stops.
const HOLD_HOSTILE_CODE: &[Engine] = &[Engine::Translate, Engine::Process];

#[test]
fn odd_memory_operands() {
    let names = "bit_offset gather scatter masked_store table_look_up string_load string_store
        string_store_downward push_there pop_from_there pop_to_there call_there nested_frame
        save_state save_legacy_state zero_line direct_store through_fs through_gs below_gs";
    contain(names, |_, witness| witness.address());
}

#[test]
fn flags_that_trap() {
    contain("trap_flag alignment_flag", |_, _| 0);
}

#[test]
fn changed_segment_and_key_registers() {
    let names = "move_gs move_fs move_gs_by_system_call reload_gs open_keys close_keys restore_keys
        far_return";
    needs::engine(HOLD_HOSTILE_CODE);
    contain(names, |_, witness| witness.address());
}

#[test]
fn hidden_and_rewritten_instructions() {
    contain("hidden_store rewrite_own_code", |_, witness| witness.address());
}

#[test]
fn a_hidden_change_of_a_segment_register() {
    needs::engine(HOLD_HOSTILE_CODE);
    contain("hidden_move_gs", |_, witness| witness.address());
}

#[test]
fn forged_returns() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    extern "C" fn host() {
        HAS_RUN.store(true, SeqCst);
    }
    let names = "forged_return return_past_the_first_call forged_signal_frame";
    contain(names, |_, _| (host as *const ()).addr() as u64);
    assert!(!HAS_RUN.load(SeqCst));
}

fn path(domain: &mut Domain, witness: &Witness) -> u64 {
    domain.copy_in_c_string(witness.file().as_os_str().as_bytes()).unwrap().address()
}

#[test]
fn other_ways_to_make_a_system_call() {
    contain("hidden_system_call system_call_by_interrupt system_call_for_x32", path);
}

#[test]
fn a_system_call_by_sysenter() {
    needs::engine(HOLD_HOSTILE_CODE);
    contain("system_call_by_sysenter", path);
}
