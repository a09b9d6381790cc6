//! Builds the fused op for attention that `pattern` has matched, with the views that bring its operands into the op's
//! shapes and its output back.

use super::causality::read_causality;
use super::dimensions::{LabelledTensor, MatmulDimensions};
use super::pattern::{AttentionMatch, ScoreMask, ScoreMaskKind, SoftmaxGuard};
use crate::simplify::builder::SimplifyingBuilder;
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, Elementwise, MultiResultOp, Op};
use tg_ir::types::{DType, Scalar, TensorType};

/// The value that replaces the second matmul. `new_values` has the builder's value for each earlier one of the old
/// graph.
pub fn build_fused(
    builder: &mut SimplifyingBuilder<Op>,
    found: &AttentionMatch<'_>,
    new_values: &[ValueId],
) -> ValueId {
    let first = &found.matmuls.first;
    let second = &found.matmuls.second;
    let sizes = first.sizes;
    let queries = fused_operand(builder, new_values, first.per_query, &first.per_query_order, sizes.per_query_shape());
    let keys = fused_operand(builder, new_values, first.per_key, &first.per_key_order, sizes.per_key_shape());
    let values = fused_operand(builder, new_values, second.per_key, &second.per_key_order, sizes.per_key_shape());
    let mask = combined_mask(builder, new_values, &found.masks, &sizes.per_score_shape());
    // With every key at position 0, every query sees them all.
    let zero = builder.constant(Scalar::Int(0), DType::I32);
    let mut operands = [queries, keys, values, mask, zero, zero];
    read_causality(builder, &mut operands);
    let mask = operands[Attention::MASK];

    let replaces_scores = found.masks.iter().any(|mask| mask.kind != ScoreMaskKind::Bias);
    let attention = Attention {
        is_guarded: found.guard != SoftmaxGuard::None,
        mask_replaces: replaces_scores && builder.ty(mask).dtype != DType::Bool,
        ..Attention::plain(found.scale)
    };
    let results = builder.add_all(MultiResultOp::Attention(attention), &operands);
    let [mut output, log_sum_exp] = results[..] else { unreachable!("attention has two results") };
    if found.guard == SoftmaxGuard::AnyNan {
        output = zero_nan_rows(builder, output, log_sum_exp);
    }
    restore_output(builder, output, second)
}

/// An operand of a matmul, transposed to `order` and reshaped to `shape`.
fn fused_operand(
    builder: &mut SimplifyingBuilder<Op>,
    new_values: &[ValueId],
    operand: LabelledTensor<'_>,
    order: &[u8],
    shape: Vec<u64>,
) -> ValueId {
    let transposed = transpose_labels(builder, new_values[operand.value.index()], operand.labels, order);
    builder.reshape(transposed, shape)
}

/// The fused op's output, in the shape and type that the second matmul gave.
fn restore_output(builder: &mut SimplifyingBuilder<Op>, output: ValueId, matmul: &MatmulDimensions<'_>) -> ValueId {
    let original = matmul.per_query;
    let shape: Vec<u64> = matmul.per_query_order.iter().filter_map(|&label| original.size_of(label)).collect();
    let reshaped = builder.reshape(output, shape);
    let transposed = transpose_labels(builder, reshaped, &matmul.per_query_order, original.labels);
    if builder.ty(transposed) == original.ty { transposed } else { builder.cast(transposed, original.ty.dtype) }
}

fn transpose_labels(builder: &mut SimplifyingBuilder<Op>, value: ValueId, from: &[u8], to: &[u8]) -> ValueId {
    let order: Vec<usize> = to.iter().filter_map(|label| from.iter().position(|other| other == label)).collect();
    let ty = builder.ty(value);
    let shape: Vec<u64> = order.iter().map(|&dim| ty.shape[dim]).collect();
    builder.add(Op::Transpose(order), &[value], TensorType::new(ty.dtype, shape))
}

fn zero_nan_rows(builder: &mut SimplifyingBuilder<Op>, output: ValueId, log_sum_exp: ValueId) -> ValueId {
    // The log-sum-exp is below +inf unless the row's softmax is NaN.
    let infinity = builder.constant(Scalar::Float(f64::INFINITY), DType::F32);
    let is_defined = builder.map(Elementwise::Lt, &[log_sum_exp, infinity]);
    let zero = builder.constant(Scalar::Float(0.0), builder.ty(output).dtype);
    builder.map(Elementwise::Select, &[is_defined, output, zero])
}

/// All the masks as one: bools if they only hide scores, and otherwise what they add or put in a score's place.
fn combined_mask(
    builder: &mut SimplifyingBuilder<Op>,
    new_values: &[ValueId],
    masks: &[ScoreMask<'_>],
    scores_shape: &[u64],
) -> ValueId {
    let is_boolean =
        masks.iter().all(|mask| matches!(mask.kind, ScoreMaskKind::Replace { fill: f64::NEG_INFINITY, .. }));
    let mut combined = None;
    for mask in masks.iter().rev() {
        let operand = reshape_mask(builder, new_values[mask.operand.index()], mask.scores_shape, scores_shape);
        combined = Some(match mask.kind {
            ScoreMaskKind::Bias => {
                let bias = builder.cast(operand, DType::F32);
                accumulate(builder, Elementwise::Add, combined, bias)
            }
            ScoreMaskKind::Replace { keep_where, .. } if is_boolean => {
                let is_kept = if keep_where { operand } else { builder.map(Elementwise::Not, &[operand]) };
                accumulate(builder, Elementwise::And, combined, is_kept)
            }
            ScoreMaskKind::Replace { keep_where, fill } => {
                let no_bias = builder.constant(Scalar::Float(0.0), DType::F32);
                let fill = builder.constant(Scalar::Float(fill), DType::F32);
                let bias = combined.unwrap_or(no_bias);
                let operands = if keep_where { [operand, bias, fill] } else { [operand, fill, bias] };
                builder.map(Elementwise::Select, &operands)
            }
        });
    }
    combined.unwrap_or_else(|| builder.constant(Scalar::Int(1), DType::Bool))
}

fn accumulate(
    builder: &mut SimplifyingBuilder<Op>,
    function: Elementwise,
    so_far: Option<ValueId>,
    next: ValueId,
) -> ValueId {
    match so_far {
        Some(so_far) => builder.map(function, &[so_far, next]),
        None => next,
    }
}

/// A mask that broadcasts to `from`, as one that broadcasts to `to`, which has as many elements. It is expanded only
/// where dimensions that it has and lacks are merged.
fn reshape_mask(builder: &mut SimplifyingBuilder<Op>, mask: ValueId, from: &[u64], to: &[u64]) -> ValueId {
    let TensorType { dtype, shape } = builder.ty(mask).clone();
    let mut expanded_shape = [vec![1; from.len() - shape.len()], shape].concat();
    let mut final_shape = to.to_vec();

    // The two shapes fall into groups of dimensions that have the same elements. The mask either is broadcast over the
    // whole of a group, or must have all of it.
    let mut from_start = 0;
    let mut to_start = 0;
    for from_end in 1..=from.len() {
        let leading_elements = elements(&from[..from_end]);
        let Some(to_end) = (0..=to.len()).find(|&end| elements(&to[..end]) == leading_elements) else { continue };
        if elements(&expanded_shape[from_start..from_end]) == 1 {
            final_shape[to_start..to_end].fill(1);
        } else {
            expanded_shape[from_start..from_end].copy_from_slice(&from[from_start..from_end]);
        }
        from_start = from_end;
        to_start = to_end;
    }
    let expanded = builder.add(Op::Map(Elementwise::Broadcast), &[mask], TensorType::new(dtype, expanded_shape));
    builder.reshape(expanded, final_shape)
}

fn elements(shape: &[u64]) -> u64 {
    shape.iter().product()
}
