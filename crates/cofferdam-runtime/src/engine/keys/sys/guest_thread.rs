//! A guest thread's registers, and what the gate records while it runs.

use std::ops::Range;

use super::Support;
use super::gate::Context;
use crate::arch::Cpu;
use crate::engine::backend;
use crate::engine::sys::Caught;

/// A context that can enter any [`Slot`](super::Slot).
pub(crate) struct GuestThread {
    pub(super) context: Box<Context>,
}

impl GuestThread {
    pub fn new(support: &Support) -> Self {
        let features = support.features;
        let context = Context {
            host_sp: 0,
            host_ip: 0,
            target: 0,
            trampoline: 0,
            // The x87 is saved apart.
            components: features.components & !1,
            host_mxcsr: 0,
            host_x87_control: 0,
            has_avx: features.has_avx(),
            has_avx_512: features.has_avx_512(),
            caught: Caught::default(),
            slot: 0..0,
            trampled: None,
            displaced_fs: None,
            left_no_trace: false,
            cpu: Cpu::new(),
        };
        Self { context: Box::new(context) }
    }

    /// The host's stack pointer in the gate, unless there has been a signal or a return from a
    /// callback since this was last called.
    #[inline(always)]
    pub fn take_gate_sp(&mut self) -> Option<usize> {
        let context = &mut *self.context;
        let left_no_trace = std::mem::replace(&mut context.left_no_trace, true);
        Some(std::mem::take(&mut context.host_sp)).filter(|&sp| left_no_trace && sp != 0)
    }

    /// The pages that an unwrapped handler of the host's has made writable, if one has run.
    pub fn take_trampled(&mut self) -> Option<Range<u64>> {
        self.context.trampled.take().map(|range| range.start as u64..range.end as u64)
    }
}

impl backend::Context for GuestThread {
    #[inline(always)]
    fn cpu(&self) -> &Cpu {
        &self.context.cpu
    }

    #[inline(always)]
    fn cpu_mut(&mut self) -> &mut Cpu {
        &mut self.context.cpu
    }
}
