//! One vault's pages, and the protection that they have at each moment.

mod cipher;
mod parking;

use std::hash::{Hash, Hasher};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicBool;

use cofferdam_os::checked::{Checked, CheckedGuard, CheckedMutex, ensure};
use cofferdam_os::pkey::{Key, Keyed};
use cofferdam_os::scrub::wipe;
use rustix::io::Errno;
use rustix::mm::ProtFlags;

use super::area::Area;
use super::backing::BackingKind;
use super::keyring::{AuthTag, Keyring};
use super::{VaultConfig, VaultError, WRITABLE, print_message};
use crate::Technique;

/// Where a vault's pages come from.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum Origin {
    /// A `Backing`, which the vault gives up while it is parked.
    Secret,
    /// A `Backing` whose contents are not kept between scopes.
    Stack,
    /// The area's own pages, which are never parked, since they may be run at any time.
    Code,
    /// An arena of readable pages.
    Readable,
    /// The host, which had given the pages this protection.
    Adopted(ProtFlags),
}

pub(super) struct VaultPages {
    pub config: Checked<VaultConfig>,
    pub origin: Checked<Origin>,
    pub area: Area,
    /// The start and the length of the bytes.
    span: Checked<(usize, usize)>,
    /// Under keys and pages: the encrypted copy matches the pages, so a write must drop it.
    has_copy: AtomicBool,
    state: CheckedMutex<PageState>,
}

pub(super) struct PageState {
    /// The pages' current protection and key. `None` while there are no pages.
    protection: Option<(ProtFlags, Key)>,
    key: Option<Key>,
    /// The scopes without a protection key: each one's thread, and whether it writes.
    scopes: Vec<(usize, bool)>,
    /// Under cipher: a scope that writes has begun since `copy` was made.
    is_dirty: bool,
    /// The tag and the ciphertext. An integrity-only vault has a tag alone.
    copy: Option<(AuthTag, Vec<u8>)>,
    pub backing_kind: BackingKind,
}

/// All but the copy, which has its own tag.
impl Hash for PageState {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.protection, self.key, &self.scopes, self.is_dirty, self.backing_kind).hash(hasher);
    }
}

impl VaultPages {
    /// Places the bytes so that they end within `alignment` of the upper guard page, or at the
    /// start of an adopted area.
    pub fn new(
        config: VaultConfig,
        origin: Origin,
        area: Area,
        length: usize,
        alignment: usize,
    ) -> Self {
        let start = match origin {
            Origin::Adopted(_) => area.pages().start,
            _ => area.pages().end - length.next_multiple_of(alignment),
        };
        let (protection, key, scopes, is_dirty, copy) = Default::default();
        let state = PageState {
            protection,
            key,
            scopes,
            is_dirty,
            copy,
            backing_kind: BackingKind::Swappable,
        };
        Self {
            config: Checked::new(config),
            origin: Checked::new(origin),
            area,
            span: Checked::new((start, length)),
            has_copy: false.into(),
            state: CheckedMutex::new(state),
        }
    }

    #[inline(always)]
    pub fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut(self.start()));
        NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), self.length())
    }

    #[inline(always)]
    fn start(&self) -> usize {
        self.span.0
    }

    #[inline(always)]
    fn length(&self) -> usize {
        self.span.1
    }

    pub fn is_parkable(&self) -> bool {
        matches!(*self.origin, Origin::Secret | Origin::Stack)
    }

    #[inline(always)]
    pub fn lock(&self) -> CheckedGuard<'_, PageState> {
        self.state.lock()
    }

    /// Begins a scope that is open to every thread. The vault is resident.
    #[inline(always)]
    pub fn enter(&self, writable: bool) -> Result<(), VaultError> {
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
        let index = state.scopes.iter().rposition(|&scope| scope == own);
        ensure(index.map(|index| state.scopes.swap_remove(index)).is_some());
        self.close_unneeded(&mut state);
    }

    /// `None` if this thread has no scope from [`enter`](Self::enter). Otherwise, true if one
    /// writes.
    pub fn entered_here(&self, state: &PageState) -> Option<bool> {
        state.scopes.iter().filter(|scope| scope.0 == this_thread()).map(|scope| scope.1).max()
    }

    /// In a forked child, forgets the scopes of other threads, and counts this thread's.
    pub fn keep_own_scopes(&self, state: &mut PageState) -> u64 {
        state.scopes.retain(|scope| scope.0 == this_thread());
        if *self.origin == Origin::Secret && state.scopes.is_empty() {
            state.is_dirty = false;
        }
        state.scopes.len() as u64
    }

    /// Closes whatever the remaining scopes do not need.
    #[inline(always)]
    pub fn close_unneeded(&self, state: &mut PageState) {
        if !self.is_ciphered() {
            self.close_or_die(state);
        } else if state.scopes.is_empty() {
            if std::mem::take(&mut state.is_dirty) {
                self.encipher(state);
            } else if self.config.is_secret {
                // SAFETY: the last scope has ended, and the pages are writable.
                unsafe { wipe(self.bytes().as_ptr().cast(), self.length()) };
            }
        }
    }

    #[inline(always)]
    fn close_or_die(&self, state: &mut PageState) {
        if self.update(state).is_err() {
            print_message([&self.config.label, " cannot be closed: raise vm.max_map_count"]);
            std::process::abort();
        }
    }

    /// True if the vault is encrypted between scopes. A stack is only wiped, whatever its
    /// technique.
    #[inline(always)]
    fn is_ciphered(&self) -> bool {
        self.config.technique == Technique::Cipher && *self.origin != Origin::Stack
    }

    /// The protection and key that the current scopes need.
    #[inline(always)]
    fn wanted(&self, state: &PageState) -> (ProtFlags, Key) {
        let most = match *self.origin {
            Origin::Adopted(protection) => protection,
            _ => WRITABLE,
        };
        let is_written = state.scopes.iter().any(|scope| scope.1);
        let is_read = self.config.is_secret && !state.scopes.is_empty();
        if let Some(key) = self.config.code_key.filter(|_| !is_written) {
            let readable = (ProtFlags::READ | ProtFlags::EXEC, Key::HOST);
            return if is_read { readable } else { (ProtFlags::EXEC, key) };
        }
        match state.key {
            Some(key) if !is_written && !is_read => (most, key),
            Some(_) => (most, Key::HOST),
            None if is_written || self.config.technique == Technique::Cipher => (most, Key::HOST),
            None if is_read || !self.config.is_secret => (ProtFlags::READ, Key::HOST),
            None => (ProtFlags::empty(), Key::HOST),
        }
    }

    #[inline(always)]
    fn update(&self, state: &mut PageState) -> Result<(), Errno> {
        self.set(state, self.wanted(state))
    }

    #[inline(always)]
    fn set(&self, state: &mut PageState, new: (ProtFlags, Key)) -> Result<(), Errno> {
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
}

impl Keyed for VaultPages {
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

/// An id that differs between live threads, and stays the same across a fork.
#[inline(always)]
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| ptr::from_ref(mark).addr())
}
