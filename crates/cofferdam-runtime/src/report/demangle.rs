//! Turning a symbol into the name that its author wrote.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};

/// The longest name, mangled or not. Back-references let a short symbol expand without end.
const MAX_NAME_SIZE: usize = 4096;
/// The C++ parser backtracks, so its time is exponential in the depth of a malformed name, and its
/// default limit allows a hang. About two real names in a thousand are deeper than this.
const MAX_PARSE_DEPTH: u32 = 32;

/// The name of a Rust, C++ or C function, without hash, parameters or return type. A symbol that
/// cannot be demangled stays as it is.
pub(super) fn demangle(symbol: &[u8]) -> String {
    let symbol = String::from_utf8_lossy(&symbol[..symbol.len().min(MAX_NAME_SIZE)]);
    rust(&symbol).or_else(|| cpp(&symbol)).unwrap_or_else(|| symbol.into_owned())
}

fn rust(symbol: &str) -> Option<String> {
    // The demangler would also take a C function called `ZN1aE` or `RC1a`.
    let name = rustc_demangle::try_demangle(symbol).ok().filter(|_| symbol.starts_with('_'))?;
    let mut out = Bounded::default();
    write!(out, "{name:#}").ok().map(|()| out.0)
}

fn cpp(symbol: &str) -> Option<String> {
    let limit = ParseOptions::default().recursion_limit(MAX_PARSE_DEPTH);
    // Without the prefix, a C function called `f` would parse as the type `float`.
    let name = symbol.starts_with("_Z").then(|| Symbol::new_with_options(symbol, &limit))?.ok()?;
    let options = DemangleOptions::new().no_params().no_return_type();
    let mut out = Bounded::default();
    name.structured_demangle(&mut out, &options).ok().map(|()| out.0)
}

#[derive(Default)]
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_NAME_SIZE {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
