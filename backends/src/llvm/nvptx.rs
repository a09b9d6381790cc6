//! The target for NVIDIA GPUs. A kernel takes its buffers' addresses, and then its TMA descriptors by value.

use super::emitter::{EmitResult, LlvmEmitter, buffer_parameters};
use super::{LlvmTarget, TargetMachineSpec, inline_ptx};
use crate::BackendError;
use crate::builder::{ElementType, Intrinsic, MemorySpace};
use inkwell::AddressSpace;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::module::Linkage;
use inkwell::types::{AnyType, BasicType};
use inkwell::values::{BasicValueEnum, FunctionValue, IntValue};
use tg_ir::kernel::{SWIZZLE_BYTES, WARP_SIZE};
use tg_ir::plan::{Kernel, Launch};

/// The compute capabilities that PTX is written for, newest first. PTX 8.0 knows none later.
const PTX_CAPABILITIES: [u32; 4] = [90, 80, 75, 70];

/// LLVM's calling convention for a kernel.
const PTX_KERNEL_CONVENTION: u32 = 71;

/// The symbol of a block's dynamic shared memory.
const SHARED_MEMORY_SYMBOL: &str = "tg_shared";

/// A swizzle repeats after eight rows, and the hardware counts them from address zero.
const SHARED_MEMORY_ALIGNMENT: u32 = 8 * SWIZZLE_BYTES;

/// The size and the alignment of a `CUtensorMap`.
const TMA_DESCRIPTOR_BYTES: u32 = 128;
const TMA_DESCRIPTOR_ALIGNMENT: u64 = 64;

/// The member mask of an instruction that all lanes of a warp execute.
const FULL_WARP_MASK: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NvptxTarget {
    /// The compute capability of the GPU.
    pub capability: u32,
    /// The one that the PTX names: the newest that the GPU runs.
    ptx_capability: u32,
    /// Whether the PTX uses what only that very architecture has, as WGMMA needs `sm_90a`.
    is_architecture_specific: bool,
}

impl NvptxTarget {
    pub fn new(capability: u32, is_architecture_specific: bool) -> Result<Self, BackendError> {
        match PTX_CAPABILITIES.into_iter().find(|&known| known <= capability) {
            Some(ptx_capability) => Ok(Self { capability, ptx_capability, is_architecture_specific }),
            None => Err(BackendError::Capability(capability)),
        }
    }

    /// The name of the GPU's own architecture, for `ptxas`.
    pub fn architecture(self) -> String {
        self.architecture_name(self.capability)
    }

    fn architecture_name(self, capability: u32) -> String {
        let suffix = if self.is_architecture_specific { "a" } else { "" };
        format!("sm_{capability}{suffix}")
    }
}

impl LlvmTarget for NvptxTarget {
    fn machine_spec(&self) -> TargetMachineSpec {
        TargetMachineSpec {
            triple: "nvptx64-nvidia-cuda".into(),
            processor: self.architecture_name(self.ptx_capability),
            features: "+ptx80".into(),
        }
    }

    fn address_space(&self, space: MemorySpace) -> AddressSpace {
        AddressSpace::from(match space {
            MemorySpace::Local => 0u16,
            MemorySpace::Global => 1,
            MemorySpace::Scratch => 3,
        })
    }

    fn declare_kernel<'c>(&self, emitter: &LlvmEmitter<'_, 'c>, kernel: &Kernel) -> EmitResult<FunctionValue<'c>> {
        let mut parameters = buffer_parameters(kernel);
        let buffer_count = parameters.len();
        let descriptor_count = kernel.tma_descriptors.len() * kernel.nest.copies as usize;
        parameters.resize(buffer_count + descriptor_count, ElementType::Pointer(MemorySpace::Local));
        let function = emitter.add_void_function(&kernel.name, &parameters, Linkage::External);
        for parameter in buffer_count..parameters.len() {
            mark_as_tma_descriptor(emitter, function, AttributeLoc::Param(parameter as u32));
        }
        function.set_call_conventions(PTX_KERNEL_CONVENTION);
        if let Launch::Cuda { block: [threads, ..], .. } = kernel.launch {
            emitter.add_string_attribute(function, "nvvm.reqntid", &threads.to_string());
        }
        Ok(function)
    }

    fn emit_intrinsic<'c>(
        &self,
        emitter: &LlvmEmitter<'_, 'c>,
        intrinsic: Intrinsic,
        operands: &[BasicValueEnum<'c>],
    ) -> EmitResult<Option<BasicValueEnum<'c>>> {
        let result = match intrinsic {
            Intrinsic::ScratchBase => shared_memory_base(emitter),
            Intrinsic::TaskIndex => emit_block_index(emitter)?,
            Intrinsic::ThreadIndex => read_special_register(emitter, "tid.x")?.into(),
            Intrinsic::WarpIndex => emit_warp_index(emitter)?,
            Intrinsic::CopyIndex => read_special_register(emitter, "ctaid.z")?.into(),
            Intrinsic::ElectOne => emit_elect_one(emitter)?,
            Intrinsic::TmaDescriptor(index) => tma_descriptor_parameter(emitter, index),
            Intrinsic::SharedAddress => {
                let pointer = operands[0].into_pointer_value();
                emitter.builder.build_ptr_to_int(pointer, emitter.context.i32_type(), "")?.into()
            }
            Intrinsic::ApproxExp2 => {
                emitter.intrinsic_value("nvvm.ex2.approx.ftz", &[operands[0].get_type()], operands)?
            }
            Intrinsic::ShuffleXor(lane_mask) => emit_shuffle(emitter, "bfly", operands[0], lane_mask)?,
            Intrinsic::Ldmatrix { transposed } => {
                let name = format!("nvvm.ldmatrix.sync.aligned.m8n8.x4{}.b16", if transposed { ".trans" } else { "" });
                emitter.struct_to_vector(emitter.intrinsic_value(&name, &[operands[0].get_type()], operands)?)?
            }
            Intrinsic::Mma(element) => emit_mma(emitter, element, operands)?,
            Intrinsic::Wgmma(batch) => inline_ptx::emit_wgmma(emitter, batch, operands)?,
            Intrinsic::Barrier => {
                emitter.call_intrinsic("nvvm.barrier.cta.sync.aligned.all", &[], &[emitter.const_i32(0)])?;
                return Ok(None);
            }
            _ => {
                inline_ptx::emit_async_instruction(emitter, intrinsic, operands)?;
                return Ok(None);
            }
        };
        Ok(Some(result))
    }
}

/// A descriptor is passed by value as a `__grid_constant__`, so TMA reads it from the parameters' own memory.
fn mark_as_tma_descriptor<'c>(emitter: &LlvmEmitter<'_, 'c>, function: FunctionValue<'c>, parameter: AttributeLoc) {
    let context = emitter.context;
    let descriptor_type = context.i8_type().array_type(TMA_DESCRIPTOR_BYTES).as_any_type_enum();
    let by_value = context.create_type_attribute(Attribute::get_named_enum_kind_id("byval"), descriptor_type);
    function.add_attribute(parameter, by_value);
    function.add_attribute(parameter, emitter.enum_attribute("align", TMA_DESCRIPTOR_ALIGNMENT));
    function.add_attribute(parameter, context.create_string_attribute("nvvm.grid_constant", ""));
}

/// The descriptors are the only parameters that are not in global memory.
fn tma_descriptor_parameter<'c>(emitter: &LlvmEmitter<'_, 'c>, index: usize) -> BasicValueEnum<'c> {
    let descriptor_type = emitter.scalar_type(ElementType::Pointer(MemorySpace::Local));
    let parameters = emitter.current_function().get_params();
    let mut descriptors = parameters.into_iter().filter(|parameter| parameter.get_type() == descriptor_type);
    descriptors.nth(index).expect("each TMA descriptor is a parameter")
}

fn shared_memory_base<'c>(emitter: &LlvmEmitter<'_, 'c>) -> BasicValueEnum<'c> {
    let shared = emitter.module.get_global(SHARED_MEMORY_SYMBOL).unwrap_or_else(|| {
        let unsized_bytes = emitter.scalar_type(ElementType::I8).array_type(0);
        let space = emitter.target.address_space(MemorySpace::Scratch);
        emitter.module.add_global(unsized_bytes, Some(space), SHARED_MEMORY_SYMBOL)
    });
    shared.set_alignment(SHARED_MEMORY_ALIGNMENT);
    shared.as_pointer_value().into()
}

fn read_special_register<'c>(emitter: &LlvmEmitter<'_, 'c>, name: &str) -> EmitResult<IntValue<'c>> {
    Ok(emitter.intrinsic_value(&format!("nvvm.read.ptx.sreg.{name}"), &[], &[])?.into_int_value())
}

/// Blocks are numbered along x, and spill into y where x has too few.
fn emit_block_index<'c>(emitter: &LlvmEmitter<'_, 'c>) -> EmitResult<BasicValueEnum<'c>> {
    let builder = &emitter.builder;
    let read = |name| builder.build_int_z_extend(read_special_register(emitter, name)?, emitter.context.i64_type(), "");
    let row_start = builder.build_int_mul(read("ctaid.y")?, read("nctaid.x")?, "")?;
    Ok(builder.build_int_add(row_start, read("ctaid.x")?, "")?.into())
}

/// Taking the index from lane 0 tells the assembler that it is the same in all lanes.
fn emit_warp_index<'c>(emitter: &LlvmEmitter<'_, 'c>) -> EmitResult<BasicValueEnum<'c>> {
    let thread = read_special_register(emitter, "tid.x")?;
    let warp = emitter.builder.build_int_unsigned_div(thread, emitter.const_i32(WARP_SIZE).into_int_value(), "")?;
    emit_shuffle(emitter, "idx", warp.into(), 0)
}

/// `shfl.sync` over a whole warp. `lane_operand` is the source lane or the lane mask, as `mode` takes it.
fn emit_shuffle<'c>(
    emitter: &LlvmEmitter<'_, 'c>,
    mode: &str,
    word: BasicValueEnum<'c>,
    lane_operand: u32,
) -> EmitResult<BasicValueEnum<'c>> {
    let last_lane = emitter.const_i32(WARP_SIZE - 1);
    let arguments = [emitter.const_i32(FULL_WARP_MASK), word, emitter.const_i32(lane_operand), last_lane];
    emitter.intrinsic_value(&format!("nvvm.shfl.sync.{mode}.i32"), &[], &arguments)
}

fn emit_elect_one<'c>(emitter: &LlvmEmitter<'_, 'c>) -> EmitResult<BasicValueEnum<'c>> {
    let lane_and_flag = emitter.intrinsic_value("nvvm.elect.sync", &[], &[emitter.const_i32(FULL_WARP_MASK)])?;
    let is_elected = emitter.builder.build_extract_value(lane_and_flag.into_struct_value(), 1, "")?;
    Ok(emitter.builder.build_int_z_extend(is_elected.into_int_value(), emitter.context.i32_type(), "")?.into())
}

/// LLVM's MMA intrinsics take each register of the fragments of A, B and C as an argument of its own.
fn emit_mma<'c>(
    emitter: &LlvmEmitter<'_, 'c>,
    element: ElementType,
    fragments: &[BasicValueEnum<'c>],
) -> EmitResult<BasicValueEnum<'c>> {
    let (name, operand_register) = match element {
        ElementType::F16 => ("nvvm.mma.m16n8k16.row.col.f32.f32", ElementType::F16.vector(2)),
        ElementType::Bf16 => ("nvvm.mma.m16n8k16.row.col.bf16", ElementType::I32.scalar()),
        _ => ("nvvm.mma.m16n8k8.row.col.tf32", ElementType::I32.scalar()),
    };
    let register_types = [operand_register, operand_register, ElementType::F32.scalar()];
    let mut arguments = Vec::new();
    for (&fragment, register_type) in fragments.iter().zip(register_types) {
        for lane in 0..fragment.into_vector_value().get_type().get_size() {
            let register = emitter.extract_lane(fragment, lane)?;
            arguments.push(emitter.builder.build_bit_cast(register, emitter.value_type(register_type), "")?);
        }
    }
    emitter.struct_to_vector(emitter.intrinsic_value(name, &[], &arguments)?)
}
