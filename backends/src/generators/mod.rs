//! Writes a nest as kernel IR, following the schedule in its configuration.

mod address;
mod blocked;
mod blocks;
mod chain;
mod cores;
mod flash;
mod fragments;
mod operands;
mod packed;
mod pipelined;
mod point;
mod prefetch;
mod registers;
mod row;
mod shared;
mod span;
mod squares;
mod streamed;
mod sweep;
mod team;
mod tiled;

use crate::builder::{Builder, Element, Function};
use point::{Point, Scope};
use tg_ir::kernel::{CpuSchedule, CudaSchedule, KernelConfig};
use tg_ir::plan::Kernel;

/// See [`Builder::is_ampere`].
pub fn generate(kernel @ Kernel { nest, config, tma_descriptors: maps, .. }: &Kernel, is_ampere: bool) -> Function {
    let narrow = matches!(config, KernelConfig::Cuda { wide_indices: false, .. });
    let k = Builder::new(if narrow { Element::I32 } else { Element::I64 }, is_ampere);
    let scope = Scope::new(&k, kernel);
    let origin = Point::origin(&scope);
    let product = |swapped| nest.matmul(swapped).expect("only a matmul has a matmul's schedule");
    let chain = || nest.attention().expect("only attention has its schedule");
    match config {
        KernelConfig::Cpu { schedule, .. } => match schedule {
            CpuSchedule::PointwiseOrReduction { sweep, items } => sweep::on_cpu(&origin, sweep, *items),
            CpuSchedule::PackedGemm(packed) => packed::generate(&origin, &product(packed.swapped), packed),
            CpuSchedule::FlashAttention(blocked) => blocked::generate(&origin, &chain(), blocked),
            CpuSchedule::Gemv(streamed) => streamed::generate(&origin, &product(streamed.swapped), streamed),
        },
        KernelConfig::Cuda { schedule, .. } => match schedule {
            CudaSchedule::PointwiseOrReduction { sweep, threads, team } => {
                sweep::on_gpu(&origin, sweep, *threads, *team)
            }
            CudaSchedule::TiledTranspose(sweep) => squares::generate(&origin, sweep),
            CudaSchedule::MultistageGemm(own) => pipelined::generate(&origin, &product(own.swapped), own, maps),
            CudaSchedule::FlashAttention(flash) => flash::generate(&origin, &chain(), flash),
            CudaSchedule::TiledGemm(tiled) => tiled::generate(&origin, &product(tiled.swapped), tiled),
        },
    }
    k.finish()
}
