//! In the keys engine's place on other CPUs. No slot can be made, so the rest is never reached.

use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;

use super::{EngineState, Exit, Runner};
use crate::arch::Cpu;
use crate::arch::Registers;
use crate::memory::{AddressSpace, Mapping, MemoryManager, Rights};
use crate::{Error, ErrorKind, Policy, Result};

pub(super) enum Place {}

pub(crate) enum KeyedSlot {}

pub(super) struct Native;

impl KeyedSlot {
    pub(super) fn new(_: Option<&Arc<Place>>, _: &Policy) -> Result<Self> {
        let message = "the keys engine needs an x86-64 CPU: use the process engine";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

pub(super) fn place_of(memory: &mut MemoryManager) -> Arc<Place> {
    match *memory.slot.keys() {}
}

pub(super) fn move_to(memory: &mut MemoryManager, _: &Arc<Place>) -> Result<()> {
    match *memory.slot.keys() {}
}

pub(super) fn move_to_lowest(memory: &mut MemoryManager) -> Result<(), &'static str> {
    match *memory.slot.keys() {}
}

pub(super) fn set_pinned(memory: &mut MemoryManager, _: bool) -> Result<()> {
    match *memory.slot.keys() {}
}

impl Runner for Native {
    fn call(&mut self, memory: &mut MemoryManager, _: u64, _: &Registers, _: u64) -> Exit {
        match *memory.slot.keys() {}
    }

    fn answer(&mut self, memory: &mut MemoryManager) -> Exit {
        match *memory.slot.keys() {}
    }

    fn resume(&mut self, memory: &mut MemoryManager) -> Exit {
        match *memory.slot.keys() {}
    }

    fn roll_back(&mut self, memory: &mut MemoryManager, _: &EngineState) -> Result<()> {
        match *memory.slot.keys() {}
    }

    fn adopt_after_fork(&mut self, memory: &mut MemoryManager) -> Result<()> {
        match *memory.slot.keys() {}
    }
}

impl AddressSpace for KeyedSlot {
    fn usable(&self) -> Range<u64> {
        match *self {}
    }

    fn place(&mut self, _: &Mapping) -> Result<(), Errno> {
        match *self {}
    }

    fn protect(&mut self, _: Range<u64>, _: Rights) -> Result<(), Errno> {
        match *self {}
    }

    fn set_locked(&mut self, _: Range<u64>, _: bool) -> Result<(), Errno> {
        match *self {}
    }

    fn read(&self, _: u64, _: &mut [u8]) -> bool {
        match *self {}
    }

    fn write(&mut self, _: u64, _: &[u8]) -> bool {
        match *self {}
    }

    fn cpu(&self) -> &Cpu {
        match *self {}
    }

    fn cpu_mut(&mut self) -> &mut Cpu {
        match *self {}
    }
}
