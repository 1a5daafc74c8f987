//! Whole programs, from start to exit, in a domain and as a child process.
//!
//! Every run starts afresh, so loading and translating count. The rows that end in `-started` leave
//! them out: the interpreter runs its script twice, and times the second run itself.

use std::fs::File;
use std::io::{Read, Seek};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cofferdam::{Policy, Program};
use testkit::library::{Library, Place, Result};

use crate::measure::{Pair, Subject, number, repeat, rounds};
use crate::{Row, Target, guests};

/// By path, because `PATH` may lead to a version manager's wrapper.
const PYTHON: &str = "/usr/bin/python3";

const LUAJIT_SCRIPT: &str =
    concat!("SCALE = 150 print((function()\n", include_str!("../guests/mix.lua"), "end)())");

pub const ROWS: &[Row] = &[
    Row {
        name: "python3-start",
        baseline: "native",
        prepare: |on| both(on, PYTHON, ["-c", "pass"]),
    },
    Row {
        name: "perl",
        baseline: "native",
        prepare: |on| both(on, "/usr/bin/perl", ["-e", include_str!("../guests/mix.pl")]),
    },
    Row {
        name: "python3",
        baseline: "native",
        prepare: |on| both(on, PYTHON, ["-c", include_str!("../guests/mix.py")]),
    },
    Row {
        name: "luajit",
        baseline: "native",
        prepare: |on| both(on, "/usr/bin/luajit", ["-e", LUAJIT_SCRIPT]),
    },
    Row {
        name: "luajit-growing",
        baseline: "native",
        prepare: |on| both(on, "/usr/bin/luajit", ["-e", include_str!("../guests/traces.lua")]),
    },
    Row {
        name: "perl-started",
        baseline: "native",
        prepare: |on| both(on, "/usr/bin/perl", ["-e", PERL_TWICE]),
    },
    Row {
        name: "python3-started",
        baseline: "native",
        prepare: |on| both(on, PYTHON, ["-c", PYTHON_TWICE]),
    },
    Row {
        name: "luajit-started",
        baseline: "native",
        prepare: |on| both(on, "/usr/bin/luajit", ["-e", LUAJIT_TWICE]),
    },
    Row {
        name: "shell-loop",
        baseline: "native",
        prepare: |on| both(on, "/bin/sh", ["-c", SHELL_LOOP]),
    },
    Row { name: "fork", baseline: "native", prepare: |on| both(on, "/bin/sh", ["-c", FORK_LOOP]) },
    Row { name: "zstd-two-threads", baseline: "native", prepare: zstd_on_two_threads },
    Row { name: "openmp", baseline: "native", prepare: openmp },
];

const SHELL_LOOP: &str = "i=0; while [ $i -lt 500 ]; do /bin/true; i=$((i + 1)); done";
const FORK_LOOP: &str = "i=0; while [ $i -lt 2000 ]; do (:); i=$((i + 1)); done";

const PERL_TWICE: &str = concat!(
    "use Time::HiRes 'time'; for (1, 2) { $start = time; eval <<'END'; die $@ if $@ }\n",
    include_str!("../guests/mix.pl"),
    "END\nprint 'took ', time - $start;"
);
const PYTHON_TWICE: &str = concat!(
    "import time\nfor _ in 1, 2: start = time.perf_counter(); exec(r'''",
    include_str!("../guests/mix.py"),
    "''', {})\nprint('took', time.perf_counter() - start)"
);
const LUAJIT_TWICE: &str = concat!(
    "SCALE = 150 local start for _ = 1, 2 do start = os.clock() print((function()\n",
    include_str!("../guests/mix.lua"),
    "end)()) end print('took ' .. os.clock() - start)"
);

/// Compresses some 40 MB of programs.
fn zstd_on_two_threads(target: &Target) -> Result<Pair> {
    let input = tempfile::NamedTempFile::new()?.into_temp_path();
    std::fs::write(&input, std::fs::read(PYTHON)?.repeat(6))?;
    let policy = target.policy.clone().read(&*input);
    let args = ["-T2", "-6", "-qc", input.to_str().ok_or("the temporary folder has an odd name")?];
    let args = args.map(String::from);
    compare(policy, "/usr/bin/zstd", args, input)
}

/// A library with 400 parallel loops in each call, of about 0.2 ms each.
fn openmp(target: &Target) -> Result<Pair> {
    let file = guests::build("openmp", &["-fopenmp"]);
    let side = |place| -> Result<_> {
        let step = |library: &mut Library| library.call("spread_heat", &[400]);
        Ok(repeat(Library::open(&file, place)?, step, number))
    };
    let policy = target.policy.clone().cpus(2);
    Ok(Pair::new(side(Place::Domain(&policy))?, side(Place::Native)?).in_rounds(15, 1))
}

fn both(target: &Target, program: &'static str, args: [&'static str; 2]) -> Result<Pair> {
    compare(target.policy.clone(), program, args.map(String::from), ())
}

/// `input` is kept for as long as the pair is.
fn compare<const N: usize>(
    policy: Policy,
    program: &'static str,
    args: [String; N],
    input: impl Sized + 'static,
) -> Result<Pair> {
    let (policy, theirs) = (policy.read("/usr"), args.clone());
    let ours = subject(move |stdout| {
        let _kept = &input;
        Ok(Program::new(program).args(&theirs).run(&policy.clone().descriptor(1, stdout))?.status)
    })?;
    let native = subject(move |stdout| {
        let mut command = Command::new(program);
        let status =
            command.args(&args).env_clear().stdin(Stdio::null()).stdout(stdout).status()?;
        Ok(status.code().ok_or_else(|| format!("{program} ended with {status}"))?)
    })?;
    Ok(Pair::new(ours, native).in_rounds(9, 1))
}

/// `run` takes the file for standard output, and returns the exit status.
fn subject(run: impl Fn(File) -> Result<i32> + 'static) -> Result<Box<dyn Subject>> {
    let round = move |stdout: &mut File, _| {
        stdout.set_len(0)?;
        stdout.rewind()?;
        let start = Instant::now();
        let (status, elapsed) = (run(stdout.try_clone()?)?, start.elapsed());
        let mut printed = Vec::new();
        stdout.rewind()?;
        stdout.read_to_end(&mut printed)?;
        let output =
            format!("exited with {status} after printing: {}", String::from_utf8_lossy(&printed));
        match output.rsplit_once("took ") {
            _ if status != 0 => Err(output.into()),
            Some((rest, seconds)) => {
                Ok((Duration::from_secs_f64(seconds.trim().parse()?), rest.into()))
            }
            None => Ok((elapsed, output)),
        }
    };
    Ok(rounds(tempfile::tempfile()?, round, |_, output: String| Ok(output.into())))
}
