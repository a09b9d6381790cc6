//! Attention as plain ops, for the types and head dimensions that its kernels do not take, and for plans that ask for
//! it.
//!
//! The gradients repeat the ops that give the probabilities. The builder merges those with the forward pass's, so the
//! probabilities are saved for the backward pass and not recomputed.

use crate::simplify::builder::SimplifyingBuilder;
use Elementwise::{Add, Div, Eq, Exp, Le, Log, Lt, Mul, Select, Sub, Tanh};
use tg_ir::ids::ValueId;
use tg_ir::op::{Attention, AttentionResult, Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// The three matmuls, in the letters of [`Attention`]'s table of shapes.
const SUM_OVER_HEAD_DIM: &str = "bgrqd,bgkd->bgrqk";
const SUM_OVER_KEYS: &str = "bgrqk,bgkd->bgrqd";
const SUM_OVER_QUERIES: &str = "bgrqk,bgrqd->bgkd";

/// The dimension of the scores, and that of the keys and values, which runs over the keys.
const SCORES_KEY_DIM: usize = 4;
const KEYS_KEY_DIM: usize = 2;

/// Builds one result of attention or of its backward op, which has the type `ty`.
pub fn build_unfused(
    builder: &mut SimplifyingBuilder<Op>,
    attention: Attention,
    result: AttentionResult,
    operands: &[ValueId],
    ty: TensorType,
) -> ValueId {
    let mut unfused = UnfusedAttention::new(builder, attention, operands);
    let scores = unfused.scores();
    let softmax = unfused.softmax_terms(scores);
    match result {
        AttentionResult::LogSumExp => {
            let logarithm = builder.map(Log, &[softmax.sum]);
            builder.map(Add, &[softmax.max, logarithm])
        }
        AttentionResult::Output => {
            let probabilities = unfused.probabilities(&softmax);
            matmul(builder, SUM_OVER_KEYS, probabilities, operands[Attention::V], ty)
        }
        AttentionResult::DQ => {
            let score_gradients = unfused.score_gradients(&softmax);
            matmul(builder, SUM_OVER_KEYS, score_gradients, operands[Attention::K], ty)
        }
        AttentionResult::DK => {
            let score_gradients = unfused.score_gradients(&softmax);
            matmul(builder, SUM_OVER_QUERIES, score_gradients, operands[Attention::Q], ty)
        }
        AttentionResult::DV => {
            let probabilities = unfused.probabilities(&softmax);
            matmul(builder, SUM_OVER_QUERIES, probabilities, operands[Attention::OUTPUT_GRADIENT], ty)
        }
    }
}

fn matmul(
    builder: &mut SimplifyingBuilder<Op>,
    subscripts: &str,
    left: ValueId,
    right: ValueId,
    ty: TensorType,
) -> ValueId {
    builder.add(Op::Contract(Subscripts::parse(subscripts).expect("they are well formed")), &[left, right], ty)
}

/// A softmax before its division.
struct SoftmaxTerms {
    /// Whether all of a query's scores are -inf.
    is_fully_masked: ValueId,
    /// The greatest score of each query, or 0 if it is fully masked.
    max: ValueId,
    exponentials: ValueId,
    sum: ValueId,
}

struct UnfusedAttention<'a> {
    builder: &'a mut SimplifyingBuilder<Op>,
    attention: Attention,
    operands: &'a [ValueId],
    /// Scores and their softmax are in the widened type of the queries.
    scores_type: TensorType,
    scale: ValueId,
    minus_infinity: ValueId,
    zero: ValueId,
    one: ValueId,
}

impl<'a> UnfusedAttention<'a> {
    fn new(builder: &'a mut SimplifyingBuilder<Op>, attention: Attention, operands: &'a [ValueId]) -> Self {
        let queries = builder.ty(operands[Attention::Q]);
        let dtype = queries.dtype.widened();
        let mut scores_shape = queries.shape.clone();
        scores_shape[SCORES_KEY_DIM] = builder.ty(operands[Attention::K]).shape[KEYS_KEY_DIM];
        Self {
            attention,
            operands,
            scores_type: TensorType::new(dtype, scores_shape),
            scale: builder.constant(Scalar::Float(attention.scale.as_f64()), dtype),
            minus_infinity: builder.constant(Scalar::Float(f64::NEG_INFINITY), dtype),
            zero: builder.constant(Scalar::Float(0.0), dtype),
            one: builder.constant(Scalar::Float(1.0), dtype),
            builder,
        }
    }

    fn scores(&mut self) -> ValueId {
        let mut scores = self.scaled_dots();
        if let Some((cap, squashed)) = self.squashed_scores() {
            scores = self.builder.map(Mul, &[squashed, cap]);
        }

        let mask = self.operands[Attention::MASK];
        let is_boolean_mask = self.builder.ty(mask).dtype == DType::Bool;
        if !is_boolean_mask {
            scores = self.builder.map(Add, &[scores, mask]);
            if self.attention.mask_replaces {
                let threshold = self.builder.constant(Scalar::Float(Attention::HIDDEN), self.scores_type.dtype);
                let is_hidden = self.builder.map(Le, &[mask, threshold]);
                scores = self.builder.map(Select, &[is_hidden, mask, scores]);
            }
        }

        let positions = self.operands[Attention::POSITIONS];
        let last = self.along_queries(self.operands[Attention::LAST]);
        let is_visible = self.builder.map(Le, &[positions, last]);
        if is_boolean_mask {
            scores = self.keep_where(mask, scores);
        }
        if let Some(window) = self.attention.window {
            let window = self.builder.constant(Scalar::Int(window.into()), DType::I32);
            let before_window = self.builder.map(Sub, &[last, window]);
            let is_in_window = self.builder.map(Lt, &[before_window, positions]);
            scores = self.keep_where(is_in_window, scores);
        }
        if let Some([of_queries, of_keys]) = self.attention.segment_operands(self.operands.len()) {
            let [batch, .., keys] = self.scores_type.shape[..] else { unreachable!("scores have five dimensions") };
            let of_queries = self.along_queries(self.operands[of_queries]);
            let of_keys = self.builder.reshape(self.operands[of_keys], [batch, 1, 1, 1, keys]);
            let shares_segment = self.builder.map(Eq, &[of_queries, of_keys]);
            scores = self.keep_where(shares_segment, scores);
        }
        self.keep_where(is_visible, scores)
    }

    /// An operand with an element for each query, in the shape that broadcasts against the scores.
    fn along_queries(&mut self, operand: ValueId) -> ValueId {
        match self.builder.ty(operand).shape[..] {
            [queries] => self.builder.reshape(operand, [queries, 1]),
            [batch, queries] => self.builder.reshape(operand, [batch, 1, 1, queries, 1]),
            _ => operand,
        }
    }

    fn scaled_dots(&mut self) -> ValueId {
        let dots = self.dots_over_head_dim(Attention::Q, Attention::K);
        self.builder.map(Mul, &[dots, self.scale])
    }

    /// The soft cap, and the `tanh` of the scores over it.
    fn squashed_scores(&mut self) -> Option<(ValueId, ValueId)> {
        let cap = self.builder.constant(self.attention.softcap?, self.scores_type.dtype);
        let scores = self.scaled_dots();
        let relative = self.builder.map(Div, &[scores, cap]);
        Some((cap, self.builder.map(Tanh, &[relative])))
    }

    fn keep_where(&mut self, is_kept: ValueId, scores: ValueId) -> ValueId {
        if self.builder.is_filled_with(is_kept, Scalar::Int(1)) {
            return scores;
        }
        self.builder.map(Select, &[is_kept, scores, self.minus_infinity])
    }

    fn softmax_terms(&mut self, scores: ValueId) -> SoftmaxTerms {
        let max = self.reduce_over_keys(Reduction::Max, scores);
        // Subtracting -inf from itself would give NaN.
        let is_fully_masked = self.builder.map(Eq, &[max, self.minus_infinity]);
        let max = self.builder.map(Select, &[is_fully_masked, self.zero, max]);
        let shifted = self.builder.map(Sub, &[scores, max]);
        let exponentials = self.builder.map(Exp, &[shifted]);
        let sum = self.reduce_over_keys(Reduction::Sum, exponentials);
        SoftmaxTerms { is_fully_masked, max, exponentials, sum }
    }

    /// `P`, in the type of the queries.
    fn probabilities(&mut self, softmax: &SoftmaxTerms) -> ValueId {
        let mut sum = softmax.sum;
        if self.attention.is_guarded {
            sum = self.builder.map(Select, &[softmax.is_fully_masked, self.one, sum]);
        }
        let probabilities = self.builder.map(Div, &[softmax.exponentials, sum]);
        self.narrow(probabilities)
    }

    /// `dS = scale P (dO Vᵀ - delta)`, in the type of the queries.
    fn score_gradients(&mut self, softmax: &SoftmaxTerms) -> ValueId {
        let probabilities = self.probabilities(softmax);
        let probability_gradients = self.dots_over_head_dim(Attention::OUTPUT_GRADIENT, Attention::V);
        let probabilities = self.builder.cast(probabilities, self.scores_type.dtype);
        let centred = self.builder.map(Sub, &[probability_gradients, self.operands[Attention::DELTA]]);
        let mut unscaled = self.builder.map(Mul, &[probabilities, centred]);
        if let Some((_, squashed)) = self.squashed_scores() {
            let square = self.builder.map(Mul, &[squashed, squashed]);
            let slope = self.builder.map(Sub, &[self.one, square]);
            unscaled = self.builder.map(Mul, &[unscaled, slope]);
        }
        let gradients = self.builder.map(Mul, &[unscaled, self.scale]);
        self.narrow(gradients)
    }

    fn dots_over_head_dim(&mut self, per_query: usize, per_key: usize) -> ValueId {
        let ty = self.scores_type.clone();
        matmul(self.builder, SUM_OVER_HEAD_DIM, self.operands[per_query], self.operands[per_key], ty)
    }

    fn reduce_over_keys(&mut self, reduction: Reduction, value: ValueId) -> ValueId {
        let mut ty = self.scores_type.clone();
        ty.shape[SCORES_KEY_DIM] = 1;
        self.builder.add(Op::Reduce { reduction, axes: vec![SCORES_KEY_DIM] }, &[value], ty)
    }

    fn narrow(&mut self, value: ValueId) -> ValueId {
        let dtype = self.builder.ty(self.operands[Attention::Q]).dtype;
        if dtype == self.scores_type.dtype { value } else { self.builder.cast(value, dtype) }
    }
}
