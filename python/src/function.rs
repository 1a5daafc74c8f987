//! Calling a guest's function.

use std::borrow::Cow;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use cofferdam::Ptr;
use cofferdam::dynamic::{Prototype, Type, Value};
use pyo3::exceptions::{PyException, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::argument::{self, Argument, Parameter};
use crate::error::Result;
use crate::gather::Gather;
use crate::incoming::{Arrival, Incoming};
use crate::library::Library;
use crate::sandbox::Sandbox;
use crate::session::Session;
use crate::sys::gil::GilRef;
use crate::transfer::InUse;
use crate::{handle, imported, lock, registry};

type Arguments = SmallVec<[Argument; 8]>;

/// A function's `argtypes`, `restype` and `errcheck`, prepared for calls.
#[pyclass(frozen, module = "cofferdam._native")]
pub struct Signature {
    parameters: Vec<Parameter>,
    result: Option<Incoming>,
    /// The result's `_check_retval_`, or a `restype` that is merely callable.
    check: Option<Py<PyAny>>,
    errcheck: Option<Py<PyAny>>,
    uses_errno: bool,
    /// The key and the prototype of the first call, which most later calls share.
    usual: OnceLock<(u64, Prototype)>,
}

#[pymethods]
impl Signature {
    #[new]
    fn new(
        argtypes: Vec<Bound<'_, PyAny>>,
        restype: Option<Bound<'_, PyType>>,
        check: Option<Py<PyAny>>,
        errcheck: Option<Py<PyAny>>,
        uses_errno: bool,
    ) -> PyResult<Self> {
        let parameters = argtypes.iter().map(Parameter::new).collect::<PyResult<_>>()?;
        Ok(Self {
            parameters,
            result: restype.as_ref().map(Incoming::new).transpose()?,
            check,
            errcheck,
            uses_errno,
            usual: OnceLock::new(),
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        for parameter in &self.parameters {
            visit.call(&parameter.class)?;
            visit.call(&parameter.from_param)?;
        }
        visit.call(self.result.as_ref().map(|result| &result.class))?;
        visit.call(&self.check)?;
        visit.call(&self.errcheck)
    }
}

impl Signature {
    #[inline]
    fn convert<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        gather: &mut Gather<'py>,
        into: &mut Arguments,
    ) -> PyResult<()> {
        let (expected, given) = (self.parameters.len(), args.len());
        if given < expected {
            let plural = if expected == 1 { "" } else { "s" };
            let message =
                format!("this function takes at least {expected} argument{plural} ({given} given)");
            return Err(PyTypeError::new_err(message));
        }
        for (index, value) in args.iter_borrowed().enumerate() {
            let argument = match self.parameters.get(index) {
                Some(parameter) => parameter.convert(&value, gather),
                None => argument::convert(value.to_owned(), gather),
            };
            match argument {
                Ok(argument) => into.push(argument),
                Err(failure) => return Err(in_argument(args.py(), index, failure.into())?),
            }
        }
        Ok(gather.finish(args.py())?)
    }

    /// This call's prototype. Without `argtypes`, or past them, each call can have its own.
    #[inline]
    fn prototype(
        &self,
        session: &mut Session,
        arguments: &[Argument],
    ) -> Result<Cow<'_, Prototype>> {
        let key = prototype_key(arguments, self.result.as_ref());
        match self.usual.get() {
            Some((usual, prototype)) if key == Some(*usual) => Ok(Cow::Borrowed(prototype)),
            _ => self.unusual_prototype(session, arguments, key).map(Cow::Owned),
        }
    }

    #[cold]
    fn unusual_prototype(
        &self,
        session: &mut Session,
        arguments: &[Argument],
        key: Option<u64>,
    ) -> Result<Prototype> {
        let known = &mut session.state().prototypes;
        let prototype = match key.and_then(|key| known.get(&key)) {
            Some(prototype) => prototype.clone(),
            None => {
                let types: Vec<_> = arguments.iter().map(Argument::passed_as).collect();
                Prototype::new(
                    &types,
                    &self.result.as_ref().map_or(Type::U64, |result| result.passed_as),
                )?
            }
        };
        if let Some(key) = key {
            known.entry(key).or_insert_with(|| prototype.clone());
            self.usual.get_or_init(|| (key, prototype.clone()));
        }
        Ok(prototype)
    }
}

#[cold]
fn in_argument(py: Python<'_>, index: usize, error: PyErr) -> PyResult<PyErr> {
    if !error.is_instance_of::<PyException>(py)
        || error.is_instance(py, imported!(py, "cofferdam._errors", "Error"))
    {
        return Ok(error);
    }
    let message =
        format!("argument {}: {}: {}", index + 1, error.get_type(py).name()?, error.value(py));
    Ok(PyErr::from_value(imported!(py, "ctypes", "ArgumentError").call1((message,))?))
}

/// The base of `cofferdam.Function`, which has the attributes and a `_prepare` that reads them.
#[pyclass(frozen, subclass, module = "cofferdam._native")]
pub struct Function {
    library: Arc<Library>,
    /// For finding the function again, if a fault budget has had the library reloaded.
    name: Option<String>,
    handle: AtomicU64,
    /// The function's address in the guest, and the domain's epoch when that was looked up.
    last_seen: [AtomicU64; 2],
    signature: GilRef<Signature>,
}

#[pymethods]
impl Function {
    /// Makes a function from a library and a name, or else from a handle.
    #[new]
    #[pyo3(signature = (source, name = None))]
    fn new(source: &Bound<'_, PyAny>, name: Option<String>) -> PyResult<Self> {
        let (library, handle) = match source.cast::<Sandbox>() {
            Ok(sandbox) => (sandbox.get().0.clone(), 0),
            Err(_) => (handle::library_of(source.extract()?)?, source.extract()?),
        };
        let (handle, last_seen) = (handle.into(), Default::default());
        let function = Self { library, name, handle, last_seen, signature: GilRef::nothing() };
        function._handle(source.py()).and(Ok(function))
    }

    fn _handle(&self, py: Python<'_>) -> PyResult<u64> {
        self.library.session(py, &[], |session| self.address(session))?;
        Ok(self.handle.load(Relaxed))
    }

    fn _forget_signature(&self, py: Python<'_>) {
        self.signature.set(py, None);
    }

    #[pyo3(signature = (*args))]
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        crate::sys::finalization::guard_thread();
        let (py, function, signature) = (this.py(), this.get(), Self::signature(this)?);
        let (library, signature) = (&function.library, signature.get());
        registry::sweep_some(py);
        let (mut gather, mut arguments) = (Gather::default(), Arguments::new());
        signature.convert(args, &mut gather, &mut arguments)?;
        if library.has_holders.load(Relaxed) {
            let holders = lock(&library.holders).clone();
            Gather::discover(py, &holders)?;
        }
        let expected = signature.result.as_ref();
        let mut arrival = expected.map_or(Ok(Arrival::Nothing), |result| result.prepare(py))?;
        let mut errno = None;
        if library.uses_errno || signature.uses_errno {
            errno = Some(imported!(py, "ctypes", "get_errno").call0()?.extract()?);
        }
        library.session(py, &gather.blocks, |session| {
            function.call(session, &mut arguments, signature, &mut arrival, &mut errno)
        })?;
        if let Some(errno) = errno {
            imported!(py, "ctypes", "set_errno").call1((errno,))?;
        }

        let mut result = match expected {
            Some(expected) => expected.finish(py, arrival)?,
            None => py.None().into_bound(py),
        };
        if let Some(check) = &signature.check {
            result = check.bind(py).call1((result,))?;
        }
        let Some(errcheck) = &signature.errcheck else { return Ok(result) };
        let checked = errcheck.bind(py).call1((&result, this, args))?;
        Ok(if checked.is(args) { result } else { checked })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.signature.traverse(&visit)
    }

    fn __clear__(&self, py: Python<'_>) {
        self._forget_signature(py);
    }
}

impl Function {
    #[inline]
    fn signature<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, Signature>> {
        let py = this.py();
        if let Some(known) = this.get().signature.get(py) {
            return Ok(known);
        }
        let signature = this.call_method0(intern!(py, "_prepare"))?.cast_into::<Signature>()?;
        this.get().signature.set(py, Some(signature.clone().unbind()));
        Ok(signature)
    }

    #[inline]
    fn address(&self, session: &mut Session) -> Result<u64> {
        let [address, epoch] = &self.last_seen;
        if address.load(Relaxed) == 0 || epoch.load(Relaxed) != session.state().epoch {
            address.store(self.look_up(session)?, Relaxed);
            epoch.store(session.state().epoch, Relaxed);
        }
        Ok(address.load(Relaxed))
    }

    #[cold]
    fn look_up(&self, session: &mut Session) -> Result<u64> {
        let handle = self.handle.load(Relaxed);
        if let Some(address) = session.state().address_of(handle) {
            return Ok(address);
        }
        let name = self.name.as_ref().ok_or_else(|| handle::unusable(handle))?;
        // As in ctypes, any symbol will do: `cast(lib.table, ...)` is a way to reach a variable.
        let address = session.domain().variable::<u8>(name)?.address();
        self.handle.store(session.lasting_handle(address), Relaxed);
        Ok(address)
    }

    #[inline(always)]
    fn call(
        &self,
        session: &mut Session,
        arguments: &mut [Argument],
        signature: &Signature,
        arrival: &mut Arrival,
        errno: &mut Option<i32>,
    ) -> Result<()> {
        let (py, code) = (session.py, Ptr::at(self.address(session)?));
        let is_outermost = !session.guard.is_nested();
        if is_outermost {
            let state = session.state();
            (state.calls, state.callback_bytes) = (state.calls + 1, 0);
        }
        for argument in arguments.iter_mut() {
            argument.translate(session, InUse::Leave)?;
        }
        session.send_pending()?;
        if session.reached.len() > 1 {
            session.check_distances()?;
        }
        // Holding a buffer would stop callbacks and other threads from resizing it.
        let passed = session.state().working.len();
        session.place_kept()?;
        session.send_pending()?;
        session.drop_work(passed);
        session.send_views(0, usize::MAX)?;

        let prototype = signature.prototype(session, arguments)?;
        let (prototype, expected) = (&*prototype, signature.result.as_ref());
        let mut buffer = vec![0; expected.map_or(0, Incoming::buffer_size)];
        let (arguments, buffer) = (&*arguments, &mut buffer[..]);
        let value = session.guard.run(py, move |domain| -> cofferdam::Result<Value> {
            errno.map(|errno| domain.set_errno(errno)).transpose()?;
            let values = arguments.iter().map(Argument::value);
            let value = domain.call_dynamic(code, prototype, values, buffer)?;
            *errno = errno.map(|_| domain.errno()).transpose()?;
            Ok(value)
        })?;

        session.has_run = true;
        session.check_constants()?;
        session.place_kept()?;
        session.fetch_views(0, usize::MAX);
        if let Some(expected) = expected {
            expected.receive(session, value, arrival)?;
        }
        session.write_back(session.base)?;
        if is_outermost {
            let state = session.state();
            state.has_changes = true;
            if !state.originals.is_empty() {
                state.originals = FxHashMap::default();
            }
            session.review_kept()?;
        }
        Ok(())
    }
}

/// A number that is the same for calls with the same prototype, unless they pass or return bytes.
#[inline]
fn prototype_key(arguments: &[Argument], expected: Option<&Incoming>) -> Option<u64> {
    let result: u64 = match expected.map_or(0, Incoming::code) {
        b'{' | b'g' => return None,
        b'f' => 2,
        b'd' => 3,
        _ => 1,
    };
    arguments.iter().try_fold(result, |key, argument| {
        let digit = match argument {
            Argument::Bytes(_) => return None,
            Argument::Single(_) => 2,
            Argument::Double(_) => 3,
            _ => 1,
        };
        Some(key.checked_mul(4)? + digit)
    })
}
