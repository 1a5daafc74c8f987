//! What a `CDLL` holds.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cofferdam::embed::DomainExt;
use cofferdam::embed::PolicyExt;
use cofferdam::{Access, Domain, Image, Policy};
use cofferdam_options::{Kind, Spec, TABLE, Value};
use pyo3::prelude::*;

use crate::block::{LiveBlock, Role};
use crate::error::{self, Failure, Result, invalid};
use crate::gather::Gather;
use crate::library::{Library, MAIN_THREAD};
use crate::region::Region;
use crate::{argument, lock, sys};

#[pyclass(frozen, module = "cofferdam._native")]
pub struct Sandbox(pub Arc<Library>);

/// The policy of a `cofferdam._options.Options`, which has a field for each of Python's options.
pub fn policy_of(recipe: &Bound<'_, PyAny>) -> Result<Policy> {
    let file: Option<PathBuf> = recipe.getattr("policy")?.extract()?;
    let mut policy = file.map_or_else(|| Ok(Policy::new()), Policy::from_file)?;
    for spec in TABLE.iter().filter(|spec| spec.in_python) {
        for value in values_of(spec, &recipe.getattr(spec.name)?)? {
            policy = policy.set(spec.key, value).map_err(invalid)?;
        }
    }
    Ok(policy)
}

fn values_of(spec: &Spec, given: &Bound<'_, PyAny>) -> Result<Vec<Value>> {
    let &Spec { name, kind, .. } = spec;
    let parse = |text: OsString| kind.parse(text).map_err(|why| invalid(format!("{name}: {why}")));
    match kind {
        _ if given.is_none() => Ok(Vec::new()),
        Kind::Flag => Ok(Vec::from_iter(given.is_truthy()?.then_some(Value::On))),
        Kind::Size | Kind::Time | Kind::Count => {
            Ok(vec![quantity(name, given, |text| kind.parse(text))?])
        }
        Kind::Variables => {
            let variables = given.extract::<BTreeMap<OsString, OsString>>()?.into_iter();
            Ok(variables.map(|(name, value)| Value::Variable(name, Some(value))).collect())
        }
        _ if kind.is_list() => given.extract::<Vec<OsString>>()?.into_iter().map(parse).collect(),
        _ => Ok(vec![parse(given.extract()?)?]),
    }
}

/// Reads a number, or text with a unit.
fn quantity<T>(
    name: &str,
    value: &Bound<'_, PyAny>,
    read: impl FnOnce(&str) -> Result<T, String>,
) -> Result<T> {
    let text =
        value.extract::<f64>().map_or_else(|_| value.to_string(), |number| number.to_string());
    read(&text).map_err(|why| invalid(format!("{name}={value:?}: {why}")))
}

pub fn size(name: &str, value: &Bound<'_, PyAny>) -> Result<u64> {
    quantity(name, value, cofferdam_options::quantity::size)
}

#[pymethods]
impl Sandbox {
    #[new]
    fn new(py: Python<'_>, recipe: &Bound<'_, PyAny>) -> Result<Self> {
        let name: OsString = recipe.getattr("name")?.extract()?;
        let (policy, uses_errno) = (policy_of(recipe)?, recipe.getattr("use_errno")?.is_truthy()?);
        let library = py.detach(|| Library::new(Image::open_with(name, &policy)?, uses_errno))?;
        library.register(py);
        Ok(Self(library))
    }

    /// Runs `function` now, and again whenever the library has been loaded afresh.
    fn set_up(&self, function: &Bound<'_, PyAny>) -> PyResult<()> {
        self.0.set_up.get_or_init(|| function.clone().unbind());
        self.0.needs_set_up.store(true, Relaxed);
        self.0.set_up_again(function.py())
    }

    #[getter]
    fn engine(&self) -> &'static str {
        self.0.image.engine().name()
    }

    fn prepare(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.0.image.prepare())?)
    }

    #[pyo3(signature = (*, is_set_up = false))]
    fn checkpoint(&self, py: Python<'_>, is_set_up: bool) -> Result<()> {
        self.0.session(py, &[], |session| session.checkpoint(is_set_up))
    }

    fn rollback(&self, py: Python<'_>) -> Result<()> {
        self.0.session(py, &[], |session| {
            session.domain().rollback()?;
            session.recover();
            Ok(())
        })
    }

    fn counters<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        crate::counters::to_python(py, self.0.image.counters())
    }

    fn refusals(&self, py: Python<'_>) -> Result<Vec<String>> {
        self.0.session(py, &[], |session| Ok(error::describe(session.domain().refusals())))
    }

    /// The handle of a symbol.
    fn variable(&self, py: Python<'_>, name: &str) -> Result<u64> {
        self.0.session(py, &[], |session| {
            let address = session.domain().variable::<u8>(name)?.address();
            Ok(session.lasting_handle(address))
        })
    }

    /// The handle of new zeros, from the guest's `calloc`.
    fn allocate(&self, py: Python<'_>, size: usize) -> Result<u64> {
        self.0.session(py, &[], |session| {
            let address = session.domain().alloc::<u8>(size)?.address();
            Ok(session.handle_of(address))
        })
    }

    fn share(&self, object: &Bound<'_, PyAny>) -> Result<()> {
        let mut gather = Gather::default();
        match LiveBlock::of(object) {
            Ok(live) => drop(gather.add(live)),
            Err(_) => drop(argument::convert(object.clone(), &mut gather)?),
        }
        gather.finish(object.py())?;
        self.0.session(object.py(), &[], |session| {
            gather.blocks.iter().for_each(|live| session.share(&live.block));
            Ok(())
        })
    }

    fn grant(&self, region: &Bound<'_, Region>, access: &str) -> Result<()> {
        let access = match access {
            "none" => Access::None,
            "read" => Access::Read,
            "write" => Access::ReadWrite,
            _ => return Err(invalid(format!("{access:?} is not one of none, read, write"))),
        };
        let block = LiveBlock::of(region.as_any())?.block;
        let Role::Region(inner) = &block.role else { return Ok(()) };
        self.0.session(region.py(), &[], |session| {
            lock(&self.0.rights).insert(block.id, access);
            session.grant(&block, inner).map(drop)
        })
    }
}

#[pyfunction]
pub fn after_fork() {
    set_main_thread(None);
    Library::all().iter().for_each(|library| library.forget_other_threads());
}

/// Runs the guests' exit handlers when a native library's would run: once Python has finished, so
/// that no `__del__` can come later.
pub extern "C" fn wind_up() {
    Library::all().iter().for_each(|library| library.domain_lock.acquire_for_good(Domain::wind_up));
}

#[pyfunction]
#[pyo3(signature = (id = None))]
pub fn set_main_thread(id: Option<usize>) {
    MAIN_THREAD.store(id.unwrap_or_else(sys::thread_id), Relaxed);
}

/// Puts Cofferdam's handlers for crashes back in front of any that were installed since.
#[pyfunction]
pub fn reinstall_signal_handlers() -> PyResult<()> {
    Ok(cofferdam::reinstall_signal_handlers().map_err(Failure::from)?)
}
