//! A whole program on whole tensors: its stored tensors and its entries.

use crate::check::RangeCheck;
use crate::graph::{Graph, Origin};
use crate::ids::{DeviceId, StorageId, ValueId};
use crate::layout::{Layout, Mesh, MeshAxis, Pin};
use crate::microbatch::{MicroBatching, Phase, StagePlacement};
use crate::types::TensorType;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Module {
    /// The names of the source files that origins refer to.
    pub files: Vec<String>,
    /// The mesh that pins refer to or, once the module is partitioned, the one that layouts refer to.
    pub mesh: Option<ModuleMesh>,
    pub storage: Vec<Storage>,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ModuleMesh {
    Declared { axes: Vec<MeshAxis>, origin: Origin },
    Placed(Mesh),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum StorageKind {
    /// Read from the weights.
    Param,
    /// Starts at zero.
    State,
}

/// A tensor that lives from call to call.
#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    /// Its dotted name in a checkpoint. Two params may be read from one tensor.
    pub name: String,
    pub kind: StorageKind,
    pub ty: TensorType,
    pub origin: Origin,
    pub pin: Option<Pin>,
    /// Present once the module is partitioned, unless no entry uses the tensor.
    pub layout: Option<Layout>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub name: String,
    pub ty: TensorType,
    pub origin: Origin,
    pub pin: Option<Pin>,
}

/// Something to call. Its graph has at most one `Input` node for each input and one `Read` for each stored tensor.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub name: String,
    pub inputs: Vec<Input>,
    pub graph: Graph,
    pub outputs: Vec<(String, ValueId)>,
    /// The integers that must be in range, in the order of the source.
    pub checks: Vec<RangeCheck<ValueId>>,
    /// The values that stored tensors have after the call, at most one for each.
    pub writes: Vec<(StorageId, ValueId)>,
    /// Present if the graph is that of one micro-batch of several.
    pub micro_batching: Option<MicroBatching>,
}

impl Entry {
    /// What the host fetches after a call: the outputs, and then the computed values that it checks.
    pub fn fetched(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.outputs.iter().map(|&(_, value)| value).chain(self.checks.iter().filter_map(RangeCheck::computed).copied())
    }

    /// The values that a call must compute: those that are fetched, then the writes.
    pub fn results(&self) -> impl Iterator<Item = ValueId> + '_ {
        self.fetched().chain(self.writes.iter().map(|&(_, value)| value))
    }

    /// How often a node of this phase runs in one call.
    pub fn runs(&self, phase: Phase) -> u64 {
        self.micro_batching.filter(|_| phase.is_per_micro_batch()).map_or(1, |batching| batching.count)
    }

    pub fn trains(&self) -> bool {
        self.graph.nodes().any(|(_, node)| node.phase == Phase::Backward)
    }

    /// This entry with another graph, in which `renumber` finds each result.
    pub fn with_graph(&self, graph: Graph, renumber: impl Fn(ValueId) -> ValueId) -> Self {
        Self {
            name: self.name.clone(),
            inputs: self.inputs.clone(),
            graph,
            outputs: self.outputs.iter().map(|(name, value)| (name.clone(), renumber(*value))).collect(),
            checks: self.checks.iter().map(|check| check.map(|&value| renumber(value))).collect(),
            writes: self.writes.iter().map(|&(storage, value)| (storage, renumber(value))).collect(),
            micro_batching: self.micro_batching,
        }
    }
}

impl Module {
    /// The mesh of a partitioned module.
    pub fn placed_mesh(&self) -> Option<&Mesh> {
        if let Some(ModuleMesh::Placed(mesh)) = &self.mesh { Some(mesh) } else { None }
    }

    /// All entries place their stages alike, since they share the stored tensors.
    pub fn stage_placement(&self, ranks: usize) -> StagePlacement {
        let mut micro_batchings = self.entries.iter().filter_map(|entry| entry.micro_batching);
        StagePlacement { ranks, turns_back: micro_batchings.any(|each| each.schedule.placement(ranks).turns_back) }
    }

    /// The devices of a partitioned module.
    pub fn devices(&self) -> &[DeviceId] {
        self.placed_mesh().map_or(&[], |mesh| &mesh.devices)
    }

    /// `FILE:LINE`.
    pub fn locate(&self, origin: Origin) -> String {
        origin.locate(&self.files)
    }
}
