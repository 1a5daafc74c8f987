//! The translations of sealed files, which any number of threads run while one of them adds more.
//! Nothing here is ever forgotten.

use std::sync::{Arc, Weak};

use cofferdam_os::fork::Mutex;
use cofferdam_translate::{Frame, Mark, Pack, TABLE_ENTRY_BYTES};
use cofferdam_verify::Refusal;
use rustc_hash::{FxHashMap, FxHashSet};

use super::piece::{
    Original, TablePages, code_of, function_around, mark_at, module_at, new_memory, refused,
};
use super::store::Store;
use super::sys::code::{CODE_BYTES, CodeMemory};
use super::unit::{Added, Unit, footprint_of};
use crate::Result;
use crate::report::Module;

/// A guest can map one file at any number of addresses. Beyond this many, its code is its own.
const MAX_LATE_UNITS: usize = 1024;

/// More pauses than this are left over from threads that never went on.
const MAX_PAUSES: usize = 1024;

/// The caches that may have something to store when the process exits. `None` until there is one.
static UNSAVED: Mutex<Option<Vec<Weak<FileCache>>>> = Mutex::new(None);

pub(super) struct FileCache {
    pub memory: Arc<CodeMemory>,
    pub store: Arc<Store>,
    index: Mutex<Index>,
}

/// The module that holds an address, and what a domain knows around it.
pub(super) struct Request<'a> {
    pub module: &'a Module,
    /// The modules that every user of the cache has, or `None` if `module` is not among them.
    pub fixed: Option<&'a [Module]>,
    /// See [`Original::likely_target`].
    pub likely_target: &'a dyn Fn(u32) -> Option<u32>,
    /// Fixed code, and apart from it late code, may take this much of the host's memory.
    pub room: u64,
}

/// Where in a translation a thread was interrupted. To go on from there spares translating the rest
/// of its function again.
#[derive(Clone, Copy)]
pub(super) struct Pause {
    pub offset: u32,
    pub frame: Frame,
}

/// A module's addresses, its offset, and the address of its file, which its unit keeps alive.
type Identity = (u64, u64, u64, usize);

#[derive(Default)]
struct Index {
    units: Vec<Unit>,
    numbers: FxHashMap<Identity, usize>,
    /// Where each stretch of code starts, its unit, and its piece unless it is the pack. Ascending.
    stretches: Vec<(u32, usize, Option<usize>)>,
    /// The sites of the branches between fixed units that are not patched yet, by target.
    waiting: FxHashMap<u32, Vec<u32>>,
    published: FxHashSet<u32>,
    /// In fixed code, by guest address.
    pauses: FxHashMap<u32, Pause>,
    table_pages: TablePages,
    fixed_footprint: u64,
    late_footprint: u64,
    late_units: usize,
}

impl FileCache {
    pub fn new(store: Arc<Store>) -> Result<Arc<Self>> {
        let cache = Arc::new(Self { memory: new_memory(None)?, store, index: Mutex::default() });
        if cache.store.is_on() {
            let mut unsaved = UNSAVED.lock();
            let caches = unsaved.get_or_insert_with(|| {
                cofferdam_os::host::start::at_exit(save_all);
                Vec::new()
            });
            caches.retain(|cache| cache.strong_count() > 0);
            caches.push(Arc::downgrade(&cache));
        }
        Ok(cache)
    }

    /// An empty cache for the same guest.
    pub fn successor(&self) -> Result<Arc<Self>> {
        Self::new(self.store.clone())
    }

    /// Where `address` is entered with the standard frame, or `None` if the cache is full. With
    /// `publish`, which is only for fixed code, look-ups find it from now on.
    pub fn entry(&self, address: u32, publish: bool, request: &Request<'_>) -> Result<Option<u32>> {
        self.verified_entry(address, publish, request).map_err(|why| refused(address, why))
    }

    fn verified_entry(
        &self,
        address: u32,
        publish: bool,
        request: &Request<'_>,
    ) -> Result<Option<u32>, Refusal> {
        let index = &mut *self.index.lock();
        let known = index.numbers.get(&identity(request.module)).copied();
        let Some(unit) = known.or_else(|| self.add_unit(index, request)) else { return Ok(None) };
        if index.units[unit].entry(address).is_none() && self.has_room(index, request, 0) {
            self.translate(index, unit, address, request)?;
        }
        let Some(entry) = index.units[unit].entry(address) else { return Ok(None) };
        self.memory.check_entry(entry)?;
        if request.fixed.is_none() {
            return Ok(Some(entry));
        }
        if publish && !index.publish(&self.memory, address, entry)? {
            return Ok(None);
        }
        for site in index.waiting.remove(&address).unwrap_or_default() {
            self.memory.patch(site, entry)?;
        }
        Ok(Some(entry))
    }

    /// Late code leaves half of the memory to fixed code, so that no guest can fill it for others.
    fn has_room(&self, index: &Index, request: &Request<'_>, more: u64) -> bool {
        let room = request.room / self.memory.copies();
        match request.fixed {
            Some(_) => index.fixed_footprint + index.table_pages.bytes() + more < room,
            None => {
                index.late_footprint + more < room && (self.memory.end() as usize) < CODE_BYTES / 2
            }
        }
    }

    /// Makes the module's unit, from its translations at another address or on disk if there are any.
    fn add_unit(&self, index: &mut Index, request: &Request<'_>) -> Option<usize> {
        let (module, is_late) = (request.module, request.fixed.is_none());
        let twin =
            index.units.iter().rfind(|it| it.neighbours.is_none() && is_twin(&it.module, module));
        if is_late {
            // The unit keeps the sealed copy of its file.
            let kept = if twin.is_some() { 0 } else { (*module.bytes).as_ref().len() as u64 };
            if index.late_units == MAX_LATE_UNITS || !self.has_room(index, request, kept) {
                return None;
            }
            index.late_units += 1;
            index.late_footprint += kept;
        }
        let key = self.store.key(module, is_late);
        let pack = match twin {
            Some(twin) => twin.export(&self.memory, &index.published).and_then(Pack::new),
            None => key.and_then(|key| self.store.load(key, module)),
        };
        let mut unit = Unit::new(module.clone(), request.fixed.map(Arc::from), key);
        let number = index.units.len();
        // A pack must leave room to spare, or it would fill each new cache in turn.
        let pack = pack.filter(|pack| self.has_room(index, request, 4 * footprint_of(pack)));
        let added = pack.and_then(|pack| unit.import(pack, &self.memory));
        if let Some((added, pack)) = added.zip(unit.pack.as_ref()) {
            index.stretches.push((pack.code().start, number, None));
            index.note(added, is_late);
            // What is left out here is published when it is missed.
            for (address, entry) in pack.published() {
                let has_room = index.table_pages.bytes() < CODE_BYTES as u64 / 4;
                if has_room && !is_late && module.range.contains(&address.into()) {
                    _ = index.publish(&self.memory, address, entry);
                }
            }
        }
        index.units.push(unit);
        index.numbers.insert(identity(module), number);
        Some(number)
    }

    fn translate(
        &self,
        index: &mut Index,
        number: usize,
        address: u32,
        request: &Request<'_>,
    ) -> Result<(), Refusal> {
        let (module, start, unit) = (request.module, self.memory.end(), &mut index.units[number]);
        let neighbours = unit.neighbours.clone().unwrap_or_default();
        let is_linkable = |target| {
            module_at(request.fixed.unwrap_or(std::slice::from_ref(module)), target).is_some()
        };
        let likely_target =
            |slot| (request.likely_target)(slot).filter(|&it| module_at(&neighbours, it).is_some());
        let original = Original {
            code: code_of(module),
            module: Some(module),
            extent: function_around(module, address),
            is_linkable: &is_linkable,
            likely_target: &likely_target,
            checks_returns: self.store.checks_returns,
        };
        if let Some(added) = unit.translate(address, &original, &self.memory)? {
            index.stretches.push((start, number, Some(unit.pieces.len() - 1)));
            index.note(added, request.fixed.is_none());
        }
        Ok(())
    }

    /// The mark that covers a host address, and that address as an offset.
    pub fn mark(&self, address: usize) -> Option<(Mark, u32)> {
        let (offset, index) = (self.memory.offset_of(address)?, self.index.lock());
        Some((index.mark(offset)?.0, offset))
    }

    /// Remembers that a thread was at `guest` when it was interrupted at a host address.
    pub fn note_pause(&self, guest: u32, address: usize) -> Option<()> {
        let (offset, mut index) = (self.memory.offset_of(address)?, self.index.lock());
        // The thread that goes on may be another, whose return address has not been noted.
        let is_usable = |unit: &Unit| unit.neighbours.is_some() && !self.store.checks_returns;
        let frame = index.mark(offset).filter(|(_, unit)| is_usable(unit))?.0.plain_frame()?;
        self.memory.check_entry(offset).ok()?;
        if index.pauses.len() == MAX_PAUSES {
            index.pauses.clear();
        }
        index.pauses.insert(guest, Pause { offset, frame });
        Some(())
    }

    /// Each is used once, so that a real branch target comes to be published.
    pub fn take_pause(&self, guest: u32) -> Option<Pause> {
        self.index.lock().pauses.remove(&guest)
    }

    pub fn has_block(&self, module: &Module, address: u32) -> bool {
        let index = self.index.lock();
        index
            .numbers
            .get(&identity(module))
            .is_some_and(|&it| index.units[it].block(address).is_some())
    }

    /// The addresses that branches of the fixed code lead to, and are not patched to yet.
    pub fn awaited(&self) -> Vec<u32> {
        let index = self.index.lock();
        let fixed = index.units.iter().filter(|unit| unit.neighbours.is_some());
        fixed.flat_map(Unit::awaited).chain(index.waiting.keys().copied()).collect()
    }

    /// Stores the units that have grown. A forked child leaves that to its parent.
    pub fn save(&self) {
        if self.memory.is_ours() {
            self.save_from(&mut self.index.lock());
        }
    }

    fn save_from(&self, Index { units, published, .. }: &mut Index) {
        if units.iter().any(Unit::is_worth_saving) {
            self.store.save(units.iter().filter(|unit| unit.is_worth_saving()).filter_map(
                |unit| Some((unit.key?, &unit.module, unit.export(&self.memory, published)?)),
            ));
            units.iter_mut().filter(|unit| unit.is_worth_saving()).for_each(Unit::note_saved);
        }
    }
}

impl Drop for FileCache {
    fn drop(&mut self) {
        self.save();
    }
}

/// Most hosts never drop their images. A signal handler may be the one to exit, so a lock that is
/// held is not waited for.
extern "C" fn save_all() {
    let caches = UNSAVED.try_lock_in_handler().and_then(|mut unsaved| unsaved.replace(Vec::new()));
    for cache in caches.iter().flatten().filter_map(Weak::upgrade) {
        if cache.memory.is_ours()
            && let Some(mut index) = cache.index.try_lock_in_handler()
        {
            cache.save_from(&mut index);
        }
    }
}

impl Index {
    fn mark(&self, offset: u32) -> Option<(Mark, &Unit)> {
        let next = self.stretches.partition_point(|&(start, ..)| start <= offset);
        let (_, unit, piece) = self.stretches[next.checked_sub(1)?];
        let unit = &self.units[unit];
        let mark = match piece {
            Some(piece) => mark_at(&unit.pieces[piece].0.marks, offset),
            None => unit.pack.as_ref()?.mark(offset),
        };
        Some((mark?, unit))
    }

    fn note(&mut self, Added { outward, footprint }: Added, is_late: bool) {
        *if is_late { &mut self.late_footprint } else { &mut self.fixed_footprint } += footprint;
        for link in outward {
            self.waiting.entry(link.target).or_default().push(link.site);
        }
    }

    /// Has look-ups of `address` find `entry`. Returns `false` if the table is full.
    fn publish(&mut self, memory: &CodeMemory, address: u32, entry: u32) -> Result<bool, Refusal> {
        if !self.published.contains(&address) {
            if !self.table_pages.reserve_for(address) {
                return Ok(false);
            }
            memory.publish(address, entry.wrapping_sub(TABLE_ENTRY_BYTES))?;
            self.published.insert(address);
        }
        Ok(true)
    }
}

fn identity(module: &Module) -> Identity {
    let file = Arc::as_ptr(&module.bytes).cast::<()>().addr();
    (module.range.start, module.range.end, module.file_offset, file)
}

/// True if two modules map the same part of one file.
fn is_twin(one: &Module, other: &Module) -> bool {
    let part = |(start, end, offset, file): Identity| (end - start, offset, file);
    part(identity(one)) == part(identity(other))
}
