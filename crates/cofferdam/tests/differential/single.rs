//! One instruction of a given form, with random operands, and a state in which its addresses are good.

use iced_x86::{
    Code, Decoder, EncodingKind, Instruction, MemoryOperand, Mnemonic, OpCodeOperandKind as Kind,
    OpKind, Register, RflagsBits,
};

use crate::forms;
use crate::harness::{Batch, Case, DATA_PAGES, FLAGS, PAGE, State, encode};
use crate::random::Random;

const RAX: usize = 0;
const RCX: usize = 1;
const RDX: usize = 2;
const RBX: usize = 3;
const RSP: usize = 4;
const RBP: usize = 5;
const RSI: usize = 6;
const RDI: usize = 7;

const DIRECTION: u64 = 1 << 10;

/// Adds a case of the form. Returns `false` if it has operands that guests do not get.
pub fn add(batch: &mut Batch, code: Code, random: &mut Random) -> bool {
    // Many draws cannot be encoded, such as `ah` with `r8`.
    (0..200).any(|_| {
        let mut instruction = Instruction::new();
        instruction.set_code(code);
        let state = State::random(random);
        Draw { batch, random, instruction, state, pinned: Vec::new() }.add().is_some()
    })
}

struct Draw<'a> {
    batch: &'a mut Batch,
    random: &'a mut Random,
    instruction: Instruction,
    state: State,
    /// The registers whose values an address depends on.
    pinned: Vec<usize>,
}

impl Draw<'_> {
    fn add(mut self) -> Option<()> {
        self.pin_implicit_registers()?;
        for (operand, &kind) in self.instruction.op_code().op_kinds().iter().enumerate() {
            self.operand(operand as u32, kind)?;
        }
        if forms::is_bit_string(&self.instruction) {
            let offset = self.instruction.op1_register();
            let unused = u64::MAX.checked_shl(8 * offset.size() as u32).unwrap_or(0);
            let bit = u64::from(self.random.below(8000)).wrapping_sub(4000);
            let value = bit & !unused | self.random.word() & unused;
            self.pin(offset.full_register().number(), value)?;
        }
        self.prefixes();
        let padding = self.redundant_prefixes();
        let trial = [&padding[..], &encode(&self.instruction, self.batch.here())?].concat();
        let decoded = Decoder::new(64, &trial, 0).decode();
        if decoded.is_invalid() || decoded.mnemonic() != self.instruction.mnemonic() {
            return None;
        }

        // A `leave` or a plain load from `fs` that faults is documented to show a register already
        // changed. A 16-bit `popf` is refused, which a fault in its preparation would hide.
        let loads_from_fs = matches!(decoded.code(), Code::Mov_r32_rm32 | Code::Mov_r64_rm64)
            && (decoded.segment_prefix(), decoded.memory_base(), decoded.memory_index())
                == (Register::FS, Register::None, Register::None);
        let may_fault =
            !loads_from_fs && !matches!(decoded.mnemonic(), Mnemonic::Leave | Mnemonic::Popf);
        self.batch.begin();
        self.prepare();
        let address = self.batch.here();
        self.batch.raw(&padding);
        self.batch.emit(Ok(self.instruction));
        self.batch.end(Case {
            state: self.state,
            closed_pages: if may_fault && self.random.one_in(4) { DATA_PAGES } else { 0 },
            flags_at_end: FLAGS & !undefined_flags(&decoded),
            // The check of an address may change the flags that the instruction is about to set.
            flags_at_fault: if sets_every_status_flag(&decoded) { DIRECTION } else { FLAGS },
            memory_is_defined: !forms::stores_x87_pointers(decoded.mnemonic()),
            refusable: forms::is_refusable(&decoded).then_some(address),
        });
        Some(())
    }

    fn pin(&mut self, register: usize, value: u64) -> Option<()> {
        (!self.pinned.contains(&register)).then(|| {
            self.pinned.push(register);
            self.state.general[register] = value;
        })
    }

    /// An address with room around it, usually aligned.
    fn target(&mut self) -> u64 {
        let address = self.batch.data() + PAGE / 4 + 64 * u64::from(self.random.below(150));
        address + if self.random.one_in(8) { self.random.below(64).into() } else { 0 }
    }

    fn pin_to_target(&mut self, register: usize) -> Option<()> {
        let target = self.target();
        self.pin(register, target)
    }

    fn pin_implicit_registers(&mut self) -> Option<()> {
        if self.instruction.is_stack_instruction() {
            self.pin_to_target(RSP)?;
        }
        if self.instruction.mnemonic() == Mnemonic::Leave {
            self.pin_to_target(RBP)?;
        }
        if self.instruction.is_string_instruction() {
            let count = self.random.below(40);
            self.pin(RCX, count.into())?;
        }
        if self.instruction.is_save_restore_instruction() {
            // A guest has neither PKRU nor tiles.
            let components = self.random.word() & 0xe7;
            self.pin(RAX, components)?;
            self.pin(RDX, 0)?;
        }
        Some(())
    }

    #[rustfmt::skip]
    fn operand(&mut self, operand: u32, kind: Kind) -> Option<()> {
        use Kind::*;
        let name = format!("{kind:?}");
        if kind == mem || name.starts_with("mem_vsib")
            || (name.ends_with("_or_mem") && !self.random.one_in(3))
        {
            return self.memory(operand, &name);
        }
        let value = self.random.value();
        let kind = match kind {
            imm8 if operand > 0 && self.instruction.op_kind(operand - 1) != OpKind::Register
                && self.instruction.op_kind(operand - 1) != OpKind::Memory => OpKind::Immediate8_2nd,
            imm8 | imm8_const_1 => OpKind::Immediate8,
            imm8sex16 => OpKind::Immediate8to16,
            imm8sex32 => OpKind::Immediate8to32,
            imm8sex64 => OpKind::Immediate8to64,
            imm16 => OpKind::Immediate16,
            imm32 => OpKind::Immediate32,
            imm32sex64 => OpKind::Immediate32to64,
            imm64 => OpKind::Immediate64,
            seg_rSI => return self.pointer(operand, OpKind::MemorySegRSI, RSI),
            es_rDI => return self.pointer(operand, OpKind::MemoryESRDI, RDI),
            seg_rDI => return self.pointer(operand, OpKind::MemorySegRDI, RDI),
            seg_rBX_al => {
                self.instruction.set_memory_base(Register::RBX);
                self.instruction.set_memory_index(Register::AL);
                return self.pointer(operand, OpKind::Memory, RBX);
            }
            mem_offs => {
                let address = self.target().wrapping_sub(self.segment());
                self.instruction.set_op_kind(operand, OpKind::Memory);
                self.instruction.set_memory_displacement64(address);
                self.instruction.set_memory_displ_size(8);
                return Some(());
            }
            _ => {
                let register = self.register(&name)?;
                self.instruction.set_op_register(operand, register);
                return Some(());
            }
        };
        let value = match (self.instruction.mnemonic(), name.as_str()) {
            (Mnemonic::Enter, "imm8") => 0,
            (Mnemonic::Enter, _) => value % 512,
            (_, "imm8_const_1") => 1,
            _ => value,
        };
        self.instruction.set_op_kind(operand, kind);
        self.instruction.set_immediate_u64(operand, value);
        Some(())
    }

    fn pointer(&mut self, operand: u32, kind: OpKind, register: usize) -> Option<()> {
        self.instruction.set_op_kind(operand, kind);
        self.pin_to_target(register)
    }

    /// A register for the kind of operand with this name.
    fn register(&mut self, kind: &str) -> Option<Register> {
        let vectors = if self.instruction.encoding() == EncodingKind::EVEX { 32 } else { 16 };
        let general = self.random.general();
        Some(match kind.split('_').next()? {
            "r8" if self.random.one_in(4) => Register::AH + general % 4,
            "r8" if general < 4 => Register::AL + general,
            "r8" => Register::SPL + (general - 4),
            "r16" => Register::AX + general,
            "r32" => Register::EAX + general,
            "r64" => Register::RAX + general,
            "xmm" => Register::XMM0 + self.random.below(vectors),
            "ymm" => Register::YMM0 + self.random.below(vectors),
            "zmm" => Register::ZMM0 + self.random.below(vectors),
            "mm" => Register::MM0 + self.random.below(8),
            "k" | "kp1" => Register::K0 + self.random.below(8),
            "sti" => Register::ST0 + self.random.below(8),
            "st0" => Register::ST0,
            "al" => Register::AL,
            "cl" => Register::CL,
            "ax" => Register::AX,
            "eax" => Register::EAX,
            "rax" => Register::RAX,
            _ => return None,
        })
    }

    /// Chooses a segment, and returns its base.
    fn segment(&mut self) -> u64 {
        use Register::{CS, DS, ES, FS, None, SS};
        let segment =
            self.random.pick(&[None, None, None, None, None, None, FS, FS, DS, CS, ES, SS]);
        self.instruction.set_segment_prefix(segment);
        if segment == FS { self.batch.thread_pointer() } else { 0 }
    }

    /// Chooses an addressing mode, then solves for the part that makes it hit the data.
    fn memory(&mut self, operand: u32, kind: &str) -> Option<()> {
        let mut rest = self.target().wrapping_sub(self.segment());
        // A negative vector index or bit offset must not wrap it before `fs` is added, since no
        // domain has that address.
        let is_narrow = self.random.one_in(5) && (512..1 << 32).contains(&rest);
        let first = if is_narrow { Register::EAX } else { Register::RAX };
        let scale = self.random.pick(&[1, 2, 4, 8]);
        self.instruction.set_op_kind(operand, OpKind::Memory);
        self.instruction.set_memory_displ_size(if is_narrow { 4 } else { 8 });

        if kind.starts_with("mem_vsib") {
            let index = self.register(&format!("{}mm", &kind[kind.len() - 1..]))?;
            self.instruction.set_memory_index(index);
            self.instruction.set_memory_index_scale(scale);
        } else if self.random.one_in(8) && !self.instruction.has_segment_prefix() {
            self.instruction.set_memory_base(if is_narrow { Register::EIP } else { Register::RIP });
            self.instruction.set_memory_displacement64(rest);
            return Some(());
        } else if self.random.one_in(2) {
            let (index, value) = (self.random.general(), self.random.value());
            self.pin(index as usize, value)?;
            self.instruction.set_memory_index(first + index);
            self.instruction.set_memory_index_scale(scale);
            rest = rest.wrapping_sub(value.wrapping_mul(scale.into()));
        }

        let base = self.random.general();
        let has_base = !self.random.one_in(8);
        if has_base {
            self.instruction.set_memory_base(first + base);
        }
        if has_base && self.pinned.contains(&(base as usize)) {
            rest = rest.wrapping_sub(self.state.general[base as usize]);
        } else if has_base {
            let choices = [0, self.random.word() as i8 as u64, self.random.value() as i32 as u64];
            let displacement = self.random.pick(&choices);
            let ignored = if is_narrow { self.random.word() << 32 } else { 0 };
            let is_plain = !is_narrow && base as usize != RSP && (displacement as i64).abs() < 4096;
            let wild = if is_plain && rest.is_multiple_of(64) { self.wild_bits() } else { 0 };
            self.pin(base as usize, rest.wrapping_sub(displacement) ^ ignored ^ wild)?;
            self.instruction.set_memory_displ_size(u32::from(displacement != 0));
            rest = displacement;
        }
        self.instruction.set_memory_displacement64(if is_narrow {
            rest & 0xffff_ffff
        } else {
            rest
        });
        (is_narrow || i32::try_from(rest as i64).is_ok()).then_some(())
    }

    /// Now and then, upper bits that make a base fault, in the forms whose addresses are checked.
    fn wild_bits(&mut self) -> u64 {
        let (instruction, form) = (&self.instruction, self.instruction.op_code());
        let is_checked = instruction.memory_index() == Register::None
            && instruction.segment_prefix() != Register::FS
            && !form.can_use_op_mask_register()
            && !format!("{:?}", instruction.mnemonic()).contains("maskmov")
            && !matches!(instruction.mnemonic(), Mnemonic::Bt | Mnemonic::Btc | Mnemonic::Btr | Mnemonic::Bts)
            // It may fault on its stack first.
            && instruction.mnemonic() != Mnemonic::Pop
            // The CPU may name any byte of these.
            && (1..=64).contains(&instruction.memory_size().size());
        match is_checked && self.random.one_in(3) {
            true => self.random.pick(&[1 << 32, 5 << 40, !0 << 32]),
            false => 0,
        }
    }

    fn prefixes(&mut self) {
        let (form, random) = (self.instruction.op_code(), &mut *self.random);
        let instruction = &mut self.instruction;
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        instruction
            .set_has_lock_prefix(form.can_use_lock_prefix() && has_memory && random.one_in(3));
        instruction.set_has_rep_prefix(form.can_use_rep_prefix() && random.one_in(2));
        if form.can_use_repne_prefix() && !instruction.has_rep_prefix() {
            instruction.set_has_repne_prefix(random.one_in(2));
        }
        instruction.set_is_broadcast(form.can_broadcast() && has_memory && random.one_in(3));
        if form.require_op_mask_register() || (form.can_use_op_mask_register() && random.one_in(2))
        {
            instruction.set_op_mask(Register::K1 + random.below(7));
            instruction.set_zeroing_masking(form.can_use_zeroing_masking() && random.one_in(2));
        }
    }

    /// Prefixes that change nothing, as assemblers use for padding.
    fn redundant_prefixes(&mut self) -> Vec<u8> {
        let is_relative = self.instruction.is_ip_rel_memory_operand();
        let count =
            if self.random.one_in(8) && !is_relative { 1 + self.random.below(6) } else { 0 };
        vec![self.random.pick(&[0x2e, 0x3e]); count as usize]
    }

    /// Tames the random values that the instruction would take for addresses or system flags.
    fn prepare(&mut self) {
        use Code::*;
        let index = self.instruction.memory_index();
        if let Some(is_wide) = self.instruction.vsib() {
            let (code, index) = match (self.instruction.encoding(), is_wide) {
                (EncodingKind::VEX, false) => {
                    (VEX_Vpsrad_ymm_ymm_imm8, Register::YMM0 + index.number() as u32)
                }
                (EncodingKind::VEX, true) => {
                    (VEX_Vpsrlq_ymm_ymm_imm8, Register::YMM0 + index.number() as u32)
                }
                (_, false) => (EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8, index.full_register()),
                (_, true) => (EVEX_Vpsraq_zmm_k1z_zmmm512b64_imm8, index.full_register()),
            };
            self.batch.emit(Instruction::with3(code, index, index, if is_wide { 59 } else { 27 }));
        }
        if matches!(self.instruction.mnemonic(), Mnemonic::Popf | Mnemonic::Popfq) {
            let top = MemoryOperand::with_base(Register::RSP);
            self.batch.emit(Instruction::with2(And_rm64_imm32, top, FLAGS as i32));
        }
    }
}

fn sets_every_status_flag(instruction: &Instruction) -> bool {
    use RflagsBits as Flag;
    let status = Flag::CF | Flag::PF | Flag::AF | Flag::ZF | Flag::SF | Flag::OF;
    instruction.rflags_modified() & status == status && instruction.rflags_read() & status == 0
}

fn undefined_flags(instruction: &Instruction) -> u64 {
    use RflagsBits as Flag;
    let positions =
        [(Flag::CF, 0), (Flag::PF, 2), (Flag::AF, 4), (Flag::ZF, 6), (Flag::SF, 7), (Flag::OF, 11)];
    let undefined = positions.iter().filter(|(flag, _)| instruction.rflags_undefined() & flag != 0);
    undefined.map(|(_, position)| 1 << position).sum()
}
