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
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::rc::Rc;
use tg_ir::graph::Graph;
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::module::Entry;
use tg_ir::plan::Stream;
use tg_ir::units::{Bytes, Seconds};

/// What is prefetched and not yet needed is at most this many times the largest such tensor.
const PREFETCH_DEPTH: u64 = 2;

/// The start of one collective, or of a bucket of them.
#[derive(Clone, Debug)]
pub struct CollectiveStart {
    pub values: Vec<ValueId>,
    pub stream: Stream,
    /// They start just before the node of this number.
    pub position: usize,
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
    let mut starts = earliest_starts(plans, &windows);
    if overlap == Overlap::None {
        for start in starts.iter_mut().filter(|start| start.is_prefetched) {
            start.position = start.needed_at;
        }
    } else {
        starts = form_buckets(graph, starts);
        let depth = if overlap >= Overlap::Prefetches { PREFETCH_DEPTH } else { 0 };
        limit_prefetching(graph, &mut starts, depth);
    }
    starts.sort_by_key(|start| (start.position, start.needed_at));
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
fn earliest_starts(plans: &[Option<Rc<ReshardPlan>>], windows: &OverlapWindows) -> Vec<CollectiveStart> {
    let end_of_graph = plans.len();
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
            position,
            needed_at,
            bytes: plan.bytes,
            is_prefetched,
            plan: Rc::clone(plan),
        });
    }
    starts
}

/// Puts each small collective in the latest bucket of its kind, if it is ready before that is needed and there is room.
fn form_buckets(graph: &Graph, mut starts: Vec<CollectiveStart>) -> Vec<CollectiveStart> {
    starts.sort_by_key(|start| start.position);
    let mut buckets: Vec<CollectiveStart> = Vec::new();
    // By key and by whether it is prefetched, the number of the latest bucket.
    let mut open_buckets = FxHashMap::<(&BucketKey, bool), usize>::default();
    for start in &starts {
        let Some(key) = &start.plan.bucket_key else {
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

/// Holds each prefetch back until enough of those before it have been used. At a depth of 0, that is until it is
/// needed.
fn limit_prefetching(graph: &Graph, starts: &mut [CollectiveStart], depth: u64) {
    let prefetches = starts.iter().filter(|start| start.is_prefetched);
    let budget = prefetches.map(|start| start.bytes).max().unwrap_or_default() * depth;
    starts.sort_by_key(|start| start.needed_at);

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

/// A collective goes on the communication stream if there is work to do meanwhile, and more of it than the stream has
/// left. Otherwise it is on the critical path, and goes on the compute stream, where it waits behind no other.
fn assign_streams(graph: &Graph, starts: &mut [CollectiveStart], cost: LocalCostModel<'_>) {
    let start_times = cost.start_times(graph);
    // Joining the streams by an event costs about a launch.
    let event_time = cost.launch_time();
    let mut stream_busy_until = Seconds(0.0);
    let mut last_axes_on_stream: Vec<AxisId> = Vec::new();
    // How far collectives on the compute stream have delayed the computation.
    let mut exposed_time = Seconds(0.0);
    for start in starts {
        let axes: Vec<AxisId> = start.plan.steps.iter().flat_map(|step| &step.axes).copied().collect();
        let now = start_times[start.position] + exposed_time;
        let mut slack = start_times[start.needed_at] - start_times[start.position];
        if start.plan.is_halo_exchange && start.bytes >= MIN_BYTES_TO_PEEL {
            slack += cost.copy_time(&graph[start.values[0]]);
        }
        let backlog = stream_busy_until - now;
        // The calls of one group run in order whatever their streams, so there is then no queue to jump.
        let can_wait_for_stream = slack > backlog || axes == last_axes_on_stream;

        let reason = if slack > event_time && can_wait_for_stream {
            start.stream = Stream::Communication;
            stream_busy_until = stream_busy_until.max(now) + start.plan.time;
            last_axes_on_stream = axes;
            "there is computation to hide it behind"
        } else {
            exposed_time += start.plan.time;
            if slack > event_time { "it is needed before the other stream is free" } else { "it is needed at once" }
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
