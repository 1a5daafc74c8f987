//! Files, network and environment are absent unless granted.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use crate::harness::{Place, finish, run};

fn tree() -> Place {
    let place = Place::new().file("open/file", "open\n").file("secret/file", "secret\n");
    symlink("../secret/file", place.at("open/relative")).unwrap();
    symlink(place.at("secret"), place.at("open/absolute")).unwrap();
    place
}

#[test]
fn a_file_needs_a_grant() {
    let place = tree();
    place.run("", &["cat", "open/file"]).fails(1, "No such file");
    place.run("", &["ls", "."]).fails(2, "Permission denied");
    for grant in ["--read open", "--read open/file", "--write open", "--dangerously-allow-all"] {
        place.run(grant, &["cat", "open/file"]).prints("open\n");
    }
}

#[test]
fn dots_and_links_lead_nowhere_else() {
    let place = tree();
    for path in ["secret/file", "open/../secret/file", "open/relative", "open/absolute/file"] {
        place.native(&["cat", path]).prints("secret\n");
        place.run("--write open", &["cat", path]).fails(1, "No such file");
        place.run("--write open", &["cp", "open/file", path]).fails(1, "cp: ");
        place.run("--write open", &["ln", "-L", path, "open/hard"]).fails(1, "ln: ");
    }
    assert_eq!(fs::read(place.at("secret/file")).unwrap(), b"secret\n");
}

#[test]
fn a_read_grant_changes_nothing() {
    let place = tree();
    for command in ["rm open/file", "touch open/new", "truncate -s0 open/file", "mv open/file x"] {
        let command: Vec<_> = command.split(' ').collect();
        place.run("--read .", &command).fails(1, "Permission denied");
    }
    assert_eq!(fs::read(place.at("open/file")).unwrap(), b"open\n");
    assert!(!place.at("open/new").exists());
}

#[test]
fn proc_shows_only_the_guest_under_any_grant() {
    let place = tree();
    for grant in ["", "--read /", "--dangerously-allow-all"] {
        for path in ["/proc/self/mem", "/proc/1/environ", "/proc/partitions"] {
            place.run(grant, &["cat", path]).fails(1, "No such file");
        }
        place.run(&format!("{grant} --env A=b"), &["cat", "/proc/self/environ"]).prints("A=b\0");
    }
    place.run("--read /proc", &["true"]).fails(125, "procfs");
}

#[test]
fn the_environment_holds_only_what_is_named() {
    let place = Place::new();
    let env = |flags| {
        let variables = [("PASSED", "yes"), ("SECRET", "no"), ("LD_LIBRARY_PATH", "/nowhere")];
        finish(place.confined(flags, &["env"]).envs(variables))
    };
    env("").prints("");
    env("--env PASSED --env UNSET --env A=1 --env A=b=c --env EMPTY=")
        .prints("A=b=c\nEMPTY=\nPASSED=yes\n");
}

#[test]
fn the_network_needs_the_loud_flag() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let script = format!("echo hello >/dev/tcp/127.0.0.1/{port}");
    run("--write /", &["bash", "--norc", "-c", &script]).fails(1, "Permission denied");
    run("--dangerously-allow-all", &["bash", "--norc", "-c", &script]).prints("");

    let mut received = String::new();
    listener.accept().unwrap().0.read_to_string(&mut received).unwrap();
    assert_eq!(received, "hello\n");
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err(), "the refused run connected too");
}
