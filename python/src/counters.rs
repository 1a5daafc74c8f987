//! Making a `cofferdam.Counters`.

use std::collections::BTreeMap;

use cofferdam::Counters;
use pyo3::prelude::*;

use crate::imported;

pub fn to_python(py: Python<'_>, counters: Counters) -> PyResult<Bound<'_, PyAny>> {
    let Counters { calls, faults, rollbacks, reloads, refusals, domains, memory, .. } = counters;
    let failures: BTreeMap<_, _> =
        counters.failures.iter().map(|(kind, count)| (kind.name(), count)).collect();
    let seconds = counters.time.as_secs_f64();
    let fields = (calls, faults, failures, rollbacks, reloads, refusals, seconds, domains, memory);
    imported!(py, "cofferdam._counters", "Counters").call1(fields)
}
