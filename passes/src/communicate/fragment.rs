//! Builds a fragment: the part of one rank's graph that one partitioned op becomes.
//!
//! Whatever depends on where the rank's shard lies, and not only on its extents, goes into the fragment's table. Ranks
//! whose fragments then have equal graphs can share a program. The table does the job of XLA's `partition-id`.
//!
//! A *global* index counts along a dimension of the whole tensor, and a *local* one along the rank's packed shard.

use super::local_graph::LocalOp;
use super::strided_copy::{self, RankOffset, StridedCopy};
use crate::simplify::SimplifyingBuilder;
use tg_ir::ids::{AxisId, SlotId, ValueId};
use tg_ir::layout::{IndexSet, Mesh, Shard};
use tg_ir::op::{Elementwise, Op, Reduction, Subscripts};
use tg_ir::types::{DType, Scalar, TensorType, gcd};

/// The widest access of any GPU kernel; a CPU does not mind alignment.
const WIDEST_ACCESS_BYTES: u64 = 16;

/// The local index of an element that another rank holds. It stays negative even once whole periods have been added to
/// it, and is far from overflow.
const NOT_IN_SHARD: i64 = -4 * TensorType::MAX_ELEMENTS as i64;

pub struct FragmentBuilder<'a> {
    pub mesh: &'a Mesh,
    pub rank: usize,
    pub is_cpu: bool,
    /// Its `Input` nodes stand for the op's operands.
    pub builder: SimplifyingBuilder<LocalOp>,
    pub table: Vec<i64>,
}

/// How an index is renumbered from one periodic numbering to another.
#[derive(Clone, Copy)]
struct PeriodChange {
    periods: u64,
    old_period: u64,
    new_period: u64,
}

impl<'a> FragmentBuilder<'a> {
    pub fn new(mesh: &'a Mesh, rank: usize, is_cpu: bool) -> Self {
        Self { mesh, rank, is_cpu, builder: SimplifyingBuilder::default(), table: vec![] }
    }

    /// This rank's number within its group along `axes`.
    pub fn group_rank(&self, axes: &[AxisId]) -> usize {
        self.mesh.group_rank(self.rank, axes)
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.builder.ty(value).dtype
    }

    /// The rank's shard of operand `number` of the op.
    pub fn operand(&mut self, number: usize, dtype: DType, shard: &Shard) -> ValueId {
        self.builder.add(Op::Input(number), &[], TensorType::new(dtype, shard.shape()))
    }

    fn add_to_table(&mut self, value: i64) -> SlotId {
        self.table.push(value);
        SlotId::new(self.table.len() - 1)
    }

    /// A scalar that differs from rank to rank.
    pub fn per_rank_scalar(&mut self, value: i64, dtype: DType) -> ValueId {
        let slot = self.add_to_table(value);
        let word = self.builder.push(LocalOp::Table(slot), &[], TensorType::new(DType::I64, []));
        self.builder.cast(word, dtype)
    }

    /// `function(value, constant)`, for a constant that is the same on all ranks.
    pub fn map_with_constant(&mut self, function: Elementwise, value: ValueId, constant: u64) -> ValueId {
        let constant = self.builder.constant(Scalar::Int(constant as i64), self.dtype(value));
        self.builder.map(function, &[value, constant])
    }

    pub fn select(&mut self, condition: ValueId, if_true: ValueId, if_false: ValueId) -> ValueId {
        self.builder.map(Elementwise::Select, &[condition, if_true, if_false])
    }

    pub fn iota(&mut self, length: u64, dtype: DType) -> ValueId {
        self.builder.add(Op::Iota, &[], TensorType::new(dtype, [length]))
    }

    /// A gather that keeps the table's type.
    pub fn gather(&mut self, subscripts: &str, table: ValueId, indices: ValueId, shape: &[u64]) -> ValueId {
        let op = Op::Gather(Subscripts::parse(subscripts).expect("they are well formed"));
        self.builder.add(op, &[table, indices], TensorType::new(self.dtype(table), shape))
    }

    /// Reduces one dimension away. Bools are counted.
    pub fn reduce_away(&mut self, reduction: Reduction, value: ValueId, axis: usize) -> ValueId {
        let terms = self.builder.cast(value, DType::I32);
        let mut shape = self.builder.ty(terms).shape.clone();
        shape[axis] = 1;
        let ty = TensorType::new(DType::I32, shape.clone());
        let total = self.builder.add(Op::Reduce { reduction, axes: vec![axis] }, &[terms], ty);
        shape.remove(axis);
        self.builder.reshape(total, shape)
    }

    /// The global indices that `held` has, as a vector.
    pub fn global_indices(&mut self, held: &IndexSet, dtype: DType) -> ValueId {
        let local_indices = self.iota(held.len(), dtype);
        if held.is_full() || held.is_empty() {
            return local_indices;
        }
        let change = PeriodChange {
            periods: held.size() / held.period(),
            old_period: held.per_period(),
            new_period: held.period(),
        };
        self.renumber(local_indices, change, |this, local| this.local_to_global_in_period(local, held, dtype))
    }

    /// Adds to each index the number of elements that the shard skips before the run that the index is in.
    fn local_to_global_in_period(&mut self, local: ValueId, held: &IndexSet, dtype: DType) -> ValueId {
        let mut skipped = None;
        for run in held.pattern() {
            let local_start = held.rank(run.start);
            let mut skipped_so_far = self.per_rank_scalar((run.start - local_start) as i64, dtype);
            if let Some(skipped_before_earlier_runs) = skipped {
                let is_in_earlier_run = self.map_with_constant(Elementwise::Lt, local, local_start);
                skipped_so_far = self.select(is_in_earlier_run, skipped_before_earlier_runs, skipped_so_far);
            }
            skipped = Some(skipped_so_far);
        }
        match skipped {
            Some(skipped) => self.builder.map(Elementwise::Add, &[local, skipped]),
            None => local,
        }
    }

    /// The local index of each of `global_indices` in a shard that has `held`. One that it lacks ends up out of range.
    pub fn local_indices(&mut self, global_indices: ValueId, held: &IndexSet) -> ValueId {
        if held.is_full() || held.is_empty() {
            return global_indices;
        }
        // The indices are data and may be anything, so they are clamped before arithmetic that could overflow.
        let wide = self.builder.cast(global_indices, DType::I64);
        let not_in_shard = self.builder.constant(Scalar::Int(NOT_IN_SHARD), DType::I64);
        let capped = self.map_with_constant(Elementwise::Min, wide, held.size());
        let clamped = self.builder.map(Elementwise::Max, &[capped, not_in_shard]);
        let change = PeriodChange {
            periods: held.size() / held.period(),
            old_period: held.period(),
            new_period: held.per_period(),
        };
        self.renumber(clamped, change, |this, global| this.global_to_local_in_period(global, held, not_in_shard))
    }

    /// Tests each index against each run. Only where a run starts is in the table; its length is a constant.
    fn global_to_local_in_period(&mut self, global: ValueId, held: &IndexSet, not_in_shard: ValueId) -> ValueId {
        let mut local = not_in_shard;
        for run in held.pattern() {
            let just_before_run = self.per_rank_scalar(run.start as i64 - 1, DType::I64);
            // The elements of the run are numbered from 1 here.
            let ordinal = self.builder.map(Elementwise::Sub, &[global, just_before_run]);
            let is_before_start = self.map_with_constant(Elementwise::Lt, ordinal, 1);
            let is_before_end = self.map_with_constant(Elementwise::Le, ordinal, run.end - run.start);
            let local_base = held.rank(run.start).wrapping_sub(1);
            let in_run = self.map_with_constant(Elementwise::Add, ordinal, local_base);
            let unless_before_start = self.select(is_before_end, in_run, local);
            local = self.select(is_before_start, local, unless_before_start);
        }
        local
    }

    /// Keeps the period that each index is in, and has `within_period` renumber the remainder.
    fn renumber(
        &mut self,
        indices: ValueId,
        change: PeriodChange,
        within_period: impl FnOnce(&mut Self, ValueId) -> ValueId,
    ) -> ValueId {
        if change.periods == 1 {
            return within_period(self, indices);
        }
        let remainder = self.map_with_constant(Elementwise::Mod, indices, change.old_period);
        let period = self.map_with_constant(Elementwise::FloorDiv, indices, change.old_period);
        let period_start = self.map_with_constant(Elementwise::Mul, period, change.new_period);
        let new_remainder = within_period(self, remainder);
        self.builder.map(Elementwise::Add, &[period_start, new_remainder])
    }

    /// The elements `wanted` of `value`, which holds the shard `held`.
    pub fn extract(&mut self, value: ValueId, held: &Shard, wanted: &Shard) -> ValueId {
        if wanted == held {
            return value;
        }
        self.rearrange_at_rank_offsets(value, strided_copy::pack(wanted, held, 0), wanted.shape())
    }

    /// Copies parts of `value` whose offsets may differ from rank to rank, and so go into the table.
    pub fn rearrange_at_rank_offsets(&mut self, value: ValueId, copies: Vec<StridedCopy>, shape: Vec<u64>) -> ValueId {
        let element_bytes = self.dtype(value).size() as i64;
        let mut copies = strided_copy::coalesce(copies);
        for copy in &mut copies {
            let offset_bytes = std::mem::take(&mut copy.from.offset) * element_bytes;
            let alignment = gcd(offset_bytes as u64, WIDEST_ACCESS_BYTES);
            copy.shift = Some(RankOffset { slot: self.add_to_table(offset_bytes), alignment });
        }
        self.rearrange(&[value], copies, shape)
    }

    /// The tensor of `shape` that `copies` fill from `operands`. A copy of a whole operand in order is only a reshape.
    pub fn rearrange(&mut self, operands: &[ValueId], copies: Vec<StridedCopy>, shape: Vec<u64>) -> ValueId {
        let ty = TensorType::new(self.dtype(operands[0]), shape);
        if copies.is_empty() {
            return self.builder.splat(Scalar::Int(0), ty);
        }
        if let [copy] = &copies[..]
            && copy.is_contiguous()
            && self.builder.ty(operands[copy.operand]).elements() == ty.elements()
        {
            return self.builder.reshape(operands[copy.operand], ty.shape);
        }
        self.builder.push(LocalOp::Rearrange(copies), operands, ty)
    }
}
