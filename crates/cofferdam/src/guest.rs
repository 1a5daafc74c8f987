//! For code that runs inside a domain.

use std::fmt::Display;

use cofferdam_runtime::monitor::host_call::FAIL;

pub use crate::sys::guest::is_guest;
use crate::sys::guest::tell;

/// Ends the call in progress with [`ErrorKind::Failed`](crate::ErrorKind::Failed) and the first
/// 16 KiB of `message`.
///
/// Nothing unwinds, and the rollback frees all that the guest held. So a C library's error handler
/// can call this where it would otherwise need `longjmp`.
///
/// # Panics
/// Outside a domain, with the message.
#[track_caller]
pub fn fail(message: impl Display) -> ! {
    let message = message.to_string();
    tell(FAIL, message.as_bytes(), [0; 2]);
    panic!("{message}")
}
