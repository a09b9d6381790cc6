//! The time of one instruction by itself, which is all that [pairing](super::pairing) knows before the plan is simulated.

use super::routine::InstructionEmitter;
use crate::cost::{Fabric, KernelCost, copy_time};
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::layout::Mesh;
use tg_ir::plan::InstructionKind;
use tg_ir::units::Seconds;
use tg_topology::Topology;

/// The links of each kind of group, found once.
pub struct GroupFabrics<'a> {
    topology: &'a Topology,
    mesh: &'a Mesh,
    by_axes: FxHashMap<Vec<AxisId>, Fabric>,
}

impl<'a> GroupFabrics<'a> {
    pub fn new(topology: &'a Topology, mesh: &'a Mesh) -> Self {
        Self { topology, mesh, by_axes: FxHashMap::default() }
    }

    pub fn along(&mut self, axes: &[AxisId]) -> &Fabric {
        self.by_axes.entry(axes.into()).or_insert_with(|| Fabric::along(self.topology, self.mesh, axes))
    }
}

pub fn rough_time(kind: &InstructionKind, emitter: &InstructionEmitter<'_>, fabrics: &mut GroupFabrics<'_>) -> Seconds {
    match kind {
        InstructionKind::Launch { kernel, .. } => {
            KernelCost::new(emitter.device, emitter.kernels.get(*kernel)).time(|_| false)
        }
        InstructionKind::Copy { bytes, .. } => copy_time(emitter.device, bytes.0 as f64),
        InstructionKind::Library(call) => {
            let bytes = call.bytes(emitter.mesh.group_size(&call.axes));
            fabrics.along(&call.axes).library_choice(call.operation, bytes).time
        }
        InstructionKind::Exchange(exchange) => {
            let bytes = exchange.sends.iter().map(|send| send.bytes).sum();
            fabrics.along(&exchange.axes).exchange_time(bytes, exchange.sends.len().max(1))
        }
        _ => Seconds(0.0),
    }
}
