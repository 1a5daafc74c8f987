//! The Python package, beside ctypes and a pool of processes. The calls are in `hosts/calls.py`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use testkit::library::Result;

use crate::external::{built_by, in_repository, subject};
use crate::measure::Pair;
use crate::{Row, Target};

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
];

fn both(target: &Target, call: &str, baseline: &str) -> Result<Pair> {
    static PYTHON: OnceLock<PathBuf> = OnceLock::new();
    if PYTHON.get().is_none() {
        let mut script = Command::new(in_repository("scripts/test-python"));
        _ = PYTHON.set(built_by(script.arg("--install").env("PROFILE", "wheel"))?);
    }
    let script = in_repository("crates/cofferdam-bench/hosts/calls.py");
    let start = |through| subject(Command::new(PYTHON.wait()).arg(&script).args([call, through]));
    Ok(Pair::new(start(target.engine)?, start(baseline)?))
}
