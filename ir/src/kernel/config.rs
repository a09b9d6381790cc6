//! How a processor runs a nest. The select pass makes every choice here, and a back end only emits it.
//!
//! The methods derive what both must agree on: the number of tasks or blocks, and the layout of scratch and shared
//! memory. `docs/kernels.md` describes the schedules.

use super::{
    CpuFlashAttention, CudaFlashAttention, Gemv, MultistageGemm, Nest, PackedGemm, PointwiseOrReduction, TiledGemm,
};
use crate::plan::Launch;
use crate::units::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum KernelConfig {
    /// `vector_bytes` is the size of a register, which picks the instruction set.
    Cpu { vector_bytes: u32, schedule: CpuSchedule },
    /// Addresses are computed in 32 bits unless `wide_indices`.
    Cuda { wide_indices: bool, schedule: CudaSchedule },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CpuSchedule {
    /// Each task takes `items` consecutive items of the sweep.
    #[serde(rename = "Sweep")]
    PointwiseOrReduction { sweep: PointwiseOrReduction, items: u64 },
    #[serde(rename = "Packed")]
    PackedGemm(PackedGemm),
    #[serde(rename = "Streamed")]
    Gemv(Gemv),
    #[serde(rename = "Blocked")]
    FlashAttention(CpuFlashAttention),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CudaSchedule {
    /// A block has `threads`, of which each `team` shares the reduced loops of one vector. Both are powers of two.
    #[serde(rename = "Sweep")]
    PointwiseOrReduction { sweep: PointwiseOrReduction, threads: u32, team: u32 },
    /// A map whose `transposed` loads pass through shared memory, a square of [`Sweep::SQUARE`] for each block.
    #[serde(rename = "Squares")]
    TiledTranspose(PointwiseOrReduction),
    #[serde(rename = "Tiled")]
    TiledGemm(TiledGemm),
    #[serde(rename = "Pipelined")]
    MultistageGemm(MultistageGemm),
    #[serde(rename = "Flash")]
    FlashAttention(CudaFlashAttention),
}

impl KernelConfig {
    /// How the kernel for `nest` must be called.
    pub fn launch(&self, nest: &Nest) -> Launch {
        let product = |swapped| nest.matmul(swapped).expect("only a matmul has a matmul's schedule");
        let chain = || nest.attention().expect("only attention has its schedule");
        match self {
            Self::Cpu { schedule, .. } => {
                let (tasks, scratch) = match schedule {
                    CpuSchedule::PointwiseOrReduction { sweep, items } => {
                        (sweep.items(nest).div_ceil(*items), sweep.kept_bytes(nest).iter().sum())
                    }
                    CpuSchedule::PackedGemm(packed) => {
                        let product = product(packed.swapped);
                        let blocks = product.blocks(packed.block[0], packed.block[1]);
                        (blocks.div_ceil(packed.blocks), packed.scratch_elements(&product).iter().sum::<u64>() * 4)
                    }
                    CpuSchedule::FlashAttention(blocked) => {
                        (blocked.tasks(&chain()), blocked.regions(&chain()).concat().iter().sum::<u64>() * 4)
                    }
                    CpuSchedule::Gemv(streamed) => {
                        let product = product(streamed.swapped);
                        let rows = product.extents()[0];
                        (product.blocks(rows, streamed.columns), rows * streamed.columns * 4)
                    }
                };
                Launch::Cpu { tasks, scratch_bytes: Bytes(scratch) }
            }
            Self::Cuda { schedule, .. } => {
                let (blocks, threads, shared_bytes) = match schedule {
                    CudaSchedule::PointwiseOrReduction { sweep, threads, team } => {
                        let blocks = (sweep.items(nest) * sweep.chunk).div_ceil((threads / team).into());
                        (blocks, *threads, sweep.exchange_bytes(nest, *threads, *team) * 2)
                    }
                    CudaSchedule::FlashAttention(flash) => {
                        (flash.digits(&chain()).iter().product(), flash.threads(), flash.shared_bytes(&chain()))
                    }
                    CudaSchedule::TiledTranspose(sweep) => {
                        let tiles = sweep.transposed.len() as u32
                            * PointwiseOrReduction::TRANSPOSE_TILE
                            * (PointwiseOrReduction::TRANSPOSE_TILE + 1);
                        (
                            sweep.transpose_tiles(nest).iter().product(),
                            PointwiseOrReduction::TRANSPOSE_THREADS,
                            tiles * 4,
                        )
                    }
                    CudaSchedule::MultistageGemm(own) => {
                        let blocks = product(own.swapped).blocks(own.tile[0].into(), own.tile[1].into());
                        (blocks, own.threads(), own.shared_bytes())
                    }
                    CudaSchedule::TiledGemm(tiled) => {
                        let blocks = product(tiled.swapped).blocks(tiled.tile[0].into(), tiled.tile[1].into());
                        (blocks, tiled.threads(), tiled.shared_bytes())
                    }
                };
                // Blocks are numbered along x, and spill into y where x has too few. Copies go along z.
                let rows = blocks.div_ceil(i32::MAX as u64);
                let grid = [blocks.div_ceil(rows) as u32, rows as u32, nest.copies];
                Launch::Cuda { grid, block: [threads, 1, 1], shared_bytes }
            }
        }
    }
}
