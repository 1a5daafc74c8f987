//! Calls about pages that are mapped already: `madvise`, `msync`, `mincore` and locking.

use std::ops::Range;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::{MemoryCall, pages};
use crate::memory::{Backing, Denied, GuestMemory, Mapping, PAGE, Rights, page_down};

/// Bounds the work of one `mincore`.
const MAX_RESIDENCY_BYTES: u64 = 64 << 20;

impl MemoryCall<'_> {
    pub fn munlockall(&mut self) -> Result<(), Denied> {
        let locked: Vec<_> = self.machine.memory.table().locked().collect();
        locked.into_iter().try_for_each(|range| self.machine.memory.set_locked(range, false))
    }

    pub fn mlock2(&mut self, address: u64, length: u64, flags: u32) -> Result<(), Denied> {
        match flags & !libc::MLOCK_ONFAULT {
            0 => self.mlock(address, length, true),
            _ => Err(Errno::INVAL.into()),
        }
    }

    /// The parts of a range that must be mapped throughout.
    fn mapped(&self, address: u64, length: u64) -> Result<Vec<Mapping>, Errno> {
        self.machine.memory.mapped_parts(&pages(address, length)?)
    }

    pub fn madvise(&mut self, address: u64, length: u64, advice: i32) -> Result<(), Denied> {
        let (range, parts) = (pages(address, length)?, self.mapped(address, length)?);
        let memory = &mut self.machine.memory;
        let all =
            |test: fn(&Mapping) -> bool| parts.iter().all(test).then_some(()).ok_or(Errno::INVAL);
        match advice {
            libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED => {
                if advice == libc::MADV_DONTNEED {
                    all(|part| !part.traits.is_locked)?;
                }
                let mut private = parts.iter().filter(|part| !part.looks_shared());
                private.try_for_each(|part| memory.discard(part.range.clone()))
            }
            libc::MADV_FREE => {
                all(|part| part.is_private_and_anonymous() && !part.traits.is_locked)?;
                memory.discard(range)
            }
            libc::MADV_REMOVE => {
                all(|part| part.looks_shared() && !part.traits.is_locked)?;
                parts.iter().try_for_each(|part| match &part.backing {
                    Backing::Zeros => memory.discard(part.range.clone()),
                    Backing::SharedFile { file, may_write: true } => {
                        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                        Ok(rustix::fs::fallocate(file, hole, part.offset, part.len())?)
                    }
                    _ => Err(Errno::ACCESS.into()),
                })
            }
            libc::MADV_WIPEONFORK | libc::MADV_KEEPONFORK => {
                all(Mapping::is_private_and_anonymous)?;
                memory.set_wiped_in_copies(range, advice == libc::MADV_WIPEONFORK)
            }
            libc::MADV_POPULATE_READ => Ok(all(|part| part.rights.contains(Rights::READ))?),
            libc::MADV_POPULATE_WRITE => Ok(all(|part| part.rights.contains(Rights::WRITE))?),
            libc::MADV_DONTDUMP | libc::MADV_DODUMP => {
                memory.set_undumped(range, advice == libc::MADV_DONTDUMP)
            }
            libc::MADV_DONTFORK | libc::MADV_DOFORK => {
                memory.set_kept_from_children(range, advice == libc::MADV_DONTFORK)
            }
            // Hints, which change no contents.
            libc::MADV_NORMAL..=libc::MADV_WILLNEED
            | libc::MADV_MERGEABLE..=libc::MADV_NOHUGEPAGE
            | libc::MADV_COLD
            | libc::MADV_PAGEOUT => Ok(()),
            _ => self.record.unsupported("that advice of madvise", Errno::INVAL),
        }
    }

    pub fn msync(&mut self, address: u64, length: u64, flags: i32) -> Result<(), Denied> {
        let how = flags & !libc::MS_INVALIDATE;
        if ![0, libc::MS_ASYNC, libc::MS_SYNC].contains(&how) {
            return Err(Errno::INVAL.into());
        }
        for mapping in self.mapped(address, length)? {
            if flags & libc::MS_INVALIDATE != 0 && mapping.traits.is_locked {
                return Err(Errno::BUSY.into());
            }
            if let (Backing::SharedFile { file, may_write: true }, libc::MS_SYNC) =
                (&mapping.backing, how)
            {
                rustix::fs::fdatasync(file)?;
            }
        }
        Ok(())
    }

    /// Reports every page as resident, as Linux does where the truth would be a side channel.
    pub fn mincore(&mut self, address: u64, length: u64, into: u64) -> Result<(), Denied> {
        let count = self.mapped(address, length)?.iter().map(Mapping::len).sum::<u64>() / PAGE;
        if count > MAX_RESIDENCY_BYTES {
            return self.record.unsupported("mincore of over 256 GiB at once", Errno::AGAIN);
        }
        let (memory, ones) = (&mut self.machine.memory, [1; PAGE as usize]);
        memory.check_writable(into, count).map_err(|_| Errno::FAULT)?;
        for done in (0..count).step_by(ones.len()) {
            let ones = &ones[..PAGE.min(count - done) as usize];
            memory.write(into + done, ones).map_err(|_| Errno::FAULT)?;
        }
        Ok(())
    }

    pub fn mlock(&mut self, address: u64, length: u64, locks: bool) -> Result<(), Denied> {
        let range = pages(page_down(address), length.saturating_add(address % PAGE))?;
        let size = |range: Range<u64>| range.end - range.start;
        let table = self.machine.memory.table();
        let unlocked = table.parts(&range).into_iter().filter(|part| !part.traits.is_locked);
        let total: u64 = table.locked().chain(unlocked.map(|part| part.range)).map(size).sum();
        match self.group.limits.of(libc::RLIMIT_MEMLOCK) {
            0 if locks => Err(Errno::PERM.into()),
            limit if locks && total > limit => {
                self.record.unsupported("locking more than RLIMIT_MEMLOCK", Errno::NOMEM)
            }
            _ => self.machine.memory.set_locked(range, locks),
        }
    }
}
