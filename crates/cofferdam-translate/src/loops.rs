//! Finds a region's loops, and the register that each can best spare for the stack pointer.

use std::cmp::Reverse;
use std::ops::Range;

use crate::frame::HOLDERS;
use crate::region::Region;

/// Compilers move a loop's rare paths out of line, so the rest counts for this much more.
const IN_LINE_WEIGHT: u32 = 8;

/// Each loop takes time in proportion to the region. Compilers' code has far fewer in one.
const MAX_LOOPS: usize = 256;

/// An edge of the control-flow graph, by node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    to: usize,
    from: usize,
}

/// Gives each loop the holder that it evicts least. An inner loop's choice overrides an outer's.
pub(crate) fn choose_holders(region: &mut Region) {
    let (edges, back_edges) = explore(region);
    let mut so_far = [0; HOLDERS.len()];
    let mut evictions_before = Vec::with_capacity(region.nodes.len() + 1);
    evictions_before.push(so_far);
    for node in &region.nodes {
        so_far = std::array::from_fn(|at| so_far[at] + u32::from(node.evicted.has(HOLDERS[at])));
        evictions_before.push(so_far);
    }
    let by_header = back_edges.chunk_by(|a, b| a.to == b.to).take(MAX_LOOPS);
    let mut loops: Vec<_> = by_header.map(|back| (back[0], body(region, back, &edges))).collect();
    loops.sort_by_cached_key(|(_, body)| Reverse(body.iter().map(Range::len).sum::<usize>()));
    for (Edge { to: header, from: latch }, body) in loops {
        let mut costs = [0; 16];
        for run in &body {
            let weight = if (header..=latch).contains(&run.start) { IN_LINE_WEIGHT } else { 1 };
            let (before, after) = (evictions_before[run.start], evictions_before[run.end]);
            for (at, holder) in HOLDERS.into_iter().enumerate() {
                costs[usize::from(holder)] += weight * (after[at] - before[at]);
            }
        }
        let choices = region.nodes[header].best_holder.into_iter().chain(HOLDERS);
        let best = choices.min_by_key(|&holder| costs[usize::from(holder)]);
        body.into_iter().flatten().for_each(|index| region.nodes[index].best_holder = best);
    }
}

/// The edges into leaders, and those that close a loop, both sorted. A rare path that jumps back to
/// where it left off closes none, since a depth-first search has finished with that place.
fn explore(region: &Region) -> (Vec<Edge>, Vec<Edge>) {
    #[derive(Clone, Copy, PartialEq)]
    enum Visit {
        Never,
        Open,
        Done,
    }
    let mut visits = vec![Visit::Never; region.nodes.len()];
    let (mut edges, mut back_edges) = (Vec::new(), Vec::new());
    let mut path = vec![(0, region.successors(0))];
    visits[0] = Visit::Open;
    while let Some((from, successors)) = path.last_mut() {
        let Some(to) = successors.next() else {
            visits[*from] = Visit::Done;
            path.pop();
            continue;
        };
        let edge = Edge { to, from: *from };
        edges.extend(region.nodes[to].is_leader.then_some(edge));
        match visits[to] {
            Visit::Never => {
                visits[to] = Visit::Open;
                path.push((to, region.successors(to)));
            }
            Visit::Open => back_edges.push(edge),
            Visit::Done => {}
        }
    }
    edges.sort_unstable();
    back_edges.sort_unstable();
    (edges, back_edges)
}

/// The runs of nodes that lead from a loop's header to its `back_edges`.
fn body(region: &Region, back_edges: &[Edge], edges: &[Edge]) -> Vec<Range<usize>> {
    let mut is_inside = vec![false; region.nodes.len()];
    let mut ends: Vec<_> = back_edges.iter().map(|edge| edge.from + 1).collect();
    let mut runs = Vec::new();
    while let Some(end) = ends.pop() {
        let mut start = end;
        while !std::mem::replace(&mut is_inside[start - 1], true) {
            start -= 1;
            if region.nodes[start].is_leader {
                let first = edges.partition_point(|edge| edge.to < start);
                let incoming = edges[first..].iter().take_while(|edge| edge.to == start);
                ends.extend(
                    incoming.filter(|_| start != back_edges[0].to).map(|edge| edge.from + 1),
                );
                break;
            }
        }
        runs.push(start..end);
    }
    runs
}
