//! A **config**: a mesh with an assignment for each axis, and a variant of the module to shard over it.

use crate::cost::PipelineShape;
use crate::pipeline::RematPolicy;
use crate::sharding::{DeclaredAxis, WeightSharding};
use std::fmt;
use tg_ir::microbatch::PipelineSchedule;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ConfigAxis {
    pub size: usize,
    /// The number of its assignment. The axis of a pipeline has none.
    pub assignment: Option<usize>,
    /// The number of the slot that it is, or is a part of.
    pub slot: usize,
    /// Present if a declared mesh or a lock gives it one.
    pub name: Option<String>,
    pub declared: Option<DeclaredAxis>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct MeshConfig {
    pub axes: Vec<ConfigAxis>,
    /// Whether the fastest links go to the axes that send weights and their gradients, and not to those that send most
    /// activations. That is better where a step has few rows for its weights.
    pub favours_weights: bool,
}

impl MeshConfig {
    pub fn devices(&self) -> usize {
        self.axes.iter().map(|axis| axis.size).product()
    }

    /// The same, with the fastest links given to the other kind of axis.
    pub fn reordered(&self) -> Self {
        Self { axes: self.axes.clone(), favours_weights: !self.favours_weights }
    }

    pub fn pipeline_ranks(&self) -> usize {
        self.axes.iter().filter(|axis| axis.assignment.is_none()).map(|axis| axis.size).product()
    }

    pub fn devices_in_stage(&self) -> usize {
        self.devices() / self.pipeline_ranks()
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    /// How many axes split tensors.
    pub fn splitting_axes(&self) -> usize {
        self.axes.iter().filter(|axis| axis.assignment.is_some() && axis.size > 1).count()
    }

    /// How many more axes it has than were declared.
    pub fn divisions(&self) -> usize {
        let declared = self.axes.first().and_then(|axis| axis.declared.as_ref());
        declared.map_or(0, |declared| self.axes.len() - declared.sizes.len())
    }
}

/// Such as `{stages: 2, #1: 4}`, where 1 is the number of an assignment.
impl fmt::Display for MeshConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spelt = |axis: &ConfigAxis| match axis.assignment {
            Some(assignment) => format!("#{assignment}: {}", axis.size),
            None => format!("stages: {}", axis.size),
        };
        let order = if self.favours_weights { " with weights on the fastest links" } else { "" };
        write!(f, "{{{}}}{order}", self.axes.iter().map(spelt).collect::<Vec<_>>().join(", "))
    }
}

/// How a module is rewritten before it is sharded, and what is sharded to save memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub shape: PipelineShape,
    /// Which of the main entry's classes is cut, if there are several micro-batches.
    pub micro_batch_class: usize,
    pub remat: RematPolicy,
    pub weights: WeightSharding,
    /// Whether a weight may wait between its uses in another layout than it is stored in.
    pub saves_weights: bool,
}

impl Variant {
    /// One pass over the whole batch.
    pub fn plain(remat: RematPolicy) -> Self {
        let shape =
            PipelineShape { ranks: 1, virtual_stages: 1, micro_batches: 1, schedule: PipelineSchedule::default() };
        Self { shape, micro_batch_class: 0, remat, weights: WeightSharding::None, saves_weights: true }
    }

    /// Whether it does all that `other` does and more, on the same mesh, so that it can only save memory.
    pub fn only_adds_work_to(&self, other: &Self) -> bool {
        let gathers_again = self.weights == WeightSharding::Saved
            && (WeightSharding::Stored..WeightSharding::Saved).contains(&other.weights);
        self.shape.ranks == 1
            && self.shape.micro_batches >= other.shape.micro_batches
            && self.remat >= other.remat
            && (self.shape.micro_batches > other.shape.micro_batches || self.remat > other.remat || gathers_again)
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PipelineShape { virtual_stages, micro_batches, schedule, .. } = self.shape;
        write!(f, "{micro_batches} × {virtual_stages} {schedule}, remat {}, sharding {:?}", self.remat, self.weights)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub mesh: MeshConfig,
    pub variant: Variant,
}

pub fn divisors(count: u64) -> Vec<u64> {
    let small: Vec<u64> = (1..=count.isqrt()).filter(|&divisor| count.is_multiple_of(divisor)).collect();
    let mut all = small.clone();
    all.extend(small.iter().rev().map(|divisor| count / divisor));
    all.dedup();
    all
}
