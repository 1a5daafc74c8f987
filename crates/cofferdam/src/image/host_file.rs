//! The host's own executable, or one of its shared objects, as the source of an image.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use cofferdam_os::fork::Mutex;
use cofferdam_os::host::loaded::{self, OWN_EXECUTABLE, Object};
use cofferdam_runtime::elf::{self, View};
use cofferdam_runtime::memory::SealedFile;
use cofferdam_runtime::report::Module;

use crate::{Error, ErrorKind, Result};

/// The files that are in use, so that the images of one file share a copy of it.
static KNOWN: Mutex<Vec<Weak<HostFile>>> = Mutex::new(Vec::new());

/// `strip` changes a file's first header, and nothing else that is loaded.
const FILE_HEADER_BYTES: usize = 64;

pub(crate) struct HostFile {
    /// The very file that the host runs, whatever is at its path now.
    pub copy: Arc<SealedFile>,
    pub is_executable: bool,
    /// The file's addresses in the host.
    pub span: Range<usize>,
    pub bias: usize,
    /// What a shared object takes from the host's executable. In a guest, each is a stub.
    pub absent: Vec<Vec<u8>>,
    /// The libraries that a shared object uses, but leaves to the host to link.
    pub unlinked: Vec<PathBuf>,
}

impl HostFile {
    pub fn containing(address: usize) -> Result<Arc<Self>> {
        let known: Vec<_> = KNOWN.lock().iter().filter_map(Weak::upgrade).collect();
        // A shared object may have been unloaded since, and another put in its place.
        let is_it = |file: &Arc<Self>| {
            file.span.contains(&address) && is_loaded_from(address, file.copy.bytes())
        };
        if let Some(file) = known.into_iter().find(is_it) {
            return Ok(file);
        }
        let file = Arc::new(Self::copy(address)?);
        let mut known = KNOWN.lock();
        known.retain(|file| file.strong_count() > 0);
        known.push(Arc::downgrade(&file));
        Ok(file)
    }

    fn copy(address: usize) -> Result<Self> {
        let describe = |it: &Object<'_>| (it.name.to_owned(), it.is_executable, it.span(), it.bias);
        let (name, is_executable, span, bias) = at(address, describe).ok_or_else(|| {
            let message = format!(
                "{address:#x} is in none of the program's files: pass a compiled function's address"
            );
            Error::new(ErrorKind::InvalidInput, message)
        })?;
        let mapped = if name.is_absolute() { None } else { mapped_path(span.start) };
        let path = mapped.unwrap_or_else(|| match is_executable {
            true => loaded::own_path().unwrap_or(OWN_EXECUTABLE.as_ref()).into(),
            false => std::path::absolute(&name).unwrap_or(name.clone()),
        });
        let unusable =
            |kind, why: &str| Error::new(kind, format!("cannot load {}: {why}", path.display()));

        let paths = is_executable.then_some(Path::new(OWN_EXECUTABLE)).into_iter().chain([&*path]);
        let on_disk = paths.filter_map(|path| std::fs::read(path).ok().map(Cow::Owned));
        let mut candidates = loaded::kept_file(bias).map(Cow::Borrowed).into_iter().chain(on_disk);
        let bytes = candidates.find(|bytes| is_loaded_from(address, bytes)).unwrap_or_default();
        let view = View::new(&bytes).ok_or_else(|| {
            let why = "it cannot be read, or is no longer the file that this process loaded: \
                       restart the process, or make the image before the file is replaced";
            unusable(ErrorKind::BadFile, why)
        })?;
        if let Some(sanitizer) = view.sanitizer() {
            let why = format!(
                "it was built with {sanitizer}, whose shadow memory does not fit in a domain: \
                 build it without"
            );
            return Err(unusable(ErrorKind::Unsupported, &why));
        }
        let copy = SealedFile::sparse(&bytes, &view.without_debug_information(), &path)
            .map_err(|cause| Error::system(&format!("copy {}", path.display()), cause))?;
        let mut file = Self { copy, is_executable, span, bias, absent: vec![], unlinked: vec![] };
        if !is_executable {
            file.find_what_the_host_supplies(&name, &view.imports().collect::<Vec<_>>());
        }
        Ok(file)
    }

    fn find_what_the_host_supplies(&mut self, name: &Path, imports: &[&[u8]]) {
        for (import, found) in
            imports.iter().zip(loaded::found_outside(name, imports).unwrap_or_default())
        {
            let Some(address) = found else { continue };
            match at(address, |it| (!it.is_executable).then(|| it.name.to_owned())).flatten() {
                Some(library) if self.unlinked.contains(&library) => {}
                Some(library) => self.unlinked.push(library),
                None => self.absent.push(import.to_vec()),
            }
        }
    }

    /// Names the symbol, if `error` comes of using one of the stubs that start at `stubs`.
    pub fn explain(&self, error: Error, stubs: u64) -> Error {
        let index = error.address().and_then(|address| address.checked_sub(stubs));
        match index.and_then(|offset| self.absent.get((offset / elf::ABSENT_STRIDE) as usize)) {
            Some(name) => error.context(format!(
                "`{}` is the host executable's, and a domain of a shared object has no copy of it",
                String::from_utf8_lossy(name)
            )),
            None => error,
        }
    }
}

/// Where a guest with these modules has the host's `address`, if it has the same file.
pub(crate) fn in_guest(modules: &[Module], address: usize) -> Option<u64> {
    at(address, |object| {
        let module = modules.iter().find(|module| is_same(object, (*module.bytes).as_ref()))?;
        Some(bias_of(module)?.wrapping_add((address - object.bias) as u64))
    })?
}

/// Where the host has the guest's code at `address`, if it has the same file.
pub(crate) fn in_host(modules: &[Module], address: u64) -> Option<usize> {
    let module = modules.iter().find(|module| module.range.contains(&address))?;
    let unrelocated = address.wrapping_sub(bias_of(module)?) as usize;
    loaded::find(|object| {
        let address = object.bias.wrapping_add(unrelocated);
        (object.span().contains(&address) && is_same(object, (*module.bytes).as_ref()))
            .then_some(address)
    })
}

/// By how much a guest's module has been moved from the addresses that it was linked for.
pub(super) fn bias_of(module: &Module) -> Option<u64> {
    View::new((*module.bytes).as_ref())?.bias(module.range.start, module.file_offset)
}

fn at<T>(address: usize, ask: impl Fn(&Object<'_>) -> T) -> Option<T> {
    loaded::find(|object| object.span().contains(&address).then(|| ask(object)))
}

fn is_loaded_from(address: usize, file: &[u8]) -> bool {
    at(address, |object| is_same(object, file)) == Some(true)
}

/// True if `object` was loaded from `file`. Build ids are compared where there are any, since a
/// debugger changes the code in memory.
fn is_same(object: &Object<'_>, file: &[u8]) -> bool {
    let by_id = View::new(file).is_some_and(View::has_build_id);
    let mut segments =
        object.constant_segments(if by_id { libc::PT_NOTE } else { libc::PT_LOAD }).peekable();
    segments.peek().is_some()
        && segments.all(|(offset, loaded)| {
            let skipped = FILE_HEADER_BYTES.saturating_sub(offset);
            file.get(offset + skipped..offset + loaded.len()) == loaded.get(skipped..)
        })
}

/// The path that the file at `address` had when it was mapped.
fn mapped_path(address: usize) -> Option<PathBuf> {
    std::fs::read("/proc/self/maps").ok()?.split(|&byte| byte == b'\n').find_map(|line| {
        let range = str::from_utf8(line.split(|&byte| byte == b' ').next()?).ok()?;
        let [start, end] =
            <[_; 2]>::from(range.split_once('-')?).map(|it| usize::from_str_radix(it, 16));
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path));
        (start.ok()?..end.ok()?).contains(&address).then(|| path.into())
    })
}
