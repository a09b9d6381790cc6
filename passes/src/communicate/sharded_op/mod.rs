//! A partitioned op as it runs on one rank's shards.
//!
//! Most ops are just themselves with smaller shapes. Those here depend on where the shard lies: an iota, slice, pad,
//! window, gather or scatter turns global indices into local ones, and a scan, top-k or attention over a sharded
//! dimension all-gathers a small summary of each shard. A sort, a grouped matmul and the routing of its rows are spelt
//! out as several steps.

mod attention;
mod counting_sort;
mod gather;
mod grouped;
mod routed;
mod sort;
mod summaries;

use super::fragment::FragmentBuilder;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{IndexSet, Layout, Mesh, Shard};
use tg_ir::op::{Attention, GroupedMatmul, Op, Stride};
use tg_ir::types::{Scalar, TensorType};

pub use attention::LOG_SUM_EXP_DIM;

/// The type and the layout of a value of a partitioned graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShardedValue<'a> {
    pub ty: &'a TensorType,
    pub layout: &'a Layout,
}

impl ShardedValue<'_> {
    pub fn shard(self, mesh: &Mesh, rank: usize) -> Shard {
        self.layout.shard(&self.ty.shape, mesh, rank)
    }

    /// The mesh axes that shard one dimension.
    pub fn axes_sharding(self, dim: usize) -> Vec<AxisId> {
        self.layout.splits(dim).into_iter().map(|(axis, _)| axis).collect()
    }
}

/// A partitioned op: all that its fragments depend on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ShardedOp<'a> {
    pub op: &'a Op,
    pub operands: Vec<ShardedValue<'a>>,
    pub result: ShardedValue<'a>,
}

impl<'a> ShardedOp<'a> {
    pub fn operands_and_result(&self) -> impl Iterator<Item = ShardedValue<'a>> {
        self.operands.iter().copied().chain([self.result])
    }

    /// The tensor of a grouped matmul whose first dimension runs over the groups.
    pub fn with_groups(&self, form: GroupedMatmul) -> ShardedValue<'a> {
        if form == GroupedMatmul::Weights { self.result } else { self.operands[GroupedMatmul::OTHER] }
    }

    /// For a scan, top-k or attention, the mesh axes along which ranks all-gather their summaries.
    pub fn summary_axes(&self) -> Vec<AxisId> {
        match self.op {
            Op::Scan { axis: dim } | Op::TopK { axis: dim } => self.operands[0].axes_sharding(*dim),
            op if op.attention().is_some_and(|(_, result)| !result.is_gradient()) => {
                // Along an axis that shards the queries too, this is one step of a ring, which joins its steps itself.
                let of_queries = self.operands[Attention::Q].axes_sharding(Attention::QUERIES);
                let mut axes = self.operands[attention::KEYS_OPERAND].axes_sharding(attention::KEY_SEQUENCE_DIM);
                axes.retain(|axis| !of_queries.contains(axis));
                axes
            }
            _ => vec![],
        }
    }
}

fn resized(ty: &TensorType, dim: usize, size: u64) -> TensorType {
    let mut ty = ty.clone();
    ty.shape[dim] = size;
    ty
}

fn first_index(indices: &IndexSet) -> u64 {
    indices.runs().next().map_or(0, |run| run.start)
}

/// The slice of the shard `operand` that gives the shard `result` of the slice `strides` of the whole.
fn local_slice(strides: &[Stride], operand: &Shard, result: &Shard) -> Op {
    let mut local_strides = Vec::with_capacity(strides.len());
    for (dim, &Stride { start, step }) in strides.iter().enumerate() {
        let global_start = start.wrapping_add_signed(step * first_index(&result.0[dim]) as i64);
        let step = if result.0[dim].len() == 1 { 1 } else { step };
        local_strides.push(Stride { start: operand.0[dim].rank(global_start), step });
    }
    Op::Slice(local_strides)
}

impl FragmentBuilder<'_> {
    /// Builds this rank's shard of the result from its shards of the operands.
    pub fn sharded_op(&mut self, sharded: &ShardedOp<'_>) -> ValueId {
        let mut operand_shards = Vec::with_capacity(sharded.operands.len());
        let mut operands = Vec::with_capacity(sharded.operands.len());
        for (number, operand) in sharded.operands.iter().enumerate() {
            let shard = operand.shard(self.mesh, self.rank);
            operands.push(self.operand(number, operand.ty.dtype, &shard));
            operand_shards.push(shard);
        }
        let result_shard = sharded.result.shard(self.mesh, self.rank);
        let ty = TensorType::new(sharded.result.ty.dtype, result_shard.shape());
        let gathers_summaries = !sharded.summary_axes().is_empty();

        let op = &attention::with_shard_visibility(sharded, self.mesh);
        match op {
            // Other ranks count on these, so they run even if this rank's result is empty.
            Op::Reshard => {
                let ShardedValue { ty, layout } = sharded.result;
                self.reshard_directly(operands[0], &ty.shape, sharded.operands[0].layout, layout)
            }
            Op::Routed(routed) => self.routed_op(sharded, routed, &operands, ty),
            Op::Scan { axis } if gathers_summaries => self.sharded_scan(sharded, *axis, operands[0]),
            Op::TopK { axis } if gathers_summaries => self.sharded_top_k(sharded, *axis, operands[0]),
            _ if gathers_summaries && let Some((attention, result)) = op.attention() => {
                self.attention_over_sharded_keys(sharded, attention, result, &operands, ty)
            }

            _ if ty.elements() == 0 => self.builder.splat(Scalar::Int(0), ty),
            Op::Grouped(form) => {
                let groups = sharded.with_groups(*form).shard(self.mesh, self.rank);
                let rows = self.builder.ty(operands[GroupedMatmul::IDS]).elements();
                let mean_rows = rows as f64 / groups.0[0].size().max(1) as f64;
                self.grouped_matmul(*form, &operands, &groups.0[0], mean_rows, ty)
            }
            Op::ArgSort { axis } => self.argsort(operands[0], *axis),
            Op::Iota => self.global_indices(&result_shard.0[0], ty.dtype),
            Op::Slice(strides) => {
                let slice = local_slice(strides, &operand_shards[0], &result_shard);
                self.builder.add(slice, &operands, ty)
            }
            Op::Pad { before, value } => {
                // The rank pads with only as many of the leading elements as are in its shard of the result.
                let dims = before.iter().zip(&result_shard.0);
                let before = dims.map(|(&count, indices)| indices.rank(count)).collect();
                self.builder.add(Op::Pad { before, value: *value }, &operands, ty)
            }
            Op::Window { axis, stride, .. } => {
                // The operand's shard may begin before the first window of this rank does.
                let first_window = first_index(&result_shard.0[*axis]);
                let start = operand_shards[0].0[*axis].rank(first_window * stride);
                operands[0] = self.drop_leading(operands[0], *axis, start);
                self.builder.add(op.clone(), &operands, ty)
            }
            Op::Gather(_) if ty.dtype.is_float() => self.float_gather(op, &operands, &operand_shards[0], ty),
            _ => {
                // An index of another rank's row falls out of range, so a gather gives zero and a scatter drops it.
                if let Some(dim) = op.lookup_dim() {
                    operands[1] = self.local_indices(operands[1], &operand_shards[0].0[dim]);
                }
                self.builder.add(op.clone(), &operands, ty)
            }
        }
    }

    /// `value` without its first `count` elements along `dim`.
    fn drop_leading(&mut self, value: ValueId, dim: usize, count: u64) -> ValueId {
        let whole = self.builder.ty(value);
        let ty = resized(whole, dim, whole.shape[dim] - count);
        let mut strides = vec![Stride::WHOLE; ty.rank()];
        strides[dim].start = count;
        self.builder.add(Op::Slice(strides), &[value], ty)
    }
}
