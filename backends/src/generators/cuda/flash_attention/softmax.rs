//! Turns 16 rows of scores into weights, in the registers where they lie.
//!
//! On tensor cores the weights are about to be rounded to 16 bits, so exponentials use the GPU's approximate `exp2`.
//! Where a logit is only a score times a constant, that constant and log₂e fold into the multiply-add before the
//! `exp2`.

use super::{AttentionBlock, RowState, TileFragments, TileMasking, clamp_to_axis, quad_all_reduce};
use crate::builder::KernelValue;
use crate::generators::attention::online_softmax::safe_max;
use crate::generators::attention::weight_exprs;
use crate::generators::cuda::mma_fragments::{FRAGMENT_ELEMENTS, MMA_N, QUAD};
use crate::generators::loop_range::bounds_check;
use crate::generators::point::{NestPoint, VectorLanes};
use crate::maths::{approx_exp, exp_of_nonpositive};
use std::f64::consts::LOG2_E;
use std::ops::RangeInclusive;
use tg_ir::ids::ExprId;
use tg_ir::kernel::{Cores, ExprKind, Weighting};
use tg_ir::op::Elementwise;

/// The constant factors that may be moved: positive, so that they keep a maximum where it is, and of modest size.
const MOVABLE_SCALES: RangeInclusive<f64> = 1e-6..=1.0;

/// For each element of a fragment, the index of its row among the thread's two.
const ROW_OF_ELEMENT: [u32; 4] = [0, 0, 1, 1];

/// An expression times a constant.
#[derive(Clone, Copy)]
pub struct ScaledExpr {
    pub expr: ExprId,
    pub scale: f64,
}

/// 16 rows of a tile whose weights are being evaluated.
struct WeightEvaluation<'a, 'k> {
    state: &'a RowState<'k>,
    first_term: KernelValue<'k>,
    /// One for each score matmul.
    scores: &'a [TileFragments<'k>],
    /// The expressions to evaluate.
    weights: &'a [ExprId],
    masking: TileMasking,
    /// How many of a thread's pair of neighbouring terms are evaluated together.
    lanes: u32,
}

impl<'k> AttentionBlock<'_, 'k> {
    fn has_softmax(&self) -> bool {
        self.attention.weighting != Weighting::Given
    }

    fn uses_approx_exp(&self) -> bool {
        self.config.cores != Cores::Simt
    }

    /// Takes apart the product of an expression and a movable constant.
    fn as_scaled(&self, expr: ExprId) -> Option<ScaledExpr> {
        if let ExprKind::Map(Elementwise::Mul, factors) = self.point.kind(expr)
            && let ExprKind::Constant(scale) = self.point.kind(factors[1])
            && MOVABLE_SCALES.contains(&scale.as_f64())
        {
            return Some(ScaledExpr { expr: factors[0], scale: scale.as_f64() });
        }
        None
    }

    /// The `Score` and its scale, if nothing else happens to a score that the causal mask does not hide.
    fn as_scaled_score(&self, logits: ExprId) -> Option<ScaledExpr> {
        if let ExprKind::Map(Elementwise::Select, operands) = self.point.kind(logits)
            && matches!(self.point.kind(operands[0]), ExprKind::IsVisible(..))
        {
            return self.as_scaled_score(operands[1]);
        }
        self.as_scaled(logits).filter(|scaled| matches!(self.point.kind(scaled.expr), ExprKind::Score(..)))
    }

    /// If a gradient's weights end with a constant factor, that is left out, and the epilogue applies it once.
    pub(super) fn deferred_scale(&self, weights: ExprId) -> Option<ScaledExpr> {
        if self.has_softmax() { None } else { self.as_scaled(weights) }
    }

    /// Each output's weights, from each score matmul's results for the terms from `first_term` on.
    pub(super) fn scores_to_weights(
        &self,
        state: &RowState<'k>,
        first_term: KernelValue<'k>,
        mut scores: Vec<TileFragments<'k>>,
        masking: TileMasking,
    ) -> Vec<TileFragments<'k>> {
        let is_unmasked = masking == TileMasking::Unmasked;
        let mut weights = weight_exprs(self.attention);
        for weight in &mut weights {
            if let Some(deferred) = self.deferred_scale(*weight) {
                *weight = deferred.expr;
            }
        }
        if is_unmasked
            && self.has_softmax()
            && self.uses_approx_exp()
            && let Some(scaled) = self.as_scaled_score(weights[0])
        {
            self.online_softmax(state, &mut scores[0], Some(scaled.scale));
            return scores;
        }

        // A gradient loads something for each term, which a thread can do for its pair of neighbours at once.
        let lanes = if is_unmasked && !self.has_softmax() { 2 } else { 1 };
        let evaluation = WeightEvaluation { state, first_term, scores: &scores, weights: &weights, masking, lanes };
        let mut results: Vec<TileFragments> = vec![Vec::new(); weights.len()];
        for fragment in 0..self.config.reduced / MMA_N {
            let mut pieces: Vec<Vec<KernelValue>> = vec![Vec::new(); weights.len()];
            for element in (0..FRAGMENT_ELEMENTS).step_by(lanes as usize) {
                for (pieces, value) in pieces.iter_mut().zip(self.evaluate_weights(&evaluation, fragment, element)) {
                    pieces.push(value);
                }
            }
            for (result, pieces) in results.iter_mut().zip(&pieces) {
                result.push(KernelValue::concat(pieces));
            }
        }
        if self.has_softmax() {
            self.online_softmax(state, &mut results[0], None);
        }
        results
    }

    /// The value of each weight expression at one element of a fragment, or at two neighbours.
    fn evaluate_weights(
        &self,
        evaluation: &WeightEvaluation<'_, 'k>,
        fragment: u32,
        element: u32,
    ) -> Vec<KernelValue<'k>> {
        let &WeightEvaluation { state, first_term, scores, weights, masking, lanes } = evaluation;
        let term_axis = &self.attention.reduced;
        let mut term = first_term + self.lane % QUAD * 2 + (fragment * MMA_N + element % 2);
        let is_in_bounds = bounds_check(term_axis, term, self.config.reduced);
        if masking == TileMasking::Masked {
            term = clamp_to_axis(term_axis, term, self.config.reduced);
        }
        let row_point = &state.points[ROW_OF_ELEMENT[element as usize] as usize];
        let mut point = row_point.vector_at(term_axis, term, VectorLanes::new(lanes));
        for (matmul, fragments) in self.score_matmuls.iter().zip(scores) {
            point.define(matmul.result, fragments[fragment as usize].pick_lanes(element..element + lanes));
        }
        self.define_shortcuts(&mut point, weights, masking);

        let out_of_bounds_value = if self.has_softmax() { f64::NEG_INFINITY } else { 0.0 };
        let mut values = Vec::new();
        for &weight in weights {
            let value = point.value(weight);
            values.push(match is_in_bounds {
                Some(is_in_bounds) if masking == TileMasking::Masked => is_in_bounds.select(value, out_of_bounds_value),
                _ => value,
            });
        }
        values
    }

    /// Defines those expressions of the weights that have a cheaper form here than the one that the point would emit.
    fn define_shortcuts(&self, point: &mut NestPoint<'k>, weights: &[ExprId], masking: TileMasking) {
        for expr in point.uncomputed(weights) {
            match point.kind(expr) {
                ExprKind::IsVisible(..) if masking == TileMasking::Unmasked => point.define(expr, self.k.boolean(true)),
                ExprKind::Map(Elementwise::Exp, operands) if self.uses_approx_exp() => {
                    let exponential = self.approx_exp_of(point, operands[0], masking);
                    point.define(expr, exponential);
                }
                _ => {}
            }
        }
    }

    /// An approximate exponential. A gradient's `exp(score * scale - log_sum_exp)` takes one multiply-add and an
    /// `exp2`.
    fn approx_exp_of(&self, point: &mut NestPoint<'k>, exponent: ExprId, masking: TileMasking) -> KernelValue<'k> {
        if masking == TileMasking::Unmasked
            && let ExprKind::Map(Elementwise::Sub, operands) = point.kind(exponent)
            && let Some(scaled) = self.as_scaled_score(operands[0])
        {
            let score = point.value(scaled.expr);
            return approx_exp_of_scaled(score, scaled.scale, point.value(operands[1]));
        }
        approx_exp(point.value(exponent))
    }

    /// One step of the online softmax: replaces the logits with their exponentials, and rescales the earlier sums and
    /// accumulators. If the logits are yet to be multiplied by `pending_scale`, that costs no instruction of its own.
    fn online_softmax(&self, state: &RowState<'k>, logits: &mut [KernelValue<'k>], pending_scale: Option<f64>) {
        let exp = if self.uses_approx_exp() { approx_exp } else { exp_of_nonpositive };
        let thread_max =
            logits.iter().flat_map(columns_of).reduce(KernelValue::maximum_number).expect("a tile has scores");
        let old_max = state.row_max.get();
        let tile_max = quad_all_reduce(thread_max, KernelValue::maximum_number) * pending_scale.unwrap_or(1.0);
        let new_max = old_max.maximum_number(tile_max);
        let rescale = exp(state.row_max.get() - safe_max(new_max));

        let subtracted = safe_max(new_max).pick_lanes(ROW_OF_ELEMENT);
        for fragment in logits.iter_mut() {
            *fragment = match pending_scale {
                Some(scale) => approx_exp_of_scaled(*fragment, scale, subtracted),
                None => exp(*fragment - subtracted),
            };
        }
        state.row_max.set(new_max);

        let mut row_sum = state.row_sum.get() * rescale;
        for column in logits.iter().flat_map(columns_of) {
            row_sum = row_sum + column;
        }
        state.row_sum.set(row_sum);
        for accumulators in &state.accumulators {
            for fragment in &accumulators.fragments {
                fragment.set(fragment.get() * rescale.pick_lanes(ROW_OF_ELEMENT));
            }
        }
    }
}

/// A thread's two columns of a fragment, each with a lane for each of its two rows.
fn columns_of<'k>(fragment: &KernelValue<'k>) -> [KernelValue<'k>; 2] {
    [fragment.pick_lanes([0, 2]), fragment.pick_lanes([1, 3])]
}

/// `exp(score * scale - subtracted)`, approximately.
fn approx_exp_of_scaled<'k>(score: KernelValue<'k>, scale: f64, subtracted: KernelValue<'k>) -> KernelValue<'k> {
    score.fma(scale * LOG2_E, subtracted * -LOG2_E).approx_exp2()
}
