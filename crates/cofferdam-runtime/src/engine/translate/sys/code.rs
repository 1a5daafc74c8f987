//! Memory for translated code, and the table that finds it.
//!
//! The code is mapped twice, once to write and once to run, so no address allows both. Nothing
//! is written, patched, published or entered until the verifier has passed it.
//!
//! Code that lanes run has a *twin*, which differs only in where it finds its cells. It has a
//! verifier and a table of its own, and follows every change.

use std::io;
use std::mem::{ManuallyDrop, offset_of};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cofferdam_os::fork;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_translate::{Cells, rebase_cells};
use cofferdam_verify::{Layout, Refusal, Segment, Verifier};
use rustix::mm::ProtFlags;

use super::seat::LANE_CONTEXT;

/// The most code that one cache holds.
pub(crate) const CODE_BYTES: usize = 128 << 20;

const POPULATE_BYTES: usize = 64 << 10;

/// One word for each guest address. Only the pages with entries in them exist.
const TABLE_BYTES: usize = size_of::<usize>() << 32;

#[derive(Debug)]
pub struct CodeMemory {
    /// This view is absent in a forked child, which must not change its parent's code.
    writable: ManuallyDrop<Pages>,
    executable: Pages,
    table: Pages,
    /// Other code that the table may lead to. That code is never cleared, and has none beneath it.
    beneath: Option<Arc<CodeMemory>>,
    generation: u32,
    /// For a twin, where the code that it follows starts.
    original: Option<usize>,
    contents: fork::Mutex<Contents>,
}

#[derive(Debug)]
struct Contents {
    verifier: Verifier,
    /// The guest addresses that a withdrawal takes out of the table.
    published: Vec<u32>,
    twin: Option<Arc<CodeMemory>>,
}

impl Contents {
    fn in_twin(
        &self,
        change: impl FnOnce(&CodeMemory) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.twin.as_deref().map_or(Ok(()), change)
    }
}

/// What translated code may do with the cells.
pub(crate) fn layout(is_twin: bool) -> Layout {
    let (segment, offset) =
        if is_twin { (Segment::Fs, LANE_CONTEXT as i32) } else { (Segment::Gs, Cells::OFFSET) };
    macro_rules! cell {
        ($field:ident) => {
            offset + offset_of!(Cells, $field) as i32
        };
    }
    Layout {
        segment,
        readable: cell!(displaced)..cell!(exit),
        writable: [cell!(displaced)..cell!(thread_pointer), cell!(target)..cell!(exit)],
        slot: cell!(slot),
        table: cell!(table),
        routines: vec![
            cell!(exit),
            cell!(link),
            cell!(look_up),
            cell!(note_return),
            cell!(check_return),
        ],
        claim_x87: cell!(claim_x87),
        stack_guard: super::slot::GUARD as u32,
    }
}

/// One view to write, and one to run.
fn views() -> io::Result<(Pages, Pages)> {
    let file = cofferdam_os::sealed::memory_file("code")?;
    cofferdam_os::sealed::check_file_size(CODE_BYTES as u64)?;
    file.set_len(CODE_BYTES as u64)?;
    let view =
        |more| Pages::new(CODE_BYTES, ProtFlags::READ | more, Source::Shared(file.as_fd(), 0));
    Ok((view(ProtFlags::WRITE)?, view(ProtFlags::EXEC)?))
}

fn anonymous_views() -> io::Result<(Pages, Pages)> {
    let (writable, executable) = Pages::twins(CODE_BYTES)?;
    // SAFETY: the pages are new.
    unsafe { executable.protect(0..CODE_BYTES, ProtFlags::READ | ProtFlags::EXEC) }?;
    Ok((writable, executable))
}

impl CodeMemory {
    /// An empty cache. `perf` looks up names only for code that is `anonymous`, which `valgrind`
    /// cannot map.
    pub fn new(anonymous: bool, beneath: Option<Arc<Self>>) -> io::Result<Self> {
        Self::empty(anonymous, beneath, None)
    }

    fn empty(
        anonymous: bool,
        beneath: Option<Arc<Self>>,
        original: Option<usize>,
    ) -> io::Result<Self> {
        // A fork in the midst of this would give the child a writable view.
        static NO_FORK: fork::Mutex<()> = fork::Mutex::new(());
        let _no_fork = NO_FORK.lock();
        let (writable, executable) = if anonymous { anonymous_views() } else { views() }?;
        let table = Pages::new(TABLE_BYTES, ProtFlags::READ | ProtFlags::WRITE, Source::Zeros)?;
        [&writable, &executable, &table].into_iter().try_for_each(Pages::keep_out_of_core_dumps)?;
        // SAFETY: `writer` and `drop` leave the view alone in a child.
        unsafe { writable.keep_from_children() }?;
        let writable = ManuallyDrop::new(writable);
        let (verifier, generation) =
            (Verifier::new(layout(original.is_some())), fork::generation());
        let contents = fork::Mutex::new(Contents { verifier, published: Vec::new(), twin: None });
        Ok(Self { writable, executable, table, beneath, generation, original, contents })
    }

    /// The version of this code for lanes, which is made at the first need.
    pub(super) fn twin(&self) -> io::Result<Arc<Self>> {
        let beneath = self.beneath().map(|beneath| beneath.twin()).transpose()?;
        let contents = &mut *self.contents.lock();
        if let Some(twin) = &contents.twin {
            return Ok(twin.clone());
        }
        let twin = Self::empty(false, beneath, Some(self.address(0)))?;
        self.copy_to(&twin, contents).map_err(|refusal| io::Error::other(refusal.to_string()))?;
        Ok(contents.twin.insert(Arc::new(twin)).clone())
    }

    fn copy_to(&self, twin: &Self, contents: &Contents) -> Result<(), Refusal> {
        let length = contents.verifier.end() as usize;
        if length > 0 {
            // SAFETY: the range is inside the view, and the caller has the lock that writers take.
            twin.append_rebased(unsafe {
                std::slice::from_raw_parts(self.writer(0, length), length)
            })?;
        }
        contents.published.iter().try_for_each(|&guest| {
            let address = self.word(guest).load(Ordering::Relaxed);
            match (self.offset_of(address), self.beneath().and_then(|it| it.offset_of(address))) {
                (Some(offset), _) => twin.publish(guest, offset),
                (_, Some(offset)) => twin.publish_beneath(guest, offset, false),
                _ => Ok(()),
            }
        })
    }

    fn append_rebased(&self, original: &[u8]) -> Result<(), Refusal> {
        let mut bytes = original.to_vec();
        rebase_cells(&mut bytes, LANE_CONTEXT as i32);
        self.append(&bytes)
    }

    pub(super) fn is_twin(&self) -> bool {
        self.original.is_some()
    }

    /// Where the instruction at an address in this twin is, in the code that it follows.
    pub(super) fn in_original(&self, address: usize) -> Option<usize> {
        Some(self.original? + self.offset_of(address)? as usize)
    }

    /// How many times over the host holds this code.
    pub fn copies(&self) -> u64 {
        1 + u64::from(self.contents.lock().twin.is_some())
    }

    /// False in a forked child, under which the parent may still change the code.
    #[inline]
    pub fn is_ours(&self) -> bool {
        self.generation == fork::generation()
    }

    /// The offset at which the next code goes.
    pub fn end(&self) -> u32 {
        self.contents.lock().verifier.end()
    }

    /// Adds code at the [`end`](Self::end). The code must fit in [`CODE_BYTES`].
    pub fn append(&self, bytes: &[u8]) -> Result<(), Refusal> {
        let contents = &mut *self.contents.lock();
        let verifier = &mut contents.verifier;
        let to = self.writer(verifier.end(), bytes.len());
        verifier.append(bytes)?;
        self.populate(verifier.end() as usize - bytes.len()..verifier.end() as usize);
        // SAFETY: the range is inside the view, to which no reference exists.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        contents.in_twin(|twin| twin.append_rebased(bytes))
    }

    /// Brings in the pages that new code needs, many at a time, which is cheaper than their faults.
    fn populate(&self, new: Range<usize>) {
        let [start, end] = [new.start, new.end].map(|at| at.next_multiple_of(POPULATE_BYTES));
        if start < end && self.beneath.is_none() {
            self.writable.populate_for_writing(start..end);
        }
    }

    /// Copies out the code at `offset`.
    pub fn read(&self, offset: u32, into: &mut [u8]) {
        let (from, _no_patch) = (self.writer(offset, into.len()), self.contents.lock());
        // SAFETY: the range is inside the view, and only the lock's holder writes there.
        unsafe { from.copy_to_nonoverlapping(into.as_mut_ptr(), into.len()) };
    }

    /// Points the branch whose displacement is at `site` to `target`. Other threads may be running it.
    pub fn patch(&self, site: u32, target: u32) -> Result<(), Refusal> {
        let contents = self.contents.lock();
        contents.verifier.check_patch(site, target)?;
        let (to, distance) = (self.writer(site, 4), target.wrapping_sub(site + 4));
        // SAFETY: the four bytes are inside the view. Assembly makes them one store, after the
        // stores that wrote the target.
        unsafe {
            std::arch::asm!("mov [{}], {:e}", in(reg) to, in(reg) distance, options(nostack))
        };
        contents.in_twin(|twin| twin.patch(site, target))
    }

    /// Sends look-ups of `guest` to `offset`.
    pub fn publish(&self, guest: u32, offset: u32) -> Result<(), Refusal> {
        let mut contents = self.contents.lock();
        contents.verifier.check_entry(offset)?;
        contents.published.push(guest);
        self.word(guest).store(self.address(offset), Ordering::Release);
        contents.in_twin(|twin| twin.publish(guest, offset))
    }

    /// Sends look-ups of `guest` to `offset` in the code beneath: for good, if it `is_lasting`.
    pub fn publish_beneath(
        &self,
        guest: u32,
        offset: u32,
        is_lasting: bool,
    ) -> Result<(), Refusal> {
        let beneath = self.beneath().expect("only a domain's own cache is asked");
        beneath.check_entry(offset)?;
        let mut contents = self.contents.lock();
        contents.published.extend((!is_lasting).then_some(guest));
        self.word(guest).store(beneath.address(offset), Ordering::Release);
        contents.in_twin(|twin| twin.publish_beneath(guest, offset, is_lasting))
    }

    /// Undoes every [`publish`](Self::publish), and returns their guest addresses.
    pub fn withdraw(&self) -> Vec<u32> {
        let mut contents = self.contents.lock();
        contents.twin.iter().for_each(|twin| _ = twin.withdraw());
        let published = std::mem::take(&mut contents.published);
        published.iter().for_each(|&guest| self.word(guest).store(0, Ordering::Release));
        published
    }

    /// Forgets all code. No thread may be running it, and one that has run it must attach it again.
    pub fn clear(&self) {
        assert!(self.beneath.is_some());
        self.withdraw();
        let mut contents = self.contents.lock();
        contents.verifier.clear();
        contents.twin.iter().for_each(|twin| twin.clear());
    }

    pub fn beneath(&self) -> Option<&Arc<Self>> {
        self.beneath.as_ref()
    }

    pub fn check_entry(&self, offset: u32) -> Result<(), Refusal> {
        self.contents.lock().verifier.check_entry(offset)
    }

    /// The address of an offset that has passed [`check_entry`](Self::check_entry).
    pub(super) fn entry(&self, offset: u32) -> usize {
        assert_eq!(self.check_entry(offset), Ok(()));
        self.address(offset)
    }

    pub fn offset_of(&self, address: usize) -> Option<u32> {
        let offset = address.wrapping_sub(self.executable.address());
        (offset < CODE_BYTES).then_some(offset as u32)
    }

    pub fn address(&self, offset: u32) -> usize {
        self.executable.pointer(offset as usize..offset as usize).addr()
    }

    pub(super) fn table(&self) -> usize {
        self.table.address()
    }

    fn word(&self, guest: u32) -> &AtomicUsize {
        let offset = guest as usize * size_of::<usize>();
        // SAFETY: the word is aligned, lives as long as `self`, and is only used atomically.
        unsafe {
            AtomicUsize::from_ptr(self.table.pointer(offset..offset + size_of::<usize>()).cast())
        }
    }

    fn writer(&self, offset: u32, length: usize) -> *mut u8 {
        assert!(self.is_ours());
        self.writable.pointer(offset as usize..offset as usize + length)
    }
}

impl Drop for CodeMemory {
    fn drop(&mut self) {
        if self.is_ours() {
            // SAFETY: this is the view's last use.
            unsafe { ManuallyDrop::drop(&mut self.writable) };
        }
    }
}
