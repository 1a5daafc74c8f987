//! The registers as DWARF numbers them, and what a call leaves behind.

use gimli::{AArch64, Vendor};

use super::signal_frame::{EXTENDED_HEADER, Frame};

/// The dialect of the rules in `.eh_frame`.
pub(crate) const VENDOR: Vendor = Vendor::AArch64;

/// For each DWARF number below [`IP`], the index of that general register.
pub(crate) const GENERAL: [usize; IP] = [
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25,
    26, 27, 28, 29, 30, 31,
];
pub(crate) const SP: usize = AArch64::SP.0 as usize;
pub(crate) const IP: usize = AArch64::PC.0 as usize;

/// The register in which a call puts its return address.
pub(crate) const LINK_REGISTER: Option<usize> = Some(AArch64::X30.0 as usize);

/// True if `code` ends with `bl` or `blr`.
pub(crate) fn ends_with_call(code: &[u8]) -> bool {
    let last = code.last_chunk().map(|&bytes| u32::from_le_bytes(bytes));
    last.is_some_and(|last| last >> 26 == 0b10_0101 || last & 0xffff_fc1f == 0xd63f_0000)
}

/// The registers that a signal interrupted, if `stack` starts with its frame.
pub(crate) fn registers_before_signal(stack: &[u8]) -> Option<[u64; IP + 1]> {
    let Frame { context, .. } = bytemuck::pod_read_unaligned(stack.get(..size_of::<Frame>())?);
    let register = |number| context.general.get(number).copied().unwrap_or(context.ip);
    (context.extended.header == EXTENDED_HEADER).then(|| std::array::from_fn(register))
}

/// The registers as a core file has them: `user_regs_struct`.
pub(crate) fn core_registers(cpu: &super::Cpu) -> Vec<u64> {
    [&cpu.general[..], &[cpu.ip, cpu.flags]].concat()
}
