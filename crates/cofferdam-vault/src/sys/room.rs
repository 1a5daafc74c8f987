//! One vault's pages, and the protection that they have at each moment.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cofferdam_os::pkey::{Key, Keyed};
use cofferdam_os::scrub::wipe;
use rustix::io::Errno;
use rustix::mm::{Advice, ProtFlags};

use super::area::Area;
use super::frame::{Frame, Grade};
use super::keyring::{Keyring, Proof};
use super::{Plan, Trouble, WRITABLE, say};
use crate::Technique;

/// Where a vault's pages come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Origin {
    /// A frame, which comes and goes.
    Secret,
    /// The same, but with nothing to keep between scopes.
    Stack,
    /// An arena of readable pages.
    Readable,
    /// The host, which had given them this protection.
    Adopted(ProtFlags),
}

pub(super) struct Room {
    pub plan: Plan,
    pub origin: Origin,
    pub area: Area,
    start: usize,
    length: usize,
    /// Under keys and pages: `copy` holds what the pages do, and a write must drop it.
    has_copy: AtomicBool,
    state: Mutex<State>,
}

pub(super) struct State {
    /// What the pages are now. `None` while there are none.
    protection: Option<(ProtFlags, Key)>,
    key: Option<Key>,
    /// The scopes that do not go through a protection key: the thread, and whether it writes.
    scopes: Vec<(usize, bool)>,
    /// Under cipher: a scope that writes has begun since `copy` was made.
    is_dirty: bool,
    copy: Option<(Proof, Vec<u8>)>,
    pub grade: Grade,
}

impl Room {
    /// The bytes end within `alignment` of the guard page, or else start an adopted area.
    pub fn new(plan: Plan, origin: Origin, area: Area, length: usize, alignment: usize) -> Self {
        let start = match origin {
            Origin::Adopted(_) => area.pages().start,
            _ => area.pages().end - length.next_multiple_of(alignment),
        };
        let (protection, key, scopes, is_dirty, copy) = Default::default();
        let state = State { protection, key, scopes, is_dirty, copy, grade: Grade::Swappable };
        Self { plan, origin, area, start, length, has_copy: false.into(), state: Mutex::new(state) }
    }

    #[inline(always)]
    pub fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut(self.start));
        NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), self.length)
    }

    pub fn is_parkable(&self) -> bool {
        matches!(self.origin, Origin::Secret | Origin::Stack)
    }

    #[inline(always)]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Begins a scope that is open to every thread. The vault is resident.
    #[inline(always)]
    pub fn enter(&self, writable: bool) -> Result<(), Trouble> {
        let mut state = self.lock();
        if self.is_ciphered() && state.scopes.is_empty() {
            self.decipher(&state)?;
        }
        state.scopes.push((this_thread(), writable));
        state.is_dirty |= writable;
        Ok(self.update(&mut state).inspect_err(|_| _ = state.scopes.pop())?)
    }

    /// Ends a scope from [`enter`](Self::enter).
    #[inline(always)]
    pub fn leave(&self, writable: bool) {
        let mut state = self.lock();
        let own = (this_thread(), writable);
        if let Some(index) = state.scopes.iter().rposition(|&scope| scope == own) {
            state.scopes.swap_remove(index);
        }
        self.settle(&mut state);
    }

    /// Comes after the last write of a scope, of any kind, and before its end.
    #[inline(always)]
    pub fn note_write(&self) {
        #[cold]
        fn drop_copy(room: &Room) {
            let mut state = room.lock();
            room.has_copy.store(false, Relaxed);
            state.copy = None;
        }
        // A fork either copies what was written, or keeps this scope from ending until it is done.
        fence(SeqCst);
        if self.has_copy.load(Relaxed) {
            drop_copy(self);
        }
    }

    /// Whether this thread may write, if it has a scope from [`enter`](Self::enter).
    pub fn entered_here(&self, state: &State) -> Option<bool> {
        state.scopes.iter().filter(|scope| scope.0 == this_thread()).map(|scope| scope.1).max()
    }

    /// Gives a vault that is not parkable its first protection.
    pub fn furnish(&self) -> Result<(), Trouble> {
        let mut state = self.lock();
        let protection = match self.origin {
            Origin::Adopted(protection) => protection,
            _ => self.wanted(&state).0,
        };
        state.protection = Some((protection, Key::HOST));
        if self.is_ciphered() {
            self.encipher(&mut state);
        } else if self.plan.is_secret {
            // SAFETY: the advice changes nothing in this process.
            unsafe { self.area.advise(Advice::LinuxDontDump) }?;
            self.lock_in_place(&mut state)?;
        }
        Ok(self.update(&mut state)?)
    }

    /// Gives a parked vault pages again, or a new one its first.
    ///
    /// # Safety
    /// No reference points into the vault, or else the frame ends up with the bytes that it had.
    pub unsafe fn unpark(&self, frame: Frame, is_new: bool) -> Result<(), Trouble> {
        let mut state = self.lock();
        let is_blank = self.is_ciphered() && state.scopes.is_empty();
        let key = if is_new || is_blank { Key::HOST } else { keyring().key };
        (state.grade, state.protection) = (frame.grade, Some((WRITABLE, key)));
        // SAFETY: passed on to the caller.
        let mut outcome = unsafe { frame.move_to(&self.area) }.map_err(Trouble::from);
        // SAFETY: as above.
        outcome = outcome.and_then(|()| Ok(unsafe { self.area.protect(WRITABLE, key) }?));
        if outcome.is_ok() && self.origin == Origin::Secret {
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
            unsafe { self.abandon(&mut state) };
        }
        outcome
    }

    /// Encrypts the bytes, if they are to be kept, and gives up the pages. Returns them too if
    /// they are worth having and `wanted` bytes long.
    ///
    /// # Safety
    /// The vault is parkable and resident, and has no scope and no key.
    pub unsafe fn park(&self, keeps: bool, wanted: usize) -> Result<Option<Frame>, Trouble> {
        let mut state = self.lock();
        let is_saved = self.is_ciphered() || self.has_copy.load(Relaxed);
        let saves = keeps && self.origin == Origin::Secret && !is_saved;
        if saves {
            self.reserve_copy(&mut state)?;
        }
        let key = if self.is_ciphered() { Key::HOST } else { keyring().key };
        self.set(&mut state, (WRITABLE, key))?;
        if saves {
            self.encipher(&mut state);
            self.has_copy.store(true, Relaxed);
        }
        // SAFETY: the caller vouches that nothing refers to the pages, which are writable.
        unsafe {
            key.with_access(|| wipe(self.area.pointer(), self.area.len()));
            let is_wanted = state.grade == Grade::Hidden && self.area.len() == wanted;
            let frame = is_wanted.then(|| Frame::salvage(&self.area).ok()).flatten();
            self.abandon(&mut state);
            Ok(frame)
        }
    }

    /// Gives up a frame as it is.
    ///
    /// # Safety
    /// No reference points into it.
    pub unsafe fn abandon(&self, state: &mut State) {
        // SAFETY: passed on to the caller.
        unsafe { self.area.empty() };
        state.protection = None;
    }

    /// Leaves the pages of a vault that is not parkable as they were before it.
    ///
    /// # Safety
    /// The vault has no scope and no key, and gets none.
    pub unsafe fn vacate(&self) -> Result<(), Errno> {
        let mut state = self.lock();
        let (start, length) = (self.area.pointer(), self.area.len());
        // SAFETY: the caller vouches that nothing refers to the pages.
        unsafe {
            if let Origin::Adopted(protection) = self.origin {
                self.set(&mut state, (protection, Key::HOST))?;
                if self.plan.is_secret {
                    let _ = (self.area.unlock(), self.area.advise(Advice::LinuxDoDump));
                }
            } else if self.area.advise(Advice::LinuxDontNeed).is_err() {
                // The host has locked all of its memory.
                self.set(&mut state, (WRITABLE, Key::HOST))?;
                wipe(start, length);
                self.update(&mut state)?;
            }
        }
        state.protection = None;
        Ok(())
    }

    /// Brings the encrypted copy up to date while scopes go on, for a child to start from.
    /// `is_being_written` is about this thread alone.
    pub fn copy_for_child(&self, state: &mut State, is_being_written: bool) {
        let is_current = match self.is_ciphered() {
            true => !state.is_dirty,
            false => self.has_copy.swap(true, SeqCst) && !is_being_written,
        };
        if !is_current && self.copy_in_use(state).is_err() {
            // The child gets an error, and not old bytes.
            state.copy.iter_mut().for_each(|copy| copy.0 = Proof::default());
            self.has_copy.store(false, Relaxed);
        }
    }

    fn copy_in_use(&self, state: &mut State) -> Result<(), Trouble> {
        let (keyring, length) = (keyring(), self.area.len());
        self.reserve_copy(state)?;
        let scratch = Frame::locked(length).or_else(|_| Frame::swappable(length))?;
        scratch.put_under(keyring.key)?;
        if state.protection.is_some_and(|(protection, _)| protection.is_empty()) {
            self.set(state, (ProtFlags::READ, keyring.key))?;
        }
        let key = state.protection.map_or(Key::HOST, |(_, key)| key);
        let (proof, saved) = state.copy.get_or_insert_default();
        // SAFETY: both are accessible. If another thread is writing, its scope outlasts the fork,
        // so the child can no more reach the torn bytes than it could in ordinary memory.
        keyring.with(|keys| unsafe {
            let bytes = std::slice::from_raw_parts_mut(scratch.pointer(), self.length);
            let source = self.bytes().as_ptr().cast();
            key.with_access(|| ptr::copy_nonoverlapping(source, bytes.as_mut_ptr(), self.length));
            *proof = keys.encrypt(bytes, self.start);
            saved.copy_from_slice(bytes);
        });
        self.close_or_die(state);
        Ok(())
    }

    /// In a forked child, forgets the scopes of other threads, and counts this thread's.
    pub fn keep_own_scopes(&self, state: &mut State) -> usize {
        state.scopes.retain(|scope| scope.0 == this_thread());
        if self.origin == Origin::Secret && state.scopes.is_empty() {
            state.is_dirty = false;
        }
        state.scopes.len()
    }

    /// Locks pages that are not a frame, or a frame again in a forked child.
    pub fn lock_in_place(&self, state: &mut State) -> Result<(), Trouble> {
        if state.protection.is_some_and(|(protection, _)| protection.is_empty()) {
            self.set(state, (ProtFlags::READ, Key::HOST))?;
        }
        let key = state.protection.map_or(Key::HOST, |(_, key)| key);
        match key.with_access(|| self.area.lock()) {
            Err(errno) if self.plan.must_lock => Err(Trouble::CannotLock(errno)),
            _ => Ok(()),
        }
    }

    /// Closes whatever the remaining scopes do not need.
    #[inline(always)]
    pub fn settle(&self, state: &mut State) {
        if !self.is_ciphered() {
            self.close_or_die(state);
        } else if state.scopes.is_empty() {
            if std::mem::take(&mut state.is_dirty) {
                self.encipher(state);
            } else if self.plan.is_secret {
                // SAFETY: the last scope has ended, and the pages are writable.
                unsafe { wipe(self.bytes().as_ptr().cast(), self.length) };
            }
        }
    }

    #[inline(always)]
    fn close_or_die(&self, state: &mut State) {
        if self.update(state).is_err() {
            say([&self.plan.label, " cannot be closed: raise vm.max_map_count"]);
            std::process::abort();
        }
    }

    /// A stack is only wiped, whatever its technique.
    #[inline(always)]
    fn is_ciphered(&self) -> bool {
        self.plan.technique == Technique::Cipher && self.origin != Origin::Stack
    }

    #[inline(always)]
    fn wanted(&self, state: &State) -> (ProtFlags, Key) {
        let most = match self.origin {
            Origin::Adopted(protection) => protection,
            _ => WRITABLE,
        };
        let is_written = state.scopes.iter().any(|scope| scope.1);
        let is_read = self.plan.is_secret && !state.scopes.is_empty();
        match state.key {
            Some(key) if !is_written && !is_read => (most, key),
            Some(_) => (most, Key::HOST),
            None if is_written || self.plan.technique == Technique::Cipher => (most, Key::HOST),
            None if is_read || !self.plan.is_secret => (ProtFlags::READ, Key::HOST),
            None => (ProtFlags::empty(), Key::HOST),
        }
    }

    #[inline(always)]
    fn update(&self, state: &mut State) -> Result<(), Errno> {
        self.set(state, self.wanted(state))
    }

    #[inline(always)]
    fn set(&self, state: &mut State, new: (ProtFlags, Key)) -> Result<(), Errno> {
        let Some(old) = state.protection.filter(|&old| old != new) else { return Ok(()) };
        // SAFETY: references live in scopes, and no caller asks for less than those need.
        unsafe {
            match old.1 == new.1 {
                true => self.area.reprotect(new.0),
                false => self.area.protect(new.0, new.1),
            }
        }?;
        state.protection = Some(new);
        Ok(())
    }

    fn reserve_copy(&self, state: &mut State) -> Result<(), Trouble> {
        let (_, saved) = state.copy.get_or_insert_default();
        saved.try_reserve_exact(self.length - saved.len()).map_err(|_| Errno::NOMEM)?;
        saved.resize(self.length, 0);
        Ok(())
    }

    /// Makes `copy` from the pages, which no scope is using. A secret is wiped from them.
    fn encipher(&self, state: &mut State) {
        let (proof, saved) = state.copy.get_or_insert_default();
        // SAFETY: nothing else writes the bytes, and with the keyring open they are accessible.
        keyring().with(|keys| unsafe {
            if self.plan.is_secret {
                *proof = keys.encrypt(self.bytes().as_mut(), self.start);
                saved.copy_from_slice(self.bytes().as_ref());
                wipe(self.bytes().as_ptr().cast(), self.length);
            } else {
                *proof = keys.authenticate(self.bytes().as_ref());
            }
        });
    }

    /// Makes the pages, which no scope is using, hold what `copy` vouches for.
    #[inline]
    fn decipher(&self, state: &State) -> Result<(), Trouble> {
        let (proof, saved) = state.copy.as_ref().ok_or(Trouble::Tampered)?;
        // SAFETY: as above.
        keyring().with(|keys| unsafe {
            if !self.plan.is_secret {
                return keys.verify(self.bytes().as_ref(), proof);
            } else if saved.len() != self.length {
                return Err(Trouble::Tampered);
            }
            self.bytes().as_mut().copy_from_slice(saved);
            keys.decrypt(self.bytes().as_mut(), self.start, proof)
        })
    }
}

impl Keyed for Room {
    fn rekey(&self, key: Option<Key>) -> Result<(), Errno> {
        let mut state = self.lock();
        let before = std::mem::replace(&mut state.key, key);
        self.update(&mut state).inspect_err(|_| state.key = before)
    }
}

#[inline(always)]
fn keyring() -> &'static Keyring {
    Keyring::existing().expect("it is made before any vault that needs it")
}

/// Differs between live threads, and stays the same across a fork.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ErrorKind, Vault};

    #[test]
    fn damaged_or_swapped_ciphertext_is_an_error_and_never_wrong_bytes() {
        let builder = Vault::builder("damaged").technique(Technique::Cipher);
        let [first, second, third] = [(); 3].map(|()| builder.bytes(32).unwrap());
        let rooms = [&first, &second, &third].map(|vault| vault.contents.handle.room());
        rooms[1].lock().copy = rooms[0].lock().copy.clone();
        rooms[0].lock().copy.as_mut().unwrap().1[31] ^= 1;
        rooms[2].lock().copy = None;
        for vault in [first, second, third] {
            assert_eq!(vault.read(|_| ()).unwrap_err().kind(), ErrorKind::Tampered);
            // SAFETY: the pages of a resident cipher vault are always readable.
            assert_eq!(unsafe { &*vault.as_ptr() }, [0; 32]);
        }
    }
}
