//! The VJP of fused attention, which is FlashAttention-2's backward pass.

use crate::builder::Tracer;
use crate::error::AutodiffError;
use tg_ir::op::{Attention, AttentionResult, MultiResultOp, Op, OpResult};
use tg_ir::types::TensorType;

/// dQ, dK and dV, where `y` is `result` of the forward op. They include what comes of the gradient of its log-sum-exp.
pub fn vjp<'b, 'g>(
    result: OpResult,
    g: Tracer<'b, 'g>,
    of_log_sum_exp: Option<Tracer<'b, 'g>>,
    y: Tracer<'b, 'g>,
    operands: &[Tracer<'b, 'g>],
    is_mask_active: bool,
) -> Result<Vec<Option<Tracer<'b, 'g>>>, AutodiffError> {
    let Some((attention, AttentionResult::Output)) = result.attention() else {
        return Err(AutodiffError::SecondDerivativeOfAttention);
    };
    // Only simplify makes these, and the backward op would silently leave their part of the gradient out.
    if is_mask_active || attention.mask_replaces {
        return Err(AutodiffError::NoRule("fused attention with a learnt or replacing mask".into()));
    }
    let mut delta = (g.widened() * y.widened()).sum(&[y.rank() - 1]);
    // The gradient of the log-sum-exp by a score is its probability, which the backward op multiplies by -delta.
    if let Some(of_log_sum_exp) = of_log_sum_exp {
        delta = delta - of_log_sum_exp;
    }

    let wanted = OpResult::of_attention(attention, AttentionResult::LogSumExp);
    let forward_results = y.builder.graph().results_with(y.id);
    let log_sum_exp = match forward_results.into_iter().find(|&(result, _)| result == wanted) {
        Some((_, value)) => y.builder.tensor(value),
        // It was pruned. Simplify joins it to its op again.
        None => add_result(wanted, operands),
    };

    let (leading, segments) = operands.split_at(Attention::FORWARD_OPERANDS);
    let backward_operands = [leading, &[g, log_sum_exp, delta], segments].concat();
    let gradients = MultiResultOp::AttentionBackward(attention).results();
    Ok(gradients.map(|result| Some(add_result(result, &backward_operands))).collect())
}

fn add_result<'b, 'g>(result: OpResult, operands: &[Tracer<'b, 'g>]) -> Tracer<'b, 'g> {
    let types: Vec<TensorType> = operands.iter().map(|operand| operand.ty()).collect();
    let ty = result.ty(&types.iter().collect::<Vec<_>>()).expect("the forward op is well typed");
    operands[0].builder.add(Op::Result(result), operands, ty)
}
