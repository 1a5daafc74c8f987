//! Running commands in a domain and natively, each in a directory of its own.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

pub const COFFERDAM: &str = env!("CARGO_BIN_EXE_cofferdam");
pub const PYTHON: &str = "/usr/bin/python3";
pub const PATH: &str = "/usr/bin:/bin";

/// What a command did, with a status as a shell would give it.
#[derive(Debug, PartialEq)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        // One character a byte, so that binary output is compared exactly.
        let text = |bytes: Vec<u8>| bytes.into_iter().map(char::from).collect();
        let status = output.status.code().or(output.status.signal().map(|signal| 128 + signal));
        Self { status: status.unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    #[track_caller]
    pub fn prints(&self, stdout: &str) {
        assert_eq!((self.status, &*self.stdout, &*self.stderr), (0, stdout, ""));
    }

    #[track_caller]
    pub fn fails(&self, status: i32, complaint: &str) {
        assert!(self.status == status && self.stderr.contains(complaint), "{self:#?}");
    }
}

/// The arguments of `cofferdam run`. `flags` are split at spaces.
pub fn arguments(flags: &str, command: &[&str]) -> Vec<String> {
    let engine = testkit::engine();
    let against_hangs = if flags.contains("--timeout") { "" } else { "--timeout 5m" };
    let own = format!("run --engine {engine} {against_hangs} {flags} --");
    own.split_whitespace().chain(command.iter().copied()).map(Into::into).collect()
}

/// A working directory.
pub struct Place(tempfile::TempDir);

impl Place {
    pub fn new() -> Self {
        // The system's own temporary directory may forbid running programs.
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn at(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        fs::write(self.at(name), contents).unwrap();
        self
    }

    pub fn executable(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        // If we wrote it ourselves, another test's child could still hold it open for writing.
        let place = self.file(".draft", contents);
        place.native(&["install", "-D", ".draft", name]).prints("");
        place
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.0.path()).env_clear().env("PATH", PATH).stdin(Stdio::null());
        command
    }

    pub fn confined(&self, flags: &str, command: &[&str]) -> Command {
        let mut cofferdam = self.command(COFFERDAM);
        cofferdam.args(arguments(flags, command));
        cofferdam
    }

    pub fn run(&self, flags: &str, command: &[&str]) -> Ran {
        finish(&mut self.confined(flags, command))
    }

    pub fn native(&self, command: &[&str]) -> Ran {
        finish(self.command(command[0]).args(&command[1..]))
    }

    /// Checks that a command succeeds natively, and does just the same in a domain.
    #[track_caller]
    pub fn agrees(&self, flags: &str, command: &[&str]) {
        let native = self.native(command);
        assert!(native.status == 0 && !native.stdout.is_empty(), "{command:?}: {native:#?}");
        assert_eq!(self.run(&format!("--env PATH {flags}"), command), native, "{command:?}");
    }
}

pub fn run(flags: &str, command: &[&str]) -> Ran {
    Place::new().run(flags, command)
}

pub fn finish(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

/// Starts a command with pipes for its streams, and waits until it has printed `ready`.
pub fn start(command: &mut Command) -> Child {
    let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    assert_eq!(next_line(&mut child), "ready\n");
    child
}

pub fn next_line(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line
}

/// Waits for a child without closing its input.
pub fn wait(mut child: Child) -> Ran {
    let _input = child.stdin.take();
    child.wait_with_output().unwrap().into()
}

/// Builds a program from the testkit's `guests/programs`.
pub fn build(source: &str, flags: &[&str]) -> String {
    testkit::compile(&format!("programs/{source}"), flags).into_os_string().into_string().unwrap()
}
