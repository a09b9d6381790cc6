//! A segment tree of the bytes by which each row is over the memory limit.

use std::ops::Range;

/// The value of leaves that are no row: lower than any excess, and safe to add to.
const ABSENT: i128 = i128::MIN / 4;

const ROOT: usize = 1;

/// A number for each row, with addition to a range and the maximum of a range in logarithmic time.
#[derive(Clone)]
pub struct ExcessTree {
    /// Laid out as a binary heap, with the rows as leaves. Each node holds the maximum below it minus the maximum below
    /// its parent. So the root holds the maximum of all, and adding to a node adds to every row below it.
    nodes: Vec<i128>,
}

impl ExcessTree {
    pub fn new(rows: &[i128]) -> Self {
        // One leaf more than the rows gives the end of every range a leaf.
        let leaves = (rows.len() + 1).next_power_of_two();
        let mut tree = Self { nodes: vec![ABSENT; 2 * leaves] };
        tree.nodes[..leaves].fill(0);
        tree.nodes[leaves..][..rows.len()].copy_from_slice(rows);
        for node in (ROOT..leaves).rev() {
            tree.lift_maximum(node);
        }
        tree
    }

    fn first_leaf(&self) -> usize {
        self.nodes.len() / 2
    }

    /// Moves the greater of a node's children into the node, which leaves that child at zero.
    fn lift_maximum(&mut self, node: usize) {
        let maximum = self.nodes[2 * node].max(self.nodes[2 * node + 1]);
        self.nodes[2 * node] -= maximum;
        self.nodes[2 * node + 1] -= maximum;
        self.nodes[node] += maximum;
    }

    pub fn add(&mut self, rows: Range<usize>, bytes: i128) {
        self.add_before(rows.end, bytes);
        self.add_before(rows.start, -bytes);
    }

    /// The rows before `row` are those under the left siblings of its ancestors.
    fn add_before(&mut self, row: usize, bytes: i128) {
        let mut node = self.first_leaf() + row;
        while node > ROOT {
            if node % 2 == 1 {
                self.nodes[node - 1] += bytes;
            }
            node /= 2;
            self.lift_maximum(node);
        }
    }

    /// The maximum over a range that is not empty.
    pub fn max_over(&self, rows: Range<usize>) -> i128 {
        // Both ends climb to the root. Until they meet, each takes in its siblings that lie inside the range.
        let mut left = self.first_leaf() + rows.start;
        let mut right = self.first_leaf() + rows.end - 1;
        let mut left_maximum = self.nodes[left];
        let mut right_maximum = self.nodes[right];
        while left > ROOT {
            if left / 2 != right / 2 {
                if left.is_multiple_of(2) {
                    left_maximum = left_maximum.max(self.nodes[left + 1]);
                }
                if right % 2 == 1 {
                    right_maximum = right_maximum.max(self.nodes[right - 1]);
                }
            }
            left /= 2;
            right /= 2;
            left_maximum += self.nodes[left];
            right_maximum += self.nodes[right];
        }
        left_maximum.max(right_maximum)
    }

    /// The maximum over all rows, or 0 if that is more.
    pub fn overflow(&self) -> i128 {
        self.nodes[ROOT].max(0)
    }

    /// The first row that has the maximum.
    pub fn fullest_row(&self) -> usize {
        let mut node = ROOT;
        while node < self.first_leaf() {
            // The child that has its parent's maximum is zero.
            let left_child = 2 * node;
            node = if self.nodes[left_child] < 0 { left_child + 1 } else { left_child };
        }
        node - self.first_leaf()
    }
}
