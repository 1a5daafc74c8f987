//! The native half of `cofferdam.Vault`.
#![allow(unsafe_code, reason = "the buffer protocol is unsafe by its signature")]

use std::ffi::c_int;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cofferdam::Access;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi::Py_buffer;
use pyo3::prelude::*;

use crate::error::Result;
use crate::{sandbox, sys};

#[pyclass(frozen, module = "cofferdam._native")]
pub struct Vault {
    vault: cofferdam::Vault,
}

/// One scope's view of a vault, which counts the buffers that are made from it.
#[pyclass(frozen, module = "cofferdam._native")]
pub struct Scope {
    vault: Py<Vault>,
    is_writable: bool,
    exports: AtomicUsize,
}

#[pymethods]
impl Vault {
    #[new]
    fn new(
        name: &str,
        size: &Bound<'_, PyAny>,
        path: Option<PathBuf>,
        technique: &str,
        integrity_only: bool,
        allow_swap: bool,
    ) -> Result<Self> {
        let builder = cofferdam::Vault::builder(name).technique(technique.parse()?);
        let builder = if integrity_only { builder.integrity_only() } else { builder };
        let builder = if allow_swap { builder.allow_swap() } else { builder };
        let vault = match path {
            Some(path) => size.py().detach(|| builder.file(path))?,
            None => builder.bytes(sandbox::size("size", size)? as usize)?,
        };
        Ok(Self { vault })
    }

    fn __len__(&self) -> usize {
        self.vault.len()
    }

    #[getter]
    fn technique(&self) -> &'static str {
        self.vault.technique().name()
    }

    fn open(this: &Bound<'_, Self>, is_writable: bool) -> Result<Scope> {
        // Opening may wait for a key that another thread gives up only once it has the GIL.
        let vault = &this.get().vault;
        this.py().detach(|| vault.open_raw(is_writable))?;
        Ok(Scope { vault: this.clone().unbind(), is_writable, exports: 0.into() })
    }
}

#[pymethods]
impl Scope {
    /// Closes the vault. True if a buffer that was made from the scope is still alive.
    fn close(&self) -> Result<bool> {
        self.vault.get().vault.close_raw()?;
        Ok(self.exports.load(Relaxed) > 0)
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (scope, vault) = (this.get(), &this.get().vault.get().vault);
        if vault.access() == Access::None {
            return Err(PyBufferError::new_err("the vault is closed"));
        }
        // SAFETY: Python passed the view, and the scope holds the vault, whose address is fixed.
        unsafe {
            sys::memory::export(this.as_any(), vault.as_ptr(), scope.is_writable, view, flags)
        }?;
        scope.exports.fetch_add(1, Relaxed);
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, _view: *mut Py_buffer) {
        self.exports.fetch_sub(1, Relaxed);
    }
}
