//! A vault's encrypted copy, which serves the cipher technique, parking and forked children.

use std::ptr;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use cofferdam_os::pkey::Key;
use cofferdam_os::scrub::wipe;
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::{PageState, VaultPages, keyring};
use crate::sys::VaultError;
use crate::sys::backing::Backing;
use crate::sys::keyring::AuthTag;

impl VaultPages {
    /// Drops a stale encrypted copy. Called after a scope's last write, and before the scope ends.
    #[inline(always)]
    pub fn note_write(&self) {
        #[cold]
        fn drop_copy(pages: &VaultPages) {
            let mut state = pages.lock();
            pages.has_copy.store(false, Relaxed);
            state.copy = None;
        }
        // A fork either copies what was written, or keeps this scope from ending until it is done.
        fence(SeqCst);
        if self.has_copy.load(Relaxed) {
            drop_copy(self);
        }
    }

    /// Brings the encrypted copy up to date for a forked child, while scopes may be open.
    /// `is_being_written` is true if this thread has a scope that writes.
    pub fn copy_for_child(&self, state: &mut PageState, is_being_written: bool) {
        let is_current = match self.is_ciphered() {
            true => !state.is_dirty,
            false => self.has_copy.swap(true, SeqCst) && !is_being_written,
        };
        if !is_current && self.copy_in_use(state).is_err() {
            // The child gets an error, and not old bytes.
            state.copy.iter_mut().for_each(|copy| copy.0 = AuthTag::default());
            self.has_copy.store(false, Relaxed);
        }
    }

    fn copy_in_use(&self, state: &mut PageState) -> Result<(), VaultError> {
        let (keyring, length) = (keyring(), self.area.len());
        self.reserve_copy(state)?;
        let scratch = Backing::locked(length).or_else(|_| Backing::swappable(length))?;
        scratch.put_under(*keyring.key)?;
        if state.protection.is_some_and(|(protection, _)| protection.is_empty()) {
            self.set(state, (ProtFlags::READ, *keyring.key))?;
        }
        let key = state.protection.map_or(Key::HOST, |(_, key)| key);
        let (auth, saved) = state.copy.get_or_insert_default();
        // SAFETY: both ranges are accessible. If another thread is writing, its scope outlasts the
        // fork, so the child can no more reach the torn bytes than it could in ordinary memory.
        keyring.with(|keys| unsafe {
            let bytes = std::slice::from_raw_parts_mut(scratch.pointer(), self.length());
            let source = self.bytes().as_ptr().cast();
            key.with_access(|| ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), self.length()));
            *auth = keys.encrypt(bytes, self.start());
            saved.copy_from_slice(bytes);
        });
        self.close_or_die(state);
        Ok(())
    }

    pub(super) fn reserve_copy(&self, state: &mut PageState) -> Result<(), VaultError> {
        let (_, saved) = state.copy.get_or_insert_default();
        saved.try_reserve_exact(self.length() - saved.len()).map_err(|_| Errno::NOMEM)?;
        saved.resize(self.length(), 0);
        Ok(())
    }

    /// Makes `copy` from the pages, which no scope is using. A secret is wiped from them.
    pub(super) fn encipher(&self, state: &mut PageState) {
        let (auth, saved) = state.copy.get_or_insert_default();
        // SAFETY: nothing else writes the bytes, and with the keyring open they are accessible.
        keyring().with(|keys| unsafe {
            if self.config.is_secret {
                *auth = keys.encrypt(self.bytes().as_mut(), self.start());
                saved.copy_from_slice(self.bytes().as_ref());
                wipe(self.bytes().as_ptr().cast(), self.length());
            } else {
                *auth = keys.authenticate(self.bytes().as_ref());
            }
        });
    }

    /// Decrypts `copy` into the pages, or verifies them against its tag. No scope is using them.
    #[inline]
    pub(super) fn decipher(&self, state: &PageState) -> Result<(), VaultError> {
        let (auth, saved) = state.copy.as_ref().ok_or(VaultError::Tampered)?;
        // SAFETY: as above.
        keyring().with(|keys| unsafe {
            if !self.config.is_secret {
                return keys.verify(self.bytes().as_ref(), auth);
            } else if saved.len() != self.length() {
                return Err(VaultError::Tampered);
            }
            self.bytes().as_mut().copy_from_slice(saved);
            keys.decrypt(self.bytes().as_mut(), self.start(), auth)
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::{ErrorKind, Technique, Vault};

    #[test]
    fn damaged_or_swapped_ciphertext_is_an_error_and_never_wrong_bytes() {
        let builder = Vault::builder("damaged").technique(Technique::Cipher);
        let [first, second, third] = [(); 3].map(|()| builder.bytes(32).unwrap());
        let pages = [&first, &second, &third].map(|vault| vault.contents.handle.pages());
        pages[1].lock().copy = pages[0].lock().copy.clone();
        pages[0].lock().copy.as_mut().unwrap().1[31] ^= 1;
        pages[2].lock().copy = None;
        for vault in [first, second, third] {
            assert_eq!(vault.read(|_| ()).unwrap_err().kind(), ErrorKind::Tampered);
            // SAFETY: the pages of a resident cipher vault are always readable.
            assert_eq!(unsafe { &*vault.as_ptr() }, [0; 32]);
        }
    }
}
