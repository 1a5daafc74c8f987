//! Which cache holds the translation of which guest code, and when a translation is out of date.
//!
//! Code that is mapped straight from sealed files goes into a [`FileCache`], which all domains of
//! an image share, and which depends on nothing that a guest can change. The files that the image
//! had when it was frozen are *fixed*. Those that a domain loads afterwards are *late*: only the
//! table of a domain that has one mapped leads to its code.
//!
//! All other code, such as a JIT's, goes into a cache of the domain's *own*. A change to a page
//! that it came from puts it in doubt: nothing enters it until its sources have been compared, and
//! what differs has been forgotten.

use std::ffi::OsStr;
use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use cofferdam_translate::Mark;
use rustix::io::Errno;

use super::file_cache::{FileCache, Pause, Request};
use super::own_cache::{Candidate, OwnCache};
use super::piece::{Original, code_of, function_around, module_at};
use super::sources::{Sources, is_among, read_executable};
use super::sys::code::CodeMemory;
use super::sys::{GuestThread, TRAMPOLINES};
use crate::engine::Roots;
use crate::engine::errors::no_room;
use crate::memory::{GuestMemory, MemoryManager, PAGE, Rights, Snapshot, page_down};
use crate::report::Module;
use crate::{Error, ErrorKind, Result};

const LONGEST_INSTRUCTION: u64 = 15;

/// The fixed code of a frozen image, or of a process that has lent it to others.
pub(super) struct SharedCode {
    modules: Arc<[Module]>,
    /// Where branch targets are guessed from, so that no domain can influence another's code.
    /// `None` if all who run the code are in one domain.
    snapshot: Option<Arc<Snapshot>>,
    cache: Mutex<Arc<FileCache>>,
}

impl SharedCode {
    /// The current cache, or a new one if that is `full` or is a fork's parent's.
    fn cache(&self, full: Option<&Arc<FileCache>>) -> Result<Arc<FileCache>> {
        let mut cache = self.cache.lock();
        if !cache.memory.is_ours() || full.is_some_and(|full| Arc::ptr_eq(full, &cache)) {
            *cache = cache.successor()?;
        }
        Ok(cache.clone())
    }
}

/// The translations that one domain runs. A method that takes the thread may attach it to other code.
pub(super) struct Code {
    fixed: Arc<FileCache>,
    /// Where `fixed` comes from. If `None`, it is this domain's alone, and covers all of `modules`.
    shared: Option<Arc<SharedCode>>,
    /// Some of the shared code's files have yet to be mapped.
    is_early: bool,
    /// Every executable mapping of a sealed file.
    modules: Arc<[Module]>,
    own: Option<Own>,
    unwatched: Unwatched,
}

/// A domain's own cache. Its look-up table replaces the fixed cache's, and takes on that one's
/// entries as they are missed.
struct Own {
    /// Lanes that may be running it hold it too.
    cache: Arc<OwnCache>,
    sources: Sources,
    is_in_doubt: bool,
}

impl Own {
    fn cache_mut(&mut self, memory: &mut MemoryManager) -> &mut OwnCache {
        memory.halt_lanes();
        Arc::get_mut(&mut self.cache).expect("a lane that has halted holds no code")
    }

    /// Compares the sources, and forgets the translations of those that have changed.
    fn settle(&mut self, memory: &mut MemoryManager, modules: &[Module]) -> Result<()> {
        memory.halt_lanes();
        let changed = self.sources.take_changed(memory, modules).map_err(cannot_watch)?;
        self.cache_mut(memory).forget(&changed)?;
        self.is_in_doubt = false;
        Ok(())
    }
}

/// The caches that a thread is attached to.
#[derive(Clone)]
pub(super) struct Caches {
    pub fixed: Arc<FileCache>,
    own: Option<Arc<OwnCache>>,
}

impl Caches {
    /// The mark that covers a host address, and that address as an offset.
    pub fn mark(&self, host_address: usize) -> Option<(Mark, u32)> {
        self.fixed.mark(host_address).or_else(|| self.own.as_ref()?.mark(host_address))
    }
}

/// The progress of an instruction that writes to its own page. It could never finish if that page
/// were watched, so it is translated alone and run once.
#[derive(Clone, Copy, PartialEq)]
enum Unwatched {
    No,
    /// The next translation is of that instruction.
    Next,
    /// The instruction's translation is in the domain's own cache, and must not be used again.
    Done,
}

impl Code {
    pub fn new(fixed: Arc<FileCache>) -> Self {
        let (shared, is_early, modules, own) = Default::default();
        Self { fixed, shared, is_early, modules, own, unwatched: Unwatched::No }
    }

    pub fn shared(shared: &Arc<SharedCode>, is_early: bool) -> Result<Self> {
        let modules = if is_early { Arc::default() } else { shared.modules.clone() };
        Ok(Self {
            shared: Some(shared.clone()),
            is_early,
            modules,
            ..Self::new(shared.cache(None)?)
        })
    }

    /// The fixed code, for the domain's other processes. Files that are mapped after this are late.
    pub fn lend(
        &mut self,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<Arc<SharedCode>> {
        memory.code_changes.layout |= std::mem::take(&mut self.is_early);
        self.catch_up(memory, thread)?;
        let (modules, cache) = (self.modules.clone(), Mutex::new(self.fixed.clone()));
        let new = || Arc::new(SharedCode { modules, snapshot: None, cache });
        Ok(self.shared.get_or_insert_with(new).clone())
    }

    pub fn is_from(&self, shared: &Arc<SharedCode>) -> bool {
        self.shared.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, shared))
    }

    pub fn memory(&self) -> &Arc<CodeMemory> {
        &self.fixed.memory
    }

    pub fn modules(&self) -> Arc<[Module]> {
        self.modules.clone()
    }

    /// The fixed code of a checkpoint whose memory is `snapshot`.
    pub fn share(&self, snapshot: &Arc<Snapshot>) -> Result<Arc<SharedCode>> {
        let cache = match &self.shared {
            Some(shared)
                if shared.snapshot.is_some() && shared.modules.len() == self.modules.len() =>
            {
                return Ok(shared.clone());
            }
            Some(_) => self.fixed.successor()?,
            None => self.fixed.clone(),
        };
        let (modules, snapshot) = (self.modules.clone(), Some(snapshot.clone()));
        Ok(Arc::new(SharedCode { modules, snapshot, cache: Mutex::new(cache) }))
    }

    /// Follows a rollback of `memory`.
    #[inline]
    pub fn return_to(
        &mut self,
        shared: &Arc<SharedCode>,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<()> {
        memory.code_changes.layout = false;
        if !Arc::ptr_eq(&self.modules, &shared.modules) {
            self.modules = shared.modules.clone();
        }
        if !self.is_from(shared) {
            self.set_fixed(shared.cache(None)?, memory, thread);
            self.shared = Some(shared.clone());
        }
        if self.unwatched != Unwatched::No {
            self.unwatched = Unwatched::No;
            self.clear_own(memory, thread);
        }
        self.catch_up(memory, thread)
    }

    /// Drops the translations that changes to `memory` have outdated.
    #[inline(always)]
    pub fn catch_up(&mut self, memory: &mut MemoryManager, thread: &mut GuestThread) -> Result<()> {
        if memory.code_changes == Default::default() {
            Ok(())
        } else {
            self.apply_changes(memory, thread)
        }
    }

    #[cold]
    fn apply_changes(
        &mut self,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<()> {
        if memory.code_changes.layout {
            let modules = memory.modules();
            let may_yet_come = |module: &Module| {
                let mut there = memory.table().overlapping(&module.range).iter();
                self.is_early && !there.any(|mapping| mapping.rights.contains(Rights::EXEC))
            };
            let mut missing = self.fixed_modules().iter().filter(|it| !is_among(it, &modules));
            let (is_complete, is_valid) =
                (missing.clone().next().is_none(), missing.all(may_yet_come));
            self.is_early &= is_valid && !is_complete;
            if !is_valid {
                self.set_fixed(self.fixed.successor()?, memory, thread);
                self.shared = None;
            }
            self.modules = modules;
        }
        if std::mem::take(&mut memory.code_changes).watched
            && let Some(own) = &mut self.own
        {
            own.cache_mut(memory).withdraw();
            own.is_in_doubt = true;
            self.attach(thread);
        }
        Ok(())
    }

    /// Lets the instruction at `host_address` finish a write to a watched page.
    pub fn let_write(&mut self, host_address: usize) {
        if self.fixed.memory.offset_of(host_address).is_none() {
            self.unwatched = Unwatched::Next;
        }
    }

    /// Where to enter the translation of `address`, or `None` if that is not code.
    pub fn entry(
        &mut self,
        address: u32,
        publish: bool,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<Option<(Arc<CodeMemory>, u32)>> {
        let unwatched = std::mem::replace(&mut self.unwatched, Unwatched::No);
        if unwatched == Unwatched::Done {
            self.clear_own(memory, thread);
        }
        self.catch_up(memory, thread)?;
        if memory.check(address.into(), 1, Rights::EXEC).is_err() {
            return Ok(None);
        }
        for _ in 0..2 {
            if let Some(module) = module_at(self.fixed_modules(), address) {
                let Some(entry) = self.fixed_entry(module, address, publish, memory)? else {
                    self.replace_fixed(memory, thread)?;
                    continue;
                };
                if let Some(own) = &self.own
                    && publish
                    && !own.cache.publish_beneath(address, entry, true)?
                {
                    self.drop_own(memory, thread);
                }
                return Ok(Some((self.fixed.memory.clone(), entry)));
            } else if let Some(entry) = self.late_entry(address, publish, memory, thread)? {
                return Ok(Some((self.fixed.memory.clone(), entry)));
            } else if let Some(found) =
                self.own_entry(address, publish, unwatched, memory, thread)?
            {
                return Ok(Some(found));
            } else {
                self.drop_own(memory, thread);
            }
        }
        Err(Error::new(ErrorKind::System, "the code cache is full"))
    }

    /// Translates what `roots` may run of the fixed code, until the cache is full, and stores it.
    pub fn prepare(&self, roots: &Roots, memory: &MemoryManager) -> Result<()> {
        let modules = self.fixed_modules();
        let entry = |module: &Module, address| self.fixed_entry(module, address, false, memory);
        super::prepare::translate_ahead(roots, modules, &self.fixed, entry)?;
        self.fixed.save();
        Ok(())
    }

    pub fn name_guest(&self, name: &OsStr) {
        self.fixed.store.name_guest(name);
    }

    pub fn is_from_file(&self, address: u32) -> bool {
        module_at(&self.modules, address).is_some()
    }

    /// True if the guest is in the midst of a write to its own code.
    pub fn is_stepping(&self) -> bool {
        self.unwatched != Unwatched::No
    }

    pub fn caches(&self) -> Caches {
        Caches { fixed: self.fixed.clone(), own: self.own.as_ref().map(|own| own.cache.clone()) }
    }

    /// Where a thread was interrupted at `address`. The code must have caught up.
    pub fn take_pause(&self, address: u32) -> Option<Pause> {
        self.fixed.take_pause(address).filter(|_| !self.is_stepping() && !self.is_early)
    }

    fn fixed_modules(&self) -> &[Module] {
        self.shared.as_ref().map_or(&self.modules, |shared| &shared.modules)
    }

    fn fixed_entry(
        &self,
        module: &Module,
        address: u32,
        publish: bool,
        memory: &MemoryManager,
    ) -> Result<Option<u32>> {
        let modules = self.fixed_modules();
        let likely_target = |slot: u32| {
            let target = match self.shared.as_ref().and_then(|shared| shared.snapshot.as_ref()) {
                Some(snapshot) => {
                    u32::from_le_bytes(snapshot.bytes(slot.into(), 4)?.try_into().ok()?)
                }
                None => memory.read_value(slot.into()).ok()?,
            };
            (!code_of(module_at(modules, target)?).is_lazy_binding(target)).then_some(target)
        };
        let request = Request {
            module,
            fixed: Some(modules),
            likely_target: &likely_target,
            room: room_for(modules, memory),
        };
        self.fixed.entry(address, publish, &request)
    }

    /// The entry of code from a late file, if the shared cache will have it.
    fn late_entry(
        &mut self,
        address: u32,
        publish: bool,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<Option<u32>> {
        let module = module_at(&self.modules, address).filter(|it| self.fixed.store.may_share(it));
        let Some(module) = module else { return Ok(None) };
        // A guess would come from this domain's memory, which must not shape another's code.
        let (range, room) = (module.range.clone(), room_for(&self.modules, memory));
        let request = Request { module, fixed: None, likely_target: &|_| None, room };
        let Some(entry) = self.fixed.entry(address, false, &request)? else { return Ok(None) };
        if self.own.is_none() {
            self.ready_own(Unwatched::No, memory, thread)?;
        }
        if let Some(own) = &self.own
            && publish
            && !own.cache.publish_beneath(address, entry, false)?
        {
            self.drop_own(memory, thread);
            return self.late_entry(address, publish, memory, thread);
        }
        // A change to the mapping withdraws its entries, and forgets the returns into it.
        memory.watch(range).map_err(cannot_watch)?;
        Ok(Some(entry))
    }

    fn own_entry(
        &mut self,
        address: u32,
        mut publish: bool,
        unwatched: Unwatched,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<Option<(Arc<CodeMemory>, u32)>> {
        self.ready_own(unwatched, memory, thread)?;
        let Some(Own { cache, sources, .. }) = &mut self.own else { return Ok(None) };
        if let Some(entry) = cache.entry(address, publish, None)? {
            return Ok(Some((cache.memory.clone(), entry)));
        }
        // No thread may write between the copying of the bytes and the watching of their page.
        memory.halt_lanes();
        let page = page_down(address.into());
        let copy;
        let module = module_at(&self.modules, address);
        let (code, extent) = if let Some(module) = module {
            (code_of(module), function_around(module, address))
        } else {
            copy = read_executable(memory, page, page + PAGE + LONGEST_INSTRUCTION);
            let code = cofferdam_translate::Code { start: page as u32, bytes: &copy };
            if unwatched == Unwatched::Next {
                (self.unwatched, publish) = (Unwatched::Done, false);
                (code.only(address), address..address)
            } else {
                (code, page as u32..(page + PAGE - 1) as u32)
            }
        };
        let is_linkable = |target| match module_at(&self.modules, target) {
            Some(other) => module.is_some_and(|module| module.range == other.range),
            None => !TRAMPOLINES.contains(&target),
        };
        let original = Original {
            code,
            module,
            extent,
            is_linkable: &is_linkable,
            likely_target: &|_| None,
            checks_returns: thread.has_shadow(),
        };
        let candidate = Candidate {
            original,
            unit: module.map_or(page..page + PAGE, |module| module.range.clone()),
            room: room_for(&self.modules, memory).min(memory.memory_limit.saturating_mul(2)),
        };
        let Some(entry) = cache.entry(address, publish, Some(&candidate))? else { return Ok(None) };
        let watched = match module {
            Some(module) => sources.add_module(memory, module),
            None if unwatched == Unwatched::Next => Ok(()),
            None => sources.add_bytes(memory, cache.span(address)),
        };
        let found = (cache.memory.clone(), entry);
        watched.inspect_err(|_| self.clear_own(memory, thread)).map_err(cannot_watch)?;
        Ok(Some(found))
    }

    /// Makes sure that there is an own cache, and that all of it is up to date and watched.
    fn ready_own(
        &mut self,
        unwatched: Unwatched,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<()> {
        let Some(own) = &mut self.own else {
            let (cache, sources) =
                (Arc::new(OwnCache::new(&self.fixed.memory)?), Sources::default());
            self.own = Some(Own { cache, sources, is_in_doubt: false });
            self.attach(thread);
            return Ok(());
        };
        if !own.is_in_doubt && !own.sources.is_full() {
            return Ok(());
        }
        // A write that is still to come must not meet a watched page again.
        if unwatched == Unwatched::Next
            || own.sources.is_full()
            || own.cache.is_mostly_forgotten()
            || own.settle(memory, &self.modules).is_err()
        {
            self.clear_own(memory, thread);
        }
        Ok(())
    }

    /// Moves to a new cache of fixed code, since the old one is full or is a fork's parent's.
    pub fn replace_fixed(
        &mut self,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) -> Result<()> {
        let fixed = match &self.shared {
            Some(shared) => shared.cache(Some(&self.fixed))?,
            None => self.fixed.successor()?,
        };
        self.set_fixed(fixed, memory, thread);
        Ok(())
    }

    fn set_fixed(
        &mut self,
        fixed: Arc<FileCache>,
        memory: &mut MemoryManager,
        thread: &mut GuestThread,
    ) {
        self.fixed = fixed;
        self.drop_own(memory, thread);
    }

    fn drop_own(&mut self, memory: &mut MemoryManager, thread: &mut GuestThread) {
        memory.halt_lanes();
        self.own = None;
        memory.stop_watching();
        self.attach(thread);
    }

    fn clear_own(&mut self, memory: &mut MemoryManager, thread: &mut GuestThread) {
        if let Some(own) = &mut self.own {
            own.cache_mut(memory).clear();
            (own.sources, own.is_in_doubt) = (Sources::default(), false);
        }
        memory.stop_watching();
        self.attach(thread);
    }

    fn attach(&self, thread: &mut GuestThread) {
        thread.attach(self.own.as_ref().map_or(&self.fixed.memory, |own| &own.cache.memory));
    }
}

/// The bytes of the host's that a cache may take: enough for the files' code, and half of the
/// guest's limit for other code.
fn room_for(modules: &[Module], memory: &MemoryManager) -> u64 {
    const EXPANSION: u64 = 16;
    let code: u64 = modules.iter().map(|module| module.range.end - module.range.start).sum();
    EXPANSION * code + memory.memory_limit.min(1 << 32) / 2
}

fn cannot_watch(cause: Errno) -> Error {
    no_room("watch code", cause)
}
