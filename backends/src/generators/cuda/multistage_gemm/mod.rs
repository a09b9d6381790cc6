//! The multistage GEMM for tensor cores.
//!
//! The operands' tiles arrive asynchronously in a ring of **stages** of a software pipeline in shared memory, several
//! tiles of K ahead of their use. One barrier for each tile of K frees the stage before. Ampere's main loop and
//! Hopper's differ, and share everything else.

mod cp_async_mma;
mod tma_wgmma;

use super::block_tile::BlockTile;
use super::mma_fragments::{FragmentRow, GemmOperand, MMA_M, mma_element};
use super::shared_tile::{MmaOperandTile, SharedLayout, SharedTile};
use crate::builder::{ElementType, KernelBuilder, KernelValue, KernelVariable};
use crate::generators::point::NestPoint;
use tg_ir::kernel::{Cores, MatmulLoops, MultistageGemm, SWIZZLE_BYTES, TmaDescriptor, epilogue_pitch};

/// A tile of K is 128 bytes deep, and one MMA or WGMMA takes 32 of them.
const K_STEPS_PER_TILE: u32 = 4;

struct MultistageBlock<'a, 'k> {
    k: &'k KernelBuilder,
    block: &'a BlockTile<'a, 'k>,
    config: &'a MultistageGemm,
    /// The type that the tensor cores multiply.
    element: ElementType,
    /// The operands' tiles in the first stage.
    first_a_tile: SharedTile<'k>,
    first_b_tile: SharedTile<'k>,
    /// Where the warp's tile starts in the block's.
    warp_row: KernelValue<'k>,
    warp_column: KernelValue<'k>,
    accumulators: Vec<FragmentRow<'k>>,
    /// The main loops count the tiles of K from this one.
    first_k_tile: KernelValue<'k>,
    k_tiles: KernelValue<'k>,
}

pub fn generate(origin: &NestPoint, matmul: &MatmulLoops, config: &MultistageGemm, tma_descriptors: &[TmaDescriptor]) {
    let [tile_m, tile_n] = config.tile;
    BlockTile::run(origin, matmul, tile_m, tile_n, |block| {
        let gemm = MultistageBlock::new(block, config);
        if config.cores == Cores::Wgmma {
            gemm.tma_wgmma_main_loop(tma_descriptors);
        } else {
            gemm.cp_async_mma_main_loop();
        }
        gemm.epilogue();
    });
}

impl<'a, 'k> MultistageBlock<'a, 'k> {
    fn new(block: &'a BlockTile<'a, 'k>, config: &'a MultistageGemm) -> Self {
        let k = block.point.k;
        let first_a_tile = first_stage_tile(k, config, GemmOperand::A);
        let first_b_tile = first_stage_tile(k, config, GemmOperand::B);
        let warp_m = warp_extent(config, GemmOperand::A);
        let warp_n = warp_extent(config, GemmOperand::B);
        let [warp_m_index, warp_n_index] = k.warp_index().delinearize(config.warps.map(u64::from));
        let (first_k_tile, k_tiles) = block.k_tiles(config.depth());
        Self {
            k,
            block,
            config,
            element: mma_element(block.point.dtype(block.side(GemmOperand::A).operand)),
            first_a_tile,
            first_b_tile,
            warp_row: warp_m_index * warp_m,
            warp_column: warp_n_index * warp_n,
            accumulators: (0..warp_m / MMA_M).map(|_| FragmentRow::zeros(k, warp_n)).collect(),
            first_k_tile,
            k_tiles,
        }
    }

    fn is_k_major(&self, operand: GemmOperand) -> bool {
        self.config.along_depth[operand.index()]
    }

    fn tile_in_stage(&self, operand: GemmOperand, stage: KernelValue<'k>) -> MmaOperandTile<'k> {
        let first_tile = match operand {
            GemmOperand::A => self.first_a_tile,
            GemmOperand::B => self.first_b_tile,
        };
        let tile = first_tile.offset_by(stage * self.config.stage_bytes());
        MmaOperandTile { tile, operand, is_k_major: self.is_k_major(operand) }
    }

    /// The whole tile of C passes through the ring's memory, so that the epilogue's global accesses coalesce.
    fn epilogue(&self) {
        let k = self.k;
        let [tile_m, tile_n] = self.config.tile;
        let pitch = epilogue_pitch(tile_n);
        k.barrier();
        let staged = k.scratch(0, ElementType::F32);
        let warp_start = staged.at(self.warp_row * pitch + self.warp_column);
        for (index, fragment_row) in (0u32..).zip(&self.accumulators) {
            fragment_row.store(warp_start.at(index * MMA_M * pitch), pitch);
        }
        k.barrier();
        self.block.epilogue(staged, k.index(0), tile_m, self.config.lanes, self.config.threads());
    }
}

/// The size of a warp's tile along M for A, or along N for B.
fn warp_extent(config: &MultistageGemm, operand: GemmOperand) -> u32 {
    config.tile[operand.index()] / config.warps[operand.index()]
}

/// A stage holds A's tile, and then B's.
fn first_stage_tile<'k>(k: &'k KernelBuilder, config: &MultistageGemm, operand: GemmOperand) -> SharedTile<'k> {
    let [tile_m, _] = config.tile;
    let byte_offset = match operand {
        GemmOperand::A => 0,
        GemmOperand::B => tile_m * SWIZZLE_BYTES,
    };
    let is_k_major = config.along_depth[operand.index()];
    let is_tf32 = config.element_bytes == ElementType::F32.bytes();
    let tile_side = config.tile[operand.index()];
    SharedTile {
        bytes: k.scratch(byte_offset.into(), ElementType::I8),
        element: if is_tf32 { ElementType::F32 } else { ElementType::I16 },
        layout: if is_tf32 && !is_k_major { SharedLayout::SwizzledInPairs } else { SharedLayout::Swizzled },
        rows: if is_k_major { tile_side } else { config.depth() },
        columns: if is_k_major { config.depth() } else { tile_side },
    }
}

/// The main loop's position in the ring of stages.
struct StageRing<'k> {
    stage_count: u32,
    /// The stage that is being multiplied.
    read_stage: KernelVariable<'k>,
    /// The stage before it, which the next copy fills.
    write_stage: KernelVariable<'k>,
}

impl<'k> StageRing<'k> {
    fn new(k: &'k KernelBuilder, stage_count: u32) -> Self {
        Self { stage_count, read_stage: k.variable(k.index(0)), write_stage: k.variable(k.index(stage_count - 1)) }
    }

    fn advance(&self) {
        self.write_stage.set(self.read_stage.get());
        let stage = self.read_stage.get();
        self.read_stage.set((stage + 1).replace_if(stage.eq(self.stage_count - 1), 0));
    }
}
