//! The schedule of pointwise and reduction kernels. It suits every kind of nest, on both kinds of processor.

use super::hardware::{CACHE_LINE_BYTES, F32_BYTES, WARP_SIZE};
use super::{LoopRole, Nest};
use crate::ids::ExprId;
use serde::{Deserialize, Serialize};

/// The room in shared memory for one partial result of a reduction, which may be an f64 or an i64.
const PARTIAL_RESULT_BYTES: u32 = 8;

/// Runs a nest as it is written, in vectors, with one pass over the row for each level of dependent reductions.
///
/// The independent loops are tiled into work **items**, on a grid of three axes. From the slowest to the fastest, an
/// item has a position of the remaining loops, a chunk of `along`, and a position of `across`.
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
    /// Loads that a pointwise kernel reads in vectors along `across`, and transposes in square tiles. If there are any, a
    /// CPU's item has a vector of `across` instead of one position, and there are at least four lanes.
    pub transposed: Vec<ExprId>,
    /// Expressions that one pass over the row saves for the later ones.
    pub kept: Vec<ExprId>,
    /// Sums of f32 accumulate in f64, because they are long.
    pub wide_sums: bool,
}

impl PointwiseOrReduction {
    /// The side of the tile that one block of a GPU transposes, and the threads of that block.
    pub const TRANSPOSE_TILE: u32 = 32;
    pub const TRANSPOSE_THREADS: u32 = 128;

    /// The grid of a GPU's transposed tiles, slowest axis first: the remaining loops, `across` and `along`.
    pub fn transpose_tiles(&self, nest: &Nest) -> [u64; 3] {
        let side = u64::from(Self::TRANSPOSE_TILE);
        let [remaining, ..] = self.item_grid(nest);
        let across = nest.fused_loop(self.across).extent();
        let along = nest.fused_loop(self.along.iter().copied()).extent();
        [remaining, across.div_ceil(side), along.div_ceil(side)]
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

    /// The grid of work items, slowest axis first.
    pub fn item_grid(&self, nest: &Nest) -> [u64; 3] {
        let remaining = nest.fused_loop(self.remaining(nest.independent_loops())).extent();
        let chunks = if self.is_within_rows(nest) { 1 } else { self.vectors(nest).div_ceil(self.chunk) };
        let across_per_item = if self.transposed.is_empty() { 1 } else { self.lanes.into() };
        let across = nest.fused_loop(self.across).extent().div_ceil(across_per_item);
        [remaining, chunks, across]
    }

    pub fn items(&self, nest: &Nest) -> u64 {
        self.item_grid(nest).iter().product()
    }

    /// The number of vectors in one pass over a row.
    pub fn steps(&self, nest: &Nest) -> u64 {
        let outer = nest.fused_loop(self.remaining(nest.loops_of(&[LoopRole::Reduced]))).extent();
        outer * if self.is_within_rows(nest) { self.vectors(nest) } else { 1 }
    }

    /// The scratch that each kept expression takes on a CPU.
    pub fn kept_bytes(&self, nest: &Nest) -> Vec<u64> {
        let elements = self.steps(nest) * u64::from(self.lanes);
        let mut sizes = Vec::with_capacity(self.kept.len());
        for expr in &self.kept {
            let element_bytes = nest.exprs[expr.index()].dtype.size().max(F32_BYTES.into());
            sizes.push((elements * element_bytes).next_multiple_of(CACHE_LINE_BYTES));
        }
        sizes
    }

    /// The size of each of the two regions of shared memory through which the warps of a team combine their partial
    /// results. It is zero if shuffles within a warp are enough.
    pub fn cross_warp_reduction_bytes(&self, nest: &Nest, threads: u32, team: u32) -> u32 {
        if self.is_within_rows(nest) {
            // The threads of a team are neighbours, and each warp comes down to one scalar.
            return if team > WARP_SIZE { threads / WARP_SIZE * PARTIAL_RESULT_BYTES } else { 0 };
        }
        if team <= 1 || threads <= WARP_SIZE {
            return 0;
        }
        // The threads of a team are as far apart as can be, and each team has a whole vector in each warp that it is in.
        let teams = threads / team;
        let warps_per_team = threads / WARP_SIZE.max(teams);
        warps_per_team * teams * self.lanes * PARTIAL_RESULT_BYTES
    }
}
