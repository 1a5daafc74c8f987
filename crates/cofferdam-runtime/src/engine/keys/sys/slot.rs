//! A slot at real addresses, with the Regions that are granted to it.
//!
//! No reference ever points into guest memory, and a copy that faults is an error.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr};

use cofferdam_os::cpu::copy::Rescue;
use cofferdam_os::pages::{Source, WRITABLE};
use cofferdam_os::pkey::{self, HoldError, Key, KeyRights, RightsGuard, XSAVE_COMPONENT};
use cofferdam_os::shared::SharedMemory;
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::arena::rescue_at;
use super::claim::{CODE_SEGMENT, STACK_SEGMENT};
use super::gate::{self, Context, Routine};
use super::guest_thread::GuestThread;
use super::pages::Owner;
use super::region::Grant;
use super::{Reservation, Support, thread, trampolines};
use crate::arch::{Cpu, reg};
use crate::engine::sys::{Caught, GUEST_FLAGS, set_gs};

/// What the landing page holds: `rax`, `rcx`, `rdx`, and a frame for `iretq`.
type Landing = [u64; 8];

/// Each running thread has one.
const LANDINGS: usize = (trampolines::CODE - trampolines::LANDING) / size_of::<Landing>();

/// How to enter a guest.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Entry {
    /// At this function, with the argument registers and the stack pointer in the [`Cpu`].
    Call(u64),
    /// By returning from a callback.
    Answer,
    /// With every register.
    Resume,
    /// Only to run `xrstor` on this address, without PKRU. The gate then traps.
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
    support: &'static Support,
    reservation: Arc<Reservation>,
    /// All of the reservation, trampolines included.
    range: Range<usize>,
    usable: Range<u64>,
    /// What a guest may do whichever keys it holds.
    standing_rights: KeyRights,
    /// The owners of keys: first the slot's pages, and then each grant's.
    owners: Vec<Arc<Owner>>,
    grants: Vec<Grant>,
    /// How many of the owners can have keys at once. The guest faults on the others' pages.
    most_held: usize,
    is_private: bool,
    /// Zero, unless this is a lane's [`Entrance`].
    lane: usize,
    /// Even a read writes the slot's one [`Rescue`].
    _not_sync: PhantomData<Cell<()>>,
}

/// A lane's way into a slot. It cannot copy, or change a mapping.
pub(crate) struct Entrance(Slot);

impl Entrance {
    pub fn holds(&self, address: u64) -> bool {
        self.0.holds(address)
    }

    pub fn return_address(&self) -> u64 {
        self.0.return_address()
    }

    pub fn resume(&mut self, guest: &mut GuestThread) -> Left {
        self.0.enter(guest, Entry::Resume)
    }
}

impl Slot {
    pub fn new(
        support: &'static Support,
        reservation: &Arc<Reservation>,
        Exposure { reads_host, is_private }: Exposure,
    ) -> io::Result<Self> {
        super::wrap_new_handlers()?;
        let trampolines = trampolines::file()?;
        let keys = [(Some(support.gate_key), ProtFlags::READ), (support.stack_key, WRITABLE)];
        let keys = keys.into_iter().chain([(reads_host.then_some(Key::HOST), ProtFlags::READ)]);
        let add = |rights: KeyRights, (key, protection): (Option<Key>, _)| {
            key.map_or(rights, |key| rights.with(key, protection))
        };
        reservation.occupy()?;
        let slot = Self {
            range: reservation.owner.pages.range(),
            support,
            reservation: reservation.clone(),
            usable: reservation.usable(),
            standing_rights: keys.fold(KeyRights::NONE, add),
            owners: vec![reservation.owner.clone()],
            grants: Vec::new(),
            most_held: usize::MAX,
            is_private,
            lane: 0,
            _not_sync: PhantomData,
        };
        if is_private {
            reservation.owner.pages.keep_out_of_core_dumps()?;
        }
        let (base, code) = (reservation.base(), Source::Private(trampolines, 0));
        reservation
            .owner
            .pages
            .protect(base + trampolines::LANDING..base + trampolines::CODE, WRITABLE)?;
        let (range, protection) =
            (base + trampolines::CODE..base + trampolines::END, ProtFlags::READ | ProtFlags::EXEC);
        reservation.owner.pages.map_apart(range, protection, code, support.gate_key)?;
        Ok(slot)
    }

    /// A way in for the lane with this number, and a context for it.
    pub fn side_entrance(&self, lane: usize) -> (Entrance, GuestThread) {
        assert!((1..LANDINGS).contains(&lane));
        let slot = Self {
            reservation: self.reservation.clone(),
            range: self.range.clone(),
            usable: self.usable.clone(),
            owners: self.owners.clone(),
            grants: self.grants.clone(),
            lane,
            ..*self
        };
        (Entrance(slot), GuestThread::new(self.support))
    }

    pub fn reservation(&self) -> &Arc<Reservation> {
        &self.reservation
    }

    #[inline(always)]
    pub fn usable(&self) -> Range<u64> {
        self.usable.clone()
    }

    /// True if an instruction at `address` would be the guest's own, or a trampoline's.
    pub fn holds(&self, address: u64) -> bool {
        self.range.contains(&(address as usize))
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

    /// Runs `guest` in this slot until it leaves.
    #[inline(always)]
    pub fn enter(&mut self, guest: &mut GuestThread, entry: Entry) -> Left {
        let thread = match thread::current(self.support) {
            Ok(thread) => thread,
            Err(cause) => return Left::Unprepared(cause),
        };
        let held = match self.hold_keys() {
            Ok(held) => held,
            Err(why) => return Left::NoKeys(why),
        };
        let mut rights = self.standing_rights.with(key_of(&self.owners[0]), WRITABLE);
        for (owner, grant) in self.owners[1..held].iter().zip(&self.grants) {
            rights = rights.with(key_of(owner), grant.protection);
        }
        let host_rights = self.support.host_rights();
        let context = &mut *guest.context;
        context.slot = self.range.clone();
        let routine = self.aim(context, entry);
        set_gs(thread.addr(), true);
        // SAFETY: the thread is prepared, `gs` points to its pages, and it has our keys open. The
        // guest can write only under keys that are held, where no reference points.
        unsafe {
            let terms = &mut (*thread).terms;
            (terms.guest_rights, terms.host_rights) = (rights, host_rights);
            terms.call_site = self.call_site() as usize;
            gate::enter(&raw mut *context, routine);
        }
        if self.is_private {
            cofferdam_os::scrub::clear_registers();
            context.left_no_trace &= matches!(entry, Entry::Call(_));
        }
        // SAFETY: `hold_keys` took these holds for the guest, which has left.
        unsafe { pkey::release(&self.owners[..held]) };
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
    pub fn is_private(&self) -> bool {
        self.is_private
    }

    /// Holds keys for as many owners as possible, and returns how many that is.
    #[inline(always)]
    fn hold_keys(&mut self) -> Result<usize, HoldError> {
        loop {
            let count = self.owners.len().min(self.most_held);
            match pkey::hold(&self.owners[..count]) {
                Err(HoldError::TooMany(most)) if most >= pkey::FOR_CALLS => self.most_held = most,
                outcome => return outcome.and(Ok(count)),
            }
        }
    }

    /// Prepares the context for `entry`, and returns the gate's routine for it.
    #[inline(always)]
    fn aim(&mut self, context: &mut Context, entry: Entry) -> Routine {
        let Cpu { general, ip, .. } = context.cpu;
        match entry {
            Entry::Call(function) => {
                context.target = function;
                return gate::cofferdam_keys_call;
            }
            Entry::Answer => return gate::cofferdam_keys_answer,
            Entry::Resume => self.land(context, ip, general[reg::RAX], general[reg::RCX]),
            Entry::Restore(area) => {
                let components = general[reg::RAX] & !(1 << XSAVE_COMPONENT);
                self.land(
                    context,
                    gate::address(gate::cofferdam_keys_xrstor) as u64,
                    components,
                    area,
                );
            }
        }
        gate::cofferdam_keys_resume
    }

    /// Writes the registers that the gate loads last, when it has only the guest's rights.
    fn land(&mut self, context: &mut Context, ip: u64, rax: u64, rcx: u64) {
        let landing = self.landing();
        let Cpu { general, flags, .. } = context.cpu;
        let (rdx, sp, flags) = (general[reg::RDX], general[reg::RSP], flags & GUEST_FLAGS);
        context.target = landing.addr() as u64;
        let _reach = self.reach();
        let words = [rax, rcx, rdx, ip, CODE_SEGMENT, flags, sp, STACK_SEGMENT];
        // SAFETY: the page is always writable, and its key is open. Another guest thread may change
        // the words, which are loaded with no more than its own rights.
        unsafe { landing.write_volatile(words) };
    }

    fn landing(&self) -> *mut Landing {
        // The calling thread's is the highest, since a host's handler may start on it as a stack.
        let index = self.lane.checked_sub(1).unwrap_or(LANDINGS - 1);
        let page = self.reservation.base() + trampolines::LANDING;
        ptr::with_exposed_provenance_mut(page + index * size_of::<Landing>())
    }

    /// Leaves nothing of the last call in the landing page, where a guest could also have written.
    #[inline]
    pub fn wipe_landing(&mut self) {
        let _reach = self.reach();
        let page = self.reservation.base() + trampolines::LANDING;
        let length = trampolines::CODE - trampolines::LANDING;
        // SAFETY: the page is always writable, its key is open, and no guest runs.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(page).write_bytes(0, length) };
    }

    /// Returns `false` if pinning would leave too few keys for other domains.
    pub fn set_pinned(&mut self, pinned: bool) -> bool {
        self.reservation.owner.set_pinned(pinned)
    }

    /// Hands the Regions and the pin to the slot that replaces this one.
    pub fn hand_over(mut self, successor: &mut Self) {
        successor.owners.extend(self.owners.drain(1..));
        successor.grants.append(&mut self.grants);
        let was_pinned = self.reservation.owner.is_pinned();
        drop(self);
        successor.set_pinned(was_pinned);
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
        self.owners.insert(1, grant.owner());
        self.grants.insert(0, grant);
        Ok(())
    }

    pub fn revoke(&mut self, address: u64) {
        if let Some(index) = self.grant_at(address) {
            self.owners.remove(index + 1);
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
                self.owners[1..=index + 1].rotate_right(1);
            })
            .is_some()
    }

    fn grant_at(&self, address: u64) -> Option<usize> {
        self.grants.iter().position(|grant| grant.range.contains(&(address as usize)))
    }

    pub fn map(&mut self, range: Range<u64>, rights: ProtFlags, from: Source) -> Result<(), Errno> {
        self.reservation.owner.pages.map(self.own(range)?, rights, from)
    }

    /// Like `map`, for a file whose file system may refuse. Nothing changes if it does.
    pub fn map_any_file(
        &mut self,
        range: Range<u64>,
        rights: ProtFlags,
        from: Source,
    ) -> Result<(), Errno> {
        self.reservation.owner.pages.map_any_file(self.own(range)?, rights, from)
    }

    pub fn protect(&mut self, range: Range<u64>, rights: ProtFlags) -> Result<(), Errno> {
        self.reservation.owner.pages.protect(self.own(range)?, rights)
    }

    pub fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.reservation.owner.pages.set_locked(self.own(range)?, is_locked)
    }

    pub fn set_undumped(&mut self, range: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.reservation.owner.pages.set_undumped(self.own(range)?, is_undumped)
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

    #[must_use]
    #[inline]
    pub fn zero(&mut self, address: u64, length: usize) -> bool {
        self.pointer(address, length).is_some_and(|(to, rescue)| {
            let _reach = self.reach();
            // SAFETY: the range is guest memory, where no slice can be, and `self` is not shared.
            unsafe { rescue.zero(to, length) }
        })
    }

    #[inline]
    pub fn is_equal(&self, address: u64, bytes: &[u8]) -> bool {
        self.pointer(address, bytes.len()).is_some_and(|(at, rescue)| {
            let _reach = self.reach();
            // SAFETY: one range is guest memory, where no slice can be, and `Slot` is not `Sync`.
            unsafe { rescue.is_equal(at, bytes.as_ptr(), bytes.len()) }
        })
    }

    /// Opens the slot to this thread. Copies do so themselves, but a run of them can share the cost.
    #[inline(always)]
    pub fn reach(&self) -> RightsGuard {
        // SAFETY: the engine runs only where there are keys.
        unsafe { RightsGuard::new(self.owners[0].pages.key_bits()) }
    }

    /// Where the host reaches guest memory. A Region is reached through the host's own mapping of it.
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
}

/// The key of an owner that is held.
#[inline(always)]
fn key_of(owner: &Owner) -> Key {
    owner.key().expect("a key that is held is not taken")
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.lane == 0 {
            self.reservation.leave();
        }
    }
}
