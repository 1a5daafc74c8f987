//! Programs that start processes.

use std::fs;
use std::io::Read;

use serde_json::Value;

use crate::harness::{PYTHON, Place, build, run, start};

#[test]
fn shells_run_pipelines_jobs_and_substitutions() {
    let script = r#"
        yes | head -n 2
        (cd /usr && pwd); echo "$(echo "$(echo 42)")"
        yes >/dev/null & kill $!; wait $! 2>/dev/null; echo $?
        (echo one; yes two | head -n 1) >file; head <file
        missing 2>/dev/null; echo $?"#;
    Place::new().agrees("--write .", &["sh", "-c", script]);
}

#[test]
fn a_script_that_is_locked_can_be_run_again() {
    let place = Place::new().executable("script", "#!/bin/sh\necho ran\n");
    let lock = "import fcntl, os; fcntl.lockf(file := open('script'), fcntl.LOCK_SH)";
    let run_twice = format!("{lock}; [os.spawnl(os.P_WAIT, 'script', 'script') for _ in 'ab']");
    place.agrees("--read .", &[PYTHON, "-Sc", &run_twice]);
}

#[test]
fn a_child_has_its_parents_grants_and_no_more() {
    let place = Place::new().file("open", "open\n").file("secret", "secret\n");
    let ran = place.run("--read open", &["sh", "-c", "/bin/cat open secret; true"]);
    ran.fails(125, "secret: allow it with --read");
    assert_eq!(ran.stdout, "open\n");
}

#[test]
fn the_number_of_processes_has_a_limit() {
    let count =
        "my $n = 1; while (defined(my $id = fork)) { $id or sleep; $n++ } print $n, ' ', $!";
    let ran = run("--max-processes 5", &["perl", "-e", count]);
    assert_eq!((ran.status, &*ran.stdout), (0, "5 Resource temporarily unavailable"));
    let ran = run("--max-processes 1", &["perl", "-e", count]);
    ran.fails(125, "refused starting a process: allow it with --max-processes");
    assert_eq!(ran.stdout, "1 Operation not permitted");
}

#[test]
fn a_childs_crash_is_reported_and_the_program_goes_on() {
    let place = Place::new().executable("dies", fs::read(build("dies.c", &[])).unwrap());
    let ran = place.run("--read . --json=report", &["sh", "-c", "./dies read; echo $?"]);
    ran.fails(0, "(dies): bad read");
    assert_eq!(ran.stdout, "139\n");
    let report: Value = serde_json::from_slice(&fs::read(place.at("report")).unwrap()).unwrap();
    assert_eq!(report["children"][0]["kind"], "BadRead");
}

#[test]
fn children_end_with_the_program_its_deadline_and_its_host() {
    run("", &["perl", "-e", "fork or sleep"]).fails(0, "(perl): ended with the program");
    run("--timeout 1s", &["sh", "-c", "while :; do :; done & wait"]).fails(124, "timed out");

    let place = Place::new();
    let mut host =
        start(&mut place.confined("", &["sh", "-c", "(echo ready; while :; do :; done) & wait"]));
    host.kill().unwrap();
    host.wait().unwrap();
    assert_eq!(host.stdout.take().unwrap().read(&mut [0]).unwrap(), 0);
}
