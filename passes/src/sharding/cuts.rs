//! Cuts a dimension among the coordinates of an axis: evenly or in proportion, and within what other axes have cut.

use std::ops::Range;
use tg_ir::layout::{IndexSet, ShardRanges, even_chunk};

/// No cut is made that has more runs than this in all.
const MAX_RUNS: usize = 1 << 18;
/// Unequal shards are whole vectors of this many elements, if they have [`MIN_VECTORISED_SHARD`] on average.
const VECTOR_ELEMENTS: u64 = 16;
const MIN_VECTORISED_SHARD: u64 = 256;
/// To cut a stored tensor of fewer elements than this among more than [`MANY_DEVICES`] would save nothing.
const MIN_SHARDED_ELEMENTS: u64 = 1 << 18;
const MANY_DEVICES: usize = 64;

/// How the coordinates of an axis share what it splits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AxisShares {
    /// Equally, among so many.
    Even(usize),
    /// In these proportions, as unlike devices do.
    Proportional(Vec<u64>),
}

impl AxisShares {
    pub fn ways(&self) -> usize {
        match self {
            Self::Even(ways) => *ways,
            Self::Proportional(weights) => weights.len(),
        }
    }

    /// The greatest share of one coordinate.
    pub fn largest(&self) -> f64 {
        match self {
            Self::Even(ways) => 1.0 / *ways as f64,
            Self::Proportional(weights) => {
                weights.iter().copied().max().unwrap_or(0) as f64 / weights.iter().sum::<u64>() as f64
            }
        }
    }

    /// Consecutive chunks of `piece`, one for each coordinate.
    fn chunks(&self, piece: &Range<u64>) -> Vec<Range<u64>> {
        let weights = match self {
            Self::Even(ways) => return (0..*ways).map(|number| even_chunk(piece, *ways, number)).collect(),
            Self::Proportional(weights) => weights,
        };
        let length = piece.end - piece.start;
        let grain = if length >= MIN_VECTORISED_SHARD * weights.len() as u64 { VECTOR_ELEMENTS } else { 1 };
        let total: u128 = weights.iter().map(|&weight| u128::from(weight)).sum();
        let mut chunks = Vec::with_capacity(weights.len());
        let mut weight_so_far = 0;
        let mut start = piece.start;
        for &weight in weights {
            weight_so_far += u128::from(weight);
            let grains = (u128::from(length.div_ceil(grain)) * weight_so_far + total / 2) / total;
            let end = piece.start + (grains as u64 * grain).min(length);
            chunks.push(start..end);
            start = end;
        }
        chunks
    }
}

/// Cuts each piece that the `outer` cuts leave of a dimension of `size`, so that the new cut crosses none of them.
pub fn cut_within(size: u64, outer: &[&ShardRanges], shares: &AxisShares) -> Option<ShardRanges> {
    if outer.iter().any(|ranges| ranges.is_fragmented()) {
        return None;
    }
    let mut boundaries = vec![0, size];
    for set in outer.iter().flat_map(|ranges| ranges.0.iter()) {
        boundaries.extend(set.runs().flat_map(|run| [run.start, run.end]));
    }
    boundaries.sort_unstable();
    boundaries.dedup();
    if boundaries.len() * shares.ways() > MAX_RUNS {
        return None;
    }
    let mut runs: Vec<Vec<Range<u64>>> = vec![Vec::new(); shares.ways()];
    for ends in boundaries.windows(2) {
        for (runs, chunk) in runs.iter_mut().zip(shares.chunks(&(ends[0]..ends[1]))) {
            runs.push(chunk);
        }
    }
    Some(runs.into_iter().map(|runs| IndexSet::new(size, runs)).collect())
}

/// Whether a stored tensor is left whole even where the others are sharded over so many `devices` to save memory.
pub fn is_too_small_to_shard(elements: u64, devices: usize) -> bool {
    elements < MIN_SHARDED_ELEMENTS && devices > MANY_DEVICES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_within_an_even_one_is_the_nested_even_cut() {
        let outer = ShardRanges::even(23, &[], 3);
        assert_eq!(cut_within(23, &[&outer], &AxisShares::Even(2)), Some(ShardRanges::even(23, &[3], 2)));
    }

    #[test]
    fn each_outer_piece_is_cut_in_proportion() {
        let outer = ShardRanges::even(16, &[], 2);
        let inner = cut_within(16, &[&outer], &AxisShares::Proportional(vec![3, 1])).unwrap();
        assert_eq!(inner.0[..], [IndexSet::new(16, [0..6, 8..14]), IndexSet::new(16, [6..8, 14..16])]);
    }
}
