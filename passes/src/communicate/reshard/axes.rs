//! What each mesh axis does in a reshard, and the name of the collective that this amounts to.

use tg_ir::ids::AxisId;
use tg_ir::layout::{Layout, Placement};
use tg_ir::plan::CollectiveKind;

/// What a reshard does along one mesh axis on which the placements differ.
pub struct AxisReshard {
    /// Data moves along the axis. If not, each rank has all that it needs.
    pub communicates: bool,
    /// Partial results are reduced along it.
    pub is_reduced: bool,
    /// They are, and all its ranks want the same total.
    pub is_all_reduced: bool,
    /// The result is partial along it and the operand is not.
    pub becomes_partial: bool,
}

impl AxisReshard {
    pub fn of(before: &Placement, after: &Placement) -> Self {
        let is_reduced = matches!(before, Placement::Partial(_));
        Self {
            communicates: !matches!(before, Placement::Replicated),
            is_reduced,
            is_all_reduced: is_reduced && !matches!(after, Placement::Split { .. }),
            becomes_partial: matches!(after, Placement::Partial(_)),
        }
    }
}

/// The mesh axes of a reshard, by what they do.
#[derive(Clone, Debug, Default)]
pub struct ReshardAxes {
    /// Data moves along these, so they make the process group.
    pub group: Vec<AxisId>,
    /// Those of the group along which partial results are reduced.
    pub reduced: Vec<AxisId>,
    /// Those of the reduced axes along which all ranks want the same total.
    pub all_reduced: Vec<AxisId>,
    /// Along these the result is partial and the operand is not.
    pub made_partial: Vec<AxisId>,
}

impl ReshardAxes {
    pub fn of(from: &Layout, to: &Layout) -> Self {
        let mut axes = Self::default();
        for ((axis, before), after) in from.placements().zip(&to.0) {
            if before == after {
                continue;
            }
            let reshard = AxisReshard::of(before, after);
            if reshard.communicates {
                axes.group.push(axis);
            }
            if reshard.is_reduced {
                axes.reduced.push(axis);
            }
            if reshard.is_all_reduced {
                axes.all_reduced.push(axis);
            }
            if reshard.becomes_partial {
                axes.made_partial.push(axis);
            }
        }
        axes
    }

    /// The usual name for the reshard.
    pub fn kind(&self, from: &Layout, to: &Layout) -> CollectiveKind {
        if !self.all_reduced.is_empty() {
            return CollectiveKind::AllReduce;
        }
        if !self.reduced.is_empty() {
            return if self.is_on_one_rank(to) { CollectiveKind::Reduce } else { CollectiveKind::ReduceScatter };
        }
        let starts_on_one_rank = self.is_on_one_rank(from);
        if self.group.iter().all(|&axis| only_gathers(from, to, axis)) {
            return if starts_on_one_rank { CollectiveKind::Broadcast } else { CollectiveKind::AllGather };
        }
        let ends_on_one_rank = self.is_on_one_rank(to);
        if starts_on_one_rank && !ends_on_one_rank {
            CollectiveKind::Scatter
        } else if ends_on_one_rank && !starts_on_one_rank {
            CollectiveKind::Gather
        } else if self.group.iter().all(|&axis| sharded_dim(from, axis) == sharded_dim(to, axis)) {
            CollectiveKind::Permute
        } else {
            CollectiveKind::AllToAll
        }
    }

    /// Whether one rank of the group has all that the group has.
    fn is_on_one_rank(&self, layout: &Layout) -> bool {
        self.group.iter().all(|axis| {
            let Placement::Split { ranges, .. } = &layout.0[axis.index()] else { return false };
            let holders = ranges.0.iter().filter(|indices| !indices.is_empty());
            ranges.0.len() > 1 && holders.count() == 1
        })
    }
}

/// The dimension that `axis` shards, if any.
pub fn sharded_dim(layout: &Layout, axis: AxisId) -> Option<usize> {
    match layout.0[axis.index()] {
        Placement::Split { dim, .. } => Some(dim),
        _ => None,
    }
}

/// Whether `axis` stops sharding a dimension, and nothing else shards that dimension anew.
fn only_gathers(from: &Layout, to: &Layout, axis: AxisId) -> bool {
    let Some(dim) = sharded_dim(from, axis) else { return false };
    sharded_dim(to, axis).is_none() && to.splits(dim).iter().all(|split| from.splits(dim).contains(split))
}
