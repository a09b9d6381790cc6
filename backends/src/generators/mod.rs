//! Writes a nest as kernel IR, following the schedule in its configuration.

mod address;
mod blocked;
mod chain;
mod cores;
mod flash;
mod operands;
mod packed;
mod point;
mod prefetch;
mod registers;
mod row;
mod span;
mod streamed;
mod sweep;
mod team;
mod tiled;

use crate::builder::{Builder, Element, Function};
use point::{Point, Scope};
use tg_ir::kernel::{Config, CpuSchedule, CudaSchedule};
use tg_ir::plan::Kernel;

pub fn generate(Kernel { nest, config, .. }: &Kernel) -> Function {
    let narrow = matches!(config, Config::Cuda { wide_indices: false, .. });
    let k = Builder::new(if narrow { Element::I32 } else { Element::I64 });
    let scope = Scope::new(&k, nest, matches!(config, Config::Cpu { .. }));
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
            CudaSchedule::Flash(flash) => flash::generate(&origin, &chain(), flash),
            CudaSchedule::Tiled(tiled) => tiled::generate(&origin, &product(tiled.swapped), tiled),
        },
    }
    k.finish()
}
