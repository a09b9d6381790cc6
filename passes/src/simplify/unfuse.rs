//! Attention as plain ops, for the types and widths that its kernels do not take, and for plans that ask for it.
//!
//! The gradients repeat the ops that give the weights. Those merge with the forward pass's, so the weights are kept.

use super::Builder;
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, AttentionResult, Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// Wider heads would not fit the shared memory of every GPU.
const WIDEST: u64 = 256;

pub fn has_kernel(queries: &TensorType) -> bool {
    queries.dtype != DType::F64 && (1..=WIDEST).contains(&queries.shape[4])
}

fn contract(builder: &mut Builder<Op>, subscripts: &str, operands: [ValueId; 2], ty: TensorType) -> ValueId {
    builder.add(Op::Contract(Subscripts::parse(subscripts).expect("they are well formed")), &operands, ty)
}

pub fn attention(
    builder: &mut Builder<Op>,
    op: Attention,
    result: AttentionResult,
    operands: &[ValueId],
    ty: TensorType,
) -> ValueId {
    use Elementwise::{Add, Div, Eq, Exp, Le, Log, Mul, Select, Sub};
    let [queries, keys, values, mask, last, positions, ref others @ ..] = *operands else {
        unreachable!("it is well typed")
    };
    let TensorType { dtype, shape } = builder.ty(queries).clone();
    let ending = |size| TensorType::new(dtype.widened(), [&shape[..4], &[size]].concat());
    let (table, totals) = (ending(builder.ty(keys).shape[2]), ending(1));
    let [scale, hidden, zero, one] = [op.scale.as_f64(), f64::NEG_INFINITY, 0.0, 1.0]
        .map(|number| builder.constant(Scalar::Float(number), table.dtype));
    let products = contract(builder, "bgrqd,bgkd->bgrqk", [queries, keys], table.clone());
    let mut scores = builder.map(Mul, &[products, scale]);
    if builder.ty(mask).dtype != DType::Bool {
        scores = builder.map(Add, &[scores, mask]);
        if op.mask_replaces {
            let threshold = builder.constant(Scalar::Float(Attention::HIDDEN), table.dtype);
            let is_hidden = builder.map(Le, &[mask, threshold]);
            scores = builder.map(Select, &[is_hidden, mask, scores]);
        }
    }
    let last = builder.reshape(last, [builder.ty(last).elements(), 1]);
    for keep in [mask, builder.map(Le, &[positions, last])] {
        let keeps_all = builder.is_filled_with(keep, Scalar::Int(1));
        if builder.ty(keep).dtype == DType::Bool && !keeps_all {
            scores = builder.map(Select, &[keep, scores, hidden]);
        }
    }
    let reduce = |reduction| Op::Reduce { reduction, axes: vec![4] };
    let top = builder.add(reduce(Reduction::Max), &[scores], totals.clone());
    let is_blind = builder.map(Eq, &[top, hidden]);
    let top = builder.map(Select, &[is_blind, zero, top]);
    let lowered = builder.map(Sub, &[scores, top]);
    let powers = builder.map(Exp, &[lowered]);
    let mut total = builder.add(reduce(Reduction::Sum), &[powers], totals);
    if result == AttentionResult::LogSumExp {
        let logarithm = builder.map(Log, &[total]);
        return builder.map(Add, &[top, logarithm]);
    } else if op.is_guarded {
        total = builder.map(Select, &[is_blind, one, total]);
    }
    let narrowed = |builder: &mut Builder<Op>, x| if dtype == table.dtype { x } else { builder.cast(x, dtype) };
    let weights = builder.map(Div, &[powers, total]);
    let weights = narrowed(builder, weights);
    let slopes = |builder: &mut Builder<Op>| {
        let products = contract(builder, "bgrqd,bgkd->bgrqk", [others[0], values], table.clone());
        let factors = [builder.cast(weights, table.dtype), builder.map(Sub, &[products, others[2]])];
        let slopes = builder.map(Mul, &factors);
        let slopes = builder.map(Mul, &[slopes, scale]);
        narrowed(builder, slopes)
    };
    let factors = match result {
        AttentionResult::DQ => [slopes(builder), keys],
        AttentionResult::DK => [slopes(builder), queries],
        AttentionResult::DV => [weights, others[0]],
        _ => [weights, values],
    };
    contract(builder, if result.is_per_key() { "bgrqk,bgrqd->bgkd" } else { "bgrqk,bgkd->bgrqd" }, factors, ty)
}
