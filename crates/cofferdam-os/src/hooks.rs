//! How the layers above join this crate's handlers, which cannot name them.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// One for each engine, and one for vaults.
const CAPACITY: usize = 4;

/// A list that only grows. Reading it takes no lock, so signal and fork handlers can.
pub struct Hooks<T: 'static>([AtomicPtr<T>; CAPACITY]);

impl<T: Sync> Hooks<T> {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(ptr::null_mut()) }; CAPACITY])
    }

    /// Adds `hook`, unless it is there already. Pass a `static`, whose address is fixed.
    pub fn add(&self, hook: &'static T) {
        let hook = ptr::from_ref(hook).cast_mut();
        let is_added = self.0.iter().any(|entry| {
            entry
                .compare_exchange(ptr::null_mut(), hook, Ordering::AcqRel, Ordering::Acquire)
                .map_or_else(|found| found == hook, |_| true)
        });
        assert!(is_added, "there are more hooks than `CAPACITY`");
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static T> {
        // SAFETY: each pointer is null, or came from a `'static` reference.
        self.0.iter().map_while(|entry| unsafe { entry.load(Ordering::Acquire).as_ref() })
    }
}
