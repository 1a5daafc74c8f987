//! Mutexes in memory that domains share with each other, and with other processes.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use cofferdam::{Domain, Image, Ptr};
use testkit::{compile, guest_library, policy};

struct Mutex {
    image: Image,
    path: PathBuf,
    _directory: tempfile::TempDir,
}

impl Mutex {
    /// With the domain that has made it, and holds it.
    fn held() -> (Self, Domain) {
        let directory = crate::directory();
        let policy = policy().write(directory.path()).timeout(Duration::from_secs(120));
        let image =
            Image::open_with(guest_library("linux/mutex.c", &["-pthread"]), &policy).unwrap();
        let mutex = Self { image, path: directory.path().join("mutex"), _directory: directory };
        let mut owner = mutex.attach(true);
        assert_eq!(mutex.call(&mut owner, "lock"), 0);
        (mutex, owner)
    }

    fn attach(&self, is_new: bool) -> Domain {
        let mut domain = self.image.spawn().unwrap();
        let path = domain.copy_in_c_string(self.path.as_os_str().as_bytes()).unwrap();
        let attach = self.image.function::<fn(Ptr<u8>, i32) -> i32>("attach").unwrap();
        assert_eq!(domain.call(&attach, (path, is_new.into())).unwrap(), 0);
        domain
    }

    fn call(&self, domain: &mut Domain, name: &str) -> i32 {
        domain.call(&self.image.function::<fn() -> i32>(name).unwrap(), ()).unwrap()
    }

    fn await_waiter(&self, owner: &mut Domain) {
        while self.call(owner, "has_waiters") == 0 {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn native_waiter(&self, owner: &mut Domain) -> Child {
        let waiter =
            Command::new(compile("linux/mutex.c", &["-pthread"])).arg(&self.path).spawn().unwrap();
        self.await_waiter(owner);
        waiter
    }
}

#[test]
fn domains_of_one_image_exclude_and_wake_each_other() {
    let (mutex, mut owner) = Mutex::held();
    let mut other = mutex.attach(false);
    assert_eq!(mutex.call(&mut other, "try_lock"), libc::EBUSY);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| mutex.call(&mut other, "lock"));
        mutex.await_waiter(&mut owner);
        assert_eq!(mutex.call(&mut owner, "unlock"), 0);
        assert_eq!(waiter.join().unwrap(), 0);
    });
}

#[test]
fn unlocking_wakes_another_process() {
    let (mutex, mut owner) = Mutex::held();
    let mut waiter = mutex.native_waiter(&mut owner);
    assert_eq!(mutex.call(&mut owner, "unlock"), 0);
    assert_eq!(waiter.wait().unwrap().code(), Some(0));
}

#[test]
fn a_rollback_or_a_drop_is_the_death_of_the_owner() {
    for ending in [|mut owner: Domain| owner.rollback().unwrap(), drop] {
        let (mutex, mut owner) = Mutex::held();
        let mut waiter = mutex.native_waiter(&mut owner);
        ending(owner);
        assert_eq!(waiter.wait().unwrap().code(), Some(libc::EOWNERDEAD));
    }
}
