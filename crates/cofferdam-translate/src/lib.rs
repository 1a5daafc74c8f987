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
//! Apart from those rules, it checks most addresses before they are cut, so that a wild one faults.
//!
//! The output holds no host address, so it runs in any slot, from any place.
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
mod region;
mod vetted;

pub use abi::{
    ALIGNMENT_CHECK, Cells, FAR_OFFSET, Reason, STACK_RESERVE, TABLE_ENTRY_BYTES, XSAVE_COMPONENTS,
};
pub use code::{Code, Trap, WildAccess};
pub use cpuid::filter_cpuid;
pub use frame::{Frame, Mark};

use std::ops::Range;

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
