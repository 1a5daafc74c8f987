//! The host's environment variables and locale, and a cheap test for changes to them.
//!
//! Like `getenv` and `localtime`, this module assumes that no thread changes them while another
//! reads.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

use crate::fork::NoFork;

unsafe extern "C" {
    static mut environ: *const *const c_char;
    /// glibc adds one to this at each `setlocale` that sets something.
    static mut _nl_msg_cat_cntr: c_int;
    static __libc_stack_end: *const c_void;
}

/// The name of the locale that the host has set for a category.
pub fn locale(category: c_int) -> Option<CString> {
    let _no_fork = NoFork::new();
    // SAFETY: a null name only asks. The answer is null, or lasts until the locale next changes.
    unsafe {
        let name = libc::setlocale(category, ptr::null());
        (!name.is_null()).then(|| CStr::from_ptr(name).to_owned())
    }
}

/// A fingerprint of the locale and of some variables, which changes when they do.
pub struct Stamp {
    array: usize,
    locale_changes: c_int,
    /// Entries of the array, in ascending order: each one's address, and what it held.
    entries: Box<[(usize, usize)]>,
}

impl Stamp {
    /// Records the watched variables' entries, which `setenv` replaces, and the array's last two,
    /// which change when any variable is added or removed.
    pub fn of(is_watched: impl Fn(&[u8]) -> bool) -> Self {
        let (array, locale_changes) = globals();
        let mut entries = Vec::new();
        for address in (array..).step_by(size_of::<usize>()).take_while(|_| array != 0) {
            // SAFETY: the array goes on up to its null entry, where this loop ends.
            entries.push((address, unsafe { entry(address) }));
            if entries.last() == Some(&(address, 0)) {
                break;
            }
        }
        let end = array + entries.len() * size_of::<usize>();
        // SAFETY: the dynamic loader sets this variable once, before any of our code runs.
        let is_on_first_stack = array >= unsafe { __libc_stack_end }.addr();
        let page = rustix::param::page_size();
        if is_on_first_stack || array / page == end / page {
            entries.retain(|&(address, text)| {
                address + 2 * size_of::<usize>() >= end || {
                    // SAFETY: each entry before the last leads to a string.
                    let text = unsafe { CStr::from_ptr(ptr::with_exposed_provenance(text)) };
                    text.to_bytes().split(|&byte| byte == b'=').next().is_some_and(&is_watched)
                }
            });
        }
        Self { array, locale_changes, entries: entries.into() }
    }

    #[inline(always)]
    pub fn is_current(&self) -> bool {
        // SAFETY: the array has not moved, though it may have shrunk. Each entry is on the first
        // stack, or in the array's first page, or follows one that has just proved not to be null.
        globals() == (self.array, self.locale_changes)
            && self.entries.iter().all(|&(address, held)| unsafe { entry(address) } == held)
    }
}

#[inline(always)]
fn globals() -> (usize, c_int) {
    // SAFETY: both are plain words of the C library's.
    unsafe {
        let array = (&raw const environ).read_volatile();
        (array.expose_provenance(), (&raw const _nl_msg_cat_cntr).read_volatile())
    }
}

/// # Safety
/// The word must be mapped.
#[inline(always)]
unsafe fn entry(address: usize) -> usize {
    // SAFETY: as the caller promises.
    unsafe { ptr::with_exposed_provenance::<usize>(address).read_volatile() }
}

/// A variable, unless a less privileged caller chose the environment, as for a set-user-id program.
pub fn trusted_variable(name: &str) -> Option<std::ffi::OsString> {
    // SAFETY: it only reads the auxiliary vector.
    let is_secure = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    std::env::var_os(name).filter(|_| !is_secure)
}
