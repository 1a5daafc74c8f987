//! What an error, the counters and the events tell.

use std::time::Duration;

use cofferdam::ErrorKind::*;
use cofferdam::{Error, OverBudget, Ptr, Refusal};
use testkit::child::{is_child, rerun, this_program};
use testkit::{fails, policy};

use crate::deaths::DEATHS;
use crate::events::{self, EVENTS};
use crate::support::Guest;

const PATH: &str = "/etc/passwd";

/// The domain is gone by the time that the report is read.
fn complaint(lines: i32) -> Error {
    let mut guest = Guest::of(&DEATHS);
    let args = (lines, guest.path(PATH));
    fails(guest.attempt::<fn(i32, Ptr<u8>)>("complain_and_crash", args), BadRead, "of 0x0")
}

#[test]
fn a_report_has_the_access_the_backtrace_stderr_and_refusals() {
    let error = complaint(2);
    assert_eq!(error.address(), Some(0));
    let frames: Vec<_> = error.backtrace().iter().filter_map(|frame| frame.function()).collect();
    assert_eq!(frames, ["hidden_leaf", "middle", "complain_and_crash"]);
    assert!(error.backtrace()[0].library().unwrap().ends_with("deaths.so"));
    assert_eq!(error.stderr(), b"line 0 \x1b[31m\nline 1 \x1b[31m\n");
    assert_eq!(error.refusals(), [Refusal::Read(PATH.into())]);

    let report = format!("{error:#}");
    for part in
        ["1: middle+0x", "(deaths.so)", "| line 1", "after it was refused reading /etc/passwd"]
    {
        assert!(report.contains(part), "no {part:?} in {report}");
    }
    assert!(!report.contains('\x1b') && !error.to_string().contains('\n'));
}

#[test]
fn only_the_tail_of_stderr_is_kept() {
    let error = complaint(2000);
    assert_eq!(error.stderr().len(), 4096);
    assert!(error.stderr().ends_with(b"line 1999 \x1b[31m\n"));
}

#[test]
fn a_report_holds_nothing_from_before_the_last_rollback() {
    let mut guest = Guest::of(&DEATHS);
    fails(guest.attempt::<fn()>("fail_assertion", ()), AssertionFailed, "");
    assert_eq!(fails(guest.attempt::<fn()>("call_abort", ()), Abort, "").stderr(), b"");
}

#[test]
fn a_backtrace_passes_through_the_c_library_and_folds_recursion() {
    let mut guest = Guest::of(&DEATHS);
    let report = format!("{:#}", guest.attempt::<fn()>("free_twice", ()).unwrap_err());
    assert!(report.contains("abort+0x") && report.contains(": free_twice+0x"), "{report}");
    let report = format!("{:#}", guest.attempt::<fn()>("overflow_stack", ()).unwrap_err());
    assert!(report.contains("more times") && report.lines().count() < 12, "{report}");
}

#[test]
fn counters_cover_every_domain_of_an_image() {
    let mut guest = Guest::under(policy());
    let (image, idle) = (guest.image.clone(), guest.image.counters().memory);
    let figures = || {
        let counters = image.counters();
        [counters.calls, counters.faults, counters.rollbacks, counters.domains]
    };
    assert_eq!(figures(), [0, 0, 0, 1]);
    assert!(idle >= 8 << 20);

    let mut other = Guest::of(&image);
    guest.count();
    other.crash();
    other.rollback().unwrap();
    guest.alloc::<u8>(50 << 20).unwrap();
    assert_eq!(figures(), [2, 1, 2, 2]);
    assert_eq!((image.counters().memory - 2 * idle) >> 20, 50);

    drop(other);
    guest.rollback().unwrap();
    assert_eq!((figures(), image.counters().memory), ([2, 1, 3, 1], idle));
}

#[test]
fn events_tell_of_loads_failures_and_spent_budgets() {
    if !is_child() {
        rerun("reports::events_tell_of_loads_failures_and_spent_budgets", &mut this_program());
        return;
    }
    events::record(tracing::Level::DEBUG);
    for then in [OverBudget::Reload, OverBudget::Refuse] {
        let mut guest = Guest::under(policy().fault_budget(1, Duration::MAX, then));
        guest.count();
        guest.crash();
    }
    let (loaded, failed) = ("DEBUG message=image loaded", "WARN message=guest call failed");
    let reloading = "WARN message=fault budget spent; loading the image again";
    let refusing = "WARN message=fault budget spent; refusing calls";
    let events = EVENTS.lock().unwrap();
    let headlines: Vec<_> =
        events.iter().filter_map(|it| Some(it.split_once(" image=")?.0)).collect();
    assert_eq!(headlines, [loaded, failed, reloading, loaded, loaded, failed, refusing]);
    assert!(
        events[1].contains("basic.so\" kind=BadWrite error=bad write to 0x0 in crash"),
        "{events:?}"
    );
}
