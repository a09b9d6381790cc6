//! Meshes, and the pins that users write against them.

use crate::ids::{AxisId, DeviceId};
use crate::spelling::printable;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MeshAxis {
    pub name: String,
    pub size: usize,
}

/// Named axes over an ordered list of devices. A device's index in the list is its **rank**, and the last axis varies
/// fastest. A mesh of one device may have no axes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mesh {
    pub axes: Vec<MeshAxis>,
    pub devices: Vec<DeviceId>,
}

impl std::fmt::Display for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&MeshAxis::describe(&self.axes))
    }
}

impl MeshAxis {
    /// `{ data: 2, model: 4 }`.
    pub fn describe(axes: &[Self]) -> String {
        let axes: Vec<String> = axes.iter().map(|axis| format!(" {}: {}", printable(&axis.name), axis.size)).collect();
        format!("{{{} }}", axes.join(","))
    }
}

impl Mesh {
    /// The most devices in a mesh, and so in a topology.
    pub const MAX_DEVICES: usize = 1 << 20;

    /// The name of the axis along which devices are the stages of a pipeline.
    pub const PIPELINE: &str = "pipeline";

    pub fn pipeline(&self) -> Option<AxisId> {
        self.axes.iter().position(|axis| axis.name == Self::PIPELINE).map(AxisId::new)
    }

    /// A mesh with no pipeline is one stage.
    pub fn stage(&self, rank: usize) -> usize {
        self.pipeline().map_or(0, |axis| self.coordinate(rank, axis))
    }

    /// How many devices a pipeline has from its first stage to its last.
    pub fn stages(&self) -> usize {
        self.pipeline().map_or(1, |axis| self.size(axis))
    }

    /// The axes along which a group is one whole stage.
    pub fn stage_axes(&self) -> Vec<AxisId> {
        self.axis_ids().filter(|&axis| Some(axis) != self.pipeline()).collect()
    }

    /// The names of some axes, with commas between.
    pub fn names(&self, axes: &[AxisId]) -> String {
        axes.iter().map(|axis| printable(&self.axes[axis.index()].name)).collect::<Vec<_>>().join(", ")
    }

    pub fn axis_ids(&self) -> impl Iterator<Item = AxisId> + use<> {
        (0..self.axes.len()).map(AxisId::new)
    }

    pub fn size(&self, axis: AxisId) -> usize {
        self.axes[axis.index()].size
    }

    fn stride(&self, axis: AxisId) -> usize {
        self.axes[axis.index() + 1..].iter().map(|axis| axis.size).product()
    }

    pub fn coordinate(&self, rank: usize, axis: AxisId) -> usize {
        rank / self.stride(axis) % self.size(axis)
    }

    /// The number of ranks in a **group**: those that differ only along `axes`.
    pub fn group_size(&self, axes: &[AxisId]) -> usize {
        axes.iter().map(|&axis| self.size(axis)).product()
    }

    /// The index of `rank` in its group, whose ranks are in row-major order of `axes`.
    pub fn group_rank(&self, rank: usize, axes: &[AxisId]) -> usize {
        axes.iter().fold(0, |group_rank, &axis| group_rank * self.size(axis) + self.coordinate(rank, axis))
    }

    /// The rank that has `group_rank` in the group of `rank`.
    pub fn peer(&self, rank: usize, axes: &[AxisId], group_rank: usize) -> usize {
        let mut peer = rank;
        let mut rest = group_rank;
        for &axis in axes.iter().rev() {
            let stride = self.stride(axis);
            let size = self.size(axis);
            // Replace the coordinate along this axis, and keep the others.
            peer -= peer / stride % size * stride;
            peer += rest % size * stride;
            rest /= size;
        }
        peer
    }

    /// The ranks of the group of `rank`, in order.
    pub fn group(&self, rank: usize, axes: &[AxisId]) -> Vec<usize> {
        (0..self.group_size(axes)).map(|group_rank| self.peer(rank, axes, group_rank)).collect()
    }

    /// The ranks of every group along `axes`.
    pub fn groups(&self, axes: &[AxisId]) -> Vec<Vec<usize>> {
        let leaders = (0..self.devices.len()).filter(|&rank| self.group_rank(rank, axes) == 0);
        leaders.map(|rank| self.group(rank, axes)).collect()
    }
}

/// A sharding constraint: a layout as a user writes it, against the declared mesh.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pin {
    /// For each dimension the axes that split it, outermost first: none for `_`, and `None` for `?`.
    pub dims: Vec<Option<Vec<AxisId>>>,
}
