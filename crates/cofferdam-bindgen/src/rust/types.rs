//! Which types are needed, what they are called, and how each is written in Rust.

use std::collections::{BTreeMap, BTreeSet};

use super::{MAX_ARGUMENTS, Writer};
use crate::model::{Basic, Enum, Header, Record, Signature, Type, TypeId, Types};
use crate::names::Scope;

/// The types that the header declares or uses, and that get an item of their own.
pub(super) fn name_all(header: &Header, scope: &mut Scope) -> BTreeMap<TypeId, String> {
    let (types, mut needed) = (&header.types, BTreeSet::new());
    let mut pending = header.own_types.clone();
    pending.extend(header.symbols.iter().map(|symbol| symbol.of_type));
    pending.extend(header.constants.iter().map(|constant| constant.of_type));
    while let Some(id) = pending.pop() {
        if needed.insert(id) && builtin(&types[id]).is_none() {
            pending.extend(types.parts(id));
        }
    }

    // A typedef comes first, and gives its name to a type that has the same one, or none.
    let mut names = BTreeMap::new();
    for &id in needed.iter().filter(|&&id| builtin(&types[id]).is_none()) {
        let Type::Typedef(name, target) = &types[id] else { continue };
        let (claimed, target) = (scope.claim(name), types.unqualified(*target));
        if tag(&types[target]).is_some_and(|tag| tag.is_none_or(|tag| tag == name)) {
            names.entry(target).or_insert_with(|| claimed.clone());
        }
        names.insert(id, claimed);
    }
    for &id in &needed {
        if let Some(Some(tag)) = tag(&types[id]) {
            names.entry(id).or_insert_with(|| scope.claim(tag));
        }
    }
    for (id, name) in names.clone() {
        name_members(types, id, &name, scope, &mut names);
    }
    for &id in needed.iter().filter(|&&id| matches!(types[id], Type::Record(_))) {
        names.entry(id).or_insert_with(|| scope.claim("anonymous"));
    }
    names
}

/// A struct or union with no name is called after the member that has it as its type.
fn name_members(
    types: &Types,
    id: TypeId,
    name: &str,
    scope: &mut Scope,
    names: &mut BTreeMap<TypeId, String>,
) {
    let Type::Record(record) = &types[id] else { return };
    for member in &record.members {
        let inner = types.unqualified(member.of_type);
        if matches!(types[inner], Type::Record(_)) && !names.contains_key(&inner) {
            let name = format!("{name}_{}", member.name.as_deref().unwrap_or("anonymous"));
            names.insert(inner, scope.claim(&name));
            name_members(types, inner, &name, scope, names);
        }
    }
}

/// `None` for a type that cannot have one.
fn tag(of: &Type) -> Option<Option<&String>> {
    match of {
        Type::Record(Record { tag, .. }) | Type::Enum(Enum { tag, .. }) => Some(tag.as_ref()),
        _ => None,
    }
}

/// The standard typedefs that Rust has its own names for.
fn builtin(of: &Type) -> Option<String> {
    let Type::Typedef(name, _) = of else { return None };
    match name.strip_suffix("_t")? {
        "size" | "uintptr" => Some("usize".into()),
        "ssize" | "intptr" | "ptrdiff" => Some("isize".into()),
        name => {
            let (sign, bits) = name.split_once("int")?;
            let sign = [("", 'i'), ("u", 'u')].into_iter().find(|it| it.0 == sign)?.1;
            ["8", "16", "32", "64"].contains(&bits).then(|| format!("{sign}{bits}"))
        }
    }
}

pub(super) fn basic(of: Basic) -> String {
    match of {
        Basic::Bool => "bool".into(),
        // `copy_in_c_string` and `read_c_string` use `u8` for characters.
        Basic::Char { .. } => "u8".into(),
        Basic::Integer { size, is_signed } => {
            format!("{}{}", if is_signed { 'i' } else { 'u' }, 8 * size)
        }
        Basic::Float { size } => format!("f{}", 8 * size),
        Basic::LongDouble => "cofferdam::LongDouble".into(),
        Basic::Complex { size } => {
            format!("cofferdam::Complex<{}>", basic(Basic::part_of_complex(size)))
        }
        Basic::Exotic { .. } => unreachable!("it is written as an array"),
    }
}

impl Writer<'_> {
    /// The type as it is in memory.
    pub(super) fn stored(&self, id: TypeId) -> String {
        let named = || self.type_names.get(&id).cloned();
        builtin(&self.types[id]).or_else(named).unwrap_or_else(|| self.spelled_out(id))
    }

    pub(super) fn spelled_out(&self, id: TypeId) -> String {
        match &self.types[id] {
            Type::Void | Type::Record(_) => "c_void".into(),
            Type::Basic(_, Basic::Exotic { .. }) | Type::Vector(..) => {
                let align = self.types.natural_align(id);
                format!("[u{}; {}]", 8 * align, self.types.size(id) / align)
            }
            Type::Basic(_, of) | Type::Enum(Enum { integer: of, .. }) => basic(*of),
            Type::Qualified(_, inner) | Type::Typedef(_, inner) => self.stored(*inner),
            Type::Pointer(target) => match self.types.real(*target) {
                Type::Function(_) => format!("Function<{}>", self.stored(*target)),
                _ => format!("Ptr<{}>", self.stored(*target)),
            },
            Type::Array(element, lengths) => {
                let wrap = |inner, length| format!("[{inner}; {length}]");
                lengths.iter().rev().fold(self.stored(*element), wrap)
            }
            // A pointer to such a function can be passed on, but not called or made.
            Type::Function(signature) if self.obstacle(signature).is_some() => "c_void".into(),
            Type::Function(signature) => self.signature(signature),
        }
    }

    /// The type as an argument or a result.
    pub(super) fn passed(&self, id: TypeId) -> String {
        match self.types.real(id) {
            Type::Void => "()".into(),
            Type::Basic(_, Basic::Char { .. }) => "core::ffi::c_char".into(),
            _ => self.stored(id),
        }
    }

    /// Only the fixed part of one that is variadic.
    pub(super) fn signature(&self, signature: &Signature) -> String {
        let parameters: Vec<_> = signature.parameters.iter().map(|&id| self.passed(id)).collect();
        let whole = format!("fn({}) -> {}", parameters.join(", "), self.passed(signature.result));
        whole.strip_suffix(" -> ()").unwrap_or(&whole).into()
    }

    pub(super) fn obstacle(&self, signature: &Signature) -> Option<String> {
        let is_long = signature.parameters.len() > MAX_ARGUMENTS;
        let too_long =
            || format!("it has over {MAX_ARGUMENTS} parameters: use `cofferdam::dynamic`");
        self.types.obstacle(signature).or_else(|| is_long.then(too_long))
    }
}
