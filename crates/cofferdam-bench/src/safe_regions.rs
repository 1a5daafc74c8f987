//! The libraries of `peers`, built with and without the plug-in for safe regions.
//!
//! A row's time is the geometric mean of the workloads' times, so its ratio is the mean of theirs.

use std::process::Command;
use std::time::Duration;

use testkit::library::Result;

use crate::external::{Peer, built_by, in_repository};
use crate::measure::{Pair, Subject, rounds};
use crate::peers::WORKLOADS;
use crate::{Elsewhere, Row, Target, keys};

pub const TARGETS: &[&str] = &["mask", "keys", "cipher"];

macro_rules! rows {
    ($($name:literal => $prepare:ident($($argument:expr),*);)*) => {
        &[$(Row {
            name: $name,
            baseline: "without the pass",
            prepare: |on| $prepare(on, $name, $($argument),*),
        }),*]
    };
}

pub const ROWS: &[Row] = rows! {
    "mask-writes" => masking("mask-writes", &[]);
    "mask-reads" => masking("mask-reads", &[]);
    "mask-both" => masking("mask", &[]);
    "switch-calls" => switching("calls");
    "switch-indirect" => switching("indirect");
    "switch-syscalls" => switching("syscalls");
    "shadow-stack" => masking("mask-writes", &["-mllvm", "-cofferdam-shadow-stack"]);
    "safe-stack" => masking("mask-writes", &["-fsanitize=safe-stack", "-fno-sanitize-link-runtime"]);
};

fn masking(target: &Target, row: &str, technique: &str, flags: &[&str]) -> Result<Pair> {
    if target.engine != "mask" {
        return Err(Elsewhere.into());
    }
    Ok(both(row, technique, flags)?.in_rounds(40, 1))
}

fn switching(target: &Target, row: &str, points: &str) -> Result<Pair> {
    let technique = target.engine;
    if technique == "mask" {
        return Err(Elsewhere.into());
    }
    let flags = ["-mllvm", &format!("-cofferdam-switch-at={points}")];
    // Without protection keys, a switch takes system calls, and a round takes seconds.
    let count = if keys::are_present() || points == "syscalls" { 40 } else { 4 };
    Ok(both(&format!("{technique}-{row}"), technique, &flags)?.in_rounds(count, 1))
}

fn both(name: &str, technique: &str, flags: &[&str]) -> Result<Pair> {
    let technique = ["-mllvm", &format!("-cofferdam-technique={technique}")];
    Ok(Pair::new(workloads(name, &[&technique, flags].concat())?, workloads("plain", &[])?))
}

fn workloads(name: &str, flags: &[&str]) -> Result<Box<dyn Subject>> {
    let script = in_repository("crates/cofferdam-bench/peers/build-safe-regions");
    let built = built_by(Command::new(script).arg(name).args(flags))?;
    let mut programs = Vec::new();
    for workload in WORKLOADS {
        let (program, what) = (built.join(workload.module), workload.what.to_string());
        let input = program.with_extension(format!("{what}.input"));
        std::fs::write(&input, (workload.input)())?;
        programs.push(Peer::start(Command::new(program).arg(input).arg(what))?);
    }
    Ok(rounds(programs, |programs, count| mean(programs, count), |_, digests| Ok(digests.into())))
}

fn mean(programs: &mut [Peer], count: u64) -> Result<(Duration, String)> {
    let (mut logs, mut digests) = (0.0, String::new());
    for program in programs.iter_mut() {
        let (time, digest) = program.ask(count)?;
        logs += time.as_secs_f64().ln();
        digests += &digest;
    }
    Ok((Duration::from_secs_f64((logs / programs.len() as f64).exp()), digests))
}
