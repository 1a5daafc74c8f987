//! In the translate engine's place on other CPUs: types that have no values.

use std::sync::Arc;

use super::{EngineState, Exit, Runner};
use crate::arch::{Registers, Returned};
use crate::memory::{MemoryManager, Slot, Snapshot};
use crate::{Error, ErrorKind, Policy, Result};

pub(super) enum SharedCode {}

pub(super) enum Translator {}

impl Translator {
    pub fn new(_: Option<&Arc<SharedCode>>, _: &Policy) -> Result<(Self, Slot)> {
        let message = "the translate engine needs an x86-64 CPU: use the process engine";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub fn has_fast_path(_: &MemoryManager) -> bool {
        false
    }

    pub fn call_fast(_: &mut MemoryManager, _: u64, _: &Registers, _: u64) -> Option<Returned> {
        None
    }

    pub fn fast_call_exit(&mut self, _: &mut MemoryManager) -> Exit {
        match *self {}
    }

    pub fn idle(code: &Arc<SharedCode>) -> Result<Self> {
        match **code {}
    }

    pub fn share(&mut self, _: &mut MemoryManager, _: &Arc<Snapshot>) -> Result<Arc<SharedCode>> {
        match *self {}
    }
}

impl Runner for Translator {
    fn call(&mut self, _: &mut MemoryManager, _: u64, _: &Registers, _: u64) -> Exit {
        match *self {}
    }

    fn answer(&mut self, _: &mut MemoryManager) -> Exit {
        match *self {}
    }

    fn resume(&mut self, _: &mut MemoryManager) -> Exit {
        match *self {}
    }

    fn roll_back(&mut self, _: &mut MemoryManager, _: &EngineState) -> Result<()> {
        match *self {}
    }

    fn adopt_after_fork(&mut self, _: &mut MemoryManager) -> Result<()> {
        match *self {}
    }
}
