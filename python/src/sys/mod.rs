//! All of the `unsafe` code.
#![allow(unsafe_code)]

pub mod crash_hint;
pub mod domain_lock;
pub mod finalization;
pub mod gil;
pub mod memory;
pub mod parameter;
pub mod strings;

use pyo3::prelude::*;

/// This thread's id. It is never zero, and is the same as Python's `threading.get_ident`.
#[inline]
pub fn thread_id() -> usize {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// Has Python call `function` as the last step of its normal exit.
pub fn at_exit(py: Python<'_>, function: extern "C" fn()) -> PyResult<()> {
    // SAFETY: the GIL is held, and Python never unloads an extension module.
    if unsafe { pyo3::ffi::Py_AtExit(Some(function)) } == 0 {
        return Ok(());
    }
    let warning =
        c"Python has no room for Cofferdam's exit handler: delete each CDLL before exiting";
    PyErr::warn(py, &py.get_type::<pyo3::exceptions::PyRuntimeWarning>(), warning, 1)
}

/// True if the host has anything mapped at `address`.
pub fn is_mapped(address: u64) -> bool {
    // SAFETY: `sysconf` has no preconditions, and `mincore` writes one byte for one page.
    unsafe {
        let page = address & !(libc::sysconf(libc::_SC_PAGESIZE) as u64 - 1);
        libc::mincore(page as *mut _, 1, &mut 0) == 0
    }
}

#[inline]
pub fn references(object: &Bound<'_, PyAny>) -> isize {
    // SAFETY: the object is alive.
    unsafe { pyo3::ffi::Py_REFCNT(object.as_ptr()) }
}

/// The low 64 bits of an `int`, which is how ctypes reads one.
#[inline]
pub fn low_bits(number: &Bound<'_, pyo3::types::PyInt>) -> u64 {
    // SAFETY: the object is an `int`, for which this cannot fail.
    unsafe { pyo3::ffi::PyLong_AsUnsignedLongLongMask(number.as_ptr()) }
}

/// Gives a built-in class an attribute. Python allows that for any that is not an operator.
#[pyfunction]
pub fn extend_class(
    class: &Bound<'_, pyo3::types::PyType>,
    name: &str,
    value: &Bound<'_, PyAny>,
) -> PyResult<()> {
    // SAFETY: a class's instance dictionary is its namespace, and its caches are reset afterwards.
    unsafe {
        let namespace = pyo3::ffi::PyObject_GenericGetDict(class.as_ptr(), std::ptr::null_mut());
        Bound::from_owned_ptr_or_err(class.py(), namespace)?.set_item(name, value)?;
        pyo3::ffi::PyType_Modified(class.as_type_ptr());
    }
    Ok(())
}
