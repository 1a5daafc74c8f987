//! Granting a vault to a domain.
//!
//! The guest gets a copy in pages of its own. That works alike on every engine, and leaves the
//! vault closed to the host while the guest runs.

use std::ops::Range;

use cofferdam_runtime::memory::{Denied, GuestMemory, Mapping, PAGE, Rights, page_up};

use super::Domain;
use crate::value::Epoch;
use crate::{Error, ErrorKind, Ptr, Result, Vault};

/// A vault's bytes in a domain. They are wiped and unmapped on drop.
struct VaultCopy<'a> {
    domain: &'a mut Domain,
    pages: Range<u64>,
    address: u64,
    /// The domain's epoch when the copy was made. A rollback ends it, and takes the pages away.
    epoch: Epoch,
}

impl Domain {
    /// Lets the guest read a vault's bytes while `scope` runs, at the pointer that it is given.
    ///
    /// The guest has a copy, which the host can read unless the domain is private. The copy is wiped
    /// when `scope` ends, or goes with a rollback before that. No checkpoint can be taken meanwhile.
    pub fn with_vault<R>(
        &mut self,
        vault: &Vault,
        scope: impl FnOnce(&mut Self, Ptr<u8>) -> Result<R>,
    ) -> Result<R> {
        VaultCopy::new(self, vault, Rights::READ)?.run(scope)
    }

    /// Like [`with_vault`](Self::with_vault), but the guest may write too. The vault gets what it
    /// wrote only if `scope` succeeds, and a rollback before that is an error.
    pub fn with_vault_mut<R>(
        &mut self,
        vault: &mut Vault,
        scope: impl FnOnce(&mut Self, Ptr<u8>) -> Result<R>,
    ) -> Result<R> {
        let mut copy = VaultCopy::new(self, vault, Rights::WRITE)?;
        let result = copy.run(scope)?;
        let (memory, length) = (copy.domain.monitor.memory(), vault.len() as u64);
        let is_there = copy.is_live() && memory.check(copy.address, length, Rights::READ).is_ok();
        if is_there && vault.write(|bytes| memory.read(copy.address, bytes))?.is_ok() {
            return Ok(result);
        }
        let message = format!(
            "the guest's copy of the vault {} was rolled back or unmapped before the grant ended",
            cofferdam_vault::label(vault)
        );
        Err(Error::new(ErrorKind::BadPointer, message))
    }
}

impl<'a> VaultCopy<'a> {
    fn new(domain: &'a mut Domain, vault: &Vault, rights: Rights) -> Result<Self> {
        domain.make_ready()?;
        domain.wake_for_mapping()?;
        let refused = |denied| match denied {
            Denied::System(errno) => Error::system("map a vault into a domain", errno),
            _ => Error::new(
                ErrorKind::OutOfMemory,
                format!(
                    "the guest has no room for the vault {}: raise its limits",
                    cofferdam_vault::label(vault)
                ),
            ),
        };
        let length = page_up(vault.len().max(1) as u64);
        // An unmapped page on each side makes an overrun a fault.
        let room = domain.monitor.find_room(0, PAGE + length + PAGE, u64::MAX).map_err(refused)?;
        let pages = room.start + PAGE..room.end - PAGE;
        let address = pages.end - (vault.len() as u64).next_multiple_of(16);
        domain.grants.add_vault_copy();
        let copy = Self { epoch: domain.lifecycle.epoch(), domain, pages: pages.clone(), address };

        let memory = copy.domain.monitor.memory_mut();
        memory.map(Mapping::zeros(pages.clone(), Rights::WRITE)).map_err(refused)?;
        let written = vault.read(|bytes| memory.write(address, bytes))?;
        written.map_err(|_| memory.take_lock_failure().unwrap_or_else(|| refused(Denied::Full)))?;
        if rights != Rights::WRITE {
            memory.protect(pages, rights).map_err(refused)?;
        }
        Ok(copy)
    }

    fn run<R>(&mut self, scope: impl FnOnce(&mut Domain, Ptr<u8>) -> Result<R>) -> Result<R> {
        scope(self.domain, Ptr::new(self.address, self.epoch))
    }

    fn is_live(&self) -> bool {
        self.domain.lifecycle.epoch() == self.epoch
    }
}

impl Drop for VaultCopy<'_> {
    fn drop(&mut self) {
        static ZEROS: [u8; PAGE as usize] = [0; PAGE as usize];
        if self.is_live() && self.domain.monitor.notice_fork().is_ok() {
            let (memory, pages) = (self.domain.monitor.memory_mut(), self.pages.clone());
            // These fail only if the guest has unmapped the pages, and so has thrown the copy away.
            if memory.check_writable(pages.start, pages.end - pages.start).is_err() {
                let _ = memory.protect(pages.clone(), Rights::WRITE);
            }
            pages.clone().step_by(ZEROS.len()).for_each(|page| _ = memory.write(page, &ZEROS));
            let _ = memory.unmap(pages);
        }
        self.domain.grants.remove_vault_copy();
        self.domain.rest();
    }
}
