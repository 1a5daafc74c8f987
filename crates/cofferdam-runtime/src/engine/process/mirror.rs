//! What a child has mapped of the memory file.
//!
//! Mapping pages again would empty their page tables, so those only have their rights changed.

use std::ops::Range;

use crate::memory::{Mapping, Rights, Table};

pub(super) enum Change {
    /// A mapping with no rights is removed.
    Map(Mapping),
    Protect(Range<u64>, Rights),
}

#[derive(Default)]
pub(super) struct Mirror(Table);

impl Mirror {
    /// For a child that starts with these pieces of the memory file.
    pub fn new(pieces: impl Iterator<Item = Mapping>) -> Self {
        let mut table = Table::default();
        pieces.for_each(|piece| table.push(piece));
        Self(table)
    }

    /// The changes that give the child these pieces, which are taken to be made. Each says whether it
    /// lies in the memory file.
    pub fn changes_for(&mut self, pieces: &[(bool, Mapping)]) -> Vec<Change> {
        let mut changes = Vec::new();
        pieces.iter().for_each(|(is_own, piece)| self.update(piece.clone(), *is_own, &mut changes));
        changes
    }

    fn update(&mut self, piece: Mapping, is_own: bool, changes: &mut Vec<Change>) {
        let range = piece.range.clone();
        if !is_own {
            self.0.replace(&range, []);
            return changes.push(Change::Map(piece));
        }
        let unlike = self.0.parts(&range).into_iter().filter(|old| old.rights != piece.rights);
        changes.extend(unlike.map(|old| Change::Protect(old.range, piece.rights)));
        changes.extend(self.0.gaps(range.clone()).map(|gap| Change::Map(piece.part(&gap))));
        let mapped = match piece.rights.is_empty() {
            true => {
                Vec::from_iter(self.0.overlapping(&range).iter().map(|old| piece.part(&old.range)))
            }
            false => vec![piece],
        };
        self.0.replace(&range, mapped);
    }
}
