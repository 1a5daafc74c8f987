//! What a guest's signal handler finds on its stack, laid out as Linux does.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::{Cpu, Extended, reg};
use crate::ErrorKind;
use crate::arch::{Delivery, read_value};

/// Where a guest's signal handler returns to. The engine puts two instructions there that are
/// otherwise in the vDSO.
pub(crate) const SIGNAL_RETURN: u64 = (1 << 20) - (1 << 16) - 8;

/// More than a frame takes.
pub(crate) const MIN_STACK: u64 = 5120;

/// The least that a frame takes.
pub(crate) const SIZE: u64 = size_of::<Frame>() as u64;

/// Marks the record that holds the vector registers.
pub(super) const EXTENDED_HEADER: [u32; 2] = [0x4650_8001, size_of::<Extended>() as u32];

/// After a fault, the record that follows those holds the exception's syndrome.
pub(crate) const SYNDROME_HEADER: u64 = 16 << 32 | 0x4553_5201;

/// Classes of exception, in bits 26 to 31 of a syndrome, and one of its flags.
pub(crate) const FETCH_FAILED: u64 = 0x20;
pub(crate) const DATA_FAILED: u64 = 0x24;
pub(crate) const WAS_WRITE: u64 = 1 << 6;

/// The kernel's `ucontext`. Its last 4 KiB are a list of records that ends with zeros.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Context {
    flags_and_link: [u64; 2],
    stack: [u64; 3],
    blocked: u64,
    unused: [u64; 16],
    fault_address: u64,
    pub general: [u64; reg::COUNT],
    pub ip: u64,
    pub flags: u64,
    padding: u64,
    pub extended: Extended,
    pub more_records: [u8; 4096 - size_of::<Extended>()],
}

const _: () = assert!(size_of::<Context>() == size_of::<libc::ucontext_t>());

impl Context {
    pub fn restore(&self, cpu: &mut Cpu) {
        (cpu.general, cpu.ip, cpu.flags) = (self.general, self.ip, self.flags);
        cpu.extended = self.extended;
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Frame {
    info: [u64; 16],
    pub context: Context,
    /// The interrupted frame pointer and link register, so that the chain of frames goes on.
    chain: [u64; 2],
}

impl Frame {
    pub fn new(cpu: &Cpu, stack: [u64; 3], blocked: u64) -> Self {
        let context = Context {
            stack,
            blocked,
            general: cpu.general,
            ip: cpu.ip,
            flags: cpu.flags,
            extended: Extended { header: EXTENDED_HEADER, ..cpu.extended },
            ..Context::zeroed()
        };
        Self { info: [0; 16], context, chain: [cpu.general[reg::FRAME], cpu.general[reg::LINK]] }
    }
}

/// Saves `cpu` below `top`, and points it at the handler.
pub(crate) fn push<E>(
    cpu: &mut Cpu,
    mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
    top: u64,
    delivery: &Delivery,
) -> Result<(), E> {
    let start = top.wrapping_sub(size_of::<Frame>() as u64) & !15;
    let mut frame = Frame::new(cpu, delivery.alternate_stack, delivery.blocked);
    if let Some(access) = delivery.access {
        let syndrome = match access {
            ErrorKind::BadJump => FETCH_FAILED << 26,
            ErrorKind::BadWrite => DATA_FAILED << 26 | WAS_WRITE,
            _ => DATA_FAILED << 26,
        };
        frame.context.fault_address = delivery.info[2];
        let record = [SYNDROME_HEADER, syndrome];
        frame.context.more_records[..16].copy_from_slice(bytes_of(&record));
    }
    write(start, bytes_of(&Frame { info: delivery.info, ..frame }))?;

    let context = start + offset_of!(Frame, context) as u64;
    cpu.general[..3].copy_from_slice(&[delivery.info[0], start, context]);
    cpu.general[reg::FRAME] = start + offset_of!(Frame, chain) as u64;
    cpu.general[reg::LINK] = delivery.restorer.unwrap_or(SIGNAL_RETURN);
    (cpu.general[reg::SP], cpu.ip) = (start, delivery.handler);
    Ok(())
}

/// Undoes [`push`] once the handler has returned, and gives the signal mask and the alternate
/// stack to go back to.
pub(crate) fn pop<E>(
    cpu: &mut Cpu,
    read: impl Fn(u64, &mut [u8]) -> Result<(), E>,
) -> Result<(u64, [u64; 3]), E> {
    let Frame { context, .. } = read_value(&read, cpu.general[reg::SP])?;
    context.restore(cpu);
    Ok((context.blocked, context.stack))
}
