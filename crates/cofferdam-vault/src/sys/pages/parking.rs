//! Giving a vault its pages, and taking them away: at creation, while parked, and at its end.

use std::sync::atomic::Ordering::Relaxed;

use cofferdam_os::pkey::Key;
use cofferdam_os::scrub::wipe;
use rustix::io::Errno;
use rustix::mm::{Advice, ProtFlags};

use super::{Origin, PageState, VaultPages, keyring};
use crate::sys::backing::{Backing, BackingKind};
use crate::sys::{VaultError, WRITABLE};

impl VaultPages {
    /// Gives a vault that is not parkable its first protection.
    pub fn init_protection(&self) -> Result<(), VaultError> {
        let mut state = self.lock();
        let protection = match *self.origin {
            Origin::Adopted(protection) => protection,
            Origin::Code => ProtFlags::empty(),
            _ => self.wanted(&state).0,
        };
        state.protection = Some((protection, Key::HOST));
        if self.is_ciphered() {
            self.encipher(&mut state);
        } else if self.config.is_secret {
            // SAFETY: the advice changes nothing in this process.
            unsafe { self.area.advise(Advice::LinuxDontDump) }?;
            self.lock_in_place(&mut state)?;
        }
        Ok(self.update(&mut state)?)
    }

    /// Gives pages to a parked vault, or to a new one.
    ///
    /// # Safety
    /// No reference points into the vault, or else the new pages end up with the same bytes.
    pub unsafe fn unpark(&self, backing: Backing, is_new: bool) -> Result<(), VaultError> {
        let mut state = self.lock();
        let is_blank = self.is_ciphered() && state.scopes.is_empty();
        let key = if is_new || is_blank { Key::HOST } else { *keyring().key };
        (state.backing_kind, state.protection) = (backing.kind, Some((WRITABLE, key)));
        // SAFETY: passed on to the caller.
        let mut outcome = unsafe { backing.move_to(&self.area) }.map_err(VaultError::from);
        // SAFETY: as above.
        outcome = outcome.and_then(|()| Ok(unsafe { self.area.protect(WRITABLE, key) }?));
        if outcome.is_ok() && *self.origin == Origin::Secret {
            match (is_new, is_blank) {
                (true, true) => {
                    outcome = self.reserve_copy(&mut state).map(|()| self.encipher(&mut state));
                }
                (false, false) => outcome = self.decipher(&state),
                _ => {}
            }
        }
        outcome = outcome.and_then(|()| Ok(self.update(&mut state)?));
        if outcome.is_err() {
            // SAFETY: as above.
            unsafe { self.discard(&mut state) };
        }
        outcome
    }

    /// Gives up the pages, after encrypting the bytes if `keeps`. Hidden pages of `wanted` bytes
    /// are returned, wiped, for another vault.
    ///
    /// # Safety
    /// The vault is parkable and resident, and has no scope and no key.
    pub unsafe fn park(&self, keeps: bool, wanted: usize) -> Result<Option<Backing>, VaultError> {
        let mut state = self.lock();
        let is_saved = self.is_ciphered() || self.has_copy.load(Relaxed);
        let saves = keeps && *self.origin == Origin::Secret && !is_saved;
        if saves {
            self.reserve_copy(&mut state)?;
        }
        let key = if self.is_ciphered() { Key::HOST } else { *keyring().key };
        self.set(&mut state, (WRITABLE, key))?;
        if saves {
            self.encipher(&mut state);
            self.has_copy.store(true, Relaxed);
        }
        // SAFETY: the caller vouches that nothing refers to the pages, which are writable.
        unsafe {
            key.with_access(|| wipe(self.area.pointer(), self.area.len()));
            let is_wanted = state.backing_kind == BackingKind::Hidden && self.area.len() == wanted;
            let backing = is_wanted.then(|| Backing::reuse_hidden(&self.area).ok()).flatten();
            self.discard(&mut state);
            Ok(backing)
        }
    }

    /// Unmaps the pages without wiping them.
    ///
    /// # Safety
    /// No reference points into the vault.
    pub unsafe fn discard(&self, state: &mut PageState) {
        // SAFETY: passed on to the caller.
        unsafe { self.area.empty() };
        state.protection = None;
    }

    /// Ends a vault that is not parkable: wipes its pages, or gives adopted ones back as they were.
    ///
    /// # Safety
    /// The vault has no scope and no key, and gets none.
    pub unsafe fn release(&self) -> Result<(), Errno> {
        let mut state = self.lock();
        let (start, length) = (self.area.pointer(), self.area.len());
        // SAFETY: the caller vouches that nothing refers to the pages.
        unsafe {
            if let Origin::Adopted(protection) = *self.origin {
                self.set(&mut state, (protection, Key::HOST))?;
                if self.config.is_secret {
                    let _ = (self.area.unlock(), self.area.advise(Advice::LinuxDoDump));
                }
            } else if *self.origin == Origin::Code {
                self.set(&mut state, (WRITABLE, Key::HOST))?;
                wipe(start, length);
                self.area.empty();
            } else if self.area.advise(Advice::LinuxDontNeed).is_err() {
                // The advice fails if the host has locked all of its memory.
                self.set(&mut state, (WRITABLE, Key::HOST))?;
                wipe(start, length);
                self.update(&mut state)?;
            }
        }
        state.protection = None;
        Ok(())
    }

    /// Locks the current pages: adopted ones, or any that a forked child keeps.
    pub fn lock_in_place(&self, state: &mut PageState) -> Result<(), VaultError> {
        if state.protection.is_some_and(|(protection, _)| !protection.contains(ProtFlags::READ)) {
            self.set(state, (ProtFlags::READ, Key::HOST))?;
        }
        let key = state.protection.map_or(Key::HOST, |(_, key)| key);
        // SAFETY: locking begins and ends no scope.
        match unsafe { key.with_access(|| self.area.lock()) } {
            Err(errno) if self.config.must_lock => Err(VaultError::CannotLock(errno)),
            _ => Ok(()),
        }
    }
}
