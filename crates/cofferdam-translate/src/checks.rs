//! Plans the checks that make a wild address a fault: which registers to test, before which access.

use crate::access::Access;
use crate::region::Region;
use crate::vetted::{Test, Vetted};

#[derive(Clone, Copy)]
pub(crate) struct Check {
    pub node: usize,
    pub access: Access,
    pub tests: [Option<Test>; 2],
}

/// The checks of a region, in the order of their nodes. It `is_whole` if no other translation of
/// its function has come before.
pub(crate) fn plan(region: &Region, is_whole: bool) -> Vec<Check> {
    // The cases of a `switch` are translated one by one, and join this code with other values.
    let has_unseen_paths = !is_whole || region.usual_delta == Some(0);
    let mut at_leaders = vec![Vetted::ALL; region.nodes.len()];
    // To save time, reads trust the arguments unless nothing is called, as in a string function.
    at_leaders[0] = if region.usual_delta.is_none() { Vetted::NOTHING } else { Vetted::READABLE };
    let (mut checks, mut is_settled) = (Vec::new(), false);
    while !std::mem::replace(&mut is_settled, true) {
        checks.clear();
        let mut vetted = Vetted::NOTHING;
        for (index, node) in region.nodes.iter().enumerate() {
            if node.is_leader {
                vetted = at_leaders[index];
                if has_unseen_paths {
                    vetted.doubt_distances();
                }
            }
            for access in node.accesses() {
                let tests = vetted.vet(&access);
                if tests.iter().any(Option::is_some) {
                    checks.push(Check { node: index, access, tests });
                }
            }
            vetted.step(node);
            for next in region.successors(index).filter(|&next| region.nodes[next].is_leader) {
                let met = at_leaders[next].meet(vetted);
                is_settled &= next > index || met == at_leaders[next];
                at_leaders[next] = met;
            }
        }
    }
    checks
}
