//! Compiles a few kernels into one image for one kind of processor.

use crate::llvm::{self, Cpu, Nvptx, Output, Target};
use crate::{BackendError, Listing, generators};
use object::{Object, ObjectSymbol};
use tg_ir::kernel::{Cores, CudaSchedule, KernelConfig};
use tg_ir::plan::{self, CodeImage, Kernel};

/// What code is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    Cpu(Cpu),
    Cuda(Nvptx),
}

impl Machine {
    /// The machine for a kernel of a program with this target.
    pub fn of(kernel: &Kernel, target: plan::ProgramTarget) -> Result<Self, BackendError> {
        match (&kernel.config, target) {
            (KernelConfig::Cpu { vector_bytes, .. }, plan::ProgramTarget::Cpu { .. }) => {
                Ok(Self::Cpu(Cpu::of(*vector_bytes)))
            }
            (KernelConfig::Cuda { schedule, .. }, plan::ProgramTarget::Cuda { capability }) => {
                let cores = match schedule {
                    CudaSchedule::MultistageGemm(own) => own.cores,
                    CudaSchedule::FlashAttention(own) => own.cores,
                    _ => Cores::Simt,
                };
                Nvptx::new(capability, cores == Cores::Wgmma).map(Self::Cuda)
            }
            _ => Err(BackendError::Mismatch(kernel.name.clone())),
        }
    }

    /// An image with no cubin.
    pub fn compile(self, kernels: &[&Kernel]) -> Result<CodeImage, BackendError> {
        Ok(match self {
            Self::Cpu(cpu) => {
                let object = self.translate(kernels, Output::Object)?;
                check_self_contained(&object)?;
                let features = cpu.features().iter().map(|&feature| feature.into()).collect();
                CodeImage::Cpu { architecture: cpu.architecture().into(), features, object }
            }
            Self::Cuda(gpu) => CodeImage::Cuda {
                capability: gpu.capability,
                ptx: self.listing(kernels, Listing::Assembly)?,
                cubin: None,
            },
        })
    }

    pub fn listing(self, kernels: &[&Kernel], listing: Listing) -> Result<String, BackendError> {
        let output = if listing == Listing::Llvm { Output::Llvm } else { Output::Assembly };
        Ok(String::from_utf8_lossy(&self.translate(kernels, output)?).into_owned())
    }

    fn translate(self, kernels: &[&Kernel], output: Output) -> Result<Vec<u8>, BackendError> {
        let target: &dyn Target = match &self {
            Self::Cpu(cpu) => cpu,
            Self::Cuda(gpu) => gpu,
        };
        let is_ampere = matches!(self, Self::Cuda(gpu) if gpu.capability >= 80);
        let generate = |&kernel| -> (&Kernel, _) { (kernel, generators::generate(kernel, is_ampere)) };
        llvm::compile(target, &kernels.iter().map(generate).collect::<Vec<_>>(), output)
    }
}

/// LLVM calls a library for what a processor has no instruction for, and the runtime links none.
fn check_self_contained(object: &[u8]) -> Result<(), BackendError> {
    let file =
        object::File::parse(object).map_err(|error| BackendError::Llvm(format!("its object is bad: {error}")))?;
    match file.symbols().find(ObjectSymbol::is_undefined) {
        Some(symbol) => Err(BackendError::Undefined(symbol.name().unwrap_or("?").into())),
        None => Ok(()),
    }
}
