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
use rustix::process::{Resource, getrlimit};

use super::child::Child;
use super::files::{
    copy_sparsely, fill_holes, find_data, punch, read_as_mapped, write_all, write_as_mapped,
};
use super::idle::Idle;
use super::kept::Kept;
use super::lane::Sibling;
use super::mirror::Mirror;
use super::sys::mailbox::Mailbox;
use super::sys::{Windows, check_mappable};
use crate::Policy;
use crate::engine::errors::system_or_lock;
use crate::engine::layout::{MOST_ADDRESSES, USABLE};
use crate::memory::{
    AddressSpace, Backing, Headroom, MappedIn, Mapping, Ranges, Rights, Table, differs_by_copying,
    gaps, page_down,
};

pub(in crate::engine) struct Slot {
    child: Option<Child>,
    /// The children that run threads on lanes. None outlives the first child, or a rollback.
    siblings: Vec<Sibling>,
    /// The guest has unreserved memory. Siblings hear of it with the mappings.
    pub(super) has_unreserved: bool,
    /// The CPU time that earlier children have used.
    past_cpu_time: Duration,
    /// What a child is to have mapped. A gap stands for inaccessible zeros.
    pieces: Table,
    /// Where the child's mappings lag behind.
    stale: Ranges,
    mirror: Mirror,
    /// What the pieces in the memory file were copied from. A gap stands for zeros.
    origins: Table,
    kept: Kept,
    idle: Idle,
    /// Some pages have had to stay out of swap or core dumps, so none is kept or offered.
    has_secrets: bool,
    /// The guest has mapped one of the host's files since the last rollback.
    has_mapped_file: bool,
    mailbox: Mailbox,
    /// The memory file's size, and so the end of the guest's addresses.
    end: u64,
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
        let (pieces, stale, mirror, origins, kept, idle) = Default::default();
        let windows = if is_private { Windows::none() } else { Windows::few() };
        let largest_file = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let end = page_down(largest_file).clamp(USABLE.end, MOST_ADDRESSES);
        let mailbox = Mailbox::with_memory_file(end, is_private)?;
        let past_cpu_time = Duration::ZERO;
        Ok(Self {
            child: None,
            siblings: Vec::new(),
            has_unreserved: false,
            past_cpu_time,
            pieces,
            stale,
            mirror,
            origins,
            kept,
            idle,
            has_secrets: is_private,
            has_mapped_file: false,
            written: locks_writes.then(|| Locks::in_memory(mailbox.file())),
            is_private,
            mailbox,
            end,
            windows,
            locked: Vec::new(),
        })
    }

    /// A child that is ready to run, with the right mappings. The memory limit has `room` for pages
    /// that nothing is mapped at.
    #[inline]
    pub(super) fn ready(&mut self, room: u64) -> crate::Result<&mut Child> {
        if !self.kept.fits(room) {
            self.withdraw_offer().map_err(cannot_reach)?;
            self.kept.take_all().into_iter().for_each(|run| self.note_change(run));
        }
        let is_resting = |child: &Child| child.is_held() || child.is_clean();
        if self.child.as_ref().is_none_or(is_resting) || !self.stale.is_empty() {
            self.catch_up().inspect_err(|_| self.end_child())?;
        }
        Ok(self.child.as_mut().expect("`catch_up` leaves a child"))
    }

    /// True if [`ready`](Self::ready) will change mappings, so that no sibling may be running.
    #[inline]
    pub(super) fn must_remap(&self, room: u64) -> bool {
        !self.siblings.is_empty() && (!self.kept.fits(room) || !self.stale.is_empty())
    }

    /// The child of the lane with this number. Must follow [`ready`](Self::ready).
    pub(super) fn sibling(&mut self, number: usize) -> crate::Result<Sibling> {
        while self.siblings.len() < number {
            let (mapped, mirror) = self.first_mappings();
            self.siblings.push(Sibling::start(&mapped, mirror, self.has_unreserved)?);
        }
        Ok(self.siblings[number - 1].clone())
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
        self.siblings.clear();
        self.forget_stale();
    }

    /// Starts a rollback. Leaves a child that has nothing of the guest's but its mappings, or none.
    pub(super) fn end_life(&mut self) {
        self.siblings.clear();
        let has_run = self.child.as_ref().is_some_and(|child| !child.is_clean());
        // A child would keep such a file open, and with it the guest's locks.
        let has_mapped_file = std::mem::take(&mut self.has_mapped_file);
        if has_mapped_file || !self.child.as_mut().is_some_and(Child::reset) {
            self.end_child();
        }
        self.stale.all().iter().for_each(|range| self.free_unused(range));
        if has_run {
            // The offer went back to unmapped pages when the guest ran, and these need no refill.
            self.idle.withdraw();
            self.kept.tick().into_iter().for_each(|run| self.note_change(run));
        }
    }

    /// Ends a rollback. Every page now holds what it was copied from.
    pub(super) fn begin_life(&mut self) -> Result<(), Errno> {
        self.has_mapped_file = false;
        self.withdraw_offer()?;
        let from_files = self.origins.all().iter().filter(|it| !can_copy_again(it));
        let own = self.pieces.all().iter().filter(|piece| self.is_own(piece) && !self.has_secrets);
        let files = from_files.map(|origin| origin.range.clone());
        self.offer(own.flat_map(|piece| gaps(files.clone(), piece.range.clone())).collect());
        Ok(())
    }

    fn offer(&mut self, restored: Vec<Range<u64>>) {
        self.idle.offer(self.mailbox.file(), self.kept.within(&(0..self.end)).collect(), restored);
    }

    /// Must come before the memory file's mapped pages are used.
    #[inline]
    fn take_back(&self) -> Result<(), Errno> {
        self.idle.take_back(|| {
            for origin in self.origins.all().iter().filter(|it| can_copy_again(it)) {
                let source = origin.source().file().ok_or(Errno::INVAL)?;
                fill_holes((source, origin.offset), (self.file()?, origin.range.clone()))?;
            }
            Ok(())
        })
    }

    /// Must come before any piece changes.
    fn withdraw_offer(&mut self) -> Result<(), Errno> {
        self.take_back().map(|()| self.idle.withdraw())
    }

    fn forget_stale(&mut self) {
        while let Some(range) = self.stale.pop() {
            self.free_unused(&range);
        }
    }

    pub(super) fn end_siblings(&mut self) {
        self.siblings.clear();
    }

    /// Makes sure that the child runs no guest code until the next [`ready`](Self::ready).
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
        self.withdraw_offer().map_err(cannot_reach)?;
        self.offer(Vec::new());
        let Some(mut child) = self.child.take() else { return self.start_child() };
        child.release()?;
        let pieces = self.stale.all().iter().flat_map(|range| self.with_kept(range));
        let pieces = Vec::from_iter(pieces.map(|piece| (self.is_own(&piece), piece)));
        child.change(&self.mirror.changes_for(&pieces))?;
        if !pieces.is_empty() {
            self.siblings.retain(|sibling| sibling.remap(&pieces, self.has_unreserved));
        }
        self.forget_stale();
        self.child = Some(child);
        Ok(())
    }

    fn start_child(&mut self) -> crate::Result<()> {
        let cleared = self.clear(0..Mailbox::BYTES);
        let cleared =
            cleared.and_then(|()| Mailbox::USED.into_iter().try_for_each(|it| self.lock_own(it)));
        cleared.map_err(cannot_reach)?;
        let mapped;
        (mapped, self.mirror) = self.first_mappings();
        self.child = Some(Child::start(&self.mailbox, &mapped, self.is_private)?);
        Ok(())
    }

    /// What a new child maps.
    fn first_mappings(&self) -> (Vec<Mapping>, Mirror) {
        let mut mapped = self.pieces.all().to_vec();
        mapped.retain(|piece| !piece.rights.is_empty());
        let mirror = Mirror::new(mapped.iter().filter(|piece| self.is_own(piece)).cloned());
        (mapped, mirror)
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

    /// Makes a part of the memory file read as zeros. Kept pages stay, if their last use wrote them.
    fn zero(&self, range: &Range<u64>) -> Result<(), Errno> {
        self.file()?;
        let mut kept = Vec::from_iter(self.kept.within(range));
        kept.sort_unstable_by_key(|run| run.start);
        let unused =
            kept.iter().flat_map(|run| self.windows.zero_used(self.mailbox.file(), run.clone()));
        unused.chain(gaps(kept.iter().cloned(), range.clone())).try_for_each(|run| self.clear(run))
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

    /// True if all of `range` is writable, lies in the memory file, and can be reached by a window.
    #[inline]
    fn is_writable_in_place(&self, range: &Range<u64>) -> bool {
        let mut next = range.start;
        while next < range.end {
            let is_fit =
                |it: &&Mapping| self.has_window_on(it) && it.rights.contains(Rights::WRITE);
            let Some(piece) = self.pieces.at(next).filter(is_fit) else { return false };
            next = piece.range.end;
        }
        self.take_back().is_ok()
    }

    /// The pieces of `range`, gaps included.
    fn covering(&self, range: &Range<u64>) -> Vec<Mapping> {
        filled(&self.pieces, range).all().to_vec()
    }

    /// The same, with kept pages as pieces of the memory file that have no rights.
    fn with_kept(&self, range: &Range<u64>) -> Vec<Mapping> {
        let mut all = filled(&self.pieces, range);
        for run in self.kept.within(range) {
            all.replace(&run, [Mapping::new(run.clone(), Rights::empty(), self.own(), run.start)]);
        }
        all.all().to_vec()
    }

    fn own(&self) -> Backing {
        Backing::Region(self.mailbox.file().clone())
    }

    fn set(&mut self, range: Range<u64>, rights: Rights, backing: Backing, offset: u64) {
        let is_gap = rights.is_empty() && matches!(backing, Backing::Zeros);
        let mut piece = (!is_gap).then(|| Mapping::new(range.clone(), rights, backing, offset));
        if rights == Rights::EXEC {
            // Linux puts such pages under a protection key that forbids reading.
            piece.iter_mut().for_each(|piece| piece.rights = rights);
        }
        if !piece.as_ref().is_some_and(|piece| self.is_own(piece)) {
            self.origins.replace(&range, []);
        }
        if !is_gap {
            self.kept.remove(&range);
        } else if !self.has_secrets {
            let mut old = self.pieces.parts(&range);
            old.retain(|piece| self.is_own(piece));
            old.into_iter().for_each(|piece| self.kept.offer(piece.range));
        }
        self.pieces.replace(&range, piece);
        self.note_change(range);
    }

    fn note_change(&mut self, range: Range<u64>) {
        if self.child.as_ref().is_none_or(Child::is_clean) {
            self.free_unused(&range);
        }
        if self.child.is_some() {
            self.stale.insert(range);
        }
    }

    /// Frees the memory file's pages that nothing maps. The child must not be able to refill them.
    fn free_unused(&self, range: &Range<u64>) {
        for piece in self.with_kept(range).into_iter().filter(|piece| !self.is_own(piece)) {
            // A failure only wastes memory, since pages are cleared again before they are used.
            let _ = self.clear(piece.range);
        }
    }

    /// Gives a piece new rights, and if it needs them, pages in the memory file.
    fn set_piece(&mut self, piece: Mapping, rights: Rights) -> Result<(), Errno> {
        // A checkpoint may be from before the host lowered its limit on the size of files.
        if piece.range.end > self.end {
            return Err(Errno::FBIG);
        }
        self.withdraw_offer()?;
        let needs_copy = match piece.backing {
            // The file system may forbid running the file in place.
            Backing::File(_) => rights.intersects(Rights::WRITE | Rights::EXEC),
            _ => rights.contains(Rights::WRITE) && !piece.backing.is_shared(),
        };
        match piece.backing {
            Backing::Zeros if needs_copy => self.zero(&piece.range)?,
            _ if needs_copy => self.clear(piece.range.clone())?,
            _ => {}
        }
        if rights.contains(Rights::WRITE) && (needs_copy || self.is_own(&piece)) {
            self.lock_own(piece.range.clone())?;
        }
        if needs_copy {
            if let Some(source) = piece.source().file() {
                copy_sparsely((source, piece.offset), (self.file()?, piece.range.clone()))?;
            }
            let range = piece.range.clone();
            self.origins
                .replace(&range, Some(piece).filter(|it| !matches!(it.backing, Backing::Zeros)));
            self.set(range.clone(), rights, self.own(), range.start);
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

/// The mappings of `table` in `range`, with inaccessible zeros in the gaps.
fn filled(table: &Table, range: &Range<u64>) -> Table {
    let (mut all, mut next) = (Table::default(), range.start);
    for piece in table.parts(range) {
        all.push(Mapping::zeros(next..piece.range.start, Rights::empty()));
        next = piece.range.end;
        all.push(piece);
    }
    all.push(Mapping::zeros(next..range.end, Rights::empty()));
    all
}

/// A host's file may have changed since it was copied.
fn can_copy_again(origin: &Mapping) -> bool {
    !matches!(origin.backing, Backing::File(_))
}

fn cannot_reach(cause: Errno) -> crate::Error {
    system_or_lock("reach the domain's memory", cause)
}

impl AddressSpace for Box<Slot> {
    #[inline(always)]
    fn usable(&self) -> Range<u64> {
        USABLE.start..self.end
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
        self.withdraw_offer()?;
        self.has_secrets |= is_locked;
        self.unlock(&range)?;
        if is_locked { self.lock(&range) } else { Ok(()) }
    }

    fn copied_pages(&self, range: Range<u64>) -> Option<Vec<Range<u64>>> {
        self.take_back().ok()?;
        let (file, mut runs) = (self.file().ok()?, Vec::new());
        for piece in self.pieces.parts(&range).into_iter().filter(|piece| self.is_own(piece)) {
            find_data(file, piece.range, &mut runs).ok()?;
        }
        Some(runs)
    }

    fn set_undumped(&mut self, _: Range<u64>, is_undumped: bool) -> Result<(), Errno> {
        self.has_secrets |= is_undumped;
        Ok(())
    }

    fn make_clean(&mut self, range: Range<u64>, rights: Rights) -> Result<(), Errno> {
        for origin in filled(&self.origins, &range).all() {
            let is_copy = self.covering(&origin.range).iter().all(|piece| self.is_own(piece));
            match is_copy && can_copy_again(origin) && !self.has_secrets {
                true => self.set_piece(origin.clone(), rights)?,
                false => self.protect(origin.range.clone(), rights)?,
            }
        }
        Ok(())
    }

    fn differs(&self, address: u64, saved: &[u8]) -> bool {
        let is_in_place = self.is_writable_in_place(&(address..address + saved.len() as u64));
        let differs =
            is_in_place.then(|| self.windows.differs(self.mailbox.file(), address, saved));
        differs.flatten().unwrap_or_else(|| differs_by_copying(self, address, saved))
    }

    fn put_back(&mut self, page: u64, saved: &[u8]) -> bool {
        self.is_writable_in_place(&(page..page + saved.len() as u64))
            && self.windows.put_back(self.mailbox.file(), page, saved)
            || self.write(page, saved)
    }

    fn put_back_zeros(&mut self, range: Range<u64>) -> bool {
        self.is_writable_in_place(&range) && self.windows.put_back_zeros(self.mailbox.file(), range)
    }

    #[inline(never)]
    fn read(&self, address: u64, into: &mut [u8]) -> bool {
        if self.take_back().is_err() {
            return false;
        }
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
        // A rollback is followed by a new stack canary, which does not make the domain busy.
        if !self.idle.spares(address, bytes.len()) && self.take_back().is_err() {
            return false;
        }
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
