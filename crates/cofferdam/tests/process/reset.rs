//! A rollback keeps the child, and the next call finds nothing of the last one in it.

use std::fs::File;
use std::time::Duration;

use cofferdam::{Domain, ErrorKind, Image, Ptr, Result, Signature};
use testkit::observe::Process;
use testkit::{child, needs};

use crate::{load_tenant, policy};

/// A domain of `marks.c` that has been used and rolled back, and its child.
struct Marked {
    image: Image,
    domain: Domain,
    process: Process,
}

impl Marked {
    fn new() -> Self {
        let flags = ["-Wno-array-bounds", "-Wno-stringop-overread", "-fno-stack-protector"];
        let image = Image::open_with(testkit::guest_library("marks.c", &flags), &policy()).unwrap();
        let domain = image.spawn().unwrap();
        let mut marked = Self { image, domain, process: Process::this() };
        marked.process = Process::started_by(|| assert_eq!(marked.find_marks(), 0));
        marked.domain.rollback().unwrap();
        marked
    }

    fn call<S: Signature>(&mut self, name: &str, args: S::Args) -> Result<S::Output> {
        self.domain.call(&self.image.function::<S>(name).unwrap(), args)
    }

    fn find_marks(&mut self) -> u64 {
        self.call::<fn(i32) -> u64>("find_marks", (has_base_instructions(),)).unwrap()
    }

    /// Calls until the child spins between calls, as it does in a domain that is not rolled back.
    fn settle(&mut self) {
        let abs = self.image.function::<fn(i32) -> i32>("abs").unwrap();
        (0..100).for_each(|_| _ = self.domain.call(&abs, (1,)).unwrap());
    }

    #[track_caller]
    fn assert_rollback_cleans(&mut self) {
        self.domain.rollback().unwrap();
        assert_eq!(self.find_marks(), 0);
    }
}

fn has_base_instructions() -> i32 {
    // SAFETY: it takes only a number.
    (unsafe { libc::getauxval(libc::AT_HWCAP2) } & 2) as i32
}

fn with_reset(test: impl FnOnce()) {
    needs::linux(5, 19);
    child::passes(test);
}

#[test]
fn no_register_mail_or_signal_state_survives() {
    with_reset(|| {
        for is_settled in [false, true] {
            let mut marked = Marked::new();
            if is_settled {
                marked.settle();
            }
            marked.call::<fn(i32)>("leave_marks", (has_base_instructions(),)).unwrap();
            marked.assert_rollback_cleans();
            assert!(!marked.process.is_gone());
        }
    });
}

#[test]
fn no_mapping_survives() {
    /// Where a new child has the list of its first mappings.
    const FIRST_STEPS: u64 = (1 << 44) + (4 << 30);
    type Map = fn(u64, usize, i32, i32, i32, i64) -> u64;
    with_reset(|| {
        for is_guests in [true, false] {
            let mut marked = Marked::new();
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let pages = marked.call::<Map>("mmap", (0, 1 << 20, 3, flags, -1, 0)).unwrap();
            marked.call::<fn(u64, i32, usize)>("memset", (pages, 1, 100)).unwrap();
            marked.assert_rollback_cleans();
            assert!(!marked.process.is_gone());

            let address = if is_guests { pages } else { FIRST_STEPS };
            let read = marked.call::<fn(u64) -> usize>("strlen", (address,));
            assert_eq!(read.unwrap_err().kind(), ErrorKind::BadRead);
        }
    });
}

#[test]
fn a_large_job_takes_no_page_faults_once_it_has_run_before() {
    const BYTES: usize = 4 << 20;
    with_reset(|| {
        let mut marked = Marked::new();
        let stat = format!("/proc/{}/stat", marked.process.0);
        let faults = || -> u64 {
            std::fs::read_to_string(&stat).unwrap().split(' ').nth(9).unwrap().parse().unwrap()
        };
        // A pause of a second, as on a loaded machine, gives the pages back.
        child::wait_until(|| {
            let before = faults();
            let block = marked.call::<fn(usize) -> u64>("malloc", (BYTES,)).unwrap();
            marked.call::<fn(u64, i32, usize)>("memset", (block, 1, BYTES)).unwrap();
            marked.domain.rollback().unwrap();
            faults() - before < 50
        });
    });
}

#[test]
fn a_guest_that_parks_in_place_of_the_stub_gains_nothing() {
    const TRAP: u64 = 1 << 8;
    const DIRECTION_AND_ALIGNMENT: u64 = 1 << 10 | 1 << 18;
    // Before that, a child parks only when a rollback asks it to.
    needs::linux(6, 6);
    child::passes(|| {
        // The flags, the blocked signals, whether one is pending, and whether the child stays.
        for (flags, blocked, has_signal, stays) in [
            (DIRECTION_AND_ALIGNMENT, 0, false, true),
            (0, u64::MAX, false, true),
            (TRAP, 0, false, false),
            (0, 0, true, false),
            (0, u64::MAX, true, false),
        ] {
            let mut marked = Marked::new();
            marked.call::<fn(u64, u64)>("pretend_to_park", (flags, blocked)).unwrap();
            if has_signal {
                marked.process.send(libc::SIGCONT);
            }
            marked.assert_rollback_cleans();
            assert_eq!(marked.process.is_gone(), !stays, "{flags:#x}, {blocked:#x}, {has_signal}");
        }
    });
}

#[test]
fn a_guest_that_runs_on_and_answers_for_the_stub_is_stopped() {
    with_reset(|| {
        let mut marked = Marked::new();
        for report in 1..=4 {
            marked.settle();
            marked.call::<fn(u32)>("pretend_to_obey", (report,)).unwrap();
            marked.assert_rollback_cleans();
        }
    });
}

#[test]
fn a_fault_or_a_timeout_ends_the_child() {
    with_reset(|| {
        let mut marked = Marked::new();
        marked.call::<fn(u64) -> usize>("strlen", (0,)).unwrap_err();
        marked.assert_rollback_cleans();
        assert!(marked.process.is_gone());

        let mut marked = Marked::new();
        marked.domain.set_timeout(Some(Duration::from_millis(20)));
        let error = marked.call::<fn(u32) -> u32>("sleep", (100,)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        marked.domain.set_timeout(None);
        marked.assert_rollback_cleans();
        assert!(marked.process.is_gone());
    });
}

#[test]
fn a_kept_child_sleeps_and_may_be_killed() {
    with_reset(|| {
        let mut marked = Marked::new();
        child::wait_until(|| !marked.process.is_in_state('R'));
        marked.process.send(libc::SIGKILL);
        child::wait_until(|| marked.process.is_in_state('Z'));
        assert_eq!(marked.find_marks(), 0);
    });
}

#[test]
fn a_call_after_a_rollback_has_its_threads_priority() {
    with_reset(|| {
        let tenant = load_tenant();
        let mut domain = tenant.spawn();
        tenant.count(&mut domain);
        domain.rollback().unwrap();
        let lower = rustix::process::nice(1).unwrap();
        tenant.count(&mut domain);
        let [guest] = Process::this().children()[..] else { panic!("there is one guest") };
        let guest = rustix::process::Pid::from_raw(guest.0);
        assert_eq!(rustix::process::getpriority_process(guest).unwrap(), lower);
    });
}

#[test]
fn a_file_that_the_guest_has_mapped_is_closed() {
    type Map = fn(u64, usize, i32, i32, i32, i64) -> i64;
    with_reset(|| {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(4096).unwrap();
        let libc = Image::open_with("libc.so.6", &policy().write(file.path())).unwrap();
        let mut domain = libc.spawn().unwrap();
        let path = domain.copy_in_c_string(file.path().to_str().unwrap()).unwrap();
        let open = libc.function::<fn(Ptr<u8>, i32) -> i32>("open").unwrap();
        let number = domain.call(&open, (Ptr::at(path.address()), libc::O_RDWR)).unwrap();
        let flock = libc.function::<fn(i32, i32) -> i32>("flock").unwrap();
        assert_eq!(domain.call(&flock, (number, libc::LOCK_EX)).unwrap(), 0);
        let map = libc.function::<Map>("mmap").unwrap();
        assert!(domain.call(&map, (0, 4096, 3, libc::MAP_SHARED, number, 0)).unwrap() > 0);

        let other = File::open(file.path()).unwrap();
        let lock = || rustix::fs::flock(&other, rustix::fs::FlockOperation::NonBlockingLockShared);
        lock().unwrap_err();
        domain.rollback().unwrap();
        lock().unwrap();
    });
}
