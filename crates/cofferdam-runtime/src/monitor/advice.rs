//! Calls about pages that are mapped already: `madvise`, `msync`, `mincore` and locking.

use std::ops::Range;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::Monitor;
use super::mappings::pages;
use super::syscall::{Reply, Syscall};
use crate::arch::linux;
use crate::memory::{Backing, Denied, GuestMemory, Mapping, PAGE, Rights, page_down};

impl Monitor {
    pub(super) fn serve_advice(&mut self, call: &Syscall) -> Option<Reply> {
        let [address, length, c, ..] = call.args;
        let result = match call.number {
            linux::SYS_madvise => self.madvise(address, length, c as i32),
            linux::SYS_msync => self.msync(address, length, c as i32),
            linux::SYS_mincore => self.mincore(address, length, c),
            linux::SYS_mlock2 if c as u32 & !libc::MLOCK_ONFAULT != 0 => Err(Errno::INVAL.into()),
            linux::SYS_mlock | linux::SYS_mlock2 => self.mlock(address, length, true),
            linux::SYS_munlock => self.mlock(address, length, false),
            // The stack alone would pass the limit.
            linux::SYS_mlockall => {
                return Some(self.unsupported("locking all memory", Errno::NOMEM));
            }
            linux::SYS_munlockall => {
                let locked: Vec<_> = self.machine.memory.table().locked().collect();
                locked
                    .into_iter()
                    .try_for_each(|range| self.machine.memory.set_locked(range, false))
            }
            _ => return None,
        };
        Some(result.map(|()| 0).map_err(|denied| self.note(denied)))
    }

    /// The parts of a range that must be mapped throughout.
    fn mapped(&self, address: u64, length: u64) -> Result<Vec<Mapping>, Errno> {
        self.machine.memory.mapped_parts(&pages(address, length)?)
    }

    fn madvise(&mut self, address: u64, length: u64, advice: i32) -> Result<(), Denied> {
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
            // Hints, which change no contents, and advice about forks.
            libc::MADV_NORMAL..=libc::MADV_WILLNEED
            | libc::MADV_DONTFORK..=libc::MADV_NOHUGEPAGE
            | libc::MADV_COLD
            | libc::MADV_PAGEOUT => Ok(()),
            _ => Err(self.unsupported_mapping("that advice of madvise", Errno::INVAL)),
        }
    }

    fn msync(&mut self, address: u64, length: u64, flags: i32) -> Result<(), Denied> {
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

    /// Every page counts as resident, which is how Linux answers where the truth would tell too much.
    fn mincore(&mut self, address: u64, length: u64, into: u64) -> Result<(), Denied> {
        let count = self.mapped(address, length)?.iter().map(Mapping::len).sum::<u64>() / PAGE;
        Ok(self.machine.memory.write(into, &vec![1; count as usize]).map_err(|_| Errno::FAULT)?)
    }

    pub(super) fn mlock(&mut self, address: u64, length: u64, locks: bool) -> Result<(), Denied> {
        let range = pages(page_down(address), length.saturating_add(address % PAGE))?;
        let size = |range: Range<u64>| range.end - range.start;
        let table = self.machine.memory.table();
        let unlocked = table.parts(&range).into_iter().filter(|part| !part.traits.is_locked);
        let total: u64 = table.locked().chain(unlocked.map(|part| part.range)).map(size).sum();
        match self.process.limits.of(libc::RLIMIT_MEMLOCK) {
            0 if locks => Err(Errno::PERM.into()),
            limit if locks && total > limit => {
                Err(self.unsupported_mapping("locking more than RLIMIT_MEMLOCK", Errno::NOMEM))
            }
            _ => self.machine.memory.set_locked(range, locks),
        }
    }
}
