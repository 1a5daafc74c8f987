//! The address spaces of a domain's processes, and the machines that hold them.
//!
//! Usually each process has a space, and each space a machine. The child of a `vfork` uses its
//! parent's space. Where guest addresses are the host's, the child of a `fork` can run only in its
//! parent's machine, so there the two spaces take turns in it.

use std::mem;

use rustix::io::Errno;

use crate::engine::Machine;
use crate::loader::Layout;
use crate::memory::{Backing, DEFAULT_LIMIT, Denied, GuestMemory, SavedMemory};
use crate::{Policy, Result};

/// A larger machine is not worth its memory as a spare.
const MAX_SPARE_BYTES: u64 = 64 << 20;

/// Less than this is quick to measure.
const MIN_DENSE_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct SpaceId(u64);

/// A machine is named after the first space that it held.
#[derive(Clone, Copy, Default, PartialEq)]
struct MachineId(SpaceId);

#[derive(Default)]
struct Space {
    id: SpaceId,
    machine: MachineId,
    /// How many processes have it.
    users: usize,
    /// This and `charged` are out of date while the space is current.
    layout: Layout,
    charged: u64,
    /// The size of the program's sealed copy, if that counts toward the memory limit.
    program_bytes: u64,
    /// Most of the space has been found written, so measuring it again would gain little.
    is_dense: bool,
    /// The space was made by `fork`, and its process has not crashed.
    is_reusable: bool,
    /// The contents, while the machine holds another space.
    saved: Option<SavedMemory>,
}

pub struct Spaces {
    current: Space,
    others: Vec<Space>,
    /// Every machine but the current space's, which is in the monitor.
    machines: Vec<(MachineId, Box<Machine>)>,
    /// The machine that was given up last. The next `fork` may find most of its work done there.
    spare: Option<Box<Machine>>,
    latest: SpaceId,
}

impl Space {
    /// The bytes of this space, which `machine` holds, that count while it waits for its turn.
    ///
    /// A hundred idle children would use up the default limit with their stacks. So when that is
    /// half gone, only written pages count, and each process is checked during its turns.
    fn weigh(&mut self, machine: &mut Machine, layout: &Layout) -> u64 {
        let memory = &machine.memory;
        let full =
            if layout.has_unreserved_memory { machine.bytes_in_use() } else { memory.charged() };
        let is_crowded = memory.limit() == u64::MAX && memory.elsewhere + full > DEFAULT_LIMIT / 2;
        if !is_crowded || self.is_dense || self.users == 0 {
            return full;
        }
        machine.hold_still();
        let written = machine.memory.written_bytes().unwrap_or(full);
        self.is_dense = written > (full / 2).max(MIN_DENSE_BYTES);
        written
    }
}

impl Default for Spaces {
    fn default() -> Self {
        let (others, machines, spare, latest) = Default::default();
        Self { current: Space { users: 1, ..Space::default() }, others, machines, spare, latest }
    }
}

impl Spaces {
    /// The bytes that count toward the memory limit, beyond the current space's mappings.
    pub fn bytes_elsewhere(&self) -> u64 {
        let others = self.others.iter().map(|space| space.charged + space.program_bytes);
        others.sum::<u64>() + self.current.program_bytes
    }

    /// Gives the current space to one more process.
    pub fn share(&mut self) -> SpaceId {
        self.current.users += 1;
        self.current.id
    }

    /// Takes the current space from a process. It lasts until another is entered.
    pub fn release(&mut self, has_crashed: bool) {
        self.current.users -= 1;
        self.current.is_reusable &= !has_crashed;
    }

    /// The bytes that a copy of the current space would count for.
    pub fn weigh(&mut self, machine: &mut Machine, layout: &Layout) -> u64 {
        self.current.weigh(machine, layout)
    }

    /// Makes a copy of the current space, which counts for `charged` bytes, unless `must_stop` says
    /// that the call is about to end.
    pub fn copy(
        &mut self,
        machine: &mut Machine,
        (layout, charged): (&Layout, u64),
        policy: &Policy,
        mut must_stop: impl FnMut(&mut Machine) -> bool,
    ) -> Result<Result<SpaceId, Denied>> {
        let layout = layout.clone();
        let outline = match machine.memory.outline() {
            Ok(outline) => outline.for_child(),
            Err(errno) => return Ok(Err(errno.into())),
        };
        let space = Space { layout, charged, ..self.new_space(self.current.program_bytes) };
        if machine.capabilities().has_real_addresses {
            let (saved, machine) = (machine.memory.save(outline), self.current.machine);
            let space = saved.map(|saved| Space { machine, saved: Some(saved), ..space });
            return Ok(space.map(|space| self.add(space, None)).map_err(Denied::from));
        }
        let translations = machine.translations()?;
        let mut copy = match self.spare.take().filter(|spare| spare.has(&translations)) {
            Some(spare) => spare,
            None => Box::new(Machine::with_translations(policy, &translations)?),
        };
        (copy.memory.memory_limit, copy.memory.held) = (machine.memory.memory_limit, 0);
        copy.memory.elsewhere = 0;
        copy.inherit_return_addresses(machine, &outline)?;
        let copied = copy.memory.take_on(&outline, |address, into| match must_stop(machine) {
            true => Err(Errno::NOMEM),
            false => machine.memory.read_pages(address, into),
        });
        Ok(copied.map(|()| self.add(Space { is_reusable: true, ..space }, Some(copy))))
    }

    /// Makes a space for a program that is about to be loaded into `machine`.
    pub fn create(&mut self, machine: Machine, program_bytes: u64) -> SpaceId {
        let space = self.new_space(program_bytes);
        self.add(space, Some(Box::new(machine)))
    }

    fn new_space(&mut self, program_bytes: u64) -> Space {
        self.latest.0 += 1;
        let id = self.latest;
        Space { id, machine: MachineId(id), users: 1, program_bytes, ..Space::default() }
    }

    fn add(&mut self, space: Space, machine: Option<Box<Machine>>) -> SpaceId {
        let id = space.id;
        self.machines.extend(machine.map(|machine| (space.machine, machine)));
        self.others.push(space);
        id
    }

    /// Makes another space the current one, whose `machine` and `layout` the monitor holds.
    pub fn enter(
        &mut self,
        id: SpaceId,
        machine: &mut Machine,
        layout: &mut Layout,
    ) -> Result<(), Denied> {
        let Some(index) = self.others.iter().position(|space| space.id == id) else {
            return Ok(());
        };
        self.current.charged = self.weigh(machine, layout);
        let mut left = mem::replace(&mut self.current, self.others.swap_remove(index));
        left.layout = mem::replace(layout, self.current.layout.clone());
        let (old, new, memory_limit) = (left.machine, self.current.machine, machine.memory.limit());
        let is_reusable = left.is_reusable && !left.layout.has_unreserved_memory;
        self.others.extend(Some(left).filter(|space| space.users > 0));

        if let Some(index) = self.machines.iter().position(|(id, _)| *id == new) {
            let (_, mut other) = self.machines.swap_remove(index);
            mem::swap(machine, &mut other);
            match self.others.iter().any(|space| space.machine == old) {
                true => self.machines.push((old, other)),
                false if is_reusable => self.keep_as_spare(other),
                false => {}
            }
        }
        // The host may have changed the limit, and tells only the first process.
        machine.memory.memory_limit = memory_limit;
        let Some(saved) = self.current.saved.take() else { return Ok(()) };
        if let Some(resident) =
            self.others.iter_mut().find(|space| space.machine == new && space.saved.is_none())
        {
            let outline = machine.memory.outline()?;
            resident.saved = Some(machine.memory.save(outline)?);
        }
        // This space has been counted already.
        (machine.memory.held, machine.memory.elsewhere) = (0, 0);
        machine.memory.load(&saved)
    }

    fn keep_as_spare(&mut self, mut machine: Box<Machine>) {
        if machine.memory.charged() > MAX_SPARE_BYTES.min(machine.memory.limit() / 8) {
            return;
        }
        let memory = &mut machine.memory;
        let keeps_file_open =
            |backing: &Backing| !matches!(backing, Backing::Zeros | Backing::Sealed(_));
        let files = memory.mappings().iter().filter(|it| keeps_file_open(&it.backing));
        let files = Vec::from_iter(files.map(|mapping| mapping.range.clone()));
        if files.into_iter().try_for_each(|range| memory.unmap(range)).is_ok() {
            self.spare = Some(machine);
        }
    }

    /// The machine of a space other than the current one, if it holds that space now.
    pub fn machine_of(&mut self, id: SpaceId) -> Option<&mut Machine> {
        let space = self.others.iter().find(|space| space.id == id && space.saved.is_none())?;
        self.machines.iter_mut().find(|(id, _)| *id == space.machine).map(|(_, it)| &mut **it)
    }
}
