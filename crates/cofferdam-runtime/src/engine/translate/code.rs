//! Which cache holds the translation of which guest code, and when a translation is out of date.
//!
//! Code that is mapped straight from sealed files is *fixed*. Once an image is frozen, its fixed
//! code goes into one cache that all of its domains share, and that depends on nothing that a
//! guest can change. All other code (a JIT's, or a library that one domain loads later) goes into a
//! cache of the domain's *own*. A change to a page that it came from puts it in doubt: nothing enters
//! it until its sources have been compared, and what differs has been forgotten.

use std::ops::Range;
use std::sync::Arc;

use cofferdam_os::fork::Mutex;
use cofferdam_translate::Mark;
use rustix::io::Errno;

use super::cache::{Cache, Original};
use super::no_room;
use super::sources::{Sources, is_among, read_executable};
use super::sys::code::CodeMemory;
use super::sys::slot::TRAMPOLINES;
use crate::memory::{GuestMemory, MemoryManager, PAGE, Rights, Snapshot, page_down};
use crate::report::Module;
use crate::{Error, ErrorKind, Result, elf};

const LONGEST_INSTRUCTION: u64 = 15;

/// The fixed code of a frozen image.
pub(in crate::engine) struct SharedCode {
    modules: Arc<[Module]>,
    /// The source of guesses, so that no domain can influence the code of another.
    memory: Arc<Snapshot>,
    cache: Mutex<Arc<Cache>>,
}

impl SharedCode {
    /// The current cache, or a new one if that is `full` or is a fork's parent's.
    fn cache(&self, full: Option<&Arc<Cache>>) -> Result<Arc<Cache>> {
        let mut cache = self.cache.lock();
        if !cache.memory.is_ours() || full.is_some_and(|full| Arc::ptr_eq(full, &cache)) {
            *cache = Arc::new(Cache::new(None)?);
        }
        Ok(cache.clone())
    }
}

pub(super) struct Code {
    fixed: Arc<Cache>,
    /// Without it, `fixed` is this machine's alone and covers all of `modules`.
    shared: Option<Arc<SharedCode>>,
    /// Every executable mapping of a sealed file.
    modules: Arc<[Module]>,
    own: Option<Own>,
    unwatched: Unwatched,
}

/// While there is one, its table is the domain's, and takes on fixed entries as they are missed.
struct Own {
    cache: Cache,
    sources: Sources,
    is_in_doubt: bool,
}

impl Own {
    /// Ends the doubt.
    fn settle(&mut self, space: &mut MemoryManager, modules: &[Module]) -> Result<()> {
        self.cache.forget(&self.sources.take_changed(space, modules).map_err(cannot_watch)?)?;
        self.is_in_doubt = false;
        Ok(())
    }
}

/// An instruction that writes to its own page could never finish if that page were watched.
#[derive(Clone, Copy, PartialEq)]
enum Unwatched {
    No,
    Next,
    /// Its translation is in the domain's own cache, and must not be used again.
    Done,
}

impl Code {
    pub fn new(fixed: Arc<Cache>) -> Self {
        Self { fixed, shared: None, modules: Arc::default(), own: None, unwatched: Unwatched::No }
    }

    pub fn shared(shared: &Arc<SharedCode>) -> Result<Self> {
        let modules = shared.modules.clone();
        Ok(Self { shared: Some(shared.clone()), modules, ..Self::new(shared.cache(None)?) })
    }

    pub fn memory(&self) -> &Arc<CodeMemory> {
        &self.fixed.memory
    }

    pub fn modules(&self) -> Arc<[Module]> {
        self.modules.clone()
    }

    /// The fixed code of a checkpoint whose memory is `memory`.
    pub fn share(&self, memory: &Arc<Snapshot>) -> Result<Arc<SharedCode>> {
        let cache = match &self.shared {
            Some(shared) if shared.modules.len() == self.modules.len() => return Ok(shared.clone()),
            Some(_) => Arc::new(Cache::new(None)?),
            None => self.fixed.clone(),
        };
        let (modules, memory) = (self.modules.clone(), memory.clone());
        Ok(Arc::new(SharedCode { modules, memory, cache: Mutex::new(cache) }))
    }

    /// Follows a rollback of `space`.
    #[inline]
    pub fn return_to(&mut self, shared: &Arc<SharedCode>, space: &mut MemoryManager) -> Result<()> {
        space.code_changes.layout = false;
        if !Arc::ptr_eq(&self.modules, &shared.modules) {
            self.modules = shared.modules.clone();
        }
        if !self.shared.as_ref().is_some_and(|ours| Arc::ptr_eq(ours, shared)) {
            self.set_fixed(shared.cache(None)?, space);
            self.shared = Some(shared.clone());
        }
        if self.unwatched != Unwatched::No {
            self.unwatched = Unwatched::No;
            self.clear_own(space);
        }
        self.catch_up(space)
    }

    pub fn start_afresh(&mut self, space: &mut MemoryManager) -> Result<()> {
        self.replace_fixed(space)
    }

    /// Drops the translations that changes to `space` have outdated.
    #[inline(always)]
    pub fn catch_up(&mut self, space: &mut MemoryManager) -> Result<()> {
        if space.code_changes == Default::default() { Ok(()) } else { self.apply_changes(space) }
    }

    #[cold]
    fn apply_changes(&mut self, space: &mut MemoryManager) -> Result<()> {
        if space.code_changes.layout {
            let modules = space.modules();
            if !self.fixed_modules().iter().all(|old| is_among(old, &modules)) {
                self.set_fixed(Arc::new(Cache::new(None)?), space);
                self.shared = None;
            }
            self.modules = modules;
        }
        if std::mem::take(&mut space.code_changes).watched
            && let Some(own) = &mut self.own
        {
            own.cache.withdraw();
            own.is_in_doubt = true;
            self.attach(space);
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
        space: &mut MemoryManager,
    ) -> Result<Option<(Arc<CodeMemory>, u32)>> {
        let unwatched = std::mem::replace(&mut self.unwatched, Unwatched::No);
        if unwatched == Unwatched::Done {
            self.clear_own(space);
        }
        self.catch_up(space)?;
        if space.check(address.into(), 1, Rights::EXEC).is_err() {
            return Ok(None);
        }
        for _ in 0..2 {
            if let Some(module) = module_at(self.fixed_modules(), address) {
                let Some(entry) = self.fixed_entry(module, address, publish, space)? else {
                    self.replace_fixed(space)?;
                    continue;
                };
                if let Some(own) = &self.own
                    && publish
                    && !own.cache.publish_beneath(address, entry)?
                {
                    self.drop_own(space);
                }
                return Ok(Some((self.fixed.memory.clone(), entry)));
            } else if let Some(found) = self.own_entry(address, publish, unwatched, space)? {
                return Ok(Some(found));
            } else {
                self.drop_own(space);
            }
        }
        Err(Error::new(ErrorKind::System, "the code cache is full"))
    }

    pub fn is_from_file(&self, address: u32) -> bool {
        module_at(&self.modules, address).is_some()
    }

    /// Whether the guest is in the midst of a write to its own code.
    pub fn is_stepping(&self) -> bool {
        self.unwatched != Unwatched::No
    }

    pub fn mark(&self, host_address: usize) -> Option<(Mark, u32)> {
        self.fixed.mark(host_address).or_else(|| self.own.as_ref()?.cache.mark(host_address))
    }

    fn fixed_modules(&self) -> &[Module] {
        self.shared.as_ref().map_or(&self.modules, |shared| &shared.modules)
    }

    fn fixed_entry(
        &self,
        module: &Module,
        address: u32,
        publish: bool,
        space: &MemoryManager,
    ) -> Result<Option<u32>> {
        let modules = self.fixed_modules();
        let likely_target = |slot: u32| {
            let target = match &self.shared {
                Some(shared) => {
                    u32::from_le_bytes(shared.memory.bytes(slot.into(), 4)?.try_into().ok()?)
                }
                None => space.read_value(slot.into()).ok()?,
            };
            (!code_of(module_at(modules, target)?).is_lazy_binding(target)).then_some(target)
        };
        let is_linkable = |target| module_at(modules, target).is_some();
        let (code, extent) = (code_of(module), function_around(module, address));
        let original = Original {
            code,
            module: Some(module),
            extent,
            unit: 0..u64::MAX,
            is_linkable: &is_linkable,
            likely_target: &likely_target,
            room: room_for(modules, space),
            checks_returns: space.slot.checks_returns(),
        };
        self.fixed.entry(address, publish, Some(&original))
    }

    fn own_entry(
        &mut self,
        address: u32,
        mut publish: bool,
        unwatched: Unwatched,
        space: &mut MemoryManager,
    ) -> Result<Option<(Arc<CodeMemory>, u32)>> {
        self.ready_own(unwatched, space)?;
        let Some(Own { cache, sources, .. }) = &mut self.own else { return Ok(None) };
        if let Some(entry) = cache.entry(address, publish, None)? {
            return Ok(Some((cache.memory.clone(), entry)));
        }
        let page = page_down(address.into());
        let copy;
        let module = module_at(&self.modules, address);
        let (code, extent) = if let Some(module) = module {
            (code_of(module), function_around(module, address))
        } else {
            copy = read_executable(space, page, page + PAGE + LONGEST_INSTRUCTION);
            let code = cofferdam_translate::Code { start: page as u32, bytes: &copy };
            if unwatched == Unwatched::Next {
                (self.unwatched, publish) = (Unwatched::Done, false);
                (code.only(address), address..address)
            } else {
                (code, page as u32..(page + PAGE - 1) as u32)
            }
        };
        let fixed = self.shared.as_ref().map_or(&self.modules, |shared| &shared.modules);
        let is_linkable =
            |target| module_at(fixed, target).is_none() && !TRAMPOLINES.contains(&target);
        let original = Original {
            code,
            module,
            extent,
            unit: module.map_or(page..page + PAGE, |module| module.range.clone()),
            is_linkable: &is_linkable,
            likely_target: &|_| None,
            room: room_for(&self.modules, space).min(space.memory_limit.saturating_mul(2)),
            checks_returns: space.slot.checks_returns(),
        };
        let Some(entry) = cache.entry(address, publish, Some(&original))? else { return Ok(None) };
        let watched = match module {
            Some(module) => sources.add_module(space, module),
            None if unwatched == Unwatched::Next => Ok(()),
            None => sources.add_bytes(space, cache.span(address)),
        };
        let found = (cache.memory.clone(), entry);
        watched.inspect_err(|_| self.clear_own(space)).map_err(cannot_watch)?;
        Ok(Some(found))
    }

    /// Makes sure that there is an own cache, and that all of it is up to date and watched.
    fn ready_own(&mut self, unwatched: Unwatched, space: &mut MemoryManager) -> Result<()> {
        let Some(own) = &mut self.own else {
            let (cache, sources) = (Cache::new(Some(&self.fixed))?, Sources::default());
            self.own = Some(Own { cache, sources, is_in_doubt: false });
            self.attach(space);
            return Ok(());
        };
        if !own.is_in_doubt && !own.sources.is_full() {
            return Ok(());
        }
        // In the first case the write is still to come, and must not meet a watched page again.
        if unwatched == Unwatched::Next
            || own.sources.is_full()
            || own.cache.is_mostly_forgotten()
            || own.settle(space, &self.modules).is_err()
        {
            self.clear_own(space);
        }
        Ok(())
    }

    fn replace_fixed(&mut self, space: &mut MemoryManager) -> Result<()> {
        let fixed = match &self.shared {
            Some(shared) => shared.cache(Some(&self.fixed))?,
            None => Arc::new(Cache::new(None)?),
        };
        self.set_fixed(fixed, space);
        Ok(())
    }

    fn set_fixed(&mut self, fixed: Arc<Cache>, space: &mut MemoryManager) {
        self.fixed = fixed;
        self.drop_own(space);
    }

    fn drop_own(&mut self, space: &mut MemoryManager) {
        self.own = None;
        space.stop_watching();
        self.attach(space);
    }

    fn clear_own(&mut self, space: &mut MemoryManager) {
        if let Some(own) = &mut self.own {
            own.cache.clear();
            (own.sources, own.is_in_doubt) = (Sources::default(), false);
        }
        space.stop_watching();
        self.attach(space);
    }

    fn attach(&self, space: &mut MemoryManager) {
        let top = self.own.as_ref().map_or(&*self.fixed, |own| &own.cache);
        space.slot.translate().attach(&top.memory);
    }
}

/// What a cache may take of the host's memory: enough for the files' code, and half of the guest's
/// limit for what it makes of that.
fn room_for(modules: &[Module], space: &MemoryManager) -> u64 {
    const EXPANSION: u64 = 16;
    let code: u64 = modules.iter().map(|module| module.range.end - module.range.start).sum();
    EXPANSION * code + space.memory_limit.min(1 << 32) / 2
}

fn cannot_watch(cause: Errno) -> Error {
    no_room("watch code", cause)
}

fn module_at(modules: &[Module], address: u32) -> Option<&Module> {
    let next = modules.partition_point(|module| module.range.end <= address.into());
    modules.get(next).filter(|module| module.range.start <= address.into())
}

fn code_of(module: &Module) -> cofferdam_translate::Code<'_> {
    let bytes = (*module.bytes).as_ref().get(module.file_offset as usize..).unwrap_or_default();
    let length = bytes.len().min((module.range.end - module.range.start) as usize);
    cofferdam_translate::Code { start: module.range.start as u32, bytes: &bytes[..length] }
}

/// The function that holds `address`, by the file's unwind tables, or else the whole mapping.
fn function_around(module: &Module, address: u32) -> Range<u32> {
    let offset = module.file_offset + (u64::from(address) - module.range.start);
    let function = elf::function_extent((*module.bytes).as_ref(), offset).unwrap_or(0..u64::MAX);
    let address_of = |offset: u64| {
        let address = module.range.start.saturating_add(offset.saturating_sub(module.file_offset));
        address.min(module.range.end - 1) as u32
    };
    address_of(function.start)..address_of(function.end)
}
