//! Counting all that a guest makes against the guest, and against each domain around it.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cofferdam::embed::Mutex;

use crate::status::{Result, Status};

/// A domain with no limit of its own still has only this much, its descendants included.
const SLOT_BYTES: u64 = 4 << 30;

/// Bounds the descriptors, processes and address space that one guest can have the host spend.
const MAX_HANDLES: u64 = 256;

const MAX_LOOK_UPS: usize = 2048;

/// What one domain and its descendants use. Only the thread that is using the outermost domain
/// changes it.
pub struct Account {
    parent: Option<Arc<Account>>,
    limit: AtomicU64,
    /// The domain's writable mappings, when it last stopped.
    own: AtomicU64,
    /// The memory of all that the domain and its descendants have made.
    below: AtomicU64,
    handles: AtomicU64,
}

/// Memory and handles that count against an account until this is dropped.
pub struct Charge {
    account: Arc<Account>,
    bytes: u64,
    handles: u64,
}

impl Account {
    pub fn new(parent: Option<Arc<Self>>, limit: u64) -> Arc<Self> {
        let (own, below, handles) = Default::default();
        Arc::new(Self { parent, limit: limit.into(), own, below, handles })
    }

    pub fn parent(&self) -> Option<&Arc<Self>> {
        self.parent.as_ref()
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    pub fn set_own(&self, bytes: u64) {
        let change = bytes.wrapping_sub(self.own.swap(bytes, Relaxed));
        self.parent.iter().for_each(|parent| parent.add(change, 0));
    }

    /// The bytes that the domain may still use before it, or an ancestor, reaches its limit.
    pub fn available(&self) -> u64 {
        let left = |account: &Self| {
            let used = account.own.load(Relaxed) + account.below.load(Relaxed);
            account.limit.load(Relaxed).min(SLOT_BYTES).saturating_sub(used)
        };
        self.and_ancestors().map(left).min().unwrap_or(0)
    }

    pub fn charge(self: &Arc<Self>, bytes: u64, handles: u64) -> Result<Charge> {
        let available = self.available();
        if bytes > available {
            return Err(Status::OUT_OF_MEMORY.because(format!(
                "that takes {bytes} bytes, and this guest's memory limit leaves it {available}: what a \
                 guest makes counts against it"
            )));
        }
        if self.and_ancestors().any(|account| account.handles.load(Relaxed) + handles > MAX_HANDLES)
        {
            return Err(Status::DENIED.because(format!(
                "a guest and its descendants can hold {MAX_HANDLES} handles in all: free some"
            )));
        }
        self.add(bytes, handles);
        Ok(Charge { account: self.clone(), bytes, handles })
    }

    /// Adds to this account and its ancestors. The sums wrap, so an amount can be negative.
    fn add(&self, bytes: u64, handles: u64) {
        for account in self.and_ancestors() {
            account.below.fetch_add(bytes, Relaxed);
            account.handles.fetch_add(handles, Relaxed);
        }
    }

    fn and_ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |account| account.parent.as_deref())
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.set_own(0);
    }
}

impl Charge {
    /// Raises the charge to `bytes`, even past the limit.
    pub fn grown_to(mut self, bytes: u64) -> Self {
        let more = bytes.saturating_sub(self.bytes);
        self.account.add(more, 0);
        self.bytes += more;
        self
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.add(self.bytes.wrapping_neg(), self.handles.wrapping_neg());
    }
}

/// Bounds the signatures and functions that an image's guests can have the host remember, since
/// those outlast a rollback.
#[derive(Default)]
pub struct Quota {
    seen: Mutex<BTreeSet<u64>>,
    hasher: RandomState,
}

impl Quota {
    pub fn admit(&self, what: impl Hash) -> Result {
        let (hash, mut seen) = (self.hasher.hash_one(what), self.seen.lock());
        if seen.len() >= MAX_LOOK_UPS && !seen.contains(&hash) {
            return Err(Status::DENIED.because(format!(
                "the guests of one image can look up {MAX_LOOK_UPS} different signatures and \
                 functions of their own"
            )));
        }
        seen.insert(hash);
        Ok(())
    }
}
