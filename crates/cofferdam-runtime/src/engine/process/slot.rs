//! A guest's memory, as its child process maps it.
//!
//! The child has no private page. What the guest may write lies in the domain's memory file, at its
//! own address, where the host can reach it whatever state the child is in. All else is mapped from
//! where it came: a snapshot, a library, a Region. A page is copied into the memory file when it
//! first becomes writable, so the tracking of writes doubles as copy-on-write.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::locked::Locks;
use cofferdam_os::pages::LockedPages;
use rustix::io::Errno;

use super::child::Child;
use super::files::{copy_sparsely, punch, read_as_mapped, write_all, write_as_mapped};
use super::sys::mailbox::Mailbox;
use super::sys::{Windows, check_mappable};
use crate::Policy;
use crate::engine::errors::system_or_lock;
use crate::engine::layout::USABLE;
use crate::memory::{AddressSpace, Backing, Headroom, MappedIn, Mapping, Ranges, Rights, Table};

pub(in crate::engine) struct Slot {
    child: Option<Child>,
    /// The CPU time that earlier children have used.
    past_cpu_time: Duration,
    /// What a child is to have mapped. A gap stands for inaccessible zeros.
    pieces: Table,
    /// Where the child's mappings lag behind.
    stale: Ranges,
    /// The guest has mapped one of the host's files since the last rollback.
    has_mapped_file: bool,
    mailbox: Mailbox,
    windows: Windows,
    /// A child is disposable, so it is the host that keeps these pages out of swap.
    locked: Vec<(Range<u64>, LockedPages)>,
    /// The locks on all that is written to the memory file, if that must stay out of swap.
    written: Option<Locks>,
    is_private: bool,
}

impl Slot {
    pub(super) fn new(policy: &Policy) -> io::Result<Self> {
        Self::empty(policy.is_private, policy.locks_writes())
    }

    /// Starts again with nothing mapped, if a fork or the host has left it no memory file.
    /// Returns `true` in that case.
    pub(super) fn replace_if_lost(&mut self) -> io::Result<bool> {
        let is_lost = self.mailbox.file().file().is_none();
        if is_lost {
            let new = Self::empty(self.is_private, self.written.is_some())?;
            *self = Self { past_cpu_time: self.cpu_time(), ..new };
        }
        Ok(is_lost)
    }

    fn empty(is_private: bool, locks_writes: bool) -> io::Result<Self> {
        let (pieces, stale) = Default::default();
        let windows = if is_private { Windows::none() } else { Windows::few() };
        let mailbox = Mailbox::with_memory_file(is_private)?;
        let past_cpu_time = Duration::ZERO;
        Ok(Self {
            child: None,
            past_cpu_time,
            pieces,
            stale,
            has_mapped_file: false,
            written: locks_writes.then(|| Locks::in_memory(mailbox.file())),
            is_private,
            mailbox,
            windows,
            locked: Vec::new(),
        })
    }

    /// A child that is ready to run, with the right mappings.
    #[inline]
    pub(super) fn ready(&mut self) -> crate::Result<&mut Child> {
        let is_resting = |child: &Child| child.is_held() || child.is_clean();
        if self.child.as_ref().is_none_or(is_resting) || !self.stale.is_empty() {
            self.catch_up().inspect_err(|_| self.end_child())?;
        }
        Ok(self.child.as_mut().expect("`catch_up` leaves a child"))
    }

    pub(super) fn forget_registers(&self) {
        self.mailbox.forget_registers();
    }

    pub(super) fn cpu_time(&self) -> Duration {
        self.past_cpu_time + self.child.as_ref().map_or(Duration::ZERO, Child::cpu_time)
    }

    /// The bytes that the guest has written, which the kernel charges to no process.
    pub(super) fn written(&self) -> u64 {
        self.file().and_then(rustix::fs::fstat).map_or(0, |status| status.st_blocks as u64 * 512)
    }

    fn lock(&mut self, range: &Range<u64>) -> Result<(), Errno> {
        for piece in self.pieces.parts(range) {
            let is_locked = self.written.is_some() && self.is_own(&piece);
            let Some(file) = piece.source().file().filter(|_| !is_locked) else { continue };
            let pages = LockedPages::new(file, piece.offset..piece.offset + piece.len())?;
            self.locked.push((piece.range, pages));
        }
        Ok(())
    }

    fn unlock(&mut self, range: &Range<u64>) -> Result<(), Errno> {
        let overlaps = |(it, _): &mut (Range<u64>, _)| it.start < range.end && range.start < it.end;
        for (old, _until_replaced) in Vec::from_iter(self.locked.extract_if(.., overlaps)) {
            self.lock(&(old.start..range.start))?;
            self.lock(&(range.end..old.end))?;
        }
        Ok(())
    }

    pub(super) fn end_child(&mut self) {
        self.past_cpu_time = self.cpu_time();
        self.child = None;
        self.forget_stale();
    }

    /// Leaves a child that has nothing of the guest's but its mappings, or else no child.
    pub(super) fn reset_child(&mut self) {
        // A child would keep such a file open, and with it the guest's locks.
        let has_mapped_file = std::mem::take(&mut self.has_mapped_file);
        if has_mapped_file || !self.child.as_mut().is_some_and(Child::reset) {
            self.end_child();
        }
        self.stale.all().iter().for_each(|range| self.free_unused(range));
    }

    /// Hears that all mappings are the checkpoint's again.
    pub(super) fn begin_life(&mut self) {
        self.has_mapped_file = false;
    }

    fn forget_stale(&mut self) {
        while let Some(range) = self.stale.pop() {
            self.free_unused(&range);
        }
    }

    /// Makes sure that no guest code runs until the next [`ready`](Self::ready).
    pub(super) fn hold_child(&mut self) {
        if self.child.as_mut().is_some_and(|child| child.hold().is_err()) {
            self.end_child();
        }
    }

    #[inline(never)]
    fn catch_up(&mut self) -> crate::Result<()> {
        if self.child.as_ref().is_some_and(|it| it.is_clean() && !it.is_as_good_as_new()) {
            self.end_child();
        }
        let Some(mut child) = self.child.take() else { return self.start_child() };
        child.release()?;
        let changes: Vec<_> =
            self.stale.all().iter().flat_map(|range| self.covering(range)).collect();
        child.change(&changes)?;
        self.forget_stale();
        self.child = Some(child);
        Ok(())
    }

    fn start_child(&mut self) -> crate::Result<()> {
        let cleared = self.clear(0..Mailbox::BYTES);
        let cleared =
            cleared.and_then(|()| Mailbox::USED.into_iter().try_for_each(|it| self.lock_own(it)));
        cleared.map_err(|cause| system_or_lock("reach the domain's memory", cause))?;
        let mut mapped = self.pieces.all().to_vec();
        mapped.retain(|piece| !piece.rights.is_empty());
        self.child = Some(Child::start(&self.mailbox, &mapped, self.is_private)?);
        Ok(())
    }

    /// The memory file, unless this process was forked when there was no room to copy it.
    #[inline]
    fn file(&self) -> Result<BorrowedFd<'_>, Errno> {
        let file = self.mailbox.file();
        if file.is_lost() { Err(Errno::NOMEM) } else { Ok(file.as_fd()) }
    }

    /// Makes a part of the memory file a hole.
    fn clear(&self, range: Range<u64>) -> Result<(), Errno> {
        punch(self.file()?, range.clone())?;
        self.written.iter().for_each(|locks| locks.unlock(range.clone()));
        Ok(())
    }

    /// Locks a part of the memory file before it is written, if it must stay out of swap.
    fn lock_own(&self, range: Range<u64>) -> Result<(), Errno> {
        match &self.written {
            // Locks take mappings of the host's.
            Some(_) if Headroom::now() == Headroom::Gone => Err(Errno::NOMEM),
            Some(locks) => locks.lock(self.file()?, range),
            None => Ok(()),
        }
    }

    /// The rights that a piece gets until its first write, at which it may have to be locked.
    fn initial_rights(&self, piece: &Mapping, rights: Rights) -> Rights {
        let is_private = self.is_own(piece) || !piece.backing.is_shared();
        if self.written.is_some() && is_private { rights - Rights::WRITE } else { rights }
    }

    /// True if a piece lies in the domain's memory file.
    #[inline]
    fn is_own(&self, piece: &Mapping) -> bool {
        matches!(&piece.backing, Backing::Region(file) if Arc::ptr_eq(file, self.mailbox.file()))
    }

    /// True if a piece can be copied through a window, which spares the system call that checks
    /// the file's descriptor.
    #[inline]
    fn has_window_on(&self, piece: &Mapping) -> bool {
        self.is_own(piece) && !piece.backing.is_lost()
    }

    /// The pieces of `range`, gaps included.
    fn covering(&self, range: &Range<u64>) -> Vec<Mapping> {
        let (mut all, mut next) = (Table::default(), range.start);
        for piece in self.pieces.parts(range) {
            all.push(Mapping::zeros(next..piece.range.start, Rights::empty()));
            next = piece.range.end;
            all.push(piece);
        }
        all.push(Mapping::zeros(next..range.end, Rights::empty()));
        all.all().to_vec()
    }

    fn set(&mut self, range: Range<u64>, rights: Rights, backing: Backing, offset: u64) {
        let is_gap = rights.is_empty() && matches!(backing, Backing::Zeros);
        let piece = (!is_gap).then(|| Mapping::new(range.clone(), rights, backing, offset));
        self.pieces.replace(&range, piece);
        if self.child.as_ref().is_none_or(Child::is_clean) {
            self.free_unused(&range);
        }
        if self.child.is_some() {
            self.stale.insert(range);
        }
    }

    /// Frees the memory file's pages that nothing maps. The child must not be able to refill them.
    fn free_unused(&self, range: &Range<u64>) {
        for piece in self.covering(range).into_iter().filter(|piece| !self.is_own(piece)) {
            // A failure only wastes memory, since pages are cleared again before they are used.
            let _ = self.clear(piece.range);
        }
    }

    /// Gives a piece new rights, and if it needs them, pages in the memory file.
    fn set_piece(&mut self, piece: Mapping, rights: Rights) -> Result<(), Errno> {
        let needs_copy = match piece.backing {
            // The file system may forbid running the file in place.
            Backing::File(_) => rights.intersects(Rights::WRITE | Rights::EXEC),
            _ => rights.contains(Rights::WRITE) && !piece.backing.is_shared(),
        };
        if needs_copy {
            self.clear(piece.range.clone())?;
        }
        if rights.contains(Rights::WRITE) && (needs_copy || self.is_own(&piece)) {
            self.lock_own(piece.range.clone())?;
        }
        if needs_copy {
            if let Some(source) = piece.source().file() {
                copy_sparsely((source, piece.offset), (self.file()?, piece.range.clone()))?;
            }
            let own = Backing::Region(self.mailbox.file().clone());
            self.set(piece.range.clone(), rights, own, piece.range.start);
        } else {
            self.set(piece.range, rights, piece.backing, piece.offset);
        }
        Ok(())
    }

    /// Calls `copy` with each piece that holds some of the bytes, the offset in its backing, and
    /// which of the bytes those are.
    #[inline]
    fn each_piece(
        &self,
        address: u64,
        length: usize,
        mut copy: impl FnMut(&Mapping, u64, Range<usize>) -> bool,
    ) -> bool {
        let mut done = 0;
        while done < length {
            let next = address + done as u64;
            let Some(piece) = self.pieces.at(next) else { return false };
            let end = length.min((piece.range.end - address) as usize);
            if !copy(piece, piece.offset + (next - piece.range.start), done..end) {
                return false;
            }
            done = end;
        }
        true
    }
}

impl AddressSpace for Box<Slot> {
    #[inline(always)]
    fn usable(&self) -> Range<u64> {
        USABLE
    }

    fn mapped_in(&self) -> MappedIn {
        MappedIn::Child
    }

    fn runs_natively(&self) -> bool {
        true
    }

    fn map(&mut self, mapping: &Mapping) -> Result<(), Errno> {
        if let Backing::File(_) | Backing::SharedFile { .. } = mapping.backing {
            check_mappable(mapping.rights - Rights::EXEC, mapping.source())?;
            self.has_mapped_file = true;
        }
        let is_region =
            |piece: &Mapping| matches!(piece.backing, Backing::Region(_)) && !self.is_own(piece);
        if self.pieces.overlapping(&mapping.range).iter().any(is_region) {
            // The Region must be out of the child's reach now, and not just before it next runs.
            self.end_child();
        }
        self.unlock(&mapping.range)?;
        self.set_piece(mapping.clone(), self.initial_rights(mapping, mapping.rights))
    }

    fn protect(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        for piece in self.covering(&range) {
            let given = self.initial_rights(&piece, rights);
            if piece.rights != rights && piece.rights != given {
                self.set_piece(piece, given)?;
            }
        }
        Ok(())
    }

    fn locked_bytes(&self) -> Option<u64> {
        self.written.as_ref().map(Locks::bytes)
    }

    fn allow_writes(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        let mut pieces = self.covering(&range);
        pieces.retain(|piece| piece.rights != rights);
        pieces.into_iter().try_for_each(|piece| self.set_piece(piece, rights))
    }

    fn set_locked(&mut self, range: Range<u64>, is_locked: bool) -> Result<(), Errno> {
        self.unlock(&range)?;
        if is_locked { self.lock(&range) } else { Ok(()) }
    }

    #[inline(never)]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        self.each_piece(address, into.len(), |piece, offset, part| {
            let into = &mut into[part];
            let saved = match &piece.backing {
                Backing::Sealed(file) => file.bytes().get(offset as usize..),
                _ => None,
            };
            if let Some(bytes) = saved.and_then(|bytes| bytes.get(..into.len())) {
                into.copy_from_slice(bytes);
                return true;
            }
            if self.has_window_on(piece) && self.windows.read(self.mailbox.file(), offset, into) {
                return true;
            }
            match piece.source().file() {
                None => into.fill(0),
                Some(_) if piece.backing.is_lost() => return false,
                Some(file) => return read_as_mapped(file, offset, into) == Ok(true),
            }
            true
        })
    }

    #[inline(never)]
    fn write(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.each_piece(address, bytes.len(), |piece, offset, part| {
            let bytes = &bytes[part];
            if !piece.rights.contains(Rights::WRITE) || piece.backing.is_lost() {
                return false;
            }
            if self.has_window_on(piece) && self.windows.write(self.mailbox.file(), offset, bytes) {
                return true;
            }
            match piece.source().file() {
                Some(file) if self.is_own(piece) => write_all(file, offset, bytes).is_ok(),
                Some(file) => write_as_mapped(file, offset, bytes) == Ok(true),
                None => false,
            }
        })
    }
}
