//! Guests whose memory is corrupt, or that have been taken over.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, reason = "guests misbehave on purpose")]

use std::collections::BTreeMap;
use std::hint::black_box;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::ErrorKind::BadReply;
use cofferdam::{Result, embed, sandbox};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use testkit::fails;

use crate::start;

const PARCEL: u64 = 0x10;
const CALL: u64 = 0x13;

/// In the guest an `S`, and to the host a `T`.
#[derive(Debug, Deserialize)]
#[serde(bound = "T: DeserializeOwned", from = "T")]
enum Forged<S, T> {
    Sent(S),
    Received(T),
}

impl<S, T> From<T> for Forged<S, T> {
    fn from(value: T) -> Self {
        Self::Received(value)
    }
}

impl<S: Serialize, T> Serialize for Forged<S, T> {
    fn serialize<To: Serializer>(&self, to: To) -> Result<To::Ok, To::Error> {
        let Self::Sent(value) = self else { unreachable!() };
        value.serialize(to)
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Node(Box<Tree>),
}

#[test]
fn an_invalid_value_is_an_error_and_the_domain_is_rolled_back() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    #[sandbox(persistent)]
    fn text(bytes: Vec<u8>, calls: &mut u32) -> Result<String> {
        *calls = CALLS.fetch_add(1, Relaxed) + 1;
        Ok(unsafe { String::from_utf8_unchecked(bytes) })
    }
    #[sandbox]
    fn truth() -> Result<Forged<u8, bool>> {
        Ok(Forged::Sent(2))
    }
    #[sandbox]
    fn variant() -> Result<Forged<String, Tree>> {
        Ok(Forged::Sent("Root".repeat(100)))
    }
    start();
    let mut calls = 0;
    for length in [1, 5000] {
        fails(text(vec![0xff; length], &mut calls), BadReply, "not UTF-8");
    }
    assert_eq!(calls, 0);
    assert_eq!((text(vec![b'a'], &mut calls).unwrap(), calls), ("a".into(), 1));
    fails(truth(), BadReply, "expected a boolean");
    assert!(fails(variant(), BadReply, "unknown variant").to_string().len() < 450);
}

#[test]
fn a_reply_cannot_make_the_host_allocate_past_the_limit() {
    #[sandbox]
    fn stretched(length: usize) -> Result<ManuallyDropped> {
        let real = vec![0u8; 1].leak();
        Ok(ManuallyDropped(ManuallyDrop::new(unsafe {
            Vec::from_raw_parts(real.as_mut_ptr(), length, length)
        })))
    }
    #[derive(Debug, Deserialize)]
    #[serde(from = "Vec<u8>")]
    struct ManuallyDropped(ManuallyDrop<Vec<u8>>);
    impl From<Vec<u8>> for ManuallyDropped {
        fn from(bytes: Vec<u8>) -> Self {
            Self(ManuallyDrop::new(bytes))
        }
    }
    impl Serialize for ManuallyDropped {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            self.0.serialize(to)
        }
    }
    type Large = Option<[[u64; 32]; 32]>;
    #[sandbox(max_reply = "1M")]
    fn inflated(count: usize) -> Result<Forged<Vec<Option<()>>, Vec<Large>>> {
        Ok(Forged::Sent(vec![None; count]))
    }
    #[sandbox(max_reply = "1M")]
    fn boxed(count: usize) -> Result<Forged<Vec<Option<()>>, Vec<Box<Large>>>> {
        Ok(Forged::Sent(vec![None; count]))
    }
    #[sandbox(max_reply = "64K")]
    fn flood() -> Result<()> {
        loop {
            unsafe { embed::host_call(PARCEL, [0; 5]) };
        }
    }
    start();
    fails(stretched(1 << 40), BadReply, "raise `max_reply`");
    fails(stretched(1 << 29), BadReply, "the guest has no memory to read");
    fails(inflated(10_000), BadReply, "raise `max_reply`");
    fails(boxed(10_000), BadReply, "raise `max_reply`");
    fails(flood(), BadReply, "raise `max_reply`");
    assert!(matches!(inflated(100), Ok(Forged::Received(all)) if all.len() == 100));
    assert!(matches!(boxed(100), Ok(Forged::Received(all)) if all.len() == 100));
}

#[test]
fn a_reply_cannot_overflow_the_hosts_stack() {
    #[sandbox(stack = "256M")]
    fn tall(height: usize) -> Result<Tree> {
        Ok((0..height).fold(Tree::Leaf, |tree, _| Tree::Node(Box::new(tree))))
    }
    start();
    assert!(tall(300).is_ok());
    for (stack, words) in
        [(400 << 10, "fill the thread's stack"), (64 << 20, "4096 levels is the limit")]
    {
        let on_thread =
            std::thread::Builder::new().stack_size(stack).spawn(|| tall(50_000).map(drop));
        fails(on_thread.unwrap().join().unwrap(), BadReply, words);
    }
}

#[test]
fn a_reply_that_is_damaged_at_random_never_harms_the_host() {
    type Value = (Vec<u16>, BTreeMap<String, Option<Tree>>, Vec<(bool, char)>, Vec<u64>);

    /// Comes last, and overwrites a byte of the message that the rest has been written to.
    #[derive(Debug, Deserialize)]
    struct Vandal(u16, u8);
    impl Serialize for Vandal {
        fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
            // The serialiser refers to a struct of a `Vec` and a flag. In either order, the one
            // word that is large is the pointer, and the length is the smaller of its neighbours.
            let words = unsafe { **(&raw const to).cast::<*const [usize; 3]>() };
            let (start, length) = (words.iter().max().unwrap(), words.iter().min().unwrap());
            unsafe { *(*start as *mut u8).add(usize::from(self.0) % length) = self.1 };
            (self.0, self.1).serialize(to)
        }
    }
    #[sandbox(persistent, max_reply = "1M")]
    fn damaged(place: u16, byte: u8) -> Result<(Value, Vandal)> {
        let map = [("key".into(), Some(Tree::Node(Box::new(Tree::Leaf))))].into();
        Ok(((vec![1, 2], map, vec![(true, 'é')], vec![0; 300]), Vandal(place, byte)))
    }
    start();
    let mut random = fastrand::Rng::with_seed(5);
    let mut byte = || if random.bool() { random.u8(..0x40) } else { random.u8(..) };
    let refused = (0..400).filter_map(|place| damaged(place, byte()).err());
    let count = refused.inspect(|error| assert_eq!(error.kind(), BadReply, "{error:?}")).count();
    assert!((200..400).contains(&count), "{count}");
}

#[test]
fn what_one_call_leaves_with_the_host_never_reaches_the_next() {
    #[sandbox(instances = 1)]
    fn maybe_plant(plants: bool) -> Result<()> {
        if plants {
            unsafe { embed::host_call(PARCEL, [black_box(&[1u8; 8]).as_ptr() as u64, 8, 1, 0, 0]) };
        }
        Ok(())
    }
    #[sandbox]
    fn host_calls_at_random(seed: u64) -> Result<()> {
        let mut random = fastrand::Rng::with_seed(seed);
        for service in [0x11, 0x12, CALL, 0x15, u64::MAX].repeat(50) {
            let mut word =
                || [random.u64(..), random.u64(..64), (&raw const seed) as u64][random.usize(..3)];
            unsafe { embed::host_call(service, [(); 5].map(|()| word())) };
        }
        Ok(())
    }
    start();
    fails(maybe_plant(true), BadReply, "more than was expected");
    maybe_plant(false).unwrap();
    host_calls_at_random(5).unwrap();
}
