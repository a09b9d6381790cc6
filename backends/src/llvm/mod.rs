//! Turns kernel IR into machine code or PTX. All use of LLVM is in this folder.

mod cpu;
mod emitter;
mod inline_ptx;
mod nvptx;
mod translate;

pub use cpu::CpuTarget;
pub use nvptx::NvptxTarget;

use crate::BackendError;
use crate::builder::{Intrinsic, KernelFunction, MemorySpace};
use emitter::{EmitResult, LlvmEmitter};
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::support::LLVMString;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple};
use inkwell::values::{BasicValueEnum, FunctionValue, VectorValue};
use inkwell::{AddressSpace, OptimizationLevel};
use std::sync::Once;
use tg_ir::plan::Kernel;

/// The generators vectorise and unroll for themselves, so LLVM only tidies up and hoists. That is also several times
/// faster than its standard pipeline, and never turns a loop into a call of `memset`.
const PASS_PIPELINE: &str = "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,reassociate,\
    loop-mssa(loop-rotate,licm),early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,adce)";

/// What LLVM makes a target machine from.
pub struct TargetMachineSpec {
    triple: String,
    processor: String,
    features: String,
}

/// What differs between processors.
pub trait LlvmTarget {
    fn machine_spec(&self) -> TargetMachineSpec;

    fn address_space(&self, space: MemorySpace) -> AddressSpace;

    /// The mask to give LLVM for a masked load of so many bytes.
    fn load_mask<'c>(
        &self,
        _: &LlvmEmitter<'_, 'c>,
        mask: VectorValue<'c>,
        _bytes: u32,
    ) -> EmitResult<VectorValue<'c>> {
        Ok(mask)
    }

    /// Declares the kernel's entry point, and gives the empty function that its code goes in. That function's first
    /// parameters are the buffers.
    fn declare_kernel<'c>(&self, emitter: &LlvmEmitter<'_, 'c>, kernel: &Kernel) -> EmitResult<FunctionValue<'c>>;

    /// Gives the intrinsic's result, if it has one.
    fn emit_intrinsic<'c>(
        &self,
        emitter: &LlvmEmitter<'_, 'c>,
        intrinsic: Intrinsic,
        operands: &[BasicValueEnum<'c>],
    ) -> EmitResult<Option<BasicValueEnum<'c>>>;
}

/// A kernel, and its kernel IR.
pub struct GeneratedKernel<'a> {
    pub kernel: &'a Kernel,
    pub function: KernelFunction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LlvmOutput {
    LlvmIr,
    Assembly,
    Object,
}

impl From<LLVMString> for BackendError {
    fn from(message: LLVMString) -> Self {
        Self::Llvm(message.to_string())
    }
}

/// The version of the LLVM library that is loaded.
pub fn llvm_version() -> String {
    let (major, minor, patch) = inkwell::support::get_llvm_version();
    format!("{major}.{minor}.{patch}")
}

/// Compiles some kernels as one module.
pub fn compile(
    target: &dyn LlvmTarget,
    kernels: &[GeneratedKernel],
    output: LlvmOutput,
) -> Result<Vec<u8>, BackendError> {
    let machine = create_target_machine(target.machine_spec())?;
    let context = Context::create();
    let module = context.create_module("kernels");
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    for GeneratedKernel { kernel, function } in kernels {
        let emitter = LlvmEmitter::new(target, &context, &module);
        translate::define_kernel(&emitter, kernel, function)
            .map_err(|error| BackendError::Llvm(format!("{error} in kernel {}", kernel.name)))?;
    }
    module.verify()?;
    module.run_passes(PASS_PIPELINE, &machine, PassBuilderOptions::create())?;
    write_module(&machine, &module, output)
}

fn write_module(machine: &TargetMachine, module: &Module, output: LlvmOutput) -> Result<Vec<u8>, BackendError> {
    let file_type = match output {
        LlvmOutput::LlvmIr => return Ok(module.print_to_string().to_bytes().to_vec()),
        LlvmOutput::Assembly => FileType::Assembly,
        LlvmOutput::Object => FileType::Object,
    };
    Ok(machine.write_to_memory_buffer(module, file_type)?.as_slice().to_vec())
}

fn create_target_machine(spec: TargetMachineSpec) -> Result<TargetMachine, BackendError> {
    static INITIALIZED: Once = Once::new();
    INITIALIZED.call_once(|| {
        let config = InitializationConfig::default();
        Target::initialize_x86(&config);
        Target::initialize_aarch64(&config);
        Target::initialize_nvptx(&config);
    });
    let TargetMachineSpec { triple, processor, features } = spec;
    let triple = TargetTriple::create(&triple);
    let level = OptimizationLevel::Default;
    Target::from_triple(&triple)?
        .create_target_machine(&triple, &processor, &features, level, RelocMode::PIC, CodeModel::Small)
        .ok_or_else(|| BackendError::Llvm(format!("it cannot generate code for {processor}")))
}
