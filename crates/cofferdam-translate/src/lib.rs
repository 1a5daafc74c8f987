//! Rewrites x86-64 machine code so that it cannot leave a 4 GiB slot. Bytes in, bytes out.
//!
//! ```text
//!   real rsp                       gs base
//!      v                              v
//!   | private stack | ... |  Cells    | guest addresses 0 .. 4 GiB | guard |
//! ```
//!
//! Translated code keeps these rules:
//!
//! 1. Every access to guest memory is `gs:` plus a 32-bit address. String instructions, which
//!    ignore `gs`, get their pointers cut to 32 bits and the slot's base added.
//! 2. The real `rsp` belongs to the private stack. The guest's stack pointer lives in another
//!    register ([`Frame`]), and only `call` writes what `ret` pops.
//! 3. Control goes only to translated code: directly, through the look-up table, or through one
//!    of the host's routines in [`Cells`].
//! 4. An instruction that is not on the allow-list becomes an exit to the host.
//!
//! | Guest instruction | Becomes |
//! |---|---|
//! | a memory operand | `gs:` and a 32-bit address, which cannot leave the slot; often after a check of the full one |
//! | `[rip + d]`, `fs:[d]` | a constant address; the guest's thread pointer plus `d` |
//! | `rsp`, `push`, `pop` | another register, the *holder*, plus a constant that the translator tracks |
//! | `call` | store the guest's return address on its stack, then a real `call` on the private stack |
//! | `ret` | a real `ret`. The landing checks the guest's return address, and on a mismatch returns again |
//! | indirect `jmp`, `call` | a look-up in a sparse table outside the slot, which changes no flag |
//! | a call through the PLT | a direct call, guarded by a check that the pointer is still the one seen |
//! | string instructions | pointers cut to 32 bits, with the base added before and taken off after |
//! | `syscall`, `cpuid`, `xgetbv` | an exit to the host, which reports only the features on the allow-list |
//! | anything off the allow-list | a fault that names the instruction |
//!
//! **No register is taken from the guest.** The holder is `r11` at calls and returns. When an
//! instruction needs the holder for itself, the stack pointer moves to the register that the code ahead
//! needs last, and each loop starts with the one that it uses least. A loop with one register to spare
//! pays nothing.
//!
//! **A case of a `switch` gets its own copy** of the dispatch that it jumps back to, if that is short.
//!
//! **The private stack is only a prediction.** It can be emptied at any time, after which returns are
//! looked up. The host's signal handlers run on it, so each function that calls first stores 254 KiB
//! below its top: an overflow faults there, while the handlers still have room.
//!
//! **Most addresses are checked** before they are cut, so that a wild one faults.
//! A value is compared once. It then stays *vetted* through copies and small steps, which meet the empty
//! first and last MiB of the slot before they can wrap. Where the flags are in use, the address is added up at
//! once, which changes none of them.
//!
//! The output holds no host address, so it runs in any slot, from any place. It does hold guest
//! addresses, which a [`Pack`] relocates.
#![forbid(unsafe_code)]

mod abi;
mod access;
mod allow;
mod assembler;
mod checks;
mod code;
mod cpuid;
mod emit;
mod flags;
mod frame;
mod loops;
mod pack;
mod rebase;
mod region;
mod relocation;
mod tails;
mod vetted;

pub use abi::{ALIGNMENT_CHECK, Cells, Reason, STACK_RESERVE, TABLE_ENTRY_BYTES, XSAVE_COMPONENTS};
pub use code::{Code, Trap, WildAccess};
pub use cpuid::filter_cpuid;
pub use frame::{Frame, Mark};
pub use pack::{Pack, Packer};
pub use rebase::rebase_cells;
pub use relocation::Relocations;

use std::ops::Range;

/// Differs between any two builds that may translate differently.
pub const BUILD: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("SOURCE_HASH"));

/// What the translator knows of the code around the function that it translates.
pub trait Surroundings {
    /// An earlier translation of `address`, in the same cache.
    fn block(&self, address: u32) -> Option<Block>;

    /// True if nothing in the extent has been translated yet, so that no block need be asked for.
    fn is_untouched(&self) -> bool {
        false
    }

    /// True if `address` would be translated into the same cache, so that a branch to it can be
    /// patched later. Other branches are looked up each time.
    fn is_linkable(&self, address: u32) -> bool;

    /// The function that the pointer at `slot` probably leads to. The code checks the guess.
    fn likely_target(&self, slot: u32) -> Option<u32>;

    /// True if the bytes around the instructions may change, so that none of them may be read.
    fn may_change(&self) -> bool {
        false
    }

    /// True if a changed return address is a fault. The answer must be the same for a whole cache.
    fn checks_returns(&self) -> bool {
        false
    }
}

/// Where a guest address was translated, and what the code there expects.
#[derive(Clone, Copy, Debug)]
pub struct Block {
    /// The block's offset in the cache.
    pub host: u32,
    /// Where the block expects the guest's stack pointer.
    pub frame: Frame,
}

/// A branch to code that is not translated yet.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    /// The offset of the branch's 32-bit displacement, within one aligned 16 bytes. The branch may
    /// be pointed at any translation of `target` that expects [`Frame::STANDARD`].
    pub site: u32,
    /// The offset of the stub that the branch leads to until it is patched.
    pub stub: u32,
    /// The guest address of the branch's target.
    pub target: u32,
}

/// The translation of part of one function. All offsets count from the start of the cache.
#[derive(Debug)]
pub struct Translation {
    /// The machine code.
    pub bytes: Vec<u8>,
    /// The size of the guest instructions that were translated.
    pub original_bytes: usize,
    /// The guest addresses from the first translated instruction to the last.
    pub span: Range<u32>,
    /// Where direct branches enter, with [`Frame::STANDARD`]. Look-ups enter
    /// [`TABLE_ENTRY_BYTES`] earlier.
    pub entry: u32,
    /// The guest's branch targets, which later translations may jump to.
    pub blocks: Vec<(u32, Block)>,
    /// The branches that leave through a stub until they are patched.
    pub links: Vec<Link>,
    /// The way back from host offsets to guest state, in ascending order.
    pub marks: Vec<Mark>,
    /// What a [`Packer`] needs in order to move the code.
    pub relocations: Relocations,
}

/// Translates what `entry` reaches by direct branches within `extent`, to be placed at offset `at`.
pub fn translate(
    code: Code<'_>,
    entry: u32,
    extent: Range<u32>,
    at: u32,
    surroundings: &dyn Surroundings,
) -> Translation {
    let region = region::Region::discover(code, entry, extent, surroundings);
    let code = if surroundings.may_change() { code.within(region.span()) } else { code };
    emit::Emitter::new(code, &region, surroundings, at).run()
}
