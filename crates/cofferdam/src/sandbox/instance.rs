//! One domain of a group, and the host's half of a call in it.

use std::sync::Arc;
use std::time::Duration;

use super::buffer::RegionGrant;
use super::declaration::Declaration;
use super::group::Group;
use super::inside::{Outbox, order};
use super::records;
use super::request::{ALIGN, Request};
use super::service::Services;
use super::stream::{Stream, Streams};
use super::sys;
use super::template::Settings;
use super::wire::{Parcel, Spare};
use crate::domain::DomainExt;
use crate::{Access, Checkpoint, Domain, Error, ErrorKind, Ptr, Result};

/// Arguments up to this size need no allocation in the guest.
const INBOX_BYTES: usize = 64 << 10;

/// The guest's address of a buffer of [`INBOX_BYTES`], which the set-up allocates.
struct StandingInbox(u64);

pub(super) struct Instance {
    pub domain: Domain,
    /// The edition of the group's policy that the domain has. `None` makes the pool replace it.
    pub edition: Option<u64>,
    pub settings: Arc<Settings>,
    is_persistent: bool,
    services: Arc<Services>,
    /// The last call's Regions. They stay mapped in case the next call wants them, as mapping is slow.
    grants: Vec<RegionGrant>,
}

/// A copy of what a guest has sent back, which has yet to be checked.
#[derive(Default)]
pub struct Reply(pub(super) Option<Contents>);

#[derive(Default)]
pub(super) struct Contents {
    pub bytes: Vec<u8>,
    pub parcels: Vec<Parcel>,
    pub limit: usize,
    /// The persistent instance to roll back if the reply proves to be bad.
    pub sender: Option<Arc<Services>>,
}

impl Instance {
    pub fn new(
        mut domain: Domain,
        group: &'static Group,
        settings: &Arc<Settings>,
        edition: u64,
    ) -> Self {
        let services = Services::open(&mut domain, group, settings);
        domain.count_in(&group.meter);
        domain.disclose();
        domain.set_transient(!group.is_persistent);
        let (settings, is_persistent) = (settings.clone(), group.is_persistent);
        Self {
            domain,
            edition: Some(edition),
            settings,
            is_persistent,
            services,
            grants: Vec::new(),
        }
    }

    /// Prepares the guest's half, runs `init`, and takes the checkpoint.
    pub fn set_up(&mut self) -> Result<Checkpoint> {
        let leader = self.settings.leader;
        self.domain.set_timeout(self.settings.init_timeout);
        let checkpoint = self.domain.set_up(move |domain| {
            let inbox =
                domain.reserve(INBOX_BYTES + ALIGN)?.address().next_multiple_of(ALIGN as u64);
            enter(domain, leader, (inbox, 0), order::START)?;
            Ok(StandingInbox(inbox))
        });
        let pending = self.services.clear();
        let explain = |error| pending.explain(error).context("while setting up its domain");
        checkpoint.map_err(explain).inspect(|_| self.domain.discount_set_up())
    }

    /// True if the guest has sent a bad reply, and will be rolled back before its next call.
    pub fn is_blamed(&self) -> bool {
        self.services.is_blamed()
    }

    #[inline(always)]
    pub fn timeout_of(&self, function: &Declaration) -> Option<Duration> {
        self.settings.timeout.or(function.options.timeout)
    }

    #[inline(always)]
    pub fn call(
        &mut self,
        function: &Declaration,
        request: &Request<'_>,
        orders: u64,
    ) -> Result<Reply> {
        self.call_within(self.timeout_of(function), function, request, orders)
    }

    /// Makes a call from the host, in which the guest can use `streams`.
    pub fn call_with_streams(
        &mut self,
        function: &Declaration,
        request: &Request<'_>,
        streams: &mut [Stream<'_>],
    ) -> Result<Reply> {
        if streams.is_empty() {
            return self.call(function, request, order::FROM_HOST);
        }
        let (services, mut streams) =
            (self.services.clone(), Streams { all: streams, chunk: vec![] });
        sys::lent::lend(&services, &mut streams, || self.call(function, request, order::FROM_HOST))
    }

    #[inline(always)]
    pub fn call_within(
        &mut self,
        timeout: Option<Duration>,
        function: &Declaration,
        request: &Request<'_>,
        orders: u64,
    ) -> Result<Reply> {
        self.domain.set_timeout(timeout);
        if !(request.is_empty() && self.grants.is_empty() && self.services.is_clear()) {
            return self.call_with(function, request, orders);
        }
        match enter(&mut self.domain, function, (ALIGN as u64, 0), orders) {
            Ok(Outbox { length: 0, .. }) if self.services.is_clear() => Ok(Reply(None)),
            outbox => self.collect(outbox),
        }
    }

    #[inline(never)]
    fn call_with(
        &mut self,
        function: &Declaration,
        request: &Request<'_>,
        orders: u64,
    ) -> Result<Reply> {
        let (mut allocated, is_lending) = (None, !request.grants.is_empty());
        let delivered = self.deliver(request, &mut allocated);
        let outbox = delivered.and_then(|inbox| enter(&mut self.domain, function, inbox, orders));
        let mut reply = self.collect(outbox);
        if let Some(block) = allocated.filter(|_| self.is_persistent) {
            // After a rollback the pointer is stale, and its memory has gone already.
            let freed = self.domain.free(block);
            reply = reply.and_then(|reply| freed.and(Ok(reply)));
        }
        if is_lending {
            self.domain.hold_still();
        }
        reply
    }

    /// Puts the arguments in the guest, and returns their address and length.
    #[inline(always)]
    fn deliver(
        &mut self,
        request: &Request<'_>,
        allocated: &mut Option<Ptr<u8>>,
    ) -> Result<(u64, u64)> {
        if self.grants != request.grants {
            self.lend(&request.grants).inspect_err(|_| self.edition = None)?;
        }
        if self.services.take_blame() {
            self.domain.rollback()?;
        }
        self.domain.make_ready()?;
        let length = request.len();
        let start = match length {
            ..=INBOX_BYTES => self.domain.set_up_output::<StandingInbox>()?.0,
            _ => {
                let block = allocated.insert(self.domain.reserve(length + ALIGN)?);
                block.address().saturating_add(ALIGN as u64 - 1) & !(ALIGN as u64 - 1)
            }
        };
        let mut next = start;
        request.try_for_each_part(|part| {
            let at = Ptr::at(next);
            next = next.wrapping_add(part.len() as u64);
            self.domain.write_slice(at, part)
        })?;
        Ok((start, length as u64))
    }

    /// Replaces the last call's Regions with this call's. No guest code may run before this.
    #[cold]
    fn lend(&mut self, grants: &[RegionGrant]) -> Result<()> {
        let old = std::mem::replace(&mut self.grants, grants.to_vec());
        let returned =
            old.iter().filter(|grant| !grants.contains(grant)).map(|it| (it, Access::None));
        let new = grants.iter().filter(|grant| !old.contains(grant)).map(|it| (it, it.access));
        returned
            .chain(new)
            .try_for_each(|(grant, access)| self.domain.map_region(&grant.region, access))
    }

    #[inline(never)]
    fn collect(&mut self, outbox: Result<Outbox>) -> Result<Reply> {
        let pending = self.services.clear();
        let Outbox { address, length } = match outbox {
            Ok(outbox) => outbox,
            Err(error) => {
                if self.domain.make_ready().is_err() {
                    self.edition = None;
                }
                let (counted, error) = (error.kind(), pending.explain(error));
                self.domain.recount_failure(counted, error.kind());
                return Err(error);
            }
        };
        let (limit, mut bytes) = (self.settings.max_reply, Spare::Incoming.take());
        let copied = match length as usize {
            length if length > limit => Err(too_large(limit)),
            length => {
                self.domain.copy_into(&mut bytes, Ptr::at(address), length).map_err(bad_reply)
            }
        };
        copied.map_err(|error| self.domain.fail(error))?;
        let sender = self.is_persistent.then(|| self.services.clone());
        Ok(Reply(Some(Contents { bytes, parcels: pending.parcels, limit, sender })))
    }
}

#[inline(always)]
fn enter(
    domain: &mut Domain,
    function: &Declaration,
    (inbox, length): (u64, u64),
    orders: u64,
) -> Result<Outbox> {
    let args = (inbox, length, orders | records::wanted());
    // An `Outbox` is returned in the same registers as a `u128`.
    let words = domain.call_own::<fn(u64, u64, u64) -> u128>(function.entry as usize, args)?;
    Ok(Outbox { address: words as u64, length: (words >> 64) as u64 })
}

#[cold]
pub(super) fn too_large(limit: usize) -> Error {
    bad_reply(format_args!("it is over its limit of {limit} bytes: raise `max_reply`"))
}

#[cold]
pub(super) fn bad_reply(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BadReply, format!("bad reply: {why}"))
}
