//! Finds attention however it was spelt: a matmul of values with the softmax of a scaled and masked matmul.
//!
//! It walks back from the second matmul, through casts that widen and reshapes that keep the last dimension. Every
//! value on the way must have no other use, or the scores would be computed after all. The only rounding that it passes
//! is that of the finished probabilities to the type of the values, which the kernels are free to make.

use super::dimensions::AttentionMatmuls;
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Attention, Elementwise, Op, Reduction};
use tg_ir::types::DType;

/// The most scalings and maskings between the first matmul and the softmax. It bounds the backtracking.
const MAX_SCORE_OPS: usize = 6;

/// What a row of scores gives that has no softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SoftmaxGuard {
    /// NaN.
    None,
    /// Zeros if all its scores are -inf.
    FullyMaskedRows,
    /// Zeros also if a score is NaN or +inf.
    AnyNan,
}

/// Something that is done to the scores besides scaling them.
pub struct ScoreMask<'a> {
    pub kind: ScoreMaskKind,
    /// The bools or the bias.
    pub operand: ValueId,
    /// The shape that the scores have at that point.
    pub scores_shape: &'a [u64],
}

#[derive(Clone, Copy, PartialEq)]
pub enum ScoreMaskKind {
    /// The scores where the operand is not `keep_where` are replaced by `fill`.
    Replace { keep_where: bool, fill: f64 },
    /// The operand is added.
    Bias,
}

pub struct AttentionMatch<'a> {
    pub matmuls: AttentionMatmuls<'a>,
    pub scale: f64,
    /// The last to be applied comes first.
    pub masks: Vec<ScoreMask<'a>>,
    pub guard: SoftmaxGuard,
}

/// Every attention that an entry spells out, by its second matmul.
pub fn find_all(entry: &Entry) -> FxHashMap<ValueId, AttentionMatch<'_>> {
    let results: Vec<ValueId> = entry.results().collect();
    let mut matches = FxHashMap::default();
    for (value, node) in entry.graph.nodes() {
        if matches!(node.op, Op::Contract(_))
            && let Some(found) = find_ending_at(&entry.graph, &results, value)
        {
            matches.insert(value, found);
        }
    }
    matches
}

fn find_ending_at<'a>(graph: &'a Graph, results: &[ValueId], matmul: ValueId) -> Option<AttentionMatch<'a>> {
    let line = graph[matmul].origin.line;
    for (probabilities_operand, &probabilities) in graph[matmul].operands.iter().enumerate() {
        let mut matcher = AttentionMatcher { graph, matched: Vec::new(), scale: 1.0, masks: Vec::new() };
        let Some(softmax) = matcher.softmax(probabilities, graph[probabilities].ty.dtype) else {
            tracing::trace!(line, "not attention: operand {probabilities_operand} is no softmax of the last dimension");
            continue;
        };
        match matcher.finish(softmax, matmul, probabilities_operand, results) {
            Ok(found) => {
                let AttentionMatch { scale, masks, guard, .. } = &found;
                tracing::debug!(line, scale, masks = masks.len(), ?guard, "attention recognised");
                return Some(found);
            }
            Err(reason) => tracing::debug!(line, "a matmul with a softmax is not attention: {reason}"),
        }
    }
    None
}

struct MatchedSoftmax {
    scores: ValueId,
    guard: SoftmaxGuard,
}

/// `select(condition, some constant, otherwise)`.
struct ConstantSelect {
    condition: ValueId,
    otherwise: ValueId,
}

struct AttentionMatcher<'a> {
    graph: &'a Graph,
    /// The values that it has walked over, which the fused op would replace.
    matched: Vec<ValueId>,
    /// What it has met so far between the softmax and the first matmul.
    scale: f64,
    masks: Vec<ScoreMask<'a>>,
}

impl<'a> AttentionMatcher<'a> {
    /// Matches all that comes before the softmax, or says why it cannot.
    fn finish(
        mut self,
        softmax: MatchedSoftmax,
        second_matmul: ValueId,
        probabilities_operand: usize,
        results: &[ValueId],
    ) -> Result<AttentionMatch<'a>, &'static str> {
        let first_matmul = self.scores(softmax.scores, MAX_SCORE_OPS)?;
        if self.matched.iter().any(|&value| results.contains(&value) || self.has_outside_use(value, second_matmul)) {
            return Err("its scores or probabilities have another use");
        }
        let matmuls = AttentionMatmuls::new(self.graph, first_matmul, second_matmul, probabilities_operand)?;
        Ok(AttentionMatch { matmuls, scale: self.scale, masks: self.masks, guard: softmax.guard })
    }

    fn has_outside_use(&self, value: ValueId, second_matmul: ValueId) -> bool {
        self.graph.users(value).any(|user| user != second_matmul && !self.matched.contains(&user))
    }

    /// Matches `exp(scores - max) / sum`, perhaps guarded, in probabilities that multiply values of `dtype`.
    fn softmax(&mut self, probabilities: ValueId, dtype: DType) -> Option<MatchedSoftmax> {
        let probabilities = self.skip_casts_to(dtype, probabilities);
        if let Some(select) = self.constant_select(probabilities, 0.0) {
            return self.nan_guarded_softmax(select, dtype);
        }
        let [exponentials, mut sum] = self.elementwise(probabilities, Elementwise::Div)?;
        let [shifted] = self.elementwise(exponentials, Elementwise::Exp)?;
        let [scores, mut max] = self.elementwise(shifted, Elementwise::Sub)?;

        // A guarded softmax takes 0 for the maximum, and 1 for the sum, of a row whose maximum is -inf.
        let mut guard = SoftmaxGuard::None;
        let guarded_max = self.constant_select(max, 0.0);
        let guarded_sum = self.constant_select(sum, 1.0);
        if let (Some(guarded_max), Some(guarded_sum)) = (guarded_max, guarded_sum)
            && guarded_max.condition == guarded_sum.condition
        {
            max = guarded_max.otherwise;
            sum = guarded_sum.otherwise;
            let [tested, bound] = self.elementwise(guarded_max.condition, Elementwise::Eq)?;
            if tested != max || self.constant(bound)? != f64::NEG_INFINITY {
                return None;
            }
            guard = SoftmaxGuard::FullyMaskedRows;
        }

        let is_softmax = self.row_reduction(max, Reduction::Max)? == self.skip_casts(scores)
            && self.row_reduction(sum, Reduction::Sum)? == self.skip_casts(exponentials);
        is_softmax.then_some(MatchedSoftmax { scores, guard })
    }

    /// Matches `select(p != p, 0, p)` for a softmax `p`.
    fn nan_guarded_softmax(&mut self, select: ConstantSelect, dtype: DType) -> Option<MatchedSoftmax> {
        let [left, right] = self.elementwise(select.condition, Elementwise::Ne)?;
        let unguarded = self.skip_casts_to(dtype, select.otherwise);
        if self.skip_casts_to(dtype, left) != unguarded || self.skip_casts_to(dtype, right) != unguarded {
            return None;
        }
        let scores = self.softmax(select.otherwise, dtype)?.scores;
        Some(MatchedSoftmax { scores, guard: SoftmaxGuard::AnyNan })
    }

    /// Walks from `value` back to the first matmul, and notes the scales and masks on the way.
    fn scores(&mut self, value: ValueId, ops_left: usize) -> Result<ValueId, &'static str> {
        let value = self.skip_casts(value);
        let node = &self.graph[value];
        match (&node.op, &node.operands[..]) {
            (Op::Contract(_), _) => Ok(value),
            (Op::Map(Elementwise::Mul), &[left, right]) if self.constant(left).is_some() => {
                self.scale *= self.scale_factor(left)?;
                self.earlier_scores(node, right, ops_left)
            }
            (Op::Map(Elementwise::Mul), &[left, right]) => {
                self.scale *= self.scale_factor(right)?;
                self.earlier_scores(node, left, ops_left)
            }
            (Op::Map(Elementwise::Div), &[left, right]) => {
                self.scale *= 1.0 / self.scale_factor(right)?;
                self.earlier_scores(node, left, ops_left)
            }
            (Op::Map(Elementwise::Select | Elementwise::Add), _) if self.scale != 1.0 => {
                Err("a scale comes after a mask, and would scale that too")
            }
            (Op::Map(Elementwise::Select), &[condition, then, otherwise]) => {
                let keep_where = self.constant(otherwise).is_some();
                let kept = if keep_where { then } else { otherwise };
                let replacement = if keep_where { otherwise } else { then };
                let Some(fill) = self.constant(replacement).filter(|&fill| fill <= Attention::HIDDEN) else {
                    return Err("a mask replaces scores by something other than a constant of -1e30 or less");
                };
                let kind = ScoreMaskKind::Replace { keep_where, fill };
                self.masks.push(ScoreMask { kind, operand: condition, scores_shape: &node.ty.shape });
                self.earlier_scores(node, kept, ops_left)
            }
            (Op::Map(Elementwise::Add), &[left, right]) => self
                .biased_scores(node, left, right, ops_left)
                .or_else(|_| self.biased_scores(node, right, left, ops_left)),
            _ => Err("its scores are not a matmul that is only scaled and masked"),
        }
    }

    /// Goes on from `node` to the operand that has the scores.
    fn earlier_scores(&mut self, node: &Node, scores: ValueId, ops_left: usize) -> Result<ValueId, &'static str> {
        if ops_left == 0 {
            return Err("its scores are scaled and masked too many times");
        }
        if self.graph[scores].ty.shape != node.ty.shape {
            return Err("its scores are broadcast");
        }
        self.scores(scores, ops_left - 1)
    }

    /// Tries one operand of a sum as the scores and the other as a bias, and backtracks if that fails.
    fn biased_scores(
        &mut self,
        sum: &'a Node,
        scores: ValueId,
        bias: ValueId,
        ops_left: usize,
    ) -> Result<ValueId, &'static str> {
        let matched_count = self.matched.len();
        let mask_count = self.masks.len();
        let scale = self.scale;
        self.masks.push(ScoreMask { kind: ScoreMaskKind::Bias, operand: bias, scores_shape: &sum.ty.shape });
        let first_matmul = self.earlier_scores(sum, scores, ops_left);
        if first_matmul.is_err() {
            self.matched.truncate(matched_count);
            self.masks.truncate(mask_count);
            self.scale = scale;
        }
        first_matmul
    }

    fn scale_factor(&self, value: ValueId) -> Result<f64, &'static str> {
        self.constant(value).filter(|factor| factor.is_normal()).ok_or("a scale is not a finite, non-zero constant")
    }

    /// The number that fills a tensor, if one does.
    fn constant(&self, value: ValueId) -> Option<f64> {
        let node = &self.graph[value];
        match &node.op {
            Op::Constant(number) => Some(number.as_f64()),
            Op::Map(Elementwise::Broadcast) | Op::Reshape => self.constant(node.operands[0]),
            _ => None,
        }
    }

    /// The value behind casts to f32 and reshapes that keep the rows. It and all on the way count as matched.
    fn skip_casts(&mut self, value: ValueId) -> ValueId {
        self.skip_casts_to(DType::F32, value)
    }

    /// The same, and behind casts to `dtype`.
    fn skip_casts_to(&mut self, dtype: DType, mut value: ValueId) -> ValueId {
        loop {
            self.matched.push(value);
            let node = &self.graph[value];
            let is_skippable = match node.op {
                Op::Reshape => true,
                Op::Map(Elementwise::Cast) => node.ty.dtype == dtype || node.ty.dtype == DType::F32,
                _ => false,
            };
            if !is_skippable {
                return value;
            }
            let from = &self.graph[node.operands[0]].ty;
            if from.dtype.widened() != DType::F32 || from.shape.last() != node.ty.shape.last() {
                return value;
            }
            value = node.operands[0];
        }
    }

    /// The operands of `value`, if it applies `function`.
    fn elementwise<const N: usize>(&mut self, value: ValueId, function: Elementwise) -> Option<[ValueId; N]> {
        let node = &self.graph[self.skip_casts(value)];
        if node.op == Op::Map(function) { node.operands[..].try_into().ok() } else { None }
    }

    /// The operand of `value`, if it reduces just the last dimension.
    fn row_reduction(&mut self, value: ValueId, reduction: Reduction) -> Option<ValueId> {
        let node = &self.graph[self.skip_casts(value)];
        let axes = vec![node.ty.rank().checked_sub(1)?];
        (node.op == Op::Reduce { reduction, axes }).then(|| self.skip_casts(node.operands[0]))
    }

    fn constant_select(&mut self, value: ValueId, constant: f64) -> Option<ConstantSelect> {
        let [condition, then, otherwise] = self.elementwise(value, Elementwise::Select)?;
        (self.constant(then)? == constant).then_some(ConstantSelect { condition, otherwise })
    }
}
