//! What vaults are compared with. Each subject opens some memory, reads a byte, and closes it.

use testkit::library::{Library, Place, Result};

use crate::keys;
use crate::measure::{Subject, number, repeat};

/// What all memory is filled with.
pub const BYTE: u8 = 7;

const PAGE: usize = 4096;

/// Two register writes where there are protection keys, and otherwise two system calls.
pub fn opening_a_key() -> Result<Box<dyn Subject>> {
    if keys::are_present() {
        return Ok(repeat(BYTE, |byte| Ok(keys::read_between_writes(byte).into()), number));
    }
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the pages are new. The middle one has guards, so that no mapping is split or merged.
    let page = unsafe {
        let pages = libc::mmap(std::ptr::null_mut(), 3 * PAGE, libc::PROT_NONE, flags, -1, 0);
        let page = pages.cast::<u8>().wrapping_add(PAGE);
        if libc::mprotect(page.cast(), PAGE, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return Err(std::io::Error::last_os_error().into());
        }
        libc::madvise(page.cast(), PAGE, libc::MADV_DONTDUMP);
        page.write(BYTE);
        page
    };
    // SAFETY: nothing else uses the page.
    Ok(repeat((), move |()| Ok(unsafe { between_mprotects(page, PAGE, 0) }.into()), number))
}

/// # Safety
/// The pages are mapped, and nothing else is using them.
pub unsafe fn between_mprotects(start: *mut u8, length: usize, offset: usize) -> u8 {
    // SAFETY: passed on to the caller.
    unsafe {
        libc::mprotect(start.cast(), length, libc::PROT_READ);
        let byte = start.add(offset).read_volatile();
        libc::mprotect(start.cast(), length, libc::PROT_NONE);
        byte
    }
}

/// Takes the key from one of `count` pages, and gives it to the next. Key 0 stands in for it.
pub fn moving_a_key(count: usize) -> Result<Box<dyn Subject>> {
    let (flags, writable) =
        (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the pages are new, and are never unmapped.
    let pages =
        unsafe { libc::mmap(std::ptr::null_mut(), (2 * count + 1) * PAGE, 0, flags, -1, 0) };
    let page =
        move |index: usize| pages.cast::<u8>().wrapping_add((2 * (index % count) + 1) * PAGE);
    let protect = move |index, protection: i32| {
        // SAFETY: nothing else uses the page.
        unsafe { libc::syscall(libc::SYS_pkey_mprotect, page(index), PAGE, protection, 0) == 0 }
    };
    for index in 0..count {
        protect(index, writable).then_some(()).ok_or_else(std::io::Error::last_os_error)?;
        // SAFETY: the page is writable. The advice keeps it from merging with its guards.
        unsafe {
            libc::madvise(page(index).cast(), PAGE, libc::MADV_DONTDUMP);
            page(index).write(BYTE);
        }
        protect(index, libc::PROT_NONE);
    }
    let next = move |turn: &mut usize| {
        protect(*turn, libc::PROT_NONE);
        *turn += 1;
        protect(*turn, writable);
        // SAFETY: the page has just been opened.
        Ok(keys::read_between_writes(unsafe { &*page(*turn) }).into())
    };
    Ok(repeat(0, next, number))
}

pub fn libsodium(length: usize) -> Result<Box<dyn Subject>> {
    type Protect = extern "C" fn(*const u8) -> i32;
    let mut sodium = Library::open("libsodium.so.23", Place::Native)?;
    sodium.call("sodium_init", &[])?;
    let address = sodium.create("sodium_malloc", &[length as u64])?;
    sodium.write(address, &vec![BYTE; length])?;
    let addresses = [
        sodium.function("sodium_mprotect_readonly")?,
        sodium.function("sodium_mprotect_noaccess")?,
    ];
    // SAFETY: that is the signature of both.
    let [open, close] = addresses.map(|it| unsafe { std::mem::transmute::<u64, Protect>(it) });
    let bytes = std::ptr::with_exposed_provenance::<u8>(address as usize);
    let read = move |_: &mut Library| {
        open(bytes);
        // SAFETY: the memory has just been opened.
        let byte = unsafe { bytes.read_volatile() };
        close(bytes);
        Ok(byte.into())
    };
    Ok(repeat(sodium, read, number))
}
