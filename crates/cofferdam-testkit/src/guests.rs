//! Building the guests in `guests/`, and loading them on the engine under test.

use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use cofferdam::{Checkpoint, Domain, Engine, Error, ErrorKind, Image, Policy, Result};

/// The engine under test. `scripts/test` runs the suite once for each.
pub fn engine() -> Engine {
    match std::env::var("COFFERDAM_TEST_ENGINE") {
        Ok(name) => name.parse().unwrap(),
        Err(_) if cfg!(target_arch = "x86_64") => Engine::Translate,
        Err(_) => Engine::Process,
    }
}

/// The default policy, on the engine under test.
pub fn policy() -> Policy {
    Policy::new().engine(engine())
}

pub fn open(library: impl AsRef<std::ffi::OsStr>) -> Image {
    Image::open_with(library, &policy()).unwrap()
}

/// A clone of `checkpoint`. The keys engine must refuse, and then the result is `None`.
#[track_caller]
pub fn clone_of(checkpoint: &Checkpoint) -> Option<Domain> {
    if engine() != Engine::Keys {
        return Some(checkpoint.spawn().unwrap());
    }
    fails(checkpoint.spawn(), ErrorKind::Unsupported, "cannot clone a checkpoint");
    None
}

/// Expects an error of this kind, whose first line has these words.
#[track_caller]
pub fn fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error:#}");
    assert!(error.to_string().contains(words), "no {words:?} in: {error:#}");
    error
}

/// An address as it is in every domain of an image. Under keys, each has a slot of its own.
pub fn in_slot(address: u64) -> u32 {
    address as u32
}

/// The path of a file in `guests/`. An absolute path stays as it is.
pub fn guest_source(source: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("guests").join(source)
}

/// Builds a guest as a shared library. `flags` come last, so they can name other libraries.
pub fn guest_library(source: &str, flags: &[&str]) -> PathBuf {
    compile(source, &[&["-shared", "-fPIC"], flags].concat())
}

/// Builds a guest, unless the same source, headers and flags have been built before.
pub fn compile(source: &str, flags: &[&str]) -> PathBuf {
    let path = guest_source(source);
    let neighbours = path.with_file_name("").read_dir().unwrap().map(|file| file.unwrap().path());
    let headers = neighbours.filter(|file| file.extension() == Some("h".as_ref()));
    let mut hasher = DefaultHasher::new();
    flags.hash(&mut hasher);
    headers.chain([path.clone()]).for_each(|file| std::fs::read(file).unwrap().hash(&mut hasher));
    let directory =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{:016x}", hasher.finish()));
    let suffix = if flags.contains(&"-shared") { "so" } else { "" };
    let output = directory.join(path.file_name().unwrap()).with_extension(suffix);
    if !output.exists() {
        std::fs::create_dir_all(&directory).unwrap();
        // Tests run at the same time, so the file gets its name only when it is whole.
        let workspace = tempfile::tempdir_in(&directory).unwrap();
        let partial = workspace.path().join("output");
        let mut compiler = Command::new(if source.ends_with(".cpp") { "c++" } else { "cc" });
        compiler.args(["-O2", "-Wall", "-Wextra", "-Werror", "-o"]).arg(&partial).arg(&path);
        crate::succeed(compiler.args(flags));
        // Linking fails if another test has got there first, and leaves its file in place.
        let _ = std::fs::hard_link(&partial, &output);
    }
    output
}
