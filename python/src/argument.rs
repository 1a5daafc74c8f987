//! Python values as C arguments, by ctypes' rules.

use cofferdam::dynamic::{Type, Value};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyCFunction, PyCapsule, PyFloat, PyInt, PyString, PyType};

use crate::block::LiveBlock;
use crate::error::Result;
use crate::function::Function;
use crate::gather::Gather;
use crate::layout::{Kind, Layout, PointerFields, widen, word_at};
use crate::region::Region;
use crate::session::Session;
use crate::sys::memory::Memory;
use crate::sys::{self, parameter};
use crate::transfer::InUse;
use crate::{handle, imported};

/// How many times `_as_parameter_` may lead to another.
const MAX_WRAPPERS: usize = 100;

pub enum Argument {
    Word(u64),
    Single(f32),
    Double(f64),
    /// A pointer that is still in the host's form.
    Pointer(u64, Kind),
    /// A pointer into a gathered block: the block's index, and the offset.
    Into(usize, u64),
    Bytes(Box<ByValue>),
}

pub struct ByValue {
    passed_as: Type,
    bytes: Vec<u8>,
    fields: PointerFields,
}

/// One of `argtypes`.
pub struct Parameter {
    pub class: Py<PyAny>,
    pub from_param: Py<PyAny>,
    /// The type's code, or zero if it is no ctypes type.
    code: u8,
    /// True if `from_param` is ctypes' own, and so can be skipped for the commonest values.
    is_ordinary: bool,
    /// True if each value is first made an instance, since what `from_param` makes of one cannot be
    /// read.
    needs_instance: bool,
}

impl Parameter {
    pub fn new(class: &Bound<'_, PyAny>) -> PyResult<Self> {
        let from_param = class.getattr("from_param")?;
        let layout = class.cast::<PyType>().ok().map(Layout::of).transpose()?.flatten();
        let code = layout.map_or(0, |layout| layout.get().code);
        let is_ordinary =
            from_param.is_instance_of::<PyCFunction>() && from_param.getattr("__self__")?.is(class);
        let is_complex = code == b'{' && Layout::complex_code(class)?.is_some();
        Ok(Self {
            needs_instance: is_ordinary && (code == b'O' || is_complex),
            class: class.clone().unbind(),
            from_param: from_param.unbind(),
            code,
            is_ordinary,
        })
    }

    #[inline]
    pub fn convert<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        gather: &mut Gather<'py>,
    ) -> Result<Argument> {
        if self.is_ordinary {
            if let Ok(number) = value.cast_exact::<PyInt>() {
                let word = sys::low_bits(number);
                match widen(self.code, word) {
                    Some(word) if !matches!(self.code, b'c' | b'u' | b'?') => {
                        return Ok(Argument::Word(word));
                    }
                    None if self.code == b'P' => {
                        return pointer(word, Kind::Void, None, gather, value.py());
                    }
                    _ => {}
                }
            }
            match self.code {
                b'z' | b'P' if value.is_exact_instance_of::<PyBytes>() => {
                    return Ok(Argument::Into(gather.add(LiveBlock::of(value)?), 0));
                }
                b'z' | b'Z' | b'P' | b'*' if value.is_none() => return Ok(Argument::Word(0)),
                b'd' | b'f' if value.is_exact_instance_of::<PyFloat>() => {
                    let number: f64 = value.extract()?;
                    let is_single = self.code == b'f';
                    return Ok(if is_single {
                        Argument::Single(number as f32)
                    } else {
                        Argument::Double(number)
                    });
                }
                _ => {}
            }
        }
        self.convert_slowly(value, gather)
    }

    fn convert_slowly<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        gather: &mut Gather<'py>,
    ) -> Result<Argument> {
        let py = value.py();
        let is_ours = value.is_instance_of::<Region>() || value.is_instance_of::<Function>();
        let converted = if self.needs_instance && !value.is_instance(self.class.bind(py))? {
            self.class.bind(py).call1((value,))?
        } else if is_ours && self.is_ordinary && Kind::of_code(self.code).is_some() {
            value.clone()
        } else {
            self.from_param.bind(py).call1((value,))?
        };
        convert(converted, gather)
    }
}

/// Converts a value that has no declared type, or that `from_param` has returned.
pub fn convert<'py>(mut value: Bound<'py, PyAny>, gather: &mut Gather<'py>) -> Result<Argument> {
    let py = value.py();
    for _ in 0..MAX_WRAPPERS {
        if let Ok(number) = value.cast::<PyInt>() {
            // ctypes would cut a pointer to an `int` too, and seldom get away with it.
            let word = sys::low_bits(number);
            let is_handle = handle::is(word);
            return Ok(if is_handle {
                Argument::Pointer(word, Kind::Void)
            } else {
                Argument::Word(word as i32 as u64)
            });
        } else if value.is_none() {
            return Ok(Argument::Word(0));
        }
        gather.temporaries.push(value.clone());
        if value.is_instance_of::<PyBytes>() || value.is_instance_of::<Region>() {
            return Ok(Argument::Into(gather.add(LiveBlock::of(&value)?), 0));
        } else if let Some((code, bytes)) = parameter::read(&value) {
            return of_parameter(&value, code, &bytes, gather);
        } else if let Some(layout) = Layout::of(&value.get_type())? {
            return of_instance(&value, layout.get(), gather);
        }
        value = if value.is_instance_of::<PyString>() {
            imported!(py, "ctypes", "c_wchar_p").call1((value,))?
        } else if let Some(inner) = value.getattr_opt(intern!(py, "_as_parameter_"))? {
            inner
        } else {
            break;
        };
    }
    let message =
        format!("Don't know how to convert parameter of type {}", value.get_type().name()?);
    Err(PyTypeError::new_err(message).into())
}

fn scalar(code: u8, bytes: &[u8]) -> Option<Argument> {
    let mut word = [0; 8];
    word.get_mut(..bytes.len())?.copy_from_slice(bytes);
    let word = u64::from_le_bytes(word);
    match code {
        b'f' => Some(Argument::Single(f32::from_bits(word as u32))),
        b'd' => Some(Argument::Double(f64::from_bits(word))),
        _ => widen(code, word).map(Argument::Word),
    }
}

fn of_parameter<'py>(
    value: &Bound<'py, PyAny>,
    code: u8,
    bytes: &[u8; 16],
    gather: &mut Gather<'py>,
) -> Result<Argument> {
    if let Some(argument) = scalar(code, &bytes[..8]) {
        return Ok(argument);
    } else if code != b'P' {
        let (passed_as, bytes, fields) =
            (Type::LONG_DOUBLE, bytes.to_vec(), PointerFields::default());
        return Ok(Argument::Bytes(Box::new(ByValue { passed_as, bytes, fields })));
    }
    let (py, address) = (value.py(), word_at(bytes, 0));
    let source = value.getattr(intern!(py, "_obj"))?;
    let is_text = source.is_instance_of::<PyBytes>() || source.is_instance_of::<PyCapsule>();
    if is_text || source.is_instance(imported!(py, "cofferdam._layout", "CData"))? {
        let live = LiveBlock::of(&source)?;
        if (live.block.start..=live.block.end()).contains(&address) {
            let offset = address - live.block.start;
            return Ok(Argument::Into(gather.add(live), offset));
        }
    }
    pointer(address, Kind::Void, Some(&source), gather, py)
}

pub fn of_instance<'py>(
    value: &Bound<'py, PyAny>,
    layout: &Layout,
    gather: &mut Gather<'py>,
) -> Result<Argument> {
    let memory = Memory::of(value)?;
    if layout.code == b'[' {
        return into(memory.start(), value, gather);
    }
    let bytes = &memory.bytes()[..layout.size];
    if let Some(argument) = scalar(layout.code, bytes) {
        return Ok(argument);
    } else if let Some(kind) = Kind::of_code(layout.code) {
        let address = word_at(bytes, 0);
        // NumPy hangs the array on the pointers that it makes.
        if !handle::is(address)
            && let Some(array) = value.getattr_opt(intern!(value.py(), "_arr"))?
            && let Ok(span) = Memory::of(&array)
            && (span.start()..=span.start() + span.len() as u64).contains(&address)
        {
            return into(address, &array, gather);
        }
        return pointer(address, kind, Some(value), gather, value.py());
    }
    let by_value = ByValue {
        passed_as: layout.passed_as()?,
        bytes: bytes.to_vec(),
        fields: layout.fields.clone(),
    };
    gather.follow_all(&by_value.bytes, &by_value.fields, value)?;
    Ok(Argument::Bytes(Box::new(by_value)))
}

fn into(address: u64, buffer: &Bound<'_, PyAny>, gather: &mut Gather) -> Result<Argument> {
    let live = LiveBlock::of(buffer)?;
    let offset = address - live.block.start;
    Ok(Argument::Into(gather.add(live), offset))
}

#[inline]
fn pointer<'py>(
    address: u64,
    kind: Kind,
    source: Option<&Bound<'py, PyAny>>,
    gather: &mut Gather<'py>,
    py: Python<'py>,
) -> Result<Argument> {
    if !handle::is(address) {
        gather.follow(address, kind, source.unwrap_or(py.None().bind(py)))?;
    }
    Ok(Argument::Pointer(address, kind))
}

impl Argument {
    /// DomainLock the argument's pointers into the guest's addresses.
    #[inline]
    pub fn translate(&mut self, session: &mut Session, pointed_to: InUse) -> Result<()> {
        match self {
            Self::Pointer(word, kind) => {
                *self = Self::Word(session.argument_to_guest(*word, *kind, pointed_to)?);
            }
            Self::Into(index, offset) => {
                let block = &session.reached[*index].block;
                *self = Self::Word(session.place(block, InUse::BringInStep)?.wrapping_add(*offset));
            }
            Self::Bytes(value) => session.fields_to_guest(&mut value.bytes, &value.fields)?,
            _ => {}
        }
        Ok(())
    }

    /// Every integer takes a whole register or stack word, so one type serves for them all.
    pub fn passed_as(&self) -> Type {
        match self {
            Self::Single(_) => Type::F32,
            Self::Double(_) => Type::F64,
            Self::Bytes(value) => value.passed_as,
            _ => Type::U64,
        }
    }

    /// The value to pass, once [`translate`](Self::translate) has run.
    #[inline]
    pub fn value(&self) -> Value<'_> {
        match self {
            Self::Word(word) => Value::Unsigned(*word),
            Self::Single(number) => Value::Float((*number).into()),
            Self::Double(number) => Value::Float(*number),
            Self::Bytes(value) => Value::Bytes(&value.bytes),
            Self::Pointer(..) | Self::Into(..) => Value::Void,
        }
    }
}

/// The address that `value` has as a `void *` argument. The object there becomes known.
#[pyfunction]
pub fn address(value: &Bound<'_, PyAny>) -> PyResult<u64> {
    if let Ok(number) = value.cast::<PyInt>() {
        return Ok(sys::low_bits(number));
    }
    let mut gather = Gather::default();
    Ok(match convert(value.clone(), &mut gather)? {
        Argument::Pointer(address, _) => address,
        Argument::Into(index, offset) => gather.blocks[index].block.public_start() + offset,
        _ => 0,
    })
}
