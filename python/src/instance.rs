//! What `cofferdam._isolate` uses of a domain that holds an [`Interpreter`].

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cofferdam::embed::{DomainExt, Key, PolicyExt, Value};
use cofferdam::{Canceller, Domain, ErrorKind, Ptr};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::error::{self, Failure, Result, invalid};
use crate::interpreter::{AnyError, Interpreter, MAILBOX_BYTES};
use crate::sys::memory::{Memory, filled};
use crate::{library, lock, sandbox, sys};

/// Checks the options. Returns the timeout, whether output is discarded, and the limit on a reply.
#[pyfunction]
pub fn limits(
    options: &Bound<'_, PyAny>,
    max_reply: Option<&Bound<'_, PyAny>>,
) -> Result<(Option<f64>, bool, u64)> {
    let policy = sandbox::policy_of(options)?;
    let timeout = match policy.get(Key::Timeout) {
        Some(Value::Time(timeout)) => Some(timeout.as_secs_f64()),
        _ => None,
    };
    let max_reply = match (max_reply, policy.get(Key::Memory)) {
        (Some(size), _) => sandbox::size("max_reply", size)?,
        (None, Some(Value::Size(memory))) => memory,
        _ => 1 << 30,
    };
    let is_quiet = [Key::DiscardOutput, Key::Private].iter().any(|&key| policy.get(key).is_some());
    Ok((timeout, is_quiet, max_reply))
}

/// The executable or the library that holds the host's CPython, loaded and not yet started.
#[pyclass(frozen, module = "cofferdam._native")]
pub struct Image(cofferdam::Image);

#[pymethods]
impl Image {
    #[new]
    fn new(options: &Bound<'_, PyAny>) -> Result<Self> {
        let (policy, code) = (sandbox::policy_of(options)?, pyo3::ffi::Py_GetVersion as *const ());
        let code = code.addr();
        Ok(Self(detach(options.py(), || cofferdam::Image::containing(code, &policy))?))
    }

    #[getter]
    fn engine(&self) -> &'static str {
        self.0.engine().name()
    }

    #[getter]
    fn reloads(&self) -> u64 {
        self.0.counters().reloads
    }

    fn prepare(&self, py: Python<'_>) -> Result<()> {
        Ok(detach(py, || self.0.prepare())?)
    }

    /// Starts CPython in a new domain. Nothing may roll that back before its first checkpoint.
    fn start(&self, py: Python<'_>, args: Vec<OsString>, script: &str) -> Result<Instance> {
        let mut domain = detach(py, || self.0.spawn())?;
        library::let_signals_interrupt(&mut domain)?;
        domain.set_timeout(None);
        let start = |domain: &mut Domain| Interpreter::start(domain, &args, script, answer);
        let interpreter = detach(py, || domain.disclosing(start))?;
        Instance::new(domain, interpreter)
    }
}

#[pyclass(frozen, module = "cofferdam._native")]
pub struct Checkpoint(cofferdam::Checkpoint, Interpreter);

#[pymethods]
impl Checkpoint {
    fn spawn(&self, py: Python<'_>) -> Result<Instance> {
        let mut domain = detach(py, || self.0.spawn())?;
        library::let_signals_interrupt(&mut domain)?;
        Instance::new(domain, self.1)
    }
}

/// A domain with a started CPython. After any failure, it must be rolled back or dropped.
#[pyclass(frozen, module = "cofferdam._native")]
pub struct Instance {
    /// Empty while a thread uses the domain. So a forked child never sees one in the midst of a call.
    domain: Mutex<Option<Box<Domain>>>,
    interpreter: Interpreter,
    canceller: Canceller,
    memory: AtomicU64,
}

impl Instance {
    fn new(mut domain: Domain, interpreter: Interpreter) -> Result<Self> {
        domain.defer_rollbacks();
        let (canceller, memory) = (domain.canceller()?, domain.memory().into());
        Ok(Self { domain: Some(Box::new(domain)).into(), interpreter, canceller, memory })
    }

    fn with<T>(&self, work: impl FnOnce(&mut Domain) -> Result<T>) -> Result<T> {
        let mut domain =
            lock(&self.domain).take().ok_or_else(|| invalid("the domain is in use"))?;
        let outcome = domain.disclosing(work);
        self.memory.store(domain.memory(), Relaxed);
        *lock(&self.domain) = Some(domain);
        outcome
    }
}

#[pymethods]
impl Instance {
    /// Sets each call's timeout, and the function that answers the guest's questions.
    fn configure(&self, timeout: Option<f64>, answerer: Py<PyAny>) -> Result<()> {
        self.with(|domain| {
            domain.set_timeout(timeout.and_then(|it| Duration::try_from_secs_f64(it).ok()));
            domain.attach(Arc::new(answerer));
            Ok(())
        })
    }

    /// Sends a request and its large buffers, and returns the reply, unless that is over `limit`.
    fn exchange<'py>(
        &self,
        py: Python<'py>,
        request: &[u8],
        buffers: Vec<Bound<'py, PyAny>>,
        limit: u64,
    ) -> Result<Option<Bound<'py, PyAny>>> {
        if request.len() > MAILBOX_BYTES {
            return Err(invalid("the request does not fit the mailbox"));
        }
        let interpreter = &self.interpreter;
        self.with(|domain| {
            for buffer in &buffers {
                let memory = Memory::of(buffer)?;
                let (length, is_writable) = (memory.len(), memory.is_writable());
                let data = detach(py, || interpreter.reserve(domain, length, is_writable))?;
                domain.write_slice(data, memory.bytes()).map_err(as_bad_reply)?;
            }
            let [address, length] = detach(py, || interpreter.serve(domain, request))?;
            let reply = || copy_out(py, domain, address, length as usize, false);
            (length <= limit).then(reply).transpose()
        })
    }

    /// A copy of the guest's memory, as `bytes` or as a `bytearray`.
    fn read<'py>(
        &self,
        py: Python<'py>,
        address: u64,
        length: usize,
        is_writable: bool,
    ) -> Result<Bound<'py, PyAny>> {
        self.with(|domain| copy_out(py, domain, address, length, is_writable))
    }

    /// Lets the guest read these files, and pass through these directories.
    fn admit(&self, paths: Vec<PathBuf>) -> Result<()> {
        self.with(|domain| Ok(paths.iter().try_for_each(|it| domain.admit_path(it).map(drop))?))
    }

    fn checkpoint(&self, py: Python<'_>) -> Result<Checkpoint> {
        self.with(|domain| Ok(Checkpoint(detach(py, || domain.checkpoint())?, self.interpreter)))
    }

    /// Rolls back, and returns the refusals that are thereby forgotten.
    fn rollback(&self, py: Python<'_>) -> Result<Vec<String>> {
        self.with(|domain| {
            let refusals = error::describe(domain.refusals());
            detach(py, || domain.rollback())?;
            Ok(refusals)
        })
    }

    fn refusals(&self) -> Result<Vec<String>> {
        self.with(|domain| Ok(error::describe(domain.refusals())))
    }

    /// Ends the call in progress, and every later one until `resume`. Any thread may do this.
    fn cancel(&self) {
        self.canceller.cancel_all();
    }

    fn resume(&self) {
        self.canceller.withdraw();
    }

    #[getter]
    fn memory(&self) -> u64 {
        self.memory.load(Relaxed)
    }

    #[getter]
    fn thread_state(&self) -> u64 {
        self.interpreter.thread
    }
}

fn detach<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    sys::finalization::guard_thread();
    py.detach(work)
}

fn copy_out<'py>(
    py: Python<'py>,
    domain: &Domain,
    address: u64,
    length: usize,
    is_writable: bool,
) -> Result<Bound<'py, PyAny>> {
    let read = |into: &mut [u8]| domain.read_into(Ptr::at(address), into).map_err(as_bad_reply);
    filled(py, length, is_writable, read)
}

/// Blames the guest for an address that it has given.
fn as_bad_reply(error: cofferdam::Error) -> Failure {
    if error.kind() != ErrorKind::BadPointer {
        return error.into();
    }
    cofferdam::Error::new(ErrorKind::BadReply, format!("the guest's reply is bad: {error}")).into()
}

/// Asks the instance's answerer. That gives an answer, the paths to admit, and those that the policy
/// itself must allow. If the guest may not have them all, its answer is empty.
fn answer(domain: &mut Domain, question: &[u8]) -> Result<Vec<u8>, AnyError> {
    let answerer = domain.attachment().and_then(|it| it.downcast_ref::<Py<PyAny>>());
    let ask = |py: Python<'_>| {
        let answered = answerer?.bind(py).call1((PyBytes::new(py, question),));
        let parts = answered.and_then(|it| it.extract::<(Vec<u8>, Vec<PathBuf>, Vec<PathBuf>)>());
        parts.map_err(error::carry_through_guest).ok()
    };
    let (answer, admitted, demanded) =
        Python::try_attach(ask).flatten().ok_or("the host has not answered")?;
    for path in &admitted {
        domain.admit_path(path)?;
    }
    Ok(if demanded.iter().all(|path| domain.demand_file(path)) { answer } else { Vec::new() })
}
