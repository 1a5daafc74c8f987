//! Plans the checks that make a wild address a fault: which registers to test, before which access.

use crate::access::Access;
use crate::region::{Flow, Region};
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
    at_leaders[0] = if region.usual_delta.is_none() { Vetted::NOTHING } else { Vetted::READABLE };
    // The leaders whose blocks have yet to be followed from what is known there now.
    let mut is_pending = Vec::from_iter(nodes.iter().map(|node| node.is_leader));
    let mut from = 0;
    while let Some(skipped) = is_pending[from..].iter().position(|&is_pending| is_pending) {
        let leader = from + skipped;
        let length = 1 + nodes[leader + 1..].iter().take_while(|node| !node.is_leader).count();
        (is_pending[leader], from) = (false, leader + length);
        let mut vetted = at_leaders[leader];
        if has_unseen_paths {
            vetted.doubt_distances();
        }
        let first = checks.partition_point(|check| check.node < leader);
        let mut ahead = checks[first..].iter_mut().peekable();
        for (index, node) in nodes.iter().enumerate().skip(leader).take(length) {
            while let Some(check) = ahead.next_if(|check| check.node == index) {
                check.tests = vetted.vet(&check.access);
            }
            vetted.step(node);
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
