//! Regions, as Python buffers.
#![allow(unsafe_code, reason = "the buffer protocol is unsafe by its signature")]

use std::ffi::c_int;

use pyo3::ffi::Py_buffer;
use pyo3::prelude::*;

use crate::block::LiveBlock;
use crate::error::Failure;
use crate::{registry, sandbox, sys};

/// Zeroed memory that libraries use in place, with no copying. It outlives rollbacks.
#[pyclass(frozen, weakref, module = "cofferdam")]
pub struct Region(pub cofferdam::Region);

#[pymethods]
impl Region {
    #[new]
    fn new<'py>(size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        let py = size.py();
        registry::sweep(py, true, usize::MAX);
        let region = cofferdam::Region::new(sandbox::size("size", size)? as usize);
        let region = Bound::new(py, Self(region.map_err(Failure::from)?))?;
        LiveBlock::of(region.as_any())?;
        Ok(region)
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __repr__(&self) -> String {
        format!("<cofferdam.Region of {} bytes>", self.0.len())
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let region = &this.get().0;
        cofferdam::embed::check_contents(region).map_err(Failure::from)?;
        let bytes = std::ptr::slice_from_raw_parts_mut(region.as_host_ptr(), region.len());
        // SAFETY: Python passed the view, and the object holds the Region.
        unsafe { sys::memory::export(this.as_any(), bytes, true, view, flags) }
    }
}
