//! Domains: instances of an image.

mod call;
mod callback;
mod checkpoint;
mod data;
mod dynamic;
mod ext;
mod home;
mod natively;
mod own;
mod set_up;
mod symbols;
mod vaults;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::callback::panic_message;
use self::callback::{Callback, Callbacks};
pub use self::checkpoint::Checkpoint;
pub(crate) use self::checkpoint::{Base, Start};
pub use self::ext::DomainExt;
pub(crate) use self::home::Home;
use crate::image::{Library, Loan, Tally};
use crate::memory::Denied;
use crate::monitor::Monitor;
use crate::monitor::alarm::Alarm;
use crate::policy::HostState;
use crate::sys::shared::Claim;
use crate::sys::signal_check;
use crate::value::{Epoch, Provenance};
use crate::{Access, Error, ErrorKind, Refusal, Region, RegionMut, Result};

/// One instance of an [`Image`](crate::Image), with its own heap, stack and globals.
///
/// It runs one call at a time, on whichever thread makes it. A call that fails rolls the domain
/// back to its checkpoint, so the next one finds it as good as new. For parallel work, spawn more.
pub struct Domain {
    monitor: Monitor,
    library: Arc<Library>,
    /// What a rollback returns to.
    base: Arc<Base>,
    /// The host's time zone and locale, as the guest has them.
    host: Arc<HostState>,
    epoch: Epoch,
    health: Health,
    /// Whether the guest may differ from `base`.
    has_changed: bool,
    /// The calls in progress that are waiting for a callback.
    depth: u32,
    /// The vaults that it has a copy of, which must not get into a checkpoint or be parked.
    vault_grants: u32,
    is_transient: bool,
    is_pinned: bool,
    is_single_use: bool,
    is_private: bool,
    /// Whether the host is refused its memory, apart from Regions.
    is_closed: bool,
    timeout: Option<Duration>,
    callbacks: Callbacks,
    host_calls: Option<Callback>,
    attachment: Option<ext::Attachment>,
    /// Each granted Region, with the claim that lets this guest write it.
    regions: Vec<(Region, Option<Claim>)>,
    /// Functions from other loads of the image, and where they are in this one.
    moved_functions: Vec<((Epoch, u64), u64)>,
    has_given_canceller: bool,
    tally: Arc<Tally>,
    /// Declared after the monitor, so that the slot is empty by the time that this is dropped.
    loan: Option<Loan>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
enum Health {
    Ready,
    /// A transient domain has made its call. Its results can be read until the next rollback.
    Spent,
    /// A nested call has failed in this way, and the calls around it have yet to end.
    Doomed(ErrorKind),
    /// A rollback has failed.
    Broken,
}

impl Domain {
    /// The image's counters leave it out, unless it is then [`counted`](Self::counted).
    pub(crate) fn of_image(library: &Arc<Library>) -> Result<Self> {
        let (base, loan) = library.base()?;
        let mut domain = Self::thaw(library, base)?;
        domain.loan = loan;
        Ok(domain)
    }

    pub(crate) fn loaded_in(
        mut monitor: Monitor,
        library: &Arc<Library>,
        base: Arc<Base>,
    ) -> Result<Self> {
        monitor.restore(&base.saved)?;
        Ok(Self::around(monitor, library, base))
    }

    pub(crate) fn counted(self) -> Self {
        self.library.ledger.open(&self.tally);
        self
    }

    pub(crate) fn has_own_load(&self) -> bool {
        self.monitor.has_real_addresses()
    }

    fn thaw(library: &Arc<Library>, base: Arc<Base>) -> Result<Self> {
        signal_check::when_due();
        Ok(Self::around(Monitor::thaw(&base.saved, library.policy.clone())?, library, base))
    }

    fn around(monitor: Monitor, library: &Arc<Library>, base: Arc<Base>) -> Self {
        let tally = Arc::new(Tally::default());
        tally.memory.set(monitor.memory().charged());
        Self {
            monitor,
            library: library.clone(),
            host: base.host.clone(),
            epoch: Epoch::fresh(),
            health: Health::Ready,
            has_changed: false,
            depth: 0,
            vault_grants: 0,
            is_transient: false,
            is_pinned: false,
            is_single_use: false,
            is_private: library.policy.is_private,
            is_closed: library.policy.is_private,
            timeout: library.policy.timeout,
            callbacks: base.callbacks.clone(),
            host_calls: None,
            attachment: None,
            regions: Vec::new(),
            moved_functions: Vec::new(),
            has_given_canceller: false,
            tally,
            base,
            loan: None,
        }
    }

    /// Makes the domain *transient*, so that no call sees another's data, or *persistent*, which
    /// is the default: rolled back only when a call fails.
    ///
    /// A transient domain's results can be read after its call. It is rolled back before whatever
    /// next allocates, writes or calls.
    pub fn set_transient(&mut self, transient: bool) {
        self.is_transient = transient;
    }

    /// Sets the deadline of each call, in place of the policy's. Time in callbacks counts, and so
    /// do the calls that they make, in any domain.
    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Sets the limit on memory, in place of the policy's.
    pub fn set_memory_limit(&mut self, bytes: u64) {
        self.monitor.memory_mut().memory_limit = bytes;
    }

    /// Under [`Engine::Keys`](crate::Engine::Keys), keeps the domain's protection key from being
    /// taken, so that its calls neither wait for one nor pay for moving its pages to another.
    ///
    /// Only a few domains can be pinned at once. The other engines need no keys, and ignore this.
    pub fn set_pinned(&mut self, pinned: bool) -> Result<()> {
        self.monitor.set_pinned(pinned).map(|()| self.is_pinned = pinned)
    }

    /// The engine that runs it. Under [`Auto`](crate::Engine::Auto), that is the process engine
    /// if there was no address space left for the image's own.
    pub fn engine(&self) -> crate::Engine {
        self.monitor.engine()
    }

    pub(crate) fn memory_limit(&self) -> u64 {
        self.monitor.memory().memory_limit
    }

    /// A handle through which another thread can end a call.
    pub fn canceller(&mut self) -> Result<Canceller> {
        self.has_given_canceller = true;
        Ok(Canceller(self.monitor.alarm().clone()))
    }

    /// Has calls stop about once a `period` to run `goes_on`, on the calling thread. If it returns
    /// `false`, the call fails with [`ErrorKind::Cancelled`].
    ///
    /// This is where an interpreter runs its signal handlers. It may use other domains.
    pub fn set_heartbeat(&mut self, period: Duration, goes_on: fn() -> bool) -> Result<()> {
        self.monitor.set_heartbeat(period, goes_on)
    }

    /// Puts the domain out of reach of the [`Canceller`]s that it has given out.
    pub(crate) fn disown_cancellers(&mut self) -> Result<()> {
        if self.has_given_canceller {
            let alarm = self.monitor.alarm();
            match Arc::strong_count(alarm) {
                1 => alarm.forget_cancellation(),
                _ => self.monitor.adopt_alarm(Alarm::new()),
            }
            self.has_given_canceller = false;
        }
        Ok(())
    }

    /// What the guest has been refused since the last rollback, and could do without. Any other
    /// refusal fails its call with [`ErrorKind::Refused`].
    pub fn refusals(&self) -> &[Refusal] {
        self.monitor.refusals()
    }

    /// Sets the domain's rights to a Region. They last until they are set again: a rollback leaves
    /// them and the Region's contents alone, and a checkpoint does not hold them.
    pub fn grant(&mut self, region: &Region, access: Access) -> Result<()> {
        let claim = (access == Access::ReadWrite).then(|| region.admit_writer()).transpose()?;
        self.map_region(region, access)?;
        if access == Access::ReadWrite {
            self.monitor.share_memory();
        }
        self.regions.retain(|(other, _)| !other.is(region));
        self.regions.extend((access != Access::None).then(|| (region.clone(), claim)));
        Ok(())
    }

    /// Grants with no claim. The caller sees to it that the guest never runs, and is
    /// [held still](Self::hold_still), while the host borrows bytes that it may write.
    pub(crate) fn map_region(&mut self, region: &Region, access: Access) -> Result<()> {
        self.monitor.notice_fork()?;
        self.monitor.wake()?;
        self.monitor.memory_mut().grant(region.mapping(access)?).map_err(|denied| match denied {
            Denied::System(rustix::io::Errno::EXIST) => Error::new(
                ErrorKind::Unsupported,
                "under the keys engine a Region needs its guest address, below 4 GiB, in the host too, and the host has memory there: use the translate or process engine",
            ),
            Denied::System(errno) => Error::system("map a Region", errno),
            _ => Error::new(
                ErrorKind::InvalidInput,
                "the guest has its own memory at the Region's address: grant it before the guest grows so large",
            ),
        })?;
        self.rest();
        Ok(())
    }

    /// Lets the host reach a private domain's memory for good. Only `#[sandbox]` has the domain.
    pub(crate) fn disclose(&mut self) {
        self.is_closed = false;
    }

    pub(crate) fn hold_still(&mut self) {
        self.monitor.hold_still();
    }

    /// Borrows the bytes of a Region that no other domain may write. This one cannot run meanwhile.
    pub fn region(&mut self, region: &Region) -> Result<RegionMut<'_>> {
        match self.regions.iter_mut().find(|(other, _)| other.is(region)) {
            Some((_, Some(claim))) => {
                self.monitor.notice_fork()?;
                self.monitor.hold_still();
                region.lend(claim)
            }
            _ => region.bytes_mut(),
        }
    }

    #[inline(always)]
    fn provenance(&self) -> Provenance<'_> {
        self.base.provenance(self.epoch)
    }

    /// Lets another domain have the slot, if slots are scarce and no call is in progress.
    #[inline(always)]
    fn rest(&mut self) {
        if self.depth | self.vault_grants == 0 {
            self.monitor.rest();
        }
    }

    /// Comes before anything that changes the guest, and so starts a transient domain's next request.
    #[inline(always)]
    pub(crate) fn make_ready(&mut self) -> Result<()> {
        signal_check::when_due();
        self.recover().map(|()| self.has_changed = true)
    }

    /// Makes the rollback that a transient domain has put off. It fails if the domain refuses calls.
    #[inline(always)]
    pub(crate) fn recover(&mut self) -> Result<()> {
        match self.health {
            Health::Ready => Ok(()),
            Health::Spent => self.reset(),
            _ => self.check_health(),
        }
    }

    #[inline(always)]
    fn check_health(&self) -> Result<()> {
        match self.health {
            Health::Ready | Health::Spent => Ok(()),
            _ => Err(self.unhealthy()),
        }
    }

    #[cold]
    fn unhealthy(&self) -> Error {
        match self.health {
            Health::Doomed(kind) => {
                Error::new(kind, format!("a call within this one has failed ({kind})"))
            }
            _ if self.is_outdated() && self.base.recipe.is_none() => set_up::unrepeatable(),
            _ => Error::new(
                ErrorKind::Unavailable,
                "the domain could not be rolled back: call `rollback` to try again and see why, or spawn another",
            ),
        }
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        self.run_exit_handlers();
        self.library.ledger.close(&self.tally);
        // A checkpoint that goes with this domain has no use for its slot.
        if self.health != Health::Broken && self.depth == 0 && Arc::strong_count(&self.base) > 1 {
            self.monitor.retire(&self.base.saved);
        }
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Domain");
        debug
            .field("image", &self.library.name)
            .field("health", &self.health)
            .finish_non_exhaustive()
    }
}

/// Ends a [`Domain`]'s call from another thread.
#[derive(Clone, Debug)]
pub struct Canceller(Arc<Alarm>);

impl Canceller {
    /// Makes the call in progress, or else the next one, fail with [`ErrorKind::Cancelled`].
    ///
    /// Calls that its callbacks make, in any domain, fail too. Host code is not interrupted.
    pub fn cancel(&self) {
        self.0.cancel();
    }

    /// Makes the call in progress fail, and every later one, until [`withdraw`](Self::withdraw).
    pub fn cancel_all(&self) {
        self.0.cancel_all();
    }

    /// Takes back a cancellation that no call has met yet.
    pub fn withdraw(&self) {
        self.0.forget_cancellation();
    }
}
