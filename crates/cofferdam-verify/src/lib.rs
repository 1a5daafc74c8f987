//! Checks that x86-64 machine code cannot leave a 4 GiB slot, whatever wrote it.
//!
//! The verifier shares nothing with the translator, not even a decoder. The engine asks it before
//! every write to a code cache: each piece of code, each patch and each look-up entry. The engine
//! also asks about every address at which the host enters.
//!
//! # Assumptions
//!
//! ```text
//!                 real rsp                gs base
//!                    v                       v
//!   | guard | private stack | cells          | guest memory, 4 GiB | guard |
//! ```
//!
//! - `gs` holds the slot's base. The first and last pages of the slot are never mapped, and the
//!   guard above it is larger than any one access.
//! - The *cells* are words outside the slot. [`Layout`] says which code may read, and which it may
//!   write. The host treats any value in a writable cell as untrusted.
//! - Each thread that runs in the slot has cells and a private stack of its own. The first thread's
//!   lie just below the slot. The others run a second copy of the code, which is verified with a
//!   layout whose cells are relative to `fs`.
//! - The gate's routines, which cells point to, are safe with any registers, and go on only at
//!   entries. The routine at the bottom of the private stack never returns.
//! - The look-up table has a word for every 32-bit index, and each is zero or an entry.
//! - After a signal, the host goes on at an entry, or at the same instruction with the same
//!   registers.
//! - The CPU does what its manuals say. An opcode that is unassigned for some prefix faults.
//!
//! # Facts, seals and entries
//!
//! The verifier reads a piece of code once, from its first byte to its last. It keeps a few *facts*
//! about registers, and remembers the instruction that began to establish each.
//!
//! | Instruction | Fact about its result |
//! |---|---|
//! | 32-bit `mov` or `lea` | below 2³² |
//! | 32-bit `and` with a constant | only that constant's bits can be set |
//! | load of the `slot` or `table` cell | the slot's or the table's address |
//! | `lea` of the slot's address plus a number below 2³² | inside the slot |
//! | load of `[table + 8 * index]`, with the index below 2³² | an entry, or zero |
//! | `jrcxz`, or `test` then `jz`, not taken | not zero, so an entry |
//!
//! Those instructions, stores, no-ops, pushes, pops and conditional branches keep the facts about
//! other registers. Any other instruction ends all of them, so the verifier need not know what it
//! writes.
//!
//! When an instruction relies on a fact, everything after the fact's first instruction, up to and
//! including the one that relies on it, is *sealed*. An *entry* is the start of an instruction that
//! is not sealed.
//!
//! # The rules
//!
//! - `Known`: Every instruction is in the tables of `opcodes.rs`, and is at most 15 bytes long. The
//!   tables hold no system call, far branch or interrupt, and nothing that writes a segment, a base
//!   register or PKRU. Branches, pushes and pops have no operand-size prefix.
//! - `Memory`: A memory operand, named or implied, has `gs` as its only segment prefix, and 32-bit
//!   addressing. The exceptions are cells, the private stack, the table and strings, below. Nothing
//!   is relative to `rip`.
//! - `Cell`: A constant address in the cells' segment, with 64-bit addressing, is an integer operand
//!   of at most 8 bytes. It lies within the readable cells, and within the writable ones if it may
//!   be written.
//! - `StackPointer`: No register operand is `rsp` or part of it, and no address is computed from
//!   it, except as the next rule allows.
//! - `PrivateStack`: `[rsp + constant]` is an integer operand that lies wholly below `rsp`, within
//!   the 128-byte red zone. A plain store may reach as far down as the guard is deep.
//! - `Balance`: A push of a register or the flags is followed by its pop, with no push, branch or
//!   private operand between. The pair is sealed.
//! - `Flags`: `popf` pops what `pushf` pushed, or a value masked to the status flags, direction and
//!   ID.
//! - `String`: Each pointer of a string instruction is inside the slot, and no prefix changes how
//!   it is used.
//! - `BitOffset`: The register offset of `bt`, `bts`, `btr` or `btc` on memory is below 64.
//! - `Components`: At `xsave` and `xrstor`, `edx:eax` names only x87, SSE, AVX and AVX-512 state.
//! - `X87`: x87, MMX and state-saving instructions follow a call of `claim_x87`, with no other call
//!   between. The stretch is sealed.
//! - `Indirect`: An indirect jump or call goes through a routine's cell, or to a register that
//!   holds an entry.
//! - `Target`: Direct branches, patches, look-up entries and the host all go to entries, in this
//!   piece or an earlier one.
//! - `End`: A piece ends with a jump or a return.
//! - `Patch`: A patch replaces the 32-bit displacement of a direct branch, which lies within one
//!   aligned 16 bytes.
//!
//! # Why the rules confine
//!
//! **Only verified instructions run, and their facts are true.** Control arrives at an instruction
//! from the one before it, or at an entry. Falling through stays within the piece (`End`). Direct
//! branches go to entries (`Target`), before and after a patch (`Patch`); so do indirect ones
//! (`Indirect`). That leaves `ret`. Only calls, returns and balanced pairs move `rsp`
//! (`StackPointer`, `Balance`), and nothing writes at or above it (`PrivateStack`), so `ret` pops
//! what a call pushed. A call ends all facts, so what follows it is an entry; the exception,
//! `claim_x87`, returns at once. Since no entry lies between a fact's first instruction and its
//! use, all that establishes the fact has just run.
//!
//! **Those instructions touch only the domain.** A 32-bit address is added to the slot's base,
//! element by element for gathers and scatters, and an access that starts in the slot ends in it or
//! in the guard (`Memory`, `BitOffset`). A string instruction starts in the slot and moves an
//! element at a time, so it faults on an unmapped page before it can leave (`String`). The private
//! stack grows a word at a time into its guard, and a probe cannot reach past that
//! (`PrivateStack`). What else is touched is a permitted cell (`Cell`) or a word of the table,
//! which is only read.
//!
//! **The assumptions stay true.** No instruction changes `gs`, `fs` or PKRU (`Known`,
//! `Components`), the cells that hold addresses (`Cell`), or the trap and alignment flags
//! (`Flags`). The host's x87 state is put aside before a guest can see or change it (`X87`).
//!
//! **Other threads change none of this.** They share only guest memory, on which no fact rests, and
//! the table and the code, which the host changes one aligned store at a time (`Patch`).
//!
//! # What is not checked
//!
//! - That the translation is *right*. The differential tests do that.
//! - That a wild address faults. Checked or not, it is cut to 32 bits.
//! - That host addresses stay secret. Code may read the slot's and the table's addresses and stale
//!   words in the red zone, and a faulty translator could hand them to the guest.
//! - That calls probe the private stack. Without probes, a host's signal handler could find no room
//!   there. That would end the process, but lets nothing out.
//! - Speculative execution.
//!
//! # Tests
//!
//! - `cargo test -p cofferdam-verify rules`: For each rule, code that breaks only that rule is
//!   refused.
//! - `cargo test -p cofferdam-verify decoding`: Over all opcode maps, prefixes and widths: whatever
//!   the verifier accepts, `iced-x86` reads with the same length and finds harmless; and the
//!   translation of every form is accepted.
//! - `cargo test --release -p cofferdam-verify libraries -- --nocapture`: The translation of all
//!   the code of glibc, libstdc++ and OpenSSL is accepted, AVX-512 included. It prints the time for
//!   each instruction. `COFFERDAM_VERIFY_LIBRARIES` names other libraries.
//! - `cargo test -p cofferdam --test differential`: Every form that this CPU has, random sequences,
//!   and random programs built by gcc and clang, give the same registers, flags and memory natively
//!   and in a domain: from both caches, at faults, and under a fast timer.
//! - `scripts/differential [ROUNDS [SEED]]`: The same, at length, from new seeds.
#![forbid(unsafe_code)]

mod decode;
mod offsets;
mod opcodes;
mod refusal;
mod rules;

use std::ops::Range;

use offsets::Offsets;
pub use refusal::{Refusal, Rule};

/// The segment in which code finds its cells.
#[repr(u16)]
#[derive(Clone, Copy, Debug)]
pub enum Segment {
    /// The cells lie below the slot.
    Gs = decode::prefix::GS,
    /// The cells lie at a fixed distance from the host's thread pointer.
    Fs = decode::prefix::FS,
}

/// What the host has put around the slot. A *cell* is a displacement in a segment.
#[derive(Clone, Debug)]
pub struct Layout {
    /// The segment of every cell.
    pub segment: Segment,
    /// The cells that code may read.
    pub readable: Range<i32>,
    /// The cells that code may write. The host must trust nothing in them.
    pub writable: [Range<i32>; 2],
    /// The cell that holds the slot's address.
    pub slot: i32,
    /// The cell that holds the address of the look-up table.
    pub table: i32,
    /// The cells that hold routines that are safe to enter with any registers.
    pub routines: Vec<i32>,
    /// The cell that holds the routine that swaps in the guest's x87 state.
    pub claim_x87: i32,
    /// The size of the guard below the private stack.
    pub stack_guard: u32,
}

/// Knows all the code in one cache, and so where control may enter it.
#[derive(Debug)]
pub struct Verifier {
    layout: Layout,
    end: u32,
    /// The offsets at which control may enter: instructions that rely on no earlier fact.
    entries: Offsets,
    /// The 32-bit displacements of direct branches.
    sites: Offsets,
}

impl Verifier {
    /// A verifier for an empty cache.
    pub fn new(layout: Layout) -> Self {
        Self { layout, end: 0, entries: Offsets::default(), sites: Offsets::default() }
    }

    /// The offset at which the next piece goes.
    pub fn end(&self) -> u32 {
        self.end
    }

    /// Checks a piece of code that is to go at [`end`](Self::end). A refusal changes nothing.
    pub fn append(&mut self, code: &[u8]) -> Result<(), Refusal> {
        let start = self.end;
        let end = i32::try_from(start as usize + code.len());
        let end = end.map_err(|_| Refusal { offset: start, rule: Rule::End })? as u32;
        self.entries.make_room(end);
        self.sites.make_room(end);
        rules::check(self, code).inspect_err(|_| {
            self.entries.remove(start..end);
            self.sites.remove(start..end);
        })?;
        self.end = end;
        Ok(())
    }

    /// Checks that the host, or the look-up table, may send control to `offset`.
    pub fn check_entry(&self, offset: u32) -> Result<(), Refusal> {
        self.entries.has(offset).then_some(()).ok_or(Refusal { offset, rule: Rule::Target })
    }

    /// Checks that the four bytes at `site` may become the distance from their end to `target`.
    pub fn check_patch(&self, site: u32, target: u32) -> Result<(), Refusal> {
        // Other threads may be running the branch, and must see all of the store or none of it.
        if !self.sites.has(site) || site % 16 > 12 {
            return Err(Refusal { offset: site, rule: Rule::Patch });
        }
        self.check_entry(target)
    }

    /// Forgets all code. The caller must see that nothing leads to it any more.
    pub fn clear(&mut self) {
        *self = Self::new(self.layout.clone());
    }
}
