//! Writes a nest as kernel IR, following the schedule in its configuration.
//!
//! `cpu` and `cuda` hold one generator for each schedule. A generator makes no choices, since the select pass has made
//! them all, and it knows no operations: it lays out the loops, and a [`NestPoint`] evaluates the nest's expressions
//! there. That is how prologues and epilogues fuse into every schedule.
//!
//! A GEMM is `C[M, N] = A[M, K] · B[K, N]` throughout, after any swap of the nest's two operands.

mod attention;
mod cpu;
mod cuda;
mod loop_range;
mod point;
mod pointwise_reduction;

use crate::builder::{ElementType, KernelBuilder, KernelFunction};
use point::{KernelContext, NestPoint};
use tg_ir::kernel::{AttentionLoops, KernelConfig, MatmulLoops};
use tg_ir::plan::Kernel;

/// The bytes of an f32, in which scratch memory and accumulators are counted.
const F32_BYTES: u64 = 4;

/// See [`KernelBuilder::is_ampere_or_later`].
pub fn generate(kernel: &Kernel, is_ampere_or_later: bool) -> KernelFunction {
    let index_type = match kernel.config {
        KernelConfig::Cuda { wide_indices: false, .. } => ElementType::I32,
        _ => ElementType::I64,
    };
    let k = KernelBuilder::new(index_type, is_ampere_or_later);
    let context = KernelContext::new(&k, kernel);
    let origin = NestPoint::origin(&context);
    match &kernel.config {
        KernelConfig::Cpu { schedule, .. } => cpu::generate(&origin, schedule),
        KernelConfig::Cuda { schedule, .. } => cuda::generate(&origin, schedule, &kernel.tma_descriptors),
    }
    k.finish()
}

fn matmul_loops(origin: &NestPoint, swapped: bool) -> MatmulLoops {
    origin.nest.matmul(swapped).expect("only a matmul has a matmul's schedule")
}

fn attention_loops(origin: &NestPoint) -> AttentionLoops {
    origin.nest.attention().expect("only attention has its schedule")
}
