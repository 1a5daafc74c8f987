//! Hosts that do as daemons do after they have loaded a library, with no thought for Cofferdam.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use cofferdam::{Engine, ErrorKind, Function, Image, Ptr};
use testkit::seccomp::forbid;
use testkit::tenant::{self, Tenant};
use testkit::{child, handlers, needs};

pub fn forbid_threads() {
    forbid(&[libc::SYS_clone, libc::SYS_clone3], libc::EAGAIN);
}

/// Closes all but the standard streams, and gives their numbers to files that can be checked.
pub fn replace_descriptors() -> Vec<File> {
    // SAFETY: the tests that do this hold no descriptor of their own.
    assert_eq!(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) }, 0);
    Vec::from_iter((0..64).map(|_| tempfile::tempfile().unwrap()))
}

#[track_caller]
pub fn assert_untouched(files: Vec<File>) {
    for mut file in files {
        file.write_all(b"mine").unwrap();
        assert_eq!(file.metadata().unwrap().len(), 4);
    }
}

#[test]
fn signals_can_be_blocked_after_the_first_call() {
    child::passes(|| {
        let tenant = Tenant::load();
        let mut domain = tenant.spawn();
        tenant.count(&mut domain);
        handlers::block_all();
        tenant.assert_contains_faults(&mut domain);
        handlers::block_all();
        tenant.assert_meets_deadlines(&mut domain);
        assert!(handlers::is_blocked(libc::SIGTERM));
    });
}

#[test]
fn the_hosts_sigurg_stays_ignored_between_deadlines() {
    child::passes(|| {
        let tenant = Tenant::load();
        tenant.assert_meets_deadlines(&mut tenant.spawn());
        child::wait_until(|| {
            // SAFETY: zeros are a valid `sigaction`, which is only read.
            unsafe {
                let mut action: libc::sigaction = std::mem::zeroed();
                libc::sigaction(libc::SIGURG, std::ptr::null(), &mut action);
                action.sa_sigaction == libc::SIG_DFL
            }
        });
        // SAFETY: ignoring a signal is always valid.
        unsafe { libc::signal(libc::SIGURG, libc::SIG_IGN) };
        tenant.assert_meets_deadlines(&mut tenant.spawn());
    });
}

#[test]
fn a_worker_that_can_start_no_thread_has_deadlines_and_cancellation() {
    // The process engine must start processes.
    needs::engine(&[Engine::Translate, Engine::Keys]);
    child::passes(|| {
        let tenant = Tenant::load();
        let mut domain = tenant.spawn();
        tenant.assert_meets_deadlines(&mut domain);
        child::passes_in_fork(|| {
            forbid_threads();
            tenant.exercise();
            domain.canceller().unwrap().cancel();
            assert_eq!(domain.call(&tenant.spin, ()).unwrap_err().kind(), ErrorKind::Cancelled);
            assert_eq!(child::threads_named("cofferdam-watch"), 0);

            // With no timer either, nothing would end the call.
            domain.set_timeout(Some(Duration::from_secs(1)));
            let before = child::set_limit(libc::RLIMIT_SIGPENDING, 0);
            assert!(domain.call(&tenant.spin, ()).unwrap_err().to_string().contains("ulimit"));
            child::set_limit(libc::RLIMIT_SIGPENDING, before);
            tenant.assert_meets_deadlines(&mut domain);
        });
    });
}

pub fn can_open(image: &Image, path: &std::path::Path) -> cofferdam::Result<bool> {
    let (mut domain, open) = (image.spawn()?, image.function::<fn(Ptr<u8>, i32) -> i32>("open")?);
    let path = domain.copy_in_c_string(path.as_os_str().as_encoded_bytes())?;
    Ok(domain.call(&open, (path, 0))? >= 0)
}

#[test]
fn all_descriptors_can_be_closed_and_their_numbers_used_again() {
    child::passes(|| {
        let library = tenant::library();
        let tenant = Tenant::open_with(library, &testkit::policy().read(library)).unwrap();
        let (mut earlier, unused) = (tenant.spawn(), Tenant::load());
        tenant.exercise();
        tenant.count(&mut earlier);

        let files = replace_descriptors();
        tenant.exercise();
        assert!(can_open(&tenant.image, library).unwrap());
        match earlier.call(&tenant.count, ()) {
            Ok(count) => assert_eq!(count, 2),
            // A child's memory is in a file that only a descriptor led to.
            Err(error) => assert_eq!(testkit::engine(), Engine::Process, "{error}"),
        }
        earlier.rollback().unwrap();
        assert_eq!(tenant.count(&mut earlier), 1);
        Tenant::load().exercise();
        drop((tenant, earlier, unused));
        assert_untouched(files);
    });
}

#[test]
fn only_the_later_descriptors_can_be_closed() {
    child::passes(|| {
        let (_first, boundary) = (Tenant::load(), tempfile::tempfile().unwrap());
        let gaps = Vec::from_iter((0..8).map(|_| tempfile::tempfile().unwrap()));
        let last =
            gaps.iter().chain([&boundary]).map(std::os::fd::AsRawFd::as_raw_fd).max().unwrap();
        let later = Tenant::load();
        // SAFETY: this test holds no descriptor above that one.
        assert_eq!(unsafe { libc::syscall(libc::SYS_close_range, last + 1, u32::MAX, 0) }, 0);
        let files = Vec::from_iter((0..32).map(|_| tempfile::tempfile().unwrap()));
        later.exercise();
        drop(later);
        assert_untouched(files);
    });
}

#[test]
fn both_sides_of_a_fork_add_to_a_guests_log() {
    child::passes(|| {
        let folder = tempfile::tempdir().unwrap();
        let libc = Image::open_with("libc.so.6", &testkit::policy().write(folder.path())).unwrap();
        let (mut domain, path) = (libc.spawn().unwrap(), folder.path().join("log"));
        let name = domain.copy_in_c_string(path.as_os_str().as_encoded_bytes()).unwrap();
        let create = libc.function::<fn(Ptr<u8>, u32) -> i32>("creat").unwrap();
        let write = libc.function::<fn(i32, Ptr<u8>, usize)>("write").unwrap();
        let log = domain.call(&create, (name, 0o600)).unwrap();
        let mut add = |text: &str| {
            let bytes = domain.copy_in(text.as_bytes()).unwrap();
            domain.call(&write, (log, bytes, text.len())).unwrap();
        };
        add("start ");
        child::passes_in_fork(|| add("child "));
        add("parent");
        assert_eq!(fs::read_to_string(path).unwrap(), "start child parent");
    });
}

#[test]
fn a_fork_handler_can_wait_for_a_lock_that_is_held_across_calls() {
    use std::sync::atomic::AtomicU8;
    use std::sync::atomic::Ordering::SeqCst;
    static STAGE: AtomicU8 = AtomicU8::new(0);
    extern "C" fn prepare() {
        STAGE.store(1, SeqCst);
        child::wait_until(|| STAGE.load(SeqCst) == 2);
    }
    child::passes(|| {
        // SAFETY: the handler is a plain function.
        assert_eq!(unsafe { libc::pthread_atfork(Some(prepare), None, None) }, 0);
        let tenant = Tenant::load();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                child::wait_until(|| STAGE.load(SeqCst) == 1);
                tenant.count(&mut tenant.spawn());
                STAGE.store(2, SeqCst);
            });
            child::passes_in_fork(|| ());
        });
    });
}

#[test]
fn paths_are_confined_without_openat2() {
    child::passes(|| {
        forbid(&[libc::SYS_openat2], libc::ENOSYS);
        let folder = tempfile::tempdir().unwrap();
        let at = |path: &str| folder.path().join(path);
        fs::create_dir_all(at("granted/deep")).unwrap();
        ["secret", "granted/deep/file"].into_iter().for_each(|it| fs::write(at(it), "").unwrap());
        for (link, target) in [("granted/out", ".."), ("granted/in", "deep")] {
            std::os::unix::fs::symlink(target, at(link)).unwrap();
        }
        let libc = Image::open_with("libc.so.6", &testkit::policy().read(at("granted"))).unwrap();
        for path in ["granted/deep/file", "granted/in/file", "granted/in/../deep/."] {
            assert!(can_open(&libc, &at(path)).unwrap(), "{path}");
        }
        for path in ["secret", "granted/out/secret", "granted/../secret"] {
            assert_eq!(can_open(&libc, &at(path)).unwrap_err().kind(), ErrorKind::Refused);
        }
    });
}

#[test]
fn a_guest_hears_of_the_hosts_fork_through_its_handlers() {
    child::passes(|| {
        let image = testkit::open(testkit::guest_library("domains/lives.c", &["-pthread"]));
        let draw = image.function::<fn() -> u64>("draw").unwrap();
        let mut domain = image.spawn().unwrap();
        domain.call(&image.function::<fn(i32)>("watch_forks").unwrap(), (0,)).unwrap();
        let next = domain.call(&draw, ()).unwrap() + 1;
        child::passes_in_fork(|| assert_ne!(domain.call(&draw, ()).unwrap(), next));

        let parent = std::process::id();
        let fork = domain.callback::<fn() -> f64>(move |domain, ()| {
            child::passes_in_fork(|| assert_ne!(domain.call(&draw, ()).unwrap(), next));
            child::fork().into_iter().for_each(child::Forked::assert_passes);
            Ok(2.5)
        });
        let draw_after = image.function::<fn(Function<fn() -> f64>) -> u64>("draw_after").unwrap();
        let drawn = domain.call(&draw_after, (fork.unwrap(),));
        if std::process::id() != parent {
            child::finish(|| assert!(![0, next].contains(&drawn.unwrap())));
        }
        assert_eq!(drawn.unwrap(), next);
    });
}
