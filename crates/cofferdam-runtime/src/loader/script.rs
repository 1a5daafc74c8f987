//! From a command to the binary that runs it: the search on `PATH`, and `#!` lines.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::{Binary, open_regular, unusable};
use crate::{Error, ErrorKind, Result};

/// Linux follows five, and reads 256 bytes of each.
pub const MAX_INTERPRETERS: usize = 5;
const MAX_LINE: u64 = 4096;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub struct Command {
    pub binary: PathBuf,
    pub args: Vec<OsString>,
    /// The scripts on the way, which their interpreters must be able to read.
    pub scripts: Vec<PathBuf>,
}

/// `args` starts with the command's name.
pub fn resolve(mut args: Vec<OsString>) -> Result<Command> {
    let (mut binary, mut scripts) = (find(&args[0])?, Vec::new());
    while let Some(mut interpreter) = interpreter_of(&binary)? {
        if scripts.len() == MAX_INTERPRETERS {
            return Err(unusable(&binary, "its `#!` lines lead through more than five scripts"));
        }
        let found = find(&interpreter[0]);
        let found = found
            .map_err(|error| error.context(format!("in the `#!` line of {}", binary.display())))?;
        interpreter.push(binary.clone().into());
        args.splice(..1, interpreter);
        scripts.push(std::mem::replace(&mut binary, found));
    }
    Ok(Command { binary, args, scripts })
}

/// Finds a command as a shell does.
fn find(name: &OsStr) -> Result<PathBuf> {
    let is_executable = |path: &PathBuf| access(path, Access::EXEC_OK).is_ok();
    let path = if name.as_bytes().contains(&b'/') {
        name.into()
    } else {
        let directories = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
        let candidates = std::env::split_paths(&directories).map(|directory| directory.join(name));
        let files: Vec<_> = candidates.filter(|path| path.is_file()).collect();
        let found = files.iter().find(|path| is_executable(path)).or(files.first());
        found.cloned().ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("cannot run {}: command not found on PATH", name.display()),
            )
        })?
    };
    open_regular(&path)?;
    if is_executable(&path) {
        Ok(path)
    } else {
        Err(unusable(&path, "it is not executable: use chmod +x"))
    }
}

/// The command that runs a script, less the script's name.
fn interpreter_of(path: &Path) -> Result<Option<Vec<OsString>>> {
    let words = interpreter_line(&open_regular(path)?).map_err(|why| unusable(path, &why))?;
    Ok(words.map(|words| without_env(&words).unwrap_or(words)))
}

/// The interpreter that a file's `#!` line names, and its one argument if there is any.
pub fn interpreter_line(mut file: &File) -> Result<Option<Vec<OsString>>, String> {
    let mut start = Vec::with_capacity(MAX_LINE as usize);
    // While a file is locked, its descriptors are kept and used again.
    let read = file.rewind().and_then(|()| file.take(MAX_LINE).read_to_end(&mut start));
    read.map_err(|cause| cause.to_string())?;
    let Some(rest) = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start).strip_prefix(b"#!")
    else {
        return Ok(None);
    };
    let line = rest.split(|byte| b"\n\0".contains(byte)).next().unwrap_or_default();
    if line.len() == rest.len() && start.len() as u64 == MAX_LINE {
        return Err("its `#!` line is longer than 4 KiB".into());
    }
    let words = owned(line.trim_ascii().splitn(2, u8::is_ascii_whitespace));
    if words.is_empty() {
        Err("its `#!` line names no interpreter".into())
    } else {
        Ok(Some(words))
    }
}

/// What `env` would run, if it has nothing else to do. That program then needs no grant.
fn without_env(words: &[OsString]) -> Option<Vec<OsString>> {
    let [program, argument] = words else { return None };
    let command = argument.as_bytes().strip_prefix(b"-S").unwrap_or(argument.as_bytes());
    let words = owned(command.split(u8::is_ascii_whitespace));
    let first = words.first()?.as_bytes();
    let is_plain = !first.starts_with(b"-")
        && !first.contains(&b'=')
        && !command.iter().any(|byte| br#""'\$#"#.contains(byte));
    (is_plain && program.as_bytes().ends_with(b"/env")).then_some(words)
}

fn owned<'a>(words: impl Iterator<Item = &'a [u8]>) -> Vec<OsString> {
    let words = words.map(<[u8]>::trim_ascii).filter(|word| !word.is_empty());
    words.map(|word| OsStr::from_bytes(word).into()).collect()
}

impl Binary {
    /// The path of its dynamic loader, which is to a binary what the `#!` line is to a script.
    pub fn interpreter_mut(&mut self) -> Option<&mut PathBuf> {
        self.elf.interpreter.as_mut()
    }
}
