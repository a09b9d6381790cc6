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

use crate::builder::{ElementType, KernelBuilder, KernelFunction, KernelValue};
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

/// A matmul at one position of its batch.
#[derive(Clone)]
struct MatmulBatch<'k> {
    /// It has computed the indices that pick the operands' matrices.
    point: NestPoint<'k>,
    /// The part of the depth that counts, if the matmul is ragged.
    depth_range: Option<[KernelValue<'k>; 2]>,
}

impl<'k> MatmulBatch<'k> {
    fn at(origin: &NestPoint<'k>, matmul: &MatmulLoops, batch: KernelValue<'k>) -> Self {
        let mut point = origin.at(&matmul.batch, batch);
        for side in &matmul.sides {
            if let Some((index, _)) = origin.nest.matrix_load(side.operand).and_then(|address| address.lookup) {
                point.value(index);
            }
        }
        let depth_range = matmul.depth_range.map(|bounds| bounds.map(|bound| origin.k.index(point.value(bound))));
        Self { point, depth_range }
    }
}
