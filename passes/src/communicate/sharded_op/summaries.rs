//! A scan or top-k along a sharded dimension. Each rank works on its own interval, and the ranks all-gather only a
//! summary of each: its total, or its k best candidates.

use super::{ShardedOp, ShardedValue, resized};
use crate::communicate::fragment::FragmentBuilder;
use std::ops::Range;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{IndexSet, Layout, Mesh, Placement, held_by};
use tg_ir::op::{Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// The all-gather that joins the summaries of a group along one dimension, in the order of their intervals.
struct SummaryGather {
    /// That of all summaries together.
    shape: Vec<u64>,
    from: Layout,
    to: Layout,
    /// Where this rank's interval begins in the operand.
    interval_start: u64,
    /// Where its summary begins among all.
    summary_start: u64,
}

impl SummaryGather {
    /// A summary is as long as its interval, up to `max_length`.
    fn new(mesh: &Mesh, rank: usize, operand: ShardedValue<'_>, dim: usize, max_length: u64) -> Self {
        let axes = operand.axes_sharding(dim);
        let group = mesh.group(rank, &axes);
        let splits = operand.layout.splits(dim);
        let mut intervals = Vec::with_capacity(group.len());
        for &peer in &group {
            let indices = held_by(mesh, peer, operand.ty.shape[dim], &splits);
            intervals.push(indices.as_interval().expect("a summarised dimension is sharded into intervals"));
        }

        let summary_length = |interval: &Range<u64>| (interval.end - interval.start).min(max_length);
        let mut summaries = Vec::with_capacity(group.len());
        for interval in &intervals {
            let earlier = intervals.iter().filter(|other| other.start < interval.start);
            let start: u64 = earlier.map(summary_length).sum();
            summaries.push(start..start + summary_length(interval));
        }
        let total_length = intervals.iter().map(summary_length).sum();

        let mut from = operand.layout.clone();
        let mut to = operand.layout.clone();
        for &axis in &axes {
            let sets = (0..mesh.size(axis)).map(|coordinate| {
                IndexSet::new(total_length, ranges_at_coordinate(mesh, &group, &summaries, axis, coordinate))
            });
            from.0[axis.index()] = Placement::Split { dim, ranges: sets.collect() };
            to.0[axis.index()] = Placement::Replicated;
        }
        let group_rank = mesh.group_rank(rank, &axes);
        Self {
            shape: resized(operand.ty, dim, total_length).shape,
            from,
            to,
            interval_start: intervals[group_rank].start,
            summary_start: summaries[group_rank].start,
        }
    }
}

/// Of `ranges`, which has one for each rank of `group`, those of the ranks at one coordinate of an axis.
fn ranges_at_coordinate(
    mesh: &Mesh,
    group: &[usize],
    ranges: &[Range<u64>],
    axis: AxisId,
    coordinate: usize,
) -> impl Iterator<Item = Range<u64>> {
    let selected = group.iter().zip(ranges).filter(move |(rank, _)| mesh.coordinate(**rank, axis) == coordinate);
    selected.map(|(_, range)| range.clone())
}

struct LocalTopK {
    indices: ValueId,
    values: ValueId,
}

impl FragmentBuilder<'_> {
    fn gather_summaries(&mut self, summary: ValueId, gather: &SummaryGather) -> ValueId {
        self.reshard_directly(summary, &gather.shape, &gather.from, &gather.to)
    }

    /// Each rank scans its interval, and adds the totals of the intervals before it.
    pub(super) fn sharded_scan(&mut self, sharded: &ShardedOp<'_>, dim: usize, value: ValueId) -> ValueId {
        let gather = SummaryGather::new(self.mesh, self.rank, sharded.operands[0], dim, 1);
        let ty = self.builder.ty(value).clone();
        let sum = Op::Reduce { reduction: Reduction::Sum, axes: vec![dim] };
        // An empty interval has no total.
        let local_total = self.builder.add(sum.clone(), &[value], resized(&ty, dim, ty.shape[dim].min(1)));
        let totals = self.gather_summaries(local_total, &gather);

        // A mask picks the earlier totals, where a slice would give each rank a program of its own.
        let count = self.builder.ty(totals).shape[dim];
        let mut mask_shape = vec![1; ty.rank()];
        mask_shape[dim] = count;
        let positions = self.iota(count, DType::I32);
        let positions = self.builder.reshape(positions, mask_shape);
        let local_position = self.per_rank_scalar(gather.summary_start as i64, DType::I32);
        let is_earlier = self.builder.map(Elementwise::Lt, &[positions, local_position]);
        let zero = self.builder.constant(Scalar::Int(0), ty.dtype);
        let earlier_totals = self.select(is_earlier, totals, zero);
        let carry = self.builder.add(sum, &[earlier_totals], resized(&ty, dim, 1));

        let local_scan = self.builder.add(Op::Scan { axis: dim }, &[value], ty);
        self.builder.map(Elementwise::Add, &[local_scan, carry])
    }

    /// Each rank puts up its own best, and all choose among those. Candidates are in order of index wherever their
    /// values are equal, so ties still go to the lowest.
    pub(super) fn sharded_top_k(&mut self, sharded: &ShardedOp<'_>, dim: usize, value: ValueId) -> ValueId {
        let k = sharded.result.ty.shape[dim];
        let gather = SummaryGather::new(self.mesh, self.rank, sharded.operands[0], dim, k);
        let local = self.local_top_k(value, dim, k);
        let interval_start = self.per_rank_scalar(gather.interval_start as i64, DType::I32);
        let global_indices = self.builder.map(Elementwise::Add, &[local.indices, interval_start]);

        let candidate_values = self.gather_summaries(local.values, &gather);
        let candidate_indices = self.gather_summaries(global_indices, &gather);
        let winners = self.local_top_k(candidate_values, dim, k);
        self.take_along_axis(candidate_indices, winners.indices, dim)
    }

    /// The greatest `k` along `dim`, or all if there are fewer.
    fn local_top_k(&mut self, value: ValueId, dim: usize, k: u64) -> LocalTopK {
        let mut shape = self.builder.ty(value).shape.clone();
        shape[dim] = shape[dim].min(k);
        let indices = self.builder.add(Op::TopK { axis: dim }, &[value], TensorType::new(DType::I32, shape));
        LocalTopK { indices, values: self.take_along_axis(value, indices, dim) }
    }

    fn take_along_axis(&mut self, table: ValueId, indices: ValueId, dim: usize) -> ValueId {
        let ty = TensorType::new(self.dtype(table), self.builder.ty(indices).shape.clone());
        let index_labels: Vec<u8> = (b'a'..).take(ty.rank()).collect();
        let mut table_labels = index_labels.clone();
        table_labels[dim] = b'Z';
        let subscripts = Subscripts { operands: vec![table_labels, index_labels.clone()], result: index_labels };
        self.builder.add(Op::Gather(subscripts), &[table, indices], ty)
    }
}
