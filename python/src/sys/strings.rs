//! Lets ctypes read a `c_char_p` or a `c_wchar_p` that holds a handle.
//!
//! A field or an element of those types is read by a C function that no Python code can get in front
//! of, so the type's pointer to that function is replaced.

use std::ffi::c_void;
use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};

use crate::{access, handle};

/// ctypes' `GETFUNC`, which takes the address and the size of a value.
type Getter = unsafe extern "C" fn(*mut c_void, isize) -> *mut ffi::PyObject;

/// For `c_char_p`, and for `c_wchar_p`.
static NATIVE: [OnceLock<Getter>; 2] = [const { OnceLock::new() }; 2];

unsafe extern "C" fn get<const WIDE: usize>(value: *mut c_void, size: isize) -> *mut ffi::PyObject {
    // SAFETY: ctypes passes the address of a pointer, with the GIL held. The native function was
    // stored before this one was installed.
    let (py, address) = unsafe {
        let address = value.cast::<u64>().read_unaligned();
        if !handle::is(address) {
            return NATIVE[WIDE].get().unwrap_unchecked()(value, size);
        }
        (Python::assume_attached(), address)
    };
    access::string(py, address, WIDE == 1).map(Bound::into_ptr).unwrap_or_else(|error| {
        error.restore(py);
        std::ptr::null_mut()
    })
}

/// The words of an object, by the size that its class declares.
fn words_of(object: &Bound<'_, PyAny>) -> PyResult<*mut [usize]> {
    let size: usize = object.get_type().getattr("__basicsize__")?.extract()?;
    Ok(std::ptr::slice_from_raw_parts_mut(object.as_ptr().cast(), size / size_of::<usize>()))
}

/// The file that holds the code at `address`.
fn file_of(address: usize) -> Option<usize> {
    // SAFETY: zeros are a valid `Dl_info`, and `dladdr` takes any address.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address as *const _, &mut info) != 0).then(|| info.dli_fbase.addr())
    }
}

/// ctypes keeps a type's code, its setter and its getter side by side: in the type from Python 3.13
/// on, and before that in its dictionary.
fn getter_of(class: &Bound<'_, PyType>) -> PyResult<*mut Getter> {
    let (py, code) = (class.py(), class.getattr("_type_")?.as_ptr().addr());
    // SAFETY: the class is alive, and the results are a new reference and the address of a function.
    let (namespace, sample) = unsafe {
        let namespace = ffi::PyObject_GenericGetDict(class.as_ptr(), std::ptr::null_mut());
        let sample = ffi::PyType_GetSlot(class.get_type_ptr(), ffi::Py_sq_repeat);
        (Bound::from_owned_ptr_or_err(py, namespace)?, sample.addr())
    };
    let is_ctypes = |address| file_of(address).is_some_and(|it| Some(it) == file_of(sample));
    let holder =
        if namespace.is_exact_instance_of::<PyDict>() { class.as_any() } else { &namespace };
    let words = words_of(holder)?;
    // SAFETY: the object is that large, and nothing changes it while this thread has the GIL.
    let mut triples = unsafe { &*words }.windows(3);
    let found = triples.position(|it| it[0] == code && is_ctypes(it[1]) && is_ctypes(it[2]));
    found.map(|index| words.cast::<Getter>().wrapping_add(index + 2)).ok_or_else(|| {
        PyImportError::new_err("Cofferdam does not know this Python's version of ctypes")
    })
}

#[pyfunction]
pub fn guard_strings(py: Python<'_>) -> PyResult<()> {
    let ours: [(_, Getter); 2] = [("c_char_p", get::<0>), ("c_wchar_p", get::<1>)];
    for ((name, getter), native) in ours.into_iter().zip(&NATIVE) {
        if native.get().is_none() {
            let place = getter_of(py.import("ctypes")?.getattr(name)?.cast()?)?;
            // SAFETY: that is where the class keeps its getter, which is only used under the GIL.
            unsafe {
                native.get_or_init(|| place.read());
                place.write(getter);
            }
        }
    }
    Ok(())
}
