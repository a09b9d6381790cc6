//! Decides where in its window each collective starts, in which bucket, and on which stream.
//!
//! One whose result is no larger than its operand, such as a gradient's reduction, starts at once, which also frees the
//! operand soonest. One that grows or that moves a stored tensor, such as a weight's all-gather, is prefetched as far
//! as a budget of memory allows. Small ones whose windows meet share a bucket.

use super::local_cost::LocalCostModel;
use super::windows::OverlapWindows;
use crate::arrange::MIN_BYTES_TO_PEEL;
use crate::communicate::Overlap;
use crate::communicate::reshard_plan::{BucketKey, ReshardPlan};
use crate::pipeline::weight_values;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::rc::Rc;
use tg_ir::graph::Graph;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::module::Entry;
use tg_ir::plan::{PerStream, Stream};
use tg_ir::units::{Bytes, Seconds};

/// What is prefetched and not yet needed on one stream is at most this many times the largest such tensor.
const PREFETCH_DEPTH: u64 = 2;

/// A dispatch or a combine leaves the compute stream only if this share of it is hidden.
const MIN_HIDDEN_ROUTING: f64 = 0.25;

/// The start of one collective, or of a bucket of them.
#[derive(Clone, Debug)]
pub struct CollectiveStart {
    pub values: Vec<ValueId>,
    pub stream: Stream,
    /// Whether the computation waits for most of it.
    pub is_exposed: bool,
    /// They start just before the node of this number.
    pub position: usize,
    /// Where it runs if there is computation to hide it behind.
    async_stream: Stream,
    /// The earliest position that it could have.
    ready_at: usize,
    /// For a weight that is resharded twice, the collective before. Neither of the two shares a bucket.
    source: Option<ValueId>,
    /// The number of the first node that needs one of them.
    needed_at: usize,
    bytes: Bytes,
    is_prefetched: bool,
    /// That of the first value.
    plan: Rc<ReshardPlan>,
}

pub struct CollectiveOrder {
    /// In the order in which they start.
    pub starts: Vec<CollectiveStart>,
    /// For each value, whether it is put off until it is needed, because it only adjusts the result of a collective.
    pub is_deferred: Vec<bool>,
}

/// `plans` has one for each value that is a collective.
pub fn order_collectives(
    entry: &Entry,
    plans: &[Option<Rc<ReshardPlan>>],
    cost: LocalCostModel<'_>,
    overlap: Overlap,
) -> CollectiveOrder {
    let graph = &entry.graph;
    let windows = OverlapWindows::new(entry, plans);
    let mut starts = earliest_starts(graph, plans, &windows);
    if overlap == Overlap::None {
        for start in starts.iter_mut().filter(|start| start.is_prefetched) {
            start.position = start.needed_at;
        }
    } else {
        starts = form_buckets(graph, starts);
        let depth = if overlap >= Overlap::Prefetches { PREFETCH_DEPTH } else { 0 };
        limit_all_prefetching(graph, &mut starts, depth);
        // Where a prefetch needs another, that one is due as soon as this starts.
        if start_in_time_for_users(&mut starts) {
            starts.iter_mut().for_each(|start| start.position = start.ready_at);
            limit_all_prefetching(graph, &mut starts, depth);
        }
    }
    start_in_time_for_users(&mut starts);
    starts.sort_by_key(|start| (start.position, start.needed_at, start.values[0]));
    if overlap >= Overlap::Reductions && !starts.is_empty() {
        assign_streams(graph, &mut starts, cost);
    }
    CollectiveOrder { starts, is_deferred: windows.is_deferred }
}

impl CollectiveStart {
    /// The source line of the first collective, for the log.
    fn line(&self, graph: &Graph) -> u32 {
        graph[self.values[0]].origin.line
    }
}

/// Each collective by itself, at the start of its window.
fn earliest_starts(graph: &Graph, plans: &[Option<Rc<ReshardPlan>>], windows: &OverlapWindows) -> Vec<CollectiveStart> {
    let end_of_graph = plans.len();
    let is_weight = weight_values(graph);
    let mut starts = Vec::new();
    for (index, plan) in plans.iter().enumerate() {
        let Some(plan) = plan else { continue };
        let position = windows.ready_at[index];
        let needed_at = windows.needed_at[index];
        // Starting early costs memory if the operand is live anyway, as a weight is, or if the result is larger.
        let is_prefetched = position == 0 || (plan.grows && needed_at < end_of_graph);
        starts.push(CollectiveStart {
            values: vec![ValueId::new(index)],
            stream: Stream::Compute,
            is_exposed: true,
            position,
            // An activation that only moves is needed soon, and must not queue behind weights and gradients.
            async_stream: if plan.only_moves && !is_weight[index] { Stream::Communication } else { plan.async_stream },
            ready_at: position,
            source: is_weight[index].then(|| source_collective(graph, plans, ValueId::new(index))).flatten(),
            needed_at,
            bytes: plan.bytes,
            is_prefetched,
            plan: Rc::clone(plan),
        });
    }
    starts
}

/// The collective that the operand of another is, or is a cast or a view of.
fn source_collective(graph: &Graph, plans: &[Option<Rc<ReshardPlan>>], mut value: ValueId) -> Option<ValueId> {
    loop {
        let [operand] = graph[value].operands[..] else { return None };
        if plans[operand.index()].is_some() {
            return Some(operand);
        }
        value = operand;
    }
}

/// Has the source of each collective start no later than that does, and says whether any has a source.
fn start_in_time_for_users(starts: &mut [CollectiveStart]) -> bool {
    starts.sort_by_key(|start| start.values[0]);
    let numbers: FxHashMap<ValueId, usize> = starts
        .iter()
        .enumerate()
        .flat_map(|(number, start)| start.values.iter().map(move |&value| (value, number)))
        .collect();
    for user in (0..starts.len()).rev() {
        let CollectiveStart { source: Some(source), position, .. } = starts[user] else { continue };
        let source = &mut starts[numbers[&source]];
        source.position = source.position.min(position);
        source.needed_at = source.needed_at.min(position);
    }
    starts.iter().any(|start| start.source.is_some())
}

/// Puts each small collective in the latest bucket of its kind, if it is ready before that is needed and there is room.
fn form_buckets(graph: &Graph, mut starts: Vec<CollectiveStart>) -> Vec<CollectiveStart> {
    starts.sort_by_key(|start| start.position);
    let mut buckets: Vec<CollectiveStart> = Vec::new();
    // By key and by whether it is prefetched, the number of the latest bucket.
    let mut open_buckets = FxHashMap::<(&BucketKey, bool), usize>::default();
    let sources: FxHashSet<ValueId> = starts.iter().filter_map(|start| start.source).collect();
    for start in &starts {
        let is_chained = start.source.is_some() || sources.contains(&start.values[0]);
        let Some(key) = start.plan.bucket_key.as_ref().filter(|_| !is_chained) else {
            buckets.push(start.clone());
            continue;
        };
        if let Some(&number) = open_buckets.get(&(key, start.is_prefetched)) {
            let bucket = &mut buckets[number];
            let value = start.values[0];
            let line = start.line(graph);
            let is_in_time = start.position <= bucket.needed_at;
            let has_room = bucket.bytes + start.bytes <= key.capacity;
            if is_in_time && has_room {
                tracing::debug!(%value, line, "joins the bucket of {}", bucket.values[0]);
                bucket.values.extend(&start.values);
                bucket.position = start.position;
                bucket.ready_at = start.position;
                bucket.needed_at = bucket.needed_at.min(start.needed_at);
                bucket.bytes += start.bytes;
                continue;
            }
            let reason = if is_in_time { "is full" } else { "is needed before this is ready" };
            tracing::debug!(%value, line, "opens a bucket: the last one {reason}");
        }
        open_buckets.insert((key, start.is_prefetched), buckets.len());
        buckets.push(start.clone());
    }
    buckets
}

/// The result of a prefetch, which takes memory until it is used.
struct PrefetchedResult {
    needed_at: usize,
    bytes: Bytes,
}

fn limit_all_prefetching(graph: &Graph, starts: &mut [CollectiveStart], depth: u64) {
    starts.sort_by_key(|start| (start.async_stream, start.needed_at));
    for of_stream in starts.chunk_by_mut(|a, b| a.async_stream == b.async_stream) {
        limit_prefetching(graph, of_stream, depth);
    }
}

/// Holds each prefetch back until enough of those before it have been used. At a depth of 0, that is until it is
/// needed. `starts` are in the order in which they are needed.
fn limit_prefetching(graph: &Graph, starts: &mut [CollectiveStart], depth: u64) {
    let prefetches = starts.iter().filter(|start| start.is_prefetched);
    let budget = prefetches.map(|start| start.bytes).max().unwrap_or_default() * depth;

    let mut unused = VecDeque::new();
    let mut unused_bytes = Bytes(0);
    let mut earliest_position = 0;
    for start in starts.iter_mut().filter(|start| start.is_prefetched) {
        unused.push_back(PrefetchedResult { needed_at: start.needed_at, bytes: start.bytes });
        unused_bytes += start.bytes;
        while let Some(oldest) = unused.pop_front_if(|_| unused_bytes > budget) {
            earliest_position = oldest.needed_at;
            unused_bytes = unused_bytes - oldest.bytes;
        }
        tracing::debug!(
            value = %start.values[0],
            line = start.line(graph),
            ready_at = start.position,
            fits_budget_at = earliest_position,
            needed_at = start.needed_at,
            %budget,
            "prefetched once it is ready and fits the budget",
        );
        start.position = start.position.max(earliest_position);
    }
}

/// A collective goes on a stream for communication if there is work to do meanwhile, and more of it than the stream has
/// left. Otherwise it is on the critical path, and goes on the compute stream, where it waits behind no other.
fn assign_streams(graph: &Graph, starts: &mut [CollectiveStart], cost: LocalCostModel<'_>) {
    let start_times = cost.start_times(graph);
    // Joining the streams by an event costs about a launch.
    let event_time = cost.launch_time();
    let mut busy_until = PerStream::<Seconds>::default();
    let mut last_axes = PerStream::<Vec<AxisId>>::default();
    // How far collectives on the compute stream have delayed the computation.
    let mut exposed_time = Seconds(0.0);
    for start in starts {
        let axes = start.plan.axes.clone();
        let now = start_times[start.position] + exposed_time;
        let mut slack = start_times[start.needed_at] - start_times[start.position];
        if start.plan.is_halo_exchange && start.bytes >= MIN_BYTES_TO_PEEL {
            slack += cost.copy_time(&graph[start.values[0]]);
        }
        let stream = start.async_stream;
        let backlog = busy_until[stream] - now;
        // The calls of one group run in order whatever their streams, so there is then no queue to jump.
        let can_wait_for_stream = slack > backlog || axes == last_axes[stream];
        // Routed rows that are mostly waited for stay where the pairs of a pipeline's passes can hide them.
        let least_slack = if start.plan.steps.is_empty() { start.plan.time * MIN_HIDDEN_ROUTING } else { event_time };

        let reason = if slack > least_slack && can_wait_for_stream {
            start.stream = stream;
            start.is_exposed = slack * 2.0 < start.plan.time;
            busy_until[stream] = busy_until[stream].max(now) + start.plan.time;
            last_axes[stream] = axes;
            "there is computation to hide it behind"
        } else {
            exposed_time += start.plan.time;
            if slack > least_slack { "it is needed before the other stream is free" } else { "it is needed at once" }
        };
        tracing::debug!(
            value = %start.values[0],
            line = start.line(graph),
            position = start.position,
            needed_at = start.needed_at,
            %slack,
            "starts on the {} stream: {reason}",
            start.stream,
        );
    }
}
