//! Code that a guest can run and not read.
//!
//! Such a mapping has the right to execute and no other, which no guest can ask for. The table then
//! refuses the monitor's copies, and each address space refuses the guest's own loads.

use super::{AddressSpace, Backing, GuestMemory, Mapping, MemoryManager, Rights};

impl Mapping {
    pub fn is_execute_only(&self) -> bool {
        self.rights == Rights::EXEC
    }
}

impl<S: AddressSpace + ?Sized> MemoryManager<S> {
    /// Takes away the right to read, if the policy asks for that and this is a file's own code.
    pub(super) fn hide_code(&self, mapping: &mut Mapping) {
        let is_from_file = mapping.pristine && matches!(mapping.backing, Backing::Sealed(_));
        if self.hides_code && is_from_file && mapping.rights.contains(Rights::EXEC) {
            mapping.rights = Rights::EXEC;
        }
    }

    /// Reads instructions for an engine, even if they are execute-only. Nothing of them may reach
    /// the guest.
    pub(crate) fn read_code(&self, address: u64, into: &mut [u8]) -> Option<()> {
        if !self.hides_code {
            return self.read(address, into).ok();
        }
        let mut done = 0;
        while done < into.len() {
            let next = address.checked_add(done as u64)?;
            let mapping = self.table.at(next)?;
            let length = (into.len() - done).min((mapping.range.end - next) as usize);
            let part = &mut into[done..][..length];
            match &mapping.backing {
                Backing::Sealed(file) if mapping.is_execute_only() => {
                    let offset = mapping.offset + (next - mapping.range.start);
                    part.copy_from_slice(file.bytes().get(offset as usize..)?.get(..length)?);
                }
                _ => self.read(next, part).ok()?,
            }
            done += length;
        }
        Some(())
    }
}
