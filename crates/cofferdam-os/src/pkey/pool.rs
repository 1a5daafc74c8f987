//! The keys of one [`KeyKind`](super::KeyKind), their owners, and the quotas for each use.
//!
//! A scope lasts as long as the host likes, and may make calls and open other scopes meanwhile. So
//! scopes and pins leave some keys to calls, and outer scopes leave some to inner ones.
//!
//! ```text
//!   | pins | outer scopes .. | .. inner scopes | .. calls |
//! ```

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustix::io::Result;

use super::inherit::Ticks;
use super::{Key, KeyOwner};

/// What an owner has been given its key for, from the shortest hold to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Use {
    Call,
    InnerScope,
    OuterScope,
}

pub(super) struct KeyEntry {
    pub key: Key,
    /// The only owner that may have pages under the key.
    pub owner: Option<Arc<KeyOwner>>,
    used_for: Use,
    /// When an owner last got the key for a scope.
    pub since: Ticks,
    /// A new thread may have the key open, so it goes to no other owner.
    pub is_inherited: bool,
}

impl Hash for KeyEntry {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        // The small fields share a word, since each word is a step of the hash.
        let small = self.since.0 << 16 | u64::from(self.key.0) << 8 | u64::from(self.is_inherited);
        small.hash(hasher);
        self.owner.iter().for_each(|owner| Arc::as_ptr(owner).hash(hasher));
    }
}

pub(super) struct KeyPool {
    pub entries: Vec<KeyEntry>,
    /// The pinned owners, whether or not they have a key yet.
    pub pinned: usize,
    pub for_calls: usize,
    for_inner_scopes: usize,
}

impl KeyPool {
    pub const fn new(for_inner_scopes: usize) -> Self {
        Self { entries: Vec::new(), pinned: 0, for_calls: 0, for_inner_scopes }
    }

    pub fn add(&mut self, key: Key) {
        let (owner, since, is_inherited) = Default::default();
        self.entries.push(KeyEntry { key, owner, used_for: Use::Call, since, is_inherited });
    }

    /// True if some key is not needed for pins, for calls, or for an outer and an inner scope.
    pub fn has_spare(&self) -> bool {
        self.limit(Use::InnerScope) > self.for_inner_scopes + 1
    }

    /// How many unpinned owners can have a key for `usage` or a longer use.
    pub fn limit(&self, usage: Use) -> usize {
        let for_scopes = self.entries.len().saturating_sub(self.pinned + self.for_calls);
        match usage {
            Use::Call => self.entries.len().saturating_sub(self.pinned),
            Use::InnerScope => for_scopes,
            Use::OuterScope => for_scopes.saturating_sub(self.for_inner_scopes).max(1),
        }
    }

    /// The keys that scopes hold. A call must not wait for these, since its own thread may hold
    /// them.
    pub fn held_by_scopes(&self) -> usize {
        let of_scopes = self.entries.iter().filter(|entry| entry.usage() >= Some(Use::InnerScope));
        of_scopes.filter(|entry| entry.owner.as_ref().is_some_and(|t| t.is_held())).count()
    }

    /// The entries that an owner could take for `usage`, once they are not held.
    pub fn candidates(&self, usage: Use) -> impl Iterator<Item = (usize, &KeyEntry)> {
        let is_full = |&other: &Use| other <= usage && self.used(other) >= self.limit(other);
        let at_least = [Use::OuterScope, Use::InnerScope].into_iter().find(is_full);
        let entries = self.entries.iter().enumerate().filter(|(_, entry)| !entry.is_inherited);
        entries.filter(move |(_, entry)| entry.usage() >= Some(at_least.unwrap_or(Use::Call)))
    }

    /// An entry that `owner` can take without evicting another.
    pub fn free_entry(&self, owner: &Arc<KeyOwner>, usage: Use) -> Option<usize> {
        let empty = || self.candidates(usage).find(|(_, entry)| entry.owner.is_none());
        let own = self.index_of(owner).filter(|&index| !self.entries[index].is_inherited);
        own.or_else(|| Some(empty()?.0))
    }

    /// Evicts the least recently used candidate that is not held, and returns its index.
    pub fn evict_oldest(&mut self, usage: Use) -> Result<Option<usize>> {
        let indices = self.candidates(usage).fold(0, |all, (index, _)| all | 1 << index);
        self.evict_oldest_of(indices)
    }

    /// Gives `owner` the entry's key, and holds it.
    pub fn assign(&mut self, index: usize, owner: &Arc<KeyOwner>, usage: Use) -> Result<Key> {
        let entry = &mut self.entries[index];
        (entry.owner, entry.used_for) = (Some(owner.clone()), usage);
        if usage != Use::Call {
            entry.since = Ticks::now();
        }
        owner.take_key(entry.key).and(Ok(entry.key))
    }

    /// Takes `owner`'s key away. `false` if the key is held.
    pub fn evict(&mut self, owner: &Arc<KeyOwner>) -> Result<bool> {
        self.index_of(owner).map_or(Ok(true), |index| self.entries[index].evict())
    }

    /// Evicts idle scopes' owners until their quota could shrink by `fewer`. `false` if too many
    /// are held.
    pub fn shrink_scopes(&mut self, fewer: usize) -> bool {
        while self.used(Use::InnerScope) + fewer > self.limit(Use::InnerScope) {
            let is_scopes = |&index: &usize| self.entries[index].usage() >= Some(Use::InnerScope);
            let of_scopes = (0..self.entries.len()).filter(is_scopes);
            let indices = of_scopes.fold(0, |all, index| all | 1 << index);
            if !matches!(self.evict_oldest_of(indices), Ok(Some(_))) {
                return false;
            }
        }
        true
    }

    /// Takes a key out of the pool for good.
    pub fn remove(&mut self) -> Option<Key> {
        let index = self.shrink_scopes(1).then(|| self.evict_oldest(Use::Call))?.ok()??;
        Some(self.entries.swap_remove(index).key)
    }

    /// Takes out the inherited keys that are no longer held.
    pub fn remove_inherited(&mut self) -> Vec<KeyEntry> {
        let is_over = |entry: &mut KeyEntry| {
            // Abort on failure: pages that keep the key would stay open to the inheriting thread.
            entry.is_inherited && entry.evict().unwrap_or_else(|_| std::process::abort())
        };
        self.entries.extract_if(.., is_over).collect()
    }

    /// `indices` has a bit for each entry to try.
    fn evict_oldest_of(&mut self, mut indices: u16) -> Result<Option<usize>> {
        loop {
            let left = self.entries.iter_mut().enumerate().filter(|it| indices & 1 << it.0 != 0);
            let oldest = left.min_by_key(|(_, entry)| entry.owner.as_ref().map(|t| t.last_used()));
            let Some((index, entry)) = oldest else { return Ok(None) };
            if entry.evict()? {
                return Ok(Some(index));
            }
            indices &= !(1 << index);
        }
    }

    fn used(&self, at_least: Use) -> usize {
        self.entries.iter().filter(|entry| entry.usage() >= Some(at_least)).count()
    }

    fn index_of(&self, owner: &Arc<KeyOwner>) -> Option<usize> {
        let is_it = |other: &Arc<KeyOwner>| Arc::ptr_eq(other, owner);
        self.entries.iter().position(|entry| entry.owner.as_ref().is_some_and(is_it))
    }
}

impl KeyEntry {
    /// What the key is used for. `None` if its owner is pinned.
    fn usage(&self) -> Option<Use> {
        match &self.owner {
            Some(owner) => (!owner.is_pinned()).then_some(self.used_for),
            None => Some(Use::Call),
        }
    }

    /// Frees the entry. `false` if the key is held.
    fn evict(&mut self) -> Result<bool> {
        let is_free = self.owner.as_ref().map_or(Ok(true), |owner| owner.give_up_key())?;
        if is_free {
            self.owner = None;
        }
        Ok(is_free)
    }
}
