//! The native half of the Python package: ctypes' calls, made in a domain.
//!
//! ctypes follows any pointer that it finds in the host's memory. So no word that a guest has chosen
//! is ever stored where ctypes expects a pointer. It first becomes one of these:
//!
//! ```text
//!   the guest's pointer leads to       the host gets
//!   its copy of a host object          that object's address          block, copies
//!   a string, by the declared type     the address of a copy of it    text
//!   anything else                      a handle, which no CPU maps    handle
//! ```
//!
//! The Python half teaches ctypes to ask [`locate`] before it follows any of them.
//!
//! Python code can run at any allocation, and a `__del__` may call the library. So a call first
//! finds all that it needs ([`argument`], [`gather`]), then has the domain to itself and runs no
//! Python code ([`session`]), and only afterwards builds its result ([`incoming`]).
//!
//! `isolate` needs none of that. It has a second CPython in a domain ([`interpreter`]), with which
//! its Python half exchanges bytes ([`instance`]).

mod access;
mod arena;
mod argument;
mod block;
mod callback;
mod cookies;
mod copies;
mod counters;
mod error;
mod function;
mod gather;
mod handle;
mod immutable;
mod incoming;
mod instance;
mod interpreter;
mod kept;
mod layout;
mod library;
mod locate;
mod pointers;
mod region;
mod registry;
mod report;
mod sandbox;
mod search;
mod session;
mod sync;
mod sys;
mod text;
mod transfer;
mod vault;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

#[pymodule(gil_used = true, name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::access::{copy_with_pointers, load, read, read_text, store, sync_view, write};
    #[pymodule_export]
    use crate::argument::address;
    #[pymodule_export]
    use crate::block::{alias, expose, forget, span};
    #[pymodule_export]
    use crate::function::{Function, Signature};
    #[pymodule_export]
    use crate::handle::is_handle;
    #[pymodule_export]
    use crate::instance::{Checkpoint, Image, Instance, limits};
    #[pymodule_export]
    use crate::layout::Layout;
    #[pymodule_export]
    use crate::locate::{locate, locate_text, role_at};
    #[pymodule_export]
    use crate::region::Region;
    #[pymodule_export]
    use crate::registry::sweep_all;
    #[pymodule_export]
    use crate::sandbox::{Sandbox, after_fork, reinstall_signal_handlers, set_main_thread};
    #[pymodule_export]
    use crate::sys::extend_class;
    #[pymodule_export]
    use crate::sys::strings::guard_strings;
    #[pymodule_export]
    use crate::vault::{Scope, Vault};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        cofferdam::embed::Interface::Python.adopt();
        crate::sys::crash_hint::explain_stray_handles();
        crate::sys::at_exit(module.py(), crate::sandbox::wind_up)?;
        crate::sys::parameter::learn_layout(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}

/// Every lock here is taken with the GIL held, and released before Python code can run. So none is
/// ever contended, or inherited by a forked child.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Something that a Python module defines, looked up once.
macro_rules! imported {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<pyo3::Py<pyo3::PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, $module, $name)?
    }};
}
use imported;
