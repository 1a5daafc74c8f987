//! Running a test in a process of its own, and looking at that process.

use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// The environment variable that is set in a test program that a test has started.
pub const CHILD: &str = "COFFERDAM_TEST_CHILD";

/// Not zero, which the test harness would also give if it found no such test.
pub const PASSED: i32 = 77;

/// Only ends a test that hangs.
static PATIENCE: LazyLock<Duration> =
    LazyLock::new(|| Duration::from_secs(if crate::needs::is_emulated() { 900 } else { 120 }));

pub struct Ended {
    pub status: ExitStatus,
    pub output: String,
}

impl Ended {
    #[track_caller]
    pub fn assert_exit(&self, code: i32) {
        assert_eq!(self.status.code(), Some(code), "{}\n{}", self.status, self.output);
    }

    #[track_caller]
    pub fn assert_signal(&self, signal: i32) {
        assert_eq!(self.status.signal(), Some(signal), "{}\n{}", self.status, self.output);
    }
}

/// Runs `body`, a closure written in the test function itself, in a new process, where it must pass.
#[track_caller]
pub fn passes(body: impl FnOnce()) {
    run(&[], body).assert_exit(PASSED);
}

/// Starts this program again for the one test in which the closure `body` is written.
pub fn run(environment: &[(&str, &str)], body: impl FnOnce()) -> Ended {
    if is_child() {
        set_limit(libc::RLIMIT_CORE, 0);
        body();
        exit(PASSED);
    }
    let path = std::any::type_name_of_val(&body).trim_end_matches("::{{closure}}");
    let (_program, test) = path.split_once("::").unwrap();
    // A child that has lowered its limits could not run the compiler.
    crate::tenant::library();
    let mut log = tempfile::tempfile().unwrap();
    let mut child = this_program()
        .args([test, "--exact", "--nocapture"])
        .env(CHILD, "1")
        .envs(environment.iter().copied())
        .stdout(log.try_clone().unwrap())
        .stderr(log.try_clone().unwrap())
        .spawn()
        .unwrap();
    if !comes_true(|| child.try_wait().unwrap().is_some()) {
        child.kill().unwrap();
    }
    let (status, mut output) = (child.wait().unwrap(), String::new());
    log.rewind().and_then(|()| log.read_to_string(&mut output)).unwrap();
    Ended { status, output }
}

pub fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

pub fn this_program() -> Command {
    Command::new(std::env::current_exe().unwrap())
}

/// Runs one test again through `command`, which names this program or a copy of it. Returns the
/// standard output.
#[track_caller]
pub fn rerun(test: &str, command: &mut Command) -> String {
    let output = crate::succeed(command.args(["--exact", test]).env(CHILD, "1"));
    assert!(output.contains(" 1 passed"), "{output}");
    output
}

pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` ends the process, and runs nothing on the way.
    unsafe { libc::_exit(code) }
}

/// A forked copy of this process.
#[must_use]
pub struct Forked(libc::pid_t);

/// `None` in the child, which must end with [`finish`].
pub fn fork() -> Option<Forked> {
    // SAFETY: glibc keeps its allocator usable in the child; the rest is what is being tested.
    unsafe {
        match libc::fork() {
            -1 => panic!("cannot fork"),
            0 => {
                libc::alarm(PATIENCE.as_secs() as u32 / 2);
                None
            }
            child => Some(Forked(child)),
        }
    }
}

pub fn finish(body: impl FnOnce()) -> ! {
    exit(if catch_unwind(AssertUnwindSafe(body)).is_ok() { PASSED } else { 1 })
}

/// Runs `body` in a forked copy of this process, where it must pass.
#[track_caller]
pub fn passes_in_fork(body: impl FnOnce()) {
    fork().unwrap_or_else(|| finish(body)).assert_passes();
}

impl Forked {
    pub fn id(&self) -> libc::pid_t {
        self.0
    }

    #[track_caller]
    pub fn assert_passes(self) {
        let mut status = 0;
        // SAFETY: the status is a local.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        let status = ExitStatus::from_raw(status);
        assert_eq!(status.code(), Some(PASSED), "the forked child: {status}");
    }
}

#[track_caller]
pub fn wait_until(condition: impl FnMut() -> bool) {
    assert!(comes_true(condition), "it never happened");
}

fn comes_true(mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > *PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

/// Sets the soft limit, and returns the one before.
pub fn set_limit(resource: libc::__rlimit_resource_t, value: u64) -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the limit is a local.
    unsafe {
        assert_eq!(libc::getrlimit(resource, &mut limit), 0);
        assert_eq!(libc::setrlimit(resource, &libc::rlimit { rlim_cur: value, ..limit }), 0);
    }
    limit.rlim_cur
}

pub fn mappings() -> String {
    std::fs::read_to_string("/proc/self/maps").unwrap()
}

pub fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn threads_named(name: &str) -> usize {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|each| each.trim_end() == name).count()
}
