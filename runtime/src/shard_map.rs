//! Finds the elements of a packed shard in the whole tensor, from any starting point and without allocating.

use std::ops::Range;
use tg_ir::layout::{IndexSet, Shard};
use tg_ir::types::strides;

/// Elements that are consecutive both in a shard and in the whole tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShardRun {
    /// The position of the first in the packed shard.
    pub packed: u64,
    /// Its position in the whole tensor.
    pub whole: u64,
    pub length: u64,
}

/// Consecutive positions that a shard holds of one dimension.
#[derive(Debug)]
struct HeldRange {
    /// How many held positions come before these.
    held_before: u64,
    positions: Range<u64>,
}

/// The positions that a shard holds of one dimension, which repeat with a period.
#[derive(Debug)]
struct ShardDimension {
    /// In the whole tensor.
    stride: u64,
    held: u64,
    period: u64,
    held_per_period: u64,
    first_period: Vec<HeldRange>,
}

impl ShardDimension {
    fn new(set: &IndexSet, stride: u64) -> Self {
        let first_period =
            set.pattern().map(|positions| HeldRange { held_before: set.rank(positions.start), positions }).collect();
        Self { stride, held: set.len(), period: set.period(), held_per_period: set.per_period(), first_period }
    }

    /// The positions from the held one with this number to the end of its range.
    fn range_from(&self, number: u64) -> Range<u64> {
        let period_start = number / self.held_per_period * self.period;
        let within_period = number % self.held_per_period;
        let index = self.first_period.partition_point(|range| range.held_before <= within_period) - 1;
        let HeldRange { held_before, positions } = &self.first_period[index];
        period_start + positions.start + (within_period - held_before)..period_start + positions.end
    }
}

#[derive(Debug)]
pub struct ShardMap {
    /// Innermost first, from the last dimension that is split. Those inside it are whole, so they only lengthen its runs.
    dimensions: Vec<ShardDimension>,
    elements: u64,
}

impl ShardMap {
    pub fn new(shard: &Shard) -> Self {
        let whole_shape: Vec<u64> = shard.0.iter().map(IndexSet::size).collect();
        let innermost_first = shard.0.iter().zip(strides(&whole_shape)).rev();
        let from_last_split = innermost_first.skip_while(|(set, _)| set.is_full());
        let dimensions = from_last_split.map(|(set, stride)| ShardDimension::new(set, stride)).collect();
        Self { dimensions, elements: shard.elements() }
    }

    pub fn elements(&self) -> u64 {
        self.elements
    }

    /// The runs that make up a range of the shard, in order.
    pub fn runs(&self, mut packed: Range<u64>) -> impl Iterator<Item = ShardRun> {
        std::iter::from_fn(move || {
            if packed.is_empty() {
                return None;
            }
            let run = self.run_at(packed.start, packed.end - packed.start);
            packed.start += run.length;
            Some(run)
        })
    }

    fn run_at(&self, packed: u64, max_length: u64) -> ShardRun {
        let Some((inner, outer)) = self.dimensions.split_first() else {
            return ShardRun { packed, whole: packed, length: max_length };
        };
        // A row is all that lies inside one position of the last split dimension.
        let row = packed / inner.stride;
        let within_row = packed % inner.stride;
        let rows = inner.range_from(row % inner.held);

        // The rest of the row's number is the coordinates in the outer dimensions, each counted among held positions.
        let mut whole = rows.start * inner.stride + within_row;
        let mut rest = row / inner.held;
        for dimension in outer {
            whole += dimension.range_from(rest % dimension.held).start * dimension.stride;
            rest /= dimension.held;
        }
        let length = (rows.end - rows.start) * inner.stride - within_row;
        ShardRun { packed, whole, length: length.min(max_length) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_of_a_shard_is_found_where_the_layout_puts_it() {
        let sets = [
            IndexSet::full(6),
            IndexSet::interval(6, 1..4),
            IndexSet::new(6, [0..1, 2..4, 5..6]),
            IndexSet::periodic(6, 3, std::iter::once(1..3)),
        ];
        for choice in 0..64 {
            let shard = Shard([0, 2, 4].map(|shift| sets[choice >> shift & 3].clone()).into());
            let map = ShardMap::new(&shard);
            let mut expected = Vec::new();
            shard.for_each_run(|run| expected.extend(run));
            for start in 0..expected.len() {
                let range = start..expected.len().min(start + 17);
                let runs = map.runs(range.start as u64..range.end as u64);
                let found: Vec<u64> = runs.flat_map(|run| run.whole..run.whole + run.length).collect();
                assert_eq!(found, expected[range]);
            }
        }
    }
}
