//! Gives each kernel its configuration: the schedule, its tiles and its vectors.
//!
//! The choice depends only on the nest and the processor, and is made by counting, not by timing.

mod access;
mod cpu;
mod cuda;
mod effort;
mod packed;

pub use effort::Effort;

use tg_ir::kernel::{Config, Nest};
use tg_ir::plan::Launch;
use tg_ir::topology::Processor;

/// Chooses how `processor` runs `nest`.
pub fn select(nest: &Nest, processor: &Processor) -> (Config, Launch) {
    let config = match *processor {
        Processor::Cpu { .. } => {
            let cpu = cpu::Cpu::of(processor).expect("it is a CPU");
            Config::Cpu { vector_bytes: cpu.vector_bytes, schedule: cpu.schedule(nest) }
        }
        Processor::Cuda { capability, multiprocessors, shared_bytes } => {
            let gpu = cuda::Gpu { capability, multiprocessors: multiprocessors.into(), shared_bytes: shared_bytes.0 };
            Config::Cuda { wide_indices: cuda::needs_wide_indices(nest), schedule: gpu.schedule(nest) }
        }
    };
    let launch = config.launch(nest);
    (config, launch)
}

/// The width of the panels in which `processor` wants weights of so many columns, however many rows multiply them.
pub fn panel_width(columns: u64, processor: &Processor) -> Option<u64> {
    /// Every tile's height divides this.
    const ROWS: u64 = 1680;
    Some(cpu::Cpu::of(processor)?.tile(ROWS, columns, None)[1])
}
