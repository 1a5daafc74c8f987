//! For CPUs without x86's keys. No key can be allocated there, so no rights are ever asked for.

use super::KeyRights;

pub fn check() -> Result<(), &'static str> {
    Err("only x86-64 CPUs have the protection keys that Cofferdam uses")
}

pub(super) fn swap_thread_mark(mark: u32) -> u32 {
    mark
}

impl KeyRights {
    pub unsafe fn current() -> Self {
        unreachable!("there are no keys")
    }

    pub unsafe fn apply(self) {
        unreachable!("there are no keys")
    }
}

pub(crate) unsafe fn let_read(_: *const libc::siginfo_t, _: *mut libc::ucontext_t) -> bool {
    false
}
