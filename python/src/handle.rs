//! Handles: how the host holds a guest's address.
//!
//! ```text
//!   63        55 54            32 31                  0
//!   │ 0111 1100 1 │    segment     │  low half of address │
//! ```
//!
//! No x86-64 or AArch64 program can map an address with this prefix. A *segment* stands for one
//! library, the high half of an address, and a stretch of time that no rollback interrupts. So
//! arithmetic works on a handle, and a stale or foreign one is recognised.

use std::sync::{Arc, LazyLock, Mutex, Weak};

use pyo3::prelude::*;
use pyo3::types::PyInt;
use rustc_hash::FxHashMap;

use crate::error::{Failure, Result, bad_pointer};
use crate::library::Library;
use crate::{lock, sys};

const PREFIX: u64 = 0x7c80 << 48;
const SEGMENT_COUNT: u32 = 1 << 23;

/// Real addresses need one or two segments. Past this many, a library's wild pointers are stale
/// from the start.
const MAX_SEGMENTS_AT_ONCE: usize = 256;

/// How many handles keep their value across a checkpoint. The rest stay good, but compare unequal.
const MAX_REMEMBERED: usize = 1 << 18;

/// The owner of each segment, and the last number that was given out. Zero is never given out.
static OWNERS: LazyLock<Mutex<(Owners, u32)>> = LazyLock::new(Mutex::default);

type Owners = FxHashMap<u32, Weak<Library>>;

#[inline]
pub fn is(word: u64) -> bool {
    word >> 55 == PREFIX >> 55
}

/// True for null, and values such as `(void *)-1`. They are never memory, so they cross unchanged.
#[inline]
pub fn is_sentinel(word: u64) -> bool {
    (-4096..0x1_0000).contains(&word.cast_signed())
}

/// True if the host must not follow this address: it is a handle, or a sentinel other than null.
#[pyfunction]
pub fn is_handle(address: &Bound<'_, PyAny>) -> bool {
    let word = address.cast::<PyInt>().map_or(0, sys::low_bits);
    is(word) || (word != 0 && is_sentinel(word))
}

fn segment_of(handle: u64) -> u32 {
    (handle >> 32) as u32 % SEGMENT_COUNT
}

pub fn library_of(handle: u64) -> Result<Arc<Library>> {
    let owner = lock(&OWNERS).0.get(&segment_of(handle)).and_then(Weak::upgrade);
    owner.filter(|_| is(handle)).ok_or_else(|| unusable(handle))
}

/// Why a handle is no good to some library.
#[cold]
pub fn unusable(handle: u64) -> Failure {
    bad_pointer(if !is(handle) {
        format!("the pointer {handle:#x} leads to no memory")
    } else if lock(&OWNERS).0.contains_key(&segment_of(handle)) {
        "that pointer is from another CDLL, and each has its own memory: use the one that gave it \
         out, which also has the functions of the libraries that it links, such as `free`"
            .into()
    } else {
        "that pointer is stale, since its library has been rolled back or closed: get it again, or \
         keep what it points to with cofferdam.checkpoint(lib)"
            .into()
    })
}

/// A segment's number. Its handles are valid for as long as a library's state holds this.
struct Segment(u32);

impl Segment {
    fn new(library: &Weak<Library>) -> Arc<Self> {
        let (owners, last) = &mut *lock(&OWNERS);
        loop {
            *last = *last % (SEGMENT_COUNT - 1) + 1;
            if !owners.contains_key(last) {
                owners.insert(*last, library.clone());
                return Arc::new(Self(*last));
            }
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        lock(&OWNERS).0.remove(&self.0);
    }
}

/// The handles that a library has given out between two checkpoints or rollbacks.
#[derive(Clone, Default)]
pub struct Handles {
    /// The high half that each segment stands for.
    segments: FxHashMap<u32, (u32, Arc<Segment>)>,
    /// The segments in which new handles are made, by high half.
    open: FxHashMap<u32, u32>,
    given: Arc<FxHashMap<u64, u64>>,
}

impl Handles {
    #[inline]
    pub fn address(&self, handle: u64) -> Option<u64> {
        let (high, _) = self.segments.get(&segment_of(handle))?;
        Some(u64::from(*high) << 32 | handle & 0xffff_ffff)
    }

    #[inline]
    pub fn known(&self, address: u64) -> Option<u64> {
        self.given.get(&address).copied()
    }

    pub fn add(&mut self, address: u64, library: &Weak<Library>) -> u64 {
        let high = (address >> 32) as u32;
        let segment =
            self.open.get(&high).copied().unwrap_or_else(|| self.open_segment(high, library));
        let handle = PREFIX | u64::from(segment) << 32 | address & 0xffff_ffff;
        if self.given.len() < MAX_REMEMBERED {
            Arc::make_mut(&mut self.given).insert(address, handle);
        }
        handle
    }

    fn open_segment(&mut self, high: u32, library: &Weak<Library>) -> u32 {
        if self.open.len() == MAX_SEGMENTS_AT_ONCE {
            return 0;
        }
        let segment = Segment::new(library);
        let number = segment.0;
        self.segments.insert(number, (high, segment));
        self.open.insert(high, number);
        number
    }

    /// Takes over `newer`'s handles, for a checkpoint. `newer` starts afresh.
    pub fn absorb(&mut self, newer: &mut Self) {
        let newer = std::mem::take(newer);
        self.segments.extend(newer.segments);
        let vacant = (4 * MAX_REMEMBERED).saturating_sub(self.given.len());
        Arc::make_mut(&mut self.given).extend(newer.given.iter().take(vacant));
    }
}
