//! The Python package, beside ctypes, a pool of processes and `fork`. The calls are in
//! `hosts/calls.py` and `hosts/isolate.py`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use testkit::library::Result;

use crate::external::{built_by, in_repository, subject};
use crate::measure::{Pair, Subject};
use crate::{Row, Target};

/// A row of `hosts/isolate.py`: its name, the job, how we run that, and how the baseline does.
macro_rules! isolate {
    ($name:literal, $job:literal, $ours:literal, $baseline:literal) => {
        Row { name: $name, baseline: $baseline, prepare: |on| jobs(on, $job, $ours, $baseline) }
    };
}

pub const ROWS: &[Row] = &[
    Row { name: "small-call", baseline: "ctypes", prepare: |on| both(on, "number", "ctypes") },
    Row { name: "call-with-bytes", baseline: "ctypes", prepare: |on| both(on, "bytes", "ctypes") },
    Row {
        name: "call-with-buffer",
        baseline: "ctypes",
        prepare: |on| both(on, "buffer", "ctypes"),
    },
    Row {
        name: "small-call-beside-pool",
        baseline: "ProcessPoolExecutor",
        prepare: |on| both(on, "number", "pool"),
    },
    isolate!("isolate-empty-persistent", "empty", "persistent", "pool"),
    isolate!("isolate-empty-persistent-beside-fork", "empty", "persistent", "fork"),
    isolate!("isolate-empty", "empty", "transient", "pool"),
    isolate!("isolate-empty-beside-fork", "empty", "transient", "fork"),
    isolate!("isolate-small-png", "small-png", "transient", "pool"),
    isolate!("isolate-small-png-beside-fork", "small-png", "transient", "fork"),
    isolate!("isolate-thumbnail", "thumbnail", "transient", "native"),
    isolate!("isolate-thumbnail-beside-persistent", "thumbnail", "transient", "persistent"),
    isolate!("isolate-thumbnail-beside-pool", "thumbnail", "transient", "pool"),
    isolate!("isolate-thumbnail-beside-fork", "thumbnail", "transient", "fork"),
    isolate!("isolate-16mib-bytes", "bytes", "transient", "memcpy"),
    isolate!("isolate-16mib-bytes-persistent", "bytes", "persistent", "memcpy"),
    isolate!("isolate-16mib-bytes-beside-pool", "bytes", "transient", "pool"),
    isolate!("isolate-16mib-bytes-beside-fork", "bytes", "transient", "fork"),
    isolate!("isolate-16mib-array", "array", "transient", "memcpy"),
    isolate!("isolate-16mib-array-persistent", "array", "persistent", "memcpy"),
    isolate!("isolate-16mib-array-beside-pool", "array", "transient", "pool"),
    isolate!("isolate-16mib-array-beside-fork", "array", "transient", "fork"),
    isolate!("isolate-first-call", "first-call", "transient", "native"),
    isolate!("isolate-first-call-beside-pool", "first-call", "transient", "pool"),
    isolate!("isolate-first-call-beside-fork", "first-call", "transient", "fork"),
];

fn both(target: &Target, call: &str, baseline: &str) -> Result<Pair> {
    Ok(Pair::new(host("calls.py", &[call, target.engine])?, host("calls.py", &[call, baseline])?))
}

fn jobs(target: &Target, job: &str, ours: &str, baseline: &str) -> Result<Pair> {
    let start = |way| host("isolate.py", &[job, way, target.engine]);
    let pair = Pair::new(start(ours)?, start(baseline)?);
    Ok(if job == "first-call" { pair.in_rounds(8, 1) } else { pair })
}

fn host(script: &str, args: &[&str]) -> Result<Box<dyn Subject>> {
    static PYTHON: OnceLock<PathBuf> = OnceLock::new();
    if PYTHON.get().is_none() {
        let mut script = Command::new(in_repository("scripts/test-python"));
        _ = PYTHON.set(built_by(script.arg("--install").env("PROFILE", "wheel"))?);
    }
    let script = in_repository("crates/cofferdam-bench/hosts").join(script);
    subject(Command::new(PYTHON.wait()).arg(script).args(args))
}
