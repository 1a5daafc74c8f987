//! Libraries that start processes.

use std::fs::File;
use std::path::PathBuf;
use std::sync::LazyLock;

use cofferdam::ErrorKind::*;
use cofferdam::{Image, Policy, Ptr};
use rustix::fs::{FlockOperation::NonBlockingLockExclusive, fcntl_lock};
use testkit::{child, fails, guest_library, policy};

use crate::support::{Guest, SOON};

static FILE: LazyLock<PathBuf> = LazyLock::new(|| guest_library("domains/children.c", &[]));

fn under(policy: Policy) -> Guest {
    Guest::of(&Image::open_with(&*FILE, &policy).unwrap())
}

fn parent() -> Guest {
    under(policy().max_processes(8))
}

fn ask(guest: &mut Guest, number: i32) -> i32 {
    guest.run::<fn(i32) -> i32>("ask", (number,))
}

fn has_children(guest: &mut Guest) -> bool {
    guest.run::<fn(i32, u64, i32) -> i32>("waitpid", (-1, 0, libc::WNOHANG)) != -1
}

#[test]
fn the_refusal_names_the_option() {
    let refused = under(policy()).attempt::<fn() -> i32>("start_server", ());
    fails(refused, Refused, "starting a process: allow it with Policy::max_processes(16)");
}

#[test]
fn a_child_lasts_from_call_to_call_until_a_rollback() {
    let mut guest = parent();
    guest.run::<fn(i32)>("set_value", (10,));
    guest.checkpoint().unwrap();
    for _ in 0..3 {
        assert!(guest.run::<fn() -> i32>("start_server", ()) > 0);
        guest.run::<fn(i32)>("set_value", (500,));
        assert_eq!([ask(&mut guest, 1), ask(&mut guest, 2)], [11, 13]);
        fails(guest.checkpoint().map(drop), Unsupported, "wait for it first");
        assert!(has_children(&mut guest));
        guest.rollback().unwrap();
        assert!(!has_children(&mut guest));
    }
}

#[test]
fn a_rollback_releases_what_children_hold() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let is_locked = |file: &File| fcntl_lock(file, NonBlockingLockExclusive).is_err();
    let mut guest = under(policy().max_processes(2).write(file.path()));
    let path = guest.path(file.path());
    assert_eq!(guest.run::<fn(Ptr<u8>) -> i32>("lock_in_child", (path,)), 1);
    assert!(is_locked(file.as_file()));
    guest.rollback().unwrap();
    assert!(!is_locked(file.as_file()));
}

#[test]
fn a_childs_crash_is_its_parents_business_and_is_reported() {
    let mut guest = parent();
    assert_eq!(guest.run::<fn() -> i32>("outlive_crash", ()), libc::SIGSEGV);
    let [report] = guest.child_reports() else { panic!("{:?}", guest.child_reports()) };
    assert_eq!((report.kind(), report.address()), (BadWrite, Some(1)));
    assert!(report.to_string().contains("crash_here"), "{report}");

    let error = fails(guest.attempt::<fn()>("abort_after_crash", ()), Abort, "abort");
    assert_eq!(error.child_reports().len(), 2);
    assert!(format!("{error:#}").contains("children:\n  process "), "{error:#}");
    assert!(guest.child_reports().is_empty());
}

#[test]
fn children_share_the_deadline() {
    let mut guest = parent();
    guest.set_timeout(SOON);
    fails(guest.attempt::<fn() -> i32>("wait_for_spinner", ()), Timeout, "after 30ms");
    guest.set_timeout(None);
    assert!(!has_children(&mut guest));
    fails(guest.attempt::<fn() -> i32>("wait_for_stopped_child", ()), Deadlock, "");
}

#[test]
fn children_share_the_memory_limit() {
    let mut guest = under(policy().max_processes(64).memory(200 << 20));
    // Each also has a stack of 8 MiB.
    assert_eq!(guest.run::<fn(i64) -> i32>("count_hoarders", (50 << 20,)), 3);
    guest.was_refused("Policy::memory");
    assert_eq!(guest.map(50 << 20).address(), u64::MAX);
    guest.rollback().unwrap();
    assert_ne!(guest.map(150 << 20).address(), u64::MAX);
}

#[test]
fn under_the_default_limit_idle_children_count_for_what_they_have_written() {
    let mut guest = parent();
    assert_ne!(guest.map(1 << 30).address(), u64::MAX);
    for _ in 0..6 {
        assert!(guest.run::<fn() -> i32>("start_server", ()) > 0);
        assert_eq!(ask(&mut guest, 1), 2);
    }
}

#[test]
fn a_process_that_forks_without_end_meets_the_limit_and_leaves_nothing() {
    child::passes(|| {
        let mut guest = parent();
        let mut multiply = || {
            assert_eq!(guest.run::<fn() -> i32>("multiply", ()), libc::EAGAIN);
            guest.was_refused("raise Policy::max_processes");
            guest.rollback().unwrap();
            assert!(!has_children(&mut guest));
            child::descriptors()
        };
        assert_eq!(multiply(), multiply());
    });
}

#[test]
fn a_child_reaches_neither_the_host_nor_its_process() {
    let mut guest = parent();
    let error = guest.run::<fn(i32) -> i32>("signal_from_child", (std::process::id() as i32,));
    assert_eq!(error, libc::EPERM);
    guest.was_refused("signalling a process outside the domain");
    fails(guest.attempt::<fn() -> i32>("return_in_child", ()), Refused, "returning to the host");
}

#[test]
fn a_forked_host_leaves_the_children_to_its_parent() {
    child::passes(|| {
        let mut guest = parent();
        assert!(guest.run::<fn() -> i32>("start_server", ()) > 0);
        assert_eq!(ask(&mut guest, 1), 2);
        child::passes_in_fork(|| {
            assert!(!has_children(&mut guest));
            assert_eq!(guest.run::<fn() -> i32>("outlive_crash", ()), libc::SIGSEGV);
        });
        assert_eq!(ask(&mut guest, 1), 3);
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn children_return_through_frames_that_are_checked() {
    let mut guest = under(Policy::new().max_processes(4).check_return_addresses());
    assert_eq!(guest.run::<fn() -> i32>("outlive_vfork", ()), 7);
    assert!(guest.run::<fn() -> i32>("start_server", ()) > 0);
    assert_eq!(ask(&mut guest, 1), 2);
}
