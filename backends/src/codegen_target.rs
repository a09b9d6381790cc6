//! Compiles a few kernels into one image for one kind of processor.

use crate::llvm::{self, CpuTarget, GeneratedKernel, LlvmOutput, LlvmTarget, NvptxTarget};
use crate::{BackendError, Listing, generators};
use object::{Object, ObjectSymbol};
use tg_ir::kernel::{Cores, CudaSchedule, KernelConfig};
use tg_ir::plan::{CodeImage, Kernel, ProgramTarget};

const AMPERE_CAPABILITY: u32 = 80;

/// What code is generated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodegenTarget {
    Cpu(CpuTarget),
    Cuda(NvptxTarget),
}

impl CodegenTarget {
    /// The target for a kernel that a program launches.
    pub fn of(kernel: &Kernel, program_target: ProgramTarget) -> Result<Self, BackendError> {
        match (&kernel.config, program_target) {
            (KernelConfig::Cpu { vector_bytes, .. }, ProgramTarget::Cpu { .. }) => {
                Ok(Self::Cpu(CpuTarget::of(*vector_bytes)))
            }
            (KernelConfig::Cuda { schedule, .. }, ProgramTarget::Cuda { capability }) => {
                Ok(Self::Cuda(NvptxTarget::new(capability, uses_wgmma(schedule))?))
            }
            _ => Err(BackendError::Mismatch(kernel.name.clone())),
        }
    }

    /// An image with no cubin.
    pub fn compile(self, kernels: &[&Kernel]) -> Result<CodeImage, BackendError> {
        match self {
            Self::Cpu(cpu) => {
                let object = self.emit(kernels, LlvmOutput::Object)?;
                check_no_undefined_symbols(&object)?;
                let features = cpu.features().iter().map(|&feature| feature.into()).collect();
                Ok(CodeImage::Cpu { architecture: cpu.architecture().into(), features, object })
            }
            Self::Cuda(gpu) => {
                let ptx = self.listing(kernels, Listing::Assembly)?;
                Ok(CodeImage::Cuda { capability: gpu.capability, ptx, cubin: None })
            }
        }
    }

    pub fn listing(self, kernels: &[&Kernel], listing: Listing) -> Result<String, BackendError> {
        let output = match listing {
            Listing::Llvm => LlvmOutput::LlvmIr,
            Listing::Assembly => LlvmOutput::Assembly,
        };
        Ok(String::from_utf8_lossy(&self.emit(kernels, output)?).into_owned())
    }

    fn emit(self, kernels: &[&Kernel], output: LlvmOutput) -> Result<Vec<u8>, BackendError> {
        let is_ampere_or_later = matches!(self, Self::Cuda(gpu) if gpu.capability >= AMPERE_CAPABILITY);
        let mut generated = Vec::new();
        for &kernel in kernels {
            let function = generators::generate(kernel, is_ampere_or_later);
            let instructions = function.instructions.len();
            tracing::debug!(kernel = %kernel.name, config = %kernel.config, instructions, "generated kernel IR");
            generated.push(GeneratedKernel { kernel, function });
        }
        let target: &dyn LlvmTarget = match &self {
            Self::Cpu(cpu) => cpu,
            Self::Cuda(gpu) => gpu,
        };
        llvm::compile(target, &generated, output)
    }
}

fn uses_wgmma(schedule: &CudaSchedule) -> bool {
    match schedule {
        CudaSchedule::MultistageGemm(config) => config.cores == Cores::Wgmma,
        CudaSchedule::FlashAttention(config) => config.cores == Cores::Wgmma,
        _ => false,
    }
}

/// LLVM calls a library for what a processor has no instruction for, and the runtime links none.
fn check_no_undefined_symbols(object: &[u8]) -> Result<(), BackendError> {
    let file =
        object::File::parse(object).map_err(|error| BackendError::Llvm(format!("its object is bad: {error}")))?;
    match file.symbols().find(ObjectSymbol::is_undefined) {
        Some(symbol) => Err(BackendError::Undefined(symbol.name().unwrap_or("?").into())),
        None => Ok(()),
    }
}
