//! Memory that the host and domains share without copying.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use cofferdam_os::blocks::Blocks;
use cofferdam_os::fork::Mutex;
use cofferdam_os::shared::{BorrowGuard, SharedMemory, View, ViewMut};
use cofferdam_runtime::memory::{Backing, Mapping, PAGE, Rights, page_up};

use crate::value::{self, Epoch};
use crate::{Access, CType, Error, ErrorKind, Ptr, Result};

/// Regions are placed from the top down, and guests' own mappings from the bottom up.
const WINDOW: Range<u64> = 1 << 30..(4 << 30) - (1 << 20);

/// The guest addresses of all Regions, in descending order.
static PLACED: Mutex<Vec<Range<u64>>> = Mutex::new(Vec::new());

/// Memory that outlives rollbacks and domains, and is shared with them without copying.
///
/// It has the same guest address in every domain that it is [granted](crate::Domain::grant) to, so
/// pointers into it mean the same to all of them. Clones are handles to the same memory. A forked
/// child gets a copy.
///
/// The host can borrow the bytes whenever no guest could change them meanwhile: through
/// [`bytes`](Self::bytes) and [`bytes_mut`](Self::bytes_mut) if no domain may write, and through
/// [`Domain::region`](crate::Domain::region) if just one may.
#[derive(Clone, Debug)]
pub struct Region(Arc<Placed>);

#[derive(Debug)]
struct Placed {
    memory: Arc<SharedMemory>,
    pages: Range<u64>,
    length: usize,
    blocks: Mutex<Blocks>,
}

impl Region {
    /// A Region of zeros. Those of one process can total just under 3 GiB.
    pub fn new(length: usize) -> Result<Self> {
        let size = page_up(length.max(1) as u64);
        let mut placed = PLACED.lock();
        // An unmapped page after each makes an overrun a fault.
        let tops = std::iter::once(WINDOW.end).chain(placed.iter().map(|above| above.start - PAGE));
        let bottoms = placed.iter().map(|below| below.end + PAGE).chain([WINDOW.start]);
        let gap = tops
            .zip(bottoms)
            .enumerate()
            .find(|(_, (top, bottom))| top.saturating_sub(*bottom) >= size);
        let Some((index, (top, _))) = gap else {
            let message = format!(
                "no room for a Region of {length} bytes: all Regions together must fit in 3 GiB, so drop some"
            );
            return Err(Error::new(ErrorKind::InvalidInput, message));
        };
        let memory = SharedMemory::new(size as usize)
            .map_err(|cause| Error::system("make a Region", cause))?;
        placed.insert(index, top - size..top);
        Ok(Self(Arc::new(Placed {
            memory,
            pages: top - size..top,
            length,
            blocks: Mutex::default(),
        })))
    }

    /// The Region's size in bytes. A guest can reach the rest of its last page too.
    pub fn len(&self) -> usize {
        self.0.length
    }

    /// True if the Region's size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The Region's address in any domain. No rollback makes this pointer stale.
    pub fn ptr(&self) -> Ptr<u8> {
        Ptr::new(self.0.pages.start, Epoch::REGION)
    }

    /// How far into the Region a guest's pointer points, if it does. The end counts as inside.
    ///
    /// A pointer that came out of one domain is good only there. `region.ptr().add(offset)` is the
    /// same place in all of them, and `offset` indexes [`bytes`](Self::bytes).
    pub fn offset_of<T>(&self, ptr: Ptr<T>) -> Option<usize> {
        let offset = ptr.address().checked_sub(self.0.pages.start)?;
        usize::try_from(offset).ok().filter(|&offset| offset <= self.len())
    }

    /// Sets aside a block for `count` values, aligned to 16. It holds whatever was there before.
    ///
    /// The record of blocks is in the host's memory, where no guest can change it, and no rollback
    /// frees one. Guests allocate through [`Domain::region_allocator`](crate::Domain::region_allocator).
    pub fn alloc<T: CType>(&self, count: usize) -> Result<Ptr<T>> {
        let length = value::byte_length::<T>(count)?;
        self.take_block(length).map(Ptr::cast).ok_or_else(|| {
            let message = format!(
                "the Region of {} bytes has no room for {length}: free some blocks, or make it larger",
                self.len()
            );
            Error::new(ErrorKind::OutOfMemory, message)
        })
    }

    /// Gives back a block, whether the host or a guest allocated it. Null is ignored.
    pub fn free<T>(&self, block: Ptr<T>) -> Result<()> {
        let mut blocks = self.0.blocks.lock();
        if block.is_null() {
            Ok(())
        } else {
            self.find(&blocks, block).map(|it| blocks.give_back(it))
        }
    }

    /// Gives back every block, such as those that a failed call has left.
    pub fn free_all(&self) {
        *self.0.blocks.lock() = Blocks::default();
    }

    /// Checks that a pointer, such as one from a guest, is the start of a block. Returns where the
    /// block lies in [`bytes`](Self::bytes), with its padding.
    pub fn block<T>(&self, ptr: Ptr<T>) -> Result<Range<usize>> {
        self.find(&self.0.blocks.lock(), ptr)
    }

    pub(crate) fn take_block(&self, length: usize) -> Option<Ptr<u8>> {
        let block = self.0.blocks.lock().take(length, self.len())?;
        Some(self.ptr().add(block.start))
    }

    fn find<T>(&self, blocks: &Blocks, ptr: Ptr<T>) -> Result<Range<usize>> {
        self.offset_of(ptr).and_then(|start| blocks.find(start, self.len())).ok_or_else(|| {
            let message = format!(
                "no block of the Region starts at {:#x}: it has been freed, or came from elsewhere",
                ptr.address()
            );
            Error::new(ErrorKind::BadPointer, message)
        })
    }

    /// Fails in a forked child that could not be given a copy of the contents.
    pub(crate) fn check_contents(&self) -> Result<()> {
        if self.0.memory.has_lost_contents() {
            let message = "this process was forked when there was no memory to copy the Region: \
                           make it again";
            return Err(Error::new(ErrorKind::System, message));
        }
        Ok(())
    }

    /// The Region's address in the host. The caller must rule out data races with guests.
    pub fn as_host_ptr(&self) -> *mut u8 {
        self.0.memory.pointer()
    }

    /// Borrows the bytes. Fails while a domain may write them or they are borrowed mutably.
    pub fn bytes(&self) -> Result<RegionRef> {
        self.check_contents()?;
        Ok(RegionRef { view: self.0.memory.view().ok_or_else(busy)?, length: self.len() })
    }

    /// Borrows the bytes to change them. Fails while a domain may write them or they are borrowed.
    pub fn bytes_mut(&self) -> Result<RegionMut<'static>> {
        self.check_contents()?;
        Ok(RegionMut { view: self.0.memory.view_mut().ok_or_else(busy)?, length: self.len() })
    }

    pub(crate) fn lend<'a>(&self, claim: &'a mut BorrowGuard) -> Result<RegionMut<'a>> {
        self.check_contents()?;
        Ok(RegionMut { view: claim.lend().ok_or_else(busy)?, length: self.len() })
    }

    pub(crate) fn admit_writer(&self) -> Result<BorrowGuard> {
        self.memory()?.admit_writing_guest().ok_or_else(busy)
    }

    pub(crate) fn mapping(&self, access: Access) -> Result<Mapping> {
        let (rights, memory) = match access {
            Access::None => (Rights::empty(), &self.0.memory),
            Access::Read => (Rights::READ, self.memory()?),
            Access::ReadWrite => (Rights::WRITE, self.memory()?),
        };
        Ok(Mapping::new(self.0.pages.clone(), rights, Backing::Region(memory.clone()), 0))
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn memory(&self) -> Result<&Arc<SharedMemory>> {
        self.check_contents()?;
        if self.0.memory.file().is_none() {
            let message = "only the host can use the Region, since it has closed its descriptors or \
                           was forked with none to spare (`ulimit -n`): make the Region again";
            return Err(Error::new(ErrorKind::System, message));
        }
        Ok(&self.0.memory)
    }
}

impl Drop for Placed {
    fn drop(&mut self) {
        PLACED.lock().retain(|pages| *pages != self.pages);
    }
}

fn busy() -> Error {
    let message = "the Region is borrowed, or a domain may write it: end the borrow, lower the \
                   grant, or borrow it through the one domain that writes it, with `Domain::region`";
    Error::new(ErrorKind::InvalidInput, message)
}

/// A [`Region`]'s bytes, which nothing changes while this lives.
#[derive(Debug)]
pub struct RegionRef {
    view: View,
    length: usize,
}

/// A [`Region`]'s bytes, which nothing else changes while this lives.
#[derive(Debug)]
pub struct RegionMut<'a> {
    view: ViewMut<'a>,
    length: usize,
}

impl Deref for RegionRef {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.view.bytes()[..self.length]
    }
}

impl Deref for RegionMut<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.view.bytes()[..self.length]
    }
}

impl DerefMut for RegionMut<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.view.bytes_mut()[..self.length]
    }
}
