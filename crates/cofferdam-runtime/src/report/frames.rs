//! Naming the frames of a backtrace.

use std::ffi::OsStr;
use std::fmt;
use std::path::Path;
use std::time::Instant;

use cofferdam_os::error::{Escaped, Frame, Location};

use super::demangle::demangle;
use super::{Module, debug_files};
use crate::elf::function_symbol;

/// Names the frame at `address`. `instruction` lies inside the instruction in progress, at or
/// before `address`.
pub(crate) fn symbolize(address: u64, instruction: u64, module: Option<&Module>) -> Frame {
    let library = module.map(|module| module.path.clone());
    let (function, offset) = match module.and_then(|module| module.locate(instruction)) {
        Some((file, unrelocated)) => {
            let (name, start) = function_symbol(file, unrelocated).unzip();
            let offset = (unrelocated - start.unwrap_or(0)).wrapping_add(address - instruction);
            (name.map(demangle), offset)
        }
        None => (None, module.and_then(|module| module.offset_of(address)).unwrap_or(address)),
    };
    Location { address, library, function, offset, source: None, is_inlined: false }.into_frame()
}

/// The functions that are inlined at `instruction`, innermost first, and then `frame` itself, with
/// all that the module's debug information says of them before `deadline`.
pub(super) fn with_source(
    frame: &Frame,
    instruction: u64,
    module: Option<&Module>,
    deadline: Instant,
) -> Vec<Frame> {
    let described = module.filter(|_| Instant::now() < deadline).and_then(|module| {
        let (_, unrelocated) = module.locate(instruction)?;
        let scopes = debug_files::of(module)?.scopes_at(unrelocated, deadline);
        let (outermost, inlined) = scopes.split_last()?;
        let mut own = Location { source: outermost.source.clone(), ..Location::of(frame) };
        if own.function.is_none() && outermost.function.is_some() {
            own.function.clone_from(&outermost.function);
            own.offset = own.offset.wrapping_sub(outermost.start);
        }
        let inlined = inlined.iter().cloned().map(|scope| Location {
            function: scope.function,
            source: scope.source,
            is_inlined: true,
            ..own.clone()
        });
        Some(inlined.chain([own.clone()]).map(Location::into_frame).collect())
    });
    described.unwrap_or_else(|| vec![frame.clone()])
}

/// True if the frame is in the C, C++ or Rust runtime, which is seldom where the bug is.
pub(super) fn is_runtime(frame: &Frame) -> bool {
    const LIBRARIES: [&str; 10] = [
        "libc.so",
        "libc-2.",
        "ld-linux",
        "ld-2.",
        "libpthread",
        "libgcc_s",
        "libunwind",
        "libstdc++",
        "libc++.so",
        "libc++abi",
    ];
    // A runtime that is linked statically can be told only by its names.
    const PREFIXES: [&str; 7] =
        ["__", "_int_", "_Unwind_", "malloc_", "std::", "core::", "rust_panic"];
    const FUNCTIONS: [&str; 6] = ["abort", "raise", "malloc", "calloc", "realloc", "free"];

    let file = file_name(frame).and_then(OsStr::to_str).unwrap_or_default();
    let function = frame.function().unwrap_or_default();
    LIBRARIES.iter().any(|prefix| file.starts_with(prefix))
        || PREFIXES.iter().any(|prefix| function.starts_with(prefix))
        || FUNCTIONS.contains(&function)
}

/// Like `Display`, but leaves the offset out where there is a function's name.
pub(super) fn write_briefly(f: &mut fmt::Formatter<'_>, frame: &Frame) -> fmt::Result {
    match (frame.function(), file_name(frame)) {
        (Some(function), Some(file)) => {
            write!(f, "{} ({})", Escaped::text(function), Escaped::path(Path::new(file)))
        }
        _ => write!(f, "{frame}"),
    }
}

pub(super) fn file_name(frame: &Frame) -> Option<&OsStr> {
    frame.library().map(|path| path.file_name().unwrap_or(path.as_os_str()))
}
