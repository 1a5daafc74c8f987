//! Sandboxes that recompile. Each runs the same source as a native build, which `peers/build` makes.
//!
//! A module has two functions: `input(length)` gives room for its input, and `run(what)` a digest.

use std::path::PathBuf;
use std::process::Command;

use testkit::input;
use testkit::library::{Place, Result};

use crate::external::{self, built_by, in_repository};
use crate::libraries::{open, sql_script};
use crate::measure::{Pair, Subject, repeat};
use crate::{Row, Target};

pub const TARGETS: &[&str] = &["translate", "wasm2c", "wasmtime"];

/// A module, the argument of its `run`, and its input.
pub struct Workload {
    pub module: &'static str,
    pub what: u64,
    pub input: fn() -> Vec<u8>,
}

macro_rules! workloads {
    ($($name:literal => $module:literal, $what:literal, $input:expr;)*) => {
        pub const WORKLOADS: &[Workload] =
            &[$(Workload { module: $module, what: $what, input: || Vec::from($input) }),*];

        pub const ROWS: &[Row] = &[$(Row {
            name: $name,
            baseline: "native",
            prepare: |on| both(on, $module, $what, $input.as_ref()),
        }),*];
    };
}

workloads! {
    "deflate" => "zlib", 0, input::mixed();
    "inflate" => "zlib", 1, input::mixed();
    "zstd-compress" => "zstd", 0, input::mixed();
    "zstd-decompress" => "zstd", 1, input::mixed();
    "expat" => "expat", 0, input::xml();
    "sqlite" => "sqlite", 0, sql_script();
    "lua" => "lua", 0, include_str!("../guests/mix.lua");
}

fn both(target: &Target, module: &str, what: u64, input: &[u8]) -> Result<Pair> {
    let built =
        built_by(Command::new(in_repository("crates/cofferdam-bench/peers/build")).arg(module))?;
    let native = built.join(format!("{module}.so"));
    let ours = match target.engine {
        "wasm2c" => library(built.join(format!("{module}-wasm2c.so")), Place::Native, what, input)?,
        "wasmtime" => {
            let file = built.join(format!("{module}.input"));
            std::fs::write(&file, input)?;
            let mut python = Command::new(built.join("python/bin/python"));
            python.arg(in_repository("crates/cofferdam-bench/peers/in_wasmtime.py"));
            let module = built.join(format!("{module}.wasm"));
            external::subject(python.arg(module).arg(file).arg(what.to_string()))?
        }
        _ => library(native.clone(), Place::Domain(&target.policy), what, input)?,
    };
    Ok(Pair::new(ours, library(native, Place::Native, what, input)?).pinned(target))
}

fn library(path: PathBuf, place: Place, what: u64, input: &[u8]) -> Result<Box<dyn Subject>> {
    let mut library = open(path, place)?;
    let room = library.create("input", &[input.len() as u64])?;
    library.write(room, input)?;
    Ok(repeat(
        library,
        move |it| it.status("run", &[what]),
        |_, digest| match digest {
            0 => Err("the workload has failed".into()),
            _ => Ok(digest.to_string().into()),
        },
    ))
}
