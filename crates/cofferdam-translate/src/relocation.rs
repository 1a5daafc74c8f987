//! Where a translation depends on the addresses of the guest's code, and on its own place.

/// Four bytes of a translation that change when something moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Relocation {
    /// An address that moves with the guest's code.
    Address,
    /// The negative of such an address.
    Negated,
    /// The guessed address of a function in another file. Any value is correct, if slower.
    Guess,
    /// The distance to an earlier translation.
    Branch,
}

/// What it takes to move a translation.
#[derive(Debug)]
pub struct Relocations {
    /// Each with its offset in the cache.
    pub(crate) sites: Vec<(u32, Relocation)>,
    /// By how much the guest's code may move down before an address in the translation is negative.
    pub(crate) leeway: u32,
    /// Some address has an unusual encoding, so the guest's code may not move at all.
    pub(crate) is_pinned: bool,
}

impl Default for Relocations {
    fn default() -> Self {
        Self { sites: Vec::new(), leeway: u32::MAX, is_pinned: false }
    }
}
