//! The dynamic section.

use object::{elf, pod};

use super::{Dynamic, LE};

/// The entries that come before the terminator.
pub(super) fn entries(section: &[u8]) -> &[Dynamic] {
    let count = section.len() / size_of::<Dynamic>();
    let (all, _) = pod::slice_from_bytes::<Dynamic>(section, count).unwrap_or_default();
    all.split(|entry| entry.d_tag.get(LE) == elf::DT_NULL.into()).next().unwrap_or_default()
}

/// The value for `tag`. As in the dynamic loader, the last one wins.
pub(super) fn value(entries: &[Dynamic], tag: u32) -> Option<u64> {
    let entry = entries.iter().rfind(|entry| entry.d_tag.get(LE) == tag.into())?;
    Some(entry.d_val.get(LE))
}
