//! Faults, as every engine reports them.

use std::borrow::Cow;

use super::{Exit, no_room};
use crate::memory::{GuestMemory, MemoryManager};
use crate::{ErrorKind, Result};

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;

/// What a process of its own would have got a signal for.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: ErrorKind,
    pub signal: i32,
    pub code: i32,
    pub address: Option<u64>,
    pub detail: Option<Cow<'static, str>>,
}

impl Fault {
    pub(super) fn new(kind: ErrorKind, signal: i32, code: i32) -> Self {
        Self { kind, signal, code, address: None, detail: None }
    }

    pub fn jump(address: u64) -> Self {
        Self { address: Some(address), ..Self::new(ErrorKind::BadJump, libc::SIGSEGV, SEGV_MAPERR) }
    }

    pub fn write(address: u64) -> Self {
        Self { kind: ErrorKind::BadWrite, ..Self::jump(address) }
    }

    /// Describes a signal from the CPU. `access` is what failed at which guest address, if known.
    pub(super) fn of_signal(
        signal: i32,
        code: i32,
        access: Option<(ErrorKind, u64)>,
        memory: &MemoryManager,
    ) -> Self {
        let fault = |kind| Self::new(kind, signal, code);
        match (signal, access) {
            (libc::SIGFPE, _) => fault(ErrorKind::DivisionByZero),
            (libc::SIGILL | libc::SIGTRAP, _) => fault(ErrorKind::IllegalInstruction),
            (_, None) if is_privileged(memory) => Self {
                detail: Some("only the kernel may run it".into()),
                ..fault(ErrorKind::IllegalInstruction)
            },
            (_, None) => {
                let detail = "a misaligned or impossible address";
                Self { detail: Some(detail.into()), ..fault(ErrorKind::BadRead) }
            }
            (_, Some((kind, address))) => {
                // To the kernel, all of a slot is mapped.
                let code = match signal {
                    libc::SIGSEGV if memory.table().at(address).is_some() => SEGV_ACCERR,
                    libc::SIGSEGV => SEGV_MAPERR,
                    _ => code,
                };
                Self { address: Some(address), code, ..fault(kind) }
            }
        }
    }

    /// If this is only the first write to a page that is being tracked, opens the page and returns
    /// `true`. The instruction can then be tried again.
    pub(super) fn is_first_write(&self, memory: &mut MemoryManager) -> Result<bool> {
        let is_write = (self.kind, self.signal) == (ErrorKind::BadWrite, libc::SIGSEGV);
        match self.address.filter(|&address| is_write && memory.check_writable(address, 1).is_ok())
        {
            Some(address) => memory.open(address..address + 1).and(Ok(true)).map_err(|cause| {
                memory.take_lock_failure().unwrap_or_else(|| no_room("track a write", cause))
            }),
            None => Ok(false),
        }
    }
}

/// An x86 raises the same fault for such an instruction as for an impossible address.
#[cfg(target_arch = "x86_64")]
fn is_privileged(memory: &MemoryManager) -> bool {
    use crate::memory::AddressSpace;
    let byte = |offset| memory.read_value::<u8>(memory.slot.cpu().ip.wrapping_add(offset)).ok();
    let bytes: Vec<_> = (0..15).map_while(byte).collect();
    cofferdam_translate::Code { start: 0, bytes: &bytes }.is_privileged(0)
}

#[cfg(not(target_arch = "x86_64"))]
fn is_privileged(_: &MemoryManager) -> bool {
    false
}

impl From<Fault> for Exit {
    fn from(fault: Fault) -> Self {
        Self::Fault(Box::new(fault))
    }
}
