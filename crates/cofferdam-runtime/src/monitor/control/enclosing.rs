//! The calls, in any domain, whose callbacks this thread is in. Their deadlines and cancellations
//! end the calls within them too.
//!
//! A callback may switch to another coroutine. So calls can end in any order, and one that is in
//! progress need not enclose the next.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use cofferdam_os::thread::StackPosition;

use super::alarm::{self, Alarm, Time};
use super::{CallControl, Deadline};
use crate::ErrorKind;
use crate::engine::Machine;

thread_local! {
    /// Oldest first.
    static CALLS: RefCell<Vec<Weak<Call>>> = const { RefCell::new(Vec::new()) };
    static HAS_CALLS: Cell<bool> = const { Cell::new(false) };
}

struct Call {
    frame: StackPosition,
    /// An entry with no deadline hides the calls around it.
    deadline: Deadline,
    /// By how much the inner calls have asked to move the deadline.
    excused: AtomicU64,
    /// By how much the deadline may still be moved.
    allowance: Time,
    /// `None` if nobody can cancel the call.
    alarm: Option<Arc<Alarm>>,
}

impl Call {
    fn excused(&self) -> Time {
        self.excused.load(Relaxed).min(self.allowance)
    }

    fn deadline(&self) -> Deadline {
        self.deadline.later_by(self.excused())
    }
}

/// A guard. While it lives, its call encloses the calls that this thread starts.
pub struct Enclosure(Option<Arc<Call>>);

/// False if this thread is surely in no callback.
#[inline(always)]
pub(super) fn is_possible() -> bool {
    HAS_CALLS.get()
}

/// The soonest deadline of the enclosing calls.
#[cold]
pub(super) fn deadline() -> Deadline {
    find(|call| Some(call.deadline())).unwrap_or(Deadline::NONE)
}

/// Moves the enclosing calls' deadlines, by time that an inner call has been excused.
pub(super) fn excuse(time: Time) {
    find(|call| {
        call.excused.fetch_add(time, Relaxed);
        None::<()>
    });
}

/// True if `test` holds for an enclosing call that can be cancelled, other than `own`.
pub(super) fn any_alarm(own: &Arc<Alarm>, test: impl Fn(&Alarm) -> bool) -> bool {
    let matches = |alarm: &&Arc<Alarm>| !Arc::ptr_eq(alarm, own) && test(alarm);
    is_possible() && find(|call| call.alarm.as_ref().filter(matches).map(drop)).is_some()
}

/// Looks from the innermost call outwards.
fn find<T>(pick: impl Fn(&Call) -> Option<T>) -> Option<T> {
    update(|calls| {
        let calls = calls.iter().rev().filter_map(Weak::upgrade);
        let enclosing = calls.filter(|call| call.frame.encloses_caller());
        enclosing.take_while(|call| call.deadline.is_set()).find_map(|call| pick(&call))
    })?
}

/// Never inlined, since a coroutine may have moved to another thread since its last use.
#[inline(never)]
fn update<T>(body: impl FnOnce(&mut Vec<Weak<Call>>) -> T) -> Option<T> {
    let update = |calls: &RefCell<Vec<Weak<Call>>>| {
        let mut calls = calls.borrow_mut();
        calls.retain(|call| call.strong_count() > 0);
        let result = body(&mut calls);
        HAS_CALLS.set(!calls.is_empty());
        result
    };
    CALLS.try_with(update).ok()
}

impl CallControl {
    /// Makes the call in progress enclose those that its callback makes.
    #[inline(always)]
    pub(in crate::monitor) fn enclose(&mut self, machine: &mut Machine) -> Enclosure {
        if self.deadline.is_set() {
            self.excuse_preparation(machine);
        }
        let alarm = self.alarm.as_ref().filter(|alarm| Arc::strong_count(alarm) > 1).cloned();
        // A call with any deadline has an alarm, through which it can look for the cancellation.
        let latest = if alarm.is_some() { Deadline::DISTANT } else { Deadline::NONE };
        match self.deadline.or_sooner(latest) {
            deadline if deadline.is_set() => {
                Enclosure::of(StackPosition::here(), deadline, self.allowance(), alarm)
            }
            _ => Enclosure(None),
        }
    }

    /// Ends a callback, and moves the deadline by the time that its inner calls were excused.
    #[inline(always)]
    pub fn leave(&mut self, enclosure: &Enclosure) {
        if let Some(call) = &enclosure.0 {
            self.deadline = self.deadline.later_by(call.excused());
            self.excused += call.excused();
        }
    }

    /// Updates `enclosure` for a later callback of the same call.
    #[inline(always)]
    pub(in crate::monitor) fn enclose_again(
        &mut self,
        machine: &mut Machine,
        enclosure: &mut Enclosure,
    ) {
        if let Some(call) = &enclosure.0 {
            self.excuse_preparation(machine);
            if call.allowance != self.allowance() {
                *enclosure = self.enclose(machine);
            }
        }
    }
}

impl Enclosure {
    fn of(
        frame: StackPosition,
        deadline: Deadline,
        allowance: Time,
        alarm: Option<Arc<Alarm>>,
    ) -> Self {
        let call = Arc::new(Call { frame, deadline, excused: 0.into(), allowance, alarm });
        update(|calls| calls.push(Arc::downgrade(&call)));
        Self(Some(call))
    }

    /// How the enclosing calls are about to end, if they are.
    pub fn ending() -> Option<ErrorKind> {
        let ending = |call: &Call| match &call.alarm {
            _ if call.deadline().at() <= alarm::now() => Some(ErrorKind::Timeout),
            Some(alarm) if alarm.is_cancelled() => Some(ErrorKind::Cancelled),
            _ => None,
        };
        if is_possible() { find(ending) } else { None }
    }

    /// Hides the enclosing calls, for work that their deadlines must not end.
    #[inline(always)]
    pub fn none() -> Self {
        if is_possible() {
            Self::of(StackPosition::here(), Deadline::NONE, 0, None)
        } else {
            Self(None)
        }
    }
}

impl Drop for Enclosure {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.take().is_some() {
            update(|_| ());
        }
    }
}
