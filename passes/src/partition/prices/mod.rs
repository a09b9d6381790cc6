//! The layouts of one mesh, numbered and measured so that they can be priced by the million.
//!
//! Sizes are worked out exactly for a few sample ranks, all of them on a small mesh, and the worst counts.

mod change;

pub use change::AxisSet;

use super::parts::{PartId, PartTable};
use crate::Interner;
use crate::cost::{KernelWork, kernel_time, launch_time};
use change::Changes;
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::{IndexSet, Layout, Mesh, Placement, ShardRanges, gives_intervals, held_by};
use tg_ir::types::TensorType;
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_topology::{Device, Topology};

const MOST_SAMPLES: usize = 8;

/// A dimension or factor with the axes that cut it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DimId(usize);

/// A tensor type with a layout on the whole mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LayoutId(usize);

pub struct Dim {
    /// For each sample, the positions that it has, and how many.
    sets: Vec<IndexSet>,
    pub lengths: Vec<u64>,
    is_cut: bool,
    is_intricate: bool,
}

pub struct Laid {
    pub layout: Layout,
    /// For each sample.
    pub bytes: Vec<f64>,
    pub is_complete: bool,
    /// Its number among the layouts of its type.
    sibling: usize,
    axes: Vec<Along>,
    dims: Vec<DimId>,
    element: f64,
    most_bytes: f64,
    /// On the slowest device, the time of a launch and that of reading and writing its shard.
    copying: [Seconds; 2],
}

/// A layout along one axis.
#[derive(Clone, Copy)]
struct Along {
    part: PartId,
    /// Whether what one coordinate has lies scattered through the tensor, so that a kernel must pack or unpack it.
    is_scattered: bool,
    /// The most that one coordinate has, over an equal share.
    unevenness: f64,
}

pub struct Prices<'a> {
    pub mesh: Mesh,
    /// Whether all communication but all-reduces is discouraged, as in plain data parallelism.
    only_reduces: bool,
    topology: &'a Topology,
    samples: Vec<usize>,
    /// The device of each sample.
    pub devices: Vec<&'a Device>,
    dim_numbers: Interner<(u64, Vec<(AxisId, PartId)>)>,
    dims: Vec<Dim>,
    layout_numbers: Interner<(TensorType, Vec<PartId>)>,
    layouts: Vec<Laid>,
    siblings: FxHashMap<TensorType, usize>,
    intervals: FxHashMap<DimId, bool>,
    changes: Changes,
}

/// Ranks that between them show the worst case: the first and the last, one of each kind of device, and some that
/// differ from those along single axes or lie scattered between.
fn samples(mesh: &Mesh, topology: &Topology) -> Vec<usize> {
    let count = mesh.devices.len();
    let mut ranks: Vec<usize> = vec![0, count - 1];
    ranks.extend(mesh.axis_ids().map(|axis| mesh.peer(0, &[axis], mesh.size(axis) - 1)));
    let (scattered, step) =
        (if count <= MOST_SAMPLES { count } else { 2 }, if count <= MOST_SAMPLES { 1 } else { count * 3 / 8 + 1 });
    ranks.extend((1..=scattered).map(|number| number * step % count));
    for rank in 0..count {
        if ranks.iter().all(|&known| topology.device(mesh.devices[known]) != topology.device(mesh.devices[rank])) {
            ranks.push(rank);
        }
    }
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// The time to pass `bytes` through memory and do `flops` on the way, without a launch.
pub fn streaming(device: &Device, bytes: f64, flops: f64) -> Seconds {
    kernel_time(device, &KernelWork::PointwiseOrReduction { bytes: Bytes(bytes as u64), flops: Flops(flops) })
        - launch_time(device)
}

fn cuts<'a>(table: &'a PartTable, axes: &[(AxisId, PartId)]) -> Vec<(AxisId, &'a ShardRanges)> {
    let cut = |&(axis, part): &(AxisId, PartId)| {
        if let Placement::Split { ranges: cut, .. } = &table[part].part { Some((axis, cut)) } else { None }
    };
    axes.iter().filter_map(cut).collect()
}

/// Those of `parts`, one for each axis, that cut `dim`.
pub fn cutting(table: &PartTable, parts: impl IntoIterator<Item = PartId>, dim: usize) -> Vec<(AxisId, PartId)> {
    let cuts_it =
        |(_, part): &(AxisId, PartId)| matches!(table[*part].part, Placement::Split { dim: own, .. } if own == dim);
    (0..).map(AxisId).zip(parts).filter(cuts_it).collect()
}

impl<'a> Prices<'a> {
    pub fn new(mesh: Mesh, topology: &'a Topology, only_reduces: bool) -> Self {
        let samples = samples(&mesh, topology);
        Self {
            devices: samples.iter().map(|&rank| topology.device(mesh.devices[rank])).collect(),
            mesh,
            only_reduces,
            topology,
            samples,
            dim_numbers: Interner::default(),
            dims: vec![],
            layout_numbers: Interner::default(),
            layouts: vec![],
            siblings: FxHashMap::default(),
            intervals: FxHashMap::default(),
            changes: Changes::default(),
        }
    }

    pub fn dim(&mut self, table: &PartTable, size: u64, axes: &[(AxisId, PartId)]) -> DimId {
        let (number, is_new) = self.dim_numbers.insert_full((size, axes.into()));
        if is_new {
            let sets: Vec<IndexSet> =
                self.samples.iter().map(|&rank| held_by(&self.mesh, rank, size, &cuts(table, axes))).collect();
            self.dims.push(Dim {
                is_cut: !axes.is_empty(),
                is_intricate: cuts(table, axes).iter().any(|cut| cut.1.is_fragmented()),
                lengths: sets.iter().map(IndexSet::len).collect(),
                sets,
            });
        }
        DimId(number)
    }

    /// Whether every device has consecutive positions of `dim`, which `axes` cut.
    pub fn gives_intervals(&mut self, table: &PartTable, dim: DimId, axes: &[(AxisId, PartId)]) -> bool {
        *self.intervals.entry(dim).or_insert_with(|| axes.is_empty() || gives_intervals(&self.mesh, &cuts(table, axes)))
    }

    pub fn layout(&mut self, table: &PartTable, ty: &TensorType, parts: Vec<PartId>) -> LayoutId {
        let (number, is_new) = self.layout_numbers.insert_full((ty.clone(), parts.clone()));
        if is_new {
            let dims: Vec<DimId> =
                (0..ty.rank()).map(|dim| self.dim(table, ty.shape[dim], &cutting(table, parts.clone(), dim))).collect();
            let element = ty.dtype.size() as f64;
            let bytes =
                |sample: usize| dims.iter().fold(element, |bytes, &dim| bytes * self[dim].lengths[sample] as f64);
            let bytes: Vec<f64> = (0..self.samples.len()).map(bytes).collect();
            let slowest = |time: &dyn Fn(&Device, f64) -> Seconds| {
                self.devices
                    .iter()
                    .zip(&bytes)
                    .map(|(device, &bytes)| time(device, bytes))
                    .fold(Seconds(0.0), Seconds::max)
            };
            let copying = [
                slowest(&|device, _| launch_time(device)),
                slowest(&|device, bytes| streaming(device, 2.0 * bytes, 0.0)),
            ];
            let outermost = ty.shape.iter().position(|&size| size > 1).unwrap_or(0);
            let along = |&part: &PartId| match &table[part].part {
                Placement::Split { dim, ranges: cut } => Along {
                    part,
                    is_scattered: *dim > outermost && dims[..*dim].iter().any(|&outer| self[outer].lengths[0] > 1)
                        || cut.0[0].period() < cut.size(),
                    unevenness: table[part].fraction * cut.0.len() as f64,
                },
                _ => Along { part, is_scattered: false, unevenness: 1.0 },
            };
            let axes = parts.iter().map(along).collect();
            let siblings = self.siblings.entry(ty.clone()).or_default();
            *siblings += 1;
            self.layouts.push(Laid {
                layout: Layout(parts.iter().map(|&part| table[part].part.clone()).collect()),
                is_complete: parts.iter().all(|&part| table[part].is_complete),
                sibling: *siblings - 1,
                most_bytes: bytes.iter().copied().fold(0.0, f64::max),
                bytes,
                axes,
                dims,
                element,
                copying,
            });
        }
        LayoutId(number)
    }
}

impl std::ops::Index<DimId> for Prices<'_> {
    type Output = Dim;

    fn index(&self, id: DimId) -> &Dim {
        &self.dims[id.0]
    }
}

impl std::ops::Index<LayoutId> for Prices<'_> {
    type Output = Laid;

    fn index(&self, id: LayoutId) -> &Laid {
        &self.layouts[id.0]
    }
}
