//! Lists through which higher layers join this crate's signal, fork and reclaim handlers.

use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

/// More than the layers above ever add to one list.
const CAPACITY: usize = 8;

/// A list of hooks that only grows. Reading takes no lock, so signal and fork handlers can read it.
pub struct Hooks<T: 'static>([AtomicPtr<T>; CAPACITY]);

impl<T: Sync> Hooks<T> {
    pub(crate) const fn new() -> Self {
        Self([const { AtomicPtr::new(ptr::null_mut()) }; CAPACITY])
    }

    /// Adds `hook`, unless the list has that address already.
    ///
    /// # Safety
    /// The hook meets the conditions in the list's own documentation. Some hooks run in signal
    /// handlers, and choose where the thread resumes.
    pub unsafe fn add(&self, hook: &'static T) {
        let hook = ptr::from_ref(hook).cast_mut();
        let is_added = self.0.iter().any(|entry| {
            entry
                .compare_exchange(ptr::null_mut(), hook, Ordering::AcqRel, Ordering::Acquire)
                .map_or_else(|found| found == hook, |_| true)
        });
        assert!(is_added, "there are more hooks than `CAPACITY`");
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &'static T> {
        // SAFETY: each pointer is null, or came from a `'static` reference.
        self.0.iter().map_while(|entry| unsafe { entry.load(Ordering::Acquire).as_ref() })
    }
}
