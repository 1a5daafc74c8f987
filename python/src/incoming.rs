//! C values as Python ones: results, and the arguments of callbacks.

use cofferdam::dynamic::{Type, Value};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyType};
use pyo3::{IntoPyObjectExt, intern};

use crate::error::Result;
use crate::imported;
use crate::layout::{Kind, Layout, widen};
use crate::session::Session;
use crate::sys::memory::Memory;

pub struct Incoming {
    pub class: Py<PyType>,
    layout: Py<Layout>,
    pub passed_as: Type,
    /// True for ctypes' simple types, whose values it gives as Python's. Their subclasses stay
    /// wrapped.
    is_unwrapped: bool,
    /// True for the common unwrapped types, which are converted without making an instance.
    is_direct: bool,
}

/// A value on its way, through the stages of a call.
pub enum Arrival {
    Nothing,
    Instance(Memory),
    Word(u64),
    Float(f64),
    Text(Vec<u8>),
}

impl Incoming {
    pub fn new(class: &Bound<'_, PyType>) -> PyResult<Self> {
        let (py, layout) = (class.py(), Layout::required(class)?);
        let is_unwrapped = class.getattr("__base__")?.is(imported!(py, "ctypes", "_SimpleCData"));
        let is_direct = is_unwrapped && b"bBhHiIlLqQ?fdzP".contains(&layout.get().code);
        let (class, passed_as) = (class.clone().unbind(), layout.get().passed_as()?);
        Ok(Self { class, layout: layout.unbind(), passed_as, is_unwrapped, is_direct })
    }

    pub fn code(&self) -> u8 {
        self.layout.get().code
    }

    /// The size of a value that arrives as bytes, or else zero.
    #[inline]
    pub fn buffer_size(&self) -> usize {
        if matches!(self.code(), b'{' | b'g') { self.passed_as.size() } else { 0 }
    }

    /// Makes any instance that is needed. It runs Python code, so it comes before the session.
    #[inline]
    pub fn prepare(&self, py: Python<'_>) -> PyResult<Arrival> {
        if self.is_direct {
            return Ok(Arrival::Nothing);
        }
        Memory::of(&self.class.bind(py).call0()?).map(Arrival::Instance)
    }

    #[inline]
    pub fn receive(
        &self,
        session: &mut Session,
        value: Value,
        arrival: &mut Arrival,
    ) -> Result<()> {
        if let Arrival::Instance(instance) = arrival {
            return self.fill(session, value, instance);
        }
        *arrival = match (self.code(), value) {
            (_, Value::Float(number)) => Arrival::Float(number),
            (b'z' | b'P', Value::Unsigned(0)) => Arrival::Nothing,
            (b'z', Value::Unsigned(address)) => {
                session.reach(address)?;
                Arrival::Text(session.read_text(address, 1)?)
            }
            (b'P', Value::Unsigned(address)) => {
                Arrival::Word(session.pointer_to_host(address, Kind::Void)?.0)
            }
            (code, Value::Unsigned(word)) => Arrival::Word(widen(code, word).unwrap_or(word)),
            _ => Arrival::Nothing,
        };
        Ok(())
    }

    fn fill(&self, session: &mut Session, value: Value, instance: &mut Memory) -> Result<()> {
        let layout = self.layout.get();
        let word = match value {
            Value::Bytes(bytes) => {
                return session.fill(instance, 0, &layout.fields, &bytes[..layout.size]);
            }
            Value::Float(number) if layout.code == b'f' => (number as f32).to_bits().into(),
            Value::Float(number) => number.to_bits(),
            Value::Unsigned(word) => word,
            _ => 0,
        };
        // Unlike a field, a string that is handed over is meant to be read.
        if let Some(Kind::Text(width)) =
            Kind::of_code(layout.code).filter(|_| self.is_unwrapped && word != 0)
        {
            session.read_text(word, width)?;
        }
        session.fill(instance, 0, &layout.fields, &word.to_le_bytes()[..layout.size])
    }

    /// Makes the Python value. It runs Python code, so it comes after the session.
    #[inline]
    pub fn finish<'py>(&self, py: Python<'py>, arrival: Arrival) -> PyResult<Bound<'py, PyAny>> {
        match arrival {
            Arrival::Nothing => Ok(py.None().into_bound(py)),
            Arrival::Word(word) if self.code() == b'?' => (word != 0).into_bound_py_any(py),
            Arrival::Word(word) if self.code().is_ascii_lowercase() => {
                word.cast_signed().into_bound_py_any(py)
            }
            Arrival::Word(word) => word.into_bound_py_any(py),
            Arrival::Float(number) => number.into_bound_py_any(py),
            Arrival::Text(text) => Ok(PyBytes::new(py, &text).into_any()),
            Arrival::Instance(instance) if self.is_unwrapped => {
                instance.owner().bind(py).getattr(intern!(py, "value"))
            }
            Arrival::Instance(instance) => Ok(instance.owner().bind(py).clone()),
        }
    }
}
