//! The parts of an exception that are worked out only when they are read.

use pyo3::prelude::*;

/// A failure, and the notes that follow its report.
#[pyclass(frozen, module = "cofferdam._native")]
pub struct Report(pub cofferdam::Error, pub String);

#[pymethods]
impl Report {
    fn text(&self, py: Python<'_>) -> String {
        py.detach(|| format!("{:#}{}", self.0, self.1))
    }

    fn backtrace(&self, py: Python<'_>) -> Vec<String> {
        py.detach(|| self.0.backtrace().iter().map(ToString::to_string).collect())
    }

    fn fingerprint(&self) -> Option<String> {
        self.0.fingerprint()
    }
}
