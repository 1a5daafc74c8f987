//! Guest code, and reading instructions from it.

use std::ops::Range;

use iced_x86::{
    Code as Opcode, Decoder, DecoderError, DecoderOptions, Instruction, InstructionInfoFactory,
    Mnemonic, OpAccess,
};

use crate::Reason;
use crate::region::{Flow, number};

pub(crate) const MAX_INSTRUCTION_BYTES: usize = 15;

/// Executable guest bytes that cannot change while their translation is in use.
#[derive(Clone, Copy, Debug)]
pub struct Code<'a> {
    /// The guest address of the first byte.
    pub start: u32,
    /// The bytes.
    pub bytes: &'a [u8],
}

/// Why an instruction cannot run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trap {
    /// The instruction runs past the end of the code.
    Truncated,
    /// `int3`.
    Breakpoint,
    /// The instruction is invalid, or not on the allow-list. Holds its name and bytes.
    Refused(String),
}

/// An access beyond the guest's 4 GiB.
#[derive(Clone, Copy, Debug)]
pub struct WildAccess {
    /// All 64 bits of its address.
    pub address: u64,
    /// True if the access would change memory.
    pub is_write: bool,
}

impl<'a> Code<'a> {
    /// Explains a fault at a [wild](crate::Mark::is_wild) mark for the instruction at `address`.
    pub fn wild_access(self, address: u32, registers: &[u64; 16]) -> Option<WildAccess> {
        let value =
            |register, _, _| Some(number(register).map_or(0, |it| registers[usize::from(it)]));
        let mut factory = InstructionInfoFactory::new();
        let all = factory.info(&self.decoder(address).decode()).used_memory().iter();
        let mut all = all.filter_map(|used| {
            let is_write = !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
            Some(WildAccess { address: used.virtual_address(0, value)?, is_write })
        });
        all.find(|access| access.address > u32::MAX.into())
    }

    /// Explains a [`Reason::Trap`] at `address`.
    pub fn trap(self, address: u32) -> Trap {
        let mut decoder = self.decoder(address);
        let instruction = decoder.decode();
        if decoder.last_error() == DecoderError::NoMoreBytes {
            return Trap::Truncated;
        }
        if instruction.mnemonic() == Mnemonic::Int3 {
            return Trap::Breakpoint;
        }
        let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
        let bytes: Vec<_> =
            self.bytes_of(&instruction).iter().map(|b| format!("{b:02x}")).collect();
        Trap::Refused(format!("{name} ({})", bytes.join(" ")))
    }

    /// The address and name of each instruction that would be a trap here, but not on the CPU.
    ///
    /// Decoding starts at the first byte, and stops at the first invalid instruction.
    pub fn refused(self) -> impl Iterator<Item = (u32, String)> {
        use Mnemonic::*;
        let all = self.decoder(self.start).into_iter().take_while(|it| !it.is_invalid());
        let refused = all.filter(|it| {
            let always_faults =
                matches!(it.mnemonic(), Ud0 | Ud1 | Ud2 | Int3) || it.is_privileged();
            !always_faults && matches!(Flow::of(it), Flow::Exit(Reason::Trap))
        });
        refused.map(|it| (it.ip32(), format!("{:?}", it.mnemonic()).to_lowercase()))
    }

    /// Where a jump table may lead: if the function in `extent` jumps through a register or a
    /// table, each instruction that nothing falls into.
    pub fn cases(self, extent: Range<u32>) -> Vec<u32> {
        let (mut cases, mut has_table, mut is_reached) = (Vec::new(), false, true);
        let all = self.within(extent.clone()).decoder(extent.start).into_iter();
        for instruction in all.take_while(|it| !it.is_invalid()) {
            if !matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
                let flow = Flow::of(&instruction);
                cases.extend((!is_reached).then_some(instruction.ip32()));
                has_table |= flow == Flow::IndirectJump && fixed_slot(&instruction).is_none();
                is_reached = flow.falls_through();
            }
        }
        if has_table { cases } else { Vec::new() }
    }

    /// True if `address` is the part of a PLT entry that has its symbol bound.
    pub fn is_lazy_binding(self, address: u32) -> bool {
        self.first_real_instruction(address).code() == Opcode::Pushq_imm32
    }

    /// Just the instruction at `address`, so that its translation depends on no other.
    pub fn only(self, address: u32) -> Self {
        Self { start: address, bytes: self.bytes_of(&self.decoder(address).decode()) }
    }

    pub(crate) fn within(self, range: Range<u32>) -> Self {
        let bytes = self.from(range.start);
        Self { start: range.start, bytes: &bytes[..bytes.len().min(range.len())] }
    }

    /// Decodes from `address` on. Outside the code, every instruction is invalid.
    pub(crate) fn decoder(self, address: u32) -> Decoder<'a> {
        Decoder::with_ip(64, self.from(address), address.into(), DecoderOptions::NONE)
    }

    pub(crate) fn bytes_of(self, instruction: &Instruction) -> &'a [u8] {
        self.from(instruction.ip32()).get(..instruction.len()).unwrap_or_default()
    }

    /// The pointer that the code at `address` jumps through, if it is an entry of a PLT.
    pub(crate) fn plt_slot(self, address: u32) -> Option<u32> {
        let instruction = self.first_real_instruction(address);
        fixed_slot(&instruction).filter(|_| instruction.code() == Opcode::Jmp_rm64)
    }

    fn first_real_instruction(self, address: u32) -> Instruction {
        let mut decoder = self.decoder(address);
        let instruction = decoder.decode();
        if instruction.code() == Opcode::Endbr64 { decoder.decode() } else { instruction }
    }

    pub(crate) fn from(self, address: u32) -> &'a [u8] {
        self.bytes.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default()
    }
}

/// The constant address of an instruction's `[rip + x]` operand.
pub(crate) fn fixed_slot(instruction: &Instruction) -> Option<u32> {
    (instruction.is_ip_rel_memory_operand() && !instruction.has_segment_prefix())
        .then(|| instruction.ip_rel_memory_address() as u32)
}
