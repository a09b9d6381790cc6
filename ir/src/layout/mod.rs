//! Which device holds which elements of a tensor.
//!
//! A layout has one part for each mesh axis. A split part gives each coordinate of its axis a *set* of positions along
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
//! Because parts are sets that intersect, each axis can be reasoned about alone, even when two cut one dimension.

mod index_set;
mod mesh;

pub use index_set::IndexSet;
pub use mesh::{Mesh, MeshAxis, Pin};

use crate::ids::AxisId;
use crate::op::Reduction;
use crate::types::strides;
use serde::{Deserialize, Serialize};
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

/// The positions along one dimension or factor that each coordinate of a mesh axis has.
#[derive(Clone, Debug, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardRanges(pub Arc<[IndexSet]>);

impl PartialEq for ShardRanges {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

/// An axis may have thousands of coordinates, and a few of them tell nearly all cuts apart.
impl Hash for ShardRanges {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.0.len(), &self.0[..self.0.len().min(2)], self.0.last()).hash(state);
    }
}

impl FromIterator<IndexSet> for ShardRanges {
    fn from_iter<I: IntoIterator<Item = IndexSet>>(sets: I) -> Self {
        Self(sets.into_iter().collect())
    }
}

/// Piece `number` of `range` cut into `pieces` whose sizes differ by at most one, larger first.
pub fn even_piece(range: &Range<u64>, pieces: usize, number: usize) -> Range<u64> {
    let (length, pieces) = (range.end - range.start, pieces as u64);
    let start = |number: u64| range.start + number * (length / pieces) + number.min(length % pieces);
    start(number as u64)..start(number as u64 + 1)
}

impl ShardRanges {
    /// Cuts `size` evenly into each count of `outer` in turn, and shares every resulting piece out among `ways`.
    pub fn even(size: u64, outer: &[usize], ways: usize) -> Self {
        let mut pieces: Vec<Range<u64>> = std::iter::once(0..size).collect();
        for &count in outer {
            pieces = pieces.iter().flat_map(|piece| (0..count).map(move |at| even_piece(piece, count, at))).collect();
        }
        (0..ways).map(|at| IndexSet::new(size, pieces.iter().map(|piece| even_piece(piece, ways, at)))).collect()
    }

    pub fn size(&self) -> u64 {
        self.0[0].size()
    }

    pub fn map(&self, change: impl FnMut(&IndexSet) -> IndexSet) -> Self {
        self.0.iter().map(change).collect()
    }

    pub fn try_map(&self, change: impl FnMut(&IndexSet) -> Option<IndexSet>) -> Option<Self> {
        self.0.iter().map(change).collect()
    }

    pub fn is_fragmented(&self) -> bool {
        self.0.iter().any(|set| set.run_count() > IndexSet::MANY_RUNS)
    }

    /// The positions that some coordinate has.
    pub fn held(&self) -> IndexSet {
        let mut filled = self.0.iter().filter(|set| !set.is_empty());
        match filled.next() {
            Some(first) if filled.all(|set| set.period() == first.period()) => {
                IndexSet::periodic(self.size(), first.period(), self.0.iter().flat_map(IndexSet::pattern))
            }
            _ => self.0[1..].iter().fold(self.0[0].clone(), |all, set| all.union(set)),
        }
    }

    /// Whether every position belongs to exactly one coordinate.
    pub fn is_partition(&self) -> bool {
        self.0.iter().map(IndexSet::len).sum::<u64>() == self.size() && self.held().is_full()
    }
}

/// How a tensor lies along one mesh axis.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Placement {
    Replicated,
    Split {
        dim: usize,
        cut: ShardRanges,
    },
    /// The tensor is this reduction of what the coordinates hold. All partial parts of a layout have one reduction.
    Partial(Reduction),
}

impl Placement {
    /// A split, or `Replicated` if every coordinate has everything.
    pub fn split(dim: usize, cut: ShardRanges) -> Self {
        if cut.0.iter().all(IndexSet::is_full) { Self::Replicated } else { Self::Split { dim, cut } }
    }
}

/// The positions that `rank` has of a dimension of `size` that several axes cut.
pub fn held_by(mesh: &Mesh, rank: usize, size: u64, cuts: &[(AxisId, &ShardRanges)]) -> IndexSet {
    cuts.iter().fold(IndexSet::full(size), |set, (axis, cut)| set.intersection(&cut.0[mesh.coordinate(rank, *axis)]))
}

/// Whether these cuts of one dimension leave every device with consecutive positions.
pub fn gives_intervals(mesh: &Mesh, cuts: &[(AxisId, &ShardRanges)]) -> bool {
    let axes: Vec<AxisId> = cuts.iter().map(|cut| cut.0).collect();
    mesh.group(0, &axes).into_iter().all(|rank| held_by(mesh, rank, cuts[0].1.size(), cuts).as_interval().is_some())
}

/// One part for each axis of a mesh.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Layout(pub Vec<Placement>);

impl Layout {
    pub fn replicated(mesh: &Mesh) -> Self {
        Self(vec![Placement::Replicated; mesh.axes.len()])
    }

    pub fn placements(&self) -> impl Iterator<Item = (AxisId, &Placement)> {
        self.0.iter().enumerate().map(|(axis, part)| (AxisId::new(axis), part))
    }

    /// The reduction that is still owed, if any axis is partial.
    pub fn partial_reduction(&self) -> Option<Reduction> {
        self.0.iter().find_map(|part| if let Placement::Partial(reduction) = part { Some(*reduction) } else { None })
    }

    /// Whether the layout makes sense for a tensor of `shape` on `mesh`.
    pub fn suits(&self, shape: &[u64], mesh: &Mesh) -> bool {
        self.0.len() == mesh.axes.len()
            && self.placements().all(|(axis, part)| match part {
                Placement::Replicated => true,
                Placement::Partial(reduction) => self.partial_reduction() == Some(*reduction),
                Placement::Split { dim, cut } => {
                    cut.0.len() == mesh.size(axis)
                        && cut.0.iter().all(|set| shape.get(*dim) == Some(&set.size()) && set.is_well_formed())
                }
            })
    }

    /// Whether every element is on some device.
    pub fn is_complete(&self) -> bool {
        self.0.iter().all(|part| !matches!(part, Placement::Split { cut, .. } if !cut.held().is_full()))
    }

    /// What the device of this `rank` holds of a tensor of `shape`.
    pub fn shard(&self, shape: &[u64], mesh: &Mesh, rank: usize) -> Shard {
        Shard(shape.iter().enumerate().map(|(dim, &size)| held_by(mesh, rank, size, &self.splits(dim))).collect())
    }

    /// The axes that cut one dimension, and how.
    pub fn splits(&self, dim: usize) -> Vec<(AxisId, &ShardRanges)> {
        let cuts = self.placements().filter_map(|(axis, part)| match part {
            Placement::Split { dim: own, cut } if *own == dim => Some((axis, cut)),
            _ => None,
        });
        cuts.collect()
    }
}

/// Some elements of a tensor: all combinations of a set of positions in each dimension.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shard(pub Vec<IndexSet>);

impl Shard {
    /// The shape of the packed elements.
    pub fn shape(&self) -> Vec<u64> {
        self.0.iter().map(IndexSet::len).collect()
    }

    pub fn elements(&self) -> u64 {
        self.0.iter().map(IndexSet::len).product()
    }

    /// Visits the shard's elements in their packed order, as runs of row-major positions in the whole tensor.
    pub fn for_each_run(&self, mut visit: impl FnMut(Range<u64>)) {
        fn walk(sets: &[IndexSet], strides: &[u64], base: u64, visit: &mut impl FnMut(Range<u64>)) {
            for run in sets[0].runs() {
                if sets[1..].iter().all(IndexSet::is_full) {
                    visit(base + run.start * strides[0]..base + run.end * strides[0]);
                } else {
                    run.for_each(|position| walk(&sets[1..], &strides[1..], base + position * strides[0], visit));
                }
            }
        }
        if self.0.is_empty() {
            visit(0..1);
        } else if self.elements() > 0 {
            walk(&self.0, &strides(&self.0.iter().map(IndexSet::size).collect::<Vec<_>>()), 0, &mut visit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::DeviceId;

    #[test]
    fn two_axes_cut_one_dimension_in_turn() {
        let axes = ["a", "b"].map(|name| MeshAxis { name: name.into(), size: 2 }).into();
        let mesh = Mesh { axes, devices: (0..4).map(DeviceId).collect() };
        let layout = Layout(
            [&[][..], &[2]].map(|outer| Placement::Split { dim: 1, cut: ShardRanges::even(7, outer, 2) }).into(),
        );
        let held = |rank| {
            let mut elements = Vec::new();
            layout.shard(&[2, 7], &mesh, rank).for_each_run(|run| elements.extend(run));
            elements
        };
        assert_eq!([0, 1, 2, 3].map(held), [vec![0, 1, 7, 8], vec![2, 3, 9, 10], vec![4, 5, 11, 12], vec![6, 13]]);
    }
}
