//! The **select** pass: gives each kernel its configuration, which is a schedule with its tiles and vector widths.
//!
//! The choice depends only on the nest and the processor, and is made by counting instructions. Only `tg tune` times
//! the candidates. `docs/kernels.md` describes the schedules.
//!
//! | Module | Chooses |
//! | --- | --- |
//! | `access` | the loops to vectorise, on any processor |
//! | `cpu` | a packed GEMM, a GEMV, flash attention, or a pointwise or reduction kernel |
//! | `gpu` | a multistage or tiled GEMM, flash attention, a tiled transpose, or a pointwise or reduction kernel |

mod access;
mod cpu;
mod gpu;

pub(crate) use cpu::InstructionCounts;
pub(crate) use gpu::GpuSelector;

use cpu::CpuSelector;
use tg_ir::kernel::{CublasGemm, KernelConfig, Nest};
use tg_ir::plan::Kernel;
use tg_topology::{Device, Processor};

/// The places of a matmul's operands in [`tg_ir::kernel::MatmulLoops::sides`], and in the pairs of a configuration.
const LHS: usize = 0;
const RHS: usize = 1;

/// What was chosen for a nest.
struct Selected<T> {
    choice: T,
    /// The rule that led to this kind of schedule, for the log.
    reason: &'static str,
}

/// A choice with its predicted cost.
struct Costed<T> {
    choice: T,
    cost: f64,
}

/// The first of the cheapest choices, if there are any.
fn cheapest<T>(choices: impl IntoIterator<Item = Costed<T>>) -> Option<Costed<T>> {
    choices.into_iter().min_by(|a, b| a.cost.total_cmp(&b.cost))
}

/// The configurations in which `processor` could run `nest`, from the one that is expected to be fastest.
pub fn candidates(nest: &Nest, processor: &Processor) -> Vec<KernelConfig> {
    candidates_with_reason(nest, processor).choice
}

fn candidates_with_reason(nest: &Nest, processor: &Processor) -> Selected<Vec<KernelConfig>> {
    if let Some(cpu) = CpuSelector::of(processor) {
        let Selected { choice: schedule, reason } = cpu.schedule(nest);
        let config = KernelConfig::Cpu { vector_bytes: cpu.vector_bytes, schedule };
        return Selected { choice: vec![config], reason };
    }
    let gpu = GpuSelector::of(processor).expect("a processor is a CPU or a GPU");
    let wide_indices = gpu::needs_wide_indices(nest);
    let Selected { choice: schedules, reason } = gpu.schedules(nest);
    let configs = schedules.into_iter().map(|schedule| KernelConfig::Cuda { wide_indices, schedule });
    Selected { choice: configs.collect(), reason }
}

/// Chooses how `processor` runs `nest`.
pub fn select(nest: &Nest, processor: &Processor) -> KernelConfig {
    candidates(nest, processor).swap_remove(0)
}

/// The kernel that runs `nest` on `device`: the fastest that `tg tune` timed there, if that is still a candidate, and
/// otherwise the first candidate.
pub fn select_kernel(name: String, nest: &Nest, device: &Device) -> Kernel {
    let Selected { choice: mut configs, reason } = candidates_with_reason(nest, &device.processor);
    let candidates = configs.len();
    let timing = device.timing(nest).filter(|timing| configs.contains(&timing.config));
    let config = match timing {
        Some(timing) => timing.config.clone(),
        None => configs.swap_remove(0),
    };
    let mut kernel = Kernel::new(name, nest.clone(), config);
    if timing.is_some_and(|timing| timing.uses_library) {
        let is_tf32 = matches!(device.processor, Processor::Cuda { tf32: true, .. });
        kernel.library = CublasGemm::of(nest, is_tf32);
    }
    tracing::debug!(
        kernel = kernel.name,
        extents = ?nest.loops.iter().map(|nest_loop| nest_loop.extent).collect::<Vec<_>>(),
        candidates,
        tuned = timing.is_some(),
        cublas = kernel.library.is_some(),
        wide_indices = matches!(kernel.config, KernelConfig::Cuda { wide_indices: true, .. }),
        "{}: {reason}",
        kernel.config,
    );
    kernel
}

/// The width of the panels in which `processor` wants a weight of so many columns to be prepacked, however many rows
/// multiply it. Only CPUs prepack.
pub fn prepacked_width(columns: u64, processor: &Processor) -> Option<u64> {
    /// Every register tile's height divides this, so that no tile is charged for a ragged last row.
    const ROWS: u64 = 1680;
    let cpu = CpuSelector::of(processor)?;
    Some(cpu.best_register_tile(ROWS, columns, None).columns)
}
