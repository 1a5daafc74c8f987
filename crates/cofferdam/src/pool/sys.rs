//! A cell for one box, which any thread can empty or fill with one instruction.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

/// Aligned to have its cache lines to itself. The marker gives it a `Mutex`'s `Send` and `Sync`.
#[repr(align(128))]
pub(super) struct AtomicBox<T>(AtomicPtr<T>, PhantomData<Mutex<Box<T>>>);

impl<T> AtomicBox<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub fn is_empty(&self) -> bool {
        self.0.load(SeqCst).is_null()
    }

    #[inline(always)]
    pub fn replace(&self, new: Option<Box<T>>) -> Option<Box<T>> {
        let old = self.0.swap(new.map_or(ptr::null_mut(), Box::into_raw), SeqCst);
        // SAFETY: the pointer came from `into_raw`, and the swap has given it to this thread alone.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }
}

impl<T> Drop for AtomicBox<T> {
    fn drop(&mut self) {
        self.replace(None);
    }
}
