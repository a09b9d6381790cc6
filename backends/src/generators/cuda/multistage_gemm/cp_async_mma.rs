//! Ampere's main loop: `cp.async` fills the stages, and each warp multiplies with `ldmatrix` and `mma.sync`.
//!
//! The fragments are double-buffered in registers, so those of one step of K load while the step before is multiplied.
//!
//! ```text
//! copy the first tiles of K into all stages but one, and wait for the first
//! for each tile of K
//!     for each of its steps
//!         before the last step: wait for the next tile, and move on to its stage
//!         ldmatrix the next step
//!         in the first step: copy a later tile into the free stage
//!         mma this step
//! ```

use super::{K_STEPS_PER_TILE, MultistageBlock, StageRing, warp_extent};
use crate::builder::{KernelValue, KernelVariable};
use crate::generators::cuda::cp_async::{TileOverrun, copy_tile_async};
use crate::generators::cuda::mma_fragments::{GemmOperand, LDMATRIX_SPAN};

impl<'k> MultistageBlock<'_, 'k> {
    pub(super) fn cp_async_mma_main_loop(&self) {
        let k = self.k;
        let tiles_ahead = self.config.stages - 1;
        for k_tile in 0..tiles_ahead {
            self.copy_tiles(k.index(k_tile), k.index(k_tile));
        }
        self.wait_for_oldest_stage();

        let ring = StageRing::new(k, self.config.stages);
        let first_fragments = self.load_fragments(k.index(0), 0);
        let prefetched: Vec<KernelVariable> =
            first_fragments.into_iter().map(|fragment| k.variable(fragment)).collect();
        k.for_each(self.k_tiles, |k_tile| {
            for k_step in 0..K_STEPS_PER_TILE {
                let current: Vec<KernelValue> = prefetched.iter().map(|fragment| fragment.get()).collect();
                let next_step = (k_step + 1) % K_STEPS_PER_TILE;
                if next_step == 0 {
                    self.wait_for_oldest_stage();
                    ring.advance();
                }
                let next = self.load_fragments(ring.read_stage.get(), next_step);
                for (variable, fragment) in prefetched.iter().zip(next) {
                    variable.set(fragment);
                }
                if k_step == 0 {
                    self.copy_tiles(k_tile + tiles_ahead, ring.write_stage.get());
                }
                self.multiply_fragments(&current);
            }
        });
        // The epilogue reuses the ring's memory, so the copies that ran past the end of K must have landed.
        k.cp_async_wait_group(0);
    }

    /// Starts to copy a tile of K of both operands, as one group. Past the end of K it copies zeros, which is cheaper
    /// than a branch.
    fn copy_tiles(&self, k_tile: KernelValue<'k>, stage: KernelValue<'k>) {
        for operand in GemmOperand::BOTH {
            let is_k_major = self.is_k_major(operand);
            let source =
                self.block.operand_tile(operand, (self.first_k_tile + k_tile) * self.config.depth(), is_k_major);
            let destination = self.tile_in_stage(operand, stage).tile;
            let overrun = if is_k_major { TileOverrun::Columns } else { TileOverrun::Rows };
            let expr = self.block.side(operand).operand;
            copy_tile_async(&self.block.point, expr, source, destination, overrun, self.config.threads());
        }
        self.k.cp_async_commit_group();
    }

    /// Waits for the oldest of the `stages - 1` groups in flight, and then for the other threads' shares of it.
    fn wait_for_oldest_stage(&self) {
        self.k.cp_async_wait_group(self.config.stages - 2);
        self.k.barrier();
    }

    /// The warp's fragments for one step of K: those of A, and then those of B.
    fn load_fragments(&self, stage: KernelValue<'k>, k_step: u32) -> Vec<KernelValue<'k>> {
        let a = self.tile_in_stage(GemmOperand::A, stage);
        let b = self.tile_in_stage(GemmOperand::B, stage);
        let mut fragments = Vec::new();
        for (tile, warp_start) in [(a, self.warp_row), (b, self.warp_column)] {
            for offset in (0..warp_extent(self.config, tile.operand)).step_by(LDMATRIX_SPAN as usize) {
                fragments.push(tile.load_fragment(warp_start, offset, k_step));
            }
        }
        fragments
    }

    fn multiply_fragments(&self, fragments: &[KernelValue<'k>]) {
        let (a_fragments, b_fragments) = fragments.split_at(self.accumulators.len());
        for (accumulators, &a) in self.accumulators.iter().zip(a_fragments) {
            for (index, &b) in (0u32..).zip(b_fragments) {
                accumulators.mma(self.element, a, b, index * LDMATRIX_SPAN);
            }
        }
    }
}
