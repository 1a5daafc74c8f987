//! Programs that replace themselves.

use crate::harness::{PYTHON, Place, build, run};

#[test]
fn launchers_run_what_they_can_read() {
    let place = Place::new().executable("script", "#!/usr/bin/env sh\necho \"$0 $1\"");
    for command in [
        &["env", "-i", "A=1", "B=2", "/usr/bin/env"][..],
        &["nice", "nohup", "env", "echo", "chained"],
        &["sh", "-c", "exec ./script word"],
        &["sh", "-c", "exec readlink /proc/self/exe"],
        &["bash", "--norc", "-c", "exec -a other sh -c 'echo $0'"],
    ] {
        place.agrees("--read /usr --read .", command);
    }
    // The system's libraries need no grant.
    run("--read /usr/bin/luajit", &["env", "luajit", "-e", "print(6 * 7)"]).prints("42\n");
}

#[test]
fn descriptors_and_signals_carry_over_as_under_linux() {
    for flags in [&[][..], &["-static"]] {
        Place::new().agrees("", &[&build("replaces.c", flags)]);
    }
}

#[test]
fn a_failure_is_an_errno_and_the_program_goes_on() {
    let place =
        Place::new().file("plain", "").executable("text", "text").executable("loop", "#!loop");
    let script = "
import os
names = 'missing', 'plain', 'text', 'text/below', 'loop', '.', '/dev/null', 'x' * 5000
for command in [[name] for name in names] + [['/bin/true'] + ['x' * 1000] * 10000]:
    try: os.execv(command[0], command)
    except OSError as error: print(error.strerror)";
    place.agrees("--read /usr --read .", &[PYTHON, "-c", script]);
}

#[test]
fn it_needs_a_grant_and_gains_none() {
    run("--hide /", &["env", "/bin/echo"]).fails(127, "No such file");
    run("--read /usr", &["env", "cat", "/etc/passwd"]).fails(1, "No such file");
}

#[test]
fn it_loads_no_private_file_without_a_grant() {
    let library = build("announces.c", &["-shared", "-fPIC"]);
    let place = Place::new().file("private/library.so", std::fs::read(library).unwrap());
    let preloading = ["env", "LD_PRELOAD=private/library.so", "true"];
    place.run("--read /usr --read private", &preloading).prints("loaded\n");
    let refused = place.run("--read /usr", &preloading);
    assert!(refused.stdout.is_empty() && refused.stderr.contains("cannot be preloaded"));

    let loaders = ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"];
    let loader = std::fs::read(loaders[cfg!(target_arch = "aarch64") as usize]).unwrap();
    let program = build("dies.c", &["-Wl,--dynamic-linker=private/loader"]);
    let place = place.executable("private/loader", loader);
    let place = place.executable("program", std::fs::read(program).unwrap());
    place.native(&["env", "./program", "nothing"]).prints("");
    place.run("--read program", &["env", "./program", "nothing"]).fails(127, "No such file");
}

#[test]
fn the_deadline_and_the_memory_limit_stay() {
    let again = "exec sh -c \"$0\" \"$0\"";
    run("--read /usr --timeout 2s", &["sh", "-c", again, again]).fails(124, "timed out after 2s");
    let program = build("dies.c", &[]);
    let place = Place::new().executable("dies", std::fs::read(program).unwrap());
    place.run("--read . --timeout 2s", &["env", "./dies", "spin"]).fails(124, "timed out");
    place.run("--read . --memory 64M", &["env", "./dies", "unchecked"]).fails(137, "out of memory");
}
