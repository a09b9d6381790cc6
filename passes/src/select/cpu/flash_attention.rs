//! The tiles and blocks of a CPU's flash attention.
//!
//! In the forward pass the **rows** are queries and the **terms** are keys. The gradients of keys and values have them
//! the other way round.

use super::{AVX2_BYTES, CacheShare, CpuSelector, TASKS_PER_THREAD, balanced_block_size};
use tg_ir::kernel::{AttentionLoops, CpuFlashAttention};

/// The rows of a register tile.
const TILE_ROWS: u64 = 6;

/// The registers in each row of a tile, where there are 32 in all.
const TILE_VECTORS: u64 = 4;

/// The same with AVX2, which has only 16.
const AVX2_TILE_VECTORS: u64 = 2;

/// Longer blocks of terms save nothing that matters.
const MAX_BLOCK_TERMS: u64 = 512;

/// Each block of rows packs the terms again, so a block is not cut to fewer tiles than this for the sake of threads.
const MIN_TILES_PER_BLOCK: u64 = 8;

/// Causal blocks differ in work, so each thread needs more of them than it does of equal tasks.
const BLOCKS_PER_THREAD: u64 = 2 * TASKS_PER_THREAD;

/// The part of L2 that a block's packed rows may fill, and its packed terms too.
const PACKED_SHARE_OF_L2: CacheShare = CacheShare::QUARTER;

/// The part of L1 that a tile's scores may fill.
const SCORES_SHARE_OF_L1: CacheShare = CacheShare::HALF;

/// The elements that are packed for each row, and for each term: the widths of all of attention's matmuls together.
pub(super) fn packed_width(attention: &AttentionLoops) -> u64 {
    let score_widths = attention.scores.len() as u64 * attention.inner.extent();
    let output_widths = attention.outputs.len() as u64 * attention.columns.extent();
    score_widths + output_widths
}

impl CpuSelector {
    pub(super) fn flash_attention(&self, attention: &AttentionLoops) -> CpuFlashAttention {
        let lanes = self.lanes();
        let rows = attention.rows.extent();
        let terms = attention.reduced.extent();

        let tile_vectors = if self.vector_bytes == AVX2_BYTES { AVX2_TILE_VECTORS } else { TILE_VECTORS };
        let tile_columns = u64::from(lanes) * tile_vectors;
        let tile_rows = rows.min(TILE_ROWS);
        let tile_terms = terms.next_power_of_two().clamp(lanes.into(), tile_columns);

        let lines_in_l2 = PACKED_SHARE_OF_L2.f32_elements(self.l2_bytes) / packed_width(attention);
        let tasks = if self.threads == 1 { 1 } else { self.threads * BLOCKS_PER_THREAD };
        let rows_per_task = rows.div_ceil(tasks.div_ceil(attention.batch.extent()));
        let max_block_rows = rows_per_task.max(MIN_TILES_PER_BLOCK * tile_rows).min(lines_in_l2);
        let block_rows = balanced_block_size(rows, max_block_rows, tile_rows);

        let terms_in_l1 = SCORES_SHARE_OF_L1.f32_elements(self.l1_bytes) / tile_rows / attention.scores.len() as u64;
        let max_block_terms = lines_in_l2.min(terms_in_l1).min(MAX_BLOCK_TERMS);
        let tiles_of_terms = terms.div_ceil(tile_terms).min(max_block_terms / tile_terms).max(1);

        CpuFlashAttention {
            lanes,
            tile: [tile_rows, tile_terms, tile_columns],
            block: [block_rows, tiles_of_terms * tile_terms],
        }
    }
}
