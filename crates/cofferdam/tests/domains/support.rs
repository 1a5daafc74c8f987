//! The guests, and short ways to call them and to check errors.

use std::ops::{Deref, DerefMut};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use cofferdam::{Checkpoint, Domain, ErrorKind, Function, Image, Policy, Ptr, Result, Signature};
use testkit::{clone_of, fails, guest_library, open};

/// For calls that would never end. No test needs anything to finish within it.
pub const SOON: Option<Duration> = Some(Duration::from_millis(30));

pub type Unary = fn(i64) -> i64;
pub type Apply = fn(Function<Unary>, i64) -> i64;

pub static BASIC_FILE: LazyLock<PathBuf> =
    LazyLock::new(|| guest_library("domains/basic.c", &["-pthread"]));
pub static RUNTIME_FILE: LazyLock<PathBuf> =
    LazyLock::new(|| guest_library("domains/runtime.cpp", &["-fopenmp"]));
pub static BASIC: LazyLock<Image> = LazyLock::new(|| open(&*BASIC_FILE));
pub static RUNTIME: LazyLock<Image> = LazyLock::new(|| open(&*RUNTIME_FILE));

/// A library whose `answer` returns this.
pub fn answering(answer: i32) -> PathBuf {
    guest_library("domains/tiny.c", &[&format!("-DANSWER={answer}")])
}

/// A domain whose functions can be called by name.
pub struct Guest {
    pub image: Image,
    pub domain: Domain,
}

impl Guest {
    pub fn of(image: &Image) -> Self {
        Self { image: image.clone(), domain: image.spawn().unwrap() }
    }

    pub fn basic() -> Self {
        Self::of(&BASIC)
    }

    pub fn under(policy: Policy) -> Self {
        Self::of(&Image::open_with(&*BASIC_FILE, &policy).unwrap())
    }

    /// See [`clone_of`].
    #[track_caller]
    pub fn cloned(&self, checkpoint: &Checkpoint) -> Option<Self> {
        Some(Self { image: self.image.clone(), domain: clone_of(checkpoint)? })
    }

    pub fn attempt<S: Signature>(&mut self, name: &str, args: S::Args) -> Result<S::Output> {
        self.domain.call(&self.image.function::<S>(name).unwrap(), args)
    }

    #[track_caller]
    pub fn run<S: Signature>(&mut self, name: &str, args: S::Args) -> S::Output {
        self.attempt::<S>(name, args).unwrap()
    }

    /// Adds one to the guest's counter, which is zero as loaded.
    #[track_caller]
    pub fn count(&mut self) -> i64 {
        self.run::<fn() -> i64>("count", ())
    }

    #[track_caller]
    pub fn crash(&mut self) {
        fails(self.attempt::<fn()>("crash", ()), ErrorKind::BadWrite, "crash");
    }

    pub fn peek(&mut self, address: Ptr<i64>) -> Result<i64> {
        self.attempt::<fn(Ptr<i64>) -> i64>("peek", (address,))
    }

    pub fn poke(&mut self, address: Ptr<i64>, value: i64) -> Result<()> {
        self.attempt::<fn(Ptr<i64>, i64)>("poke", (address, value))
    }

    pub fn path(&mut self, path: impl AsRef<Path>) -> Ptr<u8> {
        self.copy_in_c_string(path.as_ref().as_os_str().as_bytes()).unwrap()
    }

    /// Anonymous pages that can be read and written, or `MAP_FAILED`.
    pub fn map(&mut self, length: usize) -> Ptr<i64> {
        let (rights, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        self.run::<fn(u64, usize, i32, i32, i32, i64) -> Ptr<i64>>(
            "mmap",
            (0, length, rights, flags, -1, 0),
        )
    }

    #[track_caller]
    pub fn was_refused(&self, words: &str) {
        let refusals: Vec<_> = self.refusals().iter().map(ToString::to_string).collect();
        assert!(refusals.iter().any(|each| each.contains(words)), "no {words:?} in {refusals:?}");
    }
}

impl Deref for Guest {
    type Target = Domain;

    fn deref(&self) -> &Domain {
        &self.domain
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Domain {
        &mut self.domain
    }
}
