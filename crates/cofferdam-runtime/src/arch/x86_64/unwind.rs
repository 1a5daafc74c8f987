//! The registers as DWARF numbers them, and what a call leaves behind.

use gimli::{Vendor, X86_64};

/// The dialect of the rules in `.eh_frame`.
pub(crate) const VENDOR: Vendor = Vendor::Default;

/// For each DWARF number below [`IP`], the index of that general register.
pub(crate) const GENERAL: [usize; IP] = [0, 2, 1, 3, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
pub(crate) const SP: usize = X86_64::RSP.0 as usize;
pub(crate) const IP: usize = X86_64::RA.0 as usize;

/// `None`, since a call puts its return address on the stack.
pub(crate) const LINK_REGISTER: Option<usize> = None;

/// True if `code` ends with `call rel32` (`e8`), or `call r/m64` (`ff /2`) of any length.
pub(crate) fn ends_with_call(code: &[u8]) -> bool {
    let last = |length| code.len().checked_sub(length).map(|start| &code[start..]);
    matches!(last(5), Some([0xe8, ..]))
        || [2, 3, 4, 6, 7]
            .into_iter()
            .any(|length| matches!(last(length), Some([0xff, modrm, ..]) if modrm >> 3 & 7 == 2))
}

/// Always `None`: handlers return to the C library, whose own rules describe a signal's frame.
pub(crate) fn registers_before_signal(_stack: &[u8]) -> Option<[u64; IP + 1]> {
    None
}

/// The registers as a core file has them: `user_regs_struct`.
pub(crate) fn core_registers(cpu: &super::Cpu) -> Vec<u64> {
    const ORDER: [usize; 15] = [15, 14, 13, 12, 5, 3, 11, 10, 9, 8, 0, 1, 2, 6, 7];
    let (no_system_call, cs, ss) = (u64::MAX, 0x33, 0x2b);
    let sp = cpu.general[super::reg::SP];
    let special = [no_system_call, cpu.ip, cs, cpu.flags, sp, ss, cpu.thread_pointer];
    [&ORDER.map(|number| cpu.general[number])[..], &special, &[0; 5]].concat()
}
