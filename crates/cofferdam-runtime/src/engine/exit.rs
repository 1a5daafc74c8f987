//! Why a guest thread stopped, as every engine reports it.

use std::borrow::Cow;

use super::errors::no_room;
use super::layout::TRAMPOLINE_STRIDE;
use crate::arch::Cpu;
use crate::memory::{GuestMemory, MemoryManager};
use crate::{Error, ErrorKind, Result};

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;

/// Why a guest thread stopped. Its registers are in the [`Cpu`].
pub enum Exit {
    /// The thread went to the return address. Only the result registers and `rsp` need be kept.
    Returned,
    /// The thread called the callback with this index. Of the vector registers, only `floats` is kept.
    Callback(usize),
    /// The thread made a system call. Its instruction pointer is past that instruction.
    Syscall,
    /// The thread was interrupted, or the engine lets the monitor check deadlines. It can resume.
    Paused,
    Fault(Box<Fault>),
    /// The engine could not go on.
    Failed(Error),
}

impl Exit {
    /// The exit of a guest that has gone `offset` bytes into the trampolines.
    #[inline(always)]
    pub(super) fn through_trampoline(offset: u64) -> Self {
        match offset {
            0 => Self::Returned,
            _ => Self::Callback((offset.div_ceil(TRAMPOLINE_STRIDE) - 1) as usize),
        }
    }
}

/// An event for which a native process would have got a signal.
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
        cpu: &Cpu,
    ) -> Self {
        let fault = |kind| Self::new(kind, signal, code);
        match (signal, access) {
            (libc::SIGFPE, _) => fault(ErrorKind::DivisionByZero),
            (libc::SIGILL | libc::SIGTRAP, _) => fault(ErrorKind::IllegalInstruction),
            (_, None) if is_privileged(memory, cpu.ip) => Self {
                detail: Some("only the kernel may run it".into()),
                ..fault(ErrorKind::IllegalInstruction)
            },
            (_, None) => {
                let detail = "a misaligned or impossible address";
                Self { detail: Some(detail.into()), ..fault(ErrorKind::BadRead) }
            }
            (_, Some((kind, address))) => {
                // To the kernel all of a slot is mapped, so the table decides between the two codes.
                let code = match signal {
                    libc::SIGSEGV if memory.table().at(address).is_some() => SEGV_ACCERR,
                    libc::SIGSEGV => SEGV_MAPERR,
                    _ => code,
                };
                let is_hidden = memory.table().at(address).is_some_and(|it| it.is_execute_only());
                let detail = (is_hidden && kind == ErrorKind::BadRead).then(|| {
                    let option =
                        cofferdam_options::Interface::current().option("execute_only_code");
                    format!("that is code: if the library keeps data there, do without {option}")
                        .into()
                });
                Self { address: Some(address), code, detail, ..fault(kind) }
            }
        }
    }

    /// If this is only the first write to a tracked page, makes the page writable and returns `true`.
    /// The instruction can then be tried again.
    pub(super) fn is_first_write(&self, memory: &mut MemoryManager) -> Result<bool> {
        let is_write = (self.kind, self.signal) == (ErrorKind::BadWrite, libc::SIGSEGV);
        match self.address.filter(|&address| is_write && memory.check_writable(address, 1).is_ok())
        {
            Some(address) => {
                memory.allow_writes(address..address + 1).and(Ok(true)).map_err(|cause| {
                    memory.take_lock_failure().unwrap_or_else(|| no_room("track a write", cause))
                })
            }
            None => Ok(false),
        }
    }
}

/// True if only the kernel may run the instruction at `ip`. An x86 raises the same fault for that as
/// for an impossible address.
#[cfg(target_arch = "x86_64")]
fn is_privileged(memory: &MemoryManager, ip: u64) -> bool {
    use iced_x86::{Decoder, DecoderOptions, Mnemonic};
    let mut one = [0];
    let byte = |offset| memory.read_code(ip.wrapping_add(offset), &mut one).map(|()| one[0]);
    let bytes: Vec<_> = (0..15).map_while(byte).collect();
    let instruction = Decoder::new(64, &bytes, DecoderOptions::NONE).decode();
    instruction.is_privileged() || instruction.mnemonic() == Mnemonic::Int
}

#[cfg(not(target_arch = "x86_64"))]
fn is_privileged(_: &MemoryManager, _: u64) -> bool {
    false
}

impl From<Fault> for Exit {
    fn from(fault: Fault) -> Self {
        Self::Fault(Box::new(fault))
    }
}
