//! Expands one distinct partitioned op into the fragments that the ranks run.
//!
//! Most ops depend only on the extents of their shards, and not on where those lie. Ranks are sorted into classes by
//! what does matter, and the op is expanded once for each class. Classes whose fragments differ only in their tables
//! then share one.

use super::fragment::FragmentBuilder;
use super::local_graph::{LocalOp, PeerRange};
use super::reshard_plan::ReshardPlan;
use super::sharded_op::{ShardedOp, ShardedValue};
use crate::Interner;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tg_ir::graph::Node;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::{Layout, Mesh, ShardRanges, held_by};
use tg_ir::op::{Op, RoutedOp, RoutingStep, Stride};
use tg_ir::plan::CollectiveAlgorithm;

/// The part of a rank's graph that one partitioned op becomes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct GraphFragment {
    /// The first stand for the op's operands.
    pub nodes: Vec<Node<LocalOp>>,
    pub result: ValueId,
    table_length: usize,
}

/// Ranks that run an op alike.
pub struct RankClass {
    /// The number of their fragment.
    pub fragment: usize,
    pub table: Vec<i64>,
}

pub struct OpExpansion {
    /// All are distinct.
    pub fragments: Vec<GraphFragment>,
    classes: Vec<RankClass>,
    /// Empty if there is one class.
    class_of_rank: Vec<u32>,
    /// Where its table begins in the rank's.
    pub first_slot: usize,
}

impl OpExpansion {
    /// `plan` is there if the op is a reshard that communicates.
    pub fn new(
        sharded: &ShardedOp<'_>,
        plan: Option<&ReshardPlan>,
        mesh: &Mesh,
        is_cpu: bool,
        extent_cache: &mut ShardExtentCache,
        first_slot: usize,
    ) -> Self {
        let mut axes = position_dependent_axes(sharded, plan);
        axes.sort_unstable();
        axes.dedup();
        let uneven_extents = uneven_extents(sharded, plan, mesh, extent_cache);
        let is_uniform = axes.is_empty() && uneven_extents.is_empty();
        let ranks_to_classify = if is_uniform { 1 } else { mesh.devices.len() };

        let mut expansion = Self { fragments: vec![], classes: vec![], class_of_rank: vec![], first_slot };
        let mut class_numbers = FxHashMap::<Vec<u64>, u32>::default();
        let mut fragment_numbers = Interner::default();
        // One buffer serves all ranks, of which there may be thousands.
        let mut key = Vec::new();
        for rank in 0..ranks_to_classify {
            key.clear();
            key.extend(uneven_extents.iter().map(|extents| extents[rank]));
            key.push(mesh.group_rank(rank, &axes) as u64);
            if !class_numbers.contains_key(&key) {
                class_numbers.insert(key.clone(), expansion.classes.len() as u32);
                expansion.add_class(sharded, plan, FragmentBuilder::new(mesh, rank, is_cpu), &mut fragment_numbers);
            }
            if !is_uniform {
                expansion.class_of_rank.push(class_numbers[&key]);
            }
        }
        expansion
    }

    /// Expands the op for the rank of `builder`, which is the first of its class.
    fn add_class(
        &mut self,
        sharded: &ShardedOp<'_>,
        plan: Option<&ReshardPlan>,
        mut builder: FragmentBuilder<'_>,
        fragment_numbers: &mut Interner<GraphFragment>,
    ) {
        let result = match plan {
            Some(plan) => {
                let ty = sharded.result.ty;
                let shard = sharded.operands[0].shard(builder.mesh, builder.rank);
                let operand = builder.operand(0, ty.dtype, &shard);
                builder.reshard_in_steps(operand, &ty.shape, &plan.steps)
            }
            None => builder.sharded_op(sharded),
        };
        let nodes = builder.builder.graph.nodes().map(|(_, node)| node.clone()).collect();
        let fragment = GraphFragment { nodes, result, table_length: builder.table.len() };
        let (number, is_new) = fragment_numbers.insert_full(fragment.clone());
        if is_new {
            self.fragments.push(fragment);
        }
        self.classes.push(RankClass { fragment: number, table: builder.table });
    }

    pub fn class_of(&self, rank: usize) -> &RankClass {
        &self.classes[self.class_of_rank.get(rank).map_or(0, |&class| class as usize)]
    }

    pub fn fragment_of(&self, rank: usize) -> &GraphFragment {
        &self.fragments[self.class_of(rank).fragment]
    }

    /// How many slots of each rank's table it takes.
    pub fn table_length(&self) -> usize {
        self.fragments.iter().map(|fragment| fragment.table_length).max().unwrap_or(0)
    }

    /// What each fragment sends, exchange by exchange.
    pub fn sends(&self) -> impl Iterator<Item = &[PeerRange]> {
        let nodes = self.fragments.iter().flat_map(|fragment| &fragment.nodes);
        nodes.filter_map(|node| match &node.op {
            LocalOp::Exchange { sends, .. } => Some(sends.as_slice()),
            _ => None,
        })
    }

    pub fn communicates(&self) -> bool {
        self.fragments.iter().flat_map(|fragment| &fragment.nodes).any(|node| node.op.communicates())
    }
}

/// The extent of one dimension's shard on each rank.
type ExtentsByRank = Rc<[u64]>;

/// The extents that each sharding of a dimension gives, since many ops have the same. None if they are all equal.
#[derive(Default)]
pub struct ShardExtentCache(FxHashMap<Vec<(AxisId, ShardRanges)>, Option<ExtentsByRank>>);

impl ShardExtentCache {
    fn uneven_extents(&mut self, mesh: &Mesh, splits: &[(AxisId, &ShardRanges)]) -> Option<ExtentsByRank> {
        let (_, first_ranges) = splits.first()?;
        let key = splits.iter().map(|&(axis, ranges)| (axis, ranges.clone())).collect();
        let extents = self.0.entry(key).or_insert_with(|| {
            let axes: Vec<AxisId> = splits.iter().map(|&(axis, _)| axis).collect();
            let group = mesh.group(0, &axes).into_iter();
            let in_group: Vec<u64> = group.map(|rank| held_by(mesh, rank, first_ranges.size(), splits).len()).collect();
            if in_group.iter().all(|&extent| extent == in_group[0]) {
                return None;
            }
            Some((0..mesh.devices.len()).map(|rank| in_group[mesh.group_rank(rank, &axes)]).collect())
        });
        extents.clone()
    }
}

/// The distinct uneven shardings among the dimensions of the op's operands, its result and what lies between its steps.
fn uneven_extents(
    sharded: &ShardedOp<'_>,
    plan: Option<&ReshardPlan>,
    mesh: &Mesh,
    cache: &mut ShardExtentCache,
) -> Vec<ExtentsByRank> {
    let steps = plan.iter().flat_map(|plan| &plan.steps);
    let intermediates = steps.map(|step| ShardedValue { ty: sharded.result.ty, layout: &step.to });
    let mut distinct: Vec<ExtentsByRank> = Vec::new();
    for value in sharded.operands_and_result().chain(intermediates) {
        for dim in 0..value.ty.rank() {
            if let Some(extents) = cache.uneven_extents(mesh, &value.layout.splits(dim))
                && !distinct.iter().any(|known| Rc::ptr_eq(known, &extents))
            {
                distinct.push(extents);
            }
        }
    }
    distinct
}

/// The axes along which a rank's coordinate matters to an op, beyond the extents that it gives. Some may be repeated.
fn position_dependent_axes(sharded: &ShardedOp<'_>, plan: Option<&ReshardPlan>) -> Vec<AxisId> {
    let dims = sharded.result.ty.rank();
    let mut axes = Vec::new();
    match sharded.op {
        Op::Input(_) | Op::Constant(_) | Op::Map(_) | Op::Reduce { .. } | Op::Contract(_) => {}
        Op::Reshape | Op::Transpose(_) | Op::Concat { .. } | Op::ArgSort { .. } => {}
        Op::Grouped(form) => axes = sharded.with_groups(*form).axes_sharding(0),
        Op::Routed(RoutedOp { step: RoutingStep::Matmul(form), .. }) => {
            axes = sharded.with_groups(*form).axes_sharding(0);
        }
        Op::Routed(_) => {}
        Op::Reshard if let Some(plan) = plan => {
            for step in &plan.steps {
                axes.extend(axes_of_reshard(&step.from, &step.to, dims, step.choice.algorithm));
            }
        }
        Op::Reshard => {
            let from = sharded.operands[0].layout;
            axes = axes_of_reshard(from, sharded.result.layout, dims, CollectiveAlgorithm::Direct);
        }
        Op::Slice(strides) => axes = axes_of_altered_dims(sharded, |dim| strides[dim] != Stride::WHOLE),
        Op::Pad { before, .. } => axes = axes_of_altered_dims(sharded, |dim| before[dim] > 0),
        Op::Gather(_) | Op::Scatter { .. } => {
            if let Some(dim) = sharded.op.lookup_dim() {
                axes = sharded.operands[0].axes_sharding(dim);
            }
        }
        _ => {
            for value in sharded.operands_and_result() {
                axes.extend((0..value.ty.rank()).flat_map(|dim| value.axes_sharding(dim)));
            }
        }
    }
    axes
}

/// The axes along which a rank's coordinate matters to a reshard of a tensor with so many `dims`.
fn axes_of_reshard(from: &Layout, to: &Layout, dims: usize, algorithm: CollectiveAlgorithm) -> Vec<AxisId> {
    let changes = |axis: &AxisId| from.0[axis.index()] != to.0[axis.index()];
    let mut axes = Vec::new();
    // An axis that stays still decides which elements move, if it shards a dimension whose sharding changes.
    for dim in (0..dims).filter(|&dim| from.splits(dim) != to.splits(dim)) {
        let sharding_axes = from.splits(dim).into_iter().map(|(axis, _)| axis);
        axes.extend(sharding_axes.filter(|axis| !changes(axis)));
    }
    // All ranks of a group make the same call of the library.
    if algorithm != CollectiveAlgorithm::Library {
        axes.extend(from.placements().map(|(axis, _)| axis).filter(changes));
    }
    axes
}

/// The axes that shard a dimension which a slice or pad shifts, resizes or shards otherwise.
fn axes_of_altered_dims(sharded: &ShardedOp<'_>, is_shifted: impl Fn(usize) -> bool) -> Vec<AxisId> {
    let operand = sharded.operands[0];
    let result = sharded.result;
    let mut axes = Vec::new();
    for dim in 0..result.ty.rank() {
        let is_resized = operand.ty.shape[dim] != result.ty.shape[dim];
        if is_shifted(dim) || is_resized || operand.layout.splits(dim) != result.layout.splits(dim) {
            axes.extend(operand.axes_sharding(dim));
            axes.extend(result.axes_sharding(dim));
        }
    }
    axes
}
