//! The guest, and what the kernel says of its pages.

use std::ops::{Deref, DerefMut, Range};
use std::path::PathBuf;
use std::sync::LazyLock;

use cofferdam::{Access, Domain, Engine, Image, Policy, Ptr, Result, Signature};
use testkit::over_read::mappings;
use testkit::tenant::Meeting;
use testkit::{child, guest_library, needs};

pub static KEYED: LazyLock<PathBuf> = LazyLock::new(|| guest_library("keyed.c", &[]));

/// Runs `body` in a process of its own, which has all of the keys to itself.
#[track_caller]
pub fn with_keys(body: impl FnOnce()) {
    // Even without keys, so that the emulator finds it built.
    LazyLock::force(&KEYED);
    needs::keys();
    child::passes(body);
}

pub fn policy() -> Policy {
    Policy::new().engine(Engine::Keys)
}

pub fn image() -> Image {
    Image::open_with(&*KEYED, &policy()).unwrap()
}

pub fn host_pointer<T>(reference: &T) -> Ptr<u64> {
    Ptr::at(std::ptr::from_ref(reference).addr() as u64)
}

pub struct Guest {
    domain: Domain,
    /// The address of one of its globals.
    pub global: u64,
}

impl Guest {
    pub fn of(image: &Image) -> Self {
        let mut domain = image.spawn().unwrap();
        Self { global: domain.variable::<u64>("global").unwrap().address(), domain }
    }

    pub fn under(policy: Policy) -> Self {
        Self::of(&Image::open_with(&*KEYED, &policy).unwrap())
    }

    pub fn crowd(count: usize) -> Vec<Self> {
        let image = image();
        (0..count).map(|_| Self::of(&image)).collect()
    }

    pub fn attempt<S: Signature>(&mut self, name: &str, args: S::Args) -> Result<S::Output> {
        let function = self.function::<S>(name)?;
        self.call(&function, args)
    }

    #[track_caller]
    pub fn run<S: Signature>(&mut self, name: &str, args: S::Args) -> S::Output {
        self.attempt::<S>(name, args).unwrap()
    }

    /// One as loaded, and one more each time.
    #[track_caller]
    pub fn count(&mut self) -> u64 {
        self.run::<fn() -> u64>("count", ())
    }

    pub fn peek(&mut self, word: Ptr<u64>) -> Result<u64> {
        self.attempt::<fn(Ptr<u64>) -> u64>("peek", (word,))
    }

    pub fn poke(&mut self, word: Ptr<u64>, value: u64) -> Result<()> {
        self.attempt::<fn(Ptr<u64>, u64)>("poke", (word, value))
    }

    /// Runs until the meeting ends.
    pub fn stay(&mut self, meeting: &Meeting) -> Result<u64> {
        self.grant(&meeting.0, Access::ReadWrite)?;
        self.attempt::<fn(Ptr<u8>) -> u64>("stay", (meeting.0.ptr(),))
    }

    pub fn key(&self) -> u32 {
        keys_of([self])[0]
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

/// Each accessible mapping of this process, with its key.
pub fn keyed_mappings() -> Vec<(Range<u64>, u32)> {
    let accessible = mappings().into_iter().filter(|mapping| !mapping.line.contains(" ---"));
    accessible.map(|it| (it.range.start as u64..it.range.end as u64, it.key)).collect()
}

pub fn keys_at(addresses: impl IntoIterator<Item = u64>) -> Vec<u32> {
    let mappings = keyed_mappings();
    let key = |address| mappings.iter().find(|(range, _)| range.contains(&address)).unwrap().1;
    addresses.into_iter().map(key).collect()
}

pub fn keys_of<'a>(guests: impl IntoIterator<Item = &'a Guest>) -> Vec<u32> {
    keys_at(guests.into_iter().map(|guest| guest.global))
}
