//! Attention that is sharded along the sequence.
//!
//! Where the keys are, each rank attends to its own keys, and the ranks all-gather the log-sum-exp of their scores. A rank then rescales
//! its output by its share of the softmax's denominator, which makes it a partial sum of the whole output.

use super::{ShardedOp, resized};
use crate::communicate::fragment::FragmentBuilder;
use crate::cost::visible_share_of_shard;
use tg_ir::ids::ValueId;
use tg_ir::layout::{Mesh, Placement, ShardRanges};
use tg_ir::op::{Attention, AttentionResult, Elementwise, Op, Reduction, VisibleShare};
use tg_ir::types::{DType, Scalar, TensorType};

pub const KEYS_OPERAND: usize = 1;
pub const KEY_SEQUENCE_DIM: usize = 2;
/// The last dimension of attention's results. A log-sum-exp has size 1 there, so those of the ranks are joined along
/// it.
pub const LOG_SUM_EXP_DIM: usize = 4;

/// The op, which if it is causal attention with a window or over part of the sequence also tells what share of its scores the busiest
/// rank computes. All ranks are told that share, so that they can still run one program.
pub(super) fn with_shard_visibility(sharded: &ShardedOp<'_>, mesh: &Mesh) -> Op {
    let Some((attention, result)) = sharded.op.attention() else { return sharded.op.clone() };
    let queries = sharded.operands[Attention::LAST];
    let keys = sharded.operands[Attention::POSITIONS];
    if queries.ty.rank() == 0 || keys.ty.rank() == 0 {
        return sharded.op.clone();
    }
    let query_dim = queries.ty.rank() - 1;
    let axes = [queries.axes_sharding(query_dim), keys.axes_sharding(0)].concat();
    if axes.is_empty() && attention.window.is_none() {
        return sharded.op.clone();
    }
    // Positions rise along each axis, so the busiest rank is at a corner of the mesh.
    let mut corners = vec![0];
    for axis in axes {
        let opposite: Vec<usize> = corners.iter().map(|&rank| mesh.peer(rank, &[axis], mesh.size(axis) - 1)).collect();
        corners.extend(opposite);
    }
    let share_of = |rank| {
        visible_share_of_shard(attention.window, &queries.shard(mesh, rank).0[query_dim], &keys.shard(mesh, rank).0[0])
    };
    let busiest = corners.into_iter().map(share_of).fold(0.0, f64::max);
    Op::of_attention(Attention { shard_visibility: Some(VisibleShare::new(busiest)), ..attention }, result)
}

impl FragmentBuilder<'_> {
    /// This rank's partial sum of the output, or the log-sum-exp over all keys. `ty` is the local type of either.
    pub(super) fn attention_over_sharded_keys(
        &mut self,
        sharded: &ShardedOp<'_>,
        attention: Attention,
        result: AttentionResult,
        operands: &[ValueId],
        ty: TensorType,
    ) -> ValueId {
        // A rank may see no key for a query that other ranks do have keys for.
        let guarded = Attention { is_guarded: true, ..attention };
        let lse_type = TensorType { dtype: DType::F32, ..resized(&ty, LOG_SUM_EXP_DIM, 1) };
        let mut local_output = None;
        if result != AttentionResult::LogSumExp {
            let output_op = Op::of_attention(guarded, AttentionResult::Output);
            local_output = Some(self.builder.add(output_op, operands, ty));
        }
        let lse_op = Op::of_attention(guarded, AttentionResult::LogSumExp);
        let local_lse = self.builder.add(lse_op, operands, lse_type.clone());
        let all_lse = self.all_gather_log_sum_exp(sharded, local_lse);

        // The maximum is subtracted so that nothing overflows. It is kept finite, since -inf less -inf would be NaN.
        let max = self.reduce_over_ranks(Reduction::Max, all_lse, lse_type.clone());
        let least_finite = self.builder.constant(Scalar::Float(f32::MIN.into()), DType::F32);
        let max = self.builder.map(Elementwise::Max, &[max, least_finite]);
        let all_weights = self.exp_of_difference(all_lse, max);
        let local_weight = self.exp_of_difference(local_lse, max);
        let mut denominator = self.reduce_over_ranks(Reduction::Sum, all_weights, lse_type);

        let Some(local_output) = local_output else {
            let logarithm = self.builder.map(Elementwise::Log, &[denominator]);
            return self.builder.map(Elementwise::Add, &[max, logarithm]);
        };
        if attention.is_guarded {
            // The denominator is at least 1, unless no key is seen.
            let one = self.builder.constant(Scalar::Int(1), DType::F32);
            denominator = self.builder.map(Elementwise::Max, &[denominator, one]);
        }
        let wide_output = self.builder.cast(local_output, DType::F32);
        let share = self.builder.map(Elementwise::Div, &[local_weight, denominator]);
        let partial_output = self.builder.map(Elementwise::Mul, &[wide_output, share]);
        self.builder.cast(partial_output, sharded.result.ty.dtype)
    }

    fn all_gather_log_sum_exp(&mut self, sharded: &ShardedOp<'_>, local_lse: ValueId) -> ValueId {
        let axes = sharded.summary_axes();
        let group_size = self.mesh.group_size(&axes) as u64;
        let shape = resized(sharded.result.ty, LOG_SUM_EXP_DIM, group_size).shape;
        let mut from = sharded.result.layout.clone();
        let mut to = sharded.result.layout.clone();
        let mut outer_sizes = Vec::new();
        for &axis in &axes {
            let ranges = ShardRanges::even(group_size, &outer_sizes, self.mesh.size(axis));
            from.0[axis.index()] = Placement::split(LOG_SUM_EXP_DIM, ranges);
            to.0[axis.index()] = Placement::Replicated;
            outer_sizes.push(self.mesh.size(axis));
        }
        self.reshard_directly(local_lse, &shape, &from, &to)
    }

    fn reduce_over_ranks(&mut self, reduction: Reduction, gathered: ValueId, ty: TensorType) -> ValueId {
        self.builder.add(Op::Reduce { reduction, axes: vec![LOG_SUM_EXP_DIM] }, &[gathered], ty)
    }

    fn exp_of_difference(&mut self, value: ValueId, subtrahend: ValueId) -> ValueId {
        let difference = self.builder.map(Elementwise::Sub, &[value, subtrahend]);
        self.builder.map(Elementwise::Exp, &[difference])
    }
}
