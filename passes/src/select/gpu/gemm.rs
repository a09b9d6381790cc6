//! The tiles of a GPU's GEMM.
//!
//! A multistage GEMM runs on tensor cores, fed by asynchronous copies through the stages of a software pipeline. Where
//! the GPU or the operands do not allow that, a tiled GEMM has its threads evaluate the operands.

use super::{AMPERE, GpuSelector, HOPPER, MAX_F32_LANES, operand_lanes, vector_lanes};
use crate::select::access::AccessAnalysis;
use crate::select::{LHS, RHS, Selected};
use std::ops::RangeInclusive;
use tg_ir::kernel::{Cores, CudaSchedule, MatmulLoops, MultistageGemm, Nest, TiledGemm, WARP_SIZE};
use tg_ir::types::DType;

/// The part of the result that a block computes.
#[derive(Clone, Copy)]
struct BlockTileShape {
    rows: u32,
    columns: u32,
}

/// A tile of a multistage GEMM, and the warps along its sides under MMA.
struct MultistageShape {
    rows: u32,
    columns: u32,
    row_warps: u32,
    column_warps: u32,
}

const MULTISTAGE_SHAPES: [MultistageShape; 8] = [
    MultistageShape { rows: 128, columns: 256, row_warps: 2, column_warps: 4 },
    MultistageShape { rows: 256, columns: 128, row_warps: 4, column_warps: 2 },
    MultistageShape { rows: 128, columns: 128, row_warps: 2, column_warps: 4 },
    MultistageShape { rows: 128, columns: 64, row_warps: 2, column_warps: 2 },
    MultistageShape { rows: 64, columns: 128, row_warps: 2, column_warps: 2 },
    MultistageShape { rows: 64, columns: 64, row_warps: 2, column_warps: 2 },
    MultistageShape { rows: 32, columns: 64, row_warps: 1, column_warps: 4 },
    MultistageShape { rows: 16, columns: 64, row_warps: 1, column_warps: 4 },
];

/// The rows that each warp of a warpgroup has under WGMMA.
const WGMMA_ROWS_PER_WARP: u32 = 16;

/// The heights of the tiles that use WGMMA: one warpgroup or two.
const WGMMA_TILE_ROWS: RangeInclusive<u32> = 64..=128;

/// tg's WGMMA kernels take only bf16 and f16.
const WGMMA_ELEMENT_BYTES: u32 = 2;

/// The two lengths of the software pipeline, in stages. The deep one hides more latency, so it usually comes first.
const SHALLOW_PIPELINE: u32 = 3;
const DEEP_PIPELINE: u32 = 4;

/// With stages of these sizes the shallow pipeline comes first, since it may leave room for a second block.
const STAGE_BYTES_FOR_SHALLOW_PIPELINE: RangeInclusive<u32> = (24 << 10)..=(32 << 10);

/// The relative time that an element of a tile's area takes under WGMMA, and under MMA.
const WGMMA_SLOWNESS: u64 = 2;
const MMA_SLOWNESS: u64 = 3;

/// What fetching one element of a tile's sides costs, in elements of its area under WGMMA.
const FETCH_COST: u64 = 40;

/// The shortest and the longest side of a tiled GEMM's tile.
const MIN_TILED_SIDE: u32 = 32;
const MAX_TILED_SIDE: u32 = 128;

/// A tiled GEMM's tile is not halved once it has no more elements than this.
const MIN_TILED_AREA: u32 = 2048;

/// The depth of a tiled GEMM's tile. Each is 64 bytes of shared memory, where MMA has 16-bit elements and SIMT f32.
const MMA_TILED_DEPTH: u32 = 32;
const SIMT_TILED_DEPTH: u32 = 16;

/// How the threads of a tiled GEMM read one operand.
struct OperandRead {
    /// Otherwise vectors run along its side of the result.
    is_along_depth: bool,
    lanes: u32,
}

impl GpuSelector {
    /// Whether the operands are of a type that a multistage GEMM takes on this GPU.
    pub fn supports_multistage_gemm(&self, nest: &Nest, matmul: &MatmulLoops) -> bool {
        let dtype = nest.exprs[matmul.sides[LHS].operand.index()].dtype;
        self.capability >= AMPERE && (self.tf32 || dtype != DType::F32)
    }

    /// The schedules for a matmul, from the one that is expected to be fastest.
    pub(super) fn gemms(
        &self,
        nest: &Nest,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        swapped: bool,
    ) -> Selected<Vec<CudaSchedule>> {
        let reason = match self.multistage_gemms(nest, matmul, swapped) {
            Ok(mut gemms) => {
                gemms.sort_by_key(|gemm| self.multistage_cost(nest, matmul, gemm));
                let reason = if gemms.iter().any(|gemm| gemm.cores == Cores::Wgmma) {
                    "TMA can copy both operands"
                } else {
                    "cp.async can copy both operands, but TMA with WGMMA does not apply"
                };
                return Selected { choice: gemms.into_iter().map(CudaSchedule::MultistageGemm).collect(), reason };
            }
            Err(obstacle) => obstacle,
        };
        let tiles = self.tiled_gemm_tiles(matmul).into_iter();
        let gemms = tiles.map(|tile| self.tiled_gemm(nest, accesses, matmul, swapped, tile));
        Selected { choice: gemms.map(CudaSchedule::TiledGemm).collect(), reason }
    }

    /// A multiprocessor takes as long for a tile that is partly empty as for a full one, and so does the last wave.
    fn multistage_cost(&self, nest: &Nest, matmul: &MatmulLoops, gemm: &MultistageGemm) -> u64 {
        let [rows, columns] = gemm.tile.map(u64::from);
        let blocks = matmul.blocks(rows, columns) * u64::from(nest.copies);
        let waves = blocks.div_ceil(self.multiprocessors);
        let slowness = if gemm.cores == Cores::Wgmma { WGMMA_SLOWNESS } else { MMA_SLOWNESS };
        let multiplying = slowness * rows * columns / WGMMA_SLOWNESS;
        let fetching = FETCH_COST * (rows + columns);
        waves.saturating_mul(multiplying + fetching)
    }

    /// Every multistage GEMM that can run the matmul, or else the reason why none can.
    fn multistage_gemms(
        &self,
        nest: &Nest,
        matmul: &MatmulLoops,
        swapped: bool,
    ) -> Result<Vec<MultistageGemm>, &'static str> {
        if !self.supports_multistage_gemm(nest, matmul) {
            return Err("tg does not use this GPU's tensor cores for operands of this type");
        }
        let lhs_along_depth = nest.cp_async_along_depth(matmul, LHS).ok_or("cp.async cannot copy the left operand")?;
        let rhs_along_depth = nest.cp_async_along_depth(matmul, RHS).ok_or("cp.async cannot copy the right operand")?;
        let element_bytes = nest.exprs[matmul.sides[LHS].operand.index()].dtype.size() as u32;
        let lanes = epilogue_lanes(nest, matmul);

        let mut gemms = Vec::new();
        for shape in MULTISTAGE_SHAPES {
            let mma = MultistageGemm {
                swapped,
                cores: Cores::Mma,
                element_bytes,
                tile: [shape.rows, shape.columns],
                warps: [shape.row_warps, shape.column_warps],
                stages: SHALLOW_PIPELINE,
                along_depth: [lhs_along_depth, rhs_along_depth],
                lanes,
            };
            let gemm = self.with_wgmma(nest, matmul, mma).unwrap_or(mma);
            // An operand that is contiguous along its side needs that side of the tile to be whole swizzled lines.
            let has_whole_lines =
                (lhs_along_depth || shape.rows >= gemm.depth()) && (rhs_along_depth || shape.columns >= gemm.depth());
            if !has_whole_lines {
                continue;
            }
            let stage_counts = if STAGE_BYTES_FOR_SHALLOW_PIPELINE.contains(&gemm.stage_bytes()) {
                [SHALLOW_PIPELINE, DEEP_PIPELINE]
            } else {
                [DEEP_PIPELINE, SHALLOW_PIPELINE]
            };
            for stages in stage_counts {
                let candidate = MultistageGemm { stages, ..gemm };
                if self.fits_shared_memory(candidate.shared_bytes()) {
                    gemms.push(candidate);
                }
            }
        }
        if gemms.is_empty() { Err("no multistage tile fits in shared memory") } else { Ok(gemms) }
    }

    /// The same tile under WGMMA, if the GPU has that and TMA descriptors can describe both operands.
    fn with_wgmma(&self, nest: &Nest, matmul: &MatmulLoops, mma: MultistageGemm) -> Option<MultistageGemm> {
        let [rows, _] = mma.tile;
        if self.capability != HOPPER || mma.element_bytes != WGMMA_ELEMENT_BYTES || !WGMMA_TILE_ROWS.contains(&rows) {
            return None;
        }
        let wgmma = MultistageGemm { cores: Cores::Wgmma, warps: [rows / WGMMA_ROWS_PER_WARP, 1], ..mma };
        wgmma.tma_descriptors(nest, matmul).is_some().then_some(wgmma)
    }

    /// The tiles for a tiled GEMM. Large ones load the least, so the first is the largest that gives every
    /// multiprocessor a block, or else the smallest.
    fn tiled_gemm_tiles(&self, matmul: &MatmulLoops) -> Vec<BlockTileShape> {
        let [m, n, _] = matmul.extents();
        let side = |extent: u64| extent.next_power_of_two().clamp(MIN_TILED_SIDE.into(), MAX_TILED_SIDE.into()) as u32;
        let mut tile = BlockTileShape { rows: side(m), columns: side(n) };
        let mut tiles = vec![tile];
        while tile.rows * tile.columns > MIN_TILED_AREA {
            if tile.columns > tile.rows {
                tile.columns /= 2;
            } else {
                tile.rows /= 2;
            }
            tiles.push(tile);
        }
        let fills_gpu =
            |tile: &BlockTileShape| matmul.blocks(tile.rows.into(), tile.columns.into()) >= self.multiprocessors;
        let best = tiles.iter().position(fills_gpu).unwrap_or(tiles.len() - 1);
        tiles.swap(0, best);
        tiles
    }

    fn tiled_gemm(
        &self,
        nest: &Nest,
        accesses: &AccessAnalysis,
        matmul: &MatmulLoops,
        swapped: bool,
        tile: BlockTileShape,
    ) -> TiledGemm {
        let cores = self.cores_for(nest, matmul.sides[LHS].operand);
        let depth = if cores == Cores::Mma { MMA_TILED_DEPTH } else { SIMT_TILED_DEPTH };
        let row_warps = if tile.rows == MIN_TILED_SIDE { 1 } else { 2 };
        let column_warps = if tile.columns == MAX_TILED_SIDE { 4 } else { 2 };
        let lhs = operand_read(nest, accesses, matmul, LHS, cores);
        let rhs = operand_read(nest, accesses, matmul, RHS, cores);
        TiledGemm {
            swapped,
            cores,
            tile: [tile.rows, tile.columns, depth],
            warps: [row_warps, column_warps],
            along_depth: [lhs.is_along_depth, rhs.is_along_depth],
            lanes: [lhs.lanes, rhs.lanes, epilogue_lanes(nest, matmul)],
        }
    }
}

/// Reads an operand in the direction in which a warp's loads coalesce better.
fn operand_read(
    nest: &Nest,
    accesses: &AccessAnalysis,
    matmul: &MatmulLoops,
    operand: usize,
    cores: Cores,
) -> OperandRead {
    let side = &matmul.sides[operand];
    let depth_cost = accesses.operand_cost(side.operand, &matmul.depth, WARP_SIZE);
    let side_cost = accesses.operand_cost(side.operand, &side.axis, WARP_SIZE);
    let is_along_depth = depth_cost < side_cost;
    let axis = if is_along_depth { &matmul.depth } else { &side.axis };
    let lanes = operand_lanes(nest, side.operand, axis);
    OperandRead { is_along_depth, lanes: if cores == Cores::Mma { lanes } else { lanes.min(MAX_F32_LANES) } }
}

fn epilogue_lanes(nest: &Nest, matmul: &MatmulLoops) -> u32 {
    vector_lanes(nest, &nest.epilogue_addresses(matmul), &matmul.sides[RHS].axis)
}
