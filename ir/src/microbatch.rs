//! Running an entry in **micro-batches**, which pass one after another through the stages of a pipeline.
//!
//! The graph holds one micro-batch. Each node's [`Phase`] says whether it runs once or for every micro-batch, and its
//! stage says where. Stage `s` is at coordinate `s` of the pipeline axis, modulo its size.

use strum::{Display, EnumString};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Phase {
    /// Before the first micro-batch.
    Setup,
    #[default]
    Forward,
    /// What autodiff adds, and what is rematerialised for it.
    Backward,
    /// After a `grad`, or after the last micro-batch.
    Update,
}

impl Phase {
    pub fn is_per_micro_batch(self) -> bool {
        matches!(self, Self::Forward | Self::Backward)
    }
}

/// The ops by which values pass between phases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString)]
pub enum Carry {
    /// The operand, in the layout in which it waits for a later phase. Partitioning removes these.
    #[strum(serialize = "keep")]
    SavedForBackward,
    /// The i32 number of the micro-batch.
    #[strum(serialize = "turn")]
    MicroBatchIndex,
    /// The sum of the operand over all micro-batches, perhaps in the widened type. For bools, whether it is ever true.
    #[strum(serialize = "total")]
    Accumulator,
}

/// The order in which a stage runs its forward and backward passes. The virtual stages of one device are interleaved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Display, EnumString)]
pub enum PipelineSchedule {
    /// All forward passes, and then all backward passes.
    #[strum(serialize = "gpipe")]
    GPipe,
    /// 1F1B: after enough forward passes to fill the pipeline, one forward and one backward alternate.
    #[default]
    #[strum(serialize = "1f1b")]
    OneFOneB,
    /// ZB-H1: 1F1B with the weight-gradient passes deferred into the bubbles.
    #[strum(to_string = "zero-bubble", serialize = "zero_bubble", serialize = "zb")]
    ZeroBubble,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MicroBatching {
    /// The micro-batches of one call; at least 2.
    pub count: u64,
    pub schedule: PipelineSchedule,
}
