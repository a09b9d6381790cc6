//! The code generators of tg. This crate is internal: its API may change in any release.
//!
//! The `generators` write a kernel's nest as kernel IR, in the schedule that its configuration names, with the
//! `builder` and the functions in `maths`. `llvm` turns that into an object file or PTX, and `ptxas` turns the PTX into
//! a cubin.

mod builder;
mod codegen_target;
mod generators;
mod llvm;
mod maths;
mod ptxas;

pub use codegen_target::CodegenTarget;
pub use llvm::{CpuTarget, NvptxTarget, llvm_version};
pub use ptxas::version as ptxas_version;

use rayon::prelude::*;
use std::path::{Path, PathBuf};
use tg_ir::ids::KernelId;
use tg_ir::kernel::KernelConfig;
use tg_ir::plan::{Code, CodeImage, Kernel, Plan, ProgramTarget};

/// Kernels are compiled a few at a time: that shares the cost of starting LLVM and `ptxas`, and leaves enough modules
/// to keep several threads busy.
const KERNELS_PER_IMAGE: usize = 4;

/// Why code could not be generated.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    #[error("cannot generate code for compute capability {}.{}, only for 7.0 and later", .0 / 10, .0 % 10)]
    Capability(u32),
    #[error("the plan has no kernel {0}")]
    NoKernel(KernelId),
    #[error("kernel {0} is not configured for the devices that launch it")]
    Mismatch(String),
    #[error("LLVM failed, which is a bug in tg: {0}")]
    Llvm(String),
    #[error("the generated code calls `{0}`, which is a bug in tg")]
    Undefined(String),
    #[error("{} failed: {message}", path.display())]
    Ptxas { path: PathBuf, message: String },
}

/// A readable form of a kernel's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    /// Optimised LLVM IR.
    Llvm,
    /// The CPU's assembly language, or PTX.
    Assembly,
}

/// The kernels that become one LLVM module, and one image of the plan.
struct CodegenUnit {
    target: CodegenTarget,
    kernels: Vec<KernelId>,
}

/// Fills `plan.code`. The result does not depend on the number of threads that compile it.
pub fn generate(plan: &mut Plan) -> Result<(), BackendError> {
    let _span = tracing::info_span!("codegen").entered();
    let units = group_into_units(&kernel_targets(plan)?);
    let ptxas = ptxas::find();
    tracing::debug!(kernels = plan.kernels.len(), modules = units.len(), ?ptxas, "compiling");
    // Every unit is compiled before any error is reported, so that the error is always the first unit's.
    let results: Vec<Result<Code, BackendError>> =
        units.into_par_iter().map(|unit| compile_unit(plan, unit, ptxas.as_deref())).collect();
    plan.code = results.into_iter().collect::<Result<_, _>>()?;
    Ok(())
}

/// The code of one kernel, compiled by itself.
pub fn listing(plan: &Plan, id: KernelId, listing: Listing) -> Result<String, BackendError> {
    let kernel = plan.kernels.get(id.index()).ok_or(BackendError::NoKernel(id))?;
    let target = kernel_targets(plan)?[id.index()];
    target.listing(&[kernel], listing)
}

fn group_into_units(kernel_targets: &[CodegenTarget]) -> Vec<CodegenUnit> {
    let mut units: Vec<CodegenUnit> = Vec::new();
    for (index, &target) in kernel_targets.iter().enumerate() {
        let kernel = KernelId::new(index);
        match units.iter_mut().rfind(|unit| unit.target == target) {
            Some(unit) if unit.kernels.len() < KERNELS_PER_IMAGE => unit.kernels.push(kernel),
            _ => units.push(CodegenUnit { target, kernels: vec![kernel] }),
        }
    }
    units
}

fn compile_unit(plan: &Plan, unit: CodegenUnit, ptxas: Option<&Path>) -> Result<Code, BackendError> {
    let kernels: Vec<&Kernel> = unit.kernels.iter().map(|id| &plan.kernels[id.index()]).collect();
    let mut image = unit.target.compile(&kernels)?;
    if let CodeImage::Cuda { ptx, cubin, .. } = &mut image
        && let CodegenTarget::Cuda(gpu) = unit.target
        && let Some(ptxas) = ptxas
    {
        *cubin = ptxas::assemble(ptxas, ptx, &gpu.architecture())?;
    }
    Ok(Code { kernels: unit.kernels, image })
}

/// For each kernel, the target of the programs that launch it; or, if none does, of the first that could.
fn kernel_targets(plan: &Plan) -> Result<Vec<CodegenTarget>, BackendError> {
    let mut launching_targets = vec![None; plan.kernels.len()];
    for program in &plan.programs {
        for (instruction, _) in program.procedures.iter().flat_map(|procedure| procedure.instruction_counts()) {
            if let Some(kernel) = instruction.kind.kernel() {
                let slot = launching_targets.get_mut(kernel.index()).ok_or(BackendError::NoKernel(kernel))?;
                *slot = Some(program.target);
            }
        }
    }
    let mut targets = Vec::with_capacity(plan.kernels.len());
    for (kernel, launching_target) in plan.kernels.iter().zip(launching_targets) {
        let Some(program_target) = launching_target.or_else(|| first_suitable_target(plan, kernel)) else {
            return Err(BackendError::Mismatch(kernel.name.clone()));
        };
        targets.push(CodegenTarget::of(kernel, program_target)?);
    }
    Ok(targets)
}

fn first_suitable_target(plan: &Plan, kernel: &Kernel) -> Option<ProgramTarget> {
    let is_cpu_kernel = matches!(kernel.config, KernelConfig::Cpu { .. });
    let mut targets = plan.programs.iter().map(|program| program.target);
    targets.find(|target| matches!(target, ProgramTarget::Cpu { .. }) == is_cpu_kernel)
}
