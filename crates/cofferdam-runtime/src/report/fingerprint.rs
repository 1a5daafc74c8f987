//! A short name for the bug behind a crash.
//!
//! It leaves out all that differs between runs: addresses, messages, and where the guest happened
//! to be when time or stack ran out. It uses no debug information, which a machine may lack.

use std::os::unix::ffi::OsStrExt;

use cofferdam_os::error::Frame;

use super::Crash;
use super::frames::{file_name, is_runtime};
use crate::ErrorKind::*;

/// How many of the innermost frames tell one bug from another.
const FRAMES: usize = 3;

/// In a stripped file, the frames that raise a panic cannot be told from those that cause it.
const FRAMES_OF_STRIPPED_PANIC: usize = 16;

pub(super) fn of(crash: &Crash, frames: &[Frame]) -> String {
    let in_files = || frames.iter().filter(|frame| frame.library().is_some());
    let mut own: Vec<_> = in_files().filter(|it| !is_runtime(it) && !is_plumbing(it)).collect();
    if own.is_empty() {
        own.extend(in_files());
    }
    let innermost = |count| own.iter().take(count).enumerate().map(|(at, it)| name(it, at == 0));
    let parts: Vec<_> = match crash.kind {
        Refused => crash.refusals.iter().take(1).map(|it| format!("{it:?}")).collect(),
        Timeout | Cancelled => {
            let entry = own.iter().rev().find(|frame| frame.function().is_some());
            entry.map(|frame| name(frame, false)).into_iter().collect()
        }
        StackOverflow => {
            let recurs = |frame: &&&Frame| own.iter().filter(|other| other == frame).count() > 1;
            let cycle = own.iter().filter(recurs).map(|frame| name(frame, false)).min();
            cycle.or_else(|| innermost(1).next()).into_iter().collect()
        }
        // The callers' frames are what has been overwritten.
        StackSmashed => innermost(1).collect(),
        Panic | Failed if own.iter().take(FRAMES).all(|frame| frame.function().is_none()) => {
            innermost(FRAMES_OF_STRIPPED_PANIC).collect()
        }
        _ => innermost(FRAMES).collect(),
    };
    let text = format!("{} {:?}\n{}", crash.kind.name(), crash.exit_status, parts.join("\n"));
    format!("{:016x}", twox_hash::XxHash3_128::oneshot(text.as_bytes()) as u64)
}

/// The library less its version, and the function. The offset is there if `is_exact`, or if
/// nothing else tells the function.
fn name(frame: &Frame, is_exact: bool) -> String {
    let file = String::from_utf8_lossy(file_name(frame).unwrap_or_default().as_bytes());
    let library = file.split(".so").next().unwrap_or_default();
    let offset = (is_exact || frame.function().is_none()).then(|| frame.offset());
    format!("{library} {:?} {offset:?}", frame.function())
}

/// True for the frames that carry any panic or failure to the host.
fn is_plumbing(frame: &Frame) -> bool {
    const PREFIXES: [&str; 6] =
        ["alloc::", "core::", "std::", "cofferdam::", "cofferdam_c::", "cofferdam_fail"];
    let function = frame.function().unwrap_or_default().trim_start_matches('<');
    PREFIXES.iter().any(|prefix| function.starts_with(prefix))
}
