//! The instructions that translated code leaves to the host.

use cofferdam_os::cpu;
use cofferdam_os::fork::Mutex;
use cofferdam_translate::Reason;
use rustc_hash::FxHashMap;

use super::sys::GuestThread;
use super::{faults, returns};
use crate::arch::{Cpu, reg};
use crate::engine::Exit;
use crate::engine::backend::Context;
use crate::memory::MemoryManager;

/// Does the work of the instruction that has made the guest leave.
pub(super) fn emulate(memory: &MemoryManager, thread: &mut GuestThread, reason: Reason) -> Exit {
    match reason {
        Reason::ChangedReturn => {
            thread.forget_returns();
            returns::check(memory, thread).map_or_else(Exit::from, |()| Exit::Paused)
        }
        Reason::Trap => faults::trap(memory, thread.cpu_mut()).into(),
        _ => {
            update_registers(thread.cpu_mut(), reason);
            if reason == Reason::Syscall { Exit::Syscall } else { Exit::Paused }
        }
    }
}

/// Does what the instruction does to the registers.
pub(super) fn update_registers(cpu: &mut Cpu, reason: Reason) {
    let (leaf, subleaf) = (cpu.general[reg::RAX] as u32, cpu.general[reg::RCX] as u32);
    match reason {
        Reason::Syscall => (cpu.general[reg::RCX], cpu.general[reg::R11]) = (cpu.ip, cpu.flags),
        Reason::Cpuid => {
            let registers = [reg::RAX, reg::RBX, reg::RCX, reg::RDX];
            for (register, value) in registers.into_iter().zip(cpuid(leaf, subleaf)) {
                cpu.general[register] = value.into();
            }
        }
        Reason::Xgetbv => {
            let components = cpu::features().map_or(0, |features| features.components);
            (cpu.general[reg::RAX], cpu.general[reg::RDX]) = (components.into(), 0);
        }
        Reason::ChangedReturn | Reason::Trap => {}
    }
}

/// The guest's `cpuid`. Answers are cached, since a hypervisor takes microseconds over each.
fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    const REMEMBERED: usize = 256;
    static ANSWERS: Mutex<FxHashMap<(u32, u32), [u32; 4]>> =
        Mutex::new(FxHashMap::with_hasher(rustc_hash::FxBuildHasher));
    let ask = || cofferdam_translate::filter_cpuid(leaf, subleaf, cpu::cpuid(leaf, subleaf));
    let mut answers = ANSWERS.lock();
    if answers.len() == REMEMBERED {
        answers.clear();
    }
    *answers.entry((leaf, subleaf)).or_insert_with(ask)
}
