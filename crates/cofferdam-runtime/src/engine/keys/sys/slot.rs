//! A slot at real addresses, with the Regions that are granted to it.
//!
//! No reference ever points into guest memory, and a copy that faults is an error.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use cofferdam_os::cpu::copy::Rescue;
use cofferdam_os::pages::Source;
use cofferdam_os::pkey::{self, HoldError, Key, KeyRights, RightsGuard, XSAVE_COMPONENT};
use cofferdam_os::shared::SharedMemory;
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::arena::rescue_at;
use super::claim::{CODE_SEGMENT, STACK_SEGMENT};
use super::gate::{self, Context, Routine};
use super::pages::Tenant;
use super::region::Grant;
use super::{Place, Support, thread, trampolines};
use crate::arch::{Cpu, reg};
use crate::engine::translate::sys::context::Caught;
use crate::engine::translate::sys::slot::GUEST_FLAGS;

const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// `rax`, `rcx`, `rdx`, and a frame for `iretq`.
type Landing = [u64; 8];

/// How to enter a guest.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry {
    /// At this function, with the argument registers and the stack pointer in the [`Cpu`].
    Call(u64),
    /// By returning from a callback.
    Answer,
    /// With every register.
    Resume,
    /// Only to do an `xrstor` from this address, less PKRU. A trap follows.
    Restore(u64),
}

/// Why a guest left, or never ran.
#[derive(Debug)]
pub(crate) enum Left {
    /// Through the trampoline with this number.
    Trampoline(u32),
    Signal(Caught),
    /// An [`Entry::Restore`] is done.
    Restored,
    /// The gate has faulted: the guest has jumped into it, or has left it nowhere to return to.
    InGate,
    NoKeys(HoldError),
    Unprepared(io::Error),
}

/// What the guest and the host may see of each other.
#[derive(Clone, Copy)]
pub(crate) struct Exposure {
    pub reads_host: bool,
    pub is_private: bool,
}

pub(crate) struct Slot {
    context: Box<UnsafeCell<Context>>,
    support: &'static Support,
    place: Arc<Place>,
    usable: Range<u64>,
    /// What a guest may do whichever keys it holds.
    standing_rights: KeyRights,
    /// The slot's own, and then that of each grant.
    tenants: Vec<Arc<Tenant>>,
    grants: Vec<Grant>,
    /// How many of the tenants a guest can have keys for. It faults on the others.
    most_held: usize,
    is_private: bool,
}

impl Slot {
    pub fn new(
        support: &'static Support,
        place: &Arc<Place>,
        Exposure { reads_host, is_private }: Exposure,
    ) -> io::Result<Self> {
        super::wrap_new_handlers()?;
        let trampolines = trampolines::file()?;
        let features = support.features;
        let context = Context {
            host_sp: 0,
            host_ip: 0,
            target: 0,
            trampoline: 0,
            // The x87 is saved apart.
            components: features.components & !1,
            host_mxcsr: 0,
            host_x87_control: 0,
            has_avx: features.has_avx(),
            has_avx_512: features.has_avx_512(),
            caught: Caught::default(),
            slot: place.tenant.pages.range(),
            trampled: None,
            displaced_fs: None,
            was_plain: false,
            cpu: Cpu::new(),
        };
        let keys = [(Some(support.gate_key), ProtFlags::READ), (support.stack_key, WRITABLE)];
        let keys = keys.into_iter().chain([(reads_host.then_some(Key::HOST), ProtFlags::READ)]);
        let add = |rights: KeyRights, (key, protection): (Option<Key>, _)| {
            key.map_or(rights, |key| rights.with(key, protection))
        };
        place.occupy()?;
        let slot = Self {
            context: Box::new(context.into()),
            support,
            place: place.clone(),
            usable: place.usable(),
            standing_rights: keys.fold(KeyRights::NONE, add),
            tenants: vec![place.tenant.clone()],
            grants: Vec::new(),
            most_held: usize::MAX,
            is_private,
        };
        if is_private {
            place.tenant.pages.keep_out_of_core_dumps()?;
        }
        let (base, code) = (place.base(), Source::Private(trampolines, 0));
        place
            .tenant
            .pages
            .protect(base + trampolines::LANDING..base + trampolines::CODE, WRITABLE)?;
        let (range, protection) =
            (base + trampolines::CODE..base + trampolines::END, ProtFlags::READ | ProtFlags::EXEC);
        place.tenant.pages.map_apart(range, protection, code, support.gate_key)?;
        Ok(slot)
    }

    pub fn place(&self) -> &Arc<Place> {
        &self.place
    }

    #[inline(always)]
    pub fn usable(&self) -> Range<u64> {
        self.usable.clone()
    }

    /// Whether an instruction at `address` would be the guest's own, or a trampoline's.
    pub fn holds(&self, address: u64) -> bool {
        self.context().slot.contains(&(address as usize))
    }

    #[inline(always)]
    pub fn cpu(&self) -> &Cpu {
        &self.context().cpu
    }

    #[inline(always)]
    pub fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.context.get_mut().cpu
    }

    #[inline(always)]
    pub fn return_address(&self) -> u64 {
        self.usable.start - (trampolines::END - trampolines::RETURN) as u64
    }

    /// Where an [`Entry::Call`] goes on in the slot, with the function in `r11`.
    #[inline(always)]
    pub fn call_site(&self) -> u64 {
        self.usable.start - (trampolines::END - trampolines::CALL) as u64
    }

    #[inline(always)]
    pub fn enter(&mut self, entry: Entry) -> Left {
        let thread = match thread::current(self.support) {
            Ok(thread) => thread,
            Err(cause) => return Left::Unprepared(cause),
        };
        let held = match self.hold_keys() {
            Ok(held) => held,
            Err(why) => return Left::NoKeys(why),
        };
        let mut rights = self.standing_rights.with(key_of(&self.tenants[0]), WRITABLE);
        for (tenant, grant) in self.tenants[1..held].iter().zip(&self.grants) {
            rights = rights.with(key_of(tenant), grant.protection);
        }
        let host_rights = self.support.host_rights();
        let routine = self.aim(entry);
        crate::engine::translate::sys::gate::select_slot(thread.addr(), true);
        // SAFETY: the thread is prepared, `gs` points to its pages, and it has our keys open. The
        // guest can write only under keys that are held, where no reference points.
        unsafe {
            let terms = &mut (*thread).terms;
            (terms.guest_rights, terms.host_rights) = (rights, host_rights);
            terms.call_site = self.call_site() as usize;
            gate::enter(self.context.get(), routine);
        }
        let context = self.context.get_mut();
        if self.is_private {
            cofferdam_os::scrub::clear_registers();
            context.was_plain &= matches!(entry, Entry::Call(_));
        }
        pkey::release(&self.tenants[..held]);
        context.displaced_fs = None;
        if context.caught.signal == 0 {
            return Left::Trampoline(context.trampoline);
        }
        match std::mem::take(&mut context.caught) {
            Caught { ip, .. } if gate::code().contains(&ip) => match entry {
                Entry::Restore(_) if ip == gate::address(gate::cofferdam_keys_xrstor_done) => {
                    Left::Restored
                }
                _ => Left::InGate,
            },
            caught => Left::Signal(caught),
        }
    }

    #[inline(always)]
    fn hold_keys(&mut self) -> Result<usize, HoldError> {
        loop {
            let count = self.tenants.len().min(self.most_held);
            match pkey::hold(&self.tenants[..count]) {
                Err(HoldError::TooMany(most)) if most >= pkey::FOR_CALLS => self.most_held = most,
                outcome => return outcome.and(Ok(count)),
            }
        }
    }

    #[inline(always)]
    fn aim(&mut self, entry: Entry) -> Routine {
        let &Cpu { general, ip, .. } = self.cpu();
        match entry {
            Entry::Call(function) => {
                self.context.get_mut().target = function;
                return gate::cofferdam_keys_call;
            }
            Entry::Answer => return gate::cofferdam_keys_answer,
            Entry::Resume => self.land(ip, general[reg::RAX], general[reg::RCX]),
            Entry::Restore(area) => {
                let components = general[reg::RAX] & !(1 << XSAVE_COMPONENT);
                self.land(gate::address(gate::cofferdam_keys_xrstor) as u64, components, area);
            }
        }
        gate::cofferdam_keys_resume
    }

    fn land(&mut self, ip: u64, rax: u64, rcx: u64) {
        let (landing, context) = (self.landing(), self.context.get_mut());
        let Cpu { general, flags, .. } = context.cpu;
        let (rdx, sp, flags) = (general[reg::RDX], general[reg::RSP], flags & GUEST_FLAGS);
        context.target = landing.addr() as u64;
        let _reach = self.reach();
        // SAFETY: the page is always writable, its key is open, and no guest runs.
        unsafe { landing.write([rax, rcx, rdx, ip, CODE_SEGMENT, flags, sp, STACK_SEGMENT]) };
    }

    fn landing(&self) -> *mut Landing {
        ptr::with_exposed_provenance_mut(
            self.place.base() + trampolines::CODE - size_of::<Landing>(),
        )
    }

    /// Leaves nothing of the last call in the landing page, where a guest could also have written.
    #[inline]
    pub fn wipe_landing(&mut self) {
        let _reach = self.reach();
        let page = self.place.base() + trampolines::LANDING;
        let length = trampolines::CODE - trampolines::LANDING;
        // SAFETY: the page is always writable, its key is open, and no guest runs.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(page).write_bytes(0, length) };
    }

    /// The host's stack pointer in the gate, unless there has been a signal or a return from a
    /// callback since this was last asked.
    #[inline(always)]
    pub fn take_plain_call(&mut self) -> Option<usize> {
        let context = self.context.get_mut();
        let was_plain = std::mem::replace(&mut context.was_plain, true);
        Some(std::mem::take(&mut context.host_sp)).filter(|&sp| was_plain && sp != 0)
    }

    /// `Some` if a handler of the host's has run unwrapped, with the pages that it made writable.
    pub fn take_trampled(&mut self) -> Option<Range<u64>> {
        self.context.get_mut().trampled.take().map(|range| range.start as u64..range.end as u64)
    }

    /// `false` if that would leave too few keys for other domains.
    pub fn set_pinned(&mut self, pinned: bool) -> bool {
        self.place.tenant.set_pinned(pinned)
    }

    /// Hands its Regions and its pin to the slot that takes over from it.
    pub fn bequeath(mut self, heir: &mut Self) {
        heir.tenants.extend(self.tenants.drain(1..));
        heir.grants.append(&mut self.grants);
        let was_pinned = self.place.tenant.is_pinned();
        drop(self);
        heir.set_pinned(was_pinned);
    }

    /// Sets the rights to the Region at `range`.
    pub fn grant(
        &mut self,
        range: Range<u64>,
        protection: ProtFlags,
        memory: &Arc<SharedMemory>,
    ) -> Result<(), Errno> {
        let addresses = range.start as usize..range.end as usize;
        let grant = Grant::new(addresses, protection, memory, self.support.idle_key)?;
        self.revoke(range.start);
        self.tenants.insert(1, grant.tenant());
        self.grants.insert(0, grant);
        Ok(())
    }

    pub fn revoke(&mut self, address: u64) {
        if let Some(index) = self.grant_at(address) {
            self.tenants.remove(index + 1);
            self.grants.remove(index);
            self.most_held = usize::MAX;
        }
    }

    /// If `address` is in a Region that had to go without a key, gives it the next one.
    pub fn favour_region(&mut self, address: u64) -> bool {
        let index = self.grant_at(address).filter(|index| index + 1 >= self.most_held);
        index
            .inspect(|&index| {
                self.grants[..=index].rotate_right(1);
                self.tenants[1..=index + 1].rotate_right(1);
            })
            .is_some()
    }

    fn grant_at(&self, address: u64) -> Option<usize> {
        self.grants.iter().position(|grant| grant.range.contains(&(address as usize)))
    }

    pub fn map(&mut self, range: Range<u64>, rights: ProtFlags, from: Source) -> Result<(), Errno> {
        self.place.tenant.pages.map(self.own(range)?, rights, from)
    }

    /// Like `map`, for a file whose file system may refuse. Nothing changes if it does.
    pub fn map_any_file(
        &mut self,
        range: Range<u64>,
        rights: ProtFlags,
        from: Source,
    ) -> Result<(), Errno> {
        self.place.tenant.pages.map_any_file(self.own(range)?, rights, from)
    }

    pub fn protect(&mut self, range: Range<u64>, rights: ProtFlags) -> Result<(), Errno> {
        self.place.tenant.pages.protect(self.own(range)?, rights)
    }

    pub fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.place.tenant.pages.set_locked(self.own(range)?, is_locked)
    }

    pub fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.place.tenant.pages.set_undumped(self.own(range)?, is_undumped)
    }

    #[must_use]
    #[inline]
    pub fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.pointer(address, into.len()).is_some_and(|(from, rescue)| {
            let _reach = self.reach();
            // SAFETY: one range is guest memory, where no slice can be, and `Slot` is not `Sync`.
            unsafe { rescue.copy(into.as_mut_ptr(), from, into.len()) }
        })
    }

    #[must_use]
    #[inline]
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.pointer(address, bytes.len()).is_some_and(|(to, rescue)| {
            let _reach = self.reach();
            // SAFETY: one range is guest memory, where no slice can be, and `self` is not shared.
            unsafe { rescue.copy(to, bytes.as_ptr(), bytes.len()) }
        })
    }

    /// Opens the slot to this thread. Copies do so themselves, but a run of them can share the cost.
    #[inline(always)]
    pub fn reach(&self) -> RightsGuard {
        // SAFETY: the engine runs only where there are keys.
        unsafe { RightsGuard::new(self.tenants[0].pages.key_bits()) }
    }

    /// Where the host reaches guest memory. For a Region that is its own mapping, which never faults.
    #[inline]
    fn pointer(&self, address: u64, length: usize) -> Option<(*mut u8, &'static Rescue)> {
        cofferdam_os::thread::prepare();
        let (range, rescue) =
            (address..address.checked_add(length as u64)?, rescue_at(self.usable.start as usize)?);
        if let Ok(range) = self.own(range.clone()) {
            return Some((ptr::with_exposed_provenance_mut(range.start), rescue));
        }
        let grant = &self.grants[self.grant_at(address)?];
        let pointer = grant.memory.pointer().wrapping_add(address as usize - grant.range.start);
        (range.end as usize <= grant.range.end).then_some((pointer, rescue))
    }

    #[inline]
    fn own(&self, range: Range<u64>) -> Result<Range<usize>, Errno> {
        let is_inside = self.usable.start <= range.start && range.end <= self.usable.end;
        is_inside.then_some(range.start as usize..range.end as usize).ok_or(Errno::FAULT)
    }

    #[inline(always)]
    fn context(&self) -> &Context {
        // SAFETY: the gate and the handler write it only within `enter`, which borrows mutably.
        unsafe { &*self.context.get() }
    }
}

/// Of a tenant that is held.
#[inline(always)]
fn key_of(tenant: &Tenant) -> Key {
    tenant.key().expect("a key that is held is not taken")
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.place.leave();
    }
}
