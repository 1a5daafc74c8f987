//! Catching a guest's writes to `bytes` and other read-only objects, which cannot be carried back.

use cofferdam::embed::DomainExt;
use cofferdam::{Access, Domain, ErrorKind, Ptr};

use crate::block::Role;
use crate::copies::GuestCopy;
use crate::error::{Failure, Result};
use crate::session::Session;
use crate::sync;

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
            return sync::holds(domain, self.address, bytes);
        }
        if !self.sealed.is_empty() {
            let head = &bytes[..(self.sealed.start - self.address) as usize];
            let tail = &bytes[(self.sealed.end - self.address) as usize..];
            return Ok(sync::holds(domain, self.address, head)?
                && sync::holds(domain, self.sealed.end, tail)?);
        }
        if !sync::holds(domain, self.address, bytes)? {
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
    /// Fails if the guest has written to a constant. It runs after a call, before any write-back.
    #[inline(always)]
    pub fn check_constants(&mut self) -> Result<()> {
        if self.state().copies.kept.entries.is_empty() { Ok(()) } else { self.check_kept() }
    }

    fn check_kept(&mut self) -> Result<()> {
        let (py, reached) = (self.py, self.reached);
        let (domain, state) = self.guard.parts();
        for index in 0..state.copies.kept.entries.len() {
            let block = &state.copies.kept.entries[index].block;
            if !matches!(block.role, Role::Constant) {
                continue;
            }
            let id = block.id;
            let passed = reached.iter().take(8).find(|live| live.block.id == id);
            let own = if passed.is_none() { block.upgrade(py) } else { None };
            if let (Some(live), Some(copy)) = (passed.or(own.as_ref()), state.copies.get(id))
                && !copy.still_holds(domain, live.memory.bytes())?
            {
                return Err(self.wrote_to_immutable());
            }
        }
        Ok(())
    }

    /// Fails if the guest has written to a read-only buffer. Any writable buffer that overlaps it
    /// must have been written back.
    pub fn check_read_only(&mut self, index: usize) -> Result<()> {
        let (domain, state) = self.guard.parts();
        let live = &state.working[index].live;
        let Some(copy) = state.copies.get(live.block.id) else { return Ok(()) };
        let Some(baseline) = &copy.baseline else { return Ok(()) };
        if sync::holds(domain, copy.address, baseline)? {
            return Ok(());
        }
        let fresh = domain.copy_out(Ptr::<u8>::at(copy.address), baseline.len())?;
        let mut each = fresh.iter().zip(baseline.iter()).zip(live.memory.bytes());
        if each.any(|((new, old), host)| new != old && new != host) {
            return Err(self.wrote_to_immutable());
        }
        copy.baseline = Some(fresh.into());
        Ok(())
    }

    /// Rolls back and fails, as a write to a sealed page does. In a callback, the enclosing call
    /// rolls back.
    #[cold]
    fn wrote_to_immutable(&mut self) -> Failure {
        if !self.guard.is_nested()
            && let Err(error) = self.domain().rollback()
        {
            return error.into();
        }
        self.hint = Some(ADVICE);
        let message = "the library wrote into an immutable object";
        cofferdam::Error::new(ErrorKind::BadWrite, message).into()
    }

    pub fn is_sealed(&mut self, address: u64) -> bool {
        self.state().copies.all().any(|copy| copy.sealed.contains(&address))
    }
}
