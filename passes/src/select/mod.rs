//! Gives each kernel its configuration: the schedule, its tiles and its vectors.
//!
//! The choice depends only on the nest and the processor, and is made by counting. Only `tg tune` times the candidates.

mod access;
mod cpu;
mod cuda;
mod effort;
mod flash;
mod matmul;
mod packed;

pub(crate) use cuda::Gpu;
pub use effort::Effort;

use tg_ir::kernel::{CublasGemm, KernelConfig, Nest};
use tg_ir::plan::Kernel;
use tg_topology::{Device, Processor};

/// The configurations in which `processor` could run `nest`, likeliest first.
pub fn candidates(nest: &Nest, processor: &Processor) -> Vec<KernelConfig> {
    let on_cpu = cpu::Cpu::of(processor)
        .map(|cpu| KernelConfig::Cpu { vector_bytes: cpu.vector_bytes, schedule: cpu.schedule(nest) });
    let on_gpu = Gpu::of(processor).into_iter().flat_map(|gpu| {
        let wide_indices = cuda::needs_wide_indices(nest);
        gpu.schedules(nest).into_iter().map(move |schedule| KernelConfig::Cuda { wide_indices, schedule })
    });
    on_cpu.into_iter().chain(on_gpu).collect()
}

/// Chooses how `processor` runs `nest`.
pub fn select(nest: &Nest, processor: &Processor) -> KernelConfig {
    candidates(nest, processor).swap_remove(0)
}

/// The kernel that runs `nest` on `device`: the fastest that was timed there, if it is still a candidate.
pub fn kernel(name: String, nest: &Nest, device: &Device) -> Kernel {
    let mut all = candidates(nest, &device.processor);
    let timed = device.timing(nest).and_then(|timed| Some((all.iter().position(|own| *own == timed.config)?, timed)));
    let kernel = Kernel::new(name, nest.clone(), all.swap_remove(timed.map_or(0, |timed| timed.0)));
    let is_tf32 = matches!(device.processor, Processor::Cuda { tf32: true, .. });
    Kernel { library: timed.filter(|timed| timed.1.uses_library).and_then(|_| CublasGemm::of(nest, is_tf32)), ..kernel }
}

/// The width of the panels in which `processor` wants weights of so many columns, however many rows multiply them.
pub fn panel_width(columns: u64, processor: &Processor) -> Option<u64> {
    /// Every tile's height divides this.
    const ROWS: u64 = 1680;
    Some(cpu::Cpu::of(processor)?.tile(ROWS, columns, None)[1])
}
