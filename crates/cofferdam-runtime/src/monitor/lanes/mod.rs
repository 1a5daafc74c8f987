//! Parallel threads. The calling thread runs one guest thread, and *sends* others that are ready to
//! [lanes](cofferdam_os::lane), one for each further CPU.
//!
//! A thread comes back when it needs the monitor, and stays as the running one. So a thread that
//! makes many system calls settles on the calling thread, and one that computes settles on a lane.
//!
//! All threads are *recalled* at the end of each turn, before the host has control, and before any
//! system call that is not [known](Syscall::can_overlap) to do without that. The calling thread
//! never sleeps while one is away: it takes that one over instead.

mod pacing;
mod trip;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cofferdam_os::lane::{Bell, Job, Lane};
use cofferdam_os::signals::Interrupter;

use self::pacing::Pacing;
use self::trip::{Board, Trip, futex_bit};
use super::process::Parts;
use super::syscall::Syscall;
use super::threads::{Thread, ThreadId};
use super::time::usage;
use super::{Monitor, alarm};
use crate::engine::Halt;
use crate::{Error, Result};

/// How soon a thread is offered to a lane again, if the engine could not let it go.
const SOON: Duration = Duration::from_micros(200);

pub(super) struct Lanes {
    away: Vec<Away>,
    /// Lanes that this call has used. Like the interrupter, they are given up when it ends.
    spare: Vec<Lane>,
    interrupter: Option<Interrupter>,
    board: Arc<Board>,
    pacing: Pacing,
}

struct Away {
    thread: ThreadId,
    /// The runner's, by which an engine tells its lanes apart.
    number: usize,
    job: Job<Trip>,
}

impl Monitor {
    #[inline]
    pub(super) fn has_threads_away(&self) -> bool {
        self.lanes.as_ref().is_some_and(|lanes| !lanes.away.is_empty())
    }

    /// Sends out as many ready threads as there are CPUs for. Returns one that must first come to the
    /// calling thread, to take a signal or a fault.
    #[inline]
    pub(super) fn send_threads(&mut self) -> Option<ThreadId> {
        let group = self.process.group();
        let is_possible = group.cpus > 1 && group.threads.len() > 1;
        if is_possible && !group.signals.is_stopped() { self.fill_lanes() } else { None }
    }

    fn fill_lanes(&mut self) -> Option<ThreadId> {
        let group = self.process.group();
        let own = group.affinity_of(group.threads.running());
        let mut free = group.threads.iter().fold(group.all_cpus(), |free, it| free & !it.away_on);
        if own & free == 0 {
            // The running thread is pinned to a CPU that another has.
            self.recall_threads();
            free = u64::MAX;
        }
        let (group, mut chosen) = (self.process.group(), Vec::new());
        for thread in group.threads.in_turn(false).filter(|it| group.threads.is_waiting_for_cpu(it))
        {
            let kept = if (own & free).is_power_of_two() { own } else { 0 };
            let open = group.affinity_of(thread) & free & !kept;
            if thread.fault.is_some()
                || open != 0 && group.interrupting_signal(thread, None).is_some()
            {
                return Some(thread.id());
            }
            if open != 0 {
                let cpu = 1 << open.trailing_zeros();
                free &= !cpu;
                chosen.push((thread.id(), cpu));
            }
        }
        for (thread, cpu) in chosen {
            let rest_ends = self.lanes.as_ref().map_or(0, |lanes| lanes.pacing.rest_ends());
            let again = match rest_ends > alarm::now() {
                true => rest_ends,
                false => match self.send(thread, cpu) {
                    Ok(true) => continue,
                    Ok(false) => alarm::after(SOON),
                    Err(why) => {
                        tracing::debug!(%why, "guest threads take turns on one CPU");
                        self.lanes().pacing.note_shortage(alarm::now());
                        break;
                    }
                },
            };
            if self.scheduler.end_turn_by(again) {
                self.arm();
            }
            break;
        }
        None
    }

    fn lanes(&mut self) -> &mut Lanes {
        self.lanes.get_or_insert_with(|| {
            let (away, spare, interrupter, board, pacing) = Default::default();
            Box::new(Lanes { away, spare, interrupter, board, pacing })
        })
    }

    /// Returns `false` if the thread has to stay.
    fn send(&mut self, id: ThreadId, cpu_bit: u64) -> Result<bool> {
        let cannot = |cause| Error::system("start a thread", cause);
        let (alarm, lanes) = (self.control.alarm().clone(), self.lanes());
        if lanes.interrupter.is_none() {
            lanes.interrupter = Some(Interrupter::new().map_err(cannot)?);
        }
        if lanes.spare.is_empty() {
            lanes.spare.push(Lane::take().map_err(cannot)?);
        }
        if lanes.away.is_empty() {
            lanes.board.futexes.store(u64::MAX, SeqCst);
        }
        let is_free = |&number: &usize| lanes.away.iter().all(|away| away.number != number);
        let number = (1..).find(is_free).unwrap_or_default();

        let (Parts { machine, group, .. }, lanes) = (self.process.parts(), self.lanes.as_mut());
        let (Some(lanes), Some(thread)) = (lanes, group.threads.find(id)) else { return Ok(false) };
        let Some(cpu) = thread.saved_cpu().cloned().map(Box::new) else { return Ok(false) };
        let Some(runner) = machine.runner(&cpu, number)? else { return Ok(false) };
        let Some(lane) = lanes.spare.pop() else { return Ok(false) };
        let (board, theirs) = (lanes.board.clone(), lanes.board.clone());
        let bell: Bell = Arc::new(move || {
            if board.wants_bell.load(SeqCst) {
                alarm.interrupt();
            }
        });
        machine.memory.note_other_writer();
        let job = lane.post(bell, move |turn| Trip::make(runner, cpu, &theirs, turn));
        machine.memory.admit_lane(job.brake().clone());
        thread.away_on = cpu_bit;
        lanes.away.push(Away { thread: id, number, job });
        Ok(true)
    }

    /// Must come just before the guest is entered. Returns `false` if a thread is back already.
    #[inline]
    pub(super) fn listen_to_lanes(&mut self) -> bool {
        let Some(lanes) = self.lanes.as_ref().filter(|it| !it.away.is_empty()) else { return true };
        let waits = self.process.group().threads.iter().filter_map(Thread::wait);
        let futexes = waits.filter_map(|wait| wait.futex).fold(0, |all, it| all | futex_bit(it.0));
        lanes.board.futexes.store(futexes, SeqCst);
        lanes.board.wants_bell.store(true, SeqCst);
        !lanes.away.iter().any(|away| away.job.brake().is_done())
    }

    /// Takes back the threads that have halted, and does what they need.
    #[inline]
    pub(super) fn serve_lanes(&mut self) -> Result<()> {
        while let Some(lanes) = self.lanes.as_ref().filter(|lanes| !lanes.away.is_empty()) {
            lanes.board.wants_bell.store(false, SeqCst);
            let Some(index) = lanes.away.iter().position(|it| it.job.brake().is_done()) else {
                break;
            };
            match self.take_back(index, false) {
                (thread, Halt::Syscall) => {
                    self.switch_to(thread)?;
                    self.system_call()?;
                }
                (thread, Halt::Stuck) => self.switch_to(thread)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Makes way for a system call, while some threads are away.
    pub(super) fn clear_lanes_for(&mut self, call: &Syscall) {
        if !call.can_overlap() {
            self.recall_threads();
        } else if call.number == libc::SYS_futex {
            self.lanes().board.futexes.store(u64::MAX, SeqCst);
        }
    }

    /// Brings back one thread, for the calling thread to run.
    pub(super) fn recall_thread(&mut self) {
        self.take_back(0, true);
    }

    #[inline]
    pub(super) fn recall_threads(&mut self) {
        if self.has_threads_away() {
            self.lanes().board.wants_bell.store(false, SeqCst);
            self.lanes().away.iter().for_each(|away| away.job.brake().recall());
        }
        while self.has_threads_away() {
            self.recall_thread();
        }
    }

    /// Gives up the lanes, since the host is to have control.
    #[cold]
    pub(super) fn release_lanes(&mut self) {
        self.recall_threads();
        // No interrupt may be on its way when the handler goes.
        self.control.disarm();
        let lanes = self.lanes();
        (lanes.spare, lanes.interrupter) = Default::default();
    }

    /// A thread whose halt is to be `put_off` will come to the same point again.
    fn take_back(&mut self, index: usize, put_off: bool) -> (ThreadId, Halt) {
        let lanes = self.lanes();
        let Away { thread: id, job, .. } = lanes.away.remove(index);
        let (lane, trip) = job.collect();
        lanes.spare.push(lane);
        lanes.pacing.note_trip(trip.as_ref().map_or(0, |trip| trip.length), alarm::now());
        let Parts { machine, group, .. } = self.process.parts();
        let Some(Trip { mut cpu, mut halt, cpu_time, .. }) = trip else {
            group.threads.come_back(id, None, None);
            return (id, Halt::Paused);
        };
        if let Halt::Trampled(pages, cause) = halt {
            machine.memory.mark_remapped(pages);
            halt = *cause;
        }
        let mut fault = None;
        if let Halt::Faulted(diagnose) = halt {
            (fault, halt) = (Some(Box::new(diagnose(&machine.memory, &cpu))), Halt::Stuck);
        }
        if put_off {
            halt.rewind(&mut cpu);
        }
        group.threads.come_back(id, Some(cpu), fault);
        usage::charge_lane(group, id, cpu_time);
        (id, halt)
    }
}
