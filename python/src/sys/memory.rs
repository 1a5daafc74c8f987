//! The bytes of Python objects.

use std::ffi::{c_char, c_int};
use std::{ptr, slice};

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCapsule};

/// An object, and its bytes, which stay where they are while this lives.
///
/// Borrow them only briefly, with the GIL held, and never across Python code.
pub struct Memory {
    owner: Py<PyAny>,
    start: *mut u8,
    len: usize,
    is_writable: bool,
    _export: Option<Export>,
}

// SAFETY: the bytes belong to a Python object, which any thread may use.
unsafe impl Send for Memory {}

impl Memory {
    /// All that lies between the first and the last element of a buffer, or a string with its NUL.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast::<PyBytes>() {
            let bytes = bytes.as_bytes();
            Ok(Self::constant(object, bytes.as_ptr(), bytes.len() + 1))
        } else if object.is_exact_instance_of::<PyCapsule>() {
            Self::of_wide_string(object)
        } else {
            Self::of_buffer(object)
        }
    }

    /// The memory of an object that has no bytes, and is known by this address.
    pub fn empty(object: &Bound<'_, PyAny>, address: usize) -> Self {
        Self::constant(object, address as *const u8, 0)
    }

    fn constant(object: &Bound<'_, PyAny>, start: *const u8, len: usize) -> Self {
        let (owner, start) = (object.clone().unbind(), start.cast_mut());
        Self { owner, start, len, is_writable: false, _export: None }
    }

    /// ctypes keeps the `wchar_t` form of a `str` in a capsule.
    fn of_wide_string(capsule: &Bound<'_, PyAny>) -> PyResult<Self> {
        const NAME: &std::ffi::CStr = c"_ctypes/cfield.c pymem";
        // SAFETY: the name is checked, and a capsule of that name owns a string with a NUL.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule.as_ptr(), NAME.as_ptr()) == 0 {
                return Err(PyTypeError::new_err("that capsule is not a string"));
            }
            let text = ffi::PyCapsule_GetPointer(capsule.as_ptr(), NAME.as_ptr());
            let len = (libc::wcslen(text.cast()) + 1) * size_of::<libc::wchar_t>();
            Ok(Self::constant(capsule, text.cast(), len))
        }
    }

    fn of_buffer(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the view is filled in before it is read, with `ndim` sizes and strides.
        unsafe {
            if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, ffi::PyBUF_STRIDES) != 0 {
                return Err(PyErr::fetch(object.py()));
            }
            let (mut low, mut high) = (0, view.len);
            if !view.strides.is_null() && view.len > 0 {
                high = view.itemsize;
                for axis in 0..view.ndim as usize {
                    let reach = (*view.shape.add(axis) - 1) * *view.strides.add(axis);
                    *(if reach < 0 { &mut low } else { &mut high }) += reach;
                }
            }
            Ok(Self {
                owner: object.clone().unbind(),
                start: view.buf.cast::<u8>().wrapping_offset(low),
                len: (high - low) as usize,
                is_writable: view.readonly == 0,
                _export: Some(Export(view)),
            })
        }
    }

    /// A part of these bytes. `None` unless that lies wholly within them.
    pub fn part(self, start: u64, len: usize, is_writable: bool) -> Option<Self> {
        let offset = start.checked_sub(self.start())? as usize;
        let (start, is_writable) =
            (self.start.wrapping_add(offset), is_writable && self.is_writable);
        (offset.checked_add(len)? <= self.len).then(|| Self { start, len, is_writable, ..self })
    }

    pub fn owner(&self) -> &Py<PyAny> {
        &self.owner
    }

    pub fn start(&self) -> u64 {
        self.start as u64
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps them in place, and the GIL keeps Python code from writing them.
        if self.len == 0 { &[] } else { unsafe { slice::from_raw_parts(self.start, self.len) } }
    }

    /// The bytes, or none if they are read-only.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if self.len == 0 || !self.is_writable {
            return &mut [];
        }
        // SAFETY: as above, and no caller borrows from two of these at once.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

/// A new `bytes` or `bytearray`, which `fill` writes in full. It is not zeroed first, since that
/// would double the cost of a large reply.
pub fn filled<'py, E: From<PyErr>>(
    py: Python<'py>,
    len: usize,
    is_writable: bool,
    fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
) -> Result<Bound<'py, PyAny>, E> {
    type New = unsafe extern "C" fn(*const c_char, isize) -> *mut ffi::PyObject;
    type Start = unsafe extern "C" fn(*mut ffi::PyObject) -> *mut c_char;
    let (new, start): (New, Start) = match is_writable {
        true => (ffi::PyByteArray_FromStringAndSize, ffi::PyByteArray_AsString),
        false => (ffi::PyBytes_FromStringAndSize, ffi::PyBytes_AsString),
    };
    // SAFETY: given null, each makes an object with `len` bytes for its maker to write, or fails.
    // No other code has the object until it is returned, and `fill` only writes.
    unsafe {
        let object = Bound::from_owned_ptr_or_err(py, new(ptr::null(), len as isize))?;
        fill(slice::from_raw_parts_mut(start(object.as_ptr()).cast(), len))?;
        Ok(object)
    }
}

/// A buffer that has been asked for, and must be given back.
struct Export(Box<ffi::Py_buffer>);

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: the view was filled in by `PyObject_GetBuffer`.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// Offers bytes through the buffer protocol.
///
/// # Safety
/// `view` is what Python passed to `__getbuffer__`, and `owner` keeps `bytes` in place.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    bytes: *mut [u8],
    is_writable: bool,
    view: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    let (start, len) = (bytes.cast(), bytes.len() as isize);
    // SAFETY: the view holds a reference to the owner, so the bytes outlive it.
    match unsafe {
        ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, len, (!is_writable).into(), flags)
    } {
        0 => Ok(()),
        _ => {
            // SAFETY: the protocol asks for this after a failure.
            unsafe { (*view).obj = ptr::null_mut() };
            Err(PyErr::fetch(owner.py()))
        }
    }
}
