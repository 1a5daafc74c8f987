//! Granting a Region to a domain.

use cofferdam_runtime::memory::Denied;
use rustix::io::Errno;

use super::Domain;
use crate::{Access, Error, ErrorKind, Region, RegionMut, Result};

impl Domain {
    /// Sets the domain's rights to a Region. They last until they are set again: a rollback leaves
    /// them and the Region's contents alone, and a checkpoint does not hold them.
    pub fn grant(&mut self, region: &Region, access: Access) -> Result<()> {
        let claim = (access == Access::ReadWrite).then(|| region.admit_writer()).transpose()?;
        self.map_region(region, access)?;
        if access == Access::ReadWrite {
            self.monitor.share_memory();
        }
        self.grants.set(region, access, claim);
        Ok(())
    }

    /// Borrows the bytes of a Region that no other domain may write. This domain cannot run
    /// meanwhile.
    pub fn region(&mut self, region: &Region) -> Result<RegionMut<'_>> {
        let Some(claim) = self.grants.claim(region) else { return region.bytes_mut() };
        self.monitor.notice_fork()?;
        self.monitor.hold_still();
        region.lend(claim)
    }

    /// Maps a Region, and takes no claim on it. The caller must keep the guest stopped while the
    /// host borrows bytes that the guest may write.
    pub(crate) fn map_region(&mut self, region: &Region, access: Access) -> Result<()> {
        self.wake_for_mapping()?;
        self.monitor.memory_mut().grant(region.mapping(access)?).map_err(|denied| match denied {
            Denied::System(Errno::EXIST) => Error::new(
                ErrorKind::Unsupported,
                "under the keys engine a Region needs its guest address, below 4 GiB, in the host too, and the host has memory there: use the translate or process engine",
            ),
            Denied::System(errno) => Error::system("map a Region", errno),
            _ => Error::new(
                ErrorKind::InvalidInput,
                "the guest has its own memory at the Region's address: grant it before the guest grows so large",
            ),
        })?;
        self.rest();
        Ok(())
    }
}
