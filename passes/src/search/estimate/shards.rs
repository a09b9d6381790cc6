//! What one device has of each kind of tensor and op, under a mesh's assignments and a count of micro-batches.

use crate::cost::{AxisSet, OpShard, is_causal, window_of};
use crate::pipeline::ValueRole;
use crate::search::assignment::Assignment;
use crate::search::classes::{ClassId, Digit};
use crate::search::statistics::GraphStatistics;
use tg_ir::ids::AxisId;
use tg_ir::op::Attention;
use tg_ir::units::Seconds;
use tg_topology::Device;

/// A causal sequence is dealt out in pairs of chunks only if each has this many positions.
const MIN_BALANCED_CHUNK: u64 = 32;

/// Whether so many devices can each have one early chunk of a causal sequence and one late one, and so equal work.
pub fn can_balance_causal(length: u64, ways: u64) -> bool {
    length.is_multiple_of(2 * ways) && length / (2 * ways) >= MIN_BALANCED_CHUNK
}

/// An axis that splits tensors.
#[derive(Clone, Copy)]
pub struct AssignedAxis<'a> {
    pub id: AxisId,
    pub size: u64,
    pub assignment: &'a Assignment,
}

/// Micro-batches split a class in time, as an axis does among devices.
#[derive(Clone, Copy)]
pub struct TimeSplit {
    pub class: Option<ClassId>,
    pub count: u64,
}

impl TimeSplit {
    pub const NONE: Self = Self { class: None, count: 1 };
}

#[derive(Clone, Copy, Default)]
pub struct TensorShard {
    /// The share that the classes and micro-batches leave.
    pub share: f64,
    /// The product of the axes that have none of its classes, and may shard it anyway.
    pub other_ways: f64,
    /// Whether each micro-batch has its own.
    pub is_per_micro_batch: bool,
}

impl TensorShard {
    /// The share that is left if those other axes shard it, or if they do not.
    pub fn share_if(&self, is_sharded: bool) -> f64 {
        if is_sharded { self.share / self.other_ways } else { self.share }
    }
}

fn local_size(digit: Digit, ways: u64) -> u64 {
    digit.size.div_ceil(ways)
}

pub fn tensor_shards(statistics: &GraphStatistics, axes: &[AssignedAxis<'_>], time: TimeSplit) -> Vec<TensorShard> {
    let mut shards = Vec::with_capacity(statistics.tensors.len());
    for (number, tensor) in statistics.tensors.iter().enumerate() {
        let in_time = tensor.digits.iter().position(|digit| Some(digit.class) == time.class);
        let mut shard = TensorShard { share: 1.0, other_ways: 1.0, is_per_micro_batch: in_time.is_some() };
        for (place, &digit) in tensor.digits.iter().enumerate() {
            let splitting = axes.iter().filter(|axis| axis.assignment.tensor_splits[number] == Some(place));
            let ways =
                splitting.map(|axis| axis.size).product::<u64>() * if in_time == Some(place) { time.count } else { 1 };
            if ways > 1 {
                shard.share *= local_size(digit, ways) as f64 / digit.size as f64;
            }
        }
        for axis in axes.iter().filter(|axis| axis.assignment.tensor_splits[number].is_none()) {
            let is_sharded_anyway = match tensor.role {
                ValueRole::Generated => true,
                ValueRole::Parameter => !axis.assignment.splits_data,
                ValueRole::Activation => false,
            };
            if is_sharded_anyway {
                shard.share /= axis.size as f64;
            } else {
                shard.other_ways *= axis.size as f64;
            }
        }
        shards.push(shard);
    }
    shards
}

pub struct MatmulShard {
    pub time: Seconds,
    /// The share of the op's arithmetic that the device does, over all micro-batches.
    pub share: f64,
    pub is_per_micro_batch: bool,
    /// Those along which the rows of a grouped matmul travel, and their product.
    pub routed_axes: AxisSet,
    pub routed_ways: u64,
}

/// It leaves the extent of each factor in `extents`.
pub fn matmul_shard(
    statistics: &GraphStatistics,
    number: usize,
    axes: &[AssignedAxis<'_>],
    time: TimeSplit,
    device: &Device,
    extents: &mut Vec<u64>,
) -> MatmulShard {
    let op = &statistics.ops[number];
    let factors = &op.rule.factors;
    extents.clear();
    extents.extend(factors.factors.iter().map(|factor| factor.size));
    let in_time = op.digits.iter().position(|each| Some(each.digit.class) == time.class);
    let mut share = if in_time.is_some() { time.count as f64 } else { 1.0 };
    let mut query_ways = 1;
    for (place, each) in op.digits.iter().enumerate() {
        let splitting = axes.iter().filter(|axis| {
            axis.assignment.op_splits[number] == Some(place) || axis.assignment.routed_rows[number] == Some(place)
        });
        let ways =
            splitting.map(|axis| axis.size).product::<u64>() * if in_time == Some(place) { time.count } else { 1 };
        if ways > 1 {
            let local = local_size(each.digit, ways);
            extents[each.factor] = extents[each.factor] / each.digit.size * local;
            share *= local as f64 / each.digit.size as f64;
            query_ways *= if each.factor == Attention::QUERIES { ways } else { 1 };
        }
    }

    let routing = || axes.iter().filter(|axis| axis.assignment.routed_rows[number].is_some());
    let routed_ways: u64 = routing().map(|axis| axis.size).product();
    share *= routed_ways as f64;

    let mut visible_share = 1.0;
    if is_causal(&op.rule) {
        let all_queries = factors.factors[Attention::QUERIES].size;
        let queries =
            if can_balance_causal(all_queries, query_ways) { all_queries } else { extents[Attention::QUERIES] };
        visible_share = crate::cost::visible_share(window_of(&op.rule), queries, extents[Attention::KEYS]);
    }
    // Only a contraction of integers or f64 is costed by its bytes, which are then taken to shrink with its arithmetic.
    let mut tensor_bytes = [0.0; 3];
    for (bytes, &tensor) in tensor_bytes.iter_mut().zip(&op.tensors) {
        *bytes = statistics.tensors[tensor].bytes as f64 * share;
    }
    let time = op.cost.time(device, OpShard { extents, tensor_bytes: &tensor_bytes, visible_share, routed_ways });
    let routed_axes = routing().map(|axis| axis.id).collect();
    MatmulShard { time, share, is_per_micro_batch: in_time.is_some(), routed_axes, routed_ways }
}
