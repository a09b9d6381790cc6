//! The flash-attention schedules for CPUs and GPUs, after Dao's FlashAttention-2.
//!
//! A task or a block has some rows, and walks the reduced loops a tile at a time, so the matrix of scores is never in
//! memory. [`AttentionLoops`] says what those loops are for each result.

use super::attention::{AttentionLoops, AttentionOutput};
use super::hardware::{BANK_PADDING_BYTES, Cores, F32_BYTES, F32_PER_CACHE_LINE, HALF_BYTES, SWIZZLE_BYTES, WARP_SIZE};
use super::loops::FusedLoop;
use serde::{Deserialize, Serialize};

/// The depth of one MMA instruction on 16-bit operands. A GPU pads the head dimension to a multiple of it.
const MMA_DEPTH: u64 = 16;

/// Each register tile keeps two i64 causal bounds in scratch, which is the room of this many f32.
const CAUSAL_BOUNDS_ELEMENTS: u64 = 4;

/// Flash attention on a CPU. Vectors run along the reduced loops for the scores, and along the columns for the outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CpuFlashAttention {
    pub lanes: u32,
    /// The register tiles: their rows, the width of the scores' and the width of the outputs'. The last two are `lanes`
    /// times a power of two.
    pub tile: [u64; 3],
    /// The rows of a task, and how much of the reduced loops it takes at a time. Both are multiples of the tile's.
    pub block: [u64; 2],
}

impl CpuFlashAttention {
    pub fn tasks(&self, attention: &AttentionLoops) -> u64 {
        let [block_rows, _] = self.block;
        attention.batch.extent() * attention.rows.extent().div_ceil(block_rows)
    }

    /// The distance between the packed lines of `axis`.
    pub fn pitch(&self, axis: &FusedLoop) -> u64 {
        axis.extent().next_multiple_of(self.lanes.into())
    }

    /// The distance between the rows of a tile's scores. The padding spreads them over the cache's sets.
    pub fn score_pitch(&self) -> u64 {
        let [_, block_reduced] = self.block;
        block_reduced + F32_PER_CACHE_LINE
    }

    /// The f32 elements of each region of scratch, in six groups and in the order in which they lie.
    pub fn scratch_regions(&self, attention: &AttentionLoops) -> [Vec<u64>; 6] {
        let [tile_rows, ..] = self.tile;
        let [block_rows, block_reduced] = self.block;
        let inner = self.pitch(&attention.inner);
        let columns = self.pitch(&attention.columns);
        let scores = attention.scores.len();
        let outputs = attention.outputs.len();

        let row_operands = vec![block_rows * inner; scores];
        let reduced_operands = vec![block_reduced * inner; scores];
        let values = vec![block_reduced * columns; outputs];
        let accumulators = vec![block_rows * columns; outputs];
        // A tile holds scores first, and then the weights that are computed from them.
        let score_tiles = vec![tile_rows * self.score_pitch(); scores.max(outputs)];

        let running_maxima = block_rows;
        let running_sums = block_rows * u64::from(self.lanes);
        let causal_bounds = block_rows / tile_rows * CAUSAL_BOUNDS_ELEMENTS;
        let running_state = vec![running_maxima, running_sums, causal_bounds];

        let mut regions = [row_operands, reduced_operands, values, accumulators, score_tiles, running_state];
        for size in regions.iter_mut().flatten() {
            *size = size.next_multiple_of(F32_PER_CACHE_LINE);
        }
        regions
    }
}

/// Flash attention on a GPU. Each warp has some rows, whose scores never leave its registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CudaFlashAttention {
    pub cores: Cores,
    pub warps: u32,
    /// The bands of [`Self::BAND_ROWS`] rows that each warp has. Only tensor cores have more than one.
    pub bands: u32,
    /// The size of a block's tiles along the reduced loops, and along the columns: multiples of 16, or of 8 for SIMT.
    #[serde(rename = "terms")]
    pub reduced: u32,
    pub columns: u32,
    /// The stages of the software pipeline. With 2, `cp.async` brings the next tiles while the present ones are used.
    /// With 1, the threads evaluate them.
    pub stages: u32,
    /// The lanes in which operands are evaluated along the inner loops and along the columns, and results written.
    pub lanes: [u32; 3],
}

impl CudaFlashAttention {
    /// The rows of one MMA instruction.
    pub const BAND_ROWS: u32 = 16;

    pub fn threads(&self) -> u32 {
        self.warps * WARP_SIZE
    }

    /// The rows of a block.
    pub fn rows(&self) -> u32 {
        self.warps * self.bands * Self::BAND_ROWS
    }

    /// The number of blocks along the batch, the rows and the columns. A block's number counts through them in that order.
    pub fn block_grid(&self, attention: &AttentionLoops) -> [u64; 3] {
        let row_blocks = attention.rows.extent().div_ceil(self.rows().into());
        let column_blocks = attention.columns.extent().div_ceil(self.columns.into());
        [attention.batch.extent(), row_blocks, column_blocks]
    }

    /// The score whose second operand's tile in shared memory serves as an output's values too.
    pub fn score_sharing_tile(&self, attention: &AttentionLoops, output: &AttentionOutput) -> Option<usize> {
        output.score_with_same_operand.filter(|_| padded_head_dim(attention) == self.columns.into())
    }

    /// The tiles in shared memory, as their lines and the elements of each: of each score's first operand, of each
    /// score's second, and of the values that need a tile of their own.
    pub fn tiles(&self, attention: &AttentionLoops) -> [Vec<[u32; 2]>; 3] {
        let head_dim = padded_head_dim(attention) as u32;
        let scores = attention.scores.len();
        let unshared_values =
            attention.outputs.iter().filter(|output| self.score_sharing_tile(attention, output).is_none());
        [
            vec![[self.rows(), head_dim]; scores],
            vec![[self.reduced, head_dim]; scores],
            vec![[self.reduced, self.columns]; unshared_values.count()],
        ]
    }

    /// The bytes of a tile. Against bank conflicts, it is swizzled for tensor cores and padded for SIMT.
    pub fn tile_bytes(&self, [lines, length]: [u32; 2]) -> u32 {
        let line_bytes = match self.cores {
            Cores::Simt => F32_BYTES * length + BANK_PADDING_BYTES,
            Cores::Mma | Cores::Wgmma => (HALF_BYTES * length).next_multiple_of(SWIZZLE_BYTES),
        };
        lines * line_bytes
    }

    pub fn shared_bytes(&self, attention: &AttentionLoops) -> u32 {
        let [row_operands, reduced_operands, values] = self.tiles(attention);
        // A block's rows are loaded once. The other tiles change at each step, so each stage has its own.
        let stage_bytes = self.total_bytes(&reduced_operands) + self.total_bytes(&values);
        self.total_bytes(&row_operands) + self.stages * stage_bytes
    }

    fn total_bytes(&self, tiles: &[[u32; 2]]) -> u32 {
        tiles.iter().map(|&tile| self.tile_bytes(tile)).sum()
    }
}

fn padded_head_dim(attention: &AttentionLoops) -> u64 {
    attention.inner.extent().next_multiple_of(MMA_DEPTH)
}
