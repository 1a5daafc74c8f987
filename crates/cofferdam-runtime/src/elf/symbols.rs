//! Naming the function at an address.

use object::elf;
use object::read::elf::Sym as _;

use super::LE;
use super::view::View;

/// How many names for one function are compared.
const MAX_ALIASES: usize = 16;

/// The mangled name and the start of the function that holds an unrelocated `address`.
///
/// A stripped file names only its exports, so the nearest symbol would often be the wrong one.
/// The address has to lie inside the symbol.
pub(crate) fn function_symbol(file: View<'_>, address: u64) -> Option<(&[u8], u64)> {
    let sections = file.sections()?;
    [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().find_map(|kind| {
        let table = sections.symbols(LE, file.bytes, kind).ok()?;
        let aliases = table.iter().filter(|symbol| {
            let offset = address.checked_sub(symbol.st_value(LE));
            offset.is_some_and(|offset| offset < symbol.st_size(LE))
                && matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC | elf::STT_NOTYPE)
                && !symbol.is_undefined(LE)
        });
        let named = aliases.take(MAX_ALIASES).filter_map(|symbol| {
            let versioned = symbol.name(LE, table.strings()).ok()?;
            let name = versioned.split(|&byte| byte == b'@').next()?;
            (!name.is_empty()).then_some((name, symbol.st_value(LE)))
        });
        // The plainest name is the one that people know: `free`, not `__libc_free` or `cfree`.
        named.min_by_key(|(name, _)| (name.starts_with(b"_"), name.len()))
    })
}
