//! The unsafe functions of the public interface.

use std::ptr::NonNull;

use rustix::mm::{MsyncFlags, ProtFlags, msync};
use rustix::param::page_size;

use super::{Contents, Handle, WRITABLE};
use crate::{Access, Result, Technique, Vault, VaultBuilder};

impl VaultBuilder {
    /// Protects pages that the host already has, such as a mapped file. They are never wiped, moved
    /// or encrypted, and have no guard pages. `access` is what they allow now, and will allow again
    /// once the vault is dropped.
    ///
    /// # Safety
    /// Until the vault is dropped, the pages stay mapped, nothing else refers to them, and no other
    /// process changes them during a scope.
    pub unsafe fn adopt(&self, memory: NonNull<[u8]>, access: Access) -> Result<Vault> {
        if self.is_code {
            return Err(self.invalid("adopted memory cannot be execute-only: copy it into a vault"));
        }
        let config = self.config()?;
        let (start, length, page) = (memory.cast::<u8>().as_ptr(), memory.len(), page_size());
        let is_whole = length > 0 && (start.addr() | length).is_multiple_of(page);
        if config.technique == Technique::Cipher {
            return Err(self.invalid("adopted memory is never encrypted: use keys or pages"));
        } else if !is_whole {
            return Err(self.invalid(&format!(
                "{length} bytes at {start:p} are not whole pages: align both to {page}"
            )));
        // SAFETY: this kind of `msync` does nothing but check that every page is mapped.
        } else if unsafe { msync(start.cast(), length, MsyncFlags::ASYNC) }.is_err() {
            return Err(self.invalid(&format!("not all of {length} bytes at {start:p} are mapped")));
        }
        let protection = match access {
            Access::None => return Err(self.invalid("adopted memory must be readable")),
            Access::Read => ProtFlags::READ,
            Access::ReadWrite => WRITABLE,
        };
        let pages = start.expose_provenance()..start.addr() + length;
        // SAFETY: passed on to the caller.
        let handle = unsafe { Handle::adopt(config, pages, protection) };
        self.finish(handle.map(Contents::of))
    }
}

impl Vault {
    /// A second owner of the same vault, for bindings to languages that do not track borrows.
    ///
    /// # Safety
    /// No byte is used through one owner while it is being written through another.
    pub unsafe fn alias(&self) -> Self {
        Self { contents: Contents::of(self.contents.handle.clone()), blocks: self.blocks.clone() }
    }
}
