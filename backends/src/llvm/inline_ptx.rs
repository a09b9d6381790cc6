//! The asynchronous instructions of Ampere and Hopper as inline PTX: `cp.async`, mbarriers, TMA and WGMMA.
//!
//! LLVM has no intrinsic for `wgmma`, and this way the others are spelt exactly as in the emulator's conformance cases.

use super::emitter::{EmitResult, LlvmEmitter};
use crate::builder::{ElementType, Intrinsic, MemorySpace, WgmmaBatch};
use inkwell::attributes::AttributeLoc;
use inkwell::types::{BasicMetadataTypeEnum, BasicTypeEnum};
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum, CallSiteValue};
use std::ops::Range;

/// A TMA load's operands are its destination, its descriptor and its mbarrier, and then the coordinates.
const FIRST_TMA_COORDINATE: usize = 3;

const MBARRIER_WAIT_LOOP: &str = "{\n\t.reg .pred done;\n\tagain:\n\t\
    mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n\t@!done bra.uni again;\n\t}";

/// One `asm volatile` statement. Its text numbers the outputs first, and then the inputs.
#[derive(Default)]
struct InlinePtx<'c> {
    /// The number of f32 registers that it writes.
    output_count: usize,
    /// How many of the first inputs are the outputs' old values, in the same registers.
    tied_input_count: usize,
    inputs: Vec<BasicValueEnum<'c>>,
}

impl<'c> InlinePtx<'c> {
    /// Adds an input, and gives its placeholder.
    fn add_input(&mut self, input: BasicValueEnum<'c>) -> String {
        self.inputs.push(input);
        format!("${}", self.output_count + self.inputs.len() - 1)
    }

    /// Adds each lane of a vector as an input, and gives the list of their placeholders.
    fn add_vector_input(&mut self, emitter: &LlvmEmitter<'_, 'c>, vector: BasicValueEnum<'c>) -> EmitResult<String> {
        let first = self.output_count + self.inputs.len();
        self.inputs.extend(extract_lanes(emitter, vector)?);
        Ok(placeholder_list(first..self.output_count + self.inputs.len()))
    }

    /// The call's result is a struct of the outputs, if there are any.
    fn emit(self, emitter: &LlvmEmitter<'_, 'c>, text: String) -> EmitResult<CallSiteValue<'c>> {
        let context = emitter.context;
        let shared_pointer = emitter.scalar_type(ElementType::Pointer(MemorySpace::Scratch));
        let mut constraints = vec!["=f".to_string(); self.output_count];
        let mut types: Vec<BasicMetadataTypeEnum> = Vec::new();
        let mut arguments: Vec<BasicMetadataValueEnum> = Vec::new();
        for (index, mut input) in self.inputs.into_iter().enumerate() {
            // PTX addresses shared memory with 32 bits.
            if input.get_type() == shared_pointer {
                input = emitter.builder.build_ptr_to_int(input.into_pointer_value(), context.i32_type(), "")?.into();
            }
            constraints.push(match input.get_type() {
                _ if index < self.tied_input_count => index.to_string(),
                BasicTypeEnum::IntType(integer) if integer.get_bit_width() == 32 => "r".into(),
                _ => "l".into(),
            });
            types.push(input.get_type().into());
            arguments.push(input.into());
        }
        constraints.push("~{memory}".into());

        let ty = match self.output_count {
            0 => context.void_type().fn_type(&types, false),
            count => context.struct_type(&vec![context.f32_type().into(); count], false).fn_type(&types, false),
        };
        let has_side_effects = true;
        let code = context.create_inline_asm(ty, text, constraints.join(","), has_side_effects, false, None, false);
        let call = emitter.builder.build_indirect_call(ty, code, &arguments, "")?;
        call.add_attribute(AttributeLoc::Function, emitter.enum_attribute("convergent", 0));
        Ok(call)
    }
}

/// A vector operand, such as `{$3, $4}`.
fn placeholder_list(operands: Range<usize>) -> String {
    let placeholders: Vec<String> = operands.map(|operand| format!("${operand}")).collect();
    format!("{{{}}}", placeholders.join(", "))
}

fn extract_lanes<'c>(emitter: &LlvmEmitter<'_, 'c>, vector: BasicValueEnum<'c>) -> EmitResult<Vec<BasicValueEnum<'c>>> {
    let lanes = vector.into_vector_value().get_type().get_size();
    (0..lanes).map(|lane| emitter.extract_lane(vector, lane)).collect()
}

/// Emits an intrinsic that has no result.
pub fn emit_async_instruction<'c>(
    emitter: &LlvmEmitter<'_, 'c>,
    intrinsic: Intrinsic,
    operands: &[BasicValueEnum<'c>],
) -> EmitResult<()> {
    let text = match intrinsic {
        Intrinsic::CpAsync => "cp.async.cg.shared.global [$0], [$1], 16, $2;".into(),
        Intrinsic::CpAsyncCommitGroup => "cp.async.commit_group;".into(),
        Intrinsic::CpAsyncWaitGroup(pending) => format!("cp.async.wait_group {pending};"),
        Intrinsic::AsyncProxyFence => "fence.proxy.async.shared::cta;".into(),
        Intrinsic::MbarrierInit => "mbarrier.init.shared::cta.b64 [$0], 1;".into(),
        Intrinsic::MbarrierArriveExpectTx(bytes) => {
            format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};")
        }
        Intrinsic::MbarrierWait => MBARRIER_WAIT_LOOP.into(),
        Intrinsic::TmaLoad => {
            let rank = operands.len() - FIRST_TMA_COORDINATE;
            let coordinates = placeholder_list(FIRST_TMA_COORDINATE..operands.len());
            format!(
                "cp.async.bulk.tensor.{rank}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes \
                 [$0], [$1, {coordinates}], [$2];"
            )
        }
        _ => unreachable!("no CUDA schedule uses {intrinsic:?}"),
    };
    InlinePtx { inputs: operands.to_vec(), ..InlinePtx::default() }.emit(emitter, text)?;
    Ok(())
}

/// The operands are the accumulators, and then A and B for each step of K.
///
/// All of a batch is one statement, so that LLVM puts nothing that touches its registers between the fence and the
/// wait.
pub fn emit_wgmma<'c>(
    emitter: &LlvmEmitter<'_, 'c>,
    batch: WgmmaBatch,
    operands: &[BasicValueEnum<'c>],
) -> EmitResult<BasicValueEnum<'c>> {
    let accumulators = extract_lanes(emitter, operands[0])?;
    let steps = &operands[1..];
    let accumulator_count = accumulators.len();
    let mut statement = InlinePtx { output_count: accumulator_count, ..InlinePtx::default() };
    if batch.accumulate {
        statement.tied_input_count = accumulator_count;
        statement.inputs = accumulators;
    }

    // The 128 threads of a warpgroup hold 64 rows, so each has half as many accumulators as there are columns.
    let columns = 2 * accumulator_count;
    let dtype = if batch.element == ElementType::F16 { "f16" } else { "bf16" };
    let opcode = format!("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype}");
    let outputs = placeholder_list(0..accumulator_count);

    let mut lines = ["{", ".reg .pred yes, no;", "mov.pred yes, -1;", "mov.pred no, 0;"].map(String::from).to_vec();
    if !steps.is_empty() {
        lines.push("wgmma.fence.sync.aligned;".into());
        for (step, a_and_b) in steps.chunks(2).enumerate() {
            // An A that is in registers has no flag for its transposition.
            let mut transpose_flags = u8::from(batch.transpose_b).to_string();
            let a = if a_and_b[0].is_vector_value() {
                statement.add_vector_input(emitter, a_and_b[0])?
            } else {
                transpose_flags = format!("{}, {transpose_flags}", u8::from(batch.transpose_a));
                statement.add_input(a_and_b[0])
            };
            let b = statement.add_input(a_and_b[1]);
            let accumulates = if batch.accumulate || step > 0 { "yes" } else { "no" };
            lines.push(format!("{opcode} {outputs}, {a}, {b}, {accumulates}, 1, 1, {transpose_flags};"));
        }
        lines.push("wgmma.commit_group.sync.aligned;".into());
    }
    lines.push(format!("wgmma.wait_group.sync.aligned {};", batch.pending));
    lines.push("}".into());

    let call = statement.emit(emitter, lines.join("\n\t"))?;
    emitter.struct_to_vector(call.try_as_basic_value().unwrap_basic())
}
