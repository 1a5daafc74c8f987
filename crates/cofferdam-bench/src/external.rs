//! Subjects that are other programs, and the scripts that build them.
//!
//! A subject reads a count from a line of its input, does its operation that often, and answers with
//! a line: the nanoseconds that it took, a space, and its output. It ends when its input does.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use testkit::library::Result;

use crate::measure::{Subject, rounds};

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Runs a script that builds something, and returns the path that it prints.
pub fn built_by(script: &mut Command) -> Result<PathBuf> {
    let output = script.stderr(Stdio::inherit()).output()?;
    match output.status.success() {
        true => Ok(String::from_utf8(output.stdout)?.trim_end().into()),
        false => Err(format!("{script:?} has failed").into()),
    }
}

pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Peer {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, answers })
    }

    pub fn ask(&mut self, count: u64) -> Result<(Duration, String)> {
        writeln!(self.child.stdin.as_ref().expect("it is piped"), "{count}")?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let (nanoseconds, output) = line.split_once(' ').ok_or("the program has ended")?;
        Ok((Duration::from_nanos(nanoseconds.parse()?), output.trim_end().into()))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}

pub fn subject(command: &mut Command) -> Result<Box<dyn Subject>> {
    Ok(rounds(Peer::start(command)?, Peer::ask, |_, output| Ok(output.into())))
}
