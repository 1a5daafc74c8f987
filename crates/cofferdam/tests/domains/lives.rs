//! What differs from one life of a domain to the next, and what a rollback must not undo.

use std::collections::HashSet;
use std::fs::{self, File};
use std::sync::LazyLock;

use cofferdam::{ErrorKind, Image, Ptr};
use rustix::fs::{FlockOperation, fcntl_lock};
use testkit::{fails, guest_library, open, policy};

use crate::support::Guest;

static LIVES: LazyLock<Image> = LazyLock::new(|| {
    open(guest_library("domains/lives.c", &["-pthread", "-fstack-protector-all"]))
});

/// What `function` gives first in each of several lives from the guest's present state.
fn in_each_life(guest: &mut Guest, function: &str, then: impl Fn(&mut Guest)) -> Vec<u64> {
    let checkpoint = guest.checkpoint().unwrap();
    let live = |guest: &mut Guest| {
        let value = guest.run::<fn() -> u64>(function, ());
        then(guest);
        fails(guest.attempt::<fn()>("crash", ()), ErrorKind::Abort, "");
        value
    };
    let mut clones = Vec::from_iter((0..2).filter_map(|_| guest.cloned(&checkpoint)));
    clones.iter_mut().chain([guest]).flat_map(|guest| [live(guest), live(guest)]).collect()
}

#[track_caller]
fn assert_all_differ(values: Vec<u64>) {
    assert_eq!(HashSet::<&u64>::from_iter(&values).len(), values.len(), "{values:x?}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn each_life_has_its_own_canary_and_suspended_frames_still_return() {
    let mut guest = Guest::of(&LIVES);
    let [first, again] = [(); 2].map(|()| guest.run::<fn() -> u64>("canary", ()));
    assert!(first == again && first as u8 == 0);
    assert_ne!(Guest::of(&LIVES).run::<fn() -> u64>("canary", ()), first);
    assert_all_differ(in_each_life(&mut guest, "canary", |_| ()));

    guest.run::<fn()>("suspend_frames", ());
    let finish = |guest: &mut Guest| assert_eq!(guest.run::<fn() -> i32>("finish_frames", ()), 2);
    assert_all_differ(in_each_life(&mut guest, "canary", finish));
}

#[test]
fn fork_handlers_run_once_in_each_life() {
    // With many, the C library moves its list to the heap.
    for others in [0, 100] {
        let mut guest = Guest::of(&LIVES);
        guest.run::<fn(i32)>("watch_forks", (others,));
        let drawn = guest.run::<fn() -> u64>("draw", ());
        guest.checkpoint().unwrap();
        assert_eq!(guest.run::<fn() -> u64>("draw", ()), drawn.wrapping_add(1));
        assert_all_differ(in_each_life(&mut guest, "draw", |guest| {
            let [first, second] = [(); 2].map(|()| guest.run::<fn() -> u64>("draw", ()));
            assert_eq!(second, first.wrapping_add(1));
        }));
    }
}

impl Guest {
    fn open_file(&mut self, path: &std::path::Path, flags: i32) -> i32 {
        let path = self.path(path);
        self.run::<fn(Ptr<u8>, i32, u32) -> i32>("open", (path, flags, 0o600))
    }

    fn write_text(&mut self, fd: i32, text: &str) {
        let bytes = self.path(text);
        self.run::<fn(i32, Ptr<u8>, usize) -> isize>("write", (fd, bytes, text.len()));
    }

    fn seek(&mut self, fd: i32, distance: i64, whence: i32) -> i64 {
        self.run::<fn(i32, i64, i32) -> i64>("lseek", (fd, distance, whence))
    }
}

#[test]
fn a_rollback_keeps_the_position_of_a_file_only_if_it_was_written() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut guest) =
        (folder.path().join("log"), Guest::under(policy().write(folder.path())));
    let writer = guest.open_file(&path, libc::O_RDWR | libc::O_CREAT);
    let reader = guest.open_file(&path, libc::O_RDWR);
    guest.checkpoint().unwrap();

    guest.write_text(writer, "one ");
    guest.seek(reader, 2, libc::SEEK_SET);
    guest.crash();
    assert_eq!(guest.seek(reader, 0, libc::SEEK_CUR), 0);
    guest.crash();
    guest.write_text(writer, "two ");
    guest.seek(writer, 0, libc::SEEK_SET);
    guest.write_text(writer, "O");
    guest.run::<fn(i32) -> i32>("close", (writer,));
    guest.crash();
    guest.write_text(writer, "end");
    guest.checkpoint().unwrap();
    guest.seek(writer, 1, libc::SEEK_SET);
    guest.write_text(writer, "N");
    guest.crash();
    guest.write_text(writer, "s");
    assert_eq!(fs::read_to_string(path).unwrap(), "ONe two ends");
}

#[test]
fn the_hosts_locks_outlast_all_that_a_guest_closes() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("database");
    let file = File::create(&path).unwrap();
    let name = path.canonicalize().unwrap();
    let descriptors = || {
        let all = fs::read_dir("/proc/self/fd").unwrap().flatten();
        all.filter(|it| fs::read_link(it.path()).is_ok_and(|target| target == name)).count()
    };
    let is_locked = || {
        let test =
            "import fcntl, sys; fcntl.lockf(open(sys.argv[1]), fcntl.LOCK_SH | fcntl.LOCK_NB)";
        let other = std::process::Command::new("python3").args(["-c", test]).arg(&path).output();
        String::from_utf8(other.unwrap().stderr).unwrap().contains("BlockingIOError")
    };
    fcntl_lock(&file, FlockOperation::LockExclusive).unwrap();

    let mut guest = Guest::under(policy().write(folder.path()));
    for round in 0..20 {
        let fd = guest.open_file(&path, [libc::O_RDONLY, libc::O_RDWR][round % 2]);
        guest.open_file(format!("/dev/fd/{fd}").as_ref(), libc::O_RDONLY);
        guest.run::<fn(i32, i32) -> i32>("flock", (fd, libc::LOCK_EX));
        assert_eq!(guest.run::<fn(i32) -> i32>("close", (fd,)), 0);
        guest.crash();
    }
    assert!(is_locked() && descriptors() < 8);
    rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive).unwrap();

    fcntl_lock(&file, FlockOperation::Unlock).unwrap();
    assert!(!is_locked());
    // Its next close lets go of a file that has been removed.
    let removed = format!("{} (deleted)", name.display());
    drop((fs::remove_file(&path), file));
    guest.open_file(&folder.path().join("other"), libc::O_RDWR | libc::O_CREAT);
    guest.crash();
    let mut all = fs::read_dir("/proc/self/fd").unwrap().flatten();
    assert!(!all.any(|it| fs::read_link(it.path()).is_ok_and(|target| *target == *removed)));
}
