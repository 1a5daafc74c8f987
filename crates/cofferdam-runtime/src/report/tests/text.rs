//! Wording, escaping and the reading of a guest's abort message.

use std::error::Error as _;

use cofferdam_os::error::ErrorKind::*;
use cofferdam_os::error::{Error, Refusal};

use super::bare;
use crate::report::Crash;
use crate::report::demangle::demangle;

#[test]
fn each_event_reads_as_one_line() {
    for (crash, expected) in [
        (Crash { address: Some(16), ..bare(BadWrite) }, "bad write to 0x10 at 0x1000"),
        (bare(BadRead), "bad read at 0x1000"),
        (Crash { exit_status: Some(3), ..bare(Exited) }, "the guest exited with status 3"),
        (Crash { signal: Some(15), ..bare(Killed) }, "the guest was killed by SIGTERM at 0x1000"),
        (Crash { signal: Some(40), ..bare(Killed) }, "the guest was killed by signal 40 at 0x1000"),
        (
            Crash { detail: Some("after 2s".into()), ..bare(Timeout) },
            "timed out after 2s at 0x1000",
        ),
        (
            Crash { detail: Some("wrpkru".into()), ..bare(IllegalInstruction) },
            "illegal instruction (wrpkru) at 0x1000",
        ),
    ] {
        assert_eq!(Error::from(crash).to_string(), expected);
    }
}

#[test]
fn the_full_report_has_every_part() {
    let refusals = vec![
        Refusal::Read("/etc/hosts".into()),
        Refusal::Write("/a\"; b".into()),
        Refusal::Limit("memory"),
        Refusal::Limit("max_threads"),
        Refusal::Network,
        Refusal::Unsupported("huge pages".into()),
    ];
    let error = Error::from(Crash { stderr: b"one\ntwo\n".into(), refusals, ..bare(Callback) })
        .with_source("disk full".into())
        .context("in a constructor")
        .context("while loading libfoo.so");
    assert_eq!(error.source().unwrap().to_string(), "disk full");
    assert_eq!(format!("{error:?}"), format!("{error:#}"));
    assert_eq!(
        format!("{error:#}").replace(&error.fingerprint().unwrap(), "FINGERPRINT"),
        r#"while loading libfoo.so: in a constructor: failed callback
caused by: disk full
fingerprint: FINGERPRINT
backtrace:
   0: 0x1000
stderr:
  | one
  | two
refused:
  reading /etc/hosts: allow it with Policy::read("/etc/hosts") or Policy::preset(Preset::Dns), or let it read as missing with Policy::hide("/etc/hosts")
  writing '/a"; b': allow it with Policy::write("/a\"; b"), or let it fail with Policy::hide("/a\"; b")
  passing a limit: raise Policy::memory
  passing a limit: raise Policy::max_threads
  using the network: allow it with Policy::dangerously_allow_all_files_and_network
  huge pages: no grant allows it"#
    );
}

#[test]
fn untrusted_text_is_escaped_once_wherever_it_appears() {
    const TEXT: &str = "\x1b[2J\r\u{9b}\u{202e}é";
    const ESCAPED: &str = r"\u{1b}[2J\r\u{9b}\u{202e}é";
    assert_eq!(Error::new(BadFile, format!("{TEXT}\n")).to_string(), format!(r"{ESCAPED}\n"));

    let crash = Crash {
        detail: Some(TEXT.into()),
        stderr: [TEXT.as_bytes(), b"\xff: Assertion `x' failed."].concat(),
        refusals: vec![Refusal::Read(TEXT.into()), Refusal::Unsupported(TEXT.into())],
        ..bare(AssertionFailed)
    };
    let error = Error::from(crash).context(TEXT).with_source(Error::new(System, TEXT).into());
    let report = format!("{error:#}");
    assert_eq!(report.matches(ESCAPED).count(), 9, "{report}");
    assert!(report.contains(r"\xff") && !report.contains(['\x1b', '\r', '\u{9b}', '\u{202e}']));
}

#[test]
fn a_flood_on_stderr_makes_a_short_report() {
    for flood in ["line\n", "x"] {
        let stderr = (flood.repeat(100_000) + "Assertion `x' failed.").into_bytes();
        let error = Error::from(Crash { stderr, ..bare(AssertionFailed) });
        let report = format!("{error:#}");
        assert!(error.to_string().len() < 500 && report.len() < 5000);
        assert!(report.lines().count() < 30 && report.contains("end of stderr:"));
        assert!(report.ends_with("Assertion `x' failed."));
    }
}

#[test]
fn the_last_message_tells_aborts_apart() {
    for (kind, message) in [
        (StackSmashed, "*** stack smashing detected ***: terminated"),
        (StackSmashed, "unfinished*** buffer overflow detected ***: terminated"),
        (StackSmashed, "*** longjmp causes uninitialized stack frame ***: terminated"),
        (StackSmashed, "*** %n in writable segment detected ***"),
        (HeapCorruption, "double free or corruption (!prev)"),
        (HeapCorruption, "corrupted size vs. prev_size while consolidating"),
        (HeapCorruption, "free(): too many chunks detected in tcache"),
        (HeapCorruption, "malloc(): mismatching next->prev_size (unsorted)"),
        (HeapCorruption, "munmap_chunk(): invalid pointer"),
        (HeapCorruption, "tcache_thread_shutdown(): unaligned tcache chunk detected"),
        (HeapCorruption, "a.out: malloc.c:2379: sysmalloc: Assertion `old_size == 0' failed."),
        (HeapCorruption, "Fatal glibc error: malloc assertion failure in sysmalloc: old_size"),
        (HeapCorruption, "Fatal glibc error: malloc.c:2599 (sysmalloc): assertion failed: x"),
        (AssertionFailed, "a.out: xmalloc.c:7: grow: Assertion `p' failed."),
        (AssertionFailed, "Fatal glibc error: pthread_mutex_lock.c:94 (f): assertion failed: x"),
        (
            AssertionFailed,
            "free(): invalid pointer\nvector:1123: f: Assertion 'n < size()' failed.",
        ),
        (UncaughtException, "terminate called after throwing an instance of 'int'"),
        (UncaughtException, "terminate called after throwing 'e'\n  what():  Assertion x failed"),
        (UncaughtException, "libc++abi: terminating due to uncaught exception of type int"),
        (Abort, "pure virtual method called\nterminate called without an active exception"),
        (Abort, "free(): invalid pointer\ngiving up"),
        (Abort, "malloc(): Cannot allocate memory"),
        (Abort, ""),
    ] {
        assert_eq!(
            crate::report::kind_of_abort(format!("{message}\n").as_bytes()),
            kind,
            "{message}"
        );
    }
}

#[test]
fn only_mangled_names_are_demangled() {
    for (symbol, name) in [
        ("_ZN6snappy13RawUncompressEPKcmPc", "snappy::RawUncompress"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
        ("_RNvCs1234_5crate5parse", "crate::parse"),
        ("f", "f"),
        ("ZN1aE", "ZN1aE"),
        ("_Z999", "_Z999"),
    ] {
        assert_eq!(demangle(symbol.as_bytes()), name);
    }
}

#[test]
fn a_name_that_expands_without_end_stays_mangled() {
    // Each template argument holds the one before it twice.
    let doublings = ('0'..='9').chain('A'..='Y').map(|n| format!("S_IS{n}_S{n}_E"));
    let symbol = format!("_ZN1aIS_IiE{}E1fEv", doublings.collect::<String>());
    assert_eq!(demangle(symbol.as_bytes()), symbol);
}

#[test]
fn a_name_that_makes_the_parser_backtrack_stays_mangled() {
    for unit in ["StcvStI", "C1IT_", "DvL", "cvAnw"] {
        for depth in 1..64 {
            let symbol = format!("_Z{}", unit.repeat(depth));
            assert_eq!(demangle(symbol.as_bytes()), symbol);
        }
    }
}
