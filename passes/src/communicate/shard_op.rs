//! A partitioned op as it runs on one device's shards. Most ops are just themselves with smaller shapes; those here
//! depend on where the shard lies.

use super::fragment::Fragment;
use std::ops::Range;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{IndexSet, Layout, Placement, Shard, ShardRanges, held_by};
use tg_ir::op::{Attention, AttentionResult, Elementwise, Op, Reduction, Stride, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType};

/// A partitioned op: all that its fragments depend on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placed<'a> {
    pub op: &'a Op,
    pub operands: Vec<(&'a TensorType, &'a Layout)>,
    pub ty: &'a TensorType,
    pub layout: &'a Layout,
}

impl Placed<'_> {
    /// For a scan, top-k or attention, the mesh axes along which devices combine their summaries.
    pub fn combined_axes(&self) -> Vec<AxisId> {
        match self.op {
            Op::Scan { axis } | Op::TopK { axis } => self.operands[0].1.splits(*axis).iter().map(|cut| cut.0).collect(),
            op if op.attention().is_some_and(|(_, result)| !result.is_gradient()) => {
                self.operands[1].1.splits(2).iter().map(|cut| cut.0).collect()
            }
            _ => vec![],
        }
    }
}

fn resized(ty: &TensorType, axis: usize, size: u64) -> TensorType {
    let mut ty = ty.clone();
    ty.shape[axis] = size;
    ty
}

impl Fragment<'_> {
    /// Builds this device's shard of the result from its shards of the operands.
    pub fn compute(&mut self, placed: &Placed<'_>) -> ValueId {
        let held: Vec<Shard> =
            placed.operands.iter().map(|(ty, layout)| layout.shard(&ty.shape, self.mesh, self.rank)).collect();
        let mut operands: Vec<ValueId> = (held.iter().zip(&placed.operands).enumerate())
            .map(|(number, (shard, (ty, _)))| {
                self.builder.add(Op::Input(number), &[], TensorType::new(ty.dtype, shard.shape()))
            })
            .collect();
        let result = placed.layout.shard(&placed.ty.shape, self.mesh, self.rank);
        let ty = TensorType::new(placed.ty.dtype, result.shape());
        let combines = !placed.combined_axes().is_empty();
        let op = match placed.op {
            Op::Reshard => return self.reshard(operands[0], &placed.ty.shape, placed.operands[0].1, placed.layout),
            Op::Scan { axis } if combines => return self.scan(placed, *axis, operands[0]),
            Op::TopK { axis } if combines => return self.top_k(placed, *axis, operands[0]),
            op if combines && let Some((attention, result)) = op.attention() => {
                return self.attend(placed, attention, result, &operands, ty);
            }
            _ if ty.elements() == 0 => return self.builder.splat(Scalar::Int(0), ty),
            Op::Iota => return self.positions(&result.0[0], ty.dtype),
            Op::Slice(strides) => {
                let first = |dim: usize| result.0[dim].runs().next().map_or(0, |run| run.start);
                let stride = |(dim, &Stride { start, step }): (usize, &Stride)| Stride {
                    start: held[0].0[dim].rank(start.wrapping_add_signed(step * first(dim) as i64)),
                    step: if ty.shape[dim] == 1 { 1 } else { step },
                };
                Op::Slice(strides.iter().enumerate().map(stride).collect())
            }
            Op::Pad { before, value } => Op::Pad {
                before: before.iter().zip(&result.0).map(|(&count, set)| set.rank(count)).collect(),
                value: *value,
            },
            Op::Window { axis, stride, .. } => {
                let first = result.0[*axis].runs().next().map_or(0, |run| run.start);
                let start = held[0].0[*axis].rank(first * stride);
                operands[0] = self.slice(operands[0], *axis, start..held[0].0[*axis].len());
                placed.op.clone()
            }
            Op::Gather(_) if ty.dtype.is_float() => return self.look_up(placed.op, &operands, &held[0], ty),
            op => {
                if let Some(dim) = op.looked_up() {
                    operands[1] = self.places(operands[1], &held[0].0[dim]);
                }
                op.clone()
            }
        };
        self.builder.add(op, &operands, ty)
    }

    /// A lookup of floats in a table of which this device has the shard `held`. What another device has is -0.0 here, so
    /// that the sum over the devices is a copy of its bits.
    fn look_up(&mut self, op: &Op, operands: &[ValueId], held: &Shard, ty: TensorType) -> ValueId {
        let (Op::Gather(subscripts), Some(dim)) = (op, op.looked_up()) else { unreachable!("the op is a gather") };
        let rows = &held.0[dim];
        let nothing = Scalar::Float(-0.0);
        if rows.is_empty() && rows.size() > 0 {
            return self.builder.splat(nothing, ty);
        }
        let places = self.places(operands[1], rows);
        let found = self.builder.add(op.clone(), &[operands[0], places], ty.clone());
        if rows.is_full() {
            return found;
        }
        // The places, with their dimensions where the result has them.
        let labels = &subscripts.operands[1];
        let own_dim = |label: &u8| labels.iter().position(|own| own == label);
        let order: Vec<usize> = subscripts.result.iter().filter_map(own_dim).collect();
        let size = |dim: usize| self.builder.ty(places).shape[dim];
        let ordered = TensorType::new(DType::I64, order.iter().map(|&dim| size(dim)).collect::<Vec<_>>());
        let aligned: Vec<u64> = subscripts.result.iter().map(|label| own_dim(label).map_or(1, size)).collect();
        let places = self.builder.add(Op::Transpose(order), &[places], ordered);
        let places = self.builder.reshape(places, aligned);

        let zero = self.builder.constant(Scalar::Int(0), DType::I64);
        let is_elsewhere = self.builder.map(Elementwise::Lt, &[places, zero]);
        let nothing = self.builder.constant(nothing, ty.dtype);
        self.builder.map(Elementwise::Select, &[is_elsewhere, nothing, found])
    }

    fn slice(&mut self, value: ValueId, axis: usize, range: Range<u64>) -> ValueId {
        let ty = resized(self.builder.ty(value), axis, range.end - range.start);
        let mut strides = vec![Stride::WHOLE; ty.rank()];
        strides[axis].start = range.start;
        self.builder.add(Op::Slice(strides), &[value], ty)
    }

    /// The interval of the combined dimension that each member of this device's group has.
    fn intervals(&self, placed: &Placed<'_>, axis: usize) -> Vec<Range<u64>> {
        let (ty, layout) = placed.operands[0];
        let interval = |rank| held_by(self.mesh, rank, ty.shape[axis], &layout.splits(axis)).as_interval();
        let group = self.mesh.group(self.rank, &placed.combined_axes());
        group.into_iter().map(|rank| interval(rank).expect("a combined dimension is cut into intervals")).collect()
    }

    /// Joins the summaries of all members along `axis`, in the order of their intervals. A member whose interval has
    /// `n` positions has `length(n)` of them. Also gives where this device's own summary begins.
    fn gather_summaries(
        &mut self,
        placed: &Placed<'_>,
        axis: usize,
        own: ValueId,
        length: impl Fn(u64) -> u64,
    ) -> (ValueId, u64) {
        let (mesh, axes, intervals) = (self.mesh, placed.combined_axes(), self.intervals(placed, axis));
        let length = |interval: &Range<u64>| length(interval.end - interval.start);
        let start = |of: &Range<u64>| intervals.iter().filter(|other| other.start < of.start).map(length).sum::<u64>();
        let places: Vec<Range<u64>> =
            intervals.iter().map(|interval| start(interval)..start(interval) + length(interval)).collect();
        let (ty, layout) = placed.operands[0];
        let shape = resized(ty, axis, intervals.iter().map(length).sum()).shape;
        let (mut from, mut to) = (layout.clone(), layout.clone());
        let group = mesh.group(self.rank, &axes);
        for &along in &axes {
            let set = |coordinate| {
                let members =
                    group.iter().zip(&places).filter(|(rank, _)| mesh.coordinate(**rank, along) == coordinate);
                IndexSet::new(shape[axis], members.map(|(_, places)| places.clone()))
            };
            from.0[along.index()] =
                Placement::Split { dim: axis, cut: (0..mesh.size(along)).map(set).collect::<ShardRanges>() };
            to.0[along.index()] = Placement::Replicated;
        }
        (self.reshard(own, &shape, &from, &to), places[mesh.group_rank(self.rank, &axes)].start)
    }

    /// Each device scans its interval, and adds the totals of the intervals before it.
    fn scan(&mut self, placed: &Placed<'_>, axis: usize, value: ValueId) -> ValueId {
        let ty = self.builder.ty(value).clone();
        let sum = Op::Reduce { reduction: Reduction::Sum, axes: vec![axis] };
        let total = self.builder.add(sum.clone(), &[value], resized(&ty, axis, ty.shape[axis].min(1)));
        let (totals, own) = self.gather_summaries(placed, axis, total, |positions| positions.min(1));
        let count = self.builder.ty(totals).shape[axis];
        let numbers = self.iota(count, DType::I32);
        let numbers =
            self.builder.reshape(numbers, resized(&TensorType::new(ty.dtype, vec![1; ty.rank()]), axis, count).shape);
        let own = self.own_scalar(own as i64, DType::I32);
        let is_earlier = self.builder.map(Elementwise::Lt, &[numbers, own]);
        let zero = self.builder.constant(Scalar::Int(0), ty.dtype);
        let earlier = self.builder.map(Elementwise::Select, &[is_earlier, totals, zero]);
        let carried = self.builder.add(sum, &[earlier], resized(&ty, axis, 1));
        let running = self.builder.add(Op::Scan { axis }, &[value], ty);
        self.builder.map(Elementwise::Add, &[running, carried])
    }

    /// Each device puts up its own best, and all choose among those. Candidates are in order of position wherever
    /// their values are equal, so ties still go to the lowest.
    fn top_k(&mut self, placed: &Placed<'_>, axis: usize, value: ValueId) -> ValueId {
        let k = placed.ty.shape[axis];
        let (places, best) = self.best(value, axis, k);
        let start = self.intervals(placed, axis)[self.mesh.group_rank(self.rank, &placed.combined_axes())].start;
        let start = self.own_scalar(start as i64, DType::I32);
        let positions = self.builder.map(Elementwise::Add, &[places, start]);
        let [candidates, positions] =
            [best, positions].map(|own| self.gather_summaries(placed, axis, own, |positions| positions.min(k)).0);
        let (winners, _) = self.best(candidates, axis, k);
        self.take_along(positions, winners, axis)
    }

    /// Each device attends to its own keys. Once all know the log total of all keys, each scales its average to be a part
    /// of the whole one.
    fn attend(
        &mut self,
        placed: &Placed<'_>,
        attention: Attention,
        result: AttentionResult,
        operands: &[ValueId],
        ty: TensorType,
    ) -> ValueId {
        let axes = placed.combined_axes();
        // A device may see no key for a query that other devices do have keys for.
        let giving = |result| Op::of_attention(Attention { is_guarded: true, ..attention }, result);
        let totals = TensorType { dtype: DType::F32, ..resized(&ty, 4, 1) };
        let average = (result != AttentionResult::LogSumExp)
            .then(|| self.builder.add(giving(AttentionResult::Output), operands, ty));
        let own = self.builder.add(giving(AttentionResult::LogSumExp), operands, totals.clone());
        let (mut from, mut to, mut outer) = (placed.layout.clone(), placed.layout.clone(), Vec::new());
        let shape = resized(placed.ty, 4, self.mesh.group_size(&axes) as u64).shape;
        for &axis in &axes {
            from.0[axis.index()] = Placement::split(4, ShardRanges::even(shape[4], &outer, self.mesh.size(axis)));
            to.0[axis.index()] = Placement::Replicated;
            outer.push(self.mesh.size(axis));
        }
        let all = self.reshard(own, &shape, &from, &to);
        let builder = &mut self.builder;
        let reduce = |reduction| Op::Reduce { reduction, axes: vec![4] };
        let (top, least) =
            (builder.add(reduce(Reduction::Max), &[all], totals.clone()), Scalar::Float(f32::MIN.into()));
        let least = builder.constant(least, DType::F32);
        let top = builder.map(Elementwise::Max, &[top, least]);
        let [all, own] = [all, own].map(|totals| {
            let lowered = builder.map(Elementwise::Sub, &[totals, top]);
            builder.map(Elementwise::Exp, &[lowered])
        });
        let mut total = builder.add(reduce(Reduction::Sum), &[all], totals);
        let Some(average) = average else {
            let logarithm = builder.map(Elementwise::Log, &[total]);
            return builder.map(Elementwise::Add, &[top, logarithm]);
        };
        if attention.is_guarded {
            // The total is at least 1, unless no key is seen.
            let one = builder.constant(Scalar::Int(1), DType::F32);
            total = builder.map(Elementwise::Max, &[total, one]);
        }
        let factors = [builder.cast(average, DType::F32), builder.map(Elementwise::Div, &[own, total])];
        let part = builder.map(Elementwise::Mul, &factors);
        builder.cast(part, placed.ty.dtype)
    }

    /// The places and values of the greatest `k` along `axis`, or of all if there are fewer.
    fn best(&mut self, value: ValueId, axis: usize, k: u64) -> (ValueId, ValueId) {
        let ty = self.builder.ty(value);
        let ty = TensorType::new(DType::I32, resized(ty, axis, ty.shape[axis].min(k)).shape);
        let places = self.builder.add(Op::TopK { axis }, &[value], ty);
        (places, self.take_along(value, places, axis))
    }

    fn take_along(&mut self, table: ValueId, places: ValueId, axis: usize) -> ValueId {
        let ty = TensorType::new(self.builder.ty(table).dtype, self.builder.ty(places).shape.clone());
        let result: Vec<u8> = (b'a'..).take(ty.rank()).collect();
        let mut looked_up = result.clone();
        looked_up[axis] = b'Z';
        self.builder.add(
            Op::Gather(Subscripts { operands: vec![looked_up, result.clone()], result }),
            &[table, places],
            ty,
        )
    }
}
