//! One frame of a guest's backtrace.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Escaped;

/// A place in the guest's code.
///
/// A frame displays as `crc32_z+0x5e (libz.so.1) at crc32.c:771`, or as much of that as is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame(Location);

/// The fields of a [`Frame`], whose methods document them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Location {
    pub address: u64,
    pub library: Option<Arc<Path>>,
    pub function: Option<String>,
    pub offset: u64,
    pub source: Option<(PathBuf, u32)>,
    pub is_inlined: bool,
}

impl Location {
    pub fn of(frame: &Frame) -> Self {
        frame.0.clone()
    }

    pub fn into_frame(self) -> Frame {
        Frame(self)
    }
}

impl Frame {
    /// The guest address of the instruction that was running or, in a caller, would run next.
    pub fn address(&self) -> u64 {
        self.0.address
    }

    /// The library or program that holds the code. Generated code and wild addresses have none.
    pub fn library(&self) -> Option<&Path> {
        self.0.library.as_deref()
    }

    /// The function's name, demangled. A stripped library names only the functions it exports,
    /// unless it has a debug file.
    pub fn function(&self) -> Option<&str> {
        self.0.function.as_deref()
    }

    /// How far the address lies into the function. Without a function it is the address in the
    /// library, as `addr2line` takes it, and without a library it is the address itself.
    pub fn offset(&self) -> u64 {
        self.0.offset
    }

    /// The source file, if there is debug information.
    pub fn file(&self) -> Option<&Path> {
        self.0.source.as_ref().map(|(file, _)| &**file)
    }

    /// The line in that file, from 1.
    pub fn line(&self) -> Option<u32> {
        self.0.source.as_ref().map(|&(_, line)| line)
    }

    /// True if the function was inlined into the next frame's, whose address and offset this has.
    pub fn is_inlined(&self) -> bool {
        self.0.is_inlined
    }

    fn names(&self) -> (Option<Escaped<'_>>, Option<Escaped<'_>>) {
        (self.function().map(Escaped::text), self.file_name().map(Escaped::path))
    }

    fn file_name(&self) -> Option<&Path> {
        self.library().map(|path| path.file_name().map_or(path, Path::new))
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.names() {
            (Some(function), _) if self.is_inlined() => write!(f, "{function} (inlined)"),
            (Some(function), Some(file)) => write!(f, "{function}+{:#x} ({file})", self.0.offset),
            (None, Some(file)) => write!(f, "{file}+{:#x}", self.0.offset),
            (_, None) => write!(f, "{:#x}", self.0.address),
        }?;
        let source = self.0.source.as_ref();
        source.map_or(Ok(()), |(file, line)| write!(f, " at {}:{line}", Escaped::path(file)))
    }
}
