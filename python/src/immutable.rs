//! Catching a guest's writes to `bytes` and other read-only objects, which cannot be carried back.

use cofferdam::embed::DomainExt;
use cofferdam::{Access, Domain, ErrorKind, Ptr};

use crate::block::Role;
use crate::copies::GuestCopy;
use crate::error::{Failure, Result};
use crate::mirror;
use crate::session::Session;

pub const ADVICE: &str = "Python's bytes, strings and read-only arrays cannot be written to: pass \
    ctypes.create_string_buffer(...), create_unicode_buffer(...) or a writable array";

const PAGE: u64 = 4096;

/// A constant of this size that outlasts its first call is made read-only, so that checking it does
/// not cost each call its whole length.
const WORTH_SEALING: usize = 64 << 10;

impl GuestCopy {
    #[inline]
    fn still_holds(&mut self, domain: &mut Domain, bytes: &[u8]) -> Result<bool> {
        if bytes.len() < WORTH_SEALING {
            return mirror::holds(domain, self.address, bytes);
        }
        if !self.sealed.is_empty() {
            let head = &bytes[..(self.sealed.start - self.address) as usize];
            let tail = &bytes[(self.sealed.end - self.address) as usize..];
            return Ok(mirror::holds(domain, self.address, head)?
                && mirror::holds(domain, self.sealed.end, tail)?);
        }
        if !mirror::holds(domain, self.address, bytes)? {
            return Ok(false);
        }
        self.checks = self.checks.saturating_add(1);
        let end = self.address + bytes.len() as u64;
        let pages = self.address.next_multiple_of(PAGE)..end - end % PAGE;
        if self.checks == 2 && domain.protect_pages(pages.clone(), Access::Read).is_ok() {
            self.sealed = pages;
        }
        Ok(true)
    }
}

impl Session<'_, '_> {
    /// Comes after a call, before anything is written back.
    #[inline(always)]
    pub fn check_constants(&mut self) -> Result<()> {
        if self.state().copies.kept.entries.is_empty() { Ok(()) } else { self.check_kept() }
    }

    fn check_kept(&mut self) -> Result<()> {
        let (py, reached) = (self.py, self.reached);
        let (domain, state) = self.turn.parts();
        for index in 0..state.copies.kept.entries.len() {
            let block = &state.copies.kept.entries[index].block;
            if !matches!(block.role, Role::Constant) {
                continue;
            }
            let id = block.id;
            let passed = reached.iter().take(8).find(|lease| lease.block.id == id);
            let own = if passed.is_none() { block.lease(py) } else { None };
            if let (Some(lease), Some(copy)) = (passed.or(own.as_ref()), state.copies.get(id))
                && !copy.still_holds(domain, lease.memory.bytes())?
            {
                return Err(self.wrote_to_immutable());
            }
        }
        Ok(())
    }

    /// For a read-only buffer, once any writable one that overlaps it has been written back.
    pub fn check_read_only(&mut self, index: usize) -> Result<()> {
        let (domain, state) = self.turn.parts();
        let lease = &state.working[index].lease;
        let Some(copy) = state.copies.get(lease.block.id) else { return Ok(()) };
        let Some(agreed) = &copy.agreed else { return Ok(()) };
        if mirror::holds(domain, copy.address, agreed)? {
            return Ok(());
        }
        let fresh = domain.copy_out(Ptr::<u8>::at(copy.address), agreed.len())?;
        let mut each = fresh.iter().zip(agreed.iter()).zip(lease.memory.bytes());
        if each.any(|((new, old), host)| new != old && new != host) {
            return Err(self.wrote_to_immutable());
        }
        copy.agreed = Some(fresh.into());
        Ok(())
    }

    /// Ends as a write to a sealed page does. Within a callback, the call around it will too.
    #[cold]
    fn wrote_to_immutable(&mut self) -> Failure {
        if !self.turn.is_nested()
            && let Err(error) = self.domain().rollback()
        {
            return error.into();
        }
        self.hint = Some(ADVICE);
        let message = "the library wrote into an immutable object".into();
        cofferdam::embed::error(ErrorKind::BadWrite, message).into()
    }

    pub fn is_sealed(&mut self, address: u64) -> bool {
        self.state().copies.all().any(|copy| copy.sealed.contains(&address))
    }
}
