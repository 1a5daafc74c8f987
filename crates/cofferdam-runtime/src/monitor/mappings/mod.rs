//! `mmap` and the other calls that change mappings. They act on the slot alone.

mod advice;
mod large;
mod sharing;

use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::descriptor::Descriptor;
use rustix::io::Errno;

use self::large::Wanted;
pub(super) use self::sharing::share_anonymous_memory;
use super::files::{Files, Mappable, is_system_library};
use super::syscall::Reply;
use super::threads::ThreadGroup;
use super::{CallControl, Record, Role};
use crate::arch::linux;
use crate::engine::{LOW_ADDRESSES, Machine, Memory};
use crate::loader::Layout;
use crate::memory::{
    Backing, Bounce, Denied, GuestMemory, Mapping, PAGE, PIECE_BYTES, Rights, SealedFile,
    limit_in_force, page_down, page_up, pieces,
};
use crate::{Policy, Refusal, elf};

/// Sealed copies live in the host's memory, so a guest may have only so many bytes of them.
const MAX_SEALED_BYTES: u64 = 4 << 30;

/// The flags that `MAP_SHARED_VALIDATE` accepts for an ordinary file.
const VALIDATED: i32 = libc::MAP_SHARED_VALIDATE
    | libc::MAP_FIXED
    | libc::MAP_FIXED_NOREPLACE
    | libc::MAP_ANONYMOUS
    | libc::MAP_DENYWRITE
    | libc::MAP_EXECUTABLE
    | libc::MAP_GROWSDOWN
    | libc::MAP_LOCKED
    | libc::MAP_NORESERVE
    | libc::MAP_POPULATE
    | libc::MAP_NONBLOCK
    | libc::MAP_STACK
    | linux::MAP_32BIT;

/// The pages that a call names.
fn pages(address: u64, length: u64) -> Result<Range<u64>, Errno> {
    match address.checked_add(page_up(length)) {
        _ if !address.is_multiple_of(PAGE) => Err(Errno::INVAL),
        Some(end) => Ok(address..end),
        None => Err(Errno::NOMEM),
    }
}

fn rights(protection: u64) -> Rights {
    Rights::from_bits_retain(protection as u32) & (Rights::READ | Rights::WRITE | Rights::EXEC)
}

/// Finds free pages below `end`: at `hint` if possible, and otherwise as low as they can be.
pub(super) fn find_room(
    memory: &Memory,
    layout: &Layout,
    hint: u64,
    length: u64,
    end: u64,
) -> Result<Range<u64>, Denied> {
    let (table, usable) = (memory.table(), memory.usable());
    let end = end.min(usable.end);
    let at_hint = hint.max(usable.start)..hint.saturating_add(length).min(end);
    // A mapping that needs high addresses leaves the low ones, where Regions go.
    let low_end = if usable.start >= LOW_ADDRESSES { end } else { end.min(LOW_ADDRESSES) };
    let spans =
        [at_hint, layout.mappings..low_end, page_up(layout.heap.end)..low_end, low_end..end];
    let start = spans.into_iter().find_map(|within| table.find_free(within, length, PAGE));
    start.map(|start| start..start + length).ok_or(Denied::Full)
}

/// Records a denial for reports, and returns the guest's error.
pub(super) fn note_denial(record: &mut Record, denied: Denied) -> Errno {
    record.refuse(match denied {
        Denied::MemoryLimit => Refusal::Limit("memory"),
        Denied::MappingLimit => Refusal::Limit("max_mappings"),
        Denied::HostsReserve => Refusal::Unsupported(
            "the last mappings that vm.max_map_count allows, which are the host's".into(),
        ),
        Denied::Full => Refusal::Unsupported("more addresses than a domain has".into()),
        Denied::System(errno) => return errno,
    });
    record.set_starved(true);
    Errno::NOMEM
}

/// The parts of the monitor that the memory calls borrow.
pub(super) struct MemoryCall<'a> {
    pub machine: &'a mut Machine,
    pub files: &'a mut Files,
    pub group: &'a mut ThreadGroup,
    pub record: &'a mut Record,
    pub control: &'a mut CallControl,
    pub policy: &'a Policy,
    /// The dynamic loader is still loading the image or the program.
    pub is_loading: bool,
}

impl MemoryCall<'_> {
    /// Runs a call that may map more memory. If the estimate of the kernel's buffers leaves it no
    /// room, they are measured and the call runs again.
    pub fn charged(&mut self, change: impl Fn(&mut Self) -> Result<u64, Denied>) -> Reply {
        self.machine.memory.held = self.files.held();
        let mut result = change(self);
        if matches!(result, Err(Denied::MemoryLimit)) && self.machine.memory.held > 0 {
            self.machine.memory.held = self.files.measure();
            result = change(self);
        }
        result.map_err(|denied| note_denial(self.record, denied).into())
    }

    /// Runs a call that maps nothing, and whose result is zero.
    pub fn uncharged(&mut self, change: impl FnOnce(&mut Self) -> Result<(), Denied>) -> Reply {
        change(self).map(|()| 0).map_err(|denied| note_denial(self.record, denied).into())
    }

    /// Checks `RLIMIT_AS` and `RLIMIT_DATA`, for this many more bytes of mappings.
    fn check_memory_limits(&self, more: u64, is_data: bool) -> Result<(), Errno> {
        let (layout, memory) = (&self.group.layout, &self.machine.memory);
        let mapped = || memory.table().all().iter().map(Mapping::len).sum::<u64>();
        // Linux counts only the part of the stack that has been used, which is seldom much.
        let exceeds = |resource, used: &dyn Fn() -> u64, stack_start| {
            let (limit, stack) = (self.group.limits.of(resource), layout.stack.end - stack_start);
            limit != libc::RLIM_INFINITY
                && used().saturating_sub(stack).saturating_add(more) > limit
        };
        match exceeds(libc::RLIMIT_AS, &mapped, layout.stack_reserve)
            || (is_data && exceeds(libc::RLIMIT_DATA, &|| memory.charged(), layout.stack.start))
        {
            true => Err(Errno::NOMEM),
            false => Ok(()),
        }
    }

    /// Returns the old break on failure. `malloc` then tries `mmap`.
    pub fn brk(&mut self, wanted: u64) -> u64 {
        let (old, new) = (page_up(self.group.layout.heap.end), page_up(wanted));
        let is_allowed = self.check_memory_limits(new.saturating_sub(old), true).is_ok();
        let (heap, memory) = (&mut self.group.layout.heap, &mut self.machine.memory);
        let moved = if new <= old {
            wanted >= heap.start && memory.unmap(new..old).is_ok()
        } else {
            is_allowed
                && memory.table().overlapping(&(old..new.saturating_add(PAGE))).is_empty()
                && memory.map(Mapping::zeros(old..new, Rights::WRITE)).is_ok()
        };
        if moved {
            heap.end = wanted;
        }
        heap.end
    }

    pub fn mmap(
        &mut self,
        [address, length, protection, flags, fd, offset]: [u64; 6],
    ) -> Result<u64, Denied> {
        let (has, rights) = (|flag: i32| flags as i32 & flag != 0, rights(protection));
        if length == 0 || offset % PAGE != 0 || !has(libc::MAP_SHARED | libc::MAP_PRIVATE) {
            return Err(Errno::INVAL.into());
        }
        if has(libc::MAP_HUGETLB) {
            return self.record.unsupported("huge pages", Errno::NOMEM);
        }
        if has(libc::MAP_SHARED) && has(libc::MAP_PRIVATE) && has(!VALIDATED) {
            return self.record.unsupported("that flag of mmap", Errno::OPNOTSUPP);
        }
        let is_fixed = has(libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
        let is_private = !has(libc::MAP_SHARED);
        let is_data = rights.contains(Rights::WRITE) && (is_private || has(libc::MAP_ANONYMOUS));
        let mut wanted = Wanted {
            length,
            charge: if is_data { length } else { 0 },
            is_private_and_anonymous: is_private && has(libc::MAP_ANONYMOUS),
            may_overcommit: has(libc::MAP_NORESERVE),
        };
        let (range, is_unreserved) = if is_fixed {
            let (range, memory) = (pages(address, length)?, &self.machine.memory);
            if range.start < memory.usable().start
                || range.end > Machine::MOST_ADDRESSES.max(memory.usable().end)
            {
                return Err(Denied::Full);
            }
            let freed = memory.table().parts(&range).iter().map(Mapping::charge).sum();
            wanted.charge = wanted.charge.saturating_sub(freed);
            self.make_room(wanted, |it| match range.end <= it.machine.memory.usable().end {
                true => Ok(range.clone()),
                false => Err(Denied::Full),
            })?
        } else if has(linux::MAP_32BIT) {
            (self.find_room(page_down(address), length, 1 << 31)?, false)
        } else {
            self.make_room(wanted, |it| it.find_room(page_down(address), length, u64::MAX))?
        };
        if has(libc::MAP_FIXED_NOREPLACE)
            && !self.machine.memory.table().overlapping(&range).is_empty()
        {
            return Err(Errno::EXIST.into());
        }
        offset.checked_add(length).filter(|&end| end < 1 << 62).ok_or(Errno::OVERFLOW)?;
        let file =
            if has(libc::MAP_ANONYMOUS) { Mappable::Zero } else { self.files.for_mapping(fd)? };
        let backing = match file {
            Mappable::Zero => Backing::Zeros,
            Mappable::File { file, writable, .. } if has(libc::MAP_SHARED) => {
                Backing::SharedFile { file, may_write: writable }
            }
            // The dynamic loader passes this flag for each mapping of a library.
            Mappable::File { file, path, .. } if has(libc::MAP_DENYWRITE) => {
                self.sealed(file, &path)?
            }
            Mappable::File { file, .. } => Backing::File(file),
        };
        let mut mapping = Mapping::new(range.clone(), rights, backing, offset);
        (mapping.traits.was_mapped_shared, mapping.traits.is_unreserved) =
            (!is_private, is_unreserved);
        if mapping.backing.is_shared() && rights.contains(Rights::WRITE) {
            self.files.refuse_late(fd, self.record);
        }
        self.check_rights(&mapping, rights)?;
        let replaced: u64 =
            self.machine.memory.table().parts(&range).iter().map(Mapping::len).sum();
        self.check_memory_limits(mapping.len() - replaced, is_data)?;
        self.machine.memory.map(mapping)?;
        if has(libc::MAP_LOCKED) && self.mlock(range.start, length, true).is_err() {
            return self.machine.memory.unmap(range).and(Err(Errno::AGAIN.into()));
        }
        Ok(range.start)
    }

    fn find_room(&self, hint: u64, length: u64, end: u64) -> Result<Range<u64>, Denied> {
        find_room(&self.machine.memory, &self.group.layout, hint, page_up(length), end)
    }

    /// A sealed copy if the file is a library that there is room for, or else the file itself.
    fn sealed(&self, file: Arc<Descriptor>, path: &Path) -> Result<Backing, Denied> {
        let mut copies: Vec<&Arc<SealedFile>> = Vec::new();
        for mapping in self.machine.memory.table().all() {
            match &mapping.backing {
                Backing::Sealed(other) if !copies.iter().any(|known| Arc::ptr_eq(known, other)) => {
                    copies.push(other)
                }
                _ => {}
            }
        }
        if let Some(&copy) = copies.iter().find(|copy| copy.is_copy_of(file.as_fd())) {
            return Ok(Backing::Sealed(copy.clone()));
        }
        // The host chose an image's files, and the system's are the same for every guest.
        let is_loading = self.is_loading && self.group.role() == Role::Library;
        let is_guests_choice = |path: &Path| !is_loading && !is_system_library(path);
        let size = rustix::fs::fstat(&file)?.st_size as u64;
        let sizes = copies.iter().map(|copy| (&*copy.path, copy.bytes().len() as u64));
        let sizes = sizes.chain([(path, size)]);
        let chosen: u64 = sizes.clone().filter(|it| is_guests_choice(it.0)).map(|it| it.1).sum();
        if elf::check_library(file.as_fd()).is_err() {
            return Ok(Backing::File(file));
        } else if is_guests_choice(path) && chosen > self.machine.memory.memory_limit {
            // Only the code of a sealed copy is execute-only.
            let may_be_plain = !self.machine.memory.hides_code;
            return may_be_plain.then_some(Backing::File(file)).ok_or(Denied::MemoryLimit);
        }
        if sizes.map(|it| it.1).sum::<u64>() > MAX_SEALED_BYTES {
            return Err(Denied::Full);
        }
        let copy = SealedFile::copy_of(file.as_fd(), path);
        Ok(Backing::Sealed(
            copy.map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?,
        ))
    }

    fn check_rights(&mut self, mapping: &Mapping, rights: Rights) -> Result<(), Errno> {
        let Backing::SharedFile { may_write, .. } = mapping.backing else { return Ok(()) };
        if rights.contains(Rights::EXEC) {
            // The code could change through another mapping, unseen by its translation.
            self.record.refuse(Refusal::Unsupported("running code from a shared mapping".into()));
            return Err(Errno::ACCESS);
        }
        if rights.contains(Rights::WRITE) && !may_write { Err(Errno::ACCESS) } else { Ok(()) }
    }

    pub fn munmap(&mut self, address: u64, length: u64) -> Result<(), Denied> {
        let range =
            pages(address, length).ok().filter(|range| !range.is_empty()).ok_or(Errno::INVAL)?;
        let (usable, table) = (self.machine.memory.usable(), self.machine.memory.table());
        // Under the keys engine, Regions lie outside the slot.
        if table.overlapping(&range).iter().any(|it| matches!(it.backing, Backing::Region(_))) {
            return Err(Errno::PERM.into());
        }
        self.machine.memory.unmap(range.start.max(usable.start)..range.end.min(usable.end))
    }

    pub fn mprotect(&mut self, address: u64, length: u64, protection: u64) -> Result<(), Denied> {
        let (mut range, stack) = (pages(address, length)?, &self.group.layout.stack);
        match protection as i32 & !(libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC) {
            0 => {}
            libc::PROT_GROWSDOWN if stack.contains(&address) => range.start = stack.start,
            _ => return Err(Errno::INVAL.into()),
        }
        for part in self.machine.memory.table().parts(&range) {
            self.check_rights(&part, rights(protection))?;
        }
        self.machine.memory.protect(range, rights(protection))
    }

    pub fn mremap(
        &mut self,
        [address, old_length, length, flags, to, _]: [u64; 6],
    ) -> Result<u64, Denied> {
        let (old, length, flags) = (pages(address, old_length)?, page_up(length), flags as i32);
        let may_move = flags & libc::MREMAP_MAYMOVE != 0;
        if old.is_empty() || flags & libc::MREMAP_DONTUNMAP != 0 {
            return self.record.unsupported("mremap that leaves two mappings", Errno::INVAL);
        }
        let is_fixed = flags == libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        if length == 0 || (flags & !libc::MREMAP_MAYMOVE != 0 && !is_fixed) {
            return Err(Errno::INVAL.into());
        }
        let whole = self.machine.memory.table().as_one(&old);
        let mapping = whole.filter(|mapping| !matches!(mapping.backing, Backing::Region(_)));
        let mut mapping = mapping.ok_or(Errno::FAULT)?;
        let growth = length.saturating_sub(mapping.len());
        if growth > 0 {
            self.check_memory_limits(growth, mapping.charge() > 0 || mapping.traits.is_unreserved)?;
            if mapping.traits.is_locked {
                return self.record.unsupported("enlarging locked memory", Errno::AGAIN);
            }
        }
        let memory = &mut self.machine.memory;
        if is_fixed {
            let (new, kept) = (pages(to, length)?, address..address + length - growth);
            if new.start < old.end && old.start < new.end {
                return Err(Errno::INVAL.into());
            }
            memory.unmap(kept.end..old.end)?;
            return self.relocate(&mapping.part(&kept), new).and(Ok(to));
        }
        if length <= mapping.len() {
            return memory.unmap(address + length..old.end).and(Ok(address));
        }
        let more = old.end..address.saturating_add(length);
        let charge = if mapping.charge() > 0 { growth } else { 0 };
        // What the limit has no room for may still fit as a new, unreserved mapping.
        let must_move = may_move && charge > memory.room();
        if !must_move
            && more.end <= memory.usable().end
            && memory.table().overlapping(&more).is_empty()
        {
            let offset = mapping.offset + mapping.len();
            return memory.map(Mapping { range: more, offset, ..mapping }).and(Ok(address));
        }
        if !may_move {
            return Err(Errno::NOMEM.into());
        }
        let is_private_and_anonymous = mapping.is_private_and_anonymous();
        let wanted = Wanted { length, charge, is_private_and_anonymous, may_overcommit: false };
        let (new, is_unreserved) =
            self.make_room(wanted, |it| it.find_room(0, length, u64::MAX))?;
        mapping.traits.is_unreserved |= is_unreserved;
        self.relocate(&mapping, new.clone()).and(Ok(new.start))
    }

    /// Moves a mapping by copying it, since the kernel's `mremap` would leave a hole in the slot.
    fn relocate(&mut self, old: &Mapping, new: Range<u64>) -> Result<(), Denied> {
        let memory = &mut self.machine.memory;
        let must_copy = !old.pristine && !old.backing.is_shared();
        if must_copy && !old.rights.contains(Rights::WRITE) {
            // The pages are writable, and so count toward the limit, while they are copied.
            let mut writable = old.clone();
            writable.set_rights(Rights::WRITE);
            memory.protect(old.range.clone(), Rights::WRITE)?;
            let moved = self.relocate(&writable, new.clone());
            let range = if moved.is_ok() { new } else { old.range.clone() };
            return self.machine.memory.protect(range, old.rights).and(moved);
        }
        // The old pages are about to go, so they do not count against the new ones.
        let limit = memory.memory_limit;
        memory.memory_limit = limit_in_force(limit).saturating_add(memory.cost_of(old));
        let mapped = memory.map(Mapping { range: new.clone(), ..old.clone() });
        memory.memory_limit = limit;
        mapped?;
        let copied = if must_copy { self.copy_pages(old, new.start) } else { Ok(()) };
        let memory = &mut self.machine.memory;
        copied
            .and_then(|()| memory.unmap(old.range.clone()))
            .or_else(|denied| memory.unmap(new).and(Err(denied)))
    }

    fn copy_pages(&mut self, from: &Mapping, to: u64) -> Result<(), Denied> {
        let mut buffer = Bounce::new(PIECE_BYTES as usize);
        for piece in self.machine.memory.written_pages(from)?.iter().flat_map(pieces) {
            if self.control.is_about_to_end(self.machine) {
                // The guest does not run again to see this.
                return Err(Errno::NOMEM.into());
            }
            let (memory, done) = (&mut self.machine.memory, piece.start - from.range.start);
            let buffer = &mut buffer[..(piece.end - piece.start) as usize];
            memory.read(from.range.start + done, buffer).map_err(|_| Errno::FAULT)?;
            // Writing zeros would only make untouched pages real.
            if !matches!(from.backing, Backing::Zeros)
                || buffer.chunks(PAGE as usize).any(|page| page != [0; PAGE as usize])
            {
                memory.write(to + done, buffer).map_err(|_| Errno::FAULT)?;
            }
        }
        Ok(())
    }
}
