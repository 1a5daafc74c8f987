//! What a call needs to know about a ctypes type. `cofferdam._layout` works it out.

use std::sync::Arc;

use cofferdam::dynamic::Type;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyType;

use crate::error::{Result, unsupported};
use crate::imported;

/// What ctypes would do with a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// `c_void_p`: nothing, until it is cast.
    Void,
    /// `POINTER(T)`: follow it, once [`crate::locate`] has baseline.
    Data,
    /// `c_char_p` or `c_wchar_p`: read characters of this width, without asking.
    Text(usize),
    Function,
    /// `py_object`.
    Object,
    /// A pointer that shares its bytes with something else, in a union.
    Ambiguous,
}

impl Kind {
    pub fn of_code(code: u8) -> Option<Self> {
        Some(match code {
            b'P' => Self::Void,
            b'*' => Self::Data,
            b'z' => Self::Text(1),
            b'Z' => Self::Text(size_of::<libc::wchar_t>()),
            b'(' => Self::Function,
            b'O' => Self::Object,
            b'|' => Self::Ambiguous,
            _ => return None,
        })
    }

    /// True if a value that is safe in a field of this kind can be read as `other`.
    pub fn serves_as(self, other: Self) -> bool {
        let is_plain = |kind| matches!(kind, Self::Void | Self::Data);
        self == other || self == Self::Ambiguous || (is_plain(self) && is_plain(other))
    }
}

/// A place in an object that holds a pointer.
#[derive(Clone, Copy, Debug)]
pub struct PointerField {
    pub offset: usize,
    pub kind: Kind,
}

/// An object's pointer fields, in ascending order.
pub type PointerFields = Arc<Vec<PointerField>>;

pub const WORD: usize = size_of::<u64>();

#[inline]
pub fn word_at(bytes: &[u8], offset: usize) -> u64 {
    u64::from_ne_bytes(*bytes[offset..].first_chunk().expect("a field lies within its object"))
}

#[inline]
pub fn set_word(bytes: &mut [u8], offset: usize, word: u64) {
    bytes[offset..offset + WORD].copy_from_slice(&word.to_ne_bytes());
}

/// Widens the integer that is in the low bits of `word`. `None` if the type is no integer.
#[inline]
pub fn widen(code: u8, word: u64) -> Option<u64> {
    Some(match code {
        b'b' => word as i8 as u64,
        b'c' => word as libc::c_char as u64,
        b'B' | b'?' => word as u8 as u64,
        b'h' => word as i16 as u64,
        b'H' => word as u16 as u64,
        b'i' | b'u' => word as i32 as u64,
        b'I' => word as u32 as u64,
        b'l' | b'q' | b'L' | b'Q' => word,
        _ => return None,
    })
}

#[pyclass(frozen, module = "cofferdam._native")]
pub struct Layout {
    /// The class's address. A subclass inherits the attribute that holds the layout, and must not
    /// use it.
    class: usize,
    /// ctypes' own code for a simple type, or one of `*`, `(`, `[` and `{`.
    pub code: u8,
    pub size: usize,
    pub fields: PointerFields,
    /// A type that is passed in the same way.
    stand_in: Option<Type>,
}

#[pymethods]
impl Layout {
    #[new]
    fn new(
        class: &Bound<'_, PyType>,
        code: char,
        size: usize,
        fields: Vec<(usize, char)>,
        parts: Vec<(char, usize)>,
    ) -> PyResult<Self> {
        let field =
            |(offset, code)| Some(PointerField { offset, kind: Kind::of_code(code as u8)? });
        let fields =
            fields.into_iter().filter_map(field).filter(|field| field.offset + WORD <= size);
        let stand_in = match (code, Self::complex_code(class)?) {
            ('g', _) => Some(Type::LONG_DOUBLE),
            (_, Some('G')) => Some(Type::COMPLEX_LONG_DOUBLE),
            _ => stand_in(&parts),
        };
        let (class, fields) = (class.as_ptr().addr(), Arc::new(fields.collect()));
        Ok(Self { class, code: code as u8, size, fields, stand_in })
    }
}

fn stand_in(parts: &[(char, usize)]) -> Option<Type> {
    let member = |&(code, count): &(char, usize)| {
        let element = match code {
            'B' => Type::U8,
            'H' => Type::U16,
            'I' => Type::U32,
            'Q' => Type::U64,
            'W' => Type::INT128,
            'f' => Type::F32,
            'd' => Type::F64,
            'g' => Type::LONG_DOUBLE,
            _ => return None,
        };
        element.array(count).ok()
    };
    let fields: Vec<_> = parts.iter().map(member).collect::<Option<_>>()?;
    Type::structure(&fields).ok().filter(|_| !fields.is_empty())
}

impl Layout {
    /// `None` unless `class` is a ctypes type.
    pub fn of<'py>(class: &Bound<'py, PyType>) -> PyResult<Option<Bound<'py, Self>>> {
        let py = class.py();
        if !class.is_subclass(imported!(py, "cofferdam._layout", "CData"))? {
            return Ok(None);
        }
        let known = class.getattr_opt(intern!(py, "_cofferdam_layout_"))?;
        if let Some(Ok(layout)) = known.map(Bound::cast_into::<Self>)
            && layout.get().class == class.as_ptr().addr()
        {
            return Ok(Some(layout));
        }
        Ok(Some(imported!(py, "cofferdam._layout", "layout_of").call1((class,))?.cast_into()?))
    }

    pub fn required<'py>(class: &Bound<'py, PyType>) -> PyResult<Bound<'py, Self>> {
        Self::of(class)?.ok_or_else(|| unsupported(format!("{class} is not a ctypes type")).into())
    }

    pub fn complex_code(class: &Bound<'_, PyAny>) -> PyResult<Option<char>> {
        let code = class.getattr_opt("_type_")?.and_then(|code| code.extract().ok());
        Ok(code.filter(|code| matches!(code, 'F' | 'D' | 'G')))
    }

    /// How the type is passed by value.
    pub fn passed_as(&self) -> Result<Type> {
        match self.code {
            b'f' => Ok(Type::F32),
            b'd' => Ok(Type::F64),
            b'{' | b'g' | b'[' => self.stand_in.ok_or_else(|| {
                unsupported(
                    "an array, or a struct that is empty, misaligned or over 1 MiB, cannot be \
                     passed by value: pass a pointer to it",
                )
            }),
            _ => Ok(Type::U64),
        }
    }
}
