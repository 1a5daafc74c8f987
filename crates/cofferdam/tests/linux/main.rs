//! System calls do in a domain what they do under Linux.

#[macro_use]
extern crate testkit;

mod sharing;

use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::time::Duration;

use cofferdam::{Image, Policy, Program, Ptr};
use testkit::harness::main;
use testkit::{compile, engine, guest_library, needs, policy};

const PASSED: i32 = 42;

fn directory() -> tempfile::TempDir {
    // A Unix socket's path must be short.
    tempfile::tempdir().unwrap()
}

/// Runs a file of checks natively, as a program, and as a library.
fn holds_everywhere(source: &str, policy: Policy) {
    holds_with(source, &["-pthread"], policy);
}

fn holds_with(source: &str, flags: &[&str], policy: Policy) {
    let (program, library) = (compile(source, flags), guest_library(source, flags));
    let (native, for_program, for_library) = (directory(), directory(), directory());
    assert_eq!(Command::new(&program).arg(native.path()).status().unwrap().code(), Some(PASSED));

    let policy = policy
        .timeout(Duration::from_secs(120))
        .write(for_program.path())
        .write(for_library.path());
    assert_eq!(
        Program::new(&program).args([for_program.path()]).run(&policy).unwrap().status,
        PASSED
    );

    let image = Image::open_with(library, &policy).unwrap();
    let mut domain = image.spawn().unwrap();
    let path = domain.copy_in_c_string(for_library.path().as_os_str().as_bytes()).unwrap();
    let check_in = image.function::<fn(Ptr<u8>) -> i32>("check_in").unwrap();
    assert_eq!(domain.call(&check_in, (path,)).unwrap(), PASSED);
}

#[test]
fn files() {
    holds_everywhere("linux/files.c", policy());
}

#[test]
fn acls() {
    needs::attribute("system.posix_acl_default");
    holds_with("linux/file_system.c", &["-DFEATURE=acls"], policy());
}

#[test]
fn extended_attributes() {
    needs::attribute("user.shade");
    holds_with("linux/file_system.c", &["-DFEATURE=attributes"], policy());
}

#[test]
fn unnamed_files() {
    needs::unnamed_files();
    holds_with("linux/file_system.c", &["-DFEATURE=unnamed_files"], policy());
}

#[test]
fn memory() {
    holds_everywhere("linux/memory.c", policy());
}

#[test]
fn signals() {
    holds_everywhere("linux/signals.c", policy());
}

#[test]
fn sockets() {
    holds_everywhere(
        "linux/sockets.c",
        Policy::dangerously_allow_all_files_and_network().engine(engine()),
    );
}

#[test]
fn threads() {
    holds_everywhere("linux/threads.c", policy());
}

#[test]
fn processes() {
    holds_everywhere("linux/processes.c", policy().max_processes(8));
}

#[test]
fn sockets_in_tmp_and_pseudo_terminals() {
    holds_everywhere("linux/meeting.c", policy().scratch_directory().write("/dev/ptmx"));
}
