//! The schedules of matmuls on a CPU.

use super::MatmulLoops;
use serde::{Deserialize, Serialize};

/// The bytes of a CPU's cache line. Every region of scratch starts at one.
pub const CACHE_LINE_BYTES: u64 = 64;

/// A CPU matmul that sums a tile of the result in registers, from blocks of its operands that are in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PackedGemm {
    /// See [`Nest::product`](super::Nest::product). Vectors run along the second side.
    pub swapped: bool,
    /// The lanes of one register.
    pub lanes: u32,
    /// The rows and columns of the register tile; the columns are a multiple of `lanes`.
    pub tile: [u64; 2],
    /// The rows, columns and depth of a block: multiples of the tile's rows and columns, and of `segment`. A first operand
    /// that is packed needs a multiple of `lanes` in the direction in which it is read, or else the whole of it.
    pub block: [u64; 3],
    pub sources: [OperandPacking; 2],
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
    /// A first operand of f32 that is contiguous along the depth, or a second one that is stored in panels.
    InPlace,
    /// Stored panels are copied into scratch as f32.
    Widened,
}

/// A CPU matmul of very few rows, which reads the second operand once, in the order in which it lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Gemv {
    /// See [`Nest::product`](super::Nest::product). Vectors run along the second side.
    pub swapped: bool,
    pub lanes: u32,
    /// The columns of one task, a multiple of `lanes`.
    pub columns: u64,
    /// How many terms are added to a sum each time it is read from scratch.
    pub depth: u64,
}

impl PackedGemm {
    /// The distance between rows of the first operand's block. The padding spreads them over the cache's sets.
    pub fn pitch(&self) -> u64 {
        (self.block[2].div_ceil(16) | 1) * 16
    }

    /// The f32 elements of scratch for the first operand's block, the second's panel, and the sums.
    pub fn scratch_elements(&self, product: &MatmulLoops) -> [u64; 3] {
        let [rows, columns, depth] = self.block;
        let summed = if product.depth.extent() > depth { columns } else { self.tile[1] };
        let left = if self.sources[0] == OperandPacking::InPlace { 1 } else { rows + u64::from(self.lanes) };
        let right =
            if self.sources[1] == OperandPacking::InPlace { 0 } else { depth.next_multiple_of(self.lanes.into()) };
        [left * self.pitch(), right * self.tile[1], rows * summed]
            .map(|count| count.next_multiple_of(CACHE_LINE_BYTES / 4))
    }

    /// Whether each stored panel is used by one tile, at one go, so that only the speed of memory matters.
    pub fn streams(&self, product: &MatmulLoops) -> bool {
        let [m, _, k] = product.extents();
        self.sources[1] == OperandPacking::InPlace && m <= self.tile[0] && k <= self.segment
    }
}
