//! What the host's own dynamic loader knows.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::fork::NoFork;

const DT_STRTAB: usize = 5;
const DT_RPATH: usize = 15;
const DT_RUNPATH: usize = 29;

/// The executable's library search path: its tag, `DT_RUNPATH` or `DT_RPATH`, and its text.
pub fn run_path() -> Option<(u32, Vec<u8>)> {
    unsafe extern "C" fn first(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes the executable first, and `found` is the variable below.
        unsafe { *found.cast() = run_path_of(&*info) };
        1
    }
    let mut found: Option<(u32, Vec<u8>)> = None;
    let _no_fork = NoFork::new();
    // SAFETY: `first` is given the pointer that it expects.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut found).cast()) };
    found
}

/// # Safety
/// `info` describes a loaded object.
unsafe fn run_path_of(info: &libc::dl_phdr_info) -> Option<(u32, Vec<u8>)> {
    let base = info.dlpi_addr as usize;
    // SAFETY: the headers, the dynamic section up to its null tag, and its strings stay mapped.
    unsafe {
        let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        let dynamic = headers.iter().find(|header| header.p_type == libc::PT_DYNAMIC)?;
        let entries = (base + dynamic.p_vaddr as usize) as *const [usize; 2];
        let entries = (0..).map(|index| *entries.add(index)).take_while(|&[tag, _]| tag != 0);
        let value =
            |wanted| entries.clone().find(|&[tag, _]| tag == wanted).map(|[_, value]| value);
        let tag = if value(DT_RUNPATH).is_some() { DT_RUNPATH } else { DT_RPATH };
        let (strings, offset) = (value(DT_STRTAB)?, value(tag)?);
        // The loader relocates the entry only where the section is writable.
        let strings = if strings < base { base + strings } else { strings };
        Some((tag as u32, CStr::from_ptr((strings + offset) as *const c_char).to_bytes().to_vec()))
    }
}

/// True if `dlopen` is in `libdl`, as it was before glibc 2.34.
pub fn has_separate_libdl() -> bool {
    // SAFETY: glibc returns a static string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy();
    version
        .split('.')
        .nth(1)
        .and_then(|minor| minor.parse::<u32>().ok())
        .is_none_or(|minor| minor < 34)
}
