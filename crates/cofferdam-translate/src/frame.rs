//! Where translated code keeps the guest's registers, and how to get them back.

/// A general register, by its number in the encoding.
pub(crate) type Reg = u8;

pub(crate) const RAX: Reg = 0;
pub(crate) const RCX: Reg = 1;
pub(crate) const RDX: Reg = 2;
pub(crate) const RSP: Reg = 4;
pub(crate) const RBP: Reg = 5;
pub(crate) const RSI: Reg = 6;
pub(crate) const RDI: Reg = 7;
pub(crate) const R11: Reg = 11;

/// The registers that may hold the guest's stack pointer, best first. No allowed instruction
/// uses one of them without naming it.
pub(crate) const HOLDERS: [Reg; 8] = [R11, 10, 9, 8, 15, 14, 13, 12];

/// The registers that a sequence may borrow. Each has a place in the private stack's red zone.
pub(crate) const BORROWABLE: [Reg; 10] = [RCX, RAX, RDX, RSI, RDI, RBP, 8, 9, 10, 12];

/// Where a borrowed register is kept, from the real `rsp`. The word at -8 is left for pushes.
pub(crate) fn spill_offset(register: Reg) -> i32 {
    -16 - 8 * BORROWABLE.iter().take_while(|&&other| other != register).count() as i32
}

/// A set of general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Regs(pub u16);

impl Regs {
    pub fn with(self, register: Reg) -> Self {
        Self(self.0 | 1 << register)
    }

    pub fn with_all_but(self, register: Reg) -> Self {
        Self(self.0 | !(1 << register))
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub fn has(self, register: Reg) -> bool {
        self.0 & 1 << register != 0
    }

    pub fn iter(self) -> impl Iterator<Item = Reg> {
        (0..16).filter(move |&register| self.has(register))
    }
}

/// Where the guest's stack pointer is: in the register `holder`, plus a constant.
///
/// Pushes and pops only change the constant. When the guest needs the holder itself, the stack
/// pointer moves to a register that it needs later or never, so no instruction is rewritten for
/// having lost a register, and a loop with one register to spare pays nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub(crate) delta: i32,
    pub(crate) holder: Reg,
    /// The private stack is known to have room for a call at this depth.
    pub(crate) probed: bool,
}

impl Frame {
    /// The frame at calls, returns, look-ups and exits: the stack pointer is exactly `r11`.
    pub const STANDARD: Self = Self { delta: 0, holder: R11, probed: false };

    /// Turns the CPU's `registers` into the guest's.
    #[inline]
    pub fn recover(self, registers: &mut [u64; 16], displaced: &[u64; 16]) {
        let holder = usize::from(self.holder);
        registers[usize::from(RSP)] = registers[holder].wrapping_add_signed(self.delta.into());
        registers[holder] = displaced[holder];
    }

    /// The reverse of [`recover`](Self::recover).
    #[inline]
    pub fn establish(self, registers: &mut [u64; 16], displaced: &mut [u64; 16]) {
        let holder = usize::from(self.holder);
        displaced[holder] = registers[holder];
        registers[holder] = registers[usize::from(RSP)].wrapping_add_signed(-i64::from(self.delta));
    }
}

/// The guest's state during a stretch of translated code, which ends at the next mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The offset in the cache at which the stretch starts.
    pub host: u32,
    pub(crate) guest: u32,
    pub(crate) frame: Frame,
    pub(crate) borrowed: Regs,
    /// String pointers that have the slot's base added.
    pub(crate) based: Regs,
    pub(crate) kind: Stretch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stretch {
    /// Guest instructions, byte for byte.
    Copied,
    /// Begins where the guest is between instructions.
    Start,
    /// Lies inside one guest instruction. The state is right for a fault, and only then.
    Inside,
    /// Faults in place of a guest instruction whose address lies outside the slot.
    Wild,
}

impl Mark {
    /// True if a fault here stands for [`Code::wild_access`](crate::Code::wild_access).
    pub fn is_wild(&self) -> bool {
        self.kind == Stretch::Wild
    }

    /// True if a guest that was interrupted at offset `host` can go on from its recovered state.
    /// After a fault it always can.
    pub fn is_exact_at(&self, host: u32) -> bool {
        self.kind == Stretch::Copied || (self.kind == Stretch::Start && host == self.host)
    }

    /// The frame with which a guest can go on in this stretch, if it needs nothing else.
    pub fn plain_frame(&self) -> Option<Frame> {
        ((self.borrowed, self.based) == Default::default()).then_some(self.frame)
    }

    /// Turns the CPU's `registers` at offset `host` into the guest's, and returns its instruction
    /// pointer. `spilled` reads the private stack, at an offset from the real `rsp`.
    pub fn recover(
        &self,
        host: u32,
        registers: &mut [u64; 16],
        displaced: &[u64; 16],
        spilled: impl Fn(i32) -> u64,
    ) -> u32 {
        for register in self.borrowed.iter() {
            registers[usize::from(register)] = spilled(spill_offset(register));
        }
        for register in self.based.iter() {
            registers[usize::from(register)] &= u64::from(u32::MAX);
        }
        self.frame.recover(registers, displaced);
        self.guest.wrapping_add(if self.kind == Stretch::Copied { host - self.host } else { 0 })
    }
}
