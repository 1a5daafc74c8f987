//! What the C API keeps about each domain.

use std::ffi::c_uint;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cofferdam::embed::{DomainExt, OnceLock, PolicyExt};
use cofferdam::{Access, Domain, Lease};

use super::account::{Account, Charge};
use super::handles::{Given, GuestHandles};
use super::host_call;
use crate::api::image::CImage;
use crate::api::region::CRegion;
use crate::caller::Caller;
use crate::status::{Result, invalid};
use crate::table::Handle;

#[derive(Clone, Copy, PartialEq)]
pub struct Flags(c_uint);

impl Flags {
    pub const PERSISTENT: Self = Self(0);
    pub const TRANSIENT: Self = Self(1);
    pub const ESCALATE: Self = Self(2);

    pub fn new(bits: c_uint) -> Result<Self> {
        match bits & !(Self::TRANSIENT.0 | Self::ESCALATE.0) {
            0 => Ok(Self(bits)),
            unknown => Err(invalid(format!("{unknown:#x} is not a flag of a domain"))),
        }
    }
}

/// The C API's state for one domain. It is attached to the domain, so it follows that into a pool
/// or a callback.
pub struct Record {
    pub image: Arc<CImage>,
    pub account: Arc<Account>,
    /// The handle that the domain's callbacks are given.
    handle: AtomicU64,
    flags: AtomicU32,
    /// True if the domain is a guest's child or has made a host call. If not, calls skip the
    /// accounts.
    is_nested: AtomicBool,
    handles: Mutex<GuestHandles>,
    /// What the record returns to when a lease ends, unless the pool keeps state.
    baseline: OnceLock<Baseline>,
    _charge: Option<Charge>,
}

/// The part of a domain's state that a pool knows nothing of.
struct Baseline {
    flags: c_uint,
    memory_limit: u64,
    given: Given,
}

/// A domain and its record.
pub struct CDomain {
    domain: Ownership,
    pub record: Arc<Record>,
}

enum Ownership {
    Own(Box<Domain>),
    Leased(Leased),
}

struct Leased(Lease);

impl Drop for Leased {
    fn drop(&mut self) {
        if let Some(record) = Record::of(&self.0) {
            record.reset();
        }
    }
}

impl CDomain {
    /// Makes a domain that has just been spawned the caller's.
    pub fn new(
        caller: Caller,
        mut domain: Domain,
        image: &Arc<CImage>,
        flags: Flags,
    ) -> Result<Self> {
        let record = Record::attach(caller, &mut domain, image)?;
        record.set_flags(&mut domain, flags);
        Ok(Self { domain: Ownership::Own(domain.into()), record })
    }

    pub fn leased(lease: Lease) -> Self {
        Self {
            record: Record::of(&lease).expect("a pool gets its domains from C"),
            domain: Ownership::Leased(Leased(lease)),
        }
    }

    /// Takes the domain out, for a pool that returns it to its present state after each lease.
    pub fn into_reset_domain(self) -> Result<Domain> {
        let (record, mut domain) = (self.record.clone(), self.into_domain()?);
        let handles = record.handles();
        // The pool's checkpoint would free what the guest has made.
        if !handles.made.is_empty() {
            domain.use_only_once();
        }
        record.baseline.get_or_init(|| Baseline {
            flags: record.flags.load(Relaxed),
            memory_limit: record.account.limit(),
            given: handles.given.clone(),
        });
        Ok(domain)
    }

    pub fn into_domain(self) -> Result<Domain> {
        match self.domain {
            Ownership::Own(domain) => Ok(*domain),
            Ownership::Leased(_) => Err(invalid("a pool cannot be given a domain that is leased")),
        }
    }

    #[inline(always)]
    pub fn run<R>(&mut self, body: impl FnOnce(&mut Domain, &Record) -> Result<R>) -> Result<R> {
        let domain = match &mut self.domain {
            Ownership::Own(domain) => &mut **domain,
            Ownership::Leased(Leased(lease)) => &mut **lease,
        };
        self.record.run(domain, |domain| body(domain, &self.record))
    }
}

impl Record {
    pub fn attach(caller: Caller, domain: &mut Domain, image: &Arc<CImage>) -> Result<Arc<Self>> {
        let parent = match caller {
            Caller::Host => None,
            Caller::Guest(guest) => Some(guest.record().account.clone()),
        };
        // The domain's memory must fit now. From then on, its own account counts that.
        caller.charge(domain.memory(), 0)?;
        let record = Arc::new(Self {
            image: image.clone(),
            handle: crate::api::domain::TABLE.handle_outside().0.into(),
            flags: Flags::PERSISTENT.0.into(),
            is_nested: parent.is_some().into(),
            account: Account::new(parent, image.policy.memory_limit()),
            handles: Mutex::default(),
            baseline: OnceLock::new(),
            _charge: caller.charge(0, 1)?,
        });
        record.account.set_own(domain.memory());
        domain.set_memory_limit(image.policy.memory_limit());
        domain.attach(record.clone());
        domain.on_host_call(host_call::answer);
        Ok(record)
    }

    #[inline]
    pub fn of(domain: &Domain) -> Option<Arc<Self>> {
        domain.attachment()?.clone().downcast().ok()
    }

    #[inline]
    pub fn handle(&self) -> Handle {
        Handle(self.handle.load(Relaxed))
    }

    pub fn set_handle(&self, handle: Handle) {
        self.handle.store(handle.0, Relaxed);
    }

    #[inline]
    pub fn is_made_by(&self, caller: Caller) -> bool {
        match (caller, self.account.parent()) {
            (Caller::Guest(guest), Some(parent)) => Arc::ptr_eq(&guest.record().account, parent),
            (caller, parent) => matches!((caller, parent), (Caller::Host, None)),
        }
    }

    #[inline]
    pub fn has(&self, flag: Flags) -> bool {
        self.flags.load(Relaxed) & flag.0 != 0
    }

    pub fn set_flags(&self, domain: &mut Domain, flags: Flags) {
        self.flags.store(flags.0, Relaxed);
        domain.set_transient(self.has(Flags::TRANSIENT));
    }

    /// Returns to the baseline. The pool itself revokes the regions that are forgotten here.
    fn reset(&self) {
        let Some(baseline) = self.baseline.get() else { return };
        self.flags.store(baseline.flags, Relaxed);
        self.account.set_limit(baseline.memory_limit);
        let _dropped_unlocked = {
            let mut handles = self.handles();
            (mem::take(&mut handles.made), mem::replace(&mut handles.given, baseline.given.clone()))
        };
    }

    /// Only the thread that is using the domain takes this lock. Run no guest while holding it.
    pub fn handles(&self) -> MutexGuard<'_, GuestHandles> {
        self.handles.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the accounts current around `body`. Use it for anything that may run the guest, roll it
    /// back or let its parent run.
    #[inline(always)]
    pub fn run<R>(&self, domain: &mut Domain, body: impl FnOnce(&mut Domain) -> R) -> R {
        self.catch_up(domain);
        let outcome = body(domain);
        self.catch_up(domain);
        outcome
    }

    #[inline(always)]
    fn catch_up(&self, domain: &mut Domain) {
        if self.is_nested.load(Relaxed) {
            self.settle(domain);
        }
    }

    /// Frees a transient domain's children as its call ends, though its rollback waits for its next
    /// use.
    #[inline(always)]
    pub fn after_call(&self, domain: &mut Domain) {
        if self.is_nested.load(Relaxed) && domain.is_spent() {
            self.forget_all_made(domain);
        }
    }

    /// Updates the account with the guest's memory, and limits the guest to what is still available.
    #[inline(never)]
    pub(super) fn settle(&self, domain: &mut Domain) {
        self.is_nested.store(true, Relaxed);
        // Each pointer carries the domain's epoch, which rollbacks and checkpoints change.
        let [_, epoch] = domain.pointer::<u8>(1).to_raw();
        if mem::replace(&mut self.handles().epoch, epoch) != epoch {
            self.forget_all_made(domain);
        }
        self.account.set_own(domain.memory());
        domain.set_memory_limit(domain.memory() + self.account.available());
    }

    #[inline(never)]
    fn forget_all_made(&self, domain: &mut Domain) {
        let made = mem::take(&mut self.handles().made);
        for (handle, object) in made.objects {
            let revoke = |region: &CRegion| domain.grant(&region.region, Access::None);
            // A region that cannot be unmapped stays charged, until the next rollback tries again.
            if let Some(Err(_)) = object.downcast_ref().map(revoke) {
                self.handles().made.objects.insert(handle, object);
            }
        }
    }
}
