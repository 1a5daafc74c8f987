//! What a domain's own translations were made from.
//!
//! A JIT mostly writes beside its old code and not over it. Comparing costs far less than
//! translating, so after a write the old code is compared, and only pages that differ are forgotten.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rustix::io::Errno;

use super::sys::code::CODE_BYTES;
use crate::memory::{MemoryManager, PAGE, Ranges, Rights, page_down, page_up};
use crate::report::Module;

/// Keeps the copies from taking more memory than the code may.
const MAX_PAGES: usize = CODE_BYTES / PAGE as usize;

#[derive(Default)]
pub(super) struct Sources {
    modules: Vec<Module>,
    /// For each page, the part that has been translated, and as much of that as could be run. Its
    /// last instruction may reach into the next page.
    copies: BTreeMap<u64, (Range<u64>, Vec<u8>)>,
}

impl Sources {
    pub fn add_module(&mut self, memory: &mut MemoryManager, module: &Module) -> Result<(), Errno> {
        if !is_among(module, &self.modules) {
            self.modules.push(module.clone());
        }
        memory.watch(module.range.clone())
    }

    /// Copies and watches bytes that have just been translated. No earlier copy may be in doubt.
    pub fn add_bytes(&mut self, memory: &mut MemoryManager, new: Range<u64>) -> Result<(), Errno> {
        let (range, bytes) =
            self.copies.entry(page_down(new.start)).or_insert((new.start..new.start, Vec::new()));
        if range.start <= new.start && new.end <= range.end {
            return Ok(());
        }
        *range = range.start.min(new.start)..range.end.max(new.end);
        *bytes = read_executable(memory, range.start, range.end);
        memory.watch(range.clone())
    }

    pub fn is_full(&self) -> bool {
        self.copies.len() >= MAX_PAGES
    }

    /// Takes out the pages that differ now, and the modules that are not among `modules`. The rest are
    /// watched again.
    pub fn take_changed(
        &mut self,
        memory: &mut MemoryManager,
        modules: &[Module],
    ) -> Result<Ranges, Errno> {
        let gone = self.modules.extract_if(.., |module| !is_among(module, modules));
        let (mut changed, mut kept) = (Ranges::default(), Ranges::default());
        gone.for_each(|module| changed.insert(module.range));
        for disturbed in memory.take_disturbed().all() {
            let near = self.copies.range(disturbed.start.saturating_sub(PAGE)..disturbed.end);
            let touched = near.filter(|(_, (range, _))| range.end > disturbed.start);
            for page in touched.map(|(&page, _)| page).collect::<Vec<_>>() {
                let (range, bytes) = &self.copies[&page];
                if read_executable(memory, range.start, range.end) == *bytes {
                    kept.insert(page..page_up(range.end));
                } else {
                    changed.insert(page..page + PAGE);
                    self.copies.remove(&page);
                }
            }
        }
        self.modules.iter().for_each(|module| kept.insert(module.range.clone()));
        kept.all().iter().try_for_each(|pages| memory.watch(pages.clone()))?;
        Ok(changed)
    }
}

/// As many of the bytes from `start` to `end` as the guest may run.
pub(super) fn read_executable(memory: &MemoryManager, start: u64, end: u64) -> Vec<u8> {
    let end = memory.table().first_without(start..end, Rights::EXEC).unwrap_or(end);
    let mut bytes = vec![0; (end - start) as usize];
    memory.read_code(start, &mut bytes).map(|()| bytes).unwrap_or_default()
}

pub(super) fn is_among(module: &Module, others: &[Module]) -> bool {
    others.iter().any(|other| {
        (&module.range, module.file_offset) == (&other.range, other.file_offset)
            && Arc::ptr_eq(&module.bytes, &other.bytes)
    })
}
