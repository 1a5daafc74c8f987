//! The features of this x86-64 CPU.

pub mod copy;

use std::arch::x86_64::{__cpuid_count, _xgetbv};

use crate::fork::OnceLock;

/// The `xsave` components that a guest may have: x87, SSE, AVX and AVX-512.
pub const XSAVE_COMPONENTS: u32 = 0b1110_0111;
/// The size of the `xsave` area, up to the end of AVX-512.
pub const XSAVE_BYTES: usize = 2688;

const AVX: u32 = 1 << 2;
const AVX_512: u32 = 0b111 << 5;

#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// The `xsave` components that guests have.
    pub components: u32,
    /// `wrgsbase` works, which saves a system call whenever a thread changes domain.
    pub writes_gs: bool,
}

impl Features {
    pub fn has_avx(self) -> bool {
        self.components & AVX != 0
    }

    pub fn has_avx_512(self) -> bool {
        self.components & AVX_512 != 0
    }
}

/// The features, or the reason why this CPU cannot run guests in the host's process.
pub fn features() -> Result<Features, &'static str> {
    static FEATURES: OnceLock<Result<Features, &str>> = OnceLock::new();
    *FEATURES.get_or_init(detect)
}

pub fn cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    let answer = __cpuid_count(leaf, subleaf);
    [answer.eax, answer.ebx, answer.ecx, answer.edx]
}

fn detect() -> Result<Features, &'static str> {
    const HWCAP2_FSGSBASE: u64 = 1 << 1;
    if !is_x86_feature_detected!("xsave") {
        return Err("the CPU has no XSAVE; in a virtual machine, choose a newer CPU model");
    }
    // SAFETY: XSAVE is enabled, so the register can be read.
    let components = unsafe { _xgetbv(0) } as u32 & XSAVE_COMPONENTS;
    let end_of = |component| cpuid(0xd, component)[..2].iter().sum::<u32>() as usize;
    let last = components.ilog2();
    if last >= 2 && end_of(last) > XSAVE_BYTES {
        return Err("the CPU's vector state has an unknown layout");
    }
    if components & AVX_512 != 0 && !is_x86_feature_detected!("avx512vl") {
        return Err("the CPU has AVX-512 without its VL extension");
    }
    if has_shadow_stack() {
        return Err("the host runs with a hardware shadow stack; turn it off for this process");
    }
    let writes_gs = rustix::param::linux_hwcap().1 as u64 & HWCAP2_FSGSBASE != 0;
    Ok(Features { components, writes_gs })
}

fn has_shadow_stack() -> bool {
    let mut pointer = 0u64;
    // SAFETY: `rdssp` only reads a register, and is a no-op without a shadow stack.
    unsafe { std::arch::asm!("rdsspq {}", inout(reg) pointer, options(nomem, nostack)) };
    pointer != 0
}
