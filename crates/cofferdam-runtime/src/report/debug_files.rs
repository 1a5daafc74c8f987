//! Finding a module's debug information where gdb would, and keeping it for the next report.
//!
//! A module may be hostile, and names these files itself. So a file is used only if its build id
//! or its checksum is the one that the module gives.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{self, Arc, PoisonError, Weak};

use cofferdam_os::fork::{self, Mutex};
use cofferdam_os::host::environment::trusted_variable;
use cofferdam_os::host::loaded::OWN_EXECUTABLE;

use super::Module;
use super::dwarf::DebugInfo;
use crate::elf::View;

const MAX_FILE_BYTES: u64 = 2 << 30;
const MAX_CACHED: usize = 16;

type Found = Option<Arc<DebugInfo>>;

struct Cached {
    module: Weak<dyn AsRef<[u8]> + Send + Sync>,
    /// Locked while one thread loads for all. No fork waits for that, so a child starts afresh.
    info: Arc<sync::Mutex<Option<Found>>>,
    fork_generation: u32,
}

/// The latest modules that reports have named, oldest first.
static CACHE: Mutex<Vec<Cached>> = Mutex::new(Vec::new());

pub(super) fn of(module: &Module) -> Found {
    let (key, fork_generation) = (Arc::downgrade(&module.bytes), fork::generation());
    let mut cache = CACHE.lock();
    cache.retain(|it| it.module.strong_count() > 0 && it.fork_generation == fork_generation);
    let known = cache.iter().position(|it| it.module.ptr_eq(&key));
    let evicted = known.or((cache.len() == MAX_CACHED).then_some(0)).map(|at| cache.remove(at));
    let info = evicted.filter(|_| known.is_some()).map(|it| it.info).unwrap_or_default();
    cache.push(Cached { module: key, fork_generation, info: info.clone() });
    drop(cache);
    let mut found = info.lock().unwrap_or_else(PoisonError::into_inner);
    found.get_or_insert_with(|| load(module).map(Arc::new)).clone()
}

fn load(module: &Module) -> Option<DebugInfo> {
    let file = View::new((*module.bytes).as_ref())?;
    parse(file, &module.path)
        .or_else(|| from_original(file, &module.path))
        .or_else(|| by_build_id(file.build_id()?).find_map(|path| load_if_same(&path, file)))
        .or_else(|| by_debug_link(file, &module.path))
}

fn parse(file: View<'_>, path: &Path) -> Option<DebugInfo> {
    // A copy of one of the host's own files has zeros here.
    file.section(".debug_info")?.first_chunk().filter(|&&start| start != [0; 4])?;
    let supplement = file.supplement_link().and_then(|(name, id)| {
        let named = path.with_file_name(OsStr::from_bytes(name));
        let mut files = by_build_id(id).chain([named]).filter_map(|path| read(&path));
        files.find(|bytes| View::new(bytes).and_then(View::build_id) == Some(id))
    });
    Some(DebugInfo::new(file, supplement.as_deref().and_then(View::new)))
}

/// Reads what the copy of one of the host's own files has left out.
fn from_original(file: View<'_>, path: &Path) -> Option<DebugInfo> {
    file.section(".debug_info")?;
    load_if_same(path, file).or_else(|| load_if_same(OWN_EXECUTABLE.as_ref(), file))
}

fn load_if_same(path: &Path, module: View<'_>) -> Option<DebugInfo> {
    let bytes = read(path)?;
    let file = View::new(&bytes)?;
    let is_same = match module.build_id() {
        Some(id) => file.build_id() == Some(id),
        None => file.section(".text")? == module.section(".text")?,
    };
    is_same.then(|| parse(file, path))?
}

fn by_build_id(id: &[u8]) -> impl Iterator<Item = PathBuf> {
    let digits: Vec<_> = id.iter().take(64).map(|byte| format!("{byte:02x}")).collect();
    let name = digits.split_first().map(|(first, rest)| format!("{first}/{}.debug", rest.concat()));
    directories().filter_map(move |it| Some(it.join(".build-id").join(name.as_ref()?)))
}

fn by_debug_link(file: View<'_>, path: &Path) -> Option<DebugInfo> {
    let (name, checksum) = file.debug_link()?;
    let (name, beside) = (Path::new(OsStr::from_bytes(name)).file_name()?, path.parent()?);
    let mirrored = directories().map(|it| it.join(beside.strip_prefix("/").unwrap_or(beside)));
    [beside.into(), beside.join(".debug")].into_iter().chain(mirrored).find_map(|directory| {
        let path = directory.join(name);
        let bytes = read(&path).filter(|bytes| crc32fast::hash(bytes) == checksum)?;
        parse(View::new(&bytes)?, &path)
    })
}

fn directories() -> impl Iterator<Item = PathBuf> {
    let chosen = trusted_variable("COFFERDAM_DEBUG_PATH").unwrap_or_default();
    let chosen: Vec<_> = std::env::split_paths(&chosen).filter(|it| it.is_absolute()).collect();
    chosen.into_iter().chain(["/usr/lib/debug".into()])
}

/// Reads a regular file, and opens nothing else, since opening a device can have effects.
fn read(path: &Path) -> Option<Vec<u8>> {
    let status = path.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_FILE_BYTES)?;
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(status.len() as usize).ok()?;
    file.take(status.len()).read_to_end(&mut bytes).ok().and(Some(bytes))
}
