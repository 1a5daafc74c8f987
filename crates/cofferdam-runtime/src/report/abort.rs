//! Telling why a guest aborted from what its runtime printed first.

use cofferdam_os::error::ErrorKind;

/// How much of the end of standard error is read.
const MAX_MESSAGE_SIZE: usize = 4096;

/// How libstdc++ and libc++ announce an exception that nothing caught.
const TERMINATIONS: [&str; 4] = [
    "terminate called after throwing",
    "terminate called recursively",
    "terminating due to uncaught",
    "terminating with uncaught",
];

/// The kind of abort that the last message on the guest's standard error describes.
pub(crate) fn kind_of_abort(stderr: &[u8]) -> ErrorKind {
    abort_message(stderr).map_or(ErrorKind::Abort, |(kind, _)| kind)
}

/// The last message, on one line, if it is one that a runtime prints before it aborts.
pub(super) fn abort_message(stderr: &[u8]) -> Option<(ErrorKind, String)> {
    let tail = String::from_utf8_lossy(&stderr[stderr.len().saturating_sub(MAX_MESSAGE_SIZE)..]);
    let tail = tail.trim_end();
    let line = tail.lines().next_back()?;

    // An exception's own text may say anything, and may take several lines.
    let quotes_exception = line.starts_with("  what():") || contains_any(line, &TERMINATIONS);
    if let Some(kind) = c_library_complaint(line).filter(|_| !quotes_exception) {
        return Some((kind, line.to_owned()));
    }
    let start = TERMINATIONS.iter().filter_map(|phrase| tail.rfind(phrase)).max()?;
    let words: Vec<_> = tail[start..].split_whitespace().collect();
    Some((ErrorKind::UncaughtException, words.join(" ")))
}

/// The kind of abort that a glibc message names. Matches anywhere in the line, since the guest may
/// have left its previous line unfinished.
fn c_library_complaint(line: &str) -> Option<ErrorKind> {
    if is_allocator_assertion(line) {
        Some(ErrorKind::HeapCorruption)
    } else if contains_any(line, &["Assertion ", "assertion failed"]) && line.contains(" failed") {
        Some(ErrorKind::AssertionFailed)
    } else if is_allocator_complaint(line) {
        Some(ErrorKind::HeapCorruption)
    } else if contains_any(line, &["***: terminated", " detected ***"]) {
        Some(ErrorKind::StackSmashed)
    } else {
        None
    }
}

/// True for an assertion inside `malloc`. glibc 2.36 changed the wording, and 2.37 changed it
/// again.
fn is_allocator_assertion(line: &str) -> bool {
    let old = line.contains("Assertion ")
        && (line.starts_with("malloc.c:") || line.contains(": malloc.c:"));
    old || contains_any(
        line,
        &["glibc error: malloc assertion", "glibc error: malloc.c:", "glibc error: arena.c:"],
    )
}

fn is_allocator_complaint(line: &str) -> bool {
    const WHOLE: [&str; 6] = [
        "double free or corruption",
        "corrupted size vs. prev_size",
        "corrupted double-linked list",
        "invalid fastbin entry",
        "break adjusted to free malloc space",
        " chunk detected",
    ];
    const FUNCTIONS: [&str; 4] = ["alloc(): ", "free(): ", "_chunk(): ", "malloc_consolidate(): "];
    // A function's name is not enough: `perror("malloc()")` reports no damage.
    const DAMAGE: [&str; 5] = ["invalid", "corrupt", "mismatch", "double free", "too many chunks"];
    contains_any(line, &WHOLE) || (contains_any(line, &FUNCTIONS) && contains_any(line, &DAMAGE))
}

fn contains_any(line: &str, phrases: &[&str]) -> bool {
    phrases.iter().any(|phrase| line.contains(phrase))
}
