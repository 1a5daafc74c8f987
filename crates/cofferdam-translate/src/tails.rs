//! Copies an interpreter's dispatch to the end of each of its cases.
//!
//! The cases of a `switch` are translated one by one, and each jumps back to code that fetches the
//! next. A copy of that *tail* saves the jump and a change of frame, and gives each case an indirect
//! jump of its own to be predicted.

use std::ops::Range;

use crate::Code;
use crate::code::fixed_slot;
use crate::region::{Flow, Node, Region};

const MAX_INSTRUCTIONS: usize = 20;

/// Gives a tail to each node that leaves the region for a short way to an indirect jump.
pub(crate) fn add(region: &mut Region, code: Code<'_>, extent: &Range<u32>) {
    for index in 0..region.laid_out {
        let next = match region.nodes[index].flow {
            Flow::Jump(target) => Some(target),
            _ => region.detached_successor(index),
        };
        if let Some(tail) = next.and_then(|next| follow(region, code, extent, next)) {
            let start = region.nodes.len();
            region.nodes.extend(tail);
            region.nodes[index].tail = start..region.nodes.len();
        }
    }
}

/// The instructions from `address` on, with no branch taken and without the direct jumps.
fn follow(
    region: &Region,
    code: Code<'_>,
    extent: &Range<u32>,
    mut address: u32,
) -> Option<Vec<Node>> {
    let is_outside = |address| extent.contains(&address) && !region.leaders.contains_key(&address);
    let (mut tail, mut is_leader) = (Vec::new(), true);
    for _ in 0..MAX_INSTRUCTIONS {
        let decode = || Node::new(code.decoder(address).decode());
        let node = Node { is_leader, ..is_outside(address).then(decode)? };
        (address, is_leader) = (node.instruction.next_ip32(), false);
        match node.flow {
            Flow::Next => tail.push(node),
            Flow::Branch(target) if is_outside(target) => tail.push(node),
            Flow::Jump(target) => (address, is_leader) = (target, true),
            Flow::IndirectJump if fixed_slot(&node.instruction).is_none() => {
                tail.push(node);
                return Some(tail);
            }
            _ => return None,
        }
    }
    None
}
