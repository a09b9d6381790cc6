//! How a processor runs a nest. The select pass makes every choice here, and a back end only emits it.
//!
//! The methods of each schedule derive what both must agree on: the number of tasks or blocks, and the layout of scratch
//! and shared memory. `docs/kernels.md` describes the schedules.

use super::{CpuFlashAttention, CudaFlashAttention, Gemv, MultistageGemm, PackedGemm, PointwiseOrReduction, TiledGemm};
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
    /// Each task takes `items` consecutive work items.
    #[serde(rename = "Sweep")]
    PointwiseOrReduction {
        #[serde(rename = "sweep")]
        tiling: PointwiseOrReduction,
        items: u64,
    },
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
    PointwiseOrReduction {
        #[serde(rename = "sweep")]
        tiling: PointwiseOrReduction,
        threads: u32,
        team: u32,
    },
    /// A pointwise kernel whose `transposed` loads pass through shared memory, one square tile of
    /// [`PointwiseOrReduction::TRANSPOSE_TILE`] for each block.
    #[serde(rename = "Squares")]
    TiledTranspose(PointwiseOrReduction),
    #[serde(rename = "Tiled")]
    TiledGemm(TiledGemm),
    #[serde(rename = "Pipelined")]
    MultistageGemm(MultistageGemm),
    #[serde(rename = "Flash")]
    FlashAttention(CudaFlashAttention),
}
