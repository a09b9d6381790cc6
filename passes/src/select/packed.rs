//! The tiles and blocks of a CPU's matmul.

use super::access::Accesses;
use super::cpu::{Cpu, TASKS_PER_THREAD, cheapest, even_piece};
use tg_ir::kernel::{MatmulLoops, Nest, OperandPacking, PackedGemm};
use tg_ir::types::{DType, gcd};

/// The instructions per vector that transposing a square of vectors takes.
const TRANSPOSE_COST: f64 = 3.0;

/// What a core waits for the outer caches, and for memory.
const CACHE_CYCLES_PER_BYTE: f64 = 0.08;
const MEMORY_CYCLES_PER_BYTE: f64 = 0.15;

/// The share of that wait which is left if nothing is copied, since the tiles go on meanwhile.
const UNHIDDEN: f64 = 0.25;

/// The independent multiply-adds that keep two pipes of four stages busy.
const FMA_CHAINS: u64 = 8;

/// What starting and ending a tile costs, in steps of the depth.
const TILE_STEPS: f64 = 8.0;

/// What a tile of 64-byte vectors loses for each scalar that it loads, in multiply-adds. On Ice Lake, 12×32 runs 15%
/// slower than 8×48 and 6×64.
const WIDE_BROADCAST_COST: f64 = 0.3;

/// A first operand is read in place only in runs that pay for finding each row.
const SHORTEST_SEGMENT: u64 = 16;

/// Beyond these, a block saves nothing that matters, however large the caches are.
const MOST_DEPTH: u64 = 768;
const MOST_ROWS: u64 = 512;

/// Rows that lie a multiple of this many bytes apart crowd into a few sets of the caches.
const CROWDED_PITCH: u64 = 4096;

/// The share of a block's time for which the other threads are expected to wait for the last one.
const STRAGGLING: f64 = 0.25;

impl Cpu {
    /// Whether an operand is better packed along the depth than along its side, and the cost of packing an element.
    pub fn reads_along_depth(&self, accesses: &Accesses, product: &MatmulLoops, operand: usize) -> (bool, f64) {
        let side = &product.sides[operand];
        let mut costs =
            [&product.depth, &side.axis].map(|axis| accesses.operand_cost(side.operand, axis, self.lanes()));
        // The first operand is packed along the depth and the second along its side.
        costs[1 - operand] += TRANSPOSE_COST / f64::from(self.lanes());
        (costs[0] < costs[1], costs[0].min(costs[1]) + CACHE_CYCLES_PER_BYTE * 4.0)
    }

    /// The cycles that it takes to have one element of an operand ready for a block.
    pub fn element_cycles(
        &self,
        accesses: &Accesses,
        product: &MatmulLoops,
        operand: usize,
        source: OperandPacking,
    ) -> f64 {
        match source {
            OperandPacking::InPlace => CACHE_CYCLES_PER_BYTE * 4.0 * UNHIDDEN,
            OperandPacking::Widened => CACHE_CYCLES_PER_BYTE * 2.0 * UNHIDDEN + 2.0 / f64::from(self.lanes()),
            OperandPacking::AlongDepth | OperandPacking::AlongSide => {
                self.reads_along_depth(accesses, product, operand).1
            }
        }
    }

    /// The cycles that one step of the depth takes over `rows` by `columns` of the result, in tiles of a given size.
    pub fn step_cycles(&self, [height, width]: [u64; 2], rows: u64, columns: u64) -> f64 {
        let vectors = width / u64::from(self.lanes());
        let broadcast = if self.vector_bytes == 64 && vectors < 3 { WIDE_BROADCAST_COST } else { 0.0 };
        let slots = |rows: u64| match rows {
            0 => 0.0,
            _ => (rows * vectors).max(rows + vectors).max(FMA_CHAINS) as f64 + broadcast * rows as f64,
        };
        ((rows / height) as f64 * slots(height) + slots(rows % height)) * columns.div_ceil(width) as f64 / 2.0
    }

    /// The register tiles, best first. Each leaves a register free, without which LLVM spills a sum.
    pub fn tiles(&self) -> impl Iterator<Item = [u64; 2]> + use<> {
        let lanes = u64::from(self.lanes());
        let tiles: &[[u64; 2]] = match self.vector_bytes {
            16 => &[[5, 4], [6, 3], [8, 2], [8, 1]],
            32 => &[[6, 2], [5, 2], [8, 1]],
            _ => &[[8, 3], [6, 4], [7, 3], [12, 2], [8, 2], [8, 1]],
        };
        tiles.iter().map(move |&[rows, vectors]| [rows, vectors * lanes])
    }

    /// The register tile for a result of `m` by `n`, perhaps of a given width.
    pub fn tile(&self, m: u64, n: u64, width: Option<u64>) -> [u64; 2] {
        let allowed = self.tiles().filter(|tile| width.is_none_or(|width| width == tile[1]));
        let lanes = u64::from(self.lanes());
        let cycles = |&[rows, columns]: &[u64; 2]| {
            self.step_cycles([rows, columns], m, n) * (1.0 + 1.0 / (rows * columns / lanes) as f64)
        };
        cheapest(allowed.map(|[rows, columns]| [rows.min(m), columns]), cycles).0
    }

    /// If the first operand can be read where it lies, in stretches of `depth`: the steps that lie together in each row,
    /// unless that is all of them.
    fn segment(nest: &Nest, product: &MatmulLoops, depth: u64) -> Option<Option<u64>> {
        let [rows, columns] = &product.sides;
        let address = nest.plain_load(rows.operand).filter(|at| nest.buffers[at.buffer].dtype == DType::F32)?;
        let (inner, runs) = (product.depth.loops().last()?, product.depth.runs(&address.at));
        let dependence = nest.dependence();
        let is_masked = |number: usize| address.mask.is_some_and(|mask| dependence[mask.index()][number]);
        (address.at.strides[inner] == 1 && !is_masked(inner)).then_some(())?;
        let is_crowded = rows.axis.runs(&address.at)[0].stride.unsigned_abs().is_multiple_of(CROWDED_PITCH / 4);
        let is_reused = product.extents()[0] > 16 && columns.axis.extent() > 256;
        (!(is_crowded && is_reused && depth * 4 < CROWDED_PITCH)).then_some(())?;
        if runs.len() == 1 && !product.depth.loops().any(is_masked) {
            return Some(None);
        }
        let length = nest.loops[inner].extent;
        (SHORTEST_SEGMENT..=depth).contains(&length).then_some(Some(length))
    }

    /// A packed schedule, and the cycles that it takes.
    pub fn packed(&self, nest: &Nest, accesses: &Accesses, product: &MatmulLoops, swapped: bool) -> (PackedGemm, f64) {
        let stored = nest.plain_load(product.sides[1].operand).map(|address| nest.buffers[address.buffer]);
        let panels = stored.and_then(|buffer| Some((buffer.prepacked_width?, buffer.dtype)));
        let [m, n, k] = product.extents();
        let tile = self.tile(m, n, panels.map(|panels| panels.0));
        let packing = |operand| match self.reads_along_depth(accesses, product, operand).0 {
            true => OperandPacking::AlongDepth,
            false => OperandPacking::AlongSide,
        };
        let second = match panels {
            Some((_, dtype)) if dtype != DType::F32 && m > 2 * tile[0] => OperandPacking::Widened,
            Some(_) => OperandPacking::InPlace,
            None => packing(1),
        };
        // Two panels and the first operand's block stay in L2, and a narrow panel in L1. A lone tile reuses no panel.
        let in_l1 = self.l1 * 3 / 4 / 4 / tile[1];
        let deepest = match second == OperandPacking::InPlace && m == tile[0] {
            true => (self.l2 / 2 / 4 / m).next_multiple_of(self.lanes().into()),
            false => (self.l2 * 3 / 20 / 4 / tile[1]).min(if in_l1 >= MOST_DEPTH / 2 { in_l1 } else { MOST_DEPTH }),
        };
        let choices = [deepest, deepest / 2].into_iter().map(|most| {
            let segment = Self::segment(nest, product, most);
            let depth = even_piece(k, most, segment.flatten().unwrap_or(self.lanes().into()));
            let sources = [if segment.is_some() { OperandPacking::InPlace } else { packing(0) }, second];
            let (lanes, segment) = (self.lanes(), segment.flatten().unwrap_or(depth));
            let packed = PackedGemm { swapped, lanes, tile, block: [m, n, depth], sources, segment, blocks: 1 };
            self.with_blocks(accesses, product, packed)
        });
        let (packed, cycles) = cheapest(choices, |choice| choice.1).0;
        // Only the second operand is prefetched, so the larger one should be that.
        let waiting = product.batch.extent() as f64 * m as f64 * k as f64 * 4.0 * MEMORY_CYCLES_PER_BYTE;
        (packed, cycles + waiting / self.threads as f64)
    }

    /// Chooses the rows and columns of the blocks.
    fn with_blocks(&self, accesses: &Accesses, product: &MatmulLoops, packed: PackedGemm) -> (PackedGemm, f64) {
        let ([m, n, k], PackedGemm { lanes, tile, block: [_, _, depth], sources, .. }) = (product.extents(), packed);
        let [mut a, b] = [0, 1].map(|operand| self.element_cycles(accesses, product, operand, sources[operand]));
        if sources[0] == OperandPacking::InPlace && depth >= k {
            // A thread's next block finds the rows in its cache.
            a *= UNHIDDEN;
        }
        let (epilogue, steps) =
            (accesses.epilogue_cost(product, lanes), k as f64 + TILE_STEPS * k.div_ceil(depth) as f64);
        let cycles = |rows: u64, columns: u64| {
            let fetching = (a * rows as f64 + b * columns as f64) * k as f64;
            self.step_cycles(tile, rows, columns) * steps + fetching + epilogue * rows as f64 * columns as f64
        };
        let unit = match sources[0] {
            OperandPacking::AlongSide => tile[0] * u64::from(lanes) / gcd(tile[0], lanes.into()),
            _ => tile[0],
        };
        let threads = self.threads.min(self.tasks((2.0 * product.batch.extent() as f64 * cycles(m, n)) as u64));
        let pieces = |extent: u64, most: u64, unit: u64| {
            let fewest = extent.div_ceil(even_piece(extent, most, unit));
            let counts = fewest..=(fewest + threads * TASKS_PER_THREAD * 2).min(extent.div_ceil(unit));
            let mut sizes: Vec<u64> = counts.map(|count| extent.div_ceil(count).next_multiple_of(unit)).collect();
            sizes.dedup();
            sizes.into_iter()
        };
        // The sums of several stretches may overflow L2, since they are read in order.
        let blocks = pieces(m, (self.l2 * 9 / 20 / 4 / depth).min(MOST_ROWS), unit).flat_map(|rows| {
            pieces(n, if k > depth { self.l2 / 4 / rows } else { n + tile[1] }, tile[1])
                .map(move |columns| [rows, columns, depth])
        });
        let (block, cycles) = cheapest(blocks, |&[rows, columns, _]| {
            let turns = product.blocks(rows, columns).div_ceil(threads) as f64;
            cycles(rows.min(m), columns.min(n)) * (turns + if threads > 1 { STRAGGLING } else { 0.0 })
        });
        let tasks = if threads == 1 { 1 } else { threads * TASKS_PER_THREAD * TASKS_PER_THREAD };
        (PackedGemm { block, blocks: (product.blocks(block[0], block[1]) / tasks).max(1), ..packed }, cycles)
    }
}
