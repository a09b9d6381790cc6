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
use tg_ir::kernel::{Config, CpuSchedule, CudaSchedule};
use tg_ir::plan::Kernel;

/// See [`Builder::is_ampere`].
pub fn generate(kernel @ Kernel { nest, config, maps, .. }: &Kernel, is_ampere: bool) -> Function {
    let narrow = matches!(config, Config::Cuda { wide_indices: false, .. });
    let k = Builder::new(if narrow { Element::I32 } else { Element::I64 }, is_ampere);
    let scope = Scope::new(&k, kernel);
    let origin = Point::origin(&scope);
    let product = |swapped| nest.product(swapped).expect("only a matmul has a matmul's schedule");
    let chain = || nest.chain().expect("only attention has its schedule");
    match config {
        Config::Cpu { schedule, .. } => match schedule {
            CpuSchedule::Sweep { sweep, items } => sweep::on_cpu(&origin, sweep, *items),
            CpuSchedule::Packed(packed) => packed::generate(&origin, &product(packed.swapped), packed),
            CpuSchedule::Blocked(blocked) => blocked::generate(&origin, &chain(), blocked),
            CpuSchedule::Streamed(streamed) => streamed::generate(&origin, &product(streamed.swapped), streamed),
        },
        Config::Cuda { schedule, .. } => match schedule {
            CudaSchedule::Sweep { sweep, threads, team } => sweep::on_gpu(&origin, sweep, *threads, *team),
            CudaSchedule::Squares(sweep) => squares::generate(&origin, sweep),
            CudaSchedule::Pipelined(own) => pipelined::generate(&origin, &product(own.swapped), own, maps),
            CudaSchedule::Flash(flash) => flash::generate(&origin, &chain(), flash),
            CudaSchedule::Tiled(tiled) => tiled::generate(&origin, &product(tiled.swapped), tiled),
        },
    }
    k.finish()
}
