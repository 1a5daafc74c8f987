//! The guest's `pthread_atfork` handlers, by which some random generators learn to reseed.
//!
//! To a guest, each new life is like the child of a `fork`. But its own `fork` cannot run the
//! handlers, since that also forgets the other threads, which live on. So the monitor reads the C
//! library's list, which it finds by having added an entry of its own.

use crate::memory::{GuestMemory, page_down};

/// The library handle of the monitor's entry.
pub const MARKER: u64 = 0xc0ff_e2da_a7f0_c0de;

/// The list is this near to any other variable of the C library's.
const REACH: u64 = 128 << 10;
const MAX_ENTRIES: u64 = 1 << 16;

/// An entry starts with the three handlers and the library handle. glibc 2.36 added a fifth word.
const ENTRY_SIZES: [u64; 2] = [40, 32];
type Entry = [u64; 4];

/// The entries in use, the room for them, and their address.
type Header = [u64; 3];

/// Where the C library's list is.
#[derive(Clone, Copy, Debug)]
pub(super) struct ForkHandlers {
    header: u64,
    entry_size: u64,
}

impl ForkHandlers {
    /// Looks for the list whose last entry has the marker. `near` is in the C library's data.
    pub fn find(memory: &impl GuestMemory, near: u64) -> Option<Self> {
        let pages = (page_down(near)..near.saturating_add(REACH)).step_by(4096);
        let words = pages.map_while(|page| memory.read_value::<[u64; 512]>(page).ok());
        let words = Vec::from_iter(words.flatten());
        let mut headers = (page_down(near)..).step_by(8).zip(words.windows(3));
        headers.find_map(|(header, words)| {
            let &[used @ 1..=MAX_ENTRIES, room, array] = words else { return None };
            let ends_with_marker = |size: &u64| {
                let last = memory.read_value::<Entry>(array.wrapping_add((used - 1) * size));
                used <= room && last == Ok([0, 0, 0, MARKER])
            };
            // With one entry, any size fits: the fifth word is then its serial number, or nothing.
            let has_serial = memory.read_value::<u64>(array.wrapping_add(32)) != Ok(0);
            let sizes = if used > 1 || has_serial { &ENTRY_SIZES[..] } else { &ENTRY_SIZES[1..] };
            Some(Self { header, entry_size: sizes.iter().copied().find(ends_with_marker)? })
        })
    }

    /// The functions that run for the child of a `fork`, in order.
    pub fn for_child(self, memory: &impl GuestMemory) -> Vec<u64> {
        let Self { header, entry_size } = self;
        let [used, _, array] = memory.read_value::<Header>(header).unwrap_or_default();
        let entry = |index| memory.read_value::<Entry>(array.wrapping_add(index * entry_size)).ok();
        let entries = Vec::from_iter((0..used.min(MAX_ENTRIES)).map_while(entry));
        let prepare = entries.iter().rev().map(|[prepare, ..]| prepare);
        let in_child = entries.iter().map(|[_, _, child, _]| child);
        prepare.chain(in_child).copied().filter(|&handler| handler != 0).collect()
    }
}
