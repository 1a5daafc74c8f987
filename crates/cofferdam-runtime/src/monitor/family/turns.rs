//! Changing the current process.

use super::Family;
use crate::memory::{Denied, GuestMemory};
use crate::monitor::process::{Parts, Suspended};
use crate::monitor::time::{timers, usage};
use crate::monitor::{Monitor, alarm};
use crate::{Error, ErrorKind, Result};

impl Suspended {
    /// True if the process has something to do, even if none of its threads can run yet.
    pub fn has_news(&self) -> bool {
        let timer = self.group.timers.next_due(false);
        self.group.kin.was_signalled || (timer != alarm::NEVER && timer <= alarm::now())
    }
}

impl Monitor {
    /// Switches to the next process that passes `test`. Returns false if there is none.
    pub(in crate::monitor) fn switch_process(
        &mut self,
        test: impl Fn(&Suspended) -> bool,
    ) -> Result<bool> {
        self.recall_threads();
        let Some(family) = &mut self.family else { return Ok(false) };
        family.notice_stops(self.process.parts().group);
        let index = family.waiting.iter().position(|it| test(it));
        let Some(mut other) = index.and_then(|index| family.waiting.remove(index)) else {
            return Ok(false);
        };

        let Parts { machine, group, .. } = self.process.parts();
        usage::account_cpu_time(machine, group);
        self.control.excuse_preparation(machine);
        group.threads.suspend(machine);
        let entered = family.spaces.enter(other.group.kin.space, machine, &mut group.layout);
        other.group.layout = std::mem::take(&mut group.layout);
        self.process.exchange(&mut other);
        let was_starved = self.record.is_starved();
        self.record.set_starved(std::mem::replace(&mut other.is_starved, was_starved));
        let new_id_address = other.new_id_address.take();
        // The first process stays for the report.
        if !other.group.kin.has_ended || other.group.kin.is_first() {
            family.waiting.push_back(other);
        }

        let Parts { machine, group, .. } = self.process.parts();
        group.threads.resume(machine);
        (group.kin.has_company, group.kin.was_signalled) = (!family.waiting.is_empty(), false);
        machine.memory.elsewhere = family.spaces.bytes_elsewhere();
        usage::restart_clock(machine, group);
        if let Some(address) = new_id_address {
            // As under Linux, a bad address is no error.
            let _ = machine.memory.write_value(address, &group.id());
            timers::inherit_cpu_limit(machine, group);
        }
        if group.timers.any_is_running() {
            timers::catch_up(machine, group, alarm::now());
        }
        entered.map(|()| true).map_err(Family::cannot_enter)
    }

    /// Must come before the host sees the guest again.
    pub(in crate::monitor) fn return_to_first(&mut self) -> Result<()> {
        if self.process.group().kin.is_first() {
            return Ok(());
        }
        self.switch_process(|it| it.group.kin.is_first()).map(drop)
    }
}

impl Family {
    pub fn cannot_enter(_: Denied) -> Error {
        let message = "cannot swap the memory of a process with its parent's, as the keys engine \
                       must: use the translate or process engine";
        Error::new(ErrorKind::System, message)
    }
}
