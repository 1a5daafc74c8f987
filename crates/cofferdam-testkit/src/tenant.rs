//! The general-purpose guest, `tenant.c`.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cofferdam::{Access, Domain, ErrorKind, Function, Image, Pool, Ptr, Region, Result, Signature};

use crate::child;

/// What each argument of `fail` leads to.
pub const FAILURES: [ErrorKind; 6] = [
    ErrorKind::BadRead,
    ErrorKind::BadWrite,
    if cfg!(target_arch = "x86_64") { ErrorKind::DivisionByZero } else { ErrorKind::BadJump },
    ErrorKind::IllegalInstruction,
    ErrorKind::Abort,
    ErrorKind::Exited,
];

pub type Unary = fn(u64) -> u64;

pub fn library() -> &'static Path {
    static BUILT: LazyLock<PathBuf> =
        LazyLock::new(|| crate::guest_library("tenant.c", &["-pthread"]));
    &BUILT
}

/// The sum of the numbers to `last`.
pub fn triangle(last: u64) -> u64 {
    last * (last + 1) / 2
}

#[derive(Clone)]
pub struct Tenant {
    pub image: Image,
    pub count: Function<fn() -> u64>,
    pub fail: Function<Unary>,
    pub spin: Function<fn()>,
    pub recurse: Function<Unary>,
    pub wander: Function<Unary>,
    pub meet: Function<fn(Ptr<u8>) -> u64>,
    pub call_back: Function<fn(Function<Unary>, u64) -> u64>,
}

impl Tenant {
    pub fn load() -> Self {
        Self::open(library()).unwrap()
    }

    /// For tests that share a process, and so can share one load.
    pub fn shared() -> &'static Self {
        static LOADED: LazyLock<Tenant> = LazyLock::new(Tenant::load);
        &LOADED
    }

    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, &crate::policy())
    }

    pub fn open_with(path: &Path, policy: &cofferdam::Policy) -> Result<Self> {
        let image = Image::open_with(path, policy)?;
        Ok(Self {
            count: image.function("count")?,
            fail: image.function("fail")?,
            spin: image.function("spin")?,
            recurse: image.function("recurse")?,
            wander: image.function("wander")?,
            meet: image.function("meet")?,
            call_back: image.function("call_back")?,
            image,
        })
    }

    pub fn function<S: Signature>(&self, name: &str) -> Function<S> {
        self.image.function(name).unwrap()
    }

    pub fn spawn(&self) -> Domain {
        self.image.spawn().unwrap()
    }

    pub fn pool(&self, capacity: usize) -> Pool {
        let image = self.image.clone();
        Pool::new(capacity, move || image.spawn()).unwrap()
    }

    #[track_caller]
    pub fn count(&self, domain: &mut Domain) -> u64 {
        domain.call(&self.count, ()).unwrap()
    }

    #[track_caller]
    pub fn assert_contains_faults(&self, domain: &mut Domain) {
        for (how, kind) in (0..).zip(FAILURES) {
            assert_eq!(domain.call(&self.fail, (how,)).unwrap_err().kind(), kind);
            assert_eq!(self.count(domain), 1);
        }
    }

    #[track_caller]
    pub fn assert_meets_deadlines(&self, domain: &mut Domain) {
        domain.set_timeout(Some(Duration::from_millis(3)));
        for endless in [self.spin, self.function("doze")] {
            assert_eq!(domain.call(&endless, ()).unwrap_err().kind(), ErrorKind::Timeout);
        }
        domain.set_timeout(None);
    }

    /// Uses a little of everything, in a new domain.
    #[track_caller]
    pub fn exercise(&self) {
        let mut domain = self.spawn();
        self.assert_contains_faults(&mut domain);
        self.assert_meets_deadlines(&mut domain);
        for (name, value, result) in [
            ("wander", 100, triangle(100)),
            ("recurse", 200_000, triangle(200_000)),
            ("increment_on_a_thread", 4, 5),
            ("compile_and_run", 9, 9),
        ] {
            let function = self.function::<Unary>(name);
            assert_eq!(domain.call(&function, (value,)).unwrap(), result, "{name}");
        }
        let double = domain.callback::<Unary>(|_, (value,)| Ok(2 * value)).unwrap();
        assert_eq!(domain.call(&self.call_back, (double, 20)).unwrap(), 41);
        assert_eq!(domain.read(Ptr::<u64>::at(8)).unwrap_err().kind(), ErrorKind::BadPointer);

        let meeting = Meeting::new();
        meeting.end(7);
        assert_eq!(meeting.attend(self, &mut domain).unwrap(), 7);

        assert_eq!(self.count(&mut domain), 1);
        let mut clone = crate::clone_of(&domain.checkpoint().unwrap()).unwrap_or(domain);
        assert_eq!(self.count(&mut clone), 2);
    }
}

/// Holds a guest in the middle of a call for as long as the test needs.
#[derive(Clone)]
pub struct Meeting(pub Region);

impl Meeting {
    pub fn new() -> Self {
        Self(Region::new(16).unwrap())
    }

    pub fn attend(&self, tenant: &Tenant, domain: &mut Domain) -> Result<u64> {
        domain.grant(&self.0, Access::ReadWrite)?;
        domain.call(&tenant.meet, (self.0.ptr(),))
    }

    /// How many guests have come.
    pub fn entered(&self) -> usize {
        self.flags()[0].load(Ordering::SeqCst) as usize
    }

    pub fn wait_for_guest(&self) {
        child::wait_until(|| self.entered() != 0);
    }

    /// Has the call return `result`, which is not zero.
    pub fn end(&self, result: u64) {
        self.flags()[1].store(result, Ordering::SeqCst);
    }

    fn flags(&self) -> &[AtomicU64; 2] {
        // SAFETY: the Region is aligned and large enough, and is only ever used a word at a time.
        unsafe { &*self.0.as_host_ptr().cast() }
    }
}
