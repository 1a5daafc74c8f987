//! `#[cofferdam::sandbox]`, as a program uses it.
#![allow(clippy::type_complexity, reason = "awkward types are what is tested")]

mod buffers;
mod domains;
mod failures;
mod hostile;
mod monitoring;
mod nesting;
mod nesting_rule;
mod objects;
mod records;
mod streams;
mod tasks;
mod values;

use std::sync::Once;

/// Every test starts with this, which puts all sandboxes on the engine under test.
fn start() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| cofferdam::sandbox::configure_all(|policy| policy.engine(testkit::engine())));
}

#[allow(unsafe_code)]
fn crash() -> ! {
    // SAFETY: none. Only guests get here.
    unsafe { std::ptr::without_provenance_mut::<u8>(8).write_volatile(1) };
    unreachable!()
}
