//! Turning failures into the exceptions of `cofferdam._errors`.

use std::cell::RefCell;

use cofferdam::{ErrorKind, Refusal};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::imported;
use crate::report::Report;

mod exceptions {
    pyo3::import_exception!(cofferdam._errors, BadPointer);
    pyo3::import_exception!(cofferdam._errors, InvalidInput);
    pyo3::import_exception!(cofferdam._errors, Unsupported);
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// An exception that has not been built yet, since that runs Python code.
pub struct Failure(Box<(Cause, HasLostState)>);

type HasLostState = bool;

const LOST_STATE: &str = "the library was rolled back, and has lost the state that earlier calls \
    gave it: set it up with CDLL(init=...), or call cofferdam.checkpoint(lib) after those calls";

enum Cause {
    Core(cofferdam::Error, Option<&'static str>),
    Python(PyErr),
}

thread_local! {
    /// What a callback or a signal handler raised, on its way through the guest's call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Keeps an exception for the call that is about to end because of it.
pub fn carry_through_guest(error: PyErr) {
    drop(RAISED.replace(Some(error)));
}

pub fn bad_pointer(message: impl Into<String>) -> Failure {
    exceptions::BadPointer::new_err(message.into()).into()
}

pub fn invalid(message: impl Into<String>) -> Failure {
    exceptions::InvalidInput::new_err(message.into()).into()
}

pub fn unsupported(message: impl Into<String>) -> Failure {
    exceptions::Unsupported::new_err(message.into()).into()
}

impl Failure {
    /// Offers a likely reason, if the guest has followed a bad pointer.
    pub fn with_hint(mut self, reason: Option<&'static str>) -> Self {
        use ErrorKind::{BadJump, BadRead, BadWrite};
        if let Cause::Core(error, hint) = &mut self.0.0
            && matches!(error.kind(), BadRead | BadWrite | BadJump)
        {
            *hint = reason;
        }
        self
    }

    pub fn with_lost_state(mut self) -> Self {
        self.0.1 = true;
        self
    }

    /// Where the guest crashed by writing.
    pub fn written_address(&self) -> Option<u64> {
        match &self.0.0 {
            Cause::Core(error, _) if error.kind() == ErrorKind::BadWrite => error.address(),
            _ => None,
        }
    }
}

impl From<cofferdam::Error> for Failure {
    #[cold]
    fn from(error: cofferdam::Error) -> Self {
        let ended_by_python = matches!(error.kind(), ErrorKind::Callback | ErrorKind::Cancelled);
        let raised = RAISED.take().filter(|_| ended_by_python);
        Self(Box::new((raised.map_or(Cause::Core(error, None), Cause::Python), false)))
    }
}

impl From<PyErr> for Failure {
    #[cold]
    fn from(error: PyErr) -> Self {
        Self(Box::new((Cause::Python(error), false)))
    }
}

impl From<Failure> for PyErr {
    #[cold]
    fn from(failure: Failure) -> Self {
        match *failure.0 {
            (Cause::Python(error), false) => error,
            (Cause::Python(error), true) => Python::attach(|py| {
                // The callback's own exception matters more than a note that it will not take.
                let _ = error.value(py).call_method1("add_note", (LOST_STATE,));
                error
            }),
            (Cause::Core(error, hint), has_lost_state) => Python::attach(|py| {
                exception(py, error, hint, has_lost_state).map_or_else(|e| e, PyErr::from_value)
            }),
        }
    }
}

fn exception<'py>(
    py: Python<'py>,
    error: cofferdam::Error,
    hint: Option<&str>,
    has_lost_state: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let details = PyDict::new(py);
    let notes: Vec<_> = hint.into_iter().chain(has_lost_state.then_some(LOST_STATE)).collect();
    let with_notes =
        |text: String, gap: &str| notes.iter().fold(text, |text, note| text + gap + note);
    details.set_item("core_file", error.core_file().map(|file| file.path.as_os_str()))?;
    details.set_item("lost_state", has_lost_state)?;
    details.set_item("missing_grants", describe(error.missing_grants()))?;
    details.set_item("address", error.address())?;
    details.set_item("signal", error.signal())?;
    details.set_item("status", error.exit_status())?;
    details.set_item("stderr", PyBytes::new(py, error.stderr()))?;
    details.set_item("refusals", describe(error.refusals()))?;
    let message = with_notes(error.to_string(), "; ");
    let args = (format!("{:?}", error.kind()), message);
    details.set_item("_report", Report(error, with_notes(String::new(), "\n")))?;
    imported!(py, "cofferdam._errors", "of_kind").call(args, Some(&details))
}

pub fn describe(refusals: &[Refusal]) -> Vec<String> {
    refusals.iter().map(ToString::to_string).collect()
}
