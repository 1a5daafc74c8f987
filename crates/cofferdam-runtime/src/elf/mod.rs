//! ELF files: checking them, reading them and making the one that hosts a library.
//!
//! Every file is untrusted. Whatever its bytes are, nothing here panics or reads out of bounds.
//! A `String` error gives cause and fix, and completes the sentence "cannot load PATH: ...".

mod check;
mod debug;
mod dynamic;
mod eh_frame;
mod executable;
mod foreign;
mod linking;
mod stub;
mod symbols;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod view;

use object::LittleEndian as LE;

pub(crate) use check::check_library;
pub(crate) use eh_frame::{UnwindEntry, function_extent, function_starts};
pub(crate) use executable::{Executable, Segment};
pub use stub::{ABSENT_START, ABSENT_STRIDE, Import, stub};
pub(crate) use symbols::function_symbol;
pub use view::View;

type Header = object::elf::FileHeader64<LE>;
type ProgramHeader = object::elf::ProgramHeader64<LE>;
type Dynamic = object::elf::Dyn64<LE>;

/// The smallest page size that files are laid out for.
const PAGE: u64 = 4096;
