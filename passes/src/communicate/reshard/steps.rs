//! Decomposes a reshard into a sequence of textbook collectives.
//!
//! The axes of a layout are independent, so they can change one after another: first those that only slice, then those
//! that reduce, so that the least is moved, and last those that gather.

use super::axes::sharded_dim;
use crate::communicate::algorithms::{AlgorithmChoice, RankHierarchy};
use crate::cost::BYTES_WORTH_A_STEP;
use tg_ir::ids::AxisId;
use tg_ir::layout::{Layout, Mesh, Placement, Shard};
use tg_ir::plan::LibraryOp;
use tg_ir::units::Bytes;

/// The collectives that a reshard may need, in the order in which they run. `None` is a local slice.
const STEP_ORDER: [Option<LibraryOp>; 5] = [
    None,
    Some(LibraryOp::ReduceScatter),
    Some(LibraryOp::AllReduce),
    Some(LibraryOp::AllToAll),
    Some(LibraryOp::AllGather),
];

/// The part of a reshard in which all axes that change do the same.
#[derive(Clone, Debug)]
pub struct ReshardStep {
    pub from: Layout,
    pub to: Layout,
    pub axes: Vec<AxisId>,
    /// None if nothing leaves a rank, or if the shards that change hands overlap.
    pub collective: Option<LibraryOp>,
    pub choice: AlgorithmChoice,
    /// Set for an algorithm that follows a collective schedule.
    pub hierarchy: RankHierarchy,
    /// That of its fabric, once an algorithm is selected.
    pub bytes_worth_a_step: Bytes,
}

impl ReshardStep {
    /// The direct step between two layouts, unless they are equal.
    fn between(from: &Layout, to: &Layout, collective: Option<LibraryOp>) -> Option<Self> {
        let mut axes = Vec::new();
        let mut has_overlapping_shards = false;
        for (axis, placement) in from.placements() {
            if *placement != to.0[axis.index()] {
                axes.push(axis);
                has_overlapping_shards |=
                    matches!(placement, Placement::Split { ranges, .. } if !ranges.is_partition());
            }
        }
        if axes.is_empty() {
            return None;
        }
        Some(Self {
            from: from.clone(),
            to: to.clone(),
            axes,
            // A textbook collective needs each element to have one owner.
            collective: if has_overlapping_shards { None } else { collective },
            choice: AlgorithmChoice::DIRECT,
            hierarchy: RankHierarchy::default(),
            bytes_worth_a_step: BYTES_WORTH_A_STEP,
        })
    }

    /// Whether each rank already has all that it needs.
    pub fn is_local(&self) -> bool {
        self.axes.iter().all(|axis| self.from.0[axis.index()] == Placement::Replicated)
    }

    /// Whether the step's axes shard some dimension both before and after, as in a halo exchange.
    pub fn reshards_within_a_dimension(&self) -> bool {
        let mut dims_before = self.axes.iter().filter_map(|&axis| sharded_dim(&self.from, axis));
        dims_before.any(|dim| self.axes.iter().any(|&axis| sharded_dim(&self.to, axis) == Some(dim)))
    }
}

/// The steps of a reshard, each with the direct algorithm.
pub fn decompose(from: &Layout, to: &Layout) -> Vec<ReshardStep> {
    let mut steps = Vec::new();
    let mut current = from.clone();
    for collective in STEP_ORDER {
        let mut next = current.clone();
        for (placement, target) in next.0.iter_mut().zip(&to.0) {
            // An axis that is to be partial is replicated first.
            let goal = if matches!(target, Placement::Partial(_)) { &Placement::Replicated } else { target };
            if placement != target && collective_between(placement, goal) == collective {
                *placement = goal.clone();
            }
        }
        steps.extend(ReshardStep::between(&current, &next, collective));
        current = next;
    }
    // All that is left is to make replicated axes partial, which is local.
    steps.extend(ReshardStep::between(&current, to, None));
    steps
}

fn collective_between(before: &Placement, after: &Placement) -> Option<LibraryOp> {
    match (before, after) {
        (Placement::Replicated, _) => None,
        (Placement::Partial(_), Placement::Split { .. }) => Some(LibraryOp::ReduceScatter),
        (Placement::Partial(_), _) => Some(LibraryOp::AllReduce),
        (Placement::Split { .. }, Placement::Split { .. }) => Some(LibraryOp::AllToAll),
        (Placement::Split { .. }, _) => Some(LibraryOp::AllGather),
    }
}

/// What the ranks of one group hold before a step, and want after it. Each list is indexed by group rank, or has one
/// shard if all ranks have the same.
pub struct GroupShards {
    pub collective: LibraryOp,
    pub held: Vec<Shard>,
    pub wanted: Vec<Shard>,
}

impl GroupShards {
    /// Those of the group that `rank` is in.
    pub fn new(step: &ReshardStep, collective: LibraryOp, shape: &[u64], mesh: &Mesh, rank: usize) -> Self {
        let group = mesh.group(rank, &step.axes);
        let [held, wanted] = [&step.from, &step.to].map(|layout| {
            let is_sharded = step.axes.iter().any(|&axis| sharded_dim(layout, axis).is_some());
            let ranks = if is_sharded { &group[..] } else { &group[..1] };
            ranks.iter().map(|&rank| layout.shard(shape, mesh, rank)).collect()
        });
        Self { collective, held, wanted }
    }

    pub fn held_by(&self, group_rank: usize) -> &Shard {
        &self.held[group_rank % self.held.len()]
    }

    pub fn wanted_by(&self, group_rank: usize) -> &Shard {
        &self.wanted[group_rank % self.wanted.len()]
    }

    /// The elements that pass from one rank of the group to another.
    pub fn block(&self, sender: usize, receiver: usize) -> Shard {
        let dims = self.held_by(sender).0.iter().zip(&self.wanted_by(receiver).0);
        Shard(dims.map(|(held, wanted)| held.intersection(wanted)).collect())
    }

    /// The lengths that a collective schedule takes.
    pub fn block_lengths(&self) -> Vec<u64> {
        let mut lengths = Vec::with_capacity(self.held.len() * self.wanted.len());
        for sender in 0..self.held.len() {
            for receiver in 0..self.wanted.len() {
                lengths.push(self.block(sender, receiver).elements());
            }
        }
        lengths
    }

    /// A length that holds any block. In an all-to-all it is the least only if the sharding of one dimension gives way
    /// to that of another.
    pub fn padded_block_length(&self) -> u64 {
        let mut length = 1;
        for dim in 0..self.held[0].0.len() {
            length *= longest_extent(&self.held, dim).min(longest_extent(&self.wanted, dim));
        }
        length
    }

    /// The elements of the largest shard, before or after.
    pub fn largest_shard(&self) -> u64 {
        self.held.iter().chain(&self.wanted).map(Shard::elements).max().unwrap_or(0)
    }

    /// Whether all shards before the step have one shape, and so do all after it.
    pub fn are_even(&self) -> bool {
        have_one_shape(&self.held) && have_one_shape(&self.wanted)
    }
}

fn longest_extent(shards: &[Shard], dim: usize) -> u64 {
    shards.iter().map(|shard| shard.0[dim].len()).max().unwrap_or(0)
}

fn have_one_shape(shards: &[Shard]) -> bool {
    let first = shards[0].shape();
    shards.iter().all(|shard| shard.shape() == first)
}
