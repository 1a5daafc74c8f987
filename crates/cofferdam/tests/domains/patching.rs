//! Generated code that grows and is patched while older parts of it go on running.

use cofferdam::{Engine, Image};
use testkit::child::{is_child, rerun, this_program};
use testkit::{guest_library, policy};

use crate::events::{self, EVENTS};
use crate::support::Guest;

type PatchAndRun = fn(u32, i32, i32, i32) -> i32;

fn jit(policy: cofferdam::Policy) -> Guest {
    Guest::of(&Image::open_with(guest_library("domains/patching.c", &[]), &policy).unwrap())
}

#[test]
fn every_call_sees_every_patch_and_every_rollback() {
    for flips_rights in [0, 1] {
        let mut guest = jit(policy());
        for seed in 0..8 {
            let args = (seed, 60, 3, flips_rights);
            assert_eq!(guest.run::<PatchAndRun>("patch_and_run", args), 0, "seed {seed}");
            match seed % 3 {
                0 => drop(guest.checkpoint().unwrap()),
                1 => guest.rollback().unwrap(),
                _ => {}
            }
        }
    }
}

#[test]
fn an_instruction_follows_the_rights_and_contents_of_both_its_pages() {
    assert_eq!(jit(policy()).run::<fn() -> i32>("straddle", ()), 2);
}

#[test]
fn appending_does_not_have_old_code_translated_again() {
    if !is_child() {
        let name = "patching::appending_does_not_have_old_code_translated_again";
        rerun(name, &mut this_program());
        return;
    }
    events::record(tracing::Level::TRACE);
    for flips_rights in [0, 1] {
        let mut guest = jit(policy().engine(Engine::Translate));
        EVENTS.lock().unwrap().clear();
        let (functions, never) = (200, i32::MAX);
        let args = (1, functions, never, flips_rights);
        assert_eq!(guest.run::<PatchAndRun>("patch_and_run", args), 0);
        let translations = EVENTS.lock().unwrap().len() as i32;
        assert!((functions / 2..2 * functions).contains(&translations), "{translations}");
    }
}
