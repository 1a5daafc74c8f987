//! Python functions that a guest calls.

use std::cell::RefCell;
use std::sync::Arc;

use cofferdam::Domain;
use cofferdam::dynamic::{Prototype, Type, Value};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple, PyType};
use smallvec::SmallVec;

use crate::argument::{self, Argument};
use crate::block::Block;
use crate::error::{self, Result, bad_pointer};
use crate::gather::Gather;
use crate::incoming::{Arrival, Incoming};
use crate::layout::{Layout, widen};
use crate::library::Library;
use crate::transfer::InUse;
use crate::{imported, sys};

thread_local! {
    /// The libraries whose callbacks this thread is in, innermost last.
    static CALLERS: RefCell<Vec<Arc<Library>>> = const { RefCell::new(Vec::new()) };
}

pub fn callers() -> SmallVec<[Arc<Library>; 2]> {
    CALLERS.with_borrow(|callers| callers.iter().rev().cloned().collect())
}

pub struct Signature {
    arguments: Vec<Incoming>,
    result: Option<Py<Layout>>,
    prototype: Prototype,
    uses_errno: bool,
}

impl Signature {
    /// The signature of a `cofferdam._owners.Callback`.
    pub fn of(callback: &Bound<'_, PyAny>) -> Result<Self> {
        let argtypes: Vec<Bound<PyType>> = callback.getattr("argtypes")?.extract()?;
        let restype: Option<Bound<PyType>> =
            callback.getattr("restype")?.extract().map_err(PyErr::from)?;
        let arguments: Vec<_> = argtypes.iter().map(Incoming::new).collect::<PyResult<_>>()?;
        let result = restype.as_ref().map(Layout::required).transpose()?.map(Bound::unbind);
        let types: Vec<_> = arguments.iter().map(|argument| argument.passed_as).collect();
        let returned = result.as_ref().map_or(Ok(Type::VOID), |layout| layout.get().passed_as())?;
        let uses_errno = callback.getattr("uses_errno")?.is_truthy()?;
        Ok(Self { arguments, result, prototype: Prototype::new(&types, &returned)?, uses_errno })
    }

    fn run(
        &self,
        py: Python<'_>,
        library: &Library,
        block: &Block,
        values: &[Value],
    ) -> Result<Argument> {
        let callback = block.owner(py).ok_or_else(|| {
            bad_pointer(
                "the library called a callback that no longer exists: keep a reference to it",
            )
        })?;
        let arrivals = self.arguments.iter().map(|argument| argument.prepare(py));
        let mut arrivals = arrivals.collect::<PyResult<SmallVec<[Arrival; 4]>>>()?;
        let mut errno = None;
        library.session(py, &[], |session| {
            // The search comes first: any call into the guest, even for errno, hides some of its
            // registers.
            if CALLERS.with_borrow(Vec::len) == 1 {
                session.review_kept()?;
            }
            errno = self.uses_errno.then(|| session.domain().errno()).transpose()?;
            session.sync_for_callback()?;
            let mut each = self.arguments.iter().zip(values).zip(&mut arrivals);
            each.try_for_each(|((expected, value), arrival)| {
                expected.receive(session, *value, arrival)
            })
        })?;
        let args =
            self.arguments.iter().zip(arrivals).map(|(expected, it)| expected.finish(py, it));
        let args = PyTuple::new(py, args.collect::<PyResult<SmallVec<[_; 4]>>>()?)?;
        let outer_errno = errno.map(|errno| swap_errno(py, errno)).transpose()?;
        let output = callback.getattr(intern!(py, "function"))?.call1(args);
        let errno = outer_errno.map(|errno| swap_errno(py, errno)).transpose()?;
        let output = output?;

        let mut gather = Gather::default();
        let mut result = self.convert(&callback, &output, &mut gather)?;
        gather.finish(py)?;
        library.session(py, &gather.blocks, |session| {
            session.sync_for_callback()?;
            result.translate(session, InUse::BringInStep)?;
            Ok(errno.map_or(Ok(()), |errno| session.domain().set_errno(errno))?)
        })?;
        Ok(result)
    }

    fn convert<'py>(
        &self,
        callback: &Bound<'py, PyAny>,
        output: &Bound<'py, PyAny>,
        gather: &mut Gather<'py>,
    ) -> Result<Argument> {
        let Some(layout) = self.result.as_ref().map(Py::get) else { return Ok(Argument::Word(0)) };
        let number = output.cast_exact::<PyInt>().ok().filter(|_| !b"cu?".contains(&layout.code));
        if let Some(word) = number.and_then(|number| widen(layout.code, sys::low_bits(number))) {
            return Ok(Argument::Word(word));
        }
        let instance = callback.call_method1(intern!(callback.py(), "wrap"), (output,))?;
        gather.temporaries.push(instance.clone());
        argument::of_instance(&instance, layout, gather)
    }
}

/// Sets the `errno` that ctypes keeps, and returns the one that it had.
fn swap_errno(py: Python<'_>, errno: i32) -> PyResult<i32> {
    imported!(py, "ctypes", "set_errno").call1((errno,))?.extract()
}

/// Makes a function in the guest that calls the callback of `block`, and returns its address.
pub fn register(
    domain: &mut Domain,
    library: &Library,
    block: &Arc<Block>,
    signature: &Arc<Signature>,
) -> Result<u64> {
    let (library, block, own) = (library.this.clone(), block.clone(), signature.clone());
    let code = domain.callback_dynamic(&signature.prototype, move |domain, values, buffer| {
        let library = library.upgrade().ok_or("the library has been closed")?;
        let outcome = Python::try_attach(|py| {
            library.domain_lock.lend(domain, || {
                CALLERS.with_borrow_mut(|callers| callers.push(library.clone()));
                let outcome = own.run(py, &library, &block, values);
                CALLERS.with_borrow_mut(Vec::pop);
                outcome.map_err(|failure| error::carry_through_guest(failure.into()))
            })
        });
        let outcome = outcome.ok_or("Python is shutting down")?.ok_or("no call was in progress")?;
        Ok(match outcome.map_err(|()| "it raised an exception")?.value() {
            Value::Bytes(bytes) => {
                buffer.iter_mut().zip(bytes).for_each(|(byte, new)| *byte = *new);
                Value::Bytes(buffer)
            }
            Value::Unsigned(word) => Value::Unsigned(word),
            Value::Float(number) => Value::Float(number),
            _ => Value::Void,
        })
    })?;
    Ok(code.address())
}
