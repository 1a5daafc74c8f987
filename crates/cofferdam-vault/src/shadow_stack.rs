//! A second copy of a thread's return addresses, where a stray write cannot change it.

use super::{Technique, Vault, VaultBuilder};
use crate::{Error, ErrorKind, Result};

/// The cipher pays for every byte at each call, so the vault starts small.
const FIRST_BYTES: usize = 16 * size_of::<Entry>();
const MAX_BYTES: usize = 1 << 30;

/// A function, its return address and its stack pointer. The vault's first entry holds the depth.
type Entry = [usize; 3];

/// One thread's return addresses, in an integrity-only vault.
///
/// The hooks of a C program that is built with `-finstrument-functions` call this.
#[derive(Debug)]
pub struct ShadowStack {
    builder: VaultBuilder,
    vault: Vault,
}

impl ShadowStack {
    /// An empty shadow stack, which grows as needed.
    pub fn new(technique: Technique) -> Result<Self> {
        let builder = Vault::builder("shadow stack").technique(technique).integrity_only();
        let builder = builder.prefer_keys();
        Ok(Self { vault: builder.bytes(FIRST_BYTES)?, builder })
    }

    /// Records that `function` has been called. `stack` is any address at a fixed distance from its
    /// frame. It identifies calls that a `longjmp` has abandoned, so that they can be dropped.
    #[inline]
    pub fn enter(&mut self, function: usize, return_address: usize, stack: usize) -> Result<()> {
        let push = |bytes: &mut [u8]| {
            let (depth, entries) = split(bytes);
            *entries.get_mut(*depth)? = [function, return_address, stack];
            *depth += 1;
            Some(())
        };
        while self.vault.write(push)?.is_none() {
            self.make_room()?;
        }
        Ok(())
    }

    /// Checks that `function` is about to return to where a call of it came from.
    #[inline]
    pub fn leave(&mut self, function: usize, return_address: usize) -> Result<()> {
        let popped = self.vault.write(|bytes| {
            let (depth, entries) = split(bytes);
            let is_it = |entry: &Entry| entry[0] == function && entry[1] == return_address;
            entries[..*depth].iter().rposition(is_it).map(|index| *depth = index)
        })?;
        popped.ok_or_else(|| {
            let message = format!(
                "the return address of the function at {function:#x} was changed to {return_address:#x}"
            );
            Error::new(ErrorKind::Tampered, message)
        })
    }

    /// The technique that protects the shadow stack.
    pub fn technique(&self) -> Technique {
        self.vault.technique()
    }

    /// The shadow stack's address, until it next grows.
    pub fn as_ptr(&self) -> *const u8 {
        self.vault.as_ptr().cast()
    }

    #[cold]
    fn make_room(&mut self) -> Result<()> {
        if self.vault.write(drop_repeats)? {
            return Ok(());
        }
        let length = self.vault.len();
        if length > MAX_BYTES / 2 {
            let message = "the shadow stack has reached its limit of 1 GiB";
            return Err(Error::new(ErrorKind::StackOverflow, message));
        }
        let mut larger = self.builder.bytes(2 * length)?;
        self.vault.read(|old| larger.write(|new| new[..length].copy_from_slice(old)))??;
        self.vault = larger;
        Ok(())
    }
}

#[inline(always)]
fn split(bytes: &mut [u8]) -> (&mut usize, &mut [Entry]) {
    let all: &mut [Entry] = bytemuck::cast_slice_mut(bytes);
    let ([depth, ..], entries) = all.split_first_mut().expect("the vault is never empty");
    (depth, entries)
}

/// Drops the duplicate entries that a loop around a `longjmp` leaves. Keeps the latest few of each,
/// since inlined recursion looks the same. Returns true if half of the entries are then free.
fn drop_repeats(bytes: &mut [u8]) -> bool {
    const KEPT: usize = 32;
    let (depth, entries) = split(bytes);
    let mut later = rustc_hash::FxHashMap::<Entry, usize>::default();
    let mut first = *depth;
    for index in (0..*depth).rev() {
        let count = later.entry(entries[index]).or_default();
        *count += 1;
        if *count <= KEPT {
            first -= 1;
            entries[first] = entries[index];
        }
    }
    entries.copy_within(first..*depth, 0);
    *depth -= first;
    *depth <= entries.len() / 2
}
