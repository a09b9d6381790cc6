//! The target for NVIDIA GPUs.

use super::{Emitter, Target, assembly};
use crate::BackendError;
use crate::builder::{Element, Space, Special};
use inkwell::AddressSpace;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::builder::BuilderError;
use inkwell::module::Linkage;
use inkwell::types::{AnyType, BasicType};
use inkwell::values::{BasicValueEnum, FunctionValue};
use tg_ir::kernel::{SWIZZLE_BYTES, WARP_SIZE};
use tg_ir::plan::{Kernel, Launch};

/// LLVM's calling convention for a kernel.
const PTX_KERNEL: u32 = 71;

/// The symbol of a block's dynamic shared memory.
const SHARED: &str = "tg_shared";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Nvptx {
    /// The compute capability of the GPU.
    pub capability: u32,
    /// The one that the PTX names: the newest that the GPU runs and PTX 8.0 knows.
    portable: u32,
    /// Whether the PTX uses what only that very architecture has.
    is_specific: bool,
}

impl Nvptx {
    pub fn new(capability: u32, is_specific: bool) -> Result<Self, BackendError> {
        let portable = [90, 80, 75, 70].into_iter().find(|&known| known <= capability);
        Ok(Self { capability, portable: portable.ok_or(BackendError::Capability(capability))?, is_specific })
    }

    /// The name of the GPU's own architecture, for `ptxas`.
    pub fn architecture(self) -> String {
        format!("sm_{}{}", self.capability, if self.is_specific { "a" } else { "" })
    }
}

impl Target for Nvptx {
    fn machine(&self) -> [String; 3] {
        ["nvptx64-nvidia-cuda".into(), Self { capability: self.portable, ..*self }.architecture(), "+ptx80".into()]
    }

    fn address_space(&self, space: Space) -> AddressSpace {
        AddressSpace::from(match space {
            Space::Local => 0u16,
            Space::Global => 1,
            Space::Scratch => 3,
        })
    }

    fn declare<'c>(&self, emitter: &Emitter<'_, 'c>, kernel: &Kernel) -> Result<FunctionValue<'c>, BuilderError> {
        let mut parameters = Emitter::buffer_parameters(kernel);
        let first_map = parameters.len();
        parameters.resize(
            first_map + kernel.tma_descriptors.len() * kernel.nest.copies as usize,
            Element::Pointer(Space::Local),
        );
        let function = emitter.procedure(&kernel.name, &parameters, Linkage::External);
        // A tensor map is passed by value, and stays in the parameters' own memory.
        let (context, map) = (emitter.context, emitter.context.i8_type().array_type(128).as_any_type_enum());
        for number in first_map..parameters.len() {
            let by_value = context.create_type_attribute(Attribute::get_named_enum_kind_id("byval"), map);
            for attribute in
                [by_value, emitter.attribute("align", 64), context.create_string_attribute("nvvm.grid_constant", "")]
            {
                function.add_attribute(AttributeLoc::Param(number as u32), attribute);
            }
        }
        function.set_call_conventions(PTX_KERNEL);
        if let Launch::Cuda { block: [threads, ..], .. } = kernel.launch {
            emitter.annotate(function, "nvvm.reqntid", &threads.to_string());
        }
        Ok(function)
    }

    fn special<'c>(
        &self,
        emitter: &Emitter<'_, 'c>,
        special: Special,
        operands: &[BasicValueEnum<'c>],
    ) -> Result<Option<BasicValueEnum<'c>>, BuilderError> {
        let builder = &emitter.builder;
        let register = |name: &str| emitter.call(&format!("nvvm.read.ptx.sreg.{name}"), &[], &[]);
        // The matrix instructions give their four registers as a struct.
        let four = |registers: BasicValueEnum<'c>| -> Result<BasicValueEnum<'c>, BuilderError> {
            let fields = (0..4).map(|field| builder.build_extract_value(registers.into_struct_value(), field, ""));
            Ok(emitter.vector(&fields.collect::<Result<Vec<_>, _>>()?)?.into())
        };
        Ok(Some(match special {
            Special::Scratch => {
                let shared = emitter.module.get_global(SHARED).unwrap_or_else(|| {
                    let bytes = emitter.element(Element::I8).array_type(0);
                    emitter.module.add_global(bytes, Some(self.address_space(Space::Scratch)), SHARED)
                });
                // A swizzle repeats after eight lines, and counts them from address zero.
                shared.set_alignment(8 * SWIZZLE_BYTES);
                shared.as_pointer_value().into()
            }
            Special::Task => {
                let wide =
                    |name| builder.build_int_z_extend(register(name)?.into_int_value(), emitter.context.i64_type(), "");
                let above = builder.build_int_mul(wide("ctaid.y")?, wide("nctaid.x")?, "")?;
                builder.build_int_add(above, wide("ctaid.x")?, "")?.into()
            }
            Special::Thread => register("tid.x")?,
            Special::Elect => {
                let both = emitter.call("nvvm.elect.sync", &[], &[emitter.i32(u32::MAX)])?.into_struct_value();
                builder
                    .build_int_z_extend(
                        builder.build_extract_value(both, 1, "")?.into_int_value(),
                        emitter.context.i32_type(),
                        "",
                    )?
                    .into()
            }
            Special::Copy => register("ctaid.z")?,
            Special::Warp => {
                let own = builder.build_int_unsigned_div(
                    register("tid.x")?.into_int_value(),
                    emitter.i32(WARP_SIZE).into_int_value(),
                    "",
                )?;
                let [everyone, first, last] = [u32::MAX, 0, WARP_SIZE - 1].map(|number| emitter.i32(number));
                emitter.call("nvvm.shfl.sync.idx.i32", &[], &[everyone, own.into(), first, last])?
            }
            Special::TensorMap(number) => {
                let mut maps = emitter
                    .function()
                    .get_params()
                    .into_iter()
                    .filter(|it| it.get_type() == emitter.element(Element::Pointer(Space::Local)));
                maps.nth(number).expect("each tensor map is a parameter")
            }
            Special::Address => {
                builder.build_ptr_to_int(operands[0].into_pointer_value(), emitter.context.i32_type(), "")?.into()
            }
            Special::Exp2 => emitter.call("nvvm.ex2.approx.ftz", &[operands[0].get_type()], operands)?,
            Special::MultiplyInGroups(groups) => assembly::multiply_in_groups(emitter, groups, operands)?,
            Special::Barrier => {
                emitter.intrinsic("nvvm.barrier.cta.sync.aligned.all", &[], &[emitter.i32(0)])?;
                return Ok(None);
            }
            Special::Exchange(distance) => {
                let [everyone, distance, last] = [u32::MAX, distance, WARP_SIZE - 1].map(|number| emitter.i32(number));
                emitter.call("nvvm.shfl.sync.bfly.i32", &[], &[everyone, operands[0], distance, last])?
            }
            Special::LoadMatrices { transposed } => {
                let name = format!("nvvm.ldmatrix.sync.aligned.m8n8.x4{}.b16", if transposed { ".trans" } else { "" });
                four(emitter.call(&name, &[operands[0].get_type()], operands)?)?
            }
            Special::MultiplyMatrices(element) => {
                let (depth, suffix, pair) = match element {
                    Element::F16 => (16, "f32.f32", Element::F16.lanes(2)),
                    Element::Bf16 => (16, "bf16", Element::I32.lanes(1)),
                    _ => (8, "tf32", Element::I32.lanes(1)),
                };
                let mut arguments = Vec::new();
                for (fragment, registers, ty) in [(0, 4, pair), (1, 2, pair), (2, 4, Element::F32.lanes(1))] {
                    for lane in 0..registers {
                        arguments.push(builder.build_bit_cast(
                            emitter.lane(operands[fragment], lane)?,
                            emitter.ty(ty),
                            "",
                        )?);
                    }
                }
                four(emitter.call(&format!("nvvm.mma.m16n8k{depth}.row.col.{suffix}"), &[], &arguments)?)?
            }
            _ => return assembly::perform(emitter, special, operands).map(|()| None),
        }))
    }
}
