//! The addresses of vaults.
//!
//! Small areas are cut from large reservations. An area with its reservation's protection merges
//! with it in the kernel, so an idle area costs none of the process's mappings.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::ptr;

use cofferdam_os::checked::{Checked, ensure};
use cofferdam_os::fork::Mutex;
use cofferdam_os::io::checked;
use cofferdam_os::pages::{Pages, Source};
use cofferdam_os::pkey::{self, Key};
use rustix::io::Result;
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use rustix::param::page_size;

use super::WRITABLE;

const RESERVATION: usize = 64 << 20;

/// A larger area is a reservation of its own.
const LARGEST_SHARED: usize = 256 << 10;

/// The arenas, by the bits of their idle protection.
static ARENAS: Mutex<BTreeMap<u32, Arena>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Arena {
    unused: Option<Checked<Range<usize>>>,
    /// Freed areas by length. The oldest is reused first, so that a dangling pointer faults for
    /// longer.
    freed: BTreeMap<usize, VecDeque<Checked<Range<usize>>>>,
}

/// A range of whole pages. Unless it is adopted, it has a guard page on each side.
#[derive(Debug)]
pub(super) struct Area {
    pages: Checked<Range<usize>>,
    source: Owner,
}

#[derive(Debug)]
enum Owner {
    Arena(ProtFlags),
    Itself { _reservation: Pages },
    Host,
}

impl Area {
    /// Zeros with the protection `idle`, which they must have again when the area is dropped.
    pub fn new(bytes: usize, idle: ProtFlags) -> Result<Self> {
        let guard = page_size();
        let length = bytes.max(1).next_multiple_of(guard);
        let whole = guard + length + guard;
        let (start, source) = if length > LARGEST_SHARED {
            let reservation = reserve(whole, idle)?;
            (reservation.address(), Owner::Itself { _reservation: reservation })
        } else {
            (ARENAS.lock().entry(idle.bits()).or_default().take(whole, idle)?, Owner::Arena(idle))
        };
        let area = Self { pages: Checked::new(start + guard..start + guard + length), source };
        if idle == WRITABLE {
            const GUARD_INSTALL: libc::c_int = 102;
            for page in [start, area.pages.end] {
                // SAFETY: the page is ours and unused. Linux before 6.13 refuses, and leaves it
                // unguarded.
                unsafe { libc::madvise(ptr::without_provenance_mut(page), guard, GUARD_INSTALL) };
            }
        }
        Ok(area)
    }

    pub fn of_host(pages: Range<usize>) -> Self {
        Self { pages: Checked::new(pages), source: Owner::Host }
    }

    #[inline(always)]
    pub fn pages(&self) -> Range<usize> {
        self.pages.start..self.pages.end
    }

    pub fn with_guards(&self) -> Range<usize> {
        let guard = if matches!(self.source, Owner::Host) { 0 } else { page_size() };
        self.pages.start - guard..self.pages.end + guard
    }

    #[inline(always)]
    pub fn pointer(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.pages.start)
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.pages.end - self.pages.start
    }

    /// # Safety
    /// The change takes away no right that a live reference needs.
    #[inline]
    pub unsafe fn protect(&self, protection: ProtFlags, key: Key) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { protect(self.pages(), protection, key) }
    }

    /// Like `protect`, but quicker, and the key stays as it is.
    ///
    /// # Safety
    /// As for `protect`.
    #[inline(always)]
    pub unsafe fn reprotect(&self, protection: ProtFlags) -> Result<()> {
        let flags = MprotectFlags::from_bits_retain(protection.bits());
        // SAFETY: passed on to the caller.
        unsafe { mm::mprotect(self.pointer().cast(), self.len(), flags) }
    }

    /// # Safety
    /// The advice changes nothing that a live reference points to.
    pub unsafe fn advise(&self, advice: Advice) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { mm::madvise(self.pointer().cast(), self.len(), advice) }
    }

    /// Keeps the pages out of swap. They must be readable by this thread.
    pub fn lock(&self) -> Result<()> {
        // SAFETY: `mlock` changes no byte and no right.
        unsafe { mm::mlock(self.pointer().cast(), self.len()) }
    }

    pub fn unlock(&self) -> Result<()> {
        // SAFETY: as above.
        unsafe { mm::munlock(self.pointer().cast(), self.len()) }
    }

    /// Puts inaccessible zeros in place of the pages.
    ///
    /// # Safety
    /// No reference points into them.
    pub unsafe fn empty(&self) {
        let (start, none) = (self.pointer().cast(), ProtFlags::empty());
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the range is ours, and the caller vouches that nothing refers to it.
        unsafe {
            if mm::mmap_anonymous(start, self.len(), none, flags).is_err() {
                // Protecting takes no new mapping. The next backing replaces the old pages.
                let _ = self.protect(none, Key::HOST);
            }
        }
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        if let Owner::Arena(idle) = self.source {
            let (whole, mut arenas) = (self.with_guards(), ARENAS.lock());
            let freed = &mut arenas.entry(idle.bits()).or_default().freed;
            freed.entry(whole.len()).or_default().push_back(Checked::new(whole));
        }
    }
}

impl Arena {
    fn take(&mut self, length: usize, idle: ProtFlags) -> Result<usize> {
        if let Some(freed) = self.freed.get_mut(&length).and_then(VecDeque::pop_front) {
            ensure(freed.len() == length);
            return Ok(freed.start);
        }
        let (start, end) = match self.unused.as_ref().filter(|unused| unused.len() >= length) {
            Some(unused) => (unused.start, unused.end),
            None => {
                let kept = std::mem::ManuallyDrop::new(reserve(RESERVATION, idle)?);
                (kept.address(), kept.address() + RESERVATION)
            }
        };
        self.unused = Some(Checked::new(start + length..end));
        Ok(start)
    }
}

fn reserve(length: usize, idle: ProtFlags) -> Result<Pages> {
    if idle.is_empty() {
        return Pages::new(length, idle, Source::Zeros);
    }
    let pages = Pages::new(length, WRITABLE, Source::Zeros)?;
    pages.keep_out_of_core_dumps()?;
    // SAFETY: the pages are new, and nothing refers to them.
    unsafe {
        // A huge page would make the guards take memory too. Some kernels have none.
        let _ = mm::madvise(pages.pointer(0..0).cast(), length, Advice::LinuxNoHugepage);
        // Linux merges the parts of a mapping again only if it was written before it was split.
        pages.pointer(0..1).write_volatile(0);
        pages.protect(0..length, idle)?;
    }
    Ok(pages)
}

/// # Safety
/// The pages are ours, and the change takes away no right that a live reference needs.
pub(super) unsafe fn protect(pages: Range<usize>, protection: ProtFlags, key: Key) -> Result<()> {
    let (bits, key) = (protection.bits() as usize, key.number() as usize);
    let call = if key != 0 || pkey::check().is_ok() {
        libc::SYS_pkey_mprotect
    } else {
        libc::SYS_mprotect
    };
    // SAFETY: passed on to the caller. Without keys, there is only the host's.
    checked(unsafe { libc::syscall(call, pages.start, pages.len(), bits, key) }).map(drop)
}
