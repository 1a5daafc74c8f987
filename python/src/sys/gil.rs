//! Cells that the GIL guards, which costs less than a mutex.

use std::cell::{Cell, RefCell, RefMut};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

/// An optional reference to a Python object.
pub struct GilRef<T>(Cell<Option<Py<T>>>);

// SAFETY: each method runs under the GIL, which the stable ABI always has, and none can give it up
// while it uses the cell.
unsafe impl<T> Sync for GilRef<T> {}

impl<T> GilRef<T> {
    pub fn nothing() -> Self {
        Self(Cell::new(None))
    }

    #[inline]
    pub fn get<'py>(&self, py: Python<'py>) -> Option<Bound<'py, T>> {
        self.peek(|held| held.as_ref().map(|object| object.bind(py).clone()))
    }

    pub fn set(&self, _: Python<'_>, object: Option<Py<T>>) {
        drop(self.0.replace(object));
    }

    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.peek(|held| visit.call(held))
    }

    #[inline]
    fn peek<R>(&self, look: impl FnOnce(&Option<Py<T>>) -> R) -> R {
        let held = self.0.take();
        let seen = look(&held);
        self.0.set(held);
        seen
    }
}

/// A `RefCell` that threads share.
#[derive(Default)]
pub struct GilCell<T>(RefCell<T>);

// SAFETY: the cell is reached only under the GIL, and a borrow lasts no longer than the proof of
// that. A borrow is not `Send`, so it cannot be taken into code that runs without the GIL.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    #[inline]
    pub fn borrow<'a>(&'a self, _: Python<'a>) -> RefMut<'a, T> {
        self.0.borrow_mut()
    }
}
