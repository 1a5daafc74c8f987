//! Which memory the host and the guest let each other reach.

use cofferdam_os::shared::BorrowGuard;

use crate::{Access, Region};

pub struct Grants {
    /// Each granted Region, with the claim that lets this guest write it.
    regions: Vec<(Region, Option<BorrowGuard>)>,
    /// The number of vaults that the guest has a copy of.
    vault_copies: u32,
    is_private: bool,
    /// True while the host may reach only the guest's Regions.
    is_closed: bool,
}

/// The granted Regions at one moment.
pub struct Saved(Vec<(Region, Access)>);

impl Grants {
    pub fn new(is_private: bool) -> Self {
        Self { regions: Vec::new(), vault_copies: 0, is_private, is_closed: is_private }
    }

    pub fn regions(&self) -> impl Iterator<Item = (&Region, Access)> {
        let access = |writes| if writes { Access::ReadWrite } else { Access::Read };
        self.regions.iter().map(move |(region, claim)| (region, access(claim.is_some())))
    }

    /// Records a grant, in place of any earlier one. Only [`Access::ReadWrite`] has a claim.
    pub fn set(&mut self, region: &Region, access: Access, claim: Option<BorrowGuard>) {
        self.regions.retain(|(other, _)| !other.is(region));
        self.regions.extend((access != Access::None).then(|| (region.clone(), claim)));
    }

    /// The guest's claim on a Region that it may write.
    pub fn claim(&mut self, region: &Region) -> Option<&mut BorrowGuard> {
        self.regions.iter_mut().find(|(other, _)| other.is(region))?.1.as_mut()
    }

    /// While this is true, a checkpoint or parking would copy a vault's bytes.
    #[inline(always)]
    pub fn has_vault_copy(&self) -> bool {
        self.vault_copies > 0
    }

    pub fn add_vault_copy(&mut self) {
        self.vault_copies += 1;
    }

    pub fn remove_vault_copy(&mut self) {
        // The user may have swapped in another domain, which has none.
        self.vault_copies = self.vault_copies.saturating_sub(1);
    }

    #[inline(always)]
    pub fn is_private(&self) -> bool {
        self.is_private
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Returns the earlier setting.
    #[inline]
    pub fn set_closed(&mut self, is_closed: bool) -> bool {
        std::mem::replace(&mut self.is_closed, is_closed)
    }

    pub fn save(&self) -> Saved {
        Saved(self.regions().map(|(region, access)| (region.clone(), access)).collect())
    }

    /// The grants to make in order to return to `saved`, revocations first.
    pub fn changes_to(&self, Saved(saved): &Saved) -> Vec<(Region, Access)> {
        let added = self.regions().filter(|(region, _)| !saved.iter().any(|it| it.0.is(region)));
        let lost = saved.iter().filter(|(region, access)| {
            !self.regions().any(|(it, held)| it.is(region) && held == *access)
        });
        added.map(|(region, _)| (region.clone(), Access::None)).chain(lost.cloned()).collect()
    }
}
