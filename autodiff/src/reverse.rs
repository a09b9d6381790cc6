//! The walk back from the loss.
//!
//! Nodes are visited in the reverse of their order, so repeated layers get repeated backward ops, each with the source
//! line of its forward op.

use crate::accumulator::Accumulator;
use crate::builder::{BackwardBuilder, Tracer};
use crate::custom::{CustomGradient, CustomGradients};
use crate::error::AutodiffError;
use crate::vjp::{attention, composite, elementwise, linear};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, AttentionResult, Elementwise, Op, OpResult, Reduction};
use tg_ir::types::Scalar;

pub struct Request<'a> {
    /// A float scalar.
    pub loss: ValueId,
    /// Those that are not floats get no gradient.
    pub with_respect_to: &'a [ValueId],
    /// The source line that asks for the gradient.
    pub origin: Origin,
    /// How many nodes may be added.
    pub most_nodes: usize,
}

/// Appends the backward pass to `graph`, and gives the gradient of each wanted value that the loss depends on.
///
/// It may add nodes that nothing needs. If it fails, the graph is not to be used.
pub fn backward(
    graph: &mut Graph,
    custom: &mut CustomGradients,
    request: &Request<'_>,
) -> Result<FxHashMap<ValueId, ValueId>, AutodiffError> {
    let _span = tracing::info_span!("autodiff").entered();
    let loss_type = graph[request.loss].ty.clone();
    if !loss_type.dtype.is_float() {
        return Err(AutodiffError::LossNotFloat(loss_type));
    }
    if loss_type.rank() > 0 {
        return Err(AutodiffError::LossNotScalar(loss_type));
    }
    let wanted: FxHashSet<ValueId> =
        request.with_respect_to.iter().copied().filter(|&value| graph[value].ty.dtype.is_float()).collect();
    let active = active_values(graph, custom, &wanted, request.loss);

    let builder = BackwardBuilder::new(graph, custom, request.origin, request.most_nodes);
    let mut walk =
        ReverseWalk { builder: &builder, active, pending: BTreeMap::new(), of_log_sum_exp: FxHashMap::default() };
    walk.contribute(request.loss, builder.constant(Scalar::Int(1), loss_type.dtype));
    let mut gradients = FxHashMap::default();
    while let Some((value, accumulator)) = walk.pending.pop_last() {
        let gradient = walk.visit(value, accumulator)?;
        builder.check()?;
        if wanted.contains(&value) {
            gradients.insert(value, gradient.id);
        }
    }
    tracing::debug!(wanted = wanted.len(), reached = gradients.len(), active = walk.active.len(), "differentiated");
    if gradients.is_empty() { Err(AutodiffError::Independent) } else { Ok(gradients) }
}

/// Activity analysis: the values up to the loss that change with one of those that are `wanted`.
fn active_values(
    graph: &Graph,
    custom: &CustomGradients,
    wanted: &FxHashSet<ValueId>,
    loss: ValueId,
) -> FxHashSet<ValueId> {
    let first = wanted.iter().min().map_or(0, |first| first.index());
    let mut active = wanted.clone();
    for value in (first..=loss.index()).map(ValueId::new) {
        let node = &graph[value];
        let has_active_source = match custom.get(&value) {
            Some(custom) => custom.destination().is_some_and(|source| active.contains(&source)),
            None => node.operands.iter().any(|operand| active.contains(operand)),
        };
        if has_active_source && node.ty.dtype.is_float() {
            active.insert(value);
        }
    }
    active
}

struct ReverseWalk<'b, 'g> {
    builder: &'b BackwardBuilder<'g>,
    active: FxHashSet<ValueId>,
    /// The values that have been reached but not yet visited.
    pending: BTreeMap<ValueId, Accumulator<'b, 'g>>,
    /// By the output of an attention op, the gradient of its log-sum-exp. One backward op serves both.
    of_log_sum_exp: FxHashMap<ValueId, Tracer<'b, 'g>>,
}

impl<'b, 'g> ReverseWalk<'b, 'g> {
    /// The gradient so far of `value`, if it is active.
    fn accumulator(&mut self, value: ValueId) -> Option<&mut Accumulator<'b, 'g>> {
        let primal = self.builder.tensor(value);
        self.active.contains(&value).then(|| self.pending.entry(value).or_insert_with(|| Accumulator::new(primal)))
    }

    fn contribute(&mut self, value: ValueId, term: Tracer<'b, 'g>) {
        if let Some(accumulator) = self.accumulator(value) {
            accumulator.add(term);
        }
    }

    /// Finishes the gradient of `value`, all of whose uses have been visited, and hands it on.
    fn visit(&mut self, value: ValueId, accumulator: Accumulator<'b, 'g>) -> Result<Tracer<'b, 'g>, AutodiffError> {
        let y = self.builder.tensor(value);
        let node = y.node();
        // The line of a declaration computes nothing, so what is left to do for one keeps the last line met.
        if !node.operands.is_empty() {
            self.builder.origin.set(node.origin);
        }
        let g = accumulator.finish();
        match self.builder.custom_gradient(value) {
            None if node.operands.iter().any(|operand| self.active.contains(operand)) => {
                self.through_op(&node, y, g)?
            }
            Some(CustomGradient::Identity(x)) => self.contribute(x, g),
            Some(CustomGradient::Composite { function, x }) if self.active.contains(&x) => {
                tracing::trace!(%value, ?function, "differentiated as a whole");
                self.contribute(x, composite::vjp(&function, g, y, self.builder.tensor(x)));
            }
            _ => {}
        }
        Ok(g)
    }

    /// Hands `g`, the gradient of `y`, on to the operands of its node.
    fn through_op(&mut self, node: &Node, y: Tracer<'b, 'g>, g: Tracer<'b, 'g>) -> Result<(), AutodiffError> {
        let operands: Vec<Tracer<'b, 'g>> = node.operands.iter().map(|&operand| self.builder.tensor(operand)).collect();
        let terms = match &node.op {
            Op::Map(function) if !matches!(function, Elementwise::Broadcast | Elementwise::Cast) => {
                elementwise::vjp(*function, g, y, &operands)
            }
            Op::Reduce { reduction: reduction @ (Reduction::Max | Reduction::Min), axes } => {
                vec![Some(composite::extreme_vjp(*reduction, axes, g, operands[0]))]
            }
            op if let Some((attention, AttentionResult::LogSumExp)) = op.attention() => {
                let wanted = OpResult::of_attention(attention, AttentionResult::Output);
                let results = self.builder.graph().results_with(y.id);
                let output = results.into_iter().find(|&(result, value)| result == wanted && value < y.id);
                let (_, output) = output.ok_or_else(|| AutodiffError::NoRule("a lone log-sum-exp".into()))?;
                self.of_log_sum_exp.insert(output, g);
                // The output is visited even if nothing else uses it.
                self.accumulator(output);
                return Ok(());
            }
            Op::Result(result) => {
                let is_mask_active = self.active.contains(&node.operands[Attention::MASK]);
                attention::vjp(*result, g, self.of_log_sum_exp.remove(&y.id), y, &operands, is_mask_active)?
            }
            Op::Concat { axis } => {
                let mut start = 0;
                for operand in operands {
                    let count = operand.size(*axis);
                    self.contribute(operand.id, g.narrow(*axis, start, count));
                    start += count;
                }
                return Ok(());
            }
            op => {
                for (number, operand) in operands.iter().enumerate() {
                    if let Some(accumulator) = self.accumulator(operand.id) {
                        linear::transpose(op, &operands, number, g, accumulator)?;
                    }
                }
                return Ok(());
            }
        };
        for (operand, term) in operands.iter().zip(terms) {
            if let Some(term) = term {
                self.contribute(operand.id, term);
            }
        }
        Ok(())
    }
}
