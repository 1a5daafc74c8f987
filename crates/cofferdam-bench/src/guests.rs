//! The small C libraries in `guests/`. They are built when needed, so cargo needs no C headers.

use std::path::PathBuf;

use testkit::library::{Native, Result};

/// Builds `guests/NAME.c` as a shared library, unless that has been done since it last changed.
pub fn build(name: &str, libraries: &[&str]) -> PathBuf {
    testkit::guest_library(&format!("{}/guests/{name}.c", env!("CARGO_MANIFEST_DIR")), libraries)
}

/// The functions that cost next to nothing, so that what surrounds them can be measured.
pub fn tiny() -> PathBuf {
    build("tiny", &[])
}

/// The signature of most of [`tiny`]'s functions, in a domain and natively.
pub type Unary = fn(u64) -> u64;
pub type NativeUnary = extern "C" fn(u64) -> u64;

/// One of [`tiny`]'s unary functions, loaded natively.
pub fn native(name: &str) -> Result<NativeUnary> {
    let address = Native::open(tiny())?.symbol(name)?;
    // SAFETY: callers name only functions that `tiny.c` declares with this signature.
    Ok(unsafe { std::mem::transmute::<*mut std::ffi::c_void, NativeUnary>(address) })
}

/// Runs `body` with a bare `SIGSEGV` handler in place, which lets `read_word` survive its fault.
pub fn skipping_faults<T>(skip_faults: NativeUnary, body: impl FnOnce() -> T) -> T {
    skip_faults(1);
    let result = body();
    skip_faults(0);
    result
}
