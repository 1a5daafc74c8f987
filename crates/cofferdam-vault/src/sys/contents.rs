//! A vault's bytes as a Rust value, which is owned and lent as by a `Box`.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

use cofferdam_os::checked::{Checked, ensure};
use cofferdam_os::scrub::wipe;

use super::{Handle, VaultConfig, VaultError};

/// The alignment that `malloc` gives.
const ALIGNMENT: usize = 16;

pub(crate) struct Contents<T: ?Sized> {
    pub handle: Handle,
    value: Checked<NonNull<T>>,
    owns: PhantomData<T>,
}

// SAFETY: `Contents` owns the value, and lends it only through `&self` and `&mut self`.
unsafe impl<T: ?Sized + Send> Send for Contents<T> {}
// SAFETY: as above.
unsafe impl<T: ?Sized + Sync> Sync for Contents<T> {}

impl Contents<[u8]> {
    pub fn zeros(config: VaultConfig, length: usize) -> Result<Self, VaultError> {
        Handle::new(config, length, ALIGNMENT).map(Self::of)
    }

    pub(super) fn of(handle: Handle) -> Self {
        Self { value: Checked::new(handle.bytes()), handle, owns: PhantomData }
    }

    /// Wipes `range` and touches no other byte, since other threads may use those through pointers.
    pub fn wipe(&mut self, range: Range<usize>) -> Result<(), VaultError> {
        assert!(range.start <= range.end && range.end <= self.pointer().len());
        let start = self.value.cast::<u8>().as_ptr();
        // SAFETY: the range is inside the vault, which is open for writing and borrowed mutably.
        self.handle.with(true, || unsafe { wipe(start.add(range.start), range.len()) })
    }
}

impl<T: Copy> Contents<T> {
    pub fn new(config: VaultConfig, value: T) -> Result<Self, VaultError> {
        const { assert!(align_of::<T>() <= 4096, "a vault aligns a value to a page at most") };
        let handle = Handle::new(config, size_of::<T>(), align_of::<T>())?;
        let place = handle.bytes().cast::<T>();
        // SAFETY: the vault is open for writing, and has the value's size and alignment.
        handle.with(true, || unsafe { place.write(value) })?;
        Ok(Self { handle, value: Checked::new(place), owns: PhantomData })
    }
}

impl<T: ?Sized> Contents<T> {
    #[inline(always)]
    pub fn pointer(&self) -> NonNull<T> {
        // A handle that had been changed to another vault's would open that one.
        ensure(self.value.cast::<u8>() == self.handle.bytes().cast());
        *self.value
    }

    #[inline(always)]
    pub fn read<R>(&self, body: impl FnOnce(&T) -> R) -> Result<R, VaultError> {
        let value = self.pointer();
        // SAFETY: the value is there for as long as the scope, which the reference cannot outlive.
        // If it is lent to a thread without the protection key, that thread's access ends the
        // process.
        self.handle.with(false, || body(unsafe { value.as_ref() }))
    }

    #[inline(always)]
    pub fn write<R>(&mut self, body: impl FnOnce(&mut T) -> R) -> Result<R, VaultError> {
        let mut value = self.pointer();
        // SAFETY: as above, and `self` is borrowed mutably.
        self.handle.with(true, || body(unsafe { value.as_mut() }))
    }
}
