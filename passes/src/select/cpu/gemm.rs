//! The cache blocking of a CPU's packed GEMM.
//!
//! The register tile comes first, then the depth of a block, and last its rows and columns, which are searched for the
//! fewest predicted cycles on the device's threads. A **panel** is the part of the right operand that is as wide as a
//! tile and as deep as a block.

use super::microkernel::{FMA_PIPES, RegisterTileShape};
use super::packing::{ContiguousDepth, UNHIDDEN_SHARE, lhs_in_place};
use super::{CacheShare, CpuSelector, F32_BYTES, TASKS_PER_THREAD, balanced_block_size};
use crate::select::access::AccessAnalysis;
use crate::select::{Costed, LHS, RHS, cheapest};
use tg_ir::kernel::{MatmulLoops, Nest, OperandPacking, PackedGemm};
use tg_ir::types::{DType, gcd};

/// What a core waits for memory.
const MEMORY_CYCLES_PER_BYTE: f64 = 0.15;

/// What starting and ending a tile costs, in steps of the depth.
const TILE_OVERHEAD_STEPS: f64 = 8.0;

/// Beyond these, a block saves nothing that matters, however large the caches are.
const MAX_BLOCK_DEPTH: u64 = 768;
const MAX_BLOCK_ROWS: u64 = 512;

/// A panel is fitted to L1 only if it can then be this deep.
const MIN_DEPTH_IN_L1: u64 = MAX_BLOCK_DEPTH / 2;

/// The part of L1 that a narrow panel may fill.
const PANEL_SHARE_OF_L1: CacheShare = CacheShare { numerator: 3, denominator: 4 };

/// The part of L2 that a panel may fill. Two are there at a time, since the next is prefetched.
const PANEL_SHARE_OF_L2: CacheShare = CacheShare { numerator: 3, denominator: 20 };

/// The part of L2 that the left operand's block may fill, beside the panels.
const LHS_SHARE_OF_L2: CacheShare = CacheShare { numerator: 9, denominator: 20 };

/// The same where the result is only one tile high, so that no panel is used twice or needs to stay.
const LONE_TILE_LHS_SHARE_OF_L2: CacheShare = CacheShare::HALF;

/// A 16-bit prepacked panel is widened in registers for up to this many tiles of rows, and for more once, into scratch.
const MAX_TILES_WIDENING_IN_REGISTERS: u64 = 2;

/// The share of a block's time for which the other threads are expected to wait for the last one.
const STRAGGLER_SHARE: f64 = 0.25;

/// Each side is tried in up to this many blocks for each thread more than the caches need.
const EXTRA_BLOCKS_PER_THREAD: u64 = 2 * TASKS_PER_THREAD;

/// Blocks are grouped into tasks only as far as that leaves each thread this many.
const MIN_TASKS_PER_THREAD: u64 = TASKS_PER_THREAD * TASKS_PER_THREAD;

/// The predicted cycles of one block of the result, over the whole depth.
struct BlockCycles<'a> {
    cpu: &'a CpuSelector,
    tile: RegisterTileShape,
    depth: f64,
    /// The depth, and the overhead of starting a tile for each block of it.
    steps: f64,
    /// The cycles for each element of the left operand, of the right one, and of the result.
    lhs_fetch: f64,
    rhs_fetch: f64,
    epilogue: f64,
}

impl BlockCycles<'_> {
    fn of(&self, rows: u64, columns: u64) -> f64 {
        let multiplying = self.cpu.cycles_per_depth_step(self.tile, rows, columns) * self.steps;
        let fetching = (self.lhs_fetch * rows as f64 + self.rhs_fetch * columns as f64) * self.depth;
        multiplying + fetching + self.epilogue * rows as f64 * columns as f64
    }
}

impl CpuSelector {
    /// A packed GEMM for the operands in the order that `matmul` has them, and the cycles that it takes.
    pub(super) fn packed_gemm(
        &self,
        nest: &Nest,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        swapped: bool,
    ) -> Costed<PackedGemm> {
        let [m, n, k] = matmul.extents();
        let lanes = self.lanes();
        let rhs_buffer = nest.plain_load(matmul.sides[RHS].operand).map(|address| nest.buffers[address.buffer]);
        let prepacked = rhs_buffer.filter(|buffer| buffer.prepacked_width.is_some());
        let tile = self.best_register_tile(m, n, prepacked.and_then(|buffer| buffer.prepacked_width));
        let has_many_tiles = m > MAX_TILES_WIDENING_IN_REGISTERS * tile.rows;
        let rhs_packing = match prepacked {
            Some(buffer) if buffer.dtype != DType::F32 && has_many_tiles => OperandPacking::Widened,
            Some(_) => OperandPacking::InPlace,
            None => self.best_packing(accesses, matmul, RHS).packing(),
        };

        // Half the depth leaves room in L2 for twice the rows, so both are tried.
        let deepest = self.max_block_depth(tile, m, rhs_packing);
        let choices = [deepest, deepest / 2].map(|max_depth| {
            let in_place = lhs_in_place(nest, matmul, max_depth);
            let lhs_packing = match in_place {
                Some(_) => OperandPacking::InPlace,
                None => self.best_packing(accesses, matmul, LHS).packing(),
            };
            let segment = match in_place {
                Some(ContiguousDepth::Segment(length)) => Some(length),
                Some(ContiguousDepth::All) | None => None,
            };
            let depth = balanced_block_size(k, max_depth, segment.unwrap_or(lanes.into()));
            let unblocked = PackedGemm {
                swapped,
                lanes,
                tile: [tile.rows, tile.columns],
                block: [m, n, depth],
                packing: [lhs_packing, rhs_packing],
                segment: segment.unwrap_or(depth),
                blocks: 1,
            };
            self.block_rows_and_columns(accesses, matmul, tile, unblocked)
        });
        let mut best = cheapest(choices).expect("two depths are tried");

        // Only the right operand is prefetched. Charging the wait for the left one makes the larger operand go right.
        let lhs_bytes = matmul.batch.extent() as f64 * m as f64 * k as f64 * F32_BYTES as f64;
        best.cost += lhs_bytes * MEMORY_CYCLES_PER_BYTE / self.threads as f64;
        best
    }

    /// The depth at which two panels and the left operand's block stay in L2, and a narrow panel in L1.
    fn max_block_depth(&self, tile: RegisterTileShape, m: u64, rhs_packing: OperandPacking) -> u64 {
        if rhs_packing == OperandPacking::InPlace && m == tile.rows {
            let depth = LONE_TILE_LHS_SHARE_OF_L2.f32_elements(self.l2_bytes) / m;
            return depth.next_multiple_of(self.lanes().into());
        }
        let depth_in_l1 = PANEL_SHARE_OF_L1.f32_elements(self.l1_bytes) / tile.columns;
        let depth_in_l2 = PANEL_SHARE_OF_L2.f32_elements(self.l2_bytes) / tile.columns;
        depth_in_l2.min(if depth_in_l1 >= MIN_DEPTH_IN_L1 { depth_in_l1 } else { MAX_BLOCK_DEPTH })
    }

    /// Chooses the rows and columns of the blocks of `gemm`, whose tile, depth and packing are settled.
    fn block_rows_and_columns(
        &self,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        tile: RegisterTileShape,
        gemm: PackedGemm,
    ) -> Costed<PackedGemm> {
        let [m, n, k] = matmul.extents();
        let [_, _, depth] = gemm.block;
        let cycles = self.block_cycles(accesses, matmul, tile, &gemm);
        let instructions = FMA_PIPES * matmul.batch.extent() as f64 * cycles.of(m, n);
        let threads = self.threads.min(self.task_count(instructions as u64));
        let straggling = if threads > 1 { STRAGGLER_SHARE } else { 0.0 };

        // A left operand that is read along its side is packed in whole vectors of rows.
        let lanes = u64::from(gemm.lanes);
        let row_unit = match gemm.packing[LHS] {
            OperandPacking::AlongSide => tile.rows * lanes / gcd(tile.rows, lanes),
            _ => tile.rows,
        };
        let max_rows = (LHS_SHARE_OF_L2.f32_elements(self.l2_bytes) / depth).min(MAX_BLOCK_ROWS);

        let mut best: Option<Costed<PackedGemm>> = None;
        for rows in block_sizes(m, max_rows, row_unit, threads) {
            // With several blocks of depth, the sums wait in scratch between them. They may fill all of L2, and so
            // overflow it, since they are read in order. With one, nothing limits the columns.
            let max_columns = if k > depth { self.l2_bytes / F32_BYTES / rows } else { n + tile.columns };
            for columns in block_sizes(n, max_columns, tile.columns, threads) {
                let waves = matmul.blocks(rows, columns).div_ceil(threads) as f64;
                let cost = cycles.of(rows.min(m), columns.min(n)) * (waves + straggling);
                if best.as_ref().is_none_or(|best| cost < best.cost) {
                    best = Some(Costed { choice: PackedGemm { block: [rows, columns, depth], ..gemm }, cost });
                }
            }
        }
        let mut best = best.expect("each side has at least one block size");

        let [rows, columns, _] = best.choice.block;
        let tasks = if threads == 1 { 1 } else { threads * MIN_TASKS_PER_THREAD };
        best.choice.blocks = (matmul.blocks(rows, columns) / tasks).max(1);
        best
    }

    fn block_cycles(
        &self,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        tile: RegisterTileShape,
        gemm: &PackedGemm,
    ) -> BlockCycles<'_> {
        let k = matmul.depth.extent();
        let [_, _, block_depth] = gemm.block;
        let mut lhs_fetch = self.fetch_cycles(accesses, matmul, LHS, gemm.packing[LHS]);
        if gemm.packing[LHS] == OperandPacking::InPlace && block_depth >= k {
            // A thread's next block finds the rows in its cache.
            lhs_fetch *= UNHIDDEN_SHARE;
        }
        BlockCycles {
            cpu: self,
            tile,
            depth: k as f64,
            steps: k as f64 + TILE_OVERHEAD_STEPS * k.div_ceil(block_depth) as f64,
            lhs_fetch,
            rhs_fetch: self.fetch_cycles(accesses, matmul, RHS, gemm.packing[RHS]),
            epilogue: accesses.epilogue_cost(matmul, gemm.lanes),
        }
    }
}

/// The sizes of block worth trying along one side, in multiples of `unit`: the largest that `max_size` allows, and then
/// smaller ones that may share out better among the threads.
fn block_sizes(extent: u64, max_size: u64, unit: u64, threads: u64) -> Vec<u64> {
    let fewest_blocks = extent.div_ceil(balanced_block_size(extent, max_size, unit));
    let most_blocks = (fewest_blocks + threads * EXTRA_BLOCKS_PER_THREAD).min(extent.div_ceil(unit));
    let mut sizes: Vec<u64> =
        (fewest_blocks..=most_blocks).map(|blocks| extent.div_ceil(blocks).next_multiple_of(unit)).collect();
    sizes.dedup();
    sizes
}
