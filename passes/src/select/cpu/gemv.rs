//! The tasks of a CPU's GEMV: a matmul of so few rows that it reads its large operand once, and packs nothing.

use super::{CacheShare, CpuSelector, balanced_block_size};
use tg_ir::kernel::{Gemv, MatmulLoops};

/// The registers that a vector fills.
const UNROLL: u32 = 2;

/// The part of L1 that a task's sums may fill.
const SUMS_SHARE_OF_L1: CacheShare = CacheShare::HALF;

/// The terms that are added to a sum each time it is loaded.
const DEPTH_UNROLL: u64 = 4;

/// The same with very few rows, which leave more registers for the terms.
const DEEP_DEPTH_UNROLL: u64 = 8;

/// The most rows that get [`DEEP_DEPTH_UNROLL`].
const MAX_ROWS_FOR_DEEP_UNROLL: u64 = 2;

impl CpuSelector {
    pub(super) fn gemv(&self, matmul: &MatmulLoops, swapped: bool) -> Gemv {
        let [m, n, k] = matmul.extents();
        let batch = matmul.batch.extent();
        let lanes = self.lanes() * UNROLL;

        // Each register of the large operand takes a load, and a multiply-add for each row.
        let instructions = batch.saturating_mul(n * k) / u64::from(self.lanes()) * (m + 1);
        let threads = self.task_count(instructions).min(self.threads);
        let threads_per_matrix = threads.div_ceil(batch);
        // The size of a block is rounded down to whole vectors, so a thread's share is rounded up first.
        let columns_per_thread = n.div_ceil(threads_per_matrix) + u64::from(lanes) - 1;
        let columns_in_l1 = SUMS_SHARE_OF_L1.f32_elements(self.l1_bytes) / m;
        let columns = balanced_block_size(n, columns_in_l1.min(columns_per_thread), lanes.into());

        let depth_unroll = if m <= MAX_ROWS_FOR_DEEP_UNROLL { DEEP_DEPTH_UNROLL } else { DEPTH_UNROLL };
        Gemv { swapped, lanes, columns, depth: depth_unroll.min(k) }
    }
}
