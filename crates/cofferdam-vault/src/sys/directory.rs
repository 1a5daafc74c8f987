//! Every vault by its address, so that a fault can name the one that was touched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::fork::Mutex;

use super::chamber::Chamber;
use super::{Trouble, say};

/// By the start of the first guard page.
pub(super) static ALL: Mutex<BTreeMap<usize, Arc<Chamber>>> = Mutex::new(BTreeMap::new());

pub(super) fn add(chamber: &Arc<Chamber>) -> Result<(), Trouble> {
    let (mut all, range) = (ALL.lock(), chamber.room().area.with_guards());
    let before = all.range(..range.end).next_back();
    if before.is_some_and(|(_, other)| other.room().area.with_guards().end > range.start) {
        return Err(Trouble::Overlaps);
    }
    all.insert(range.start, chamber.clone());
    Ok(())
}

pub(super) fn remove(chamber: &Chamber) {
    ALL.lock().remove(&chamber.room().area.with_guards().start);
}

pub(super) fn share(chamber: &Chamber) -> Arc<Chamber> {
    ALL.lock()[&chamber.room().area.with_guards().start].clone()
}

/// For the handler of `SIGSEGV`. If `address` is a vault's, says so on standard error.
#[inline(never)]
pub(super) fn report_touch(address: usize) -> bool {
    // This thread may have faulted with the lock in its hand, so waiting has a limit.
    for _ in 0..1000 {
        if let Some(all) = ALL.try_lock_in_handler() {
            let nearest = all.range(..=address).next_back();
            return nearest.is_some_and(|(_, chamber)| report(chamber, address));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    false
}

fn report(chamber: &Chamber, address: usize) -> bool {
    let (area, plan) = (&chamber.room().area, chamber.plan());
    let what = match address {
        _ if !area.with_guards().contains(&address) => return false,
        _ if !area.pages().contains(&address) => " was overrun: a guard page was touched",
        _ if plan.is_secret => " was touched while closed, or written while open for reading",
        _ => " was written while not open for writing",
    };
    say([&plan.label, what]);
    true
}
