//! The CPU targets.

use super::{Emitter, Target};

use crate::builder::{Element, Space, Special};
use inkwell::attributes::AttributeLoc;
use inkwell::builder::BuilderError;
use inkwell::module::Linkage;
use inkwell::types::BasicType;
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum, FunctionValue, VectorValue};
use inkwell::{AddressSpace, IntPredicate};
use tg_ir::plan::Kernel;

/// An instruction set. Each has a fused multiply-add, which the maths depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    Avx2,
    Avx512,
    Neon,
}

impl Cpu {
    /// The instruction set whose registers have `vector_bytes`.
    pub fn of(vector_bytes: u32) -> Self {
        match vector_bytes {
            64.. => Self::Avx512,
            32.. => Self::Avx2,
            _ => Self::Neon,
        }
    }

    /// As in `std::env::consts::ARCH`.
    pub fn architecture(self) -> &'static str {
        if self == Self::Neon { "aarch64" } else { "x86_64" }
    }

    /// What the code may use beyond the architecture's base, as Rust's feature detection spells it.
    pub fn features(self) -> &'static [&'static str] {
        const X86: [&str; 8] = ["avx2", "fma", "f16c", "bmi2", "avx512f", "avx512vl", "avx512bw", "avx512dq"];
        match self {
            Self::Avx2 => &X86[..4],
            Self::Avx512 => &X86,
            Self::Neon => &["neon"],
        }
    }
}

impl Target for Cpu {
    fn machine(&self) -> [String; 3] {
        let features: Vec<String> = self.features().iter().map(|feature| format!("+{feature}")).collect();
        // Without `fast-gather`, LLVM expands a masked gather for AVX2 into a branch for each lane.
        let (processor, tuning) = if *self == Self::Neon { ("generic", "") } else { ("x86-64", ",+fast-gather") };
        [format!("{}-unknown-linux-gnu", self.architecture()), processor.into(), features.join(",") + tuning]
    }

    fn address_space(&self, _: Space) -> AddressSpace {
        AddressSpace::default()
    }

    /// LLVM 22 splits a load that is wider than AVX2's registers. If it then finds that the mask of one half is all false,
    /// it may load that half with no mask, or abort. A fence, which costs no instruction, keeps it from looking.
    fn load_mask<'c>(
        &self,
        emitter: &Emitter<'_, 'c>,
        mask: VectorValue<'c>,
        bytes: u32,
    ) -> Result<VectorValue<'c>, BuilderError> {
        if *self != Self::Avx2 || bytes <= 32 || mask.is_const() {
            return Ok(mask);
        }
        let (builder, context, lanes) = (&emitter.builder, emitter.context, mask.get_type().get_size());
        let (words, floats) = (context.i32_type().vec_type(lanes), context.f32_type().vec_type(lanes));
        let bits = builder.build_bit_cast(builder.build_int_s_extend(mask, words, "")?, floats, "")?;
        let fenced =
            emitter.intrinsic("arithmetic.fence", &[floats.into()], &[bits])?.try_as_basic_value().unwrap_basic();
        let signs = builder.build_bit_cast(fenced, words, "")?.into_vector_value();
        builder.build_int_compare(IntPredicate::SLT, signs, words.const_zero(), "")
    }

    /// The entry point only unpacks the buffers, because LLVM can be told of parameters that they do not overlap.
    fn declare<'c>(&self, emitter: &Emitter<'_, 'c>, kernel: &Kernel) -> Result<FunctionValue<'c>, BuilderError> {
        let (pointer, buffers) = (Element::Pointer(Space::Global), Emitter::buffer_parameters(kernel));
        let entry = emitter.procedure(&kernel.name, &[pointer, pointer, Element::I64], Linkage::External);
        let parameters = [&buffers[..], &[pointer, Element::I64]].concat();
        let body = emitter.procedure(&format!("{}.body", kernel.name), &parameters, Linkage::Internal);
        body.add_attribute(AttributeLoc::Param(buffers.len() as u32), emitter.attribute("noalias", 0));
        emitter.annotate(body, "tune-cpu", "generic");
        emitter.annotate(body, "probe-stack", "inline-asm");

        emitter.builder.position_at_end(emitter.context.append_basic_block(entry, ""));
        let given = entry.get_params();
        let mut arguments: Vec<BasicMetadataValueEnum> = Vec::new();
        for number in 0..buffers.len() as u32 {
            let slot = emitter.offset(pointer, given[0], emitter.i32(number)).into_pointer_value();
            arguments.push(emitter.builder.build_load(emitter.element(pointer), slot, "")?.into());
        }
        arguments.extend(given[1..].iter().map(|&argument| BasicMetadataValueEnum::from(argument)));
        emitter.builder.build_call(body, &arguments, "")?;
        emitter.builder.build_return(None)?;
        Ok(body)
    }

    fn special<'c>(
        &self,
        emitter: &Emitter<'_, 'c>,
        special: Special,
        operands: &[BasicValueEnum<'c>],
    ) -> Result<Option<BasicValueEnum<'c>>, BuilderError> {
        let from_last = |place| emitter.function().get_params().into_iter().nth_back(place);
        match special {
            Special::Scratch => Ok(from_last(1)),
            Special::Task => Ok(from_last(0)),
            Special::Opaque => {
                let ty = operands[0].get_type().fn_type(&[operands[0].get_type().into()], false);
                let nothing =
                    emitter.context.create_inline_asm(ty, String::new(), "=r,0".into(), false, false, None, false);
                let call = emitter.builder.build_indirect_call(ty, nothing, &[operands[0].into()], "")?;
                call.add_attribute(AttributeLoc::Function, emitter.attribute("memory", 0));
                Ok(call.try_as_basic_value().basic())
            }
            Special::Prefetch { near } => {
                let [read, level, data] = [0, 2 + u32::from(near), 1].map(|number| emitter.i32(number));
                emitter.intrinsic("prefetch", &[operands[0].get_type()], &[operands[0], read, level, data])?;
                Ok(None)
            }
            _ => unreachable!("no CPU schedule uses {special:?}"),
        }
    }
}
