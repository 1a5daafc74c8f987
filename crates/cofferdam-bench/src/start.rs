//! Starting up: a program's first and later runs under `cofferdam run`, from `execve` to exit.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use testkit::library::Result;

use crate::external::in_repository;
use crate::measure::{Pair, Subject, rounds};
use crate::{Row, Target, cold};

const PYTHON: &[&str] = &["/usr/bin/python3", "-c", "pass"];
const PERL: &[&str] = &["/usr/bin/perl", "-e", "0"];
const GZIP: &[&str] = &["/usr/bin/gzip", "--version"];

/// Python looks here as it starts, and many machines have added to them.
const LOCAL_PACKAGES: [&str; 2] = ["/usr/local/lib", "/usr/lib/python3/dist-packages"];

const BASELINE: &str = "native process";

pub const ROWS: &[Row] = &[
    Row { name: "python3-first", baseline: BASELINE, prepare: |on| run(on, PYTHON, Disk::Cold) },
    Row { name: "python3-later", baseline: BASELINE, prepare: |on| run(on, PYTHON, Disk::Warm) },
    Row { name: "perl-first", baseline: BASELINE, prepare: |on| run(on, PERL, Disk::Cold) },
    Row { name: "perl-later", baseline: BASELINE, prepare: |on| run(on, PERL, Disk::Warm) },
    Row { name: "gzip-first", baseline: BASELINE, prepare: |on| run(on, GZIP, Disk::Cold) },
    Row { name: "gzip-later", baseline: BASELINE, prepare: |on| run(on, GZIP, Disk::Warm) },
    Row { name: "cold-open-first", baseline: BASELINE, prepare: |on| cold::open(on, Disk::Cold) },
    Row { name: "cold-open-later", baseline: BASELINE, prepare: |on| cold::open(on, Disk::Warm) },
];

/// The state of the cache on disk at the start of each run.
#[derive(Clone, Copy, PartialEq)]
pub enum Disk {
    Off,
    /// Empty, so that the run pays for filling it.
    Cold,
    /// As the earlier runs have left it.
    Warm,
}

/// The subject that runs `command` once for each operation, with a cache of its own.
pub fn subject(
    mut command: Command,
    disk: Disk,
    input: impl Fn() -> Result<Stdio> + 'static,
) -> Result<Box<dyn Subject>> {
    // A cache lies on a disk, and `/tmp` may be in memory.
    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let cache = home.path().join("cache");
    command.env("COFFERDAM_CACHE", if disk == Disk::Off { "off".as_ref() } else { &*cache });
    let round = move |_: &mut tempfile::TempDir, count| {
        let (mut total, mut printed) = (Default::default(), Vec::new());
        for _ in 0..count {
            if disk == Disk::Cold && cache.exists() {
                std::fs::remove_dir_all(&cache)?;
            }
            command.stdin(input()?);
            let start = Instant::now();
            let output = command.output()?;
            total += start.elapsed();
            if !output.status.success() {
                let said = String::from_utf8_lossy(&output.stderr);
                return Err(format!("the child ended with {}: {said}", output.status).into());
            }
            printed = [&b"printed: "[..], &output.stdout].concat();
        }
        Ok((total, printed))
    };
    Ok(rounds(home, round, |_, printed| Ok(printed)))
}

fn run(target: &Target, words: &[&str], disk: Disk) -> Result<Pair> {
    let (mut ours, mut native) = (Command::new(cofferdam()?), Command::new(words[0]));
    ours.env_clear().args(["run", "--engine", target.engine]);
    for path in LOCAL_PACKAGES.iter().filter(|path| words == PYTHON && Path::new(path).exists()) {
        ours.args(["--read", path]);
    }
    ours.args(words);
    native.env_clear().args(&words[1..]);
    let nothing = || Ok(Stdio::null());
    Ok(Pair::new(subject(ours, disk, nothing)?, subject(native, Disk::Off, nothing)?))
}

/// Builds the command, which goes into the directory above this program's.
fn cofferdam() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--release", "--package", "cofferdam-cli"]);
    if !cargo.current_dir(in_repository("")).status()?.success() {
        return Err(format!("{cargo:?} has failed").into());
    }
    Ok(std::env::current_exe()?.with_file_name("../cofferdam"))
}
