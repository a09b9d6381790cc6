//! The schedules of matmuls on a CPU: a packed GEMM around a register-tile micro-kernel, and a GEMV.

use super::MatmulLoops;
use super::hardware::F32_PER_CACHE_LINE;
use serde::{Deserialize, Serialize};

/// A CPU matmul that sums a tile of the result in registers, from blocks of its operands that are in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PackedGemm {
    /// See [`Nest::matmul`](super::Nest::matmul). Vectors run along the second side.
    pub swapped: bool,
    /// The lanes of one register.
    pub lanes: u32,
    /// The rows and columns of the register tile; the columns are a multiple of `lanes`.
    pub tile: [u64; 2],
    /// The rows, columns and depth of a block: multiples of the tile's rows and columns, and of `segment`. A first operand
    /// that is packed needs a multiple of `lanes` in the direction in which it is read, or else the whole of it.
    pub block: [u64; 3],
    #[serde(rename = "sources")]
    pub packing: [OperandPacking; 2],
    /// The steps of the depth that lie together in each row of the first operand.
    pub segment: u64,
    /// The blocks of the result that one task computes.
    pub blocks: u64,
}

/// How an operand gets to a CPU's register tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OperandPacking {
    /// It is packed into scratch, and read for that in vectors along the depth, or along its side.
    AlongDepth,
    AlongSide,
    /// A first operand of f32 that is contiguous along the depth, or a second one that is prepacked.
    InPlace,
    /// Prepacked panels are copied into scratch as f32.
    Widened,
}

/// A CPU matmul of very few rows, which reads the second operand once, in the order in which it lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gemv {
    /// See [`Nest::matmul`](super::Nest::matmul). Vectors run along the second side.
    pub swapped: bool,
    pub lanes: u32,
    /// The columns of one task, a multiple of `lanes`.
    pub columns: u64,
    /// How many steps of the depth are added to an accumulator each time it is read from scratch.
    pub depth: u64,
}

impl PackedGemm {
    /// The distance between rows of the first operand's block. An odd number of cache lines spreads them over the
    /// cache's sets.
    pub fn pitch(&self) -> u64 {
        let [_, _, block_depth] = self.block;
        (block_depth.div_ceil(F32_PER_CACHE_LINE) | 1) * F32_PER_CACHE_LINE
    }

    /// The f32 elements of scratch for the first operand's block, the second's panel, and the accumulators.
    pub fn scratch_elements(&self, matmul: &MatmulLoops) -> [u64; 3] {
        let [block_rows, block_columns, block_depth] = self.block;
        let [_, tile_columns] = self.tile;
        let [lhs_packing, rhs_packing] = self.packing;
        let lanes = u64::from(self.lanes);

        let lhs_rows = if lhs_packing == OperandPacking::InPlace { 1 } else { block_rows + lanes };
        let rhs_depth = if rhs_packing == OperandPacking::InPlace { 0 } else { block_depth.next_multiple_of(lanes) };
        // If the depth takes several blocks, the accumulators of every panel must last from one to the next.
        let accumulated_columns = if matmul.depth.extent() > block_depth { block_columns } else { tile_columns };

        let sizes = [lhs_rows * self.pitch(), rhs_depth * tile_columns, block_rows * accumulated_columns];
        sizes.map(|size| size.next_multiple_of(F32_PER_CACHE_LINE))
    }

    /// Whether each prepacked panel is used by one tile, at one go, so that only the speed of memory matters.
    pub fn is_bandwidth_bound(&self, matmul: &MatmulLoops) -> bool {
        let [rows, _, depth] = matmul.extents();
        let [tile_rows, _] = self.tile;
        let [_, rhs_packing] = self.packing;
        rhs_packing == OperandPacking::InPlace && rows <= tile_rows && depth <= self.segment
    }
}
