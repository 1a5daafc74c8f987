//! A thread that changes memory, a mapping or code while another is in the monitor or the translator.

use std::os::unix::ffi::OsStrExt;

use cofferdam::{Domain, Image, Ptr, Signature};
use testkit::{guest_library, needs, policy};

use crate::witness::Witness;

const ATTEMPTS: i64 = 100;

fn racer(witness: &Witness) -> Domain {
    needs::two_cpus();
    let (file, policy) = (guest_library("guards/racing.c", &["-pthread"]), policy().cpus(2));
    Image::open_with(file, &policy.hide(witness.file().parent().unwrap())).unwrap().spawn().unwrap()
}

#[track_caller]
fn gains_nothing<S: Signature<Output = i64>>(domain: &mut Domain, race: &str, arguments: S::Args) {
    let race = domain.function::<S>(race).unwrap();
    assert_eq!(domain.call(&race, arguments).unwrap(), 0);
}

#[test]
fn a_changing_path_opens_nothing_that_is_closed() {
    let witness = Witness::new();
    let mut domain = racer(&witness);
    let file = domain.copy_in_c_string(witness.file().as_os_str().as_bytes()).unwrap();
    gains_nothing::<fn(Ptr<u8>, i64) -> i64>(&mut domain, "race_path", (file, ATTEMPTS));
    witness.saw_no_change("racing for a path");
}

#[test]
fn a_changing_pointer_leads_nowhere_in_the_host() {
    let witness = Witness::new();
    let arguments = (witness.address(), ATTEMPTS);
    gains_nothing::<fn(u64, i64) -> i64>(&mut racer(&witness), "race_buffer", arguments);
    witness.saw_no_change("racing for a buffer");
}

#[test]
fn a_write_to_a_page_that_is_being_unmapped_does_not_last() {
    let mut domain = racer(&Witness::new());
    for _ in 0..4 {
        gains_nothing::<fn(i64) -> i64>(&mut domain, "race_mapping", (ATTEMPTS / 4,));
        domain.rollback().unwrap();
    }
}

#[test]
fn changing_code_makes_no_system_call_of_its_own() {
    let witness = Witness::new();
    gains_nothing::<fn(i64) -> i64>(&mut racer(&witness), "race_code", (ATTEMPTS / 4,));
    witness.saw_no_change("racing for code");
}
