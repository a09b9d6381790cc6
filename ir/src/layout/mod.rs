//! Layouts, or shardings: which device holds which elements of a tensor.
//!
//! A layout has one placement for each mesh axis. A split gives each coordinate of its axis a *set* of positions along
//! one dimension, and a device holds the elements that all its coordinates allow, packed in their original order.
//! There is no padding, and sets may be unequal, empty or overlapping. On a mesh `{a: 2, b: 2}`:
//!
//! | Meaning | Sets of `a` | Sets of `b` | Device (1, 0) holds |
//! | --- | --- | --- | --- |
//! | `f32[7] on [a]` | 0..4, 4..7 | replicated | 4, 5, 6 |
//! | `f32[7] on [(a, b)]` | 0..4, 4..7 | 0..2 and 4..6, 2..4 and 6..7 | 4, 5 |
//! | a `[2, 4]` split by columns, then flattened | 0..2 of every 4, 2..4 of every 4 | replicated | 2, 3, 6, 7 |
//! | a fused 4 + 2 projection, split by heads | 0..2 and 4..5, 2..4 and 5..6 | replicated | 2, 3, 5 |
//! | a halo of one | 0..5, 3..7 | replicated | 3, 4, 5, 6 |
//!
//! Because splits are sets that intersect, each axis can be reasoned about alone, even when two split one dimension.

mod collective;
mod index_set;
mod mesh;
mod shard;
mod shard_ranges;

pub use collective::CollectiveKind;
pub use index_set::IndexSet;
pub use mesh::{Mesh, MeshAxis, Pin};
pub use shard::Shard;
pub use shard_ranges::{ShardRanges, even_chunk};

use crate::ids::AxisId;
use crate::types::Reduction;
use serde::{Deserialize, Serialize};

/// How a tensor lies along one mesh axis.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Placement {
    Replicated,
    Split {
        dim: usize,
        #[serde(rename = "cut")]
        ranges: ShardRanges,
    },
    /// The tensor is this reduction of what the coordinates hold. All partial placements of a layout have one reduction.
    Partial(Reduction),
}

impl Placement {
    /// A split, or `Replicated` if every coordinate has everything.
    pub fn split(dim: usize, ranges: ShardRanges) -> Self {
        if ranges.0.iter().all(IndexSet::is_full) { Self::Replicated } else { Self::Split { dim, ranges } }
    }
}

/// The positions that `rank` has of a dimension of `size` that several axes split.
pub fn held_by(mesh: &Mesh, rank: usize, size: u64, splits: &[(AxisId, &ShardRanges)]) -> IndexSet {
    let mut held = IndexSet::full(size);
    for &(axis, ranges) in splits {
        held = held.intersection(&ranges.0[mesh.coordinate(rank, axis)]);
    }
    held
}

/// Whether these splits of one dimension leave every device with consecutive positions.
pub fn gives_intervals(mesh: &Mesh, splits: &[(AxisId, &ShardRanges)]) -> bool {
    let (_, first_ranges) = splits[0];
    let size = first_ranges.size();
    // The other axes make no difference, so one group stands for all.
    let axes: Vec<AxisId> = splits.iter().map(|&(axis, _)| axis).collect();
    mesh.group(0, &axes).into_iter().all(|rank| held_by(mesh, rank, size, splits).as_interval().is_some())
}

/// One placement for each axis of a mesh.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Layout(pub Vec<Placement>);

impl Layout {
    pub fn replicated(mesh: &Mesh) -> Self {
        Self(vec![Placement::Replicated; mesh.axes.len()])
    }

    pub fn placements(&self) -> impl Iterator<Item = (AxisId, &Placement)> {
        self.0.iter().enumerate().map(|(axis, placement)| (AxisId::new(axis), placement))
    }

    /// The reduction that is still pending, if any axis is partial.
    pub fn partial_reduction(&self) -> Option<Reduction> {
        self.0.iter().find_map(|placement| match placement {
            Placement::Partial(reduction) => Some(*reduction),
            _ => None,
        })
    }

    /// Whether the layout makes sense for a tensor of `shape` on `mesh`.
    pub fn suits(&self, shape: &[u64], mesh: &Mesh) -> bool {
        self.0.len() == mesh.axes.len()
            && self.placements().all(|(axis, placement)| match placement {
                Placement::Replicated => true,
                Placement::Partial(reduction) => self.partial_reduction() == Some(*reduction),
                Placement::Split { dim, ranges } => {
                    ranges.0.len() == mesh.size(axis)
                        && ranges.0.iter().all(|set| shape.get(*dim) == Some(&set.size()) && set.is_well_formed())
                }
            })
    }

    /// Whether every element is on some device.
    pub fn is_complete(&self) -> bool {
        self.0.iter().all(|placement| match placement {
            Placement::Split { ranges, .. } => ranges.held().is_full(),
            Placement::Replicated | Placement::Partial(_) => true,
        })
    }

    /// What the device of this `rank` holds of a tensor of `shape`.
    pub fn shard(&self, shape: &[u64], mesh: &Mesh, rank: usize) -> Shard {
        let dims = shape.iter().enumerate();
        Shard(dims.map(|(dim, &size)| held_by(mesh, rank, size, &self.splits(dim))).collect())
    }

    /// The axes that split one dimension, and how.
    pub fn splits(&self, dim: usize) -> Vec<(AxisId, &ShardRanges)> {
        let mut splits = Vec::new();
        for (axis, placement) in self.placements() {
            if let Placement::Split { dim: split_dim, ranges } = placement
                && *split_dim == dim
            {
                splits.push((axis, ranges));
            }
        }
        splits
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::DeviceId;

    #[test]
    fn two_axes_split_one_dimension_in_turn() {
        let axes = ["a", "b"].map(|name| MeshAxis { name: name.into(), size: 2 }).into();
        let mesh = Mesh { axes, devices: (0..4).map(DeviceId).collect() };
        let layout = Layout(
            [&[][..], &[2]].map(|outer| Placement::Split { dim: 1, ranges: ShardRanges::even(7, outer, 2) }).into(),
        );
        let held = |rank| {
            let mut elements = Vec::new();
            layout.shard(&[2, 7], &mesh, rank).for_each_run(|run| elements.extend(run));
            elements
        };
        assert_eq!([0, 1, 2, 3].map(held), [vec![0, 1, 7, 8], vec![2, 3, 9, 10], vec![4, 5, 11, 12], vec![6, 13]]);
    }
}
