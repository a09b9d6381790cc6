//! Turns the classes of a config's axes into splits of the inputs and stored tensors that have them. Those tensors are
//! the same in every variant of the module, so the splits mean the same whatever its micro-batches and stages.

use super::assignment::MIN_BOUND_WEIGHT;
use super::classes::ClassId;
use super::config::Config;
use super::context::SearchContext;
use super::estimate::can_balance_causal;
use crate::cost::is_causal;
use crate::sharding::{AxisShares, ClassSplits, HostTensor, SeedSplit, cut_within};
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::layout::{IndexSet, Placement, ShardRanges};
use tg_ir::op::{Attention, Op};

/// Where a tensor has a class: one digit of a dimension, between digits that multiply to `outer` and to `inner`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct DigitPosition {
    outer: u64,
    size: u64,
    inner: u64,
}

#[derive(Clone, Copy)]
struct Anchor {
    tensor: HostTensor,
    dim: usize,
    position: DigitPosition,
    bytes: u64,
}

/// For each class, the inputs and stored tensors that have it.
pub struct ClassAnchors(FxHashMap<ClassId, Vec<Anchor>>);

impl ClassAnchors {
    pub fn of(context: &SearchContext<'_>) -> Self {
        let mut anchors: FxHashMap<ClassId, Vec<Anchor>> = FxHashMap::default();
        let mut seen = FxHashSet::default();
        for (entry, source) in context.module.entries.iter().enumerate() {
            for (value, node) in source.graph.nodes() {
                let tensor = match node.op {
                    Op::Input(input) => HostTensor::Input { entry, input },
                    Op::Read(storage) if seen.insert(storage) => HostTensor::Stored(storage),
                    _ => continue,
                };
                for (dim, &size) in node.ty.shape.iter().enumerate() {
                    let mut outer = 1;
                    for digit in context.classes.digits(entry, value, dim) {
                        let position = DigitPosition { outer, size: digit.size, inner: size / outer / digit.size };
                        anchors.entry(digit.class).or_default().push(Anchor {
                            tensor,
                            dim,
                            position,
                            bytes: node.ty.bytes().0,
                        });
                        outer *= digit.size;
                    }
                }
            }
        }
        for of_class in anchors.values_mut() {
            let is_stored = |anchor: &Anchor| matches!(anchor.tensor, HostTensor::Stored(_));
            let largest =
                of_class.iter().filter(|anchor| is_stored(anchor)).map(|anchor| anchor.bytes).max().unwrap_or(0);
            of_class.retain(|anchor| !is_stored(anchor) || anchor.bytes as f64 > MIN_BOUND_WEIGHT * largest as f64);
        }
        Self(anchors)
    }

    /// Those of one axis, which has an assignment. `shares` are the proportions of every axis.
    pub fn class_splits(
        &self,
        context: &SearchContext<'_>,
        config: &Config,
        shares: &[Vec<AxisShares>],
        axis: usize,
    ) -> ClassSplits {
        let assignment = context.assignment(&config.mesh.axes[axis]).expect("the axis splits classes");
        let are_of_data = assignment.classes.iter().all(|&class| context.kinds.kind(class).is_data());
        let mut splits =
            ClassSplits { classes: Vec::new(), are_of_data, attention_factor: assignment.attention_factor };
        for &class in &assignment.classes {
            let cutter = ClassCutter::new(context, config, shares, class, axis);
            let mut cuts: FxHashMap<DigitPosition, Vec<ShardRanges>> = FxHashMap::default();
            let mut seeds = Vec::new();
            for anchor in self.0.get(&class).into_iter().flatten() {
                for ranges in cuts.entry(anchor.position).or_insert_with(|| cutter.cuts(anchor.position)) {
                    seeds.push(SeedSplit {
                        tensor: anchor.tensor,
                        placement: Placement::split(anchor.dim, ranges.clone()),
                    });
                }
            }
            splits.classes.push(seeds);
        }
        splits
    }
}

/// Cuts one class along one axis, within the earlier axes that split it too.
struct ClassCutter<'a> {
    /// The proportions of those axes, and last of this one.
    shares: Vec<&'a [AxisShares]>,
    /// The product of all axes that split the class.
    ways: u64,
    /// Whether causal attention is split by its queries along the first of them.
    is_causal: bool,
    micro_batches: u64,
}

impl<'a> ClassCutter<'a> {
    fn new(
        context: &SearchContext<'_>,
        config: &Config,
        shares: &'a [Vec<AxisShares>],
        class: ClassId,
        axis: usize,
    ) -> Self {
        let axes = &config.mesh.axes;
        let has_class = |&number: &usize| {
            context.assignment(&axes[number]).is_some_and(|assignment| assignment.classes.contains(&class))
        };
        let splitting: Vec<usize> = (0..axes.len()).filter(has_class).collect();
        let first = context.assignment(&axes[splitting[0]]).expect("it has the class");
        let is_causal = context.statistics.ops.iter().zip(&first.op_splits).any(|(op, split)| {
            let split = split.map(|digit| op.digits[digit]);
            is_causal(&op.rule)
                && split.is_some_and(|split| split.factor == Attention::QUERIES && split.digit.class == class)
        });
        let mut cut_classes =
            (0..context.calls.len()).filter_map(|entry| context.micro_batch_class(&config.variant, entry));
        Self {
            shares: splitting.iter().filter(|&&number| number <= axis).map(|&number| &shares[number][..]).collect(),
            ways: splitting.iter().map(|&number| axes[number].size as u64).product(),
            is_causal,
            micro_batches: if cut_classes.any(|cut| cut.class == class) {
                config.variant.shape.micro_batches
            } else {
                1
            },
        }
    }

    /// The cuts of a dimension that has the class at `position`.
    fn cuts(&self, position: DigitPosition) -> Vec<ShardRanges> {
        // Micro-batches are strided, so each device gets the same rows of all of them.
        let micro_batches = if position.size.is_multiple_of(self.micro_batches) { self.micro_batches } else { 1 };
        let size = position.size / micro_batches;
        let mut outer: Vec<ShardRanges> = Vec::new();
        let mut cuts = Vec::new();
        for shares in &self.shares {
            outer.extend(cuts.drain(..).take(1));
            cuts = match shares {
                [AxisShares::Even(ways)]
                    if outer.is_empty() && self.is_causal && can_balance_causal(size, self.ways) =>
                {
                    vec![zigzag(size, *ways)]
                }
                _ => shares.iter().filter_map(|shares| cut_within(size, &Vec::from_iter(&outer), shares)).collect(),
            };
        }
        cuts.iter().map(|ranges| ranges.map(|set| set.expand(position.outer, position.inner * micro_batches))).collect()
    }
}

/// Gives each coordinate one early chunk and the matching late one, as context parallelism does in Megatron, so that all
/// see as many keys under a causal mask.
fn zigzag(size: u64, ways: usize) -> ShardRanges {
    let chunk = size / (2 * ways as u64);
    let chunks_of = |coordinate: u64| {
        [coordinate * chunk..(coordinate + 1) * chunk, size - (coordinate + 1) * chunk..size - coordinate * chunk]
    };
    (0..ways as u64).map(|coordinate| IndexSet::new(size, chunks_of(coordinate))).collect()
}
