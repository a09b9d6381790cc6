//! How a schedule sees a nest of kind [`NestKind::Attention`](super::NestKind::Attention).
//!
//! Attention and its gradients all have one shape: two matmuls with a pointwise function between them. The first gives
//! a tile of **scores**, over the row loops and the reduced loops. A function of the scores gives **weights**, and the
//! second matmul sums the weighted values over the reduced loops:
//!
//! | Result | Rows | Reduced | Scores | Weights | What is weighted |
//! | --- | --- | --- | --- | --- | --- |
//! | output | queries | keys | Q·K | softmax | V |
//! | dQ | queries | keys | Q·K, dO·V | the gradient of the score | K |
//! | dK | keys | queries | K·Q, V·dO | the gradient of the score | Q |
//! | dV | keys | queries | K·Q | exp(score - log-sum-exp) | dO |

use super::{ExprKind, FusedLoop, LoopRole, Nest};
use crate::ids::ExprId;
use crate::op::Elementwise;

#[derive(Clone, Debug)]
pub struct AttentionLoops {
    pub batch: FusedLoop,
    pub rows: FusedLoop,
    /// The head dimension of the outputs.
    pub columns: FusedLoop,
    /// What the outputs are summed over: the keys, or for dK and dV the queries.
    pub reduced: FusedLoop,
    /// The head dimension that the scores are summed over.
    pub inner: FusedLoop,
    /// Each `Score`, its operand that depends on the rows, and that which depends on the reduced loops.
    pub scores: Vec<[ExprId; 3]>,
    pub outputs: Vec<AttentionOutput>,
    pub weighting: Weighting,
    /// A score counts only if all of these hold. That of causality comes first.
    pub visibility: Vec<VisibilityTest>,
}

/// An `IsVisible`: one side depends on the rows, and the other on the reduced loops.
#[derive(Clone, Copy, Debug)]
pub struct VisibilityTest {
    pub lesser: ExprId,
    pub greater: ExprId,
    pub is_lesser_reduced: bool,
}

/// A `Dot` or a `SoftmaxAverage`.
#[derive(Clone, Copy, Debug)]
pub struct AttentionOutput {
    /// The expression itself.
    pub expr: ExprId,
    /// The weights of a `Dot`, or the scores of a `SoftmaxAverage`.
    pub weights: ExprId,
    pub values: ExprId,
    /// The score whose second operand is these very values, as K is for dQ.
    pub score_with_same_operand: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weighting {
    /// Each output has its own weights.
    Given,
    /// By the softmax of `scores`, for at most one output.
    Softmax { scores: ExprId, is_guarded: bool, log_sum_exp: Option<ExprId> },
}

impl Nest {
    /// The nest as attention, if it has a `Score`.
    pub fn attention(&self) -> Option<AttentionLoops> {
        let mut scores = Vec::new();
        let mut outputs = Vec::new();
        let mut compared = Vec::new();
        for (id, expr) in (0..).map(ExprId).zip(&self.exprs) {
            match expr.kind {
                ExprKind::Score(of_rows, of_reduced) => scores.push([id, of_rows, of_reduced]),
                ExprKind::IsVisible(lesser, greater) => compared.push([lesser, greater]),
                ExprKind::Dot(weights, values) | ExprKind::SoftmaxAverage { scores: weights, values, .. } => {
                    outputs.push(AttentionOutput { expr: id, weights, values, score_with_same_operand: None });
                }
                _ => {}
            }
        }
        if scores.is_empty() {
            return None;
        }
        for output in &mut outputs {
            output.score_with_same_operand =
                scores.iter().position(|&[_, _, operand]| self.load_same_matrix(operand, output.values));
        }
        let rows = self.fused_loop_of(LoopRole::Row);
        let reduced = self.fused_loop_of(LoopRole::Reduced);
        let visibility = compared.into_iter().map(|pair| self.visibility_test(pair, &rows, &reduced)).collect();
        Some(AttentionLoops {
            batch: self.fused_loop_of(LoopRole::Parallel),
            rows,
            columns: self.fused_loop_of(LoopRole::Column),
            reduced,
            inner: self.fused_loop_of(LoopRole::Inner),
            scores,
            outputs,
            weighting: self.weighting(),
            visibility,
        })
    }

    fn weighting(&self) -> Weighting {
        let mut softmax_scores = None;
        let mut is_guarded = true;
        let mut log_sum_exp = None;
        for (id, expr) in (0..).map(ExprId).zip(&self.exprs) {
            match expr.kind {
                ExprKind::SoftmaxAverage { scores, is_guarded: has_guard, .. } => {
                    softmax_scores = Some(scores);
                    is_guarded = has_guard;
                }
                ExprKind::LogSumExp(scores) => {
                    softmax_scores = Some(scores);
                    log_sum_exp = Some(id);
                }
                _ => {}
            }
        }
        match softmax_scores {
            Some(scores) => Weighting::Softmax { scores, is_guarded, log_sum_exp },
            None => Weighting::Given,
        }
    }

    /// Either side of a test may be a constant, so both are looked at.
    fn visibility_test(&self, [lesser, greater]: [ExprId; 2], rows: &FusedLoop, reduced: &FusedLoop) -> VisibilityTest {
        let dependence = self.dependence();
        let greater_is_reduced = reduced.loops().any(|number| dependence[greater.index()][number]);
        let lesser_is_row = rows.loops().any(|number| dependence[lesser.index()][number]);
        VisibilityTest { lesser, greater, is_lesser_reduced: !greater_is_reduced && !lesser_is_row }
    }

    /// Whether `score_operand` loads along the inner loop what `values` loads along the columns.
    fn load_same_matrix(&self, score_operand: ExprId, values: ExprId) -> bool {
        let &[inner] = &self.loops_of(&[LoopRole::Inner])[..] else { return false };
        let &[column] = &self.loops_of(&[LoopRole::Column])[..] else { return false };
        let ExprKind::Load(score_address) = &self.exprs[score_operand.index()].kind else { return false };
        let ExprKind::Load(values_address) = &self.exprs[values.index()].kind else { return false };
        let mut along_columns = score_address.clone();
        along_columns.at.strides.swap(inner, column);
        along_columns == *values_address
            && score_address.mask.is_none()
            && score_address.lookup.is_none()
            && self.loops[inner].extent == self.loops[column].extent
    }

    /// Whether a position is known never to decrease within a tile of `size` along `axis`: it is a loop's variable plus
    /// things that stay fixed. The two ends of a tile then bound all its positions.
    pub fn is_monotonic_along(&self, expr: ExprId, axis: &FusedLoop, size: u64) -> bool {
        match &self.exprs[expr.index()].kind {
            ExprKind::Index(at) => {
                let runs = axis.runs(at);
                runs[0].stride >= 0 && (runs.len() == 1 || runs[0].extent.is_multiple_of(size))
            }
            ExprKind::Map(Elementwise::Add, terms) => {
                terms.iter().all(|&term| self.is_monotonic_along(term, axis, size))
            }
            _ => axis.loops().all(|number| !self.dependence()[expr.index()][number]),
        }
    }
}
