//! Running compilers and other commands, and finding the manual's samples.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// The code blocks in `language` on a page of `docs/`. There must be at least one.
#[track_caller]
pub fn samples(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let fence = format!("```{language}\n");
    let blocks = text.split(&fence).skip(1).map(|rest| rest.split_once("```").unwrap().0.into());
    let blocks: Vec<_> = blocks.collect();
    assert!(!blocks.is_empty(), "{page} has no sample in {language}");
    blocks
}

/// Runs a command that must succeed, and returns its standard output.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let [stdout, stderr] =
        [stdout, stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(status.success(), "{command:?}: {status}\n{stdout:.6000}{stderr:.6000}");
    stdout
}

/// `rustc`, set to link the newest `cofferdam` that Cargo has built, and to deny warnings.
pub fn rustc() -> Command {
    let dependencies = std::env::current_exe().unwrap().with_file_name("");
    let files = dependencies.read_dir().unwrap().flatten().filter(|file| {
        let name = file.file_name().into_string().unwrap();
        name.starts_with("libcofferdam-") && name.ends_with(".rlib")
    });
    let newest = files.max_by_key(|file| file.metadata().unwrap().modified().unwrap()).unwrap();
    let mut rustc = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.arg(format!("--extern=cofferdam={}", newest.path().display()));
    rustc.args(["-Dwarnings", "-L"]).arg(dependencies);
    rustc
}
