//! The CPU targets. A kernel's entry point takes an array of the buffers' addresses, its scratch, and its task's index.

use super::emitter::{EmitResult, LlvmEmitter, buffer_parameters};
use super::{LlvmTarget, TargetMachineSpec};
use crate::builder::{ElementType, Intrinsic, MemorySpace};
use inkwell::attributes::AttributeLoc;
use inkwell::module::Linkage;
use inkwell::types::BasicType;
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum, FunctionValue, VectorValue};
use inkwell::{AddressSpace, IntPredicate};
use tg_ir::plan::Kernel;

const AVX2_VECTOR_BYTES: u32 = 32;
const AVX512_VECTOR_BYTES: u32 = 64;

/// An instruction set. Each has a fused multiply-add, which the maths depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuTarget {
    Avx2,
    Avx512,
    Neon,
}

impl CpuTarget {
    /// The instruction set whose registers have `vector_bytes`.
    pub fn of(vector_bytes: u32) -> Self {
        match vector_bytes {
            AVX512_VECTOR_BYTES.. => Self::Avx512,
            AVX2_VECTOR_BYTES.. => Self::Avx2,
            _ => Self::Neon,
        }
    }

    /// As in `std::env::consts::ARCH`.
    pub fn architecture(self) -> &'static str {
        match self {
            Self::Avx2 | Self::Avx512 => "x86_64",
            Self::Neon => "aarch64",
        }
    }

    /// What the code may use beyond the architecture's base, as Rust's feature detection spells it.
    pub fn features(self) -> &'static [&'static str] {
        match self {
            Self::Avx2 => &["avx2", "fma", "f16c", "bmi2"],
            Self::Avx512 => &["avx2", "fma", "f16c", "bmi2", "avx512f", "avx512vl", "avx512bw", "avx512dq"],
            Self::Neon => &["neon"],
        }
    }
}

impl LlvmTarget for CpuTarget {
    fn machine_spec(&self) -> TargetMachineSpec {
        let mut features: Vec<String> = self.features().iter().map(|feature| format!("+{feature}")).collect();
        let mut processor = "generic";
        if *self != Self::Neon {
            processor = "x86-64";
            // Without this, LLVM expands a masked gather for AVX2 into a branch for each lane.
            features.push("+fast-gather".into());
        }
        TargetMachineSpec {
            triple: format!("{}-unknown-linux-gnu", self.architecture()),
            processor: processor.into(),
            features: features.join(","),
        }
    }

    fn address_space(&self, _: MemorySpace) -> AddressSpace {
        AddressSpace::default()
    }

    /// LLVM 22 splits a load that is wider than AVX2's registers. If it then finds that the mask of one half is all
    /// false, it may load that half with no mask, or abort. A fence, which costs no instruction, keeps it from looking.
    fn load_mask<'c>(
        &self,
        emitter: &LlvmEmitter<'_, 'c>,
        mask: VectorValue<'c>,
        bytes: u32,
    ) -> EmitResult<VectorValue<'c>> {
        if *self != Self::Avx2 || bytes <= AVX2_VECTOR_BYTES || mask.is_const() {
            return Ok(mask);
        }
        // The fence takes only floats, so the mask passes through it as their sign bits.
        let builder = &emitter.builder;
        let lanes = mask.get_type().get_size();
        let word_type = emitter.context.i32_type().vec_type(lanes);
        let float_type = emitter.context.f32_type().vec_type(lanes);
        let words = builder.build_int_s_extend(mask, word_type, "")?;
        let floats = builder.build_bit_cast(words, float_type, "")?;
        let fenced = emitter.intrinsic_value("arithmetic.fence", &[float_type.into()], &[floats])?;
        let signs = builder.build_bit_cast(fenced, word_type, "")?.into_vector_value();
        builder.build_int_compare(IntPredicate::SLT, signs, word_type.const_zero(), "")
    }

    /// The entry point only unpacks the buffers and calls the body, because `noalias` can be said only of parameters.
    fn declare_kernel<'c>(&self, emitter: &LlvmEmitter<'_, 'c>, kernel: &Kernel) -> EmitResult<FunctionValue<'c>> {
        let pointer = ElementType::Pointer(MemorySpace::Global);
        let entry = emitter.add_void_function(&kernel.name, &[pointer, pointer, ElementType::I64], Linkage::External);

        let mut body_parameters = buffer_parameters(kernel);
        let buffer_count = body_parameters.len() as u32;
        let scratch_parameter = AttributeLoc::Param(buffer_count);
        body_parameters.extend([pointer, ElementType::I64]);
        let body = emitter.add_void_function(&format!("{}.body", kernel.name), &body_parameters, Linkage::Internal);
        body.add_attribute(scratch_parameter, emitter.enum_attribute("noalias", 0));
        emitter.add_string_attribute(body, "tune-cpu", "generic");
        emitter.add_string_attribute(body, "probe-stack", "inline-asm");

        emitter.builder.position_at_end(emitter.context.append_basic_block(entry, ""));
        let [buffer_table, scratch, task_index] = entry.get_params()[..] else {
            unreachable!("the entry point has three parameters")
        };
        let mut arguments: Vec<BasicMetadataValueEnum> = Vec::new();
        for buffer in 0..buffer_count {
            let slot = emitter.pointer_offset(pointer, buffer_table, emitter.const_i32(buffer)).into_pointer_value();
            arguments.push(emitter.builder.build_load(emitter.scalar_type(pointer), slot, "")?.into());
        }
        arguments.push(scratch.into());
        arguments.push(task_index.into());
        emitter.builder.build_call(body, &arguments, "")?;
        emitter.builder.build_return(None)?;
        Ok(body)
    }

    fn emit_intrinsic<'c>(
        &self,
        emitter: &LlvmEmitter<'_, 'c>,
        intrinsic: Intrinsic,
        operands: &[BasicValueEnum<'c>],
    ) -> EmitResult<Option<BasicValueEnum<'c>>> {
        match intrinsic {
            // These are the body's last two parameters.
            Intrinsic::ScratchBase => Ok(emitter.current_function().get_params().into_iter().nth_back(1)),
            Intrinsic::TaskIndex => Ok(emitter.current_function().get_params().pop()),
            Intrinsic::OpaquePointer => Ok(Some(emit_opaque_pointer(emitter, operands[0])?)),
            Intrinsic::Prefetch { into_l1 } => {
                emit_prefetch(emitter, operands[0], into_l1)?;
                Ok(None)
            }
            _ => unreachable!("no CPU schedule uses {intrinsic:?}"),
        }
    }
}

/// Passes a pointer through an empty inline assembly statement that touches no memory.
fn emit_opaque_pointer<'c>(
    emitter: &LlvmEmitter<'_, 'c>,
    pointer: BasicValueEnum<'c>,
) -> EmitResult<BasicValueEnum<'c>> {
    let ty = pointer.get_type().fn_type(&[pointer.get_type().into()], false);
    let identity = emitter.context.create_inline_asm(ty, String::new(), "=r,0".into(), false, false, None, false);
    let call = emitter.builder.build_indirect_call(ty, identity, &[pointer.into()], "")?;
    call.add_attribute(AttributeLoc::Function, emitter.enum_attribute("memory", 0));
    Ok(call.try_as_basic_value().unwrap_basic())
}

fn emit_prefetch<'c>(emitter: &LlvmEmitter<'_, 'c>, address: BasicValueEnum<'c>, into_l1: bool) -> EmitResult<()> {
    let for_reading = emitter.const_i32(0);
    let locality = emitter.const_i32(if into_l1 { 3 } else { 2 });
    let data_cache = emitter.const_i32(1);
    emitter.call_intrinsic("prefetch", &[address.get_type()], &[address, for_reading, locality, data_cache])?;
    Ok(())
}
