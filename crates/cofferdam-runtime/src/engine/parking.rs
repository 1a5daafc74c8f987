//! More domains than there can be slots.
//!
//! Linux allows a process some 65,000 mappings, and a domain in a slot takes a few dozen. The first
//! few hundred domains get a [`Seat`], keep their slots, and never come here. Each of the rest is a
//! *tenant*: between operations it leaves its machine on a shelf, where another tenant that needs
//! a slot may take it, leaving just the pages that differ from the checkpoint.
//!
//! ```text
//!             wake                    another tenant wakes
//!   In use <--------- Resident ---------------------------> Parked
//!      |   --------->     ^                                    |
//!      |      rest        '------------ read, write, wake -----'
//! ```
//!
//! Meanwhile the domain holds a stand-in, which has the table of mappings and forwards copies.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Weak};

use cofferdam_os::fork::{self, Mutex};
use rustix::io::Errno;

use super::process::sys::USABLE;
use super::{AnyRunner, EngineState, Kept, Machine, Translator, no_room};
use crate::arch::Cpu;
use crate::memory::{
    AddressSpace, GuestMemory, MAX_MAP_COUNT, Mapping, MemoryManager, Parked, Rights, Room, Slot,
};
use crate::{Error, ErrorKind, Policy, Result};

/// The number of seats, and also of the slots that tenants share. It leaves each slot 80 mappings
/// and the host a quarter of the kernel's limit.
static SLOTS: LazyLock<usize> = LazyLock::new(|| (*MAX_MAP_COUNT / 4 * 3 / 80 / 2).clamp(1, 4096));

static SEATED: AtomicUsize = AtomicUsize::new(0);

/// The tenants that have slots, the longest there first.
static RESIDENT: Mutex<VecDeque<Weak<Shelf>>> = Mutex::new(VecDeque::new());

/// The right to keep a slot.
pub(super) struct Seat(());

impl Seat {
    pub fn take() -> Option<Self> {
        let admit = |seated| (seated < *SLOTS && Room::now() > Room::Scarce).then_some(seated + 1);
        SEATED.fetch_update(Relaxed, Relaxed, admit).ok()?;
        Some(Self(()))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        SEATED.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
#[repr(u8)]
pub(super) enum Lodging {
    /// Its slot is its own.
    #[default]
    Own,
    Seated(Seat),
    /// It has its slot at the moment, and this stand-in for when it has not.
    Awake(Arc<Shelf>, Box<Machine>),
    /// This machine is the stand-in.
    Resting(Arc<Shelf>),
}

pub(super) struct Shelf(Mutex<Tenant>);

struct Tenant {
    state: State,
    frozen: Arc<EngineState>,
    policy: Arc<Policy>,
    /// It has been used since it was last passed over for eviction.
    is_recent: bool,
    fork_generation: u32,
}

enum State {
    InUse,
    Resident(Box<Machine>),
    /// The books, the pages, and the registers if they differ from the checkpoint's.
    Parked(Box<(MemoryManager, Parked, Option<Box<Cpu>>)>),
}

impl Machine {
    /// A tenant that holds just `frozen`, and has no slot yet.
    pub(super) fn tenant(
        frozen: &Arc<EngineState>,
        runner: AnyRunner,
        policy: &Arc<Policy>,
    ) -> Self {
        let books = MemoryManager::of_snapshot(nowhere(), &frozen.memory, policy);
        let mut stand_in =
            Self { memory: books.stand_in(nowhere()), runner, lodging: Lodging::Own };
        let shelf = Arc::new(Shelf(Mutex::new(Tenant {
            state: State::Parked(Box::new((books, Parked::default(), None))),
            frozen: frozen.clone(),
            policy: policy.clone(),
            is_recent: false,
            fork_generation: fork::generation(),
        })));
        stand_in.memory.slot = Slot::Shelved(Shelved(Arc::downgrade(&shelf)));
        stand_in.lodging = Lodging::Resting(shelf);
        stand_in
    }

    /// A machine with no slot, to leave in place of this one.
    pub(super) fn husk(&self, frozen: &EngineState) -> Option<Self> {
        let Kept::Translate(code) = &frozen.kept else { return None };
        let runner = AnyRunner::Translate(Translator::idle(code).ok()?);
        Some(Self { memory: self.memory.stand_in(nowhere()), runner, lodging: Lodging::Own })
    }

    /// Gets the machine its slot. It must come before anything but copying in and out.
    #[inline(always)]
    pub fn wake(&mut self) -> Result<()> {
        if matches!(self.lodging, Lodging::Resting(_)) { self.take_off_shelf() } else { Ok(()) }
    }

    /// Says that no call is in progress, so that a tenant's slot can go to another.
    #[inline(always)]
    pub fn rest(&mut self) {
        if matches!(self.lodging, Lodging::Awake(..)) {
            self.put_on_shelf();
        }
    }

    /// Follows a change of checkpoint.
    pub(super) fn lodge_with(&mut self, frozen: &Arc<EngineState>) {
        if let Lodging::Awake(shelf, _) = &self.lodging {
            shelf.0.lock().frozen = frozen.clone();
        }
    }

    #[cold]
    fn take_off_shelf(&mut self) -> Result<()> {
        let Lodging::Resting(shelf) = &self.lodging else { return Ok(()) };
        let (mut other, shelf) = (shelf.take()?, shelf.clone());
        other.memory.memory_limit = self.memory.memory_limit;
        self.lodging = Lodging::Own;
        std::mem::swap(self, &mut other);
        self.lodging = Seat::take().map_or(Lodging::Awake(shelf, other), Lodging::Seated);
        Ok(())
    }

    #[cold]
    fn put_on_shelf(&mut self) {
        let Lodging::Awake(shelf, mut other) = std::mem::take(&mut self.lodging) else { return };
        if self.memory.slot.runs_natively() || self.memory.table().has_secrets() {
            // It has fallen back to another engine, or parking would expose its pages.
            return;
        }
        other.memory.copy_books(&self.memory);
        std::mem::swap(self, &mut other);
        shelf.put(other);
        self.lodging = Lodging::Resting(shelf);
    }
}

impl Shelf {
    /// Only the tenant's own domain calls this, so it is never called twice at once.
    fn take(self: &Arc<Self>) -> Result<Box<Machine>> {
        let mut tenant = self.0.lock();
        let (state, has_forked) =
            (std::mem::replace(&mut tenant.state, State::InUse), tenant.is_inherited());
        let (frozen, policy) = (tenant.frozen.clone(), tenant.policy.clone());
        drop(tenant);
        let mut machine = match state {
            State::Resident(machine) => machine,
            State::InUse => {
                return Err(Error::new(ErrorKind::Unavailable, "the domain was in use at a fork"));
            }
            State::Parked(parked) => match unpark(&parked, &frozen, &policy) {
                Ok(machine) => {
                    RESIDENT.lock().push_back(Arc::downgrade(self));
                    machine
                }
                Err(error) => {
                    self.0.lock().state = State::Parked(parked);
                    return Err(error);
                }
            },
        };
        if has_forked {
            if let Err(error) = machine.adopt_after_fork() {
                self.0.lock().state = State::Resident(machine);
                return Err(error);
            }
            self.0.lock().fork_generation = fork::generation();
        }
        Ok(machine)
    }

    fn put(&self, machine: Box<Machine>) {
        let mut tenant = self.0.lock();
        (tenant.state, tenant.is_recent) = (State::Resident(machine), true);
    }

    /// Parks the tenant if it is idle, and gives up its machine with the checkpoint that it holds.
    fn evict(&self) -> Option<(Box<Machine>, Option<Arc<EngineState>>)> {
        let mut tenant = self.0.lock();
        let was_recent = std::mem::take(&mut tenant.is_recent);
        let Tenant { state: State::Resident(machine), frozen, .. } = &mut *tenant else {
            return None;
        };
        let pages = if was_recent { None } else { machine.memory.park().ok() }?;
        let cpu = (!machine.cpu().keeps_the_same_as(&frozen.cpu))
            .then(|| Box::new(machine.cpu().clone()));
        let parked = State::Parked(Box::new((machine.memory.stand_in(nowhere()), pages, cpu)));
        let State::Resident(machine) = std::mem::replace(&mut tenant.state, parked) else {
            return None;
        };
        Some((machine, (!tenant.is_inherited()).then(|| tenant.frozen.clone())))
    }
}

impl Tenant {
    fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
    }
}

fn unpark(
    (books, pages, cpu): &(MemoryManager, Parked, Option<Box<Cpu>>),
    frozen: &Arc<EngineState>,
    policy: &Policy,
) -> Result<Box<Machine>> {
    // A rollback wipes a slot, and is far cheaper than a new one.
    let is_alike =
        |held: Option<Arc<EngineState>>| held.is_some_and(|held| Arc::ptr_eq(&held, frozen));
    let reused = make_room().and_then(|(mut machine, held)| {
        (is_alike(held) && !machine.memory.has_regions() && machine.roll_back(frozen).is_ok())
            .then_some(machine)
    });
    let mut machine =
        reused.map_or_else(|| Machine::in_new_slot(frozen, policy).map(Box::new), Ok)?;
    machine.memory.unpark(books, pages).map_err(|cause| no_room("wake a domain", cause))?;
    if let Some(cpu) = cpu {
        machine.cpu_mut().clone_from(cpu);
    }
    Ok(machine)
}

/// Evicts a tenant if they have all their slots, or mappings are scarce. Each that was used lately
/// gets a second chance.
fn make_room() -> Option<(Box<Machine>, Option<Arc<EngineState>>)> {
    let slots = if Room::now() > Room::Scarce { *SLOTS } else { 0 };
    for _ in 0..2 * *SLOTS + 1 {
        let mut resident = RESIDENT.lock();
        let oldest = if resident.len() < slots { None } else { resident.pop_front() }?;
        drop(resident);
        let Some(shelf) = oldest.upgrade() else { continue };
        match shelf.evict() {
            None => RESIDENT.lock().push_back(oldest),
            evicted => return evicted,
        }
    }
    None
}

/// A stand-in's slot.
pub struct Shelved(Weak<Shelf>);

fn nowhere() -> Slot {
    Slot::Shelved(Shelved(Weak::new()))
}

impl Shelved {
    fn visit(&self, copy: impl FnOnce(&mut MemoryManager) -> bool) -> bool {
        let Some(shelf) = self.0.upgrade() else { return false };
        shelf.take().is_ok_and(|mut machine| {
            let copied = copy(&mut machine.memory);
            shelf.put(machine);
            copied
        })
    }
}

impl AddressSpace for Shelved {
    fn usable(&self) -> Range<u64> {
        USABLE
    }

    fn place(&mut self, _: &Mapping) -> Result<(), Errno> {
        Err(Errno::BUSY)
    }

    fn protect(&mut self, _: Range<u64>, _: Rights) -> Result<(), Errno> {
        Err(Errno::BUSY)
    }

    fn set_locked(&mut self, _: Range<u64>, _: bool) -> Result<(), Errno> {
        Err(Errno::BUSY)
    }

    #[cold]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.visit(|memory| memory.read(address, into).is_ok())
    }

    #[cold]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.visit(|memory| memory.write(address, bytes).is_ok())
    }

    #[cold]
    fn cpu(&self) -> &Cpu {
        unreachable!("a machine is woken before it runs")
    }

    #[cold]
    fn cpu_mut(&mut self) -> &mut Cpu {
        unreachable!("a machine is woken before it runs")
    }
}
