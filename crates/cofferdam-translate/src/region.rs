//! Finds the instructions to translate together, and what each does to control flow.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use iced_x86::{Code as Opcode, FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;

use crate::access::Access;
use crate::code::{MAX_INSTRUCTION_BYTES, fixed_slot};
use crate::frame::{R11, Reg, Regs};
use crate::{Code, Reason, Surroundings, allow, loops, tails};

/// Bounds the time and the space that one translation takes.
const MAX_INSTRUCTIONS: usize = 4096;
const REACH: u32 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flow {
    Next,
    Branch(u32),
    Jump(u32),
    Call(u32),
    IndirectJump,
    IndirectCall,
    Return,
    Exit(Reason),
}

impl Flow {
    pub fn of(instruction: &Instruction) -> Self {
        match instruction.mnemonic() {
            Mnemonic::Syscall => return Self::Exit(Reason::Syscall),
            Mnemonic::Cpuid => return Self::Exit(Reason::Cpuid),
            Mnemonic::Xgetbv => return Self::Exit(Reason::Xgetbv),
            _ if allow::is_hint(instruction) => return Self::Next,
            _ if !allow::is_allowed(instruction) => return Self::Exit(Reason::Trap),
            _ => {}
        }
        let target = instruction.near_branch_target() as u32;
        match (instruction.flow_control(), instruction.code()) {
            (FlowControl::Next, _) => Self::Next,
            (FlowControl::ConditionalBranch, _) => Self::Branch(target),
            (_, Opcode::Jmp_rel8_64 | Opcode::Jmp_rel32_64) => Self::Jump(target),
            (_, Opcode::Call_rel32_64) => Self::Call(target),
            (_, Opcode::Jmp_rm64) => Self::IndirectJump,
            (_, Opcode::Call_rm64) => Self::IndirectCall,
            (_, Opcode::Retnq | Opcode::Retnq_imm16) => Self::Return,
            _ => Self::Exit(Reason::Trap),
        }
    }

    pub fn falls_through(self) -> bool {
        matches!(self, Self::Next | Self::Branch(_) | Self::Call(_) | Self::IndirectCall)
    }

    /// True if this kind of control flow needs the guest's stack pointer in `r11`.
    pub fn needs_standard_frame(self) -> bool {
        !matches!(self, Self::Next | Self::Branch(_) | Self::Jump(_))
    }

    fn target(self) -> Option<u32> {
        match self {
            Self::Branch(target) | Self::Jump(target) => Some(target),
            _ => None,
        }
    }
}

pub(crate) struct Node {
    pub instruction: Instruction,
    pub flow: Flow,
    /// The general registers that the instruction names.
    pub named: Regs,
    /// The registers that cannot hold the guest's stack pointer during the instruction.
    pub evicted: Regs,
    /// True if the node is the entry, or is reached other than by falling through.
    pub is_leader: bool,
    pub starts_loop: bool,
    /// The register that the enclosing loop can best spare.
    pub best_holder: Option<Reg>,
    /// The nodes that are written in place of the jump which is, or follows, this one.
    pub tail: Range<usize>,
}

/// Instructions in the order in which they are laid out: the compiler's own, from the entry.
pub(crate) struct Region {
    pub nodes: Vec<Node>,
    /// How many nodes are in that order. The rest are [`tails`].
    pub laid_out: usize,
    /// The node of each leader, by guest address.
    pub leaders: FxHashMap<u32, usize>,
    /// The delta that its indirect jumps need, or else the one that its calls need and leave.
    pub usual_delta: Option<i32>,
}

impl Region {
    pub fn discover(
        code: Code<'_>,
        entry: u32,
        extent: Range<u32>,
        surroundings: &dyn Surroundings,
    ) -> Self {
        let mut unseen = Unseen::around(entry, &extent);
        let is_fresh = surroundings.is_untouched();
        let mut nodes = Vec::with_capacity(unseen.len().min(1024) / 4 + 1);
        // Nearest first, which mostly leaves the nodes in order.
        let mut starts = BinaryHeap::from([Reverse(0)]);
        while let Some(Reverse(distance)) = starts.pop() {
            let (mut address, mut decoder) = (entry.wrapping_add(distance), None);
            while nodes.len() < MAX_INSTRUCTIONS
                && unseen.take(address)
                && (is_fresh || address == entry || surroundings.block(address).is_none())
            {
                let node = Node::new(decoder.get_or_insert_with(|| code.decoder(address)).decode());
                let flow = node.flow;
                address = node.instruction.next_ip32();
                nodes.push(node);
                starts.extend(flow.target().map(|target| Reverse(target.wrapping_sub(entry))));
                if !flow.falls_through() {
                    break;
                }
            }
        }
        nodes.sort_by_key(|node| node.address().wrapping_sub(entry));
        let leaders = FxHashMap::with_capacity_and_hasher(nodes.len() / 4, Default::default());
        let is_switch = |node: &Node| {
            node.flow == Flow::IndirectJump && fixed_slot(&node.instruction).is_none()
        };
        let is_call = |node: &Node| matches!(node.flow, Flow::Call(_) | Flow::IndirectCall);
        let usual_delta =
            nodes.iter().any(is_switch).then_some(0).or(nodes.iter().any(is_call).then_some(8));
        let mut region = Self { laid_out: nodes.len(), nodes, leaders, usual_delta };
        region.find_leaders(entry);
        if region.nodes.iter().any(|node| node.named.has(R11)) {
            loops::choose_holders(&mut region);
        }
        if !is_fresh && !surroundings.may_change() {
            tails::add(&mut region, code, &extent);
        }
        region
    }

    /// The range of guest addresses that covers all of the region's instructions.
    pub fn span(&self) -> Range<u32> {
        let entry = self.nodes[0].address();
        self.nodes.iter().fold(entry..entry, |span, Node { instruction, .. }| {
            let length =
                if instruction.is_invalid() { MAX_INSTRUCTION_BYTES } else { instruction.len() };
            let start = instruction.ip32();
            span.start.min(start)..span.end.max(start.saturating_add(length as u32))
        })
    }

    /// Where node `index` goes on, if that is not the next node.
    pub fn detached_successor(&self, index: usize) -> Option<u32> {
        let next = self.nodes[index].instruction.next_ip32();
        let follows = index + 1 < self.laid_out && self.nodes[index + 1].address() == next;
        (!follows && self.nodes[index].flow.falls_through()).then_some(next)
    }

    /// The nodes that may run right after node `index`.
    pub fn successors(&self, index: usize) -> impl Iterator<Item = usize> + use<> {
        let (flow, leader) =
            (self.nodes[index].flow, |address| self.leaders.get(&address).copied());
        let next = match self.detached_successor(index) {
            Some(address) => leader(address),
            None => flow.falls_through().then_some(index + 1),
        };
        next.into_iter().chain(flow.target().and_then(leader))
    }

    fn find_leaders(&mut self, entry: u32) {
        let distances: Vec<_> =
            self.nodes.iter().map(|node| node.address().wrapping_sub(entry)).collect();

        self.leaders.insert(entry, 0);
        self.nodes[0].is_leader = true;
        for index in 0..self.nodes.len() {
            let targets = [self.nodes[index].flow.target(), self.detached_successor(index)];
            for target in targets.into_iter().flatten() {
                let Ok(found) = distances.binary_search(&target.wrapping_sub(entry)) else {
                    continue;
                };
                self.leaders.insert(target, found);
                self.nodes[found].is_leader = true;
                self.nodes[found].starts_loop |= found <= index;
            }
        }
    }
}

/// The addresses that a region may still take an instruction from.
struct Unseen {
    start: u32,
    is_unseen: Vec<bool>,
}

impl Unseen {
    /// The part of `extent` that is near `entry`, and `entry` itself in any case.
    fn around(entry: u32, extent: &Range<u32>) -> Self {
        let start = extent.start.max(entry.saturating_sub(REACH)).min(entry);
        let end = extent.end.min(entry.saturating_add(REACH));
        Self {
            start,
            is_unseen: vec![true; end.saturating_sub(start).max(entry - start + 1) as usize],
        }
    }

    fn len(&self) -> usize {
        self.is_unseen.len()
    }

    fn take(&mut self, address: u32) -> bool {
        self.is_unseen
            .get_mut(address.wrapping_sub(self.start) as usize)
            .is_some_and(std::mem::take)
    }
}

impl Node {
    pub fn new(instruction: Instruction) -> Self {
        let operands = (0..instruction.op_count()).map(|operand| instruction.op_register(operand));
        let named = operands
            .chain([instruction.memory_base(), instruction.memory_index()])
            .filter_map(number)
            .fold(Regs::default(), Regs::with);
        let flow = Flow::of(&instruction);
        let evicted = if flow.needs_standard_frame() { named.with_all_but(R11) } else { named };
        Self {
            instruction,
            flow,
            named,
            evicted,
            is_leader: false,
            starts_loop: false,
            best_holder: None,
            tail: 0..0,
        }
    }

    pub fn accesses(&self) -> impl Iterator<Item = Access> {
        let operands =
            if matches!(self.flow, Flow::Exit(_)) { 0 } else { self.instruction.op_count() };
        (0..operands).filter_map(|operand| Access::of(&self.instruction, operand))
    }

    pub fn address(&self) -> u32 {
        self.instruction.ip32()
    }
}

/// The number of the general register that `register` is part of.
pub(crate) fn number(register: Register) -> Option<Reg> {
    register.is_gpr().then(|| register.full_register().number() as Reg)
}
