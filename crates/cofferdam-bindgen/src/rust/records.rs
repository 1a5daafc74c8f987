//! Structs and unions, as Cofferdam's macros declare them. Every offset and size is the compiler's.

use super::{KEYWORDS, Writer};
use crate::Skipped;
use crate::model::{Member, Record, Type, TypeId};
use crate::names::Scope;

struct Field {
    name: String,
    rust_type: String,
    zero: String,
}

impl Field {
    fn array(name: String, element_size: u64, length: u64) -> Self {
        let rust_type = format!("[u{}; {length}]", 8 * element_size);
        Self { name, rust_type, zero: format!("[0; {length}]") }
    }
}

impl Writer<'_> {
    pub(super) fn record(&mut self, id: TypeId, record: &Record) -> String {
        let name = self.type_names[&id].clone();
        let Some(size) = record.size else {
            return format!("/// Opaque: it is only ever behind a `Ptr`.\npub enum {name} {{}}\n");
        };
        let mut notes = String::new();
        let fields = if record.is_union {
            notes += "    /// A union. Cast a `Ptr` to it, to reach one of these:\n";
            for Member { name, of_type, .. } in &record.members {
                let (name, of_type) = (name.as_deref().unwrap_or("_"), self.stored(*of_type));
                notes += &format!("    /// - `{name}: {of_type}`\n");
            }
            let align = self.types.natural_align(id);
            vec![Field::array("storage".into(), align, size / align)]
        } else {
            self.fields(id, record, &name)
        };
        let list = |line: fn(&Field) -> String| fields.iter().map(line).collect::<String>();
        let (keyword, declared) = match record.is_union && self.types.is_plain(id, record) {
            true => ("union", self.members(record)),
            false => ("struct", list(|it| format!("        pub {}: {},\n", it.name, it.rust_type))),
        };
        let zeroed = list(|it| format!("            {}: {},\n", it.name, it.zero));
        format!(
            "cofferdam::c_{keyword}! {{\n{notes}    #[derive(Debug)]\n    pub {keyword} {name} {{\n{declared}    }}\n}}\n\n\
             impl Default for {name} {{\n    fn default() -> Self {{\n        Self {{\n{zeroed}        }}\n    }}\n}}\n\n\
             const _: () = assert!(cofferdam::c_size_of::<{name}>() == {size});\n"
        )
    }

    fn members(&self, union: &Record) -> String {
        let mut scope = Scope::new(&[KEYWORDS]);
        let line = |Member { name, of_type, .. }: &Member| {
            let name = scope.claim(name.as_deref().unwrap_or("anonymous"));
            format!("        {name}: {},\n", self.stored(*of_type))
        };
        union.members.iter().map(line).collect()
    }

    /// Bytes stand in for bit-fields, for unusual padding, and for each field of a packed struct.
    fn fields(&mut self, id: TypeId, record: &Record, record_name: &str) -> Vec<Field> {
        let (types, mut scope) = (self.types, Scope::new(&[KEYWORDS]));
        let (mut fields, mut end, mut align) = (Vec::new(), 0u64, 1);
        let mut bits = Vec::new();
        let past_the_last = Member { name: None, of_type: id, offset: record.size };
        for member in record.members.iter().chain([&past_the_last]) {
            let Some(offset) = member.offset else {
                bits.push(member.name.as_deref().unwrap_or("_"));
                continue;
            };
            let own_align =
                if types.is_packed(id) { 1 } else { self.types.natural_align(member.of_type) };
            if offset > end.next_multiple_of(own_align) || !bits.is_empty() {
                let name = scope.claim(&format!("bytes_at_{end}"));
                for bit_field in bits.drain(..) {
                    let reason = format!("it is a bit-field, and lies in `{name}`");
                    self.skipped.push(Skipped::new(&format!("{record_name}.{bit_field}"), reason));
                }
                fields.push(Field::array(name, 1, offset.saturating_sub(end)));
            }
            if member.of_type == id {
                break;
            }
            let (of_type, size) = (member.of_type, types.size(member.of_type));
            let name = scope.claim(member.name.as_deref().unwrap_or("anonymous"));
            fields.push(match types.is_packed(id) {
                true => Field::array(name, 1, size),
                false => Field { name, rust_type: self.stored(of_type), zero: self.zero(of_type) },
            });
            (end, align) = (offset + size, align.max(own_align));
        }
        if align < self.types.natural_align(id) || fields.is_empty() {
            fields
                .insert(0, Field::array(scope.claim("alignment"), self.types.natural_align(id), 0));
        }
        fields
    }

    /// Rust has no `Default` for long arrays.
    fn zero(&self, id: TypeId) -> String {
        match self.types.real(id) {
            Type::Array(element, lengths) => {
                let wrap = |inner, length| format!("[{inner}; {length}]");
                lengths.iter().rev().fold(self.zero(*element), wrap)
            }
            _ => "Default::default()".into(),
        }
    }
}
