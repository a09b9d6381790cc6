//! The schedule that suits every form of nest, on both kinds of processor.

use super::{CACHE_LINE_BYTES, LoopRole, Nest, WARP_SIZE};
use crate::ids::ExprId;
use serde::{Deserialize, Serialize};

/// Runs a nest of any form as it is written, in vectors, with one pass over the row for each stage of reductions.
///
/// The independent loops are cut into **items**. From the slowest digit of an item's number to the fastest, it names a
/// position of the remaining loops, a chunk of `along`, and a position of `across`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PointwiseOrReduction {
    /// The loops that vectors run along, flattened: either independent ones or reduced ones.
    pub along: Vec<usize>,
    /// A power of two. A vector may fill several registers, which unrolls the loop.
    pub lanes: u32,
    /// The vectors of one item. It is 1 unless they run along independent loops.
    pub chunk: u64,
    /// An independent loop whose iterations share cache lines.
    pub across: Option<usize>,
    /// Loads that a map reads in vectors along `across`, and transposes in squares. If there are any, a CPU's item has
    /// a vector of `across` instead of one position, and there are at least four lanes.
    pub transposed: Vec<ExprId>,
    /// Expressions that one pass over the row saves for the later ones.
    pub kept: Vec<ExprId>,
    /// Sums of f32 accumulate in f64, because they are long.
    pub wide_sums: bool,
}

impl PointwiseOrReduction {
    pub const TRANSPOSE_TILE: u32 = 32;
    pub const TRANSPOSE_THREADS: u32 = 128;

    /// The range of each digit of the number of a GPU's square: the remaining loops, `across` and `along`.
    pub fn transpose_tiles(&self, nest: &Nest) -> [u64; 3] {
        let [across, along] = [nest.fused_loop(self.across), nest.fused_loop(self.along.iter().copied())];
        [
            self.digits(nest)[0],
            across.extent().div_ceil(Self::TRANSPOSE_TILE.into()),
            along.extent().div_ceil(Self::TRANSPOSE_TILE.into()),
        ]
    }

    /// Whether vectors run along reduced loops, so that their lanes are parts of one row.
    pub fn is_within_rows(&self, nest: &Nest) -> bool {
        self.along.first().is_some_and(|&number| nest.loops[number].role == LoopRole::Reduced)
    }

    /// The number of vectors that cover `along`.
    pub fn vectors(&self, nest: &Nest) -> u64 {
        nest.fused_loop(self.along.iter().copied()).extent().div_ceil(self.lanes.into())
    }

    /// Those of `loops` that are neither `along` nor `across`.
    pub fn remaining(&self, loops: Vec<usize>) -> Vec<usize> {
        loops.into_iter().filter(|&number| !self.along.contains(&number) && self.across != Some(number)).collect()
    }

    /// The range of each digit of an item's number, slowest first.
    pub fn digits(&self, nest: &Nest) -> [u64; 3] {
        let chunks = if self.is_within_rows(nest) { 1 } else { self.vectors(nest).div_ceil(self.chunk) };
        let across = nest.fused_loop(self.across).extent().div_ceil(if self.transposed.is_empty() {
            1
        } else {
            self.lanes.into()
        });
        [nest.fused_loop(self.remaining(nest.independent_loops())).extent(), chunks, across]
    }

    pub fn items(&self, nest: &Nest) -> u64 {
        self.digits(nest).iter().product()
    }

    /// The number of vectors in one pass over a row.
    pub fn steps(&self, nest: &Nest) -> u64 {
        let outer = nest.fused_loop(self.remaining(nest.loops_of(&[LoopRole::Reduced]))).extent();
        outer * if self.is_within_rows(nest) { self.vectors(nest) } else { 1 }
    }

    /// The scratch that each kept expression takes on a CPU.
    pub fn kept_bytes(&self, nest: &Nest) -> Vec<u64> {
        let elements = self.steps(nest) * u64::from(self.lanes);
        let size = |expr: &ExprId| nest.exprs[expr.index()].dtype.size().max(4);
        self.kept.iter().map(|expr| (elements * size(expr)).next_multiple_of(CACHE_LINE_BYTES)).collect()
    }

    /// The size of each of the two regions of shared memory through which the warps of a team join their totals.
    pub fn exchange_bytes(&self, nest: &Nest, threads: u32, team: u32) -> u32 {
        // The members of a team are neighbours if the lanes are parts of one row, and otherwise as far apart as can be.
        match self.is_within_rows(nest) {
            true if team > WARP_SIZE => threads / WARP_SIZE * 8,
            false if team > 1 && threads > WARP_SIZE => {
                threads / WARP_SIZE.max(threads / team) * (threads / team) * self.lanes * 8
            }
            _ => 0,
        }
    }
}
