//! Translated code on a lane. The lane translates nothing: the calling thread does that for it.

use cofferdam_os::lane::Turn;
use cofferdam_translate::Reason;

use super::code::Caches;
use super::emulate::update_registers;
use super::faults::{Absorbed, absorb, recover, wild_access};
use super::file_cache::Pause;
use super::sys::{GuestThread, Left, Pass, Seat};
use super::{TranslateBackend, enter_standard_frame, go_on_from, leave_standard_frame};
use crate::Result;
use crate::arch::Cpu;
use crate::engine::backend::Context;
use crate::engine::errors::no_room;
use crate::engine::lane::Run;
use crate::engine::{Halt, Runner};

struct OnLane {
    pass: Pass,
    caches: Caches,
    /// Where the first run starts, unless a look-up is to find that.
    pause: Option<Pause>,
}

impl TranslateBackend {
    /// Translates `address` if need be, since that may be why the thread has come back.
    pub(super) fn ready_for_lane(
        &mut self,
        thread: &mut GuestThread,
        address: u32,
    ) -> Result<Option<Runner>> {
        // The calling thread is about to write to code, and must do so before that is watched again.
        if self.memory.code_changes.watched || self.code.is_stepping() {
            return Ok(None);
        }
        self.code.catch_up(&mut self.memory, thread)?;
        let pause = self.code.take_pause(address);
        if pause.is_none() && self.translate(thread, address, true)?.is_none() {
            return Ok(None);
        }
        let pass = thread.pass().map_err(|cause| no_room("copy code for another thread", cause))?;
        Ok(Some(Box::new(OnLane { pass, caches: self.code.caches(), pause })))
    }
}

impl Run for OnLane {
    fn run(&mut self, turn: &mut Turn<'_>, cpu: &mut Cpu) -> Halt {
        let Some(annex) = turn.annex() else { return Halt::Stuck };
        let mut thread = self.pass.thread(annex);
        thread.cpu_mut().clone_from(cpu);
        match self.pause.take() {
            Some(pause) => go_on_from(pause, &mut thread),
            None => {
                enter_standard_frame(&mut thread);
                thread.resume(cpu.ip as u32);
            }
        }
        let halt = serve(&mut thread, &self.caches);
        cpu.clone_from(thread.cpu());
        halt
    }
}

fn serve(thread: &mut GuestThread<impl Seat>, caches: &Caches) -> Halt {
    loop {
        return match thread.left() {
            Left::Trampoline(address) => {
                leave_standard_frame(thread, address);
                Halt::at_trampoline(thread.cpu_mut(), address.into())
            }
            Left::Unlinked(address) | Left::Missed(address) => {
                leave_standard_frame(thread, address);
                Halt::Paused
            }
            Left::Exit(reason, address) => {
                leave_standard_frame(thread, address);
                update_registers(thread.cpu_mut(), reason);
                match reason {
                    Reason::Syscall => Halt::Syscall,
                    Reason::Cpuid | Reason::Xgetbv => Halt::Paused,
                    Reason::ChangedReturn | Reason::Trap => Halt::Stuck,
                }
            }
            Left::Signal(caught) => match absorb(thread, caught, caches) {
                Absorbed::RanOn => continue,
                Absorbed::Paused => Halt::Paused,
                Absorbed::Fault(mark) => {
                    recover(thread, mark);
                    // A translation that started at this instruction might not check it.
                    let is_wild = mark.is_some_and(|(mark, _)| mark.is_wild());
                    if is_wild { Halt::Faulted(Box::new(wild_access)) } else { Halt::Stuck }
                }
            },
        };
    }
}
