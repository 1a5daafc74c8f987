//! Writes typed wrappers from a C header, for calling its library in a Cofferdam domain.
//!
//! In `build.rs`:
//!
//! ```no_run
//! cofferdam_bindgen::Bindgen::new("zlib.h", "libz.so.1").write_for_cargo("zlib.rs")?;
//! # Ok::<(), cofferdam_bindgen::Error>(())
//! ```
//!
//! There is no C parser here, and no need for libclang. The C compiler is asked about each name in
//! the header, and its answers are read from the debugging information that it writes. So types,
//! layouts and values are exactly those that a C program would get.

mod c;
mod compiler;
mod dwarf;
mod model;
mod names;
mod outline;
mod probe;
mod rust;
mod spelling;

use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use self::compiler::Compiler;
use self::outline::Outline;

/// A header, and the library that it describes.
#[derive(Clone, Debug)]
#[must_use]
pub struct Bindgen {
    header: PathBuf,
    library: String,
    flags: Vec<OsString>,
}

/// What to write wrappers in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Language {
    /// Items for a module, on the `cofferdam` crate.
    Rust,
    /// A header, on `cofferdam.h`.
    C,
}

/// The wrappers for a header.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Bindings {
    /// The source text.
    pub code: String,
    /// What the header has and the text has not.
    pub skipped: Vec<Skipped>,
    /// Every header that was read.
    pub inputs: Vec<PathBuf>,
}

/// Something that has no wrapper.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Skipped {
    /// The item's name in C.
    pub name: String,
    /// Why the item has no wrapper.
    pub reason: String,
}

impl Bindgen {
    /// `header` is a file, or a name as in `#include <...>`. `library` is a name or a path, as
    /// `Image::open` takes it.
    pub fn new(header: impl Into<PathBuf>, library: impl Into<String>) -> Self {
        Self { header: header.into(), library: library.into(), flags: Vec::new() }
    }

    /// Adds flags for the C compiler, such as `-I` and `-D`. The compiler is `$CC`, or else `cc`.
    pub fn compiler_flags(mut self, flags: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.flags.extend(flags.into_iter().map(Into::into));
        self
    }

    /// Reads the header, and writes the wrappers. Fails if there is nothing to wrap.
    pub fn generate(&self, language: Language) -> Result<Bindings, Error> {
        if self.library.is_empty() || self.library.contains(char::is_control) {
            return Err(Error::new("name the library as it is opened, such as libz.so.1"));
        }
        let compiler = Compiler::new(&self.header, &self.flags)?;
        let outline = Outline::of(&compiler.preprocess()?);
        let header = probe::ask(&compiler, &outline)?;
        let (code, skipped) = match language {
            Language::Rust => rust::write(&header, &self.library),
            Language::C => c::write(&header, &self.library),
        };
        let is_skipped = |name: &str| skipped.iter().any(|each| each.name == name);
        if header.symbols.iter().all(|symbol| is_skipped(&symbol.name)) {
            return Err(nothing_to_wrap(&header.include, &outline, &skipped));
        }
        Ok(Bindings { code, skipped, inputs: outline.files })
    }

    /// For `build.rs`: writes Rust to `name` in `OUT_DIR`, and has Cargo watch the headers.
    ///
    /// Then `include!(concat!(env!("OUT_DIR"), "/NAME"))` it in a module of its own.
    pub fn write_for_cargo(&self, name: impl AsRef<Path>) -> Result<Bindings, Error> {
        let directory = std::env::var_os("OUT_DIR");
        let directory = directory.ok_or_else(|| Error::new("OUT_DIR is set only in build.rs"))?;
        let (bindings, path) = (self.generate(Language::Rust)?, Path::new(&directory).join(name));
        std::fs::write(&path, &bindings.code)
            .map_err(|cause| Error::new(format!("cannot write {}: {cause}", path.display())))?;
        for variable in compiler::variables() {
            println!("cargo::rerun-if-env-changed={variable}");
        }
        for input in bindings.inputs.iter().filter_map(|input| input.to_str()) {
            println!("cargo::rerun-if-changed={}", input.replace('\n', "?"));
        }
        Ok(bindings)
    }
}

fn nothing_to_wrap(include: &str, outline: &Outline, skipped: &[Skipped]) -> Error {
    const MOST_LISTED: usize = 20;
    let mut message = format!(
        "{include} has no function or variable that can be wrapped: name the library's own header, \
         or give the -D flags that turn its declarations on"
    );
    if !outline.foreign_includes.is_empty() {
        let names = outline.foreign_includes.join(", ");
        message += &format!("\nThese are the system's, and are wrapped only if named: {names}");
    }
    message.extend(skipped.iter().take(MOST_LISTED).map(|each| format!("\nSkipped {each}")));
    Error::new(message)
}

impl Skipped {
    fn new(name: &str, reason: impl Into<String>) -> Self {
        Self { name: name.into(), reason: reason.into() }
    }
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.reason)
    }
}

/// Why a header could not be read.
pub struct Error(String);

impl Error {
    fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The same as `Display`, because a failing `build.rs` prints this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
