//! The binary tree, and the double binary tree of Sanders, Speck and Träff (2009).
//!
//! The leaves of one tree send nothing down it, which leaves half of the ranks' links idle. So the double binary tree
//! sends half of the data down a second tree, whose inner nodes are the leaves of the first.

use super::spanning_tree::SpanningTree;

pub fn first_tree(size: usize, root: usize) -> SpanningTree {
    tree_of(size, root, |node| node)
}

/// The first tree with all ranks but the root moved on by one, which turns leaves into inner nodes.
pub fn second_tree(size: usize, root: usize) -> SpanningTree {
    tree_of(size, root, |node| if node == 0 { 0 } else { node % (size - 1) + 1 })
}

/// `distance_from_root` says which rank stands at each node.
fn tree_of(size: usize, root: usize, distance_from_root: impl Fn(usize) -> usize) -> SpanningTree {
    let mut tree = SpanningTree::star(size, root);
    for node in 1..size {
        let child = (root + distance_from_root(node)) % size;
        let parent = (root + distance_from_root(parent_node(node, size))) % size;
        tree.set_parent(child, parent, depth(node, size) - 1);
    }
    tree
}

/// The parent of `node` in a binary tree over `0..size` whose root, 0, has one child and whose odd nodes are leaves.
fn parent_node(node: usize, size: usize) -> usize {
    // The lowest set bit is the node's level. The parent is a level higher, or where that is past the end, to the left.
    let level_bit = 1 << node.trailing_zeros();
    let to_the_left = node ^ level_bit;
    let one_level_up = to_the_left | (level_bit << 1);
    if one_level_up < size { one_level_up } else { to_the_left }
}

fn depth(mut node: usize, size: usize) -> usize {
    let mut depth = 0;
    while node > 0 {
        node = parent_node(node, size);
        depth += 1;
    }
    depth
}
