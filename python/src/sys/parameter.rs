//! Reading what `byref` and `from_param` return, for which ctypes has no interface.

use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::types::PyType;

use super::memory::Memory;

/// The start of ctypes' `PyCArgObject`.
#[repr(C)]
struct Parameter {
    header: pyo3::ffi::PyObject,
    kind: *const FfiType,
    tag: [u8; 8],
    value: [u8; 16],
}

/// The start of libffi's `ffi_type`.
#[repr(C)]
struct FfiType {
    size: usize,
    alignment: u16,
    code: u16,
}

static CLASS: OnceLock<Py<PyType>> = OnceLock::new();

/// A parameter's ctypes code and its value. `None` if `object` is something else.
pub fn read(object: &Bound<'_, PyAny>) -> Option<(u8, [u8; 16])> {
    const CODES: &[u8; 15] = b"-ifdgBbHhIiQq{P";
    if object.get_type_ptr().cast() != CLASS.get()?.as_ptr() {
        return None;
    }
    // SAFETY: `learn_layout` has checked the layout of this class, and libffi's types are static.
    let (code, value) = unsafe {
        let parameter = &*object.as_ptr().cast::<Parameter>();
        (parameter.kind.as_ref()?.code, parameter.value)
    };
    Some((*CODES.get(usize::from(code))?, value))
}

fn is_pointer_to(parameter: &Parameter, address: u64) -> bool {
    parameter.tag[0] == b'P' && parameter.value[..8] == address.to_ne_bytes()
}

pub fn learn_layout(py: Python<'_>) -> PyResult<()> {
    let ctypes = py.import("ctypes")?;
    let buffer = ctypes.call_method1("create_string_buffer", (8,))?;
    let sample = ctypes.call_method1("byref", (&buffer, 3))?;
    let class = sample.get_type();
    let is_as_expected = class.getattr("__basicsize__")?.extract::<usize>()?
        >= size_of::<Parameter>()
        // SAFETY: the object is at least that large.
        && unsafe { is_pointer_to(&*sample.as_ptr().cast(), Memory::of(&buffer)?.start() + 3) };
    if is_as_expected {
        CLASS.get_or_init(|| class.unbind());
    }
    match read(&sample) {
        Some((b'P', _)) => Ok(()),
        _ => Err(PyImportError::new_err("Cofferdam does not know this Python's version of ctypes")),
    }
}
