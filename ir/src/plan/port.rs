//! The tensors that pass between the host and a plan's devices.

use crate::check::Interval;
use crate::layout::{Layout, Mesh, Shard};
use crate::types::TensorType;
use serde::{Deserialize, Serialize};

/// A whole tensor that the host hands to the devices or collects from them. Its layout is complete and not partial.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub ty: TensorType,
    /// It is replicated along the pipeline axis, among the stages that hold the tensor.
    pub layout: Layout,
    pub holders: Holders,
    pub domain: ValueDomain,
}

/// The elements for which a program is defined, as far as is known. Made-up tensors keep to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValueDomain {
    #[default]
    Any,
    /// Integers that end up as indices.
    Integers(Interval),
    /// Floats whose root or logarithm is taken.
    Positive,
}

/// The devices that have their shard of a tensor. The others have nothing of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Holders {
    All,
    /// Those with one of these coordinates along the pipeline axis.
    Stages(Vec<usize>),
}

impl Holders {
    pub fn include(&self, mesh: &Mesh, rank: usize) -> bool {
        match self {
            Self::All => true,
            Self::Stages(stages) => stages.contains(&mesh.stage(rank)),
        }
    }
}

impl Port {
    /// A port that is on no device, by which to ask a source for a tensor.
    pub fn unplaced(name: impl Into<String>, ty: TensorType) -> Self {
        Self { name: name.into(), ty, layout: Layout(Vec::new()), holders: Holders::All, domain: ValueDomain::Any }
    }

    /// What `rank` has of the tensor, if it is a holder.
    pub fn shard(&self, mesh: &Mesh, rank: usize) -> Option<Shard> {
        self.holders.include(mesh, rank).then(|| self.layout.shard(&self.ty.shape, mesh, rank))
    }
}
