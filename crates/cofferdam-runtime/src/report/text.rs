//! Writing a crash as one line, or as a full report.

use std::fmt::{self, Formatter};

use cofferdam_os::error::{Escaped, Frame, Report};

use super::frames::{is_runtime, write_briefly};
use super::unwind::MAX_FRAMES;
use super::{Crash, LazyReport, abort};
use crate::ErrorKind;

/// How many characters of the guest's abort message go in the first line.
const MAX_QUOTE_LENGTH: usize = 400;
const MAX_STDERR_LINES: usize = 20;
const MAX_STDERR_SIZE: usize = 4096;
/// The longest cycle of mutual recursion that is folded, and how often it has to occur.
const MAX_CYCLE_LENGTH: usize = 16;
const MIN_CYCLE_COUNT: usize = 3;

pub(super) fn headline(f: &mut Formatter<'_>, report: &LazyReport) -> fmt::Result {
    let Some((first, others)) = report.facts().missing_grants.split_first() else {
        return ending(f, report);
    };
    if report.crash.kind != ErrorKind::Refused {
        ending(f, report)?;
        f.write_str(", after it was ")?;
    }
    write!(f, "refused {first}")?;
    match others.len() {
        0 => Ok(()),
        count => write!(f, " (the report has {count} more)"),
    }
}

pub(super) fn details(f: &mut Formatter<'_>, report: &LazyReport) -> fmt::Result {
    let crash = &report.crash;
    backtrace(f, report.backtrace())?;
    stderr(f, &crash.stderr)?;
    if !crash.children.is_empty() {
        f.write_str("\nchildren:")?;
        crash.children.iter().try_for_each(|child| write!(f, "\n  {child}"))?;
    }
    let headline_has_every_refusal = crash.refusals.len() == crash.missing_grants.min(1);
    if headline_has_every_refusal {
        return Ok(());
    }
    f.write_str("\nrefused:")?;
    crash.refusals.iter().try_for_each(|refusal| write!(f, "\n  {refusal}"))
}

/// What happened, where, and what the guest said about it.
fn ending(f: &mut Formatter<'_>, report: &LazyReport) -> fmt::Result {
    let crash = &report.crash;
    event(f, crash)?;
    if !matches!(crash.kind, ErrorKind::Exited | ErrorKind::Panic | ErrorKind::Failed) {
        place(f, crash, &report.frames().0)?;
    }
    match abort::abort_message(&crash.stderr) {
        Some((kind, words)) if kind == crash.kind => {
            let cut = words.char_indices().nth(MAX_QUOTE_LENGTH).map(|(index, _)| index);
            let (quote, more) = cut.map_or((&*words, ""), |index| (&words[..index], "..."));
            write!(f, ": {}{more}", Escaped::text(quote))
        }
        _ => Ok(()),
    }
}

/// What happened, as in "bad read of 0x8".
fn event(f: &mut Formatter<'_>, crash: &Crash) -> fmt::Result {
    use ErrorKind::*;
    write!(f, "{}", crash.kind)?;
    match (crash.kind, crash.address, crash.signal, crash.exit_status) {
        (BadRead, Some(address), ..) => write!(f, " of {address:#x}")?,
        (BadWrite | BadJump, Some(address), ..) => write!(f, " to {address:#x}")?,
        (Killed, _, Some(signal), _) => match signal_name(signal) {
            Some(name) => write!(f, " by SIG{name}")?,
            None => write!(f, " by signal {signal}")?,
        },
        (Exited, .., Some(status)) => write!(f, " with status {status}")?,
        _ => {}
    }
    match crash.detail.as_deref().map(Escaped::text) {
        Some(detail) if crash.kind == Timeout => write!(f, " {detail}"),
        Some(detail) if matches!(crash.kind, Panic | Failed) => write!(f, ": {detail}"),
        Some(detail) => write!(f, " ({detail})"),
        None => Ok(()),
    }
}

/// Where the guest ended. If that is inside its runtime, names the runtime's caller too.
fn place(f: &mut Formatter<'_>, crash: &Crash, frames: &[Frame]) -> fmt::Result {
    use ErrorKind::*;
    let Some(innermost) = frames.first() else { return Ok(()) };
    let culprit = frames.iter().find(|frame| frame.library().is_some() && !is_runtime(frame));
    match (crash.kind, innermost.library()) {
        (StackSmashed | HeapCorruption | Abort | AssertionFailed | UncaughtException, Some(_)) => {
            f.write_str(" in ")?;
            return write_briefly(f, culprit.unwrap_or(innermost));
        }
        // The address is in the line already, or is that of a callback's trampoline.
        (BadJump | Callback, None) => {}
        (_, None) => write!(f, " at {innermost}")?,
        (_, Some(_)) => write!(f, " in {innermost}")?,
    }
    match culprit {
        Some(culprit) if culprit != innermost => write!(f, ", called from {culprit}"),
        _ => Ok(()),
    }
}

fn signal_name(signal: i32) -> Option<&'static str> {
    const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
        STKFLT CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";
    NAMES.split(' ').nth(usize::try_from(signal).ok()?.checked_sub(1)?)
}

fn backtrace(f: &mut Formatter<'_>, frames: &[Frame]) -> fmt::Result {
    if !frames.is_empty() {
        f.write_str("\nbacktrace:")?;
    }
    let mut next = 0;
    while next < frames.len() {
        let (length, count) = leading_cycle(&frames[next..]).unwrap_or((1, 1));
        for (number, frame) in frames.iter().enumerate().skip(next).take(length) {
            write!(f, "\n  {number:2}: {frame}")?;
        }
        match (length, count - 1) {
            (_, 0) => {}
            (1, more) => write!(f, "\n      ... this frame {more} more times")?,
            (_, more) => write!(f, "\n      ... these {length} frames {more} more times")?,
        }
        next += length * count;
    }
    if frames.iter().filter(|frame| !frame.is_inlined()).count() == MAX_FRAMES {
        write!(f, "\n      ... stopped at {MAX_FRAMES} frames")?;
    }
    Ok(())
}

/// The length of the shortest cycle that `frames` starts with, and how often it occurs in a row.
fn leading_cycle(frames: &[Frame]) -> Option<(usize, usize)> {
    (1..=MAX_CYCLE_LENGTH).find_map(|length| {
        let cycle = frames.get(..length)?;
        let count = frames.chunks(length).take_while(|&chunk| chunk == cycle).count();
        (count >= MIN_CYCLE_COUNT).then_some((length, count))
    })
}

fn stderr(f: &mut Formatter<'_>, text: &[u8]) -> fmt::Result {
    let text = text.trim_ascii_end();
    if text.is_empty() {
        return Ok(());
    }
    let tail = &text[text.len().saturating_sub(MAX_STDERR_SIZE)..];
    let lines: Vec<_> = tail.split(|&byte| byte == b'\n').collect();
    let shown = &lines[lines.len().saturating_sub(MAX_STDERR_LINES)..];
    let whole = tail.len() == text.len() && shown.len() == lines.len();
    f.write_str(if whole { "\nstderr:" } else { "\nend of stderr:" })?;
    // The bar keeps the guest's lines from passing for ours.
    shown.iter().try_for_each(|line| write!(f, "\n  | {}", Escaped(line)))
}
