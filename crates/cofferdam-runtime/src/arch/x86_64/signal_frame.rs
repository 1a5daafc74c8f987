//! What a guest's signal handler finds on its stack, laid out as Linux does.

use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, bytes_of};

use super::{Cpu, Extended, reg};
use crate::ErrorKind;
use crate::arch::{Delivery, read_value};

/// More than a frame takes.
pub(crate) const MIN_STACK: u64 = 4096;

/// The least that a frame takes.
pub(crate) const SIZE: u64 = (size_of::<Extended>() + size_of::<Frame>() + 8) as u64;

/// The numbers of the general registers, in the order of `mcontext_t`.
const SAVED_ORDER: [usize; 16] = [8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 3, 2, 0, 1, 4];

const DIRECTION_FLAG: u64 = 1 << 10;

const PAGE_FAULT: u64 = 14;

// In a page fault's error code.
const WAS_WRITE: u64 = 1 << 1;
const IN_USER_MODE: u64 = 1 << 2;
const WAS_FETCH: u64 = 1 << 4;

/// The kernel's `ucontext`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Context {
    flags_and_link: [u64; 2],
    stack: [u64; 3],
    general: [u64; 16],
    ip: u64,
    flags: u64,
    segments: u64,
    /// The error code, the number of the trap, an old signal mask, and the address at fault.
    trap: [u64; 4],
    extended: u64,
    reserved: [u64; 8],
    blocked: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Frame {
    return_address: u64,
    context: Context,
    info: [u64; 16],
}

/// Saves `cpu` below `top`, and points it at the handler.
pub(crate) fn push<E>(
    cpu: &mut Cpu,
    mut write: impl FnMut(u64, &[u8]) -> Result<(), E>,
    top: u64,
    delivery: &Delivery,
) -> Result<(), E> {
    let extended = top.wrapping_sub(size_of::<Extended>() as u64) & !63;
    let start = (extended.wrapping_sub(size_of::<Frame>() as u64) & !15).wrapping_sub(8);
    let page_fault = |how| [IN_USER_MODE | how, PAGE_FAULT, 0, delivery.info[2]];
    let context = Context {
        stack: delivery.alternate_stack,
        general: SAVED_ORDER.map(|register| cpu.general[register]),
        ip: cpu.ip,
        flags: cpu.flags,
        trap: match delivery.access {
            Some(ErrorKind::BadRead) => page_fault(0),
            Some(ErrorKind::BadWrite) => page_fault(WAS_WRITE),
            Some(ErrorKind::BadJump) => page_fault(WAS_FETCH),
            _ => [0; 4],
        },
        extended,
        blocked: delivery.blocked,
        ..Context::zeroed()
    };
    let return_address = delivery.restorer.unwrap_or(0);
    let frame = Frame { return_address, context, info: delivery.info };
    write(extended, bytes_of(cpu.extended()))?;
    write(start, bytes_of(&frame))?;

    cpu.general[reg::RDI] = delivery.info[0];
    cpu.general[reg::RSI] = start + offset_of!(Frame, info) as u64;
    cpu.general[reg::RDX] = start + offset_of!(Frame, context) as u64;
    (cpu.general[reg::RAX], cpu.general[reg::RSP]) = (0, start);
    (cpu.ip, cpu.flags) = (delivery.handler, cpu.flags & !DIRECTION_FLAG);
    cpu.reset_extended();
    Ok(())
}

/// Undoes [`push`] once the handler has returned, and gives the signal mask and the alternate
/// stack to go back to.
pub(crate) fn pop<E>(
    cpu: &mut Cpu,
    read: impl Fn(u64, &mut [u8]) -> Result<(), E>,
) -> Result<(u64, [u64; 3]), E> {
    let context: Context = read_value(&read, cpu.general[reg::RSP])?;
    cpu.set_extended(read_value(&read, context.extended)?);
    for (register, value) in SAVED_ORDER.into_iter().zip(context.general) {
        cpu.general[register] = value;
    }
    (cpu.ip, cpu.flags) = (context.ip, context.flags);
    Ok((context.blocked, context.stack))
}
