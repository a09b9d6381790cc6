//! The kernels of flash attention and of its gradients, after Dao's FlashAttention-2: see
//! [`tg_ir::kernel::AttentionLoops`].
//!
//! With `S` for the scores, `P` for their softmax and `dO` for the gradient of the output, there are three kernels:
//!
//! | Rows | Reduces over | Writes |
//! | --- | --- | --- |
//! | queries | keys | the output `P V`, and the log-sum-exp of `S` |
//! | queries | keys | `dQ = dS K`, where `dS = scale P (dO Vᵀ - delta)` |
//! | keys | queries | `dK = dSᵀ Q`, and `dV = Pᵀ dO` |

use super::Fuser;
use super::draft::{ElementAccess, KernelDraft};
use super::indexing::{dims_from_factors, linearize, loop_variable};
use crate::communicate::LocalOp;
use tg_ir::graph::Node;
use tg_ir::ids::{ExprId, ValueId};
use tg_ir::kernel::{Affine, ExprKind, Loop, LoopRole};
use tg_ir::op::{AsOp, Attention, AttentionResult, Elementwise, Factors, Op};
use tg_ir::types::{DType, Scalar};

/// The kernel has a loop for each factor, and then a second one for the head dimension, which its two matmuls run over
/// separately: the first sums over it, and the second has it as its columns.
const INNER_LOOP: usize = Attention::HEAD_DIM;
const COLUMN_LOOP: usize = Attention::HEAD_DIM + 1;
const LOOP_COUNT: usize = COLUMN_LOOP + 1;

impl Fuser<'_> {
    pub(super) fn start_attention_kernel(&mut self, value: ValueId, attention: Attention, result: AttentionResult) {
        if let Some(first) = result.written_with()
            && self.share_kernel_of_result(value, first.index())
        {
            return;
        }
        let graph = self.graph;
        let node = &graph[value];
        let factors = self.attention_factors(node, attention, result);
        let loops = attention_loops(node, &factors, result);
        let inner_indices = factor_indices(&loops, INNER_LOOP);
        let column_indices = factor_indices(&loops, COLUMN_LOOP);
        let kernel = self.new_kernel(value, loops, store_index(node, &factors, &column_indices));
        let further_results = self.take_further_results(value);

        let mut builder = AttentionKernelBuilder {
            fuser: self,
            kernel,
            operands: &node.operands,
            factors,
            inner_indices,
            column_indices,
            attention,
            is_per_key: result.is_per_key(),
        };
        let expr = builder.result(result);
        builder.draft().store.value = expr;
        builder.draft().shard_visibility = attention.shard_visibility;
        for further in further_results {
            builder.add_further_result(further);
        }
    }

    fn attention_factors(&self, node: &Node<LocalOp>, attention: Attention, result: AttentionResult) -> Factors {
        Factors::of(&Op::of_attention(attention, result), &self.graph.operand_types(node), &node.ty)
    }
}

fn attention_loops(node: &Node<LocalOp>, factors: &Factors, result: AttentionResult) -> Vec<Loop> {
    let mut loops = Vec::with_capacity(LOOP_COUNT);
    for (number, factor) in factors.factors.iter().enumerate() {
        let role = match number {
            Attention::BATCH | Attention::KEY_HEADS => LoopRole::Parallel,
            Attention::REPEATS | Attention::QUERIES if !result.is_per_key() => LoopRole::Row,
            Attention::KEYS if result.is_per_key() => LoopRole::Row,
            Attention::HEAD_DIM => LoopRole::Inner,
            _ => LoopRole::Reduced,
        };
        loops.push(Loop { extent: factor.size, role });
    }
    loops.push(Loop { extent: node.ty.shape[node.ty.rank() - 1], role: LoopRole::Column });
    loops
}

/// The index along each factor, with `head_dim_loop` running over the head dimension.
fn factor_indices(loops: &[Loop], head_dim_loop: usize) -> Vec<Affine> {
    (0..Attention::HEAD_DIM).chain([head_dim_loop]).map(|number| loop_variable(loops, number)).collect()
}

fn store_index(node: &Node<LocalOp>, factors: &Factors, column_indices: &[Affine]) -> Affine {
    linearize(LOOP_COUNT, &dims_from_factors(LOOP_COUNT, &factors.result, column_indices), &node.ty.shape)
}

/// Which of a kernel's two matmuls an operand is read for.
#[derive(Clone, Copy)]
enum AttentionMatmul {
    /// That of the scores, which sums over the head dimension. Its epilogue counts too.
    Scores,
    /// That which gives the result.
    Result,
}

/// One kernel while its expressions are written. The draft merges equal ones, so results share their scores.
struct AttentionKernelBuilder<'a, 'graph> {
    fuser: &'a mut Fuser<'graph>,
    kernel: usize,
    operands: &'graph [ValueId],
    factors: Factors,
    /// The index along each factor, with the head dimension as the inner loop and as the columns.
    inner_indices: Vec<Affine>,
    column_indices: Vec<Affine>,
    attention: Attention,
    /// Whether the kernel has a row for each key, and not for each query.
    is_per_key: bool,
}

impl AttentionKernelBuilder<'_, '_> {
    fn result(&mut self, result: AttentionResult) -> ExprId {
        let kind = match result {
            AttentionResult::LogSumExp => {
                let score = self.score();
                return self.draft().expr(ExprKind::LogSumExp(score), DType::F32);
            }
            AttentionResult::Output => ExprKind::SoftmaxAverage {
                scores: self.score(),
                values: self.operand(Attention::V, AttentionMatmul::Result),
                is_guarded: self.attention.is_guarded,
            },
            AttentionResult::DQ => {
                ExprKind::Dot(self.score_gradient(), self.operand(Attention::K, AttentionMatmul::Result))
            }
            AttentionResult::DK => {
                ExprKind::Dot(self.score_gradient(), self.operand(Attention::Q, AttentionMatmul::Result))
            }
            AttentionResult::DV => {
                ExprKind::Dot(self.probability(), self.operand(Attention::OUTPUT_GRADIENT, AttentionMatmul::Result))
            }
        };
        let dtype = self.operand_node(Attention::Q).ty.dtype;
        self.draft().expr(kind, dtype)
    }

    fn add_further_result(&mut self, value: ValueId) {
        let node = &self.fuser.graph[value];
        let (_, result) = node.op.as_op().and_then(Op::attention).expect("it is a result of the same op");
        let factors = self.fuser.attention_factors(node, self.attention, result);
        let at = store_index(node, &factors, &self.column_indices);
        let expr = self.result(result);
        self.draft().add_further_result(value, at, expr);
    }

    /// `S`: the scaled, capped and masked dot product of a query and a key.
    fn score(&mut self) -> ExprId {
        let mut score = match self.attention.softcap {
            Some(cap) => {
                let squashed = self.squashed_score(cap.as_f64());
                self.times(squashed, cap.as_f64())
            }
            None => {
                let dot = self.dot_over_head_dim(Attention::Q, Attention::K);
                self.times(dot, self.attention.scale.as_f64())
            }
        };
        let minus_infinity = self.constant(f64::NEG_INFINITY);
        if self.constant_operand(Attention::MASK) != Some(1) {
            score = self.apply_mask(score, minus_infinity);
        }
        for [lesser, greater] in self.visibility_tests().into_iter().rev() {
            let is_visible = self.draft().expr(ExprKind::IsVisible(lesser, greater), DType::Bool);
            score = self.map(Elementwise::Select, &[is_visible, score, minus_infinity]);
        }
        score
    }

    /// The `tanh` of a soft cap.
    fn squashed_score(&mut self, cap: f64) -> ExprId {
        let dot = self.dot_over_head_dim(Attention::Q, Attention::K);
        let scaled = self.times(dot, self.attention.scale.as_f64() / cap);
        self.map(Elementwise::Tanh, &[scaled])
    }

    /// The pairs of which the first must be at most the second, for a query to see a key.
    fn visibility_tests(&mut self) -> Vec<[ExprId; 2]> {
        let mut tests = Vec::new();
        if !self.sees_every_key() {
            let position = self.operand(Attention::POSITIONS, AttentionMatmul::Scores);
            let last = self.operand(Attention::LAST, AttentionMatmul::Scores);
            tests.push([position, last]);
            if let Some(window) = self.attention.window {
                // This wraps round only for a query that is before every key.
                let reach = self.draft().constant(Scalar::Int(1 - i64::from(window)), DType::I32);
                tests.push([self.draft().map(Elementwise::Add, &[last, reach], DType::I32), position]);
            }
        }
        if let Some(segments) = self.attention.segment_operands(self.operands.len()) {
            let [of_query, of_key] = segments.map(|number| self.operand(number, AttentionMatmul::Scores));
            tests.extend([[of_key, of_query], [of_query, of_key]]);
        }
        tests
    }

    fn times(&mut self, expr: ExprId, factor: f64) -> ExprId {
        let factor = self.constant(factor);
        self.map(Elementwise::Mul, &[expr, factor])
    }

    fn apply_mask(&mut self, score: ExprId, minus_infinity: ExprId) -> ExprId {
        let mask = self.operand(Attention::MASK, AttentionMatmul::Scores);
        if self.operand_node(Attention::MASK).ty.dtype == DType::Bool {
            return self.map(Elementwise::Select, &[mask, score, minus_infinity]);
        }
        if !self.attention.mask_replaces {
            return self.map(Elementwise::Add, &[score, mask]);
        }
        let threshold = self.constant(Attention::HIDDEN);
        let is_hidden = self.draft().map(Elementwise::Le, &[mask, threshold], DType::Bool);
        let biased = self.map(Elementwise::Add, &[score, mask]);
        self.map(Elementwise::Select, &[is_hidden, mask, biased])
    }

    /// Attention that is not causal has constants for both of the vectors that say what a query sees.
    fn sees_every_key(&self) -> bool {
        match (self.constant_operand(Attention::POSITIONS), self.constant_operand(Attention::LAST)) {
            (Some(position), Some(last)) => position <= last && self.attention.window.is_none(),
            _ => false,
        }
    }

    /// `P`: the softmax of the score, from the log-sum-exp that the forward pass found.
    fn probability(&mut self) -> ExprId {
        let log_sum_exp = self.operand(Attention::LOG_SUM_EXP, AttentionMatmul::Scores);
        let least_finite = self.constant(f32::MIN.into());
        let score = self.score();
        // A query that sees nothing has a log-sum-exp of -inf, and must get probabilities of zero, not NaN.
        let log_sum_exp = self.map(Elementwise::Max, &[log_sum_exp, least_finite]);
        let shifted = self.map(Elementwise::Sub, &[score, log_sum_exp]);
        self.map(Elementwise::Exp, &[shifted])
    }

    /// `dS`: the gradient of the dot product of a query and a key.
    fn score_gradient(&mut self) -> ExprId {
        let probability_gradient = self.dot_over_head_dim(Attention::OUTPUT_GRADIENT, Attention::V);
        let delta = self.operand(Attention::DELTA, AttentionMatmul::Scores);
        let probability = self.probability();
        let centred = self.map(Elementwise::Sub, &[probability_gradient, delta]);
        let mut unscaled = self.map(Elementwise::Mul, &[probability, centred]);
        if let Some(cap) = self.attention.softcap {
            let squashed = self.squashed_score(cap.as_f64());
            let square = self.map(Elementwise::Mul, &[squashed, squashed]);
            let one = self.constant(1.0);
            let slope = self.map(Elementwise::Sub, &[one, square]);
            unscaled = self.map(Elementwise::Mul, &[unscaled, slope]);
        }
        self.times(unscaled, self.attention.scale.as_f64())
    }

    /// The dot product of an operand that has a row for each query and one that has a row for each key.
    fn dot_over_head_dim(&mut self, per_query: usize, per_key: usize) -> ExprId {
        let row_operand = if self.is_per_key { per_key } else { per_query };
        let reduced_operand = if self.is_per_key { per_query } else { per_key };
        let row = self.operand(row_operand, AttentionMatmul::Scores);
        let reduced = self.operand(reduced_operand, AttentionMatmul::Scores);
        self.draft().expr(ExprKind::Score(row, reduced), DType::F32)
    }

    fn operand(&mut self, number: usize, matmul: AttentionMatmul) -> ExprId {
        let factor_indices = match matmul {
            AttentionMatmul::Scores => &self.inner_indices,
            AttentionMatmul::Result => &self.column_indices,
        };
        let dims = dims_from_factors(LOOP_COUNT, &self.factors.operands[number], factor_indices);
        let access = ElementAccess::at(LOOP_COUNT, dims, &self.operand_node(number).ty.shape);
        self.fuser.use_value(self.kernel, self.operands[number], ElementAccess { is_matmul_operand: true, ..access })
    }

    fn operand_node(&self, number: usize) -> &Node<LocalOp> {
        &self.fuser.graph[self.operands[number]]
    }

    /// The value of an operand that is an integer or bool constant.
    fn constant_operand(&self, number: usize) -> Option<i64> {
        match self.operand_node(number).op {
            LocalOp::Compute(Op::Constant(Scalar::Int(value))) => Some(value),
            _ => None,
        }
    }

    fn draft(&mut self) -> &mut KernelDraft {
        &mut self.fuser.kernels[self.kernel]
    }

    fn map(&mut self, function: Elementwise, operands: &[ExprId]) -> ExprId {
        self.draft().map(function, operands, DType::F32)
    }

    fn constant(&mut self, value: f64) -> ExprId {
        self.draft().constant(Scalar::Float(value), DType::F32)
    }
}
