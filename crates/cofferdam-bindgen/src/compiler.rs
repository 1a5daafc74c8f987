//! Running the C compiler on the header.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, Output};

use crate::Error;

/// What the compiler's messages call the lines that follow the header.
const QUESTIONS: &str = "<questions>";

/// The file name that compilers report for the line that includes the header.
pub const TOP: &str = "<top>";

const MAX_MESSAGE_LINES: usize = 20;

pub struct Compiler {
    command: Vec<OsString>,
    /// The header's name, with its quotes or brackets.
    pub include: String,
    directory: tempfile::TempDir,
}

/// The variables that can name the compiler, in order. Cargo tells a build script its `TARGET`.
pub fn variables() -> impl Iterator<Item = String> {
    let for_target = std::env::var("TARGET").map(|name| format!("CC_{}", name.replace('-', "_")));
    for_target.into_iter().chain(["CC".into()])
}

impl Compiler {
    pub fn new(header: &Path, flags: &[OsString]) -> Result<Self, Error> {
        let name = header.to_str().filter(|name| !name.contains(['"', '>', '\n', '\r']));
        let name = name.ok_or_else(|| Error::new(format!("C cannot include {header:?}")))?;
        let include = if header.is_file() { format!("\"{name}\"") } else { format!("<{name}>") };

        let chosen = variables().filter_map(|name| std::env::var(name).ok());
        let chosen = chosen.into_iter().find(|words| !words.trim().is_empty());
        let mut command: Vec<_> =
            chosen.as_deref().unwrap_or("cc").split_whitespace().map(OsString::from).collect();
        command.extend_from_slice(flags);
        let directory = tempfile::tempdir().map_err(no_scratch)?;
        Ok(Self { command, include, directory })
    }

    /// The header's text, with its definitions, its includes, and the file that each part is from.
    pub fn preprocess(&self) -> Result<String, Error> {
        self.succeed(self.run(&["-fsyntax-only"], "")?)?;
        self.succeed(self.run(&["-E", "-dD", "-dI"], "")?)
    }

    /// Which of these lines, from 0, the compiler refuses. Some may show only once others are gone.
    pub fn refused(&self, lines: &str) -> Result<Vec<usize>, Error> {
        let output = self.run(&["-fsyntax-only"], lines)?;
        let messages = String::from_utf8_lossy(&output.stderr);
        let number = |message: &str| {
            let digits = message.strip_prefix(QUESTIONS)?.split(':').nth(1)?;
            digits.parse::<usize>().ok()?.checked_sub(1)
        };
        let refused: Vec<_> = messages.lines().filter_map(number).collect();
        if refused.is_empty() { self.succeed(output).and(Ok(refused)) } else { Ok(refused) }
    }

    /// Builds these lines as a shared library that describes every type. The library is never run.
    pub fn link(&self, lines: &str) -> Result<Vec<u8>, Error> {
        let path = self.directory.path().join("answers");
        let mut flags = vec!["-shared", "-fPIC", "-nostdlib", "-O0", "-fno-lto", "-fno-builtin"];
        flags.extend(["-gdwarf-4", "-gz=none", "-fno-eliminate-unused-debug-types", "-o"]);
        flags.push(path.to_str().ok_or_else(|| Error::new("set TMPDIR to a path in UTF-8"))?);
        self.succeed(self.run(&flags, lines)?)?;
        std::fs::read(&path).map_err(no_scratch)
    }

    fn run(&self, flags: &[&str], lines: &str) -> Result<Output, Error> {
        let (path, include) = (self.directory.path().join("questions.c"), &self.include);
        let text =
            format!("#line 1 \"{TOP}\"\n#include {include}\n#line 1 \"{QUESTIONS}\"\n{lines}");
        std::fs::write(&path, text).map_err(no_scratch)?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).args(["-w", "-fdiagnostics-color=never", "-iquote", "."]);
        command.args(flags).arg(path).output().map_err(|cause| {
            let name = self.command[0].display();
            Error::new(format!("cannot run {name}: {cause}: install GCC or Clang, or set CC"))
        })
    }

    fn succeed(&self, output: Output) -> Result<String, Error> {
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into());
        }
        let messages = String::from_utf8_lossy(&output.stderr);
        let first: Vec<_> = messages.lines().take(MAX_MESSAGE_LINES).collect();
        Err(Error::new(format!(
            "cannot compile {} as C. It may need compiler flags, such as -I, -D or -include:\n{}",
            self.include,
            first.join("\n")
        )))
    }
}

fn no_scratch(cause: std::io::Error) -> Error {
    Error::new(format!("cannot use a temporary directory (set TMPDIR): {cause}"))
}
