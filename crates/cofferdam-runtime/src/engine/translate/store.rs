//! Which translations are kept on disk, and under what names.
//!
//! Each guest has its own pack of each mapping, since all of a pack is verified when it is loaded:
//! one program should not pay for what others use of the C library.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use cofferdam_os::cpu::Features;
use cofferdam_os::fork::OnceLock;
use cofferdam_translate::Pack;
use rustix::time::{ClockId, clock_gettime};

use super::perf_map;
use super::piece::code_of;
use crate::Policy;
use crate::disk::{DiskCache, digest};
use crate::report::Module;

/// Where packages put code. A grant may cover these, but what it does not change there is theirs.
const SYSTEM: [&str; 4] = ["/usr/bin", "/usr/lib", "/usr/lib64", "/usr/sbin"];

/// One guest's part of the cache on disk. All domains of an image count as one guest.
pub(super) struct Store {
    disk: Option<DiskCache>,
    /// The path of the program, or the name of the library.
    guest: OnceLock<OsString>,
    /// When the guest was made, by the clock that stamps files.
    since: (i64, u64),
    /// The canonical paths that the guest may write.
    writable: Vec<PathBuf>,
    components: u32,
    pub checks_returns: bool,
}

/// A pack's place on disk.
#[derive(Clone, Copy)]
pub(super) struct Key {
    name: u128,
}

impl Store {
    pub fn new(policy: &Policy, features: Features) -> Self {
        // `perf` needs the name of each function, which only translating gives.
        let disk = DiskCache::current().filter(|_| !perf_map::is_wanted() && !policy.is_private);
        let writable = policy.write.iter().filter(|_| disk.is_some());
        let writable = writable.map(|path| crate::policy::spellings(path)[1].clone()).collect();
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self {
            disk,
            guest: OnceLock::new(),
            since: (now.tv_sec, now.tv_nsec as u64),
            writable,
            components: features.components,
            checks_returns: policy.checks_returns,
        }
    }

    pub fn name_guest(&self, name: &OsStr) {
        self.guest.get_or_init(|| name.into());
    }

    pub fn is_on(&self) -> bool {
        self.disk.is_some()
    }

    /// True if the file is older than the guest, which so cannot have written it.
    pub fn may_share(&self, module: &Module) -> bool {
        module.changed < self.since
    }

    /// `None` if the module's translations must not be kept. A file that the guest may write could
    /// be an earlier run's work.
    pub fn key(&self, module: &Module, is_late: bool) -> Option<Key> {
        let (path, guest) = (&*module.path, self.guest.get()?);
        let is_guests = self.writable.iter().any(|grant| path.starts_with(grant))
            && !SYSTEM.iter().any(|top| path.starts_with(top));
        let options = [self.components.into(), self.checks_returns.into(), is_late.into()];
        let (options, place): ([u64; 3], _) = (options, place_in_file(module));
        let name = digest(&[
            cofferdam_translate::BUILD.as_bytes(),
            bytemuck::bytes_of(&options),
            guest.as_bytes(),
            path.as_os_str().as_bytes(),
            bytemuck::bytes_of(&place),
        ]);
        (self.is_on() && self.may_share(module) && !is_guests).then_some(Key { name })
    }

    pub fn load(&self, key: Key, module: &Module) -> Option<Pack> {
        let pack = Pack::new(self.disk.as_ref()?.read(key.name, || version(key, module))?);
        tracing::trace!(file = ?module.path, "read translations");
        pack
    }

    /// Stores each pack, which is made only if the disk can take it.
    pub fn save<'a>(&self, packs: impl Iterator<Item = (Key, &'a Module, Vec<u32>)>) {
        let Some(disk) = self.disk.as_ref().filter(|disk| disk.is_writable()) else { return };
        for (key, module, words) in packs {
            _ = disk.write(key.name, version(key, module), bytemuck::cast_slice(&words));
        }
        disk.trim();
    }
}

/// What a pack was made from: all the bytes that the translator can read.
fn version(key: Key, module: &Module) -> u128 {
    digest(&[&key.name.to_le_bytes(), code_of(module).bytes])
}

fn place_in_file(module: &Module) -> [u64; 2] {
    [module.file_offset, module.range.end - module.range.start]
}

/// The name by which another module's pack refers to this one. A mistake would only cost speed.
pub(super) fn name_of(module: &Module) -> u64 {
    let ([offset, length], (seconds, nanoseconds)) = (place_in_file(module), module.changed);
    let numbers = [offset, length, seconds as u64, nanoseconds];
    digest(&[module.path.as_os_str().as_bytes(), bytemuck::bytes_of(&numbers)]) as u64
}
