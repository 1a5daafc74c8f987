//! Asking the kernel which pages of private mappings have been written.
//!
//! The first write to such a page is a fault that gives the process its own copy. The thread's count
//! of faults says whether there has been any, and `/proc/self/pagemap` says where.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::mm::ProtFlags;
use rustix::process::{Pid, getpid};

use crate::descriptor::Descriptor;
use crate::fork::{self, ForkHook, Mutex, OnceLock};
use crate::pages::{Pages, Source, WRITABLE};
use crate::{sealed, thread};

const PAGE: usize = 4096;

/// The open `pagemap`, and the process that it describes.
static FILE: Mutex<Option<(Pid, Arc<Descriptor>)>> = Mutex::new(None);

/// Proof that this kernel counts faults and reports pages as described above. Emulators may not.
#[derive(Debug)]
pub struct Pagemap {
    /// Two views of one page. The private one follows the shared one until something copies it.
    shared: Pages,
    private: Pages,
}

impl Pagemap {
    /// `None` if the host has no `/proc`, may not read it, or has locked all of its memory.
    pub fn get() -> Option<&'static Self> {
        static PAGEMAP: OnceLock<Option<Pagemap>> = OnceLock::new();
        let pagemap = PAGEMAP.get_or_init(|| Self::new().ok().filter(Self::works));
        pagemap.as_ref().filter(|it| !it.is_defeated() && FILE.lock().is_some())
    }

    fn new() -> std::io::Result<Self> {
        // A worker may drop root soon after it is forked, and could not open its own after that.
        static REOPEN: ForkHook = ForkHook { before: || {}, after: || {}, in_child: || _ = file() };
        // `mlockall` works upwards, so it meets this page before any slot's.
        const LOW: usize = (1 << 40) - PAGE;

        sealed::check_file_size(PAGE as u64)?;
        let page = sealed::memory_file("probe")?;
        page.set_len(PAGE as u64)?;
        let shared = Pages::new(PAGE, WRITABLE, Source::Shared(page.as_fd(), 0))?;
        let private = Pages::reserve(LOW..LOW + PAGE)
            .or_else(|_| Pages::new(PAGE, ProtFlags::empty(), Source::Zeros))?;
        // SAFETY: the page is new.
        unsafe { private.replace(0..PAGE, WRITABLE, Source::Private(page.as_fd(), 0)) }?;
        fork::add_hook(&REOPEN);
        Ok(Self { shared, private })
    }

    fn works(&self) -> bool {
        let Ok(pages) = Pages::new(2 * PAGE, WRITABLE, Source::Zeros) else { return false };
        let (start, faults, mut found) = (pages.address(), self.faults(), Vec::new());
        // SAFETY: the pages are new and writable.
        unsafe { pages.pointer(0..1).write_volatile(1) };
        let is_counted = faults.is_some() && self.faults() != faults;
        let scanned = self.scan(std::iter::once(start..start + 2 * PAGE), |run| found.push(run));
        is_counted && scanned.is_ok() && found == std::slice::from_ref(&(start..start + PAGE))
    }

    /// The number of page faults that this thread has taken, in its own code or in the kernel's.
    #[inline]
    pub fn faults(&self) -> Option<u64> {
        // SAFETY: zeros are a valid `rusage`, which the kernel only fills in.
        let (result, usage) = unsafe {
            let mut usage = std::mem::zeroed();
            (libc::getrusage(libc::RUSAGE_THREAD, &mut usage), usage)
        };
        (result == 0).then_some(usage.ru_minflt as u64 + usage.ru_majflt as u64)
    }

    /// True once the host has called `mlockall`, which copies every writable page. Later writes to
    /// those are no faults.
    #[inline]
    pub fn is_defeated(&self) -> bool {
        const LINE: usize = 64;
        let at = thread::id() as usize * LINE % PAGE;
        // SAFETY: both pages stay mapped and writable, and are used only as atomic words.
        let [shared, private] = [&self.shared, &self.private]
            .map(|view| unsafe { AtomicU64::from_ptr(view.pointer(at..at + 8).cast()) });
        shared.fetch_add(1, SeqCst) >= private.load(SeqCst)
    }

    /// Reports the runs of pages that are in memory or in swap, and are not a file's. That includes
    /// pages that `fork` or KSM has shared, and the kernel's page of zeros.
    pub fn scan(
        &self,
        ranges: impl IntoIterator<Item = Range<usize>>,
        mut found: impl FnMut(Range<usize>),
    ) -> Result<()> {
        static LACKS_IOCTL: AtomicBool = AtomicBool::new(false);
        let file = file()?;
        let file = file.as_fd();
        for range in ranges {
            if LACKS_IOCTL.load(Relaxed) || scan_by_ioctl(file, range.clone(), &mut found).is_err()
            {
                scan_by_reading(file, range, &mut found)?;
                LACKS_IOCTL.store(true, Relaxed);
            }
        }
        Ok(())
    }
}

/// This process's `pagemap`. One that was inherited describes the parent.
fn file() -> Result<Arc<Descriptor>> {
    fn open() -> Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        rustix::fs::open("/proc/thread-self/pagemap", flags, Mode::empty())
    }
    let (mut file, process) = (FILE.lock(), getpid());
    file.take_if(|(owner, descriptor)| *owner != process || !descriptor.is_open());
    let (_, descriptor) = match &*file {
        Some(known) => known,
        None => file.insert((process, Descriptor::shared(open()?))),
    };
    Ok(descriptor.clone())
}

/// Linux has `PAGEMAP_SCAN` from 6.7 on.
fn scan_by_ioctl(
    file: BorrowedFd<'_>,
    mut range: Range<usize>,
    found: &mut impl FnMut(Range<usize>),
) -> Result<()> {
    const PAGEMAP_SCAN: u32 = 0xc060_6610;
    const IS_FILE: u64 = 1 << 2;
    const IS_PRESENT: u64 = 1 << 3;
    const IS_SWAPPED: u64 = 1 << 4;

    /// The kernel's `pm_scan_arg`.
    #[repr(C)]
    #[derive(Default)]
    struct Request {
        size: usize,
        flags: u64,
        start: usize,
        end: usize,
        walk_end: usize,
        runs: usize,
        runs_length: usize,
        max_pages: u64,
        inverted: u64,
        all_of: u64,
        any_of: u64,
        returned: u64,
    }

    // Each is a start, an end and the categories that were asked back.
    let mut runs = [[0usize; 3]; 64];
    while !range.is_empty() {
        let mut request = Request {
            size: size_of::<Request>(),
            start: range.start,
            end: range.end,
            runs: runs.as_mut_ptr().expose_provenance(),
            runs_length: runs.len(),
            inverted: IS_FILE,
            all_of: IS_FILE,
            any_of: IS_PRESENT | IS_SWAPPED,
            ..Request::default()
        };
        // SAFETY: the kernel writes only the request and that many runs, and changes no page.
        let count = unsafe { libc::ioctl(file.as_raw_fd(), PAGEMAP_SCAN.into(), &mut request) };
        let count = usize::try_from(count).ok().filter(|_| request.walk_end > range.start);
        runs[..count.ok_or(Errno::NOTTY)?].iter().for_each(|&[start, end, _]| found(start..end));
        range.start = request.walk_end;
    }
    Ok(())
}

fn scan_by_reading(
    file: BorrowedFd<'_>,
    range: Range<usize>,
    found: &mut impl FnMut(Range<usize>),
) -> Result<()> {
    const IS_FILE: u64 = 1 << 61;
    const IS_SWAPPED: u64 = 1 << 62;
    const IS_PRESENT: u64 = 1 << 63;
    const ENTRIES: usize = 512;

    let mut entries = [0u64; ENTRIES];
    for start in range.clone().step_by(ENTRIES * PAGE) {
        let entries = &mut entries[..ENTRIES.min((range.end - start) / PAGE)];
        let (bytes, at) = (bytemuck::cast_slice_mut::<_, u8>(entries), start / PAGE * 8);
        if rustix::io::pread(file, &mut *bytes, at as u64)? < bytes.len() {
            return Err(Errno::IO);
        }
        for (page, entry) in (start..).step_by(PAGE).zip(&*entries) {
            if entry & (IS_PRESENT | IS_SWAPPED) != 0 && entry & IS_FILE == 0 {
                found(page..page + PAGE);
            }
        }
    }
    Ok(())
}
