//! Hopper's main loop: TMA loads fill the stages, and each warpgroup multiplies straight from shared memory with WGMMA.
//!
//! Each stage has an mbarrier, which counts the bytes of its loads. There is no warp specialization: one elected thread
//! of the first warp issues all loads.
//!
//! ```text
//! load the first tiles of K into all stages but one
//! for each tile of K
//!     wait for its stage's mbarrier
//!     start its WGMMAs, and wait for those of the tile before
//!     barrier, after which the stage before is free
//!     load a later tile into that stage
//! wait for the last WGMMAs
//! ```

use super::{K_STEPS_PER_TILE, MultistageBlock, StageRing};
use crate::builder::{ElementType, KernelValue, Pointer, WgmmaBatch, WgmmaOperands};
use crate::generators::cuda::mma_fragments::{GemmOperand, WGMMA_M};
use tg_ir::kernel::{MatmulDim, TmaDescriptor, TmaDimension};

impl<'k> MultistageBlock<'_, 'k> {
    pub(super) fn tma_wgmma_main_loop(&self, descriptors: &[TmaDescriptor]) {
        let k = self.k;
        let tiles_ahead = self.config.stages - 1;
        self.in_producer_thread(None, || {
            for stage in 0..self.config.stages {
                k.mbarrier_init(self.mbarrier(k.index(stage)));
            }
            k.async_proxy_fence();
            for k_tile in (0..tiles_ahead).map(|k_tile| k.index(k_tile)) {
                k.when(k_tile.lt(self.k_tiles), || self.load_tiles(descriptors, k_tile, k_tile));
            }
        });
        k.barrier();

        // Each warp of a warpgroup has a single row of fragments.
        let accumulators = &self.accumulators[0];
        let batch = WgmmaBatch {
            element: self.element,
            transpose_a: !self.is_k_major(GemmOperand::A),
            transpose_b: !self.is_k_major(GemmOperand::B),
            accumulate: true,
            pending: 1,
        };
        let ring = StageRing::new(k, self.config.stages);
        let phase = k.variable(k.constant(ElementType::I32.scalar(), 0));
        k.for_each(self.k_tiles, |k_tile| {
            k.mbarrier_wait(self.mbarrier(ring.read_stage.get()), phase.get());
            accumulators.wgmma(batch, &self.wgmma_operands(&ring));
            k.barrier();
            let later_tile = k_tile + tiles_ahead;
            self.in_producer_thread(Some(later_tile.lt(self.k_tiles)), || {
                self.load_tiles(descriptors, later_tile, ring.write_stage.get());
            });
            ring.advance();
            // The mbarriers' phase flips on each lap of the ring.
            phase.set(phase.get().replace_if(ring.read_stage.get().eq(0), phase.get() ^ 1));
        });
        accumulators.wgmma(WgmmaBatch { pending: 0, ..batch }, &[]);
    }

    fn mbarrier(&self, stage: KernelValue<'k>) -> Pointer<'k> {
        self.k.scratch(self.config.mbarrier_offset().into(), ElementType::I64).at(stage)
    }

    /// Runs `body` in one thread of the first warp, if the condition holds. The assembler knows that an elected lane is
    /// alone, and so needs no loop over the lanes' operands.
    fn in_producer_thread(&self, condition: Option<KernelValue<'k>>, body: impl FnOnce()) {
        let k = self.k;
        let is_first_warp = self.warp_row.eq(0);
        k.when_all(condition.into_iter().chain([is_first_warp]), || k.when(k.elect_one(), body));
    }

    /// The matrix descriptors for each step of K in the stage that is being read.
    fn wgmma_operands(&self, ring: &StageRing<'k>) -> Vec<WgmmaOperands<'k>> {
        let warpgroup_row = self.warp_row / WGMMA_M * WGMMA_M;
        let mut steps = Vec::new();
        for k_step in 0..K_STEPS_PER_TILE {
            let a = self.tile_in_stage(GemmOperand::A, ring.read_stage.get()).wgmma_descriptor(warpgroup_row, k_step);
            let b = self.tile_in_stage(GemmOperand::B, ring.read_stage.get()).wgmma_descriptor(self.k.index(0), k_step);
            steps.push(WgmmaOperands { a, b });
        }
        steps
    }

    /// Issues the TMA loads of a tile of K of both operands.
    fn load_tiles(&self, descriptors: &[TmaDescriptor], k_tile: KernelValue<'k>, stage: KernelValue<'k>) {
        self.k.mbarrier_arrive_expect_tx(self.mbarrier(stage), self.config.stage_bytes());
        for (operand, descriptor) in GemmOperand::BOTH.into_iter().zip(descriptors) {
            let mbarrier = self.mbarrier(stage);
            let tile = self.tile_in_stage(operand, stage).tile;
            let descriptor_address = self.block.point.context.tma_descriptors[operand.index()];
            // A box is one swizzled slice, so an MN-major tile takes several.
            for box_column in (0..tile.columns).step_by(self.config.depth() as usize) {
                let destination = tile.bytes.at(box_column * tile.element.bytes() * tile.rows);
                let mut coordinates = Vec::new();
                for dimension in &descriptor.dimensions {
                    coordinates.push(self.tma_coordinate(operand, dimension, k_tile, box_column));
                }
                self.k.tma_load(destination, descriptor_address, mbarrier, &coordinates);
            }
        }
    }

    /// Where a box starts in one dimension of the descriptor. An axis of several strided runs has several dimensions.
    fn tma_coordinate(
        &self,
        operand: GemmOperand,
        dimension: &TmaDimension,
        k_tile: KernelValue<'k>,
        box_column: u32,
    ) -> KernelValue<'k> {
        let block = self.block;
        let (axis, position) = match dimension.along {
            Some(MatmulDim::Batch) => (&block.matmul.batch, block.batch),
            Some(MatmulDim::Columns) => (&block.side(operand).axis, block.start(operand) + box_column),
            Some(MatmulDim::Depth) => (&block.matmul.depth, (self.first_k_tile + k_tile) * self.config.depth()),
            None => {
                let address = block.point.nest.matrix_load(block.side(operand).operand);
                let (index, _) = address.and_then(|address| address.lookup).expect("the descriptor is of a lookup");
                return block.point.clone().value(index).to(ElementType::I32);
            }
        };
        let mut coordinate = position / dimension.step;
        // The outermost coordinate is left to run off the end, where TMA fills in zeros.
        let is_outermost = dimension.step * dimension.extent == axis.extent();
        if !is_outermost {
            coordinate = coordinate % dimension.extent;
        }
        coordinate.to(ElementType::I32)
    }
}
