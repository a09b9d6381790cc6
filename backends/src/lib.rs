//! The code generators of tg. This crate is internal: its API may change in any release.
//!
//! A kernel passes through three stages. The `generators` write its nest as kernel IR, in the schedule that its
//! configuration names, with the `builder` and the functions in `maths`. `llvm` turns that into an object or PTX, and
//! `ptxas` the PTX into a cubin.

mod builder;
mod generators;
mod llvm;
mod machine;
mod maths;
mod ptxas;

pub use llvm::{Cpu, Nvptx, llvm_version};
pub use machine::Machine;
pub use ptxas::version as ptxas_version;

use rayon::prelude::*;
use std::path::PathBuf;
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

/// Fills `plan.code`. The result does not depend on the number of threads that compile it.
pub fn generate(plan: &mut Plan) -> Result<(), BackendError> {
    let mut groups: Vec<(Machine, Vec<KernelId>)> = Vec::new();
    for (number, machine) in machines(plan)?.into_iter().enumerate() {
        match groups.iter_mut().rfind(|group| group.0 == machine) {
            Some((_, kernels)) if kernels.len() < KERNELS_PER_IMAGE => kernels.push(KernelId::new(number)),
            _ => groups.push((machine, vec![KernelId::new(number)])),
        }
    }
    let assembler = ptxas::find();
    let compile = |(machine, ids): (Machine, Vec<KernelId>)| {
        let kernels: Vec<&Kernel> = ids.iter().map(|id| &plan.kernels[id.index()]).collect();
        let mut image = machine.compile(&kernels)?;
        if let (CodeImage::Cuda { ptx, cubin, .. }, Machine::Cuda(gpu), Some(assembler)) =
            (&mut image, machine, &assembler)
        {
            *cubin = ptxas::assemble(assembler, ptx, &gpu.architecture())?;
        }
        Ok(Code { kernels: ids, image })
    };
    let compiled: Vec<Result<Code, BackendError>> = groups.into_par_iter().map(compile).collect();
    plan.code = compiled.into_iter().collect::<Result<_, _>>()?;
    Ok(())
}

/// The code of one kernel, compiled by itself.
pub fn listing(plan: &Plan, id: KernelId, listing: Listing) -> Result<String, BackendError> {
    let kernel = plan.kernels.get(id.index()).ok_or(BackendError::NoKernel(id))?;
    machines(plan)?[id.index()].listing(&[kernel], listing)
}

/// For each kernel, the machine of the programs that launch it; or, if none does, of the first that could.
fn machines(plan: &Plan) -> Result<Vec<Machine>, BackendError> {
    let mut launchers = vec![None; plan.kernels.len()];
    for program in &plan.programs {
        for (instruction, _) in program.procedures.iter().flat_map(|procedure| procedure.counted()) {
            if let Some(kernel) = instruction.kind.kernel() {
                *launchers.get_mut(kernel.index()).ok_or(BackendError::NoKernel(kernel))? = Some(program.target);
            }
        }
    }
    let machine = |(kernel, launcher): (&Kernel, Option<_>)| {
        let mut targets = plan.programs.iter().map(|program| program.target);
        let is_cpu = matches!(kernel.config, KernelConfig::Cpu { .. });
        let target = launcher.or_else(|| targets.find(|target| matches!(target, ProgramTarget::Cpu { .. }) == is_cpu));
        Machine::of(kernel, target.ok_or_else(|| BackendError::Mismatch(kernel.name.clone()))?)
    };
    plan.kernels.iter().zip(launchers).map(machine).collect()
}
