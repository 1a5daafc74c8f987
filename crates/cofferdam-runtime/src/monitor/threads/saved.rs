//! The registers of a thread that is not running.
//!
//! A private guest's must not lie in the host's memory, so each of its threads has a *shelf*: a page
//! of the guest's own. The guest can change that page, as it can a signal's frame.

use crate::arch::{Cpu, reg};
use crate::engine::Memory;
use crate::memory::{BadAddress, GuestMemory};

/// The general registers and three more words come first.
const SPECIAL: u64 = 8 * reg::COUNT as u64;
const FLOATS: u64 = SPECIAL + 24;
const EXTENDED: u64 = FLOATS + 64;

#[derive(Clone, Debug)]
pub(super) enum Saved {
    InHost(Box<Cpu>),
    /// On the thread's shelf, but for the result of a wait that has ended since.
    Shelved {
        is_woken: bool,
    },
}

impl Saved {
    pub fn new(cpu: &Cpu, shelf: Option<u64>, memory: &mut Memory) -> Result<Self, BadAddress> {
        let Some(shelf) = shelf else { return Ok(Self::InHost(Box::new(cpu.clone()))) };
        memory.write_value(shelf, &cpu.general)?;
        memory.write_value(shelf + SPECIAL, &[cpu.ip, cpu.flags, cpu.thread_pointer])?;
        #[cfg(target_arch = "x86_64")]
        memory.write_value(shelf + FLOATS, &cpu.floats)?;
        memory.write_value(shelf + EXTENDED, &cpu.extended)?;
        Ok(Self::Shelved { is_woken: false })
    }

    pub fn load(&self, shelf: Option<u64>, memory: &Memory) -> Result<Cpu, BadAddress> {
        let (mut cpu, shelf) = match self {
            Self::InHost(cpu) => return Ok((**cpu).clone()),
            Self::Shelved { .. } => (Cpu::new(), shelf.unwrap_or_default()),
        };
        cpu.general = memory.read_value(shelf)?;
        [cpu.ip, cpu.flags, cpu.thread_pointer] = memory.read_value(shelf + SPECIAL)?;
        #[cfg(target_arch = "x86_64")]
        {
            cpu.floats = memory.read_value(shelf + FLOATS)?;
        }
        cpu.set_extended(memory.read_value(shelf + EXTENDED)?);
        if !memory.usable().contains(&cpu.thread_pointer) {
            // The gate would fault on loading one that is not canonical.
            cpu.thread_pointer = 0;
        }
        if matches!(self, Self::Shelved { is_woken: true }) {
            cpu.general[reg::RESULT] = 0;
        }
        Ok(cpu)
    }

    pub fn in_host(&self) -> Option<&Cpu> {
        match self {
            Self::InHost(cpu) => Some(cpu),
            Self::Shelved { .. } => None,
        }
    }

    /// Makes zero the result of the system call that the thread is in.
    pub fn wake(&mut self) {
        match self {
            Self::InHost(cpu) => cpu.general[reg::RESULT] = 0,
            Self::Shelved { is_woken } => *is_woken = true,
        }
    }
}
