//! `--timeout` and `--memory`.

use std::process::Stdio;

use crate::harness::{Place, build, run, wait};

#[test]
fn the_deadline_ends_sleeps_and_loops() {
    let program = build("dies.c", &[]);
    for command in [
        &["sleep", "1000"][..],
        &[&program, "spin"],
        &[&program, "deadlock"],
        &[&program, "stubborn"],
        &["luajit", "-e", "while true do end"],
    ] {
        run("--timeout 500ms", command).fails(124, "cofferdam: timed out after 500ms");
    }
}

#[test]
fn a_program_sees_only_its_own_limits() {
    let script =
        "from resource import *\nprint(prlimit(0, RLIMIT_NOFILE))\nprlimit(1, RLIMIT_CORE)";
    let ran = run("--read /usr", &["/usr/bin/python3", "-c", script]);
    assert_eq!(ran.stdout, "(1024, 1024)\n");
    assert!(ran.stderr.contains("PermissionError"), "{ran:?}");
}

#[test]
fn the_deadline_ends_blocked_reads_and_writes() {
    for program in ["cat", "yes"] {
        let place = Place::new();
        let mut command = place.confined("--timeout 0.5s", &[program]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let _unread = child.stdout.take();
        wait(child).fails(124, "timed out");
    }
}

#[test]
fn past_the_memory_limit_mappings_fail() {
    let ran = run("--memory 64M", &[&build("dies.c", &[]), "fill"]);
    let (mebibytes, error) = ran.stdout.trim().split_once(' ').unwrap();
    assert_eq!((ran.status, error), (0, "Cannot allocate memory"));
    // The stack takes 8.
    assert!((48..=56).contains(&mebibytes.parse::<u32>().unwrap()), "{ran:#?}");
}

#[test]
fn a_crash_after_that_is_137() {
    for how in ["unchecked", "unchecked-with-handler"] {
        let ran = run("--memory 64M", &[&build("dies.c", &[]), how]);
        ran.fails(137, "cofferdam: out of memory");
        ran.fails(137, "--memory");
    }
}

#[test]
fn a_limit_too_low_to_start_is_137() {
    run("--memory 1M", &["true"]).fails(137, "the memory limit is too low");
}
