//! The state that a vault's handles share, and the scopes that open it.

use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use cofferdam_os::checked::CheckedWord;
use cofferdam_os::pkey::{HoldError, KeyKind, KeyScope, ScopedPages};
use cofferdam_os::signals;
use rustix::mm::ProtFlags;

use super::area::Area;
use super::keyring::Keyring;
use super::pages::{Origin, VaultPages};
use super::scrub::out_of_line;
use super::{VaultConfig, VaultError, WRITABLE, raw_scope, registry, resident};
use crate::Technique;

/// In [`VaultState::holds`]: the vault has its pages.
pub(super) const RESIDENT: u64 = 1 << 31;

pub(crate) struct VaultState {
    /// The pages, which have a protection key only while they are resident.
    pub(super) scoped: ScopedPages<VaultPages>,
    /// [`RESIDENT`], and the count of [`ResidencyGuard`]s. A scope that holds a protection key
    /// needs no guard.
    pub(super) holds: CheckedWord,
    /// The vault has been opened since parking last passed it over.
    pub(super) is_recent: AtomicBool,
    pub(super) is_pinned: AtomicBool,
    /// The vault's place in the queue for parking.
    pub(super) queue_position: AtomicU64,
    handles: CheckedWord,
}

/// Owns a vault, which is wiped when the last handle goes.
pub(crate) struct Handle(Arc<VaultState>);

/// Keeps a vault resident.
pub(super) struct ResidencyGuard<'a>(pub &'a VaultState);

/// Keeps a vault open on this thread.
#[derive(Hash)]
pub(super) struct Scope<'a> {
    // Fields are dropped in order.
    _cleanup: ScopeCleanup<'a>,
    _key: Option<KeyScope<'a>>,
    _unkeyed: Option<UnkeyedScope<'a>>,
}

/// Clears the registers and notes a write, just before a scope closes the pages.
struct ScopeCleanup<'a> {
    pages: &'a VaultPages,
    writable: bool,
}

/// A scope without a protection key, which opens the pages to every thread.
struct UnkeyedScope<'a> {
    hold: ResidencyGuard<'a>,
    writable: bool,
    on_this_thread: PhantomData<*mut ()>,
}

impl Handle {
    /// A vault of zeros. `alignment` is at most a page.
    pub(super) fn new(
        config: VaultConfig,
        length: usize,
        alignment: usize,
    ) -> Result<Self, VaultError> {
        let (origin, idle) = match config.technique {
            _ if config.code_key.is_some() => (Origin::Code, ProtFlags::empty()),
            _ if config.is_secret => (Origin::Secret, ProtFlags::empty()),
            Technique::Cipher => (Origin::Readable, WRITABLE),
            _ => (Origin::Readable, ProtFlags::READ),
        };
        Self::of(VaultPages::new(config, origin, Area::new(length, idle)?, length, alignment))
    }

    pub(super) fn stack(config: VaultConfig, length: usize) -> Result<Self, VaultError> {
        let area = Area::new(length, ProtFlags::empty())?;
        let length = area.len();
        Self::of(VaultPages::new(config, Origin::Stack, area, length, 1))
    }

    /// # Safety
    /// The pages are mapped with `protection`, and are the vault's alone until it is dropped.
    pub(super) unsafe fn adopt(
        config: VaultConfig,
        pages: Range<usize>,
        protection: ProtFlags,
    ) -> Result<Self, VaultError> {
        let length = pages.len();
        Self::of(VaultPages::new(
            config,
            Origin::Adopted(protection),
            Area::of_host(pages),
            length,
            1,
        ))
    }

    fn of(pages: VaultPages) -> Result<Self, VaultError> {
        super::add_hooks();
        signals::install()?;
        if pages.is_parkable() || pages.config.technique == Technique::Cipher {
            Keyring::get(pages.config.must_lock)?;
        }
        let kind = if pages.config.is_secret { KeyKind::Secret } else { KeyKind::Readable };
        let (holds, is_recent, is_pinned, queue_position) = Default::default();
        let (scoped, handles) = (ScopedPages::new(pages, kind), CheckedWord::new(1));
        let vault =
            Arc::new(VaultState { scoped, holds, is_recent, is_pinned, queue_position, handles });
        registry::add(&vault)?;
        let handle = Self(vault);
        resident::admit_new(&handle.0)?;
        Ok(handle)
    }

    /// Begins a scope that lasts until [`close`](VaultState::close), or the end of this thread.
    pub fn open(&self, writable: bool) -> Result<(), VaultError> {
        raw_scope::open(self, writable)
    }
}

impl Deref for Handle {
    type Target = VaultState;

    #[inline(always)]
    fn deref(&self) -> &VaultState {
        &self.0
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.handles.add(1);
        Self(self.0.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A vault that could not be wiped keeps its addresses for ever.
        if self.handles.add(-1) == 0 && resident::retire(self).is_ok() {
            registry::remove(self);
        }
    }
}

impl VaultState {
    #[inline(always)]
    pub(super) fn pages(&self) -> &VaultPages {
        self.scoped.pages()
    }

    #[inline(always)]
    pub fn config(&self) -> &VaultConfig {
        &self.pages().config
    }

    #[inline(always)]
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.pages().bytes()
    }

    pub fn has_key(&self) -> bool {
        self.scoped.has_key()
    }

    pub fn is_adopted(&self) -> bool {
        matches!(*self.pages().origin, Origin::Adopted(_))
    }

    /// Runs `body` with the vault open.
    #[inline(always)]
    pub fn with<R>(&self, writable: bool, body: impl FnOnce() -> R) -> Result<R, VaultError> {
        let pages = self.pages();
        // The fast path builds no `Scope`, which would live in memory and cost half as much again.
        if self.allows(writable)
            && let Some(_key) = self.scoped.open_if_keyed(writable)
        {
            let _cleanup = ScopeCleanup { pages, writable };
            return Ok(out_of_line(body));
        }
        let _scope = self.scope(writable)?;
        Ok(out_of_line(body))
    }

    /// Ends this thread's latest scope from [`Handle::open`]. `false` if there is none.
    pub fn close(&self) -> bool {
        raw_scope::close(self)
    }

    /// `None` if this thread has no scope. Otherwise, true if one of its scopes writes.
    pub fn opened_here(&self) -> Option<bool> {
        let entered =
            self.try_hold().and_then(|_hold| self.pages().entered_here(&self.pages().lock()));
        self.scoped.opened_here().max(entered)
    }

    /// Pins or unpins the vault. A pinned vault keeps its pages and its protection key while
    /// closed.
    pub fn set_pinned(&self, pinned: bool) -> Result<(), VaultError> {
        let _hold = pinned.then(|| self.hold()).transpose()?;
        if self.config().technique == Technique::Keys && !self.scoped.set_pinned(pinned) {
            return Err(VaultError::NoKey);
        }
        resident::set_pinned(self, pinned);
        Ok(())
    }

    pub(super) fn scope(&self, writable: bool) -> Result<Scope<'_>, VaultError> {
        if !self.allows(writable) {
            return Err(VaultError::ReadOnly);
        }
        let config = self.config();
        if config.technique != Technique::Keys {
            return self.enter(self.hold()?, writable);
        } else if let Some(key) = self.scoped.open_if_keyed(writable) {
            return Ok(self.scope_with(key, writable));
        }
        let hold = self.hold()?;
        // Reading an integrity-only vault needs no key.
        if config.is_secret || writable {
            let open = if config.may_fall_back { ScopedPages::try_open } else { ScopedPages::open };
            match open(&self.scoped, writable) {
                Ok(key) => return Ok(self.scope_with(key, writable)),
                Err(HoldError::System(errno)) => return Err(errno.into()),
                Err(_) if config.may_fall_back => {}
                Err(HoldError::Inherited) => return Err(VaultError::KeysInherited),
                Err(_) => return Err(VaultError::NoKey),
            }
        }
        self.enter(hold, writable)
    }

    #[inline(always)]
    fn allows(&self, writable: bool) -> bool {
        !writable || *self.pages().origin != Origin::Adopted(ProtFlags::READ)
    }

    #[inline(always)]
    fn scope_with<'a>(&'a self, key: KeyScope<'a>, writable: bool) -> Scope<'a> {
        Scope {
            _cleanup: ScopeCleanup { pages: self.pages(), writable },
            _key: Some(key),
            _unkeyed: None,
        }
    }

    #[inline(always)]
    fn enter<'a>(
        &'a self,
        hold: ResidencyGuard<'a>,
        writable: bool,
    ) -> Result<Scope<'a>, VaultError> {
        let pages = self.pages();
        pages.enter(writable)?;
        let unkeyed = UnkeyedScope { hold, writable, on_this_thread: PhantomData };
        Ok(Scope {
            _cleanup: ScopeCleanup { pages, writable },
            _key: None,
            _unkeyed: Some(unkeyed),
        })
    }

    #[inline(always)]
    fn hold(&self) -> Result<ResidencyGuard<'_>, VaultError> {
        match self.try_hold() {
            Some(hold) => {
                self.is_recent.store(true, Relaxed);
                Ok(hold)
            }
            None => resident::admit(self),
        }
    }

    #[inline(always)]
    pub(super) fn try_hold(&self) -> Option<ResidencyGuard<'_>> {
        let add = |holds: u64| (holds & RESIDENT != 0).then(|| holds + 1);
        self.holds.update(add).map(|_| ResidencyGuard(self))
    }
}

impl Drop for ResidencyGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.holds.add(-1);
    }
}

impl Hash for Handle {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

impl Hash for ScopeCleanup<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (ptr::from_ref(self.pages), self.writable).hash(hasher);
    }
}

impl Hash for UnkeyedScope<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (ptr::from_ref(self.hold.0), self.writable).hash(hasher);
    }
}

impl Drop for ScopeCleanup<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.pages.config.is_secret {
            // The next signal or core dump would write the registers to memory.
            cofferdam_os::scrub::clear_registers();
            if self.writable {
                self.pages.note_write();
            }
        }
    }
}

impl Drop for UnkeyedScope<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.hold.0.pages().leave(self.writable);
    }
}
