//! Running an entry in **micro-batches**, which pass one after another through the stages of a pipeline.
//!
//! The graph holds one micro-batch. Each node's [`Phase`] says whether it runs once or for every micro-batch, and its
//! stage says where: see [`StagePlacement`].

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
    /// Two stages on each rank, in a V. A forward and a backward pass run as a pair, each during the collectives of the
    /// other, and weight-gradient passes fill the bubbles.
    #[strum(serialize = "dualpipe-v")]
    DualPipeV,
}

impl PipelineSchedule {
    /// Whether the gradients of the weights are a pass of their own.
    pub fn defers_weight_gradients(self) -> bool {
        matches!(self, Self::ZeroBubble | Self::DualPipeV)
    }

    pub fn placement(self, ranks: usize) -> StagePlacement {
        StagePlacement { ranks, turns_back: self == Self::DualPipeV }
    }
}

/// The coordinate on the pipeline axis, or **pipeline rank**, at which each stage is. Stages take the ranks in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StagePlacement {
    pub ranks: usize,
    /// Whether they then go back along the ranks, instead of starting again at the first.
    pub turns_back: bool,
}

impl StagePlacement {
    pub fn rank_of(self, stage: usize) -> usize {
        let is_going_back = self.turns_back && (stage / self.ranks) % 2 == 1;
        if is_going_back { self.ranks - 1 - stage % self.ranks } else { stage % self.ranks }
    }

    /// Of so many stages, those of a rank.
    pub fn stages_of(self, rank: usize, stages: usize) -> impl Iterator<Item = usize> {
        (0..stages).filter(move |&stage| self.rank_of(stage) == rank)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MicroBatching {
    /// The micro-batches of one call; at least 2.
    pub count: u64,
    pub schedule: PipelineSchedule,
}
