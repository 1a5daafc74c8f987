//! Keys of one kind, and which tenant has each.
//!
//! A scope lasts as long as the host likes, and may make calls and open other scopes meanwhile. So
//! scopes and pins leave some keys to calls, and outer scopes leave some to inner ones.
//!
//! ```text
//!   | pins | outer scopes .. | .. inner scopes | .. calls |
//! ```

use std::sync::Arc;

use rustix::io::Result;

use super::heirs::Ticks;
use super::{Key, Tenant};

/// What a tenant has been given its key for, from the shortest hold to the longest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Use {
    Call,
    InnerScope,
    OuterScope,
}

pub(super) struct Seat {
    pub key: Key,
    /// The only tenant that may have pages under the key.
    pub tenant: Option<Arc<Tenant>>,
    used_for: Use,
    /// When a tenant last got the key for scopes.
    pub since: Ticks,
    /// A new thread may have the key open, so it goes to no other tenant.
    pub is_inherited: bool,
}

pub(super) struct Pool {
    pub seats: Vec<Seat>,
    /// The pinned tenants, whether or not they have a key yet.
    pub pinned: usize,
    pub for_calls: usize,
    for_inner_scopes: usize,
}

impl Pool {
    pub const fn new(for_inner_scopes: usize) -> Self {
        Self { seats: Vec::new(), pinned: 0, for_calls: 0, for_inner_scopes }
    }

    pub fn add(&mut self, key: Key) {
        let (tenant, since, is_inherited) = Default::default();
        self.seats.push(Seat { key, tenant, used_for: Use::Call, since, is_inherited });
    }

    /// Whether it has a key that no pin, call or pair of scopes is counting on.
    pub fn has_spare(&self) -> bool {
        self.limit(Use::InnerScope) > self.for_inner_scopes + 1
    }

    /// How many tenants that are not pinned can have a key for this use, or a longer one.
    pub fn limit(&self, usage: Use) -> usize {
        let for_scopes = self.seats.len().saturating_sub(self.pinned + self.for_calls);
        match usage {
            Use::Call => self.seats.len().saturating_sub(self.pinned),
            Use::InnerScope => for_scopes,
            Use::OuterScope => for_scopes.saturating_sub(self.for_inner_scopes).max(1),
        }
    }

    /// A call must not wait for these: its own thread may be the one that holds them.
    pub fn held_by_scopes(&self) -> usize {
        let of_scopes = self.seats.iter().filter(|seat| seat.usage() >= Some(Use::InnerScope));
        of_scopes.filter(|seat| seat.tenant.as_ref().is_some_and(|t| t.is_held())).count()
    }

    /// The seats that a tenant could take for `usage`, once they are not held.
    pub fn candidates(&self, usage: Use) -> impl Iterator<Item = (usize, &Seat)> {
        let is_full = |&other: &Use| other <= usage && self.used(other) >= self.limit(other);
        let at_least = [Use::OuterScope, Use::InnerScope].into_iter().find(is_full);
        let seats = self.seats.iter().enumerate().filter(|(_, seat)| !seat.is_inherited);
        seats.filter(move |(_, seat)| seat.usage() >= Some(at_least.unwrap_or(Use::Call)))
    }

    /// A seat for `tenant` that can be had without taking it from another.
    pub fn vacancy(&self, tenant: &Arc<Tenant>, usage: Use) -> Option<usize> {
        let empty = || self.candidates(usage).find(|(_, seat)| seat.tenant.is_none());
        let own = self.index_of(tenant).filter(|&index| !self.seats[index].is_inherited);
        own.or_else(|| Some(empty()?.0))
    }

    /// Empties the candidate that was used least recently, of those that are not held.
    pub fn evict_oldest(&mut self, usage: Use) -> Result<Option<usize>> {
        let indices = self.candidates(usage).map(|(index, _)| index).collect();
        self.evict_oldest_of(indices)
    }

    /// Gives `tenant` the seat's key, and holds it.
    pub fn seat(&mut self, index: usize, tenant: &Arc<Tenant>, usage: Use) -> Result<Key> {
        let seat = &mut self.seats[index];
        (seat.tenant, seat.used_for) = (Some(tenant.clone()), usage);
        if usage != Use::Call {
            seat.since = Ticks::now();
        }
        tenant.take_key(seat.key).and(Ok(seat.key))
    }

    /// `false` if its key is held.
    pub fn vacate(&mut self, tenant: &Arc<Tenant>) -> Result<bool> {
        self.index_of(tenant).map_or(Ok(true), |index| self.seats[index].evict())
    }

    /// Takes keys from scopes until they could do with `fewer`. `false` if too many are held.
    pub fn squeeze(&mut self, fewer: usize) -> bool {
        while self.used(Use::InnerScope) + fewer > self.limit(Use::InnerScope) {
            let is_scopes = |&index: &usize| self.seats[index].usage() >= Some(Use::InnerScope);
            let indices = (0..self.seats.len()).filter(is_scopes).collect();
            if !matches!(self.evict_oldest_of(indices), Ok(Some(_))) {
                return false;
            }
        }
        true
    }

    /// Takes a key out for good.
    pub fn remove(&mut self) -> Option<Key> {
        let index = self.squeeze(1).then(|| self.evict_oldest(Use::Call))?.ok()??;
        Some(self.seats.swap_remove(index).key)
    }

    /// Takes out the inherited keys that are no longer held.
    pub fn remove_inherited(&mut self) -> Vec<Seat> {
        let is_over = |seat: &mut Seat| {
            // A vault that cannot be moved would stay open to the heir.
            seat.is_inherited && seat.evict().unwrap_or_else(|_| std::process::abort())
        };
        self.seats.extract_if(.., is_over).collect()
    }

    fn evict_oldest_of(&mut self, mut indices: Vec<usize>) -> Result<Option<usize>> {
        // Cached, since other threads change the times meanwhile.
        let last_used = |&index: &usize| self.seats[index].tenant.as_ref().map(|t| t.last_used());
        indices.sort_by_cached_key(last_used);
        for index in indices {
            if self.seats[index].evict()? {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    fn used(&self, at_least: Use) -> usize {
        self.seats.iter().filter(|seat| seat.usage() >= Some(at_least)).count()
    }

    fn index_of(&self, tenant: &Arc<Tenant>) -> Option<usize> {
        let is_it = |other: &Arc<Tenant>| Arc::ptr_eq(other, tenant);
        self.seats.iter().position(|seat| seat.tenant.as_ref().is_some_and(is_it))
    }
}

impl Seat {
    /// `None` if it is pinned.
    fn usage(&self) -> Option<Use> {
        match &self.tenant {
            Some(tenant) => (!tenant.is_pinned()).then_some(self.used_for),
            None => Some(Use::Call),
        }
    }

    /// `false` if the key is held.
    fn evict(&mut self) -> Result<bool> {
        let is_free = self.tenant.as_ref().map_or(Ok(true), |tenant| tenant.give_up_key())?;
        if is_free {
            self.tenant = None;
        }
        Ok(is_free)
    }
}
