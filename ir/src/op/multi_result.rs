//! Ops that have several results.
//!
//! A node of a graph is one value, so such an op has a node for each of its results: [`OpResult`] says which, and all
//! have the same operands. Ops are pure, so nodes with an equal op and equal operands are one application of it, whose
//! results [`Graph::results_with`](crate::graph::Graph::results_with) lists and one kernel can write.
//!
//! There are no tuples. A pass may therefore drop, copy, shard or move one result as it would any value: if that separates
//! it from the others, the op runs twice, and the program still means the same.

use super::attention::{Attention, AttentionResult};
use super::factors::Factors;
use crate::types::TensorType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MultiResultOp {
    /// The output of attention, and the log-sum-exp of each query's scores.
    Attention(Attention),
    /// The gradients dQ, dK and dV of attention.
    AttentionBackward(Attention),
}

/// One of the results of an op that has several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpResult {
    pub op: MultiResultOp,
    /// Below [`MultiResultOp::result_count`].
    pub index: usize,
}

impl MultiResultOp {
    /// The op's name in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Attention(_) | Self::AttentionBackward(_) => "attention",
        }
    }

    pub fn arity(&self) -> usize {
        match self {
            Self::Attention(attention) => Attention::FORWARD_OPERANDS + attention.segment_operand_count(),
            Self::AttentionBackward(attention) => Attention::BACKWARD_OPERANDS + attention.segment_operand_count(),
        }
    }

    pub fn result_count(&self) -> usize {
        match self {
            Self::Attention(_) => AttentionResult::FORWARD.len(),
            Self::AttentionBackward(_) => AttentionResult::BACKWARD.len(),
        }
    }

    pub fn results(self) -> impl Iterator<Item = OpResult> {
        (0..self.result_count()).map(move |index| OpResult { op: self, index })
    }
}

impl OpResult {
    /// The node's op for one result of attention or of its backward op.
    pub fn of_attention(attention: Attention, result: AttentionResult) -> Self {
        let op = if result.is_gradient() {
            MultiResultOp::AttentionBackward(attention)
        } else {
            MultiResultOp::Attention(attention)
        };
        Self { op, index: result.index() }
    }

    /// The same, the other way round.
    pub fn attention(&self) -> Option<(Attention, AttentionResult)> {
        match self.op {
            MultiResultOp::Attention(attention) => Some((attention, *AttentionResult::FORWARD.get(self.index)?)),
            MultiResultOp::AttentionBackward(attention) => {
                Some((attention, *AttentionResult::BACKWARD.get(self.index)?))
            }
        }
    }

    /// The type of this result, if the operands suit the op.
    pub fn ty(&self, operands: &[&TensorType]) -> Option<TensorType> {
        let (attention, result) = self.attention()?;
        attention.result_type(result, operands)
    }

    pub(super) fn factors(&self, operands: &[&TensorType]) -> Factors {
        let (attention, result) = self.attention().expect("the op is well typed");
        attention.factors(result, operands)
    }
}
