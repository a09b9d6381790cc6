//! The links of a mesh that is yet to be placed. Its axes are taken to stride through the devices in their order, with the
//! busiest innermost, so that thousands of meshes share a few dozen fabrics.

use crate::cost::{AxisSet, Fabric, MeshLinks};
use rustc_hash::FxHashMap;
use std::rc::Rc;
use tg_ir::ids::DeviceId;
use tg_topology::Topology;

/// Beyond this many devices a cluster is taken to be regular, and only the groups through its first ranks are routed.
const MAX_ROUTED_DEVICES: usize = 64;
const ROUTED_RANKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StridedAxis {
    pub stride: usize,
    pub size: usize,
}

pub struct FabricCache<'a> {
    topology: &'a Topology,
    pub devices: Vec<DeviceId>,
    fabrics: FxHashMap<Vec<StridedAxis>, Rc<Fabric>>,
}

impl<'a> FabricCache<'a> {
    pub fn new(topology: &'a Topology, devices: Vec<DeviceId>) -> Self {
        Self { topology, devices, fabrics: FxHashMap::default() }
    }

    pub fn along(&mut self, mut axes: Vec<StridedAxis>) -> Rc<Fabric> {
        axes.sort_unstable();
        // Neighbouring axes make the groups of one longer axis.
        axes.dedup_by(|outer, inner| {
            let is_next = inner.stride * inner.size == outer.stride;
            inner.size *= if is_next { outer.size } else { 1 };
            is_next
        });
        let fabric = self.fabrics.entry(axes).or_insert_with_key(|axes| {
            let routed = if self.devices.len() <= MAX_ROUTED_DEVICES { self.devices.len() } else { ROUTED_RANKS };
            let is_first_of_group =
                |rank: &usize| axes.iter().all(|axis| (rank / axis.stride).is_multiple_of(axis.size));
            let mut offsets = vec![0];
            for axis in axes {
                offsets = (0..axis.size)
                    .flat_map(|step| offsets.iter().map(move |offset| offset + step * axis.stride))
                    .collect();
            }
            let group = |first: usize| offsets.iter().map(|offset| self.devices[first + offset]).collect();
            let groups: Vec<Vec<DeviceId>> = (0..routed).filter(is_first_of_group).map(group).collect();
            Rc::new(Fabric::new(self.topology, &groups))
        });
        Rc::clone(fabric)
    }
}

/// The links of one mesh.
pub struct StridedLinks<'a, 'b> {
    cache: &'b mut FabricCache<'a>,
    axes: Vec<StridedAxis>,
    known: Vec<(AxisSet, Rc<Fabric>)>,
}

impl<'a, 'b> StridedLinks<'a, 'b> {
    pub fn new(cache: &'b mut FabricCache<'a>, axes: Vec<StridedAxis>) -> Self {
        Self { cache, axes, known: Vec::new() }
    }
}

impl MeshLinks for StridedLinks<'_, '_> {
    fn device_count(&self) -> usize {
        self.cache.devices.len()
    }

    fn fabric(&mut self, axes: AxisSet) -> &Fabric {
        let position = self.known.iter().position(|(known, _)| *known == axes).unwrap_or_else(|| {
            self.known.push((axes, self.cache.along(axes.iter().map(|axis| self.axes[axis.index()]).collect())));
            self.known.len() - 1
        });
        &self.known[position].1
    }
}
