//! The kernel generators for NVIDIA GPUs.
//!
//! A grid may be rounded up to more blocks than there is work for, so every kernel checks its block's index.

mod block_tile;
mod cp_async;
mod flash_attention;
mod mma_fragments;
mod multistage_gemm;
mod pointwise_reduction;
mod shared_tile;
mod tiled_gemm;
mod tiled_transpose;

use super::point::NestPoint;
use super::{attention_loops, matmul_loops};
use tg_ir::kernel::{CudaSchedule, TmaDescriptor};

pub fn generate(origin: &NestPoint, schedule: &CudaSchedule, tma_descriptors: &[TmaDescriptor]) {
    match schedule {
        CudaSchedule::PointwiseOrReduction { tiling: config, threads, team: team_size } => {
            pointwise_reduction::generate(origin, config, *threads, *team_size)
        }
        CudaSchedule::TiledTranspose(config) => tiled_transpose::generate(origin, config),
        CudaSchedule::TiledGemm(config) => tiled_gemm::generate(origin, &matmul_loops(origin, config.swapped), config),
        CudaSchedule::MultistageGemm(config) => {
            multistage_gemm::generate(origin, &matmul_loops(origin, config.swapped), config, tma_descriptors)
        }
        CudaSchedule::FlashAttention(config) => flash_attention::generate(origin, &attention_loops(origin), config),
    }
}
