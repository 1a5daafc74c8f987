//! The state of a guest at the moment when its call ended.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use cofferdam_os::error::{Error, ErrorKind, Refusal};

use crate::arch::reg;
use crate::elf::View;

/// The data for a report. It borrows nothing from the domain, which is rolled back.
pub(crate) struct Crash {
    pub(crate) kind: ErrorKind,
    /// The address read, written or jumped to. The CPU gives none for a misaligned `movaps`.
    pub(crate) address: Option<u64>,
    pub(crate) signal: Option<i32>,
    pub(crate) exit_status: Option<i32>,
    /// More about the cause, such as the name of a refused instruction, or "after 2s" for a
    /// timeout.
    pub(crate) detail: Option<Cow<'static, str>>,
    /// The general registers, as [`reg`] numbers them.
    pub(crate) registers: [u64; reg::COUNT],
    pub(crate) ip: u64,
    /// A copy of at most 16 KiB of guest memory, from the stack pointer upwards. After an overflow
    /// the pointer may be below the stack, and zeros stand in for that part.
    pub(crate) stack: Vec<u8>,
    pub(crate) modules: Arc<[Module]>,
    pub(crate) stderr: Vec<u8>,
    pub(crate) refusals: Vec<Refusal>,
    /// How many of the refusals, from the first, could have changed the answer.
    pub(crate) missing_grants: usize,
    pub(crate) children: Vec<Arc<Error>>,
}

impl Crash {
    pub(super) fn module_at(&self, address: u64) -> Option<&Module> {
        self.modules.iter().find(|module| module.range.contains(&address))
    }
}

/// One executable mapping of an ELF file.
#[derive(Clone)]
pub struct Module {
    pub range: Range<u64>,
    /// The offset that is mapped at the start of `range`.
    pub file_offset: u64,
    pub path: Arc<Path>,
    /// When the file was last changed, in seconds and nanoseconds. Zero if the host made it.
    pub changed: (i64, u64),
    /// The whole file, sealed.
    pub bytes: Arc<dyn AsRef<[u8]> + Send + Sync>,
}

impl Module {
    /// The file, and the unrelocated address in it that a guest `address` stands for.
    pub(super) fn locate(&self, address: u64) -> Option<(View<'_>, u64)> {
        let file = View::new((*self.bytes).as_ref())?;
        Some((file, file.address_of(self.offset_of(address)?)?))
    }

    pub(super) fn offset_of(&self, address: u64) -> Option<u64> {
        address.checked_sub(self.range.start)?.checked_add(self.file_offset)
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x?} from {:?} at {:#x}", self.range, self.path, self.file_offset)
    }
}
