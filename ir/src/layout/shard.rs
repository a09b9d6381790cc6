//! The elements of a tensor that one device holds.

use super::IndexSet;
use crate::types::strides;
use std::ops::Range;

/// Some elements of a tensor: all combinations of a set of positions in each dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shard(pub Vec<IndexSet>);

impl Shard {
    /// The shape of the packed elements.
    pub fn shape(&self) -> Vec<u64> {
        self.0.iter().map(IndexSet::len).collect()
    }

    pub fn elements(&self) -> u64 {
        self.0.iter().map(IndexSet::len).product()
    }

    /// Visits the shard's elements in their packed order, as runs of row-major positions in the whole tensor.
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<u64>)) {
        if self.0.is_empty() {
            visit(0..1);
        } else if self.elements() > 0 {
            let whole_shape: Vec<u64> = self.0.iter().map(IndexSet::size).collect();
            visit_runs(&self.0, &strides(&whole_shape), 0, &mut visit);
        }
    }
}

/// Visits the runs of the dimensions that have `sets`, within the slice of the tensor that starts at `base`.
fn visit_runs(sets: &[IndexSet], strides: &[u64], base: u64, visit: &mut impl FnMut(Range<u64>)) {
    let stride = strides[0];
    let inner_sets = &sets[1..];
    // If the inner dimensions are whole, a run of this one is contiguous in memory.
    let is_contiguous = inner_sets.iter().all(IndexSet::is_full);
    for run in sets[0].runs() {
        if is_contiguous {
            visit(base + run.start * stride..base + run.end * stride);
        } else {
            for position in run {
                visit_runs(inner_sets, &strides[1..], base + position * stride, visit);
            }
        }
    }
}
