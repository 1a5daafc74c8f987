//! Plans the checks that make a wild address a fault: which registers to test, before which access.

use crate::access::Access;
use crate::region::{Flow, Node, Region};
use crate::vetted::{Test, Vetted};

#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub node: usize,
    pub access: Access,
    pub tests: [Option<Test>; 2],
}

/// The checks of a region, in the order of their nodes. `is_whole` is true if no earlier
/// translation covers part of the same function.
pub(crate) fn plan(region: &Region, is_whole: bool) -> Vec<Check> {
    // The cases of a `switch` are translated one by one, and join this code with other values.
    let has_unseen_paths = !is_whole || region.usual_delta == Some(0);
    let nodes = &region.nodes;
    let mut checks = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        checks.extend(node.accesses().map(|access| Check {
            node: index,
            access,
            tests: [None; 2],
        }));
    }
    if checks.is_empty() {
        return checks;
    }
    let mut at_leaders = vec![Vetted::ALL; nodes.len()];
    // To save time, reads trust the arguments unless nothing is called, as in a string function.
    // A region with a tail is a case of a `switch`, and has no arguments.
    let is_leaf = region.usual_delta.is_none() && region.laid_out == nodes.len();
    at_leaders[0] = if is_leaf { Vetted::NOTHING } else { Vetted::READABLE };
    // The leaders whose blocks have yet to be followed from what is known there now.
    let mut is_pending = Vec::from_iter(nodes[..region.laid_out].iter().map(|node| node.is_leader));
    let mut from = 0;
    while let Some(skipped) = is_pending[from..].iter().position(|&is_pending| is_pending) {
        let leader = from + skipped;
        let length = 1 + nodes[leader + 1..].iter().take_while(|node| !node.is_leader).count();
        (is_pending[leader], from) = (false, leader + length);
        let mut vetted = at_leaders[leader];
        if has_unseen_paths {
            vetted.doubt_distances();
        }
        let mut ahead = first_of(&checks, leader);
        for (index, node) in nodes.iter().enumerate().skip(leader).take(length) {
            follow(node, index, &mut vetted, &mut checks, &mut ahead);
            if !node.tail.is_empty() {
                let (mut vetted, mut ahead) = (vetted, first_of(&checks, node.tail.start));
                for index in node.tail.clone() {
                    follow(&nodes[index], index, &mut vetted, &mut checks, &mut ahead);
                }
            }
            if node.flow == Flow::Next && index + 1 < leader + length {
                continue;
            }
            for next in region.successors(index).filter(|&next| nodes[next].is_leader) {
                let met = at_leaders[next].meet(vetted);
                if std::mem::replace(&mut at_leaders[next], met) != met {
                    (is_pending[next], from) = (true, from.min(next));
                }
            }
        }
    }
    checks.retain(|check| check.tests.iter().any(Option::is_some));
    checks
}

/// The place of the first check of this node or a later one.
pub(crate) fn first_of(checks: &[Check], node: usize) -> usize {
    checks.partition_point(|check| check.node < node)
}

/// Plans the checks of one node, which start at `ahead`.
#[inline(always)]
fn follow(node: &Node, index: usize, vetted: &mut Vetted, checks: &mut [Check], ahead: &mut usize) {
    while let Some(check) = checks.get_mut(*ahead).filter(|check| check.node == index) {
        check.tests = vetted.vet(&check.access);
        *ahead += 1;
    }
    vetted.step(node);
}
