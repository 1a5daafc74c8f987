//! Translating ahead of the first call.

use rustc_hash::FxHashSet;

use super::file_cache::FileCache;
use super::piece::{code_of, function_around, module_at};
use crate::engine::Roots;
use crate::report::Module;
use crate::{Result, elf};

/// Has `entry` translate the roots, the cases of their jump tables, and in turn all that waiting
/// branches lead to. Stops when `entry` finds the cache full.
pub(super) fn translate_ahead(
    roots: &Roots,
    modules: &[Module],
    cache: &FileCache,
    entry: impl Fn(&Module, u32) -> Result<Option<u32>>,
) -> Result<()> {
    let mut wanted: Vec<u32> = match roots {
        Roots::Functions(addresses) => addresses.iter().map(|&address| address as u32).collect(),
        Roots::File { bias } => {
            let first = modules.iter().find(|module| module.range.start >= *bias);
            let parts =
                modules.iter().filter(|it| first.is_some_and(|first| first.path == it.path));
            parts.flat_map(functions_of).collect()
        }
    };
    let (mut seen, mut swept) = (FxHashSet::default(), FxHashSet::default());
    loop {
        wanted.retain(|&address| seen.insert(address));
        if wanted.is_empty() {
            return Ok(());
        }
        for address in wanted {
            let Some(module) = module_at(modules, address) else { continue };
            let function = function_around(module, address);
            let is_new = swept.insert(function.start);
            let cases = if is_new { code_of(module).cases(function) } else { Vec::new() };
            let cases = cases.into_iter().filter(|&case| !cache.has_block(module, case));
            for address in std::iter::once(address).chain(cases) {
                if entry(module, address)?.is_none() {
                    return Ok(());
                }
            }
        }
        wanted = cache.awaited();
        wanted.sort_unstable();
    }
}

/// The start of a mapping, and of each function in it that the unwind tables know.
fn functions_of(module: &Module) -> impl Iterator<Item = u32> {
    let offsets = module.file_offset..module.file_offset + (module.range.end - module.range.start);
    let starts = elf::function_starts((*module.bytes).as_ref()).unwrap_or_default();
    let inside = starts.into_iter().filter(move |start| offsets.contains(start));
    let addresses = inside.map(|start| start - module.file_offset + module.range.start);
    std::iter::once(module.range.start).chain(addresses).map(|address| address as u32)
}
