//! The layouts of one mesh, numbered and measured so that they can be costed by the million.
//!
//! Sizes are worked out exactly for a few **sample** ranks, all of them on a small mesh, and the worst counts.

use super::placements::{PlacementId, PlacementTable};
use crate::Interner;
use crate::cost::{packing_time, power_throttled};
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::{IndexSet, Layout, Mesh, ShardRanges, gives_intervals, held_by};
use tg_ir::types::TensorType;
use tg_ir::units::{Flops, Seconds};
use tg_topology::{Device, Topology};

/// A mesh of up to this many ranks has them all as samples.
const MAX_SAMPLES: usize = 8;

/// A dimension or factor with the axes that cut it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DimId(usize);

/// A tensor type with a layout on the whole mesh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LayoutId(pub usize);

/// The axes that cut one dimension, each with its placement.
pub type Cuts = Vec<(AxisId, PlacementId)>;

pub struct ShardedDim {
    /// For each sample, the positions that it has, and how many.
    pub sets: Vec<IndexSet>,
    pub lengths: Vec<u64>,
    pub is_cut: bool,
    pub is_fragmented: bool,
}

pub struct ShardedType {
    pub layout: Layout,
    pub axes: Vec<AxisLayout>,
    pub dims: Vec<DimId>,
    pub element_bytes: f64,
    /// For each sample.
    pub bytes: Vec<f64>,
    pub most_bytes: f64,
    pub is_complete: bool,
    /// Its number among the layouts of its type.
    pub sibling: usize,
    /// The time for the slowest device to copy its shard.
    pub packing_time: Seconds,
}

/// A layout along one axis.
#[derive(Clone, Copy)]
pub struct AxisLayout {
    pub placement: PlacementId,
    /// Whether what one coordinate has lies scattered through what its group has, so that a kernel must pack or unpack it.
    pub is_scattered: bool,
    /// The most that one coordinate has, over an equal share.
    pub unevenness: f64,
}

pub struct LayoutTable {
    pub mesh: Mesh,
    pub placements: PlacementTable,
    samples: Vec<usize>,
    /// The device of each sample, as it runs during the longest call.
    pub devices: Vec<Device>,
    dim_numbers: Interner<(u64, Cuts)>,
    dims: Vec<ShardedDim>,
    layout_numbers: Interner<(TensorType, Vec<PlacementId>)>,
    layouts: Vec<ShardedType>,
    sibling_counts: FxHashMap<TensorType, usize>,
    gives_intervals: FxHashMap<DimId, bool>,
}

/// Ranks that between them show the worst case: the first and the last, one of each kind of device, and some that
/// differ from those along single axes or lie scattered between.
fn sample_ranks(mesh: &Mesh, topology: &Topology) -> Vec<usize> {
    let count = mesh.devices.len();
    if count <= MAX_SAMPLES {
        return (0..count).collect();
    }
    let scattered = count * 3 / 8 + 1;
    let mut ranks = vec![0, count - 1, scattered, 2 * scattered % count];
    ranks.extend(mesh.axis_ids().map(|axis| mesh.peer(0, &[axis], mesh.size(axis) - 1)));
    let device = |rank: usize| topology.device(mesh.devices[rank]);
    for rank in 0..count {
        if ranks.iter().all(|&known| !std::ptr::eq(device(known), device(rank)) && device(known) != device(rank)) {
            ranks.push(rank);
        }
    }
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

impl LayoutTable {
    /// `flops` are those of the longest call, on all devices together.
    pub fn new(mesh: Mesh, placements: PlacementTable, topology: &Topology, flops: Flops) -> Self {
        let samples = sample_ranks(&mesh, topology);
        let flops_of_device = flops * (1.0 / mesh.devices.len() as f64);
        let throttled = |&rank: &usize| power_throttled(topology.device(mesh.devices[rank]), flops_of_device);
        Self {
            devices: samples.iter().map(throttled).collect(),
            mesh,
            placements,
            samples,
            dim_numbers: Interner::default(),
            dims: Vec::new(),
            layout_numbers: Interner::default(),
            layouts: Vec::new(),
            sibling_counts: FxHashMap::default(),
            gives_intervals: FxHashMap::default(),
        }
    }

    pub fn layout_count(&self) -> usize {
        self.layouts.len()
    }

    /// Those of `placements`, one for each axis, that cut `dim`.
    pub fn cuts_of(&self, placements: impl IntoIterator<Item = PlacementId>, dim: usize) -> Cuts {
        let along_axes = (0..).map(AxisId).zip(placements);
        along_axes.filter(|&(_, placement)| self.placements[placement].splits(dim)).collect()
    }

    fn ranges_of(&self, cuts: &[(AxisId, PlacementId)]) -> Vec<(AxisId, &ShardRanges)> {
        cuts.iter().filter_map(|&(axis, placement)| Some((axis, self.placements[placement].split()?.1))).collect()
    }

    pub fn dim(&mut self, size: u64, cuts: &[(AxisId, PlacementId)]) -> DimId {
        let (number, is_new) = self.dim_numbers.insert_full((size, cuts.into()));
        if is_new {
            let ranges = self.ranges_of(cuts);
            let sets: Vec<IndexSet> =
                self.samples.iter().map(|&rank| held_by(&self.mesh, rank, size, &ranges)).collect();
            self.dims.push(ShardedDim {
                is_cut: !cuts.is_empty(),
                is_fragmented: cuts.iter().any(|&(_, placement)| self.placements[placement].is_fragmented),
                lengths: sets.iter().map(IndexSet::len).collect(),
                sets,
            });
        }
        DimId(number)
    }

    /// Whether every device has consecutive positions of `dim`, which these `cuts` make.
    pub fn gives_intervals(&mut self, dim: DimId, cuts: &[(AxisId, PlacementId)]) -> bool {
        if let Some(&known) = self.gives_intervals.get(&dim) {
            return known;
        }
        let answer = cuts.is_empty() || gives_intervals(&self.mesh, &self.ranges_of(cuts));
        self.gives_intervals.insert(dim, answer);
        answer
    }

    pub fn layout(&mut self, ty: &TensorType, placements: Vec<PlacementId>) -> LayoutId {
        let key = (ty.clone(), placements);
        if let Some(number) = self.layout_numbers.get_index_of(&key) {
            return LayoutId(number);
        }
        let sharded = self.measure(ty, &key.1);
        self.layouts.push(sharded);
        LayoutId(self.layout_numbers.insert_full(key).0)
    }

    fn measure(&mut self, ty: &TensorType, placements: &[PlacementId]) -> ShardedType {
        let mut dims = Vec::with_capacity(ty.rank());
        for (dim, &size) in ty.shape.iter().enumerate() {
            let cuts = self.cuts_of(placements.iter().copied(), dim);
            dims.push(self.dim(size, &cuts));
        }
        let element_bytes = ty.dtype.size() as f64;
        let bytes_of =
            |sample: usize| dims.iter().fold(element_bytes, |bytes, &dim| bytes * self[dim].lengths[sample] as f64);
        let bytes: Vec<f64> = (0..self.samples.len()).map(bytes_of).collect();
        let packing_times = self.devices.iter().zip(&bytes).map(|(device, &bytes)| packing_time(device, bytes));
        let packing_time = packing_times.fold(Seconds(0.0), Seconds::max);
        let axes =
            (0..placements.len()).map(|axis| self.along_axis(ty, placements, &dims, AxisId::new(axis))).collect();
        let sibling_count = self.sibling_counts.entry(ty.clone()).or_default();
        *sibling_count += 1;
        ShardedType {
            layout: Layout(placements.iter().map(|&id| self.placements[id].placement.clone()).collect()),
            axes,
            dims,
            element_bytes,
            most_bytes: bytes.iter().copied().fold(0.0, f64::max),
            bytes,
            is_complete: placements.iter().all(|&id| self.placements[id].is_complete),
            sibling: *sibling_count - 1,
            packing_time,
        }
    }

    fn along_axis(&mut self, ty: &TensorType, placements: &[PlacementId], dims: &[DimId], axis: AxisId) -> AxisLayout {
        let placement = placements[axis.index()];
        let Some((dim, _)) = self.placements[placement].split() else {
            return AxisLayout { placement, is_scattered: false, unevenness: 1.0 };
        };
        let mut other_cuts = self.cuts_of(placements.iter().copied(), dim);
        other_cuts.retain(|&(other, _)| other != axis);
        let of_group = self.dim(ty.shape[dim], &other_cuts);
        let held = &self[dims[dim]];
        let has_outer_rows = dims[..dim].iter().any(|&outer| self[outer].lengths[0] > 1);
        let is_scattered =
            has_outer_rows || held.is_fragmented || held.sets[0].within(&self[of_group].sets[0]).run_count() > 1;
        AxisLayout {
            placement,
            is_scattered,
            unevenness: self.placements[placement].fraction * self.mesh.size(axis) as f64,
        }
    }
}

impl std::ops::Index<DimId> for LayoutTable {
    type Output = ShardedDim;

    fn index(&self, id: DimId) -> &ShardedDim {
        &self.dims[id.0]
    }
}

impl std::ops::Index<LayoutId> for LayoutTable {
    type Output = ShardedType;

    fn index(&self, id: LayoutId) -> &ShardedType {
        &self.layouts[id.0]
    }
}
