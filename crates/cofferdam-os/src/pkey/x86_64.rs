//! PKRU, in the CPU and in a signal's frame.

use std::arch::asm;

use libc::{siginfo_t, ucontext_t};
use rustix::mm::ProtFlags;

use super::{Key, KeyRights};
use crate::cpu::cpuid;
use crate::fork::OnceLock;

/// PKRU's number among the components of `xsave`.
pub const XSAVE_COMPONENT: u32 = 9;

/// Where a signal's frame holds PKRU, in its `xsave` area. `None` without keys.
static IN_FRAME: OnceLock<Option<usize>> = OnceLock::new();

/// Fails, with the reason, if this machine has no protection keys.
pub fn check() -> Result<(), &'static str> {
    // Ask the CPU, since `pkey_alloc` fails alike when there are no keys and when none is left.
    const OSPKE: u32 = 1 << 4;
    let has_keys = || cpuid(0, 0)[0] >= 0xd && cpuid(7, 0)[2] & OSPKE != 0;
    let offset =
        IN_FRAME.get_or_init(|| has_keys().then(|| cpuid(0xd, XSAVE_COMPONENT)[1] as usize));
    offset.map(drop).ok_or("the CPU has no protection keys, or the kernel or hypervisor hides them")
}

/// Swaps `mark`, which is not zero, with this thread's `multiple_threads`. glibc sets that word to
/// 1 in a thread that starts another.
#[inline(always)]
pub(super) fn swap_thread_mark(mark: u32) -> u32 {
    let found;
    // SAFETY: the word is this thread's own, at a place that the stack canary's ABI fixes. To
    // glibc, any value but zero means only that it must take its locks.
    unsafe {
        asm!(
            "mov {found:e}, dword ptr fs:[0x18]",
            "mov dword ptr fs:[0x18], {mark:e}",
            found = out(reg) found,
            mark = in(reg) mark,
            options(nostack, preserves_flags),
        );
    }
    found
}

impl KeyRights {
    /// # Safety
    /// The CPU has keys.
    #[inline(always)]
    pub unsafe fn current() -> Self {
        let rights;
        // SAFETY: the caller vouches that the CPU has the register.
        unsafe {
            asm!("rdpkru", in("ecx") 0, out("eax") rights, out("edx") _, options(nomem, nostack));
        }
        Self(rights)
    }

    /// Gives this thread these rights. The compiler moves no access across the call.
    ///
    /// # Safety
    /// The CPU has keys, and the rights close nothing that a live reference points to.
    #[inline(always)]
    pub unsafe fn apply(self) {
        // SAFETY: passed on to the caller.
        unsafe { asm!("wrpkru", in("eax") self.0, in("ecx") 0, in("edx") 0, options(nostack)) };
    }

    /// The rights that the thread had where a signal interrupted it.
    ///
    /// # Safety
    /// The CPU has keys, and `frame` is that of a signal.
    pub unsafe fn in_frame(frame: *mut ucontext_t) -> Self {
        // SAFETY: where there are keys, every frame has a whole `xsave` area.
        unsafe {
            let (present, rights) = fields(frame);
            if *present & 1 << XSAVE_COMPONENT == 0 { Self(0) } else { *rights }
        }
    }

    /// Gives the thread these rights once the handler returns.
    ///
    /// # Safety
    /// As for [`in_frame`](Self::in_frame) and [`apply`](Self::apply).
    pub unsafe fn put_in_frame(self, frame: *mut ucontext_t) {
        // SAFETY: as above.
        unsafe {
            let (present, rights) = fields(frame);
            (*present, *rights) = (*present | 1 << XSAVE_COMPONENT, self);
        }
    }
}

/// Pointers to a frame's bitmap of `xsave` components, and to its PKRU.
///
/// # Safety
/// `frame` is that of a signal.
unsafe fn fields(frame: *mut ucontext_t) -> (*mut u64, *mut KeyRights) {
    const HEADER: usize = 512;
    let offset = IN_FRAME.get().copied().flatten().unwrap_or(0);
    // SAFETY: passed on to the caller.
    let area = unsafe { (*frame).uc_mcontext.fpregs };
    (area.wrapping_byte_add(HEADER).cast(), area.wrapping_byte_add(offset).cast())
}

/// If the fault was a read under a readable key, grants that right and returns true. Such a key
/// starts closed in signal handlers, and in threads that are older than the key.
///
/// # Safety
/// The arguments are those of a handler for `SIGSEGV`.
pub(crate) unsafe fn let_read(info: *const siginfo_t, frame: *mut ucontext_t) -> bool {
    const SEGV_PKUERR: i32 = 4;
    const WAS_WRITE: i64 = 1 << 1;
    // SAFETY: `SEGV_PKUERR` proves that the CPU has keys. `si_pkey` is the ninth 32-bit word of
    // `info`.
    unsafe {
        let key = Key(info.cast::<u32>().add(8).read() % 16);
        let may_read = (*info).si_code == SEGV_PKUERR
            && (*frame).uc_mcontext.gregs[libc::REG_ERR as usize] & WAS_WRITE == 0
            && key.at_rest() == ProtFlags::READ;
        if may_read {
            KeyRights::in_frame(frame).with(key, ProtFlags::READ).put_in_frame(frame);
        }
        may_read
    }
}
