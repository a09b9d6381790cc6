//! Turns kernel IR into machine code or PTX. All use of LLVM is in this folder.

mod assembly;
mod cpu;
mod emitter;
mod nvptx;

pub use cpu::Cpu;
pub use nvptx::Nvptx;

use crate::BackendError;
use crate::builder::{Function, Space, Special};
use emitter::Emitter;
use inkwell::builder::BuilderError;
use inkwell::context::Context;
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::support::LLVMString;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, TargetMachine, TargetTriple};
use inkwell::values::{BasicValueEnum, FunctionValue, VectorValue};
use inkwell::{AddressSpace, OptimizationLevel};
use std::sync::Once;
use tg_ir::plan::Kernel;

/// The generators vectorise and unroll for themselves, so LLVM only tidies up and hoists. That is also several times
/// faster than its standard pipeline, and never turns a loop into a call of `memset`.
const PASSES: &str = "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,reassociate,\
    loop-mssa(loop-rotate,licm),early-cse<memssa>,instcombine<no-verify-fixpoint>,simplifycfg,adce)";

/// What differs between processors.
pub trait Target {
    /// LLVM's triple, processor and features.
    fn machine(&self) -> [String; 3];

    fn address_space(&self, space: Space) -> AddressSpace;

    /// The mask to give LLVM for a load of so many bytes.
    fn load_mask<'c>(
        &self,
        _: &Emitter<'_, 'c>,
        mask: VectorValue<'c>,
        _bytes: u32,
    ) -> Result<VectorValue<'c>, BuilderError> {
        Ok(mask)
    }

    /// Declares the kernel's entry point, and gives the empty function that its code goes in. That function's first
    /// parameters are the buffers.
    fn declare<'c>(&self, emitter: &Emitter<'_, 'c>, kernel: &Kernel) -> Result<FunctionValue<'c>, BuilderError>;

    fn special<'c>(
        &self,
        emitter: &Emitter<'_, 'c>,
        special: Special,
        operands: &[BasicValueEnum<'c>],
    ) -> Result<Option<BasicValueEnum<'c>>, BuilderError>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Llvm,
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
pub fn compile(target: &dyn Target, kernels: &[(&Kernel, Function)], output: Output) -> Result<Vec<u8>, BackendError> {
    let machine = machine(target)?;
    let context = Context::create();
    let module = context.create_module("kernels");
    module.set_triple(&machine.get_triple());
    module.set_data_layout(&machine.get_target_data().get_data_layout());
    for (kernel, function) in kernels {
        let emitted = Emitter::new(target, &context, &module).define(kernel, function);
        emitted.map_err(|error| BackendError::Llvm(format!("{error} in kernel {}", kernel.name)))?;
    }
    module.verify()?;
    module.run_passes(PASSES, &machine, PassBuilderOptions::create())?;
    write(&machine, &module, output)
}

fn write(machine: &TargetMachine, module: &Module, output: Output) -> Result<Vec<u8>, BackendError> {
    let file_type = match output {
        Output::Llvm => return Ok(module.print_to_string().to_bytes().to_vec()),
        Output::Assembly => FileType::Assembly,
        Output::Object => FileType::Object,
    };
    Ok(machine.write_to_memory_buffer(module, file_type)?.as_slice().to_vec())
}

fn machine(target: &dyn Target) -> Result<TargetMachine, BackendError> {
    static INITIALIZED: Once = Once::new();
    INITIALIZED.call_once(|| {
        let config = InitializationConfig::default();
        inkwell::targets::Target::initialize_x86(&config);
        inkwell::targets::Target::initialize_aarch64(&config);
        inkwell::targets::Target::initialize_nvptx(&config);
    });
    let [triple, processor, features] = target.machine();
    let (triple, level) = (TargetTriple::create(&triple), OptimizationLevel::Default);
    inkwell::targets::Target::from_triple(&triple)?
        .create_target_machine(&triple, &processor, &features, level, RelocMode::PIC, CodeModel::Small)
        .ok_or_else(|| BackendError::Llvm(format!("it cannot generate code for {processor}")))
}
