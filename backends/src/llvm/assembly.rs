//! The asynchronous instructions of Ampere and Hopper, as inline PTX. LLVM has no intrinsic for `wgmma`, and this way the
//! others are spelt exactly as in the emulator's conformance cases.

use super::Emitter;
use crate::builder::{Element, Groups, Space, Special};
use inkwell::builder::BuilderError;
use inkwell::types::{BasicMetadataTypeEnum, BasicTypeEnum};
use inkwell::values::{BasicMetadataValueEnum, BasicValueEnum};

type Emitted<T> = Result<T, BuilderError>;

/// Emits a statement whose first `results` operands are f32 that it writes. The first `updated` arguments are their old
/// values.
fn statement<'c>(
    emitter: &Emitter<'_, 'c>,
    text: &str,
    [results, updated]: [usize; 2],
    arguments: &[BasicValueEnum<'c>],
) -> Emitted<Vec<BasicValueEnum<'c>>> {
    let (context, builder) = (emitter.context, &emitter.builder);
    let shared = emitter.element(Element::Pointer(Space::Scratch));
    let narrow = |&argument: &BasicValueEnum<'c>| match argument.get_type() == shared {
        true => Ok(builder.build_ptr_to_int(argument.into_pointer_value(), context.i32_type(), "")?.into()),
        false => Ok(argument),
    };
    let arguments: Vec<BasicValueEnum> = arguments.iter().map(narrow).collect::<Emitted<_>>()?;
    let constraint = |(number, argument): (usize, &BasicValueEnum)| match argument.get_type() {
        _ if number < updated => number.to_string(),
        BasicTypeEnum::IntType(integer) if integer.get_bit_width() == 32 => "r".into(),
        _ => "l".into(),
    };
    let constraints = (0..results).map(|_| "=f".into()).chain(arguments.iter().enumerate().map(constraint));
    let constraints = constraints.chain(["~{memory}".into()]).collect::<Vec<String>>().join(",");
    let types: Vec<BasicMetadataTypeEnum> = arguments.iter().map(|argument| argument.get_type().into()).collect();
    let ty = match results {
        0 => context.void_type().fn_type(&types, false),
        _ => context.struct_type(&vec![context.f32_type().into(); results], false).fn_type(&types, false),
    };
    let code = context.create_inline_asm(ty, text.into(), constraints, true, false, None, false);
    let arguments: Vec<BasicMetadataValueEnum> = arguments.into_iter().map(Into::into).collect();
    let call = builder.build_indirect_call(ty, code, &arguments, "")?;
    call.add_attribute(inkwell::attributes::AttributeLoc::Function, emitter.attribute("convergent", 0));
    let field =
        |field| builder.build_extract_value(call.try_as_basic_value().unwrap_basic().into_struct_value(), field, "");
    (0..results as u32).map(field).collect()
}

fn list(operands: std::ops::Range<usize>) -> String {
    format!("{{{}}}", operands.map(|number| format!("${number}")).collect::<Vec<_>>().join(", "))
}

/// Emits a special instruction that has no result.
pub fn perform<'c>(emitter: &Emitter<'_, 'c>, special: Special, operands: &[BasicValueEnum<'c>]) -> Emitted<()> {
    let text = match special {
        Special::CopyChunk => "cp.async.cg.shared.global [$0], [$1], 16, $2;".into(),
        Special::CommitCopies => "cp.async.commit_group;".into(),
        Special::WaitForCopies(pending) => format!("cp.async.wait_group {pending};"),
        Special::ShowToAsync => "fence.proxy.async.shared::cta;".into(),
        Special::StartBarrier => "mbarrier.init.shared::cta.b64 [$0], 1;".into(),
        Special::ExpectBytes(bytes) => format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};"),
        Special::WaitForPhase => "{\n\t.reg .pred done;\n\tagain:\n\t\
            mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n\t@!done bra.uni again;\n\t}"
            .into(),
        Special::CopyBox => format!(
            "cp.async.bulk.tensor.{}d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [$0], [$1, {}], [$2];",
            operands.len() - 3,
            list(3..operands.len())
        ),
        _ => unreachable!("no CUDA schedule uses {special:?}"),
    };
    statement(emitter, &text, [0, 0], operands).map(drop)
}

/// All of a batch is one statement, so that LLVM puts nothing that touches its registers between the fence and the wait.
pub fn multiply_in_groups<'c>(
    emitter: &Emitter<'_, 'c>,
    groups: Groups,
    operands: &[BasicValueEnum<'c>],
) -> Emitted<BasicValueEnum<'c>> {
    let lanes = |vector: BasicValueEnum<'c>| -> Emitted<Vec<_>> {
        (0..vector.into_vector_value().get_type().get_size()).map(|lane| emitter.lane(vector, lane)).collect()
    };
    let mut arguments = lanes(operands[0])?;
    let (count, name) = (arguments.len(), if groups.element == Element::F16 { "f16" } else { "bf16" });
    let updated = if groups.adds { count } else { 0 };
    arguments.truncate(updated);
    let mut lines =
        vec!["{".into(), ".reg .pred yes, no;".into(), "mov.pred yes, -1;".into(), "mov.pred no, 0;".to_string()];
    lines.extend((operands.len() > 1).then(|| "wgmma.fence.sync.aligned;".into()));
    for (step, pair) in operands[1..].chunks(2).enumerate() {
        let (first, [across, down]) = (count + arguments.len(), groups.transposed.map(u8::from));
        let (left, flags) = if pair[0].is_vector_value() {
            arguments.extend(lanes(pair[0])?);
            (list(first..first + 4), down.to_string())
        } else {
            arguments.push(pair[0]);
            (format!("${first}"), format!("{across}, {down}"))
        };
        let (right, adds) = (count + arguments.len(), if groups.adds || step > 0 { "yes" } else { "no" });
        arguments.push(pair[1]);
        let shape = format!("m64n{}k16.f32.{name}.{name}", 2 * count);
        lines.push(format!(
            "wgmma.mma_async.sync.aligned.{shape} {}, {left}, ${right}, {adds}, 1, 1, {flags};",
            list(0..count)
        ));
    }
    lines.extend((operands.len() > 1).then(|| "wgmma.commit_group.sync.aligned;".into()));
    lines.extend([format!("wgmma.wait_group.sync.aligned {};", groups.pending), "}".into()]);
    Ok(emitter.vector(&statement(emitter, &lines.join("\n\t"), [count, updated], &arguments)?)?.into())
}
