//! The end of a process. Only the first one's ends the call.

use std::time::Duration;

use super::wait::{Status, Zombie};
use super::{Family, INIT};
use crate::monitor::alarm::{self, Time};
use crate::monitor::ending::Ending;
use crate::monitor::process::Parts;
use crate::monitor::signals::{Cause, is_crash};
use crate::monitor::threads::{ThreadGroup, robust};
use crate::monitor::time::timers::Timers;
use crate::monitor::time::usage::process_cpu_time;
use crate::monitor::{Monitor, Role};
use crate::{Error, ErrorKind, Result};

/// How long a program's other processes may go on after it, as the last stage of a pipeline or a
/// helper that cleans up would natively.
const AFTERMATH: Duration = Duration::from_secs(1);

impl Monitor {
    /// Ends the current process. Fails if that ends the call.
    pub(in crate::monitor) fn end_process(&mut self, ending: Ending) -> Result<()> {
        self.recall_threads();
        let status = match &ending {
            Ending::Exited(status) => Status::Exited(status & 0xff),
            Ending::Killed(signal) => Status::Killed(*signal),
            Ending::Fault(fault) => Status::Killed(fault.signal),
            Ending::OutOfMemory => Status::Killed(libc::SIGKILL),
            _ => return Err(self.report(ending)),
        };
        let kin = self.process.group().kin;
        let has_crashed = matches!(status, Status::Killed(signal) if is_crash(signal))
            || matches!(ending, Ending::OutOfMemory);
        if !kin.is_first() {
            let report = has_crashed.then(|| self.report_of_child(ending));
            self.end_child(status, report);
        } else if self.role == Role::Library || !kin.has_company || has_crashed {
            let error = self.report(ending);
            return Err(self.explain_failed_link(error));
        } else {
            self.wind_up(status).aftermath = Some((ending, alarm::after(AFTERMATH)));
        }
        Ok(())
    }

    /// Deals with a failure to run the current process. One that concerns only a child kills that.
    pub(in crate::monitor) fn fail_process(&mut self, error: Error) -> Result<()> {
        self.recall_threads();
        let signal = match error.kind() {
            _ if self.process.group().kin.is_first() => return Err(error),
            ErrorKind::Killed | ErrorKind::OutOfMemory => libc::SIGKILL,
            ErrorKind::Failed | ErrorKind::Panic => libc::SIGABRT,
            _ => return Err(error),
        };
        self.end_child(Status::Killed(signal), Some(error));
        Ok(())
    }

    fn end_child(&mut self, status: Status, report: Option<Error>) {
        let has_crashed = report.is_some();
        if let Some(report) = report {
            self.record.report_child(report.context(name_of(self.process.parts().group)));
        }
        self.wind_up(status).spaces.release(has_crashed);
    }

    /// Takes from the current process all but its memory, and tells its parent and its children.
    fn wind_up(&mut self, status: Status) -> &mut Family {
        let Parts { machine, files, group, .. } = self.process.parts();
        robust::abandon_shared(&mut machine.memory, &mut group.threads);
        files.close_all();
        files.announce_end_of(group.id());
        let cpu_time = process_cpu_time(machine, group) + group.usage.of_children;
        group.threads.end_all();
        (group.timers, group.kin.has_ended) = (Timers::default(), true);

        let (id, family) = (group.id(), self.family.get_or_insert_default());
        family.orphan_children_of(id);
        let zombie = Zombie { id, kin: group.kin, status, cpu_time };
        let parent =
            family.others_mut().find_map(|it| zombie.kin.is_child_of(it.id()).then_some(it));
        match parent.is_some_and(|parent| parent.hear_of_end(&zombie)) {
            true => family.zombies.push(zombie),
            false => family.forget(id),
        }
        family
    }

    /// Until when the other processes may go on, if the first has ended.
    pub(in crate::monitor) fn aftermath(&self) -> Option<Time> {
        Some(self.family.as_ref()?.aftermath.as_ref()?.1)
    }

    /// True if the first process has ended, and the others have too or have had their time.
    pub(in crate::monitor) fn is_aftermath_over(&self) -> bool {
        let is_deserted = |family: &Family| {
            self.process.group().kin.has_ended && family.others().next().is_none()
        };
        self.aftermath().is_some_and(|end| {
            self.family.as_deref().is_some_and(is_deserted) || end <= alarm::now()
        })
    }

    /// The error for a program whose first process has ended. It lists those that were still there.
    pub(in crate::monitor) fn end_aftermath(&mut self) -> Error {
        if let Err(error) = self.return_to_first() {
            return error;
        }
        let family = self.family.get_or_insert_default();
        for process in family.others_mut() {
            let message =
                "ended with the program: if its work matters, have the program wait for it";
            let report = Error::new(ErrorKind::Killed, message).context(name_of(process));
            self.record.report_child(report);
        }
        let ending = family.aftermath.take().map_or(Ending::Cancelled, |(ending, _)| ending);
        self.report(ending)
    }

    /// Ends every process but the first, which must be the current one, and leaves their descriptors
    /// for a rollback to close.
    #[inline]
    pub(in crate::monitor) fn drop_family(&mut self) {
        if let Some(family) = self.family.take() {
            family.abandon_mutexes();
        }
    }

    /// Gives up the children in a forked host, since they are its parent's.
    pub(in crate::monitor) fn disown_family(&mut self) -> Result<()> {
        self.return_to_first()?;
        let Some(family) = self.family.take() else { return Ok(()) };
        let Parts { files, group, .. } = self.process.parts();
        family.waiting.into_iter().for_each(|child| files.close_all_of(child.files));
        (group.kin.has_company, group.kin.space) = Default::default();
        group.threads.wake_parents();
        Ok(())
    }
}

impl Family {
    fn orphan_children_of(&mut self, parent: u32) {
        for child in self.others_mut().filter(|it| it.kin.is_child_of(parent)) {
            child.kin.ids.iter_mut().for_each(|ids| ids.parent = INIT);
            if let signal @ 1.. = child.kin.death_signal {
                // A signal of this kind is never refused.
                let _ = child.receive(Cause::from_process(signal, libc::SI_USER, parent), None);
            }
        }
        let reaped = self.zombies.extract_if(.., |zombie| zombie.kin.is_child_of(parent));
        Vec::from_iter(reaped).into_iter().for_each(|zombie| self.forget(zombie.id));
    }

    /// Releases the robust mutexes for which processes outside the domain may be waiting.
    #[cold]
    fn abandon_mutexes(mut self: Box<Self>) {
        for process in &mut self.waiting {
            if let Some(machine) = self.spaces.machine_of(process.group.kin.space) {
                robust::abandon_shared(&mut machine.memory, &mut process.group.threads);
            }
        }
    }
}

fn name_of(process: &mut ThreadGroup) -> String {
    let name = String::from_utf8_lossy(process.threads.first().name.text()).into_owned();
    format!("process {} ({name})", process.id())
}
