//! `--timeout` and `--memory`.

use std::process::Stdio;

use crate::harness::{PYTHON, Place, build, run, wait};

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

/// Runs Python that has `c`, the C library, and `M`, a mebibyte.
fn python(flags: &str, script: &str) -> crate::harness::Ran {
    let start = "import ctypes, os; c = ctypes.CDLL(None); M = 1 << 20\n\
                 for f in c.mmap, c.mremap, c.mprotect: f.argtypes = [ctypes.c_long] * 3\n\
                 c.mmap.restype = c.mremap.restype = ctypes.c_long\n\
                 c.mmap.argtypes = [ctypes.c_long] * 6; c.mremap.argtypes = [ctypes.c_long] * 5\n";
    run(flags, &[PYTHON, "-Sc", &format!("{start}{script}")])
}

#[test]
fn a_refused_fork_does_not_make_shared_memory_free() {
    let script =
        "p = c.mmap(0, 128 * M, 0, 0x21, -1, 0); print(c.fork(), c.mprotect(p, 128 * M, 3))";
    assert_eq!(python("--memory 64M", script).stdout, "-1 -1\n");
}

#[test]
fn moving_a_mapping_does_not_make_its_page_tables_free() {
    let script = "p = c.mmap(0, 1 << 30, 1, 0x22, -1, 0); print(p > 0, c.mremap(p, 1 << 30, 1 << 36, 3, 1 << 37))";
    assert_eq!(python("--memory 64M", script).stdout, "True -1\n");
}

#[test]
fn files_in_memory_share_the_limit_with_other_processes() {
    let script = "(ready, tell), (until, end) = os.pipe(), os.pipe()\n\
                  if not os.fork(): c.mmap(0, 140 * M, 3, 0x22, -1, 0); os.close(end); os.write(tell, b'x'); os.read(until, 1); os._exit(0)\n\
                  os.read(ready, 1); file = os.memfd_create('x'); print(c.ftruncate(file, M), c.ftruncate(file, 140 * M))";
    assert_eq!(python("--memory 200M", script).stdout, "0 -1\n");
}

#[test]
fn a_program_that_the_guest_could_have_written_counts_as_memory() {
    let mut program = std::fs::read("/bin/true").unwrap();
    program.resize(40 << 20, 0);
    let place = Place::new().executable("large", program);
    let command = ["sh", "-c", "exec ./large"];
    assert_eq!(place.run("--memory 64M --write .", &command).status, 0);
    assert!(
        place.run("--memory 32M --write .", &command).stderr.contains("Cannot allocate memory")
    );
}

#[test]
fn arguments_with_no_room_for_the_library_path_are_an_error_of_execve() {
    let script = "try: os.execve('/bin/true', ['x' * 1000] * 2065, {'LD_LIBRARY_PATH': '/usr/lib:' * 800})\n\
                  except OSError as error: print(error.strerror)";
    python("", script).prints("Argument list too long\n");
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
