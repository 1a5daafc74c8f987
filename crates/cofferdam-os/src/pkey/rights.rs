//! Keys, and the register that says what a thread may do under each.

use std::marker::PhantomData;

use rustix::mm::ProtFlags;

use super::check;
use crate::checked::CheckedWord;

const DENY_ACCESS: u32 = 0b01;
const DENY_WRITING: u32 = 0b10;

/// The bits of PKRU for the keys that any thread may read under.
static READABLE: CheckedWord = CheckedWord::new(0);

/// A protection key. Any key but [`HOST`](Self::HOST) proves that the CPU has keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub(super) u32);

impl Key {
    /// The key of ordinary memory.
    pub const HOST: Self = Self(0);

    /// A new key from the kernel, closed in this thread as in all others.
    pub(super) fn allocate() -> Option<Self> {
        check().ok()?;
        // SAFETY: the call changes only this thread's rights, under a key that no page has.
        let number = unsafe { libc::syscall(libc::SYS_pkey_alloc, 0usize, DENY_ACCESS as usize) };
        number.try_into().ok().map(Self)
    }

    pub fn number(self) -> u32 {
        self.0
    }

    /// Runs `body` with all rights under this key, on this thread. Takes no lock.
    ///
    /// # Safety
    /// `body` neither begins nor ends a scope under this key, since that would set the same rights.
    #[inline(always)]
    pub unsafe fn with_access<T>(self, body: impl FnOnce() -> T) -> T {
        let _access = (self != Self::HOST).then(|| {
            // SAFETY: the key proves that the CPU has keys, and the caller answers for scopes.
            unsafe { RightsGuard::new(self.bits()) }
        });
        body()
    }

    /// The key's two bits in PKRU.
    #[inline(always)]
    pub fn bits(self) -> u32 {
        (DENY_ACCESS | DENY_WRITING) << (2 * self.0)
    }

    /// Lets every thread read under the key, for good: other threads' rights cannot be taken away.
    pub(super) fn make_readable(self) {
        READABLE.update(|bits| Some(bits | u64::from(self.bits())));
    }

    /// What a thread that does not hold the key may do under it.
    #[inline(always)]
    pub(super) fn at_rest(self) -> ProtFlags {
        if READABLE.get() as u32 & self.bits() == 0 { ProtFlags::empty() } else { ProtFlags::READ }
    }
}

/// A value of PKRU.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyRights(pub u32);

impl KeyRights {
    pub const NONE: Self = Self(u32::MAX);

    /// These rights, but with exactly `protection` under `key`.
    #[inline(always)]
    pub fn with(self, key: Key, protection: ProtFlags) -> Self {
        let denials = match protection {
            _ if protection.contains(ProtFlags::WRITE) => 0,
            _ if protection.is_empty() => DENY_ACCESS | DENY_WRITING,
            _ => DENY_WRITING,
        };
        Self(self.0 & !key.bits() | denials << (2 * key.0))
    }

    /// These rights, and all rights under the keys that have these bits.
    #[inline(always)]
    pub fn opening(self, bits: u32) -> Self {
        Self(self.0 & !bits)
    }
}

/// Gives this thread all rights under some keys, until it is dropped. It does not hold the keys.
pub struct RightsGuard {
    /// The bits that `new` cleared in PKRU.
    lifted: u32,
    on_this_thread: PhantomData<*mut ()>,
}

impl RightsGuard {
    /// # Safety
    /// The CPU has keys. While the guard lives, this thread neither begins nor ends a scope under
    /// them.
    #[inline(always)]
    pub unsafe fn new(bits: u32) -> Self {
        // SAFETY: the caller vouches for the CPU, and this only adds rights.
        unsafe {
            let before = KeyRights::current();
            if before.0 & bits != 0 {
                before.opening(bits).apply();
            }
            Self { lifted: before.0 & bits, on_this_thread: PhantomData }
        }
    }
}

impl Drop for RightsGuard {
    #[inline(always)]
    fn drop(&mut self) {
        if self.lifted != 0 {
            // SAFETY: this takes away only the rights that `new` added.
            unsafe { KeyRights(KeyRights::current().0 | self.lifted).apply() };
        }
    }
}
