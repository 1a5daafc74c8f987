//! A call and its rollback at real sizes, beside two other ways of giving each call a clean state.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use cofferdam::{Domain, Image};
use testkit::library::{Library, Place, Result};

use crate::external::{built_by, in_repository};
use crate::guests::{self, Unary};
use crate::measure::{Pair, Subject, number, repeat};
use crate::{Elsewhere, Row, Target};

pub const TARGETS: &[&str] = &["translate", "keys", "process", "fork", "wasmtime"];

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

macro_rules! rows {
    ($($name:literal => $function:literal, $sizes:expr;)*) => {
        &[
            $(Row {
                name: $name,
                baseline: "call and memcpy",
                prepare: |on| pages(on, $function, $sizes.into()),
            },)*
            Row { name: "libxml2", baseline: "native", prepare: |on| xml(on, true) },
            Row { name: "libxml2-by-dlopen", baseline: "native", prepare: |on| xml(on, false) },
        ]
    };
}

pub const ROWS: &[Row] = rows! {
    "empty" => "write_pages", [0];
    "write-512kib" => "write_pages", [512 * KIB];
    "write-1100kib" => "write_pages", [1100 * KIB];
    "write-4mib" => "write_pages", [4 * MIB];
    "write-32mib" => "write_pages", [32 * MIB];
    "malloc-256kib" => "allocate", [256 * KIB];
    "malloc-8mib" => "allocate", [8 * MIB];
    "write-32mib-and-64kib" => "write_pages", [32 * MIB, 64 * KIB];
    "malloc-32mib-and-64kib" => "allocate", [32 * MIB, 64 * KIB];
    "write-32mib-and-999-of-64kib" => "write_pages", [vec![32 * MIB], vec![64 * KIB; 999]].concat();
};

/// Makes one call, from a clean state.
type Job = Box<dyn FnMut(u64) -> Result<u64>>;

/// One operation calls `function` with each of `sizes` in turn.
fn pages(target: &Target, function: &'static str, sizes: Vec<u64>) -> Result<Pair> {
    let path = guests::build("rollback", &[]);
    let ours = match target.engine {
        "wasmtime" => in_wasmtime(function, sizes[0])?,
        _ => isolated(target, &path, function, None)?,
    };
    let mut native = Library::open(path, Place::Native)?;
    let baseline =
        move |bytes| Ok(native.call(function, &[bytes])? + native.call("copy_back", &[bytes])?);
    Ok(Pair::new(in_turn(ours, sizes.clone()), in_turn(Box::new(baseline), sizes)))
}

fn xml(target: &Target, is_linked: bool) -> Result<Pair> {
    const SET_UP: (&str, u64) = ("make_document", 20_000);
    if target.engine == "wasmtime" {
        return Err(Elsewhere.into());
    }
    let flags: &[&str] = if is_linked { &["-Wl,--no-as-needed", "-lxml2"] } else { &[] };
    let path: PathBuf = guests::build("parse_xml", flags);
    let ours = isolated(target, &path, "parse", Some(SET_UP))?;
    let mut native = Library::open(path, Place::Native)?;
    native.call(SET_UP.0, &[SET_UP.1])?;
    let baseline = move |unused| native.call("parse", &[unused]);
    Ok(Pair::new(in_turn(ours, vec![0]), in_turn(Box::new(baseline), vec![0])))
}

fn in_turn(job: Job, arguments: Vec<u64>) -> Box<dyn Subject> {
    repeat(job, move |job| arguments.iter().map(|&argument| job(argument)).sum(), number)
}

/// In a domain, or in a forked child. `set_up` is a call that comes before the clean state.
fn isolated(
    target: &Target,
    path: &Path,
    function: &'static str,
    set_up: Option<(&'static str, u64)>,
) -> Result<Job> {
    if target.engine == "fork" {
        return forking(path, function, set_up);
    }
    let image = Image::open_with(path, &target.policy)?;
    let (mut domain, function): (Domain, _) = (image.spawn()?, image.function::<Unary>(function)?);
    if let Some((name, argument)) = set_up {
        domain.call(&image.function::<Unary>(name)?, (argument,))?;
        domain.checkpoint()?;
    }
    Ok(Box::new(move |argument| {
        let result = domain.call(&function, (argument,))?;
        domain.rollback()?;
        Ok(result)
    }))
}

pub const FLAG: &str = "--fork-server";

/// The process that forks is a small one of its own, which is the best case for `fork`.
fn forking(path: &Path, function: &str, set_up: Option<(&str, u64)>) -> Result<Job> {
    let (name, argument) = set_up.unwrap_or((function, 0));
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(FLAG).arg(path).args([function, name, &argument.to_string()]);
    let mut server = crate::external::Peer::start(&mut command)?;
    Ok(Box::new(move |argument| Ok(server.ask(argument)?.1.parse()?)))
}

/// Answers each line of its input, which is an argument, from a new child.
pub fn fork_server(path: &str, function: &str, set_up: &str, argument: &str) -> Result<()> {
    let mut library = Library::open(path, Place::Native)?;
    library.call(String::from(set_up).leak(), &[argument.parse()?])?;
    let function: &'static str = String::from(function).leak();
    library.function(function)?;
    for line in std::io::stdin().lines() {
        let (argument, (mut reader, mut writer)) = (line?.parse()?, std::io::pipe()?);
        let Some(child) = testkit::child::fork() else {
            testkit::child::finish(|| {
                write!(writer, "{}", library.call(function, &[argument]).unwrap()).unwrap()
            })
        };
        drop(writer);
        let mut result = String::new();
        reader.read_to_string(&mut result)?;
        // SAFETY: the status is not asked for.
        unsafe { libc::waitpid(child.id(), std::ptr::null_mut(), 0) };
        println!("0 {result}");
    }
    Ok(())
}

fn in_wasmtime(function: &str, bytes: u64) -> Result<Job> {
    let static_bytes = if function == "allocate" { 0 } else { bytes }.max(4 * KIB);
    let mut script = Command::new(in_repository("crates/cofferdam-bench/peers/build-rollback"));
    let built = built_by(script.args([function, &static_bytes.to_string()]))?;
    let module = std::fs::read(built.join("job.wasm"))?;
    let mut pool = Library::open(built.join("pool.so"), Place::Native)?;
    // All that the job writes stays resident, which is the best case for Wasmtime.
    pool.create("load", &[module.as_ptr() as u64, module.len() as u64, bytes + 256 * KIB])?;
    Ok(Box::new(move |argument| pool.call("run", &[argument])))
}
