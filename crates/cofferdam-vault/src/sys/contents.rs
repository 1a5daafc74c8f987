//! A vault's bytes as a Rust value, borrowed as a `Box` would lend it.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use cofferdam_os::scrub::wipe;

use super::{Handle, Plan, Trouble};

/// What `malloc` gives.
const ALIGNMENT: usize = 16;

pub(crate) struct Contents<T: ?Sized> {
    pub handle: Handle,
    value: NonNull<T>,
    owns: PhantomData<T>,
}

// SAFETY: it owns the value, and lends it only through `&self` and `&mut self`.
unsafe impl<T: ?Sized + Send> Send for Contents<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized + Sync> Sync for Contents<T> {}

impl Contents<[u8]> {
    pub fn zeros(plan: Plan, length: usize) -> Result<Self, Trouble> {
        Handle::new(plan, length, ALIGNMENT).map(Self::of)
    }

    pub(super) fn of(handle: Handle) -> Self {
        Self { value: handle.bytes(), handle, owns: PhantomData }
    }

    /// Touches no other byte, so other threads may be using those through pointers.
    pub fn wipe(&mut self, range: Range<usize>) -> Result<(), Trouble> {
        assert!(range.start <= range.end && range.end <= self.value.len());
        let start = self.value.cast::<u8>().as_ptr();
        // SAFETY: the range is inside the vault, which is open for writing and borrowed mutably.
        self.handle.with(true, || unsafe { wipe(start.add(range.start), range.len()) })
    }
}

impl<T: Copy> Contents<T> {
    pub fn new(plan: Plan, value: T) -> Result<Self, Trouble> {
        const { assert!(align_of::<T>() <= 4096, "a vault aligns a value to a page at most") };
        let handle = Handle::new(plan, size_of::<T>(), align_of::<T>())?;
        let place = handle.bytes().cast::<T>();
        // SAFETY: the vault is open for writing, and has the value's size and alignment.
        handle.with(true, || unsafe { place.write(value) })?;
        Ok(Self { handle, value: place, owns: PhantomData })
    }
}

impl<T: ?Sized> Contents<T> {
    #[inline(always)]
    pub fn pointer(&self) -> NonNull<T> {
        self.value
    }

    #[inline(always)]
    pub fn read<R>(&self, body: impl FnOnce(&T) -> R) -> Result<R, Trouble> {
        // SAFETY: the value is there for as long as the scope, which the reference cannot outlive.
        // A thread that is lent it without the protection key stops the process.
        self.handle.with(false, || body(unsafe { self.value.as_ref() }))
    }

    #[inline(always)]
    pub fn write<R>(&mut self, body: impl FnOnce(&mut T) -> R) -> Result<R, Trouble> {
        let mut value = self.value;
        // SAFETY: as above, and `self` is borrowed mutably.
        self.handle.with(true, || body(unsafe { value.as_mut() }))
    }
}
