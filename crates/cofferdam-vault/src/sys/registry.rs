//! Every vault by its address, so that a fault can name the one that was touched.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cofferdam_os::fork::Mutex;

use super::state::VaultState;
use super::{VaultError, print_message};

/// Every vault, by the start of its first guard page.
pub(super) static ALL: Mutex<BTreeMap<usize, Arc<VaultState>>> = Mutex::new(BTreeMap::new());

pub(super) fn add(vault: &Arc<VaultState>) -> Result<(), VaultError> {
    let (mut all, range) = (ALL.lock(), vault.pages().area.with_guards());
    let before = all.range(..range.end).next_back();
    if before.is_some_and(|(_, other)| other.pages().area.with_guards().end > range.start) {
        return Err(VaultError::Overlaps);
    }
    all.insert(range.start, vault.clone());
    Ok(())
}

pub(super) fn remove(vault: &VaultState) {
    ALL.lock().remove(&vault.pages().area.with_guards().start);
}

pub(super) fn share(vault: &VaultState) -> Arc<VaultState> {
    ALL.lock()[&vault.pages().area.with_guards().start].clone()
}

/// The `SIGSEGV` hook. If `address` is a vault's, says so on standard error and returns true.
#[inline(never)]
pub(super) fn report_fault(address: usize) -> bool {
    // This thread may have faulted while holding the lock, so the wait has a limit.
    for _ in 0..1000 {
        if let Some(all) = ALL.try_lock_in_handler() {
            let nearest = all.range(..=address).next_back();
            return nearest.is_some_and(|(_, vault)| report(vault, address));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    false
}

fn report(vault: &VaultState, address: usize) -> bool {
    let (area, config) = (&vault.pages().area, vault.config());
    let what = match address {
        _ if !area.with_guards().contains(&address) => return false,
        _ if !area.pages().contains(&address) => " was overrun: a guard page was touched",
        _ if config.is_secret => " was touched while closed, or written while open for reading",
        _ => " was written while not open for writing",
    };
    print_message([&config.label, what]);
    true
}
