//! A place for one box, which any thread can empty or fill with one instruction.

use std::marker::PhantomData;
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

/// It has its cache lines to itself, and can be shared just when a `Mutex` could.
#[repr(align(128))]
pub(crate) struct Spot<T>(AtomicPtr<T>, PhantomData<Mutex<Box<T>>>);

impl<T> Spot<T> {
    pub const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub fn is_empty(&self) -> bool {
        self.0.load(Ordering::SeqCst).is_null()
    }

    #[inline(always)]
    pub fn replace(&self, new: Option<Box<T>>) -> Option<Box<T>> {
        let old = self.0.swap(new.map_or(ptr::null_mut(), Box::into_raw), Ordering::SeqCst);
        // SAFETY: it came from `into_raw`, and the swap has given it to this thread alone.
        (!old.is_null()).then(|| unsafe { Box::from_raw(old) })
    }
}

impl<T> Drop for Spot<T> {
    fn drop(&mut self) {
        self.replace(None);
    }
}
