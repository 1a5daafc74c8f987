//! Writing for people and for programs. Nothing that a guest or a file chose can drive a terminal.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cofferdam::{Error, Refusal};
use serde_json::{Value, json};

/// Prints to standard error. Unlike `eprintln!`, this cannot panic: a broken stderr must not change
/// the exit status.
pub fn say(message: impl Display) {
    let _ = io::stderr().write_all(lines(&format!("cofferdam: {message}\n")).as_bytes());
}

/// Prints to standard output. A reader that stops early, such as `head`, is no failure.
pub fn print(bytes: impl AsRef<[u8]>) -> Result<(), String> {
    match io::stdout().write_all(bytes.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to standard output: {cause}"))
        }
        _ => Ok(()),
    }
}

pub fn write_file(path: &Path, text: &str) -> Result<(), String> {
    std::fs::write(path, text).map_err(|cause| format!("cannot write {path:?}: {cause}"))
}

/// A file for the results of a run.
pub struct Destination {
    pub path: PathBuf,
    /// Opened in advance, since `/dev/stdout` leads nowhere once the program has closed that.
    stream: Option<File>,
}

impl Destination {
    /// Refuses a place that is plainly wrong, before the work whose result is to go there.
    pub fn check(path: &Path) -> Result<Self, String> {
        let absolute = std::path::absolute(path).map_err(|cause| format!("{path:?}: {cause}"))?;
        if !absolute.parent().is_some_and(Path::is_dir) || absolute.is_dir() {
            return Err(format!("cannot write {path:?}: name a file in a directory that exists"));
        }
        let is_stream = absolute.exists()
            && (!absolute.is_file()
                || absolute.starts_with("/dev/fd")
                || absolute == Path::new("/dev/stdout"));
        let stream = is_stream.then(|| File::options().append(true).open(path)).transpose();
        Ok(Self {
            path: path.into(),
            stream: stream.map_err(|cause| format!("cannot write {path:?}: {cause}"))?,
        })
    }

    pub fn is_stream(&self) -> bool {
        self.stream.is_some()
    }

    pub fn write(&mut self, text: &str) -> Result<(), String> {
        let Some(stream) = &mut self.stream else { return write_file(&self.path, text) };
        stream
            .write_all(text.as_bytes())
            .map_err(|cause| format!("cannot write {:?}: {cause}", self.path))
    }
}

/// Escapes each control or invisible character, so that the text stays on one line.
pub fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '"' | '\'' => c.to_string(),
        _ => c.escape_debug().to_string(),
    };
    text.chars().map(escape).collect()
}

fn lines(text: &str) -> String {
    text.split('\n').map(escaped).collect::<Vec<_>>().join("\n")
}

/// JSON as one line of plain ASCII.
pub fn json_line(value: &Value) -> String {
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.to_string().encode_utf16().map(escape).chain(["\n".into()]).collect()
}

pub fn error_json(error: &Error) -> Value {
    json!({
        "kind": format!("{:?}", error.kind()),
        "message": error.to_string(),
        // As text, since many readers of JSON round large numbers.
        "address": error.address().map(|address| format!("{address:#x}")),
        "signal": error.signal(),
        "fingerprint": error.fingerprint(),
        "core_file": error.core_file().map(|file| file.path.to_string_lossy()),
        "backtrace": error.backtrace().iter().map(ToString::to_string).collect::<Vec<_>>(),
        "stderr": String::from_utf8_lossy(error.stderr()),
    })
}

pub fn refusals_json(refusals: &[Refusal]) -> Value {
    let describe = |refusal: &Refusal| {
        let (kind, path) = match refusal {
            Refusal::Read(path) => ("read", Some(path.to_string_lossy())),
            Refusal::Write(path) => ("write", Some(path.to_string_lossy())),
            Refusal::Network => ("network", None),
            Refusal::Process => ("process", None),
            Refusal::Limit(_) | Refusal::AddressSpace => ("limit", None),
            _ => ("unsupported", None),
        };
        json!({ "kind": kind, "path": path, "message": refusal.to_string() })
    };
    refusals.iter().map(describe).collect()
}
