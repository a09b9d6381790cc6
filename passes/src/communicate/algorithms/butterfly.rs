//! The butterfly: recursive halving for a reduce-scatter and recursive doubling for an all-gather, which together are
//! Rabenseifner's all-reduce. It sends as little as the ring, in ⌈log₂ n⌉ rounds for each half.

use super::spanning_tree::SpanningTree;

/// The binomial tree: in round k, each rank that has the data sends it to the one 2ᵏ away.
pub fn spanning_tree(size: usize, root: usize) -> SpanningTree {
    let mut tree = SpanningTree::star(size, root);
    for distance in 1..size {
        let round = distance.ilog2() as usize;
        let child = rank_at(distance, size, root);
        let parent = rank_at(distance - (1 << round), size, root);
        tree.set_parent(child, parent, round);
    }
    tree
}

/// With a power of two of ranks, those of a round swap in pairs. Otherwise each sends a fixed distance around the
/// group, as in Bruck's algorithm, which needs no extra round for the ranks left over.
fn rank_at(distance: usize, size: usize, root: usize) -> usize {
    if size.is_power_of_two() { root ^ distance } else { (root + distance) % size }
}
