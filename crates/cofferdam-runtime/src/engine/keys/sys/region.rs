//! Regions as guests see them: each mapped once, at its guest address, under a key of its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use cofferdam_os::fork::{self, Mutex};
use cofferdam_os::pages::{Pages, Source, WRITABLE};
use cofferdam_os::pkey::Key;
use cofferdam_os::shared::SharedMemory;
use rustix::io::Result;
use rustix::mm::ProtFlags;

use super::pages::{KeyedPages, Owner};

/// The Regions that some slot has a grant to, by guest address.
static MAPPED: Mutex<BTreeMap<usize, Mapped>> = Mutex::new(BTreeMap::new());

struct Mapped {
    owner: Arc<Owner>,
    grants: usize,
    /// A forked child has other memory behind the same descriptor.
    fork_generation: u32,
}

/// One slot's rights to a Region, which stays mapped while any slot has some.
#[derive(Debug)]
pub(super) struct Grant {
    pub range: Range<usize>,
    pub protection: ProtFlags,
    pub memory: Arc<SharedMemory>,
}

impl Grant {
    pub fn new(
        range: Range<usize>,
        protection: ProtFlags,
        memory: &Arc<SharedMemory>,
        idle_key: Key,
    ) -> Result<Self> {
        let mut all = MAPPED.lock();
        let owner = match all.get(&range.start) {
            Some(mapped) => mapped.owner.clone(),
            None => KeyedPages::owner(Pages::reserve(range.clone())?, idle_key),
        };
        let fork_generation = fork::generation();
        if all.get(&range.start).is_none_or(|mapped| mapped.fork_generation != fork_generation) {
            owner.pages.map(range.clone(), WRITABLE, Source::Shared(memory.as_fd(), 0))?;
        }
        let grants = all.get(&range.start).map_or(0, |mapped| mapped.grants) + 1;
        all.insert(range.start, Mapped { owner, grants, fork_generation });
        Ok(Self { range, protection, memory: memory.clone() })
    }

    /// The Region's pages. Drop them before the grant, or the next Region finds its address taken.
    pub fn owner(&self) -> Arc<Owner> {
        MAPPED.lock()[&self.range.start].owner.clone()
    }
}

impl Clone for Grant {
    fn clone(&self) -> Self {
        MAPPED.lock().entry(self.range.start).and_modify(|mapped| mapped.grants += 1);
        Self { range: self.range.clone(), protection: self.protection, memory: self.memory.clone() }
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        let mut all = MAPPED.lock();
        let Some(mapped) = all.get_mut(&self.range.start) else { return };
        mapped.grants -= 1;
        if mapped.grants == 0 {
            // The key table would keep the address taken. With no pages left, no key need be moved.
            if !mapped.owner.evict() {
                let _ =
                    mapped.owner.pages.map(self.range.clone(), ProtFlags::empty(), Source::Zeros);
                mapped.owner.evict();
            }
            all.remove(&self.range.start);
        }
    }
}
