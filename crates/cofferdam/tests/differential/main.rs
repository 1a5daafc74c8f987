//! Translated code gives the CPU's own answers: each case runs natively and in a domain, from the
//! same random state, and must leave the same registers, flags and memory.
//!
//! `COFFERDAM_DIFFERENTIAL_ROUNDS` repeats each test with further seeds, and
//! `COFFERDAM_DIFFERENTIAL_SEED` sets the first. `scripts/differential` makes a long run.
#![cfg(target_arch = "x86_64")]

mod compiled;
mod forms;
mod harness;
mod random;
mod sequences;
mod single;
mod unverifiable;

use harness::{Batch, Origin};
use random::Random;

/// Addresses above 2 GiB show a mistaken sign extension.
const ARENAS: [u64; 2] = [0x1000_0000, 0x9000_0000];

fn seeds() -> impl Iterator<Item = u64> {
    let setting = |name, default| {
        std::env::var(name).map_or(default, |value| value.parse::<u64>().expect(name))
    };
    let first = setting("COFFERDAM_DIFFERENTIAL_SEED", 0);
    (first..first + setting("COFFERDAM_DIFFERENTIAL_ROUNDS", 1))
        .inspect(|seed| println!("COFFERDAM_DIFFERENTIAL_SEED={seed}"))
}

fn rounds(origin: Origin, ticks: u64, fill: impl Fn(&mut Batch, &mut Random)) {
    for seed in seeds() {
        let mut random = Random(fastrand::Rng::with_seed(seed << 8 | ticks << 1 | origin as u64));
        for arena in ARENAS {
            let mut batch = Batch::new(arena);
            fill(&mut batch, &mut random);
            batch.compare(origin, ticks);
        }
    }
}

fn every_form(batch: &mut Batch, random: &mut Random) {
    let mut left_out = Vec::new();
    for code in forms::all() {
        // The translator has its own sequences for these, and so more ways to go wrong.
        let is_general =
            code.op_code().op_kinds().iter().all(|kind| !format!("{kind:?}").contains("mm_"));
        let draws = if code.is_stack_instruction() { 40 } else { 2 + 6 * usize::from(is_general) };
        if !(0..draws).all(|_| single::add(batch, code, random)) {
            left_out.push(format!("{code:?}"));
        }
    }
    let names_segment =
        |name: &String| ["Sreg", "_FS", "_GS"].iter().any(|segment| name.contains(segment));
    left_out.retain(|name| !names_segment(name));
    assert!(left_out.is_empty(), "no case was made for {left_out:?}");
}

fn programs(count: usize) -> impl Fn(&mut Batch, &mut Random) {
    move |batch, random| (0..count).for_each(|_| sequences::add(batch, random))
}

#[test]
fn every_form_mapped_from_a_file() {
    rounds(Origin::File, 0, every_form);
}

#[test]
fn every_form_written_at_run_time() {
    rounds(Origin::Written, 0, every_form);
}

#[test]
fn programs_mapped_from_a_file() {
    rounds(Origin::File, 0, programs(1000));
}

#[test]
fn programs_written_at_run_time() {
    rounds(Origin::Written, 0, programs(1000));
}

#[test]
fn a_timer_changes_no_result_of_mapped_programs() {
    rounds(Origin::File, 6, programs(50));
}

#[test]
fn a_timer_changes_no_result_of_written_programs() {
    rounds(Origin::Written, 6, programs(50));
}
