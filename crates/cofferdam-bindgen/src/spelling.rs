//! Types, written as C writes them.

use crate::model::{Basic, Signature, Type, TypeId, Types};

impl Basic {
    /// In words that both a compiler and `cofferdam_image_function` know.
    pub fn in_c(self) -> String {
        match self {
            Self::Bool => "bool".into(),
            Self::Char { .. } => "char".into(),
            Self::Float { size: 4 } => "float".into(),
            Self::Float { .. } => "double".into(),
            Self::LongDouble => "long double".into(),
            Self::Complex { size } => format!("{} _Complex", Self::part_of_complex(size).in_c()),
            Self::Integer { size: 16, .. } | Self::Exotic { .. } => "__int128".into(),
            Self::Integer { size, is_signed } => {
                format!("{}int{}_t", if is_signed { "" } else { "u" }, 8 * size)
            }
        }
    }

    pub fn part_of_complex(size: u64) -> Self {
        if size == 32 { Self::LongDouble } else { Self::Float { size: size / 2 } }
    }
}

impl Types {
    /// Declares `name`, which may be empty, to have this type.
    pub fn declare(&self, id: TypeId, name: &str) -> String {
        let before = |words: &str| format!("{words} {name}").trim_end().into();
        match &self[id] {
            Type::Void => before("void"),
            Type::Basic(words, _) | Type::Typedef(words, _) => before(words),
            Type::Enum(it) => before(&format!("enum {}", it.tag.as_deref().unwrap_or("{...}"))),
            Type::Record(record) => {
                let keyword = if record.is_union { "union" } else { "struct" };
                before(&format!("{keyword} {}", record.tag.as_deref().unwrap_or("{...}")))
            }
            Type::Qualified(word, inner) => match self[self.unqualified(*inner)] {
                Type::Pointer(_) => self.declare(*inner, &before(word)),
                Type::Array(..) => self.declare(*inner, name),
                _ => format!("{word} {}", self.declare(*inner, name)),
            },
            Type::Pointer(target) => match self[self.unqualified(*target)] {
                Type::Array(..) | Type::Function(_) => self.declare(*target, &format!("(*{name})")),
                _ => self.declare(*target, &format!("*{name}")),
            },
            Type::Array(element, lengths) => {
                let brackets = lengths.iter().map(|length| match length {
                    0 => "[]".into(),
                    _ => format!("[{length}]"),
                });
                self.declare(*element, &format!("{name}{}", brackets.collect::<String>()))
            }
            Type::Vector(element, _) => self.declare(
                *element,
                &before(&format!("__attribute__((vector_size({})))", self.size(id))),
            ),
            Type::Function(signature) => self.declare_function(signature, name, &[]),
        }
    }

    pub fn declare_function(
        &self,
        signature: &Signature,
        name: &str,
        parameter_names: &[Option<String>],
    ) -> String {
        let name_of = |index| parameter_names.get(index).and_then(Option::as_deref).unwrap_or("");
        let parameters = signature.parameters.iter().enumerate();
        let mut list: Vec<_> = parameters.map(|(n, &id)| self.declare(id, name_of(n))).collect();
        list.extend(signature.is_variadic.then(|| "...".into()));
        let list = if list.is_empty() { "void".into() } else { list.join(", ") };
        self.declare(signature.result, &format!("{name}({list})"))
    }
}
