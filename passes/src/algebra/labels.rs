//! Tensors whose elements are indexed by labels, as in an einsum.
//!
//! A [`Labelled`] tensor lists labels in the row-major order of its elements, and says nothing of how they are grouped
//! into dimensions. So a reshape is the same tensor as its operand, and a transpose only has another order. Where a
//! dimension ends within a label, that label is split in two, for all tensors that have it:
//!
//! | Tensor | Shape | Labels |
//! | --- | --- | --- |
//! | `y` | 6×4 | `i j` |
//! | `x`, if `y = reshape(x)` | 3×8 | `i₀ i₁ j`, where `i` is now `i₀ i₁`, of sizes 3 and 2 |
//!
//! A dimension of size 1 has no label, and a tensor is constant along the labels that it lacks.

use egg::Id;
use std::collections::VecDeque;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Label(usize);

#[derive(Clone, Debug)]
pub struct Labelled {
    pub class: Id,
    pub labels: Vec<Label>,
}

#[derive(Clone, Default)]
pub struct LabelTable {
    sizes: Vec<u64>,
    /// The outer and the inner part of each label that has been split.
    parts: Vec<Option<[Label; 2]>>,
}

impl LabelTable {
    /// The labels of a new dimension.
    pub fn fresh(&mut self, size: u64) -> Vec<Label> {
        Vec::from_iter((size != 1).then(|| self.add(size)))
    }

    fn add(&mut self, size: u64) -> Label {
        self.sizes.push(size);
        self.parts.push(None);
        Label(self.sizes.len() - 1)
    }

    pub fn size(&self, labels: &[Label]) -> u64 {
        labels.iter().fold(1, |product, label| product.saturating_mul(self.sizes[label.0]))
    }

    /// The labels, with each that has been split replaced by its parts.
    pub fn leaves(&self, labels: &[Label]) -> Vec<Label> {
        let mut leaves = Vec::with_capacity(labels.len());
        for &label in labels {
            match self.parts[label.0] {
                Some(parts) => leaves.extend(self.leaves(&parts)),
                None => leaves.push(label),
            }
        }
        leaves
    }

    /// The leaves of `labels` that `others` has too.
    pub fn common(&self, labels: &[Label], others: &[Label]) -> Vec<Label> {
        let others = self.leaves(others);
        self.leaves(labels).into_iter().filter(|label| others.contains(label)).collect()
    }

    pub fn without(&self, labels: &[Label], others: &[Label]) -> Vec<Label> {
        let others = self.leaves(others);
        self.leaves(labels).into_iter().filter(|label| !others.contains(label)).collect()
    }

    /// The leaves of `labels`, and then those that only `others` has.
    pub fn union(&self, labels: &[Label], others: &[Label]) -> Vec<Label> {
        [self.leaves(labels), self.without(others, labels)].concat()
    }

    pub fn has_all(&self, labels: &[Label], wanted: &[Label]) -> bool {
        self.without(wanted, labels).is_empty()
    }

    pub fn has_any(&self, labels: &[Label], wanted: &[Label]) -> bool {
        !self.common(wanted, labels).is_empty()
    }

    /// Groups labels into the dimensions of `shape`. None if they do not nest, as 12×8 and 16×6 do not.
    pub fn dims(&mut self, labels: &[Label], shape: &[u64]) -> Option<Vec<Vec<Label>>> {
        let mut pending = VecDeque::from(self.leaves(labels));
        let mut dims = Vec::with_capacity(shape.len());
        for &size in shape {
            let mut dim = Vec::new();
            let mut left = size;
            while left > 1 {
                let mut label = pending.pop_front()?;
                let own = self.sizes[label.0];
                if own > left && own.is_multiple_of(left) {
                    let parts = [self.add(left), self.add(own / left)];
                    self.parts[label.0] = Some(parts);
                    pending.push_front(parts[1]);
                    label = parts[0];
                } else if !left.is_multiple_of(own) {
                    return None;
                }
                left /= self.sizes[label.0];
                dim.push(label);
            }
            dims.push(dim);
        }
        Some(dims)
    }
}
