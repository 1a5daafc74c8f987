//! Macros and enumerators, as Rust constants.

use std::collections::HashSet;

use super::Writer;
use crate::Skipped;
use crate::model::{Basic, Constant, Enum, Header, Type};

impl Writer<'_> {
    pub(super) fn constants(&mut self, header: &Header) -> String {
        let (mut text, mut seen) = (String::new(), HashSet::new());
        for (id, each) in &header.types.0 {
            let Type::Enum(Enum { values, .. }) = each else { continue };
            let rust_type = match self.type_names.get(id) {
                Some(name) => name.clone(),
                None if !header.own_types.contains(id) => continue,
                None if values.iter().all(|(_, value)| i32::try_from(*value).is_ok()) => {
                    "i32".into()
                }
                None => self.stored(*id),
            };
            for (name, value) in values {
                seen.insert(name);
                text += &format!("pub const {}: {rust_type} = {value};\n", self.values.claim(name));
            }
        }
        // A header may repeat an enumerator as a macro, so that `#ifdef` can see it.
        for constant in header.constants.iter().filter(|it| !seen.contains(&it.name)) {
            match self.typed_value(constant) {
                Some((rust_type, value)) => {
                    let name = self.values.claim(&constant.name);
                    text += &format!("pub const {name}: {rust_type} = {value};\n");
                }
                None => {
                    let of_type = self.types.declare(self.types.unqualified(constant.of_type), "");
                    let reason = format!("Rust cannot write a constant `{of_type}`");
                    self.skipped.push(Skipped::new(&constant.name, reason));
                }
            }
        }
        text
    }

    fn typed_value(&self, Constant { of_type, bytes, .. }: &Constant) -> Option<(String, String)> {
        let bits = bytes.iter().rev().fold(0u128, |bits, &byte| bits << 8 | u128::from(byte));
        let value = match self.types.real(*of_type) {
            Type::Array(element, _) if self.types.size(*element) == 1 => {
                return Some(text(bytes.strip_suffix(&[0])?));
            }
            Type::Basic(_, of) | Type::Enum(Enum { integer: of, .. }) => number(*of, bits)?,
            Type::Pointer(target) => match self.types.real(*target) {
                Type::Function(_) => format!("Function::from_ptr(Ptr::at({bits:#x}))"),
                _ => format!("Ptr::at({bits:#x})"),
            },
            _ => return None,
        };
        Some((self.stored(*of_type), value))
    }
}

fn text(bytes: &[u8]) -> (String, String) {
    match str::from_utf8(bytes) {
        Ok(text) => ("&str".into(), format!("{text:?}")),
        Err(_) => ("&[u8]".into(), format!("b\"{}\"", bytes.escape_ascii())),
    }
}

fn number(of: Basic, bits: u128) -> Option<String> {
    Some(match of {
        Basic::Bool => (bits != 0).to_string(),
        Basic::Integer { size, is_signed: true } => {
            let unused = 128 - 8 * size;
            ((bits << unused) as i128 >> unused).to_string()
        }
        Basic::Integer { .. } | Basic::Char { .. } => bits.to_string(),
        Basic::Float { size: 4 } if f32::from_bits(bits as u32).is_finite() => {
            format!("{:?}", f32::from_bits(bits as u32))
        }
        Basic::Float { size: 8 } if f64::from_bits(bits as u64).is_finite() => {
            format!("{:?}", f64::from_bits(bits as u64))
        }
        Basic::Float { size } => format!("f{}::from_bits({bits:#x})", 8 * size),
        Basic::LongDouble | Basic::Complex { .. } | Basic::Exotic { .. } => return None,
    })
}
