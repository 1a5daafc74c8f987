//! The files that the host itself is running: its executable and its shared objects.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::mm::ProtFlags;
use rustix::param::linux_execfn;

use crate::fork::{NoFork, OnceLock};
use crate::pages::{Pages, Source};

/// The link to the executable, which still leads to it once it has been replaced.
pub const OWN_EXECUTABLE: &str = "/proc/self/exe";

/// Mappings of whole files, each with the bias of the object that was loaded from it.
static KEPT: OnceLock<Vec<(usize, Pages)>> = OnceLock::new();

/// The path that the executable had when the host started, which needs no `/proc`.
pub fn own_path() -> Option<&'static Path> {
    static PATH: OnceLock<Option<PathBuf>> = OnceLock::new();
    let as_started = || Path::new(OsStr::from_bytes(linux_execfn().to_bytes())).canonicalize();
    PATH.get_or_init(|| std::env::current_exe().or_else(|_| as_started()).ok()).as_deref()
}

/// What `$ORIGIN` means to the executable.
pub fn own_directory() -> Option<&'static Path> {
    own_path()?.parent()
}

/// A file that the host's dynamic loader has mapped, and cannot unmap while this lives.
pub struct Object<'a> {
    /// The path that the loader was given. The executable's is empty.
    pub name: &'a Path,
    /// The load address, less the address that the object was linked for.
    pub bias: usize,
    pub is_executable: bool,
    headers: &'a [libc::Elf64_Phdr],
}

impl Object<'_> {
    pub fn span(&self) -> Range<usize> {
        let loadable = || self.headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let start = loadable().map(|header| header.p_vaddr).min().unwrap_or(0);
        let end = loadable().map(|header| header.p_vaddr + header.p_memsz).max().unwrap_or(0);
        self.bias + start as usize..self.bias + end as usize
    }

    /// The read-only segments of type `kind`, each with its offset in the file.
    pub fn constant_segments(&self, kind: u32) -> impl Iterator<Item = (usize, &[u8])> {
        let is_constant = |header: &&libc::Elf64_Phdr| {
            self.headers.iter().any(|load| {
                load.p_type == libc::PT_LOAD
                    && load.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R
                    && load.p_vaddr <= header.p_vaddr
                    && header.p_vaddr + header.p_filesz <= load.p_vaddr + load.p_filesz
            })
        };
        let wanted = self.headers.iter().filter(move |header| header.p_type == kind);
        wanted.filter(is_constant).map(|header| {
            let start = (self.bias + header.p_vaddr as usize) as *const u8;
            // SAFETY: the bytes lie in a read-only segment of an object that stays loaded.
            let bytes = unsafe { std::slice::from_raw_parts(start, header.p_filesz as usize) };
            (header.p_offset as usize, bytes)
        })
    }
}

/// The first answer that `ask` gives for any loaded object. `ask` runs under the loader's lock.
pub fn find<T>(mut ask: impl FnMut(&Object<'_>) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info) -> bool;
    unsafe extern "C" fn each(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and `to` is the variable below.
        unsafe { (*to.cast::<Visit<'_>>())(&*info).into() }
    }
    let (mut found, mut is_first) = (None, true);
    let mut visit: Visit<'_> = &mut |info| {
        // SAFETY: the name and the headers last as long as the loader's lock is held.
        let (name, headers) = unsafe {
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            (OsStr::from_bytes(CStr::from_ptr(info.dlpi_name).to_bytes()).as_ref(), headers)
        };
        let (bias, is_executable) = (info.dlpi_addr as usize, std::mem::take(&mut is_first));
        found = ask(&Object { name, bias, is_executable, headers });
        found.is_some()
    };
    let _no_fork = NoFork::new();
    // SAFETY: `each` is given the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(each), (&raw mut visit).cast()) };
    found
}

/// Maps the executable and the file that holds this code, before either can be replaced or a
/// `chroot` can hide it. Unlike a descriptor, a mapping outlasts a daemon's closing them all.
pub fn keep_own_files() {
    let (here, mut kept) = (keep_own_files as *const () as usize, Vec::new());
    // Resolve the path now, since it may be relative to a directory that the host will leave.
    let own_path = own_path();
    find(|object| {
        let holds_us = object.span().contains(&here);
        let map = || {
            let file = match object.is_executable {
                true => File::open(OWN_EXECUTABLE).ok().or_else(|| File::open(own_path?).ok())?,
                false => File::open(object.name).ok()?,
            };
            let length = file.metadata().ok()?.len() as usize;
            Pages::new(length, ProtFlags::READ, Source::Private(file.as_fd(), 0)).ok()
        };
        if holds_us || object.is_executable {
            kept.extend(map().map(|pages| (object.bias, pages)));
        }
        holds_us.then_some(())
    });
    KEPT.get_or_init(|| kept);
}

/// The file of the object with this bias, as it was when the host started, if it has been kept.
pub fn kept_file(bias: usize) -> Option<&'static [u8]> {
    let (_, pages) = KEPT.get()?.iter().find(|(other, _)| *other == bias)?;
    // SAFETY: the pages are never unmapped. They change only if somebody writes into a file that
    // the host is running, which no program survives.
    Some(unsafe { std::slice::from_raw_parts(pages.pointer(0..pages.len()), pages.len()) })
}

/// For each of `symbols`: `None` if `library` or one of its dependencies defines it. Otherwise its
/// address elsewhere in the host, or 0 if nothing defines it.
pub fn found_outside(library: &Path, symbols: &[&[u8]]) -> Option<Vec<Option<usize>>> {
    let name = CString::new(library.as_os_str().as_bytes()).ok()?;
    // SAFETY: the strings end in NULs, nothing new is loaded, and the handle is closed once.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if handle.is_null() {
            return None;
        }
        let look_up = |symbol: &&[u8]| {
            let symbol = CString::new(*symbol).ok()?;
            let is_outside = libc::dlsym(handle, symbol.as_ptr()).is_null();
            is_outside.then(|| libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()).addr())
        };
        let found = symbols.iter().map(look_up).collect();
        libc::dlclose(handle);
        Some(found)
    }
}
