//! The ring all-reduce, and its two halves: the ring reduce-scatter and the ring all-gather.
//!
//! Each of n ranks owns one block, and in every round sends one block to a neighbour. A half takes n − 1 rounds, in
//! which a rank sends (n − 1)/n of the buffer. That is the least possible, so the ring suits large buffers.

use super::spanning_tree::SpanningTree;

/// The path around the ring that starts at `root`, one hop in each round.
pub fn spanning_tree(size: usize, root: usize) -> SpanningTree {
    let mut tree = SpanningTree::star(size, root);
    for round in 0..size - 1 {
        let sender = (root + round) % size;
        tree.set_parent((sender + 1) % size, sender, round);
    }
    tree
}
