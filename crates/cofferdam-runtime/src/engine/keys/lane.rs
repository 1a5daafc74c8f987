//! Native code on a lane, which holds the slot's keys as the calling thread does.

use cofferdam_os::lane::Turn;
use cofferdam_os::signals::INTERRUPT;

use super::sys::{self, Entrance, GuestThread, Left, Slot};
use crate::arch::Cpu;
use crate::engine::backend::Context;
use crate::engine::lane::Run;
use crate::engine::layout::TRAMPOLINE_STRIDE;
use crate::engine::{Halt, Runner};

struct OnLane(Entrance, GuestThread);

pub(super) fn runner(slot: &Slot, number: usize) -> Runner {
    let (entrance, thread) = slot.side_entrance(number);
    Box::new(OnLane(entrance, thread))
}

impl Run for OnLane {
    fn run(&mut self, _: &mut Turn<'_>, cpu: &mut Cpu) -> Halt {
        let Self(entrance, thread) = self;
        if !entrance.holds(cpu.ip) {
            return Halt::Stuck;
        }
        thread.cpu_mut().clone_from(cpu);
        let left = entrance.resume(thread);
        cpu.clone_from(thread.cpu());
        let halt = match left {
            Left::Trampoline(number) => {
                let offset = u64::from(number) * TRAMPOLINE_STRIDE;
                Halt::at_trampoline(cpu, entrance.return_address() + offset)
            }
            Left::Signal(caught) => match caught.signal {
                INTERRUPT => Halt::Paused,
                libc::SIGSYS if entrance.holds(cpu.ip) => Halt::Syscall,
                libc::SIGTRAP => Halt::trapped(caught.code),
                _ => Halt::Stuck,
            },
            Left::Restored | Left::InGate => {
                // No registers were kept. The calling thread reports a jump to nowhere.
                cpu.ip = 0;
                Halt::Stuck
            }
            Left::NoKeys(_) | Left::Unprepared(_) => Halt::Stuck,
        };
        let Some(pages) = thread.take_trampled() else { return halt };
        // If this fails, the handler is rescued again the next time.
        let _ = sys::wrap_new_handlers();
        Halt::Trampled(pages, Box::new(halt))
    }
}
