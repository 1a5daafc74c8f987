//! How a value of each type crosses `cofferdam.h`.

use crate::model::{Basic, Enum, Record, Signature, Type, TypeId, Types};

/// A member of `cofferdam_value`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Void,
    Int,
    Uint,
    Float,
    Pointer,
    Bytes,
}

pub(super) struct Crossing {
    pub kind: Kind,
    /// The C type with which a wrapper declares the value.
    pub c_type: String,
}

impl Crossing {
    pub fn of(types: &Types, id: TypeId) -> Self {
        let kind = match types.real(id) {
            Type::Basic(_, basic) | Type::Enum(Enum { integer: basic, .. }) => match *basic {
                Basic::Complex { .. } => Kind::Bytes,
                _ if basic.size() > 8 => Kind::Bytes,
                Basic::Float { .. } => Kind::Float,
                Basic::Char { is_signed: true } | Basic::Integer { is_signed: true, .. } => {
                    Kind::Int
                }
                _ => Kind::Uint,
            },
            Type::Void => Kind::Void,
            Type::Record(_) => Kind::Bytes,
            _ => Kind::Pointer,
        };
        let c_type = match kind {
            Kind::Pointer => "cofferdam_ptr".into(),
            _ => types.declare(types.unqualified(id), ""),
        };
        Self { kind, c_type }
    }

    /// The `cofferdam_value` of a variable.
    pub fn wrap(&self, variable: &str) -> String {
        match self.kind {
            Kind::Void => "cofferdam_null()".into(),
            Kind::Int => format!("cofferdam_int({variable})"),
            Kind::Uint => format!("cofferdam_uint({variable})"),
            Kind::Float => format!("cofferdam_float({variable})"),
            Kind::Pointer => format!("cofferdam_pointer({variable})"),
            Kind::Bytes => format!("cofferdam_bytes(&{variable}, sizeof {variable})"),
        }
    }

    /// A statement that copies a `cofferdam_value` to a variable.
    pub fn unwrap(&self, value: &str, variable: &str) -> String {
        let member = match self.kind {
            Kind::Void | Kind::Uint => "u",
            Kind::Int => "i",
            Kind::Float => "f",
            Kind::Pointer => return format!("{variable} = {value}.ptr;"),
            Kind::Bytes => {
                return format!("memcpy(&{variable}, {value}.bytes.data, sizeof {variable});");
            }
        };
        format!("{variable} = ({}){value}.{member};", self.c_type)
    }
}

/// The signature, in the syntax of `cofferdam_image_function`, without any `...`.
pub(super) fn signature(types: &Types, signature: &Signature) -> String {
    let parameters: Vec<_> = signature.parameters.iter().map(|&id| plain(types, id, "")).collect();
    format!("\"{} ({})\"", plain(types, signature.result, ""), parameters.join(", "))
}

fn plain(types: &Types, id: TypeId, name: &str) -> String {
    let words = match types.real(id) {
        Type::Basic(_, basic) | Type::Enum(Enum { integer: basic, .. }) => basic.in_c(),
        Type::Array(element, lengths) => {
            let count = lengths.iter().product::<u64>();
            return plain(types, *element, &format!("{name}[{count}]"));
        }
        Type::Record(record) => {
            let keyword = if record.is_union { "union" } else { "struct" };
            format!("{keyword} {{ {}}}", fields(types, id, record))
        }
        Type::Pointer(_) => "void *".into(),
        _ => "void".into(),
    };
    format!("{words} {name}").trim_end().into()
}

fn fields(types: &Types, id: TypeId, record: &Record) -> String {
    if !types.is_plain(id, record) {
        let size = types.natural_align(id);
        let unit = Basic::Integer { size, is_signed: false }.in_c();
        return format!("{unit} m[{}]; ", types.size(id) / size);
    }
    record.members.iter().map(|member| plain(types, member.of_type, "m") + "; ").collect()
}
