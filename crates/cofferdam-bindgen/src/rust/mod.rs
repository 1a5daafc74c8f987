//! Wrappers in Rust.

mod constants;
mod records;
mod types;

use std::collections::{BTreeMap, BTreeSet};

use crate::Skipped;
use crate::model::{Header, Signature, Symbol, Type, TypeId, Types};
use crate::names::Scope;

/// What `cofferdam::Signature` allows.
const MAX_ARGUMENTS: usize = 20;

const KEYWORDS: &str = "_ abstract as async await become box break const continue crate do dyn else \
    enum extern false final fn for gen if impl in let loop macro match mod move mut override priv \
    pub ref return Self self static struct super trait true try type typeof unsafe unsized use \
    virtual where while yield";

/// Type names that the generated code, or a macro that it uses, already needs.
const OUR_TYPES: &str = "bool str f32 f64 i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize c_void \
    cofferdam core std Default Domain Function Library More Promoted Ptr Result";
const OUR_VALUES: &str = "Ok Some None bytes code cursor domain f fixed function image index known \
    more name policy provenance";
const OUR_METHODS: &str = "open open_with from_image image spawn find clone NAME COUNT";

struct Writer<'a> {
    types: &'a Types,
    type_names: BTreeMap<TypeId, String>,
    /// A parameter cannot have a constant's name.
    values: Scope,
    skipped: Vec<Skipped>,
}

pub fn write(header: &Header, library: &str) -> (String, Vec<Skipped>) {
    let mut writer = Writer {
        types: &header.types,
        type_names: types::name_all(header, &mut Scope::new(&[KEYWORDS, OUR_TYPES])),
        values: Scope::new(&[KEYWORDS, OUR_VALUES]),
        skipped: header.skipped_symbols.clone(),
    };
    let parts = [
        "use core::ffi::c_void;\n\nuse cofferdam::{Domain, Function, Ptr, Result};\n".into(),
        writer.constants(header),
        writer.type_items(),
        include_str!("library.rs.in").into(),
        writer.methods(&header.symbols, library),
    ];
    let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    let skipped = [writer.skipped, header.skipped_macros.clone()].concat();

    let mut code = format!("// Written by `cofferdam bindgen` from {}.\n", header.include);
    code.extend(skipped.iter().map(|each| format!("// Skipped {each}.\n")));
    code += "\n#[allow(unused_imports)]\npub use self::generated::*;\n\n#[rustfmt::skip]\n";
    code += "#[allow(missing_docs, nonstandard_style, unused, clippy::all, clippy::pedantic)]\n";
    (format!("{code}mod generated {{\n{}}}\n", indented(&parts.join("\n"))), skipped)
}

fn indented(text: &str) -> String {
    text.lines()
        .map(|line| format!("{}{line}\n", if line.is_empty() { "" } else { "    " }))
        .collect()
}

impl Writer<'_> {
    fn type_items(&mut self) -> String {
        let (types, mut aliases, mut records) = (self.types, String::new(), Vec::new());
        for (id, name) in self.type_names.clone() {
            match &types[id] {
                Type::Record(record) => records.push(self.record(id, record)),
                _ if self.spelled_out(id) == name => {}
                _ => aliases += &format!("pub type {name} = {};\n", self.spelled_out(id)),
            }
        }
        records.insert(0, aliases);
        records.join("\n")
    }

    fn methods(&mut self, symbols: &[Symbol], library: &str) -> String {
        let (mut scope, mut methods) = (Scope::new(&[KEYWORDS, OUR_METHODS]), Vec::new());
        let mut fixed_counts = BTreeSet::new();
        for symbol in symbols {
            let Type::Function(signature) = self.types.real(symbol.of_type) else {
                methods.push(self.variable(symbol, &scope.claim(&symbol.name)));
                continue;
            };
            if let Some(reason) = self.obstacle(signature) {
                self.skipped.push(Skipped::new(&symbol.name, reason));
                continue;
            }
            fixed_counts.extend(signature.is_variadic.then_some(signature.parameters.len()));
            methods.push(self.function(
                symbol,
                signature,
                &scope.claim(&symbol.name),
                methods.len(),
            ));
        }
        let count = methods.len();
        methods.insert(
            0,
            format!("pub const NAME: &str = {library:?};\nconst COUNT: usize = {count};\n"),
        );
        format!(
            "impl Library {{\n{}}}\n{}",
            indented(&methods.join("\n")),
            variadics(&fixed_counts)
        )
    }

    fn function(&self, symbol: &Symbol, signature: &Signature, name: &str, index: usize) -> String {
        let names = self.values.parameters(signature.parameters.len(), &symbol.parameter_names);
        let typed = names.iter().zip(&signature.parameters);
        let mut list: String =
            typed.map(|(name, &id)| format!(", {name}: {}", self.passed(id))).collect();
        let arguments =
            format!("({}{})", names.join(", "), if names.len() == 1 { "," } else { "" });
        let (whole, link_name) = (self.signature(signature), &symbol.link_name);
        let call = if signature.is_variadic {
            list += &format!(", more: impl More<{whole}>");
            format!("more.call(domain, self.find({index}, {link_name:?})?, {arguments})")
        } else {
            format!("domain.call(&self.find::<{whole}>({index}, {link_name:?})?, {arguments})")
        };
        let in_c = self.types.declare_function(signature, &symbol.name, &symbol.parameter_names);
        let result = self.passed(signature.result);
        format!(
            "/// `{in_c}`\n#[inline]\n\
             pub fn {name}(&self, domain: &mut Domain{list}) -> Result<{result}> {{\n    {call}\n}}\n"
        )
    }

    fn variable(&self, symbol: &Symbol, name: &str) -> String {
        let target = match self.types.real(symbol.of_type) {
            Type::Array(element, lengths) if lengths[..] == [0] => self.stored(*element),
            _ => self.stored(symbol.of_type),
        };
        let (in_c, link_name) =
            (self.types.declare(symbol.of_type, &symbol.name), &symbol.link_name);
        format!(
            "/// The address of `{in_c}`\n\
             pub fn {name}(&self, domain: &mut Domain) -> Result<Ptr<{target}>> {{\n    \
             domain.variable({link_name:?})\n}}\n"
        )
    }
}

/// What functions with these numbers of fixed parameters need in order to take more.
fn variadics(fixed_counts: &BTreeSet<usize>) -> String {
    let names =
        |letter, count| (0..count).map(|n| format!("_{letter}{n}")).collect::<Vec<_>>().join(" ");
    let uses = fixed_counts.iter().map(|&count| {
        format!("more!([{}] up to [{}]);\n", names('F', count), names('M', MAX_ARGUMENTS - count))
    });
    match uses.collect::<String>() {
        uses if uses.is_empty() => uses,
        uses => format!("\n{}\n{uses}", include_str!("variadic.rs.in")),
    }
}
