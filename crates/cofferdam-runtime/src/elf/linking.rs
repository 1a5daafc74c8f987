//! A file's imports and exports, and other facts from its symbols and sections.

use std::ops::Range;

use object::elf;
use object::read::elf::{Rela as _, SectionHeader as _, Sym as _};

use super::{LE, View};

type Symbol = elf::Sym64<LE>;

/// Each sanitizer's name, and the function that starts its run time.
const SANITIZERS: [(&str, &[u8]); 5] = [
    ("AddressSanitizer", b"__asan_init"),
    ("HWAddressSanitizer", b"__hwasan_init"),
    ("LeakSanitizer", b"__lsan_init"),
    ("MemorySanitizer", b"__msan_init"),
    ("ThreadSanitizer", b"__tsan_init"),
];

impl<'a> View<'a> {
    /// The unrelocated address of a function that the file exports.
    pub fn export(self, name: &str) -> Option<u64> {
        let is_it = |(other, symbol): &(&[u8], &Symbol)| {
            *other == name.as_bytes()
                && symbol.st_type() == elf::STT_FUNC
                && !symbol.is_undefined(LE)
        };
        self.symbols(elf::SHT_DYNSYM).find(is_it).map(|(_, symbol)| symbol.st_value(LE))
    }

    /// The functions and globals that the file cannot be loaded without.
    pub fn imports(self) -> impl Iterator<Item = &'a [u8]> {
        let is_needed = |symbol: &Symbol| {
            symbol.is_undefined(LE)
                && symbol.st_bind() == elf::STB_GLOBAL
                && symbol.st_type() != elf::STT_TLS
        };
        self.symbols(elf::SHT_DYNSYM).filter_map(move |(name, it)| is_needed(it).then_some(name))
    }

    /// The unrelocated addresses of the words in which the loader puts an import's address.
    pub fn slots_of(self, import: &str) -> Vec<u64> {
        let named = self.symbols(elf::SHT_DYNSYM).position(|(name, _)| name == import.as_bytes());
        let sections = self.sections().unwrap_or_default();
        let loaded = sections.iter().filter(|it| it.sh_flags(LE) & u64::from(elf::SHF_ALLOC) != 0);
        let relocations = loaded.filter_map(|it| it.rela(LE, self.bytes).ok()?).flat_map(|it| it.0);
        let slots = relocations.filter(|it| Some(it.r_sym(LE, false) as usize) == named);
        slots.map(|relocation| relocation.r_offset(LE)).collect()
    }

    /// The sanitizer that the file was built with, if any.
    pub fn sanitizer(self) -> Option<&'static str> {
        let symbols = self.symbols(elf::SHT_DYNSYM).filter(|(_, it)| it.st_bind() != elf::STB_WEAK);
        symbols.map(|(name, _)| name).find_map(|name| {
            SANITIZERS.iter().find(|(_, start)| *start == name).map(|(sanitizer, _)| *sanitizer)
        })
    }

    pub fn has_build_id(self) -> bool {
        let sections = self.sections().unwrap_or_default();
        sections.section_by_name(LE, b".note.gnu.build-id").is_some()
    }

    /// The parts of the file that are not debug information, which is often most of it.
    pub fn without_debug_information(self) -> Vec<Range<usize>> {
        let sections = self.sections().unwrap_or_default();
        let debug = sections.iter().filter(|section| {
            section.sh_flags(LE) & u64::from(elf::SHF_ALLOC) == 0
                && sections.section_name(LE, section).is_ok_and(|name| name.starts_with(b".debug_"))
        });
        let mut skipped: Vec<_> = debug.filter_map(|section| section.file_range(LE)).collect();
        skipped.sort_unstable();
        let (length, mut kept, mut next) = (self.bytes.len(), Vec::new(), 0);
        for (offset, size) in skipped {
            kept.push(next..(offset as usize).clamp(next, length));
            next = (offset.saturating_add(size) as usize).clamp(next, length);
        }
        kept.push(next..length);
        kept
    }

    /// The name and entry of every symbol in the table of type `kind`, in order.
    fn symbols(self, kind: u32) -> impl Iterator<Item = (&'a [u8], &'a Symbol)> {
        let table = self.sections().and_then(|all| all.symbols(LE, self.bytes, kind).ok());
        let table = table.unwrap_or_default();
        table.iter().map(move |it| (it.name(LE, table.strings()).unwrap_or_default(), it))
    }
}
