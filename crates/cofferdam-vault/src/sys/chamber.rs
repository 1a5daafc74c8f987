//! A vault's life, and its scopes.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use cofferdam_os::pkey::{HoldError, KeyKind, KeyScope, ScopedPages};
use cofferdam_os::signals;
use rustix::mm::ProtFlags;

use super::area::Area;
use super::keyring::Keyring;
use super::room::{Origin, Room};
use super::scrub::apart;
use super::{Plan, Trouble, WRITABLE, directory, residents, unscoped};
use crate::Technique;

/// In [`Chamber::holds`]: it has its pages.
pub(super) const RESIDENT: usize = 1 << 63;

pub(crate) struct Chamber {
    /// It has a protection key only while it is resident.
    pub(super) tenancy: ScopedPages<Room>,
    /// How many keep it from being parked, besides the scopes that hold its protection key.
    pub(super) holds: AtomicUsize,
    /// It has been opened since it was last passed over for parking.
    pub(super) is_recent: AtomicBool,
    pub(super) is_pinned: AtomicBool,
    /// Its place in the queue for parking.
    pub(super) turn: AtomicU64,
    handles: AtomicUsize,
}

/// Owns a vault, which is wiped when the last handle goes.
pub(crate) struct Handle(Arc<Chamber>);

/// Keeps a vault resident.
pub(super) struct Hold<'a>(pub &'a Chamber);

/// Keeps a vault open on this thread.
pub(super) struct Scope<'a> {
    // Fields are dropped in order.
    _tidying: Tidying<'a>,
    _key: Option<KeyScope<'a>>,
    _entry: Option<Entry<'a>>,
}

/// What must come just before a scope ends.
struct Tidying<'a> {
    room: &'a Room,
    writable: bool,
}

/// The way in for a scope that has no protection key.
struct Entry<'a> {
    hold: Hold<'a>,
    writable: bool,
    on_this_thread: PhantomData<*mut ()>,
}

impl Handle {
    /// A vault of zeros. `alignment` is at most a page.
    pub(super) fn new(plan: Plan, length: usize, alignment: usize) -> Result<Self, Trouble> {
        let (origin, idle) = match plan.technique {
            _ if plan.is_secret => (Origin::Secret, ProtFlags::empty()),
            Technique::Cipher => (Origin::Readable, WRITABLE),
            _ => (Origin::Readable, ProtFlags::READ),
        };
        Self::of(Room::new(plan, origin, Area::new(length, idle)?, length, alignment))
    }

    pub(super) fn stack(plan: Plan, length: usize) -> Result<Self, Trouble> {
        let area = Area::new(length, ProtFlags::empty())?;
        let length = area.len();
        Self::of(Room::new(plan, Origin::Stack, area, length, 1))
    }

    /// # Safety
    /// The pages are mapped with `protection`, and are the vault's alone until it is dropped.
    pub(super) unsafe fn adopt(
        plan: Plan,
        pages: Range<usize>,
        protection: ProtFlags,
    ) -> Result<Self, Trouble> {
        let length = pages.len();
        Self::of(Room::new(plan, Origin::Adopted(protection), Area::of_host(pages), length, 1))
    }

    fn of(room: Room) -> Result<Self, Trouble> {
        super::add_hooks();
        signals::install()?;
        if room.is_parkable() || room.plan.technique == Technique::Cipher {
            Keyring::get(room.plan.must_lock)?;
        }
        let kind = if room.plan.is_secret { KeyKind::Secret } else { KeyKind::Readable };
        let (holds, is_recent, is_pinned, turn) = Default::default();
        let (tenancy, handles) = (ScopedPages::new(room, kind), 1.into());
        let chamber = Arc::new(Chamber { tenancy, holds, is_recent, is_pinned, turn, handles });
        directory::add(&chamber)?;
        let handle = Self(chamber);
        residents::admit_new(&handle.0)?;
        Ok(handle)
    }

    /// Begins a scope that lasts until [`close`](Chamber::close), or the end of this thread.
    pub fn open(&self, writable: bool) -> Result<(), Trouble> {
        unscoped::open(self, writable)
    }
}

impl Deref for Handle {
    type Target = Chamber;

    #[inline(always)]
    fn deref(&self) -> &Chamber {
        &self.0
    }
}

impl Clone for Handle {
    fn clone(&self) -> Self {
        self.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // A vault that could not be cleared away keeps its addresses for ever.
        if self.handles.fetch_sub(1, AcqRel) == 1 && residents::retire(self).is_ok() {
            directory::remove(self);
        }
    }
}

impl Chamber {
    #[inline(always)]
    pub(super) fn room(&self) -> &Room {
        self.tenancy.pages()
    }

    #[inline(always)]
    pub fn plan(&self) -> &Plan {
        &self.room().plan
    }

    #[inline(always)]
    pub fn bytes(&self) -> NonNull<[u8]> {
        self.room().bytes()
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.room().origin, Origin::Adopted(_))
    }

    /// Runs `body` with the vault open.
    #[inline(always)]
    pub fn with<R>(&self, writable: bool, body: impl FnOnce() -> R) -> Result<R, Trouble> {
        let room = self.room();
        // A `Scope` would live in memory, and cost half as much again.
        if room.plan.technique == Technique::Keys
            && self.allows(writable)
            && let Some(_key) = self.tenancy.open_if_keyed(writable)
        {
            let _tidying = Tidying { room, writable };
            return Ok(apart(body));
        }
        let _scope = self.scope(writable)?;
        Ok(apart(body))
    }

    /// Ends this thread's latest scope from [`Handle::open`]. `false` if there is none.
    pub fn close(&self) -> bool {
        unscoped::close(self)
    }

    /// Whether this thread may write, if it has a scope.
    pub fn opened_here(&self) -> Option<bool> {
        let entered =
            self.try_hold().and_then(|_hold| self.room().entered_here(&self.room().lock()));
        self.tenancy.opened_here().max(entered)
    }

    /// Says whether it keeps its pages and its protection key while it is closed.
    pub fn set_pinned(&self, pinned: bool) -> Result<(), Trouble> {
        let _hold = pinned.then(|| self.hold()).transpose()?;
        if self.plan().technique == Technique::Keys && !self.tenancy.set_pinned(pinned) {
            return Err(Trouble::NoKey);
        }
        residents::set_pinned(self, pinned);
        Ok(())
    }

    pub(super) fn scope(&self, writable: bool) -> Result<Scope<'_>, Trouble> {
        if !self.allows(writable) {
            return Err(Trouble::ReadOnly);
        }
        let plan = self.plan();
        if plan.technique != Technique::Keys {
            return self.enter(self.hold()?, writable);
        } else if let Some(key) = self.tenancy.open_if_keyed(writable) {
            return Ok(self.scope_with(key, writable));
        }
        let hold = self.hold()?;
        // What everybody may read needs no key for that.
        if plan.is_secret || writable {
            let open = if plan.may_fall_back { ScopedPages::try_open } else { ScopedPages::open };
            match open(&self.tenancy, writable) {
                Ok(key) => return Ok(self.scope_with(key, writable)),
                Err(HoldError::System(errno)) => return Err(errno.into()),
                Err(_) if plan.may_fall_back => {}
                Err(HoldError::Inherited) => return Err(Trouble::KeysInherited),
                Err(_) => return Err(Trouble::NoKey),
            }
        }
        self.enter(hold, writable)
    }

    #[inline(always)]
    fn allows(&self, writable: bool) -> bool {
        !writable || self.room().origin != Origin::Adopted(ProtFlags::READ)
    }

    #[inline(always)]
    fn scope_with<'a>(&'a self, key: KeyScope<'a>, writable: bool) -> Scope<'a> {
        Scope { _tidying: Tidying { room: self.room(), writable }, _key: Some(key), _entry: None }
    }

    #[inline(always)]
    fn enter<'a>(&'a self, hold: Hold<'a>, writable: bool) -> Result<Scope<'a>, Trouble> {
        let room = self.room();
        room.enter(writable)?;
        let entry = Entry { hold, writable, on_this_thread: PhantomData };
        Ok(Scope { _tidying: Tidying { room, writable }, _key: None, _entry: Some(entry) })
    }

    #[inline(always)]
    fn hold(&self) -> Result<Hold<'_>, Trouble> {
        match self.try_hold() {
            Some(hold) => {
                self.is_recent.store(true, Relaxed);
                Ok(hold)
            }
            None => residents::admit(self),
        }
    }

    #[inline(always)]
    pub(super) fn try_hold(&self) -> Option<Hold<'_>> {
        let add = |holds: usize| (holds & RESIDENT != 0).then(|| holds + 1);
        self.holds.fetch_update(Acquire, Relaxed, add).ok().map(|_| Hold(self))
    }
}

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.holds.fetch_sub(1, Release);
    }
}

impl Drop for Tidying<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.room.plan.is_secret {
            // The next signal or core dump would write them out.
            cofferdam_os::scrub::clear_registers();
            if self.writable {
                self.room.note_write();
            }
        }
    }
}

impl Drop for Entry<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.hold.0.room().leave(self.writable);
    }
}
