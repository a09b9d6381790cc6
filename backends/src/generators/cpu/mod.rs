//! The kernel generators for CPUs. A kernel is called once for each **task**, which has scratch memory to itself.

mod flash_attention;
mod gemv;
mod packed_gemm;
mod packing;
mod pointwise_reduction;
mod register_tile;
mod transpose;

use super::point::NestPoint;
use super::{attention_loops, matmul_loops};
use tg_ir::kernel::CpuSchedule;

pub fn generate(origin: &NestPoint, schedule: &CpuSchedule) {
    match schedule {
        CpuSchedule::PointwiseOrReduction { tiling: config, items: items_per_task } => {
            pointwise_reduction::generate(origin, config, *items_per_task)
        }
        CpuSchedule::PackedGemm(config) => packed_gemm::generate(origin, &matmul_loops(origin, config.swapped), config),
        CpuSchedule::Gemv(config) => gemv::generate(origin, &matmul_loops(origin, config.swapped), config),
        CpuSchedule::FlashAttention(config) => flash_attention::generate(origin, &attention_loops(origin), config),
    }
}
