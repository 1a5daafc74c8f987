//! The standard streams: pipes, files, terminals and none.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::harness::{COFFERDAM, Place, Ran, arguments, finish, run, start, wait};

/// Runs `command` in a domain, where `"$@"` stands in a shell's `script`.
fn in_shell(place: &Place, script: &str, command: &[&str]) -> Ran {
    finish(place.command("sh").args(["-c", script, "sh", COFFERDAM]).args(arguments("", command)))
}

#[test]
fn input_and_both_outputs_pass_through() {
    let script = "echo ready; read line; echo \"out $line\"; echo \"err $line\" >&2";
    let place = Place::new();
    let mut child = start(&mut place.confined("", &["sh", "-c", script]));
    child.stdin.as_mut().unwrap().write_all(b"text\n").unwrap();
    assert_eq!(
        wait(child),
        Ran { status: 0, stdout: "out text\n".into(), stderr: "err text\n".into() }
    );
}

#[test]
fn pipes_carry_more_than_they_hold() {
    let place = Place::new();
    let through = in_shell(&place, "seq 500000 | \"$@\" | cksum", &["cat"]);
    through.prints(&place.native(&["sh", "-c", "seq 500000 | cksum"]).stdout);
}

#[test]
fn redirected_files_share_their_position_with_the_shell() {
    let place = Place::new().file("in", "one\ntwo\n");
    let script = "{ echo start; \"$@\"; echo middle; cat; } <in >out; cat out";
    in_shell(&place, script, &["head", "-n1"]).prints("start\none\nmiddle\ntwo\n");
}

#[test]
fn closed_streams_read_as_empty() {
    let place = Place::new();
    in_shell(&place, "\"$@\" <&-", &["wc", "-c"]).prints("0\n");
    assert_eq!(in_shell(&place, "\"$@\" <&- >&- 2>&-", &["sh", "-c", "echo; exit 7"]).status, 7);
    assert_eq!(in_shell(&place, "\"$@\" 2>&-", &["no-such-command"]).status, 127);
    assert_eq!(in_shell(&place, "\"$@\" 2>/dev/full", &["no-such-command"]).status, 127);
}

#[test]
fn the_reader_sees_the_end_when_a_program_closes_its_output() {
    // The program goes on until its input ends, which it does only after its output has.
    let script = "mkfifo back; \"$@\" <back | { cat; echo ended >&3; } 3>back";
    let program = ["sh", "-c", "echo answer; exec >&-; read word; test $word = ended"];
    in_shell(&Place::new(), script, &program).prints("answer\n");
}

#[test]
fn a_program_inherits_named_pipes_and_ignored_signals() {
    let place = Place::new();
    in_shell(&place, "echo through | \"$@\" 7<&0 <&-", &["cat", "/dev/fd/7"]).prints("through\n");
    let script = "trap '' PIPE USR2; exec env --block-signal=USR1 \"$@\"";
    let signals = ["env", "--list-signal-handling", "true"];
    let listed = in_shell(&place, script, &signals).stderr;
    for (signal, state) in [("PIPE", "IGNORE"), ("USR2", "IGNORE"), ("USR1", "BLOCK")] {
        assert!(listed.lines().any(|it| it.starts_with(signal) && it.ends_with(state)), "{listed}");
    }
}

#[test]
fn a_broken_pipe_is_141_and_quiet() {
    let place = Place::new();
    let mut child = start(&mut place.confined("", &["yes", "ready"]));
    drop(child.stdout.take());
    let ran = wait(child);
    assert_eq!((ran.status, &*ran.stderr), (141, ""));
}

#[test]
fn arguments_are_bytes() {
    let place = Place::new();
    let mut command = place.confined("", &["printf", "[%s]", "", "a b"]);
    finish(command.arg(OsStr::from_bytes(b"\xff\n"))).prints("[][a b][\u{ff}\n]");
}

#[test]
fn only_a_terminal_gets_a_hint_and_only_after_a_failure() {
    let on_terminal = |command: &[&str]| {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = openpt(flags).unwrap();
        unlockpt(&screen).unwrap();
        let terminal = ioctl_tiocgptpeer(&screen, flags).unwrap();
        finish(Place::new().confined("", command).stderr(terminal));
        let mut text = Vec::new();
        // A terminal with no other user ends in `EIO`.
        File::from(screen).read_to_end(&mut text).unwrap_err();
        String::from_utf8(text).unwrap()
    };
    assert!(on_terminal(&["ls"]).contains("--read "));
    assert_eq!(on_terminal(&["sh", "-c", "test -t 2 && ! test -r ."]), "");
    assert_eq!(run("", &["ls"]).stderr, "ls: cannot open directory '.': Permission denied\n");
    assert!(on_terminal(&["sh", "-c", "exec tty <&2 >&2"]).starts_with("/dev/pts/"));
}
