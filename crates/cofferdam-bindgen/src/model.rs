//! A header, as the compiler understood it.

use std::collections::BTreeMap;

use crate::Skipped;

pub type TypeId = usize;

pub const VOID: TypeId = 0;

pub enum Type {
    Void,
    /// With its name in C.
    Basic(String, Basic),
    Pointer(TypeId),
    /// `const` or the like. That of an array is on its elements.
    Qualified(&'static str, TypeId),
    /// The element type and the dimensions, outermost first. An unknown dimension is 0.
    Array(TypeId, Vec<u64>),
    /// A SIMD vector, with its number of elements.
    Vector(TypeId, u64),
    Function(Signature),
    Typedef(String, TypeId),
    Enum(Enum),
    Record(Record),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Basic {
    Bool,
    /// Plain `char`, which is signed on some CPUs.
    Char {
        is_signed: bool,
    },
    Integer {
        size: u64,
        is_signed: bool,
    },
    Float {
        size: u64,
    },
    LongDouble,
    /// Of `float`, `double` or `long double`. The size is that of both parts.
    Complex {
        size: u64,
    },
    /// A rare kind of number, such as `_Float128`.
    Exotic {
        size: u64,
    },
}

pub struct Signature {
    pub result: TypeId,
    pub parameters: Vec<TypeId>,
    pub is_variadic: bool,
}

pub struct Enum {
    pub tag: Option<String>,
    pub integer: Basic,
    pub values: Vec<(String, i128)>,
}

/// A struct or a union.
pub struct Record {
    pub tag: Option<String>,
    pub is_union: bool,
    /// `None` for an incomplete type.
    pub size: Option<u64>,
    /// What an attribute asks for, here or on a member.
    pub forced_align: Option<u64>,
    pub members: Vec<Member>,
}

pub struct Member {
    pub name: Option<String>,
    pub of_type: TypeId,
    /// `None` for a bit-field.
    pub offset: Option<u64>,
}

/// A function or a variable of the library's.
pub struct Symbol {
    pub name: String,
    /// The symbol in the library, which a header can make differ from the name in C.
    pub link_name: String,
    pub of_type: TypeId,
    pub parameter_names: Vec<Option<String>>,
}

/// A macro that has a value.
pub struct Constant {
    pub name: String,
    pub of_type: TypeId,
    pub bytes: Vec<u8>,
}

pub struct Header {
    /// With its quotes or brackets.
    pub include: String,
    pub types: Types,
    /// The types that the header itself declares.
    pub own_types: Vec<TypeId>,
    pub symbols: Vec<Symbol>,
    pub constants: Vec<Constant>,
    pub skipped_symbols: Vec<Skipped>,
    pub skipped_macros: Vec<Skipped>,
}

pub struct Types(pub BTreeMap<TypeId, Type>);

impl std::ops::Index<TypeId> for Types {
    type Output = Type;

    fn index(&self, id: TypeId) -> &Type {
        self.0.get(&id).unwrap_or(&Type::Void)
    }
}

impl Types {
    pub fn unqualified(&self, id: TypeId) -> TypeId {
        if let Type::Qualified(_, inner) = self[id] { self.unqualified(inner) } else { id }
    }

    /// The type behind any typedefs and qualifiers.
    pub fn resolve(&self, id: TypeId) -> TypeId {
        match self[id] {
            Type::Qualified(_, inner) | Type::Typedef(_, inner) => self.resolve(inner),
            _ => id,
        }
    }

    pub fn real(&self, id: TypeId) -> &Type {
        &self[self.resolve(id)]
    }

    /// The types that this one is written with.
    pub fn parts(&self, id: TypeId) -> Vec<TypeId> {
        match &self[id] {
            Type::Void | Type::Basic(..) | Type::Enum(_) | Type::Vector(..) => Vec::new(),
            Type::Pointer(inner)
            | Type::Qualified(_, inner)
            | Type::Array(inner, _)
            | Type::Typedef(_, inner) => vec![*inner],
            Type::Function(signature) => signature.all().collect(),
            Type::Record(record) => record.members.iter().map(|member| member.of_type).collect(),
        }
    }

    pub fn size(&self, id: TypeId) -> u64 {
        match self.real(id) {
            Type::Basic(_, basic) | Type::Enum(Enum { integer: basic, .. }) => basic.size(),
            Type::Pointer(_) => 8,
            Type::Array(element, lengths) => self.size(*element) * lengths.iter().product::<u64>(),
            Type::Vector(element, count) => self.size(*element) * count,
            Type::Record(record) => record.size.unwrap_or(0),
            _ => 0,
        }
    }

    /// The alignment that its parts call for, which for a packed struct is 1.
    pub fn natural_align(&self, id: TypeId) -> u64 {
        match self.real(id) {
            Type::Array(element, _) => self.natural_align(*element),
            Type::Record(record) => self.align_unless_packed(record).unwrap_or(1),
            // A complex number is aligned as each of its halves is.
            Type::Basic(_, Basic::Complex { size }) => size / 2,
            Type::Basic(name, basic) if name.starts_with("complex") => basic.size() / 2,
            _ => self.size(id).clamp(1, 16),
        }
    }

    /// DWARF does not mark a packed struct. Packing either shows in the offsets or does not matter.
    fn align_unless_packed(&self, record: &Record) -> Option<u64> {
        let align = record.members.iter().try_fold(1, |largest, member| {
            let align = self.natural_align(member.of_type);
            member.offset.unwrap_or(0).is_multiple_of(align).then_some(align.max(largest))
        })?;
        record.size.unwrap_or(0).is_multiple_of(align).then_some(align)
    }

    /// True if a value of this type is or holds one that passes `test`.
    pub fn holds(&self, id: TypeId, test: &impl Fn(TypeId) -> bool) -> bool {
        let id = self.resolve(id);
        let is_compound = matches!(self[id], Type::Array(..) | Type::Record(_));
        test(id) || (is_compound && self.parts(id).into_iter().any(|part| self.holds(part, test)))
    }

    pub fn is_packed(&self, id: TypeId) -> bool {
        matches!(self.real(id), Type::Record(record) if self.align_unless_packed(record).is_none())
    }

    /// True if the members' types alone give the layout. Unnamed bit-fields show only as gaps.
    pub fn is_plain(&self, id: TypeId, record: &Record) -> bool {
        let end = record.members.iter().try_fold(0u64, |end, member| {
            let start = if record.is_union { 0 } else { end };
            let offset = start.next_multiple_of(self.natural_align(member.of_type));
            (member.offset? == offset).then(|| end.max(offset + self.size(member.of_type)))
        });
        let size = end.map(|end| end.next_multiple_of(self.natural_align(id)));
        !self.is_packed(id) && !record.members.is_empty() && size == record.size
    }

    /// Why a function of this signature cannot be called, if it cannot.
    pub fn obstacle(&self, signature: &Signature) -> Option<String> {
        signature.all().find_map(|id| self.obstacle_to_passing(id))
    }

    fn obstacle_to_passing(&self, id: TypeId) -> Option<String> {
        let target = if let Type::Pointer(target) = self.real(id) { *target } else { id };
        if matches!(self.real(target), Type::Record(Record { tag: Some(tag), .. }) if tag.contains("__va_list"))
        {
            return Some("it takes a va_list: call its variadic twin".into());
        }
        // Integers stand in for bit-fields, which must then travel as integers do.
        let is_float = |id| matches!(self[id], Type::Basic(_, basic) if basic.is_float());
        let is_odd = |id| match &self[id] {
            Type::Basic(_, Basic::Exotic { .. }) | Type::Vector(..) => true,
            Type::Record(record) => {
                record.size.is_none_or(|size| size == 0)
                    || record.forced_align.is_some()
                    || self.is_packed(id)
                    || (!self.is_plain(id, record) && self.holds(id, &is_float))
            }
            _ => false,
        };
        self.holds(id, &is_odd).then(|| {
            let name = self.declare(id, "");
            format!("it passes `{name}` by value, and there is no rule here for how that travels")
        })
    }
}

impl Header {
    pub const HAS_PARAMETERS: &str = "it is a macro with parameters";
}

impl Basic {
    fn is_float(self) -> bool {
        matches!(self, Self::Float { .. } | Self::LongDouble | Self::Complex { .. })
    }

    pub fn size(self) -> u64 {
        match self {
            Self::Bool | Self::Char { .. } => 1,
            Self::LongDouble => 16,
            Self::Integer { size, .. } | Self::Float { size } => size,
            Self::Complex { size } | Self::Exotic { size } => size,
        }
    }
}

impl Signature {
    /// The parameters, then the result.
    pub fn all(&self) -> impl Iterator<Item = TypeId> {
        self.parameters.iter().copied().chain([self.result])
    }
}
