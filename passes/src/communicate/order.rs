//! Decides when each collective starts, and whether computation goes on beside it.
//!
//! That is done on the partitioned graph, so all devices start their collectives in one order, whatever their programs.
//! Each has a window, from when its operand could be made to when its result is needed. One whose result is no larger
//! than its operand, such as a gradient's reduction, starts at once, which also frees the operand soonest. One that grows
//! or that moves a stored tensor, such as a weight's gather, is prefetched as far as a budget of memory allows. Small ones
//! whose windows meet share a bucket.

use super::Overlap;
use super::choose::{Bucket, Route};
use crate::cost::{launch_time, memory_time};
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::rc::Rc;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::layout::Mesh;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};
use tg_ir::plan::Stream;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Device;

/// What is prefetched and not yet needed is at most this many times the largest such tensor.
const PREFETCHED: u64 = 2;

/// Collectives that start together.
#[derive(Clone, Debug)]
pub struct Start {
    pub values: Vec<ValueId>,
    pub stream: Stream,
    /// They start just before the node of this number, and one is needed by that of `need`.
    pub at: usize,
    pub need: usize,
    bytes: Bytes,
    time: Seconds,
    is_prefetched: bool,
}

pub struct Order {
    /// In the order in which they start.
    pub starts: Vec<Start>,
    /// For each value, whether it is put off until it is needed, because it only adjusts the result of a collective.
    pub is_deferred: Vec<bool>,
}

fn is_cheap(node: &Node) -> bool {
    matches!(node.op, Op::Map(_) | Op::Reshard) || node.op.is_view()
}

/// The extents of the first device's shard.
pub fn local_shape(node: &Node, mesh: &Mesh) -> Vec<u64> {
    super::layout_of(node).shard(&node.ty.shape, mesh, 0).shape()
}

/// A time that the node takes at least, once fused. Erring low starts collectives early rather than late.
fn least_time(graph: &Graph, node: &Node, mesh: &Mesh, device: &Device) -> Seconds {
    if node.operands.is_empty() || node.op.is_view() || node.op == Op::Reshard {
        return Seconds(0.0);
    }
    match super::chunk::product(graph, node, mesh) {
        Some(work) => crate::cost::kernel_time(device, &work),
        None => {
            memory_time(device, (local_shape(node, mesh).iter().product::<u64>() * node.ty.dtype.size()) as f64 / 4.0)
        }
    }
}

/// `routes` has one for each value that is a collective.
pub fn order(entry: &Entry, routes: &[Option<Rc<Route>>], mesh: &Mesh, device: &Device, overlap: Overlap) -> Order {
    let (mut starts, is_deferred) = windows(entry, routes);
    if overlap == Overlap::None {
        starts.iter_mut().filter(|start| start.is_prefetched).for_each(|start| start.at = start.need);
    } else {
        starts = bucket(starts, routes);
        let largest = starts.iter().filter(|start| start.is_prefetched).map(|start| start.bytes).max();
        prefetch(
            &mut starts,
            largest.unwrap_or_default() * if overlap >= Overlap::Prefetches { PREFETCHED } else { 0 },
        );
    }
    starts.sort_by_key(|start| (start.at, start.need));
    if overlap >= Overlap::Reductions && !starts.is_empty() {
        let mut clock = vec![Seconds(0.0)];
        for (value, node) in entry.graph.nodes() {
            clock.push(clock[value.index()] + least_time(&entry.graph, node, mesh, device));
        }
        choose_streams(&mut starts, routes, &clock, launch_time(device));
    }
    Order { starts, is_deferred }
}

/// Each collective by itself, at the start of its window; and which values are deferred.
fn windows(entry: &Entry, routes: &[Option<Rc<Route>>]) -> (Vec<Start>, Vec<bool>) {
    let graph = &entry.graph;
    let mut is_result = vec![false; graph.len()];
    entry.results().for_each(|value| is_result[value.index()] = true);
    // Where each value could be made if a collective drew it forward, and whether a collective is then among its sources.
    let (mut ready, mut is_chained) = (vec![0; graph.len()], vec![false; graph.len()]);
    let mut is_deferred = vec![false; graph.len()];
    for (value, node) in graph.nodes() {
        let (at, operands) = (value.index(), || node.operands.iter().map(|operand| operand.index()));
        let is_pending = |operand: usize| routes[operand].is_some() || is_deferred[operand];
        let is_scalar = |operand: usize| matches!(graph[ValueId::new(operand)].op, Op::Constant(_));
        let is_movable =
            routes[at].is_some() || is_cheap(node) && !is_result[at] && graph.users(value).nth(1).is_none();
        is_chained[at] = is_movable && operands().any(|operand| is_pending(operand) || is_chained[operand]);
        // What is only added to a stored total, as a micro-batch's gradient is, can wait for the end.
        let is_total = |operand: usize| {
            matches!(graph[ValueId::new(operand)].op, Op::Read(_))
                && node.op == Op::Map(Elementwise::Add)
                && graph.users(value).next().is_none()
        };
        let adjusts =
            is_cheap(node) && operands().all(|operand| is_pending(operand) || is_scalar(operand) || is_total(operand));
        is_deferred[at] = routes[at].is_none() && adjusts && operands().any(is_pending);
        ready[at] = match node.operands.is_empty() || is_movable && !is_chained[at] {
            true => operands().map(|operand| ready[operand]).max().unwrap_or(0),
            false => at + 1,
        };
    }
    let mut need = vec![graph.len(); graph.len()];
    for (value, node) in graph.nodes().rev() {
        let own = if is_deferred[value.index()] { need[value.index()] } else { value.index() };
        node.operands.iter().for_each(|operand| need[operand.index()] = own.min(need[operand.index()]));
    }
    let start = |(number, route): (usize, &Option<Rc<Route>>)| {
        let Route { bytes, time, grows, .. } = **route.as_ref()?;
        let (at, need) = (ready[number], need[number]);
        let is_prefetched = at == 0 || grows && need < graph.len();
        Some(Start {
            values: vec![ValueId::new(number)],
            stream: Stream::Compute,
            at,
            need,
            bytes,
            time,
            is_prefetched,
        })
    };
    (routes.iter().enumerate().filter_map(start).collect(), is_deferred)
}

fn bucket(mut starts: Vec<Start>, routes: &[Option<Rc<Route>>]) -> Vec<Start> {
    starts.sort_by_key(|start| start.at);
    let (mut all, mut open) = (Vec::<Start>::new(), FxHashMap::<(&Bucket, bool), usize>::default());
    for start in starts {
        if let Some(kind) = routes[start.values[0].index()].as_ref().and_then(|route| route.bucket.as_ref()) {
            let number = open.entry((kind, start.is_prefetched)).or_insert(usize::MAX);
            match all.get_mut(*number).filter(|it| start.at <= it.need && it.bytes + start.bytes <= kind.capacity) {
                Some(it) => {
                    it.values.extend(start.values);
                    (it.at, it.need, it.bytes) = (start.at, it.need.min(start.need), it.bytes + start.bytes);
                    continue;
                }
                None => *number = all.len(),
            }
        }
        all.push(start);
    }
    all
}

/// Holds each prefetch back until enough of those before it have been used.
fn prefetch(starts: &mut [Start], budget: Bytes) {
    starts.sort_by_key(|start| start.need);
    let (mut waiting, mut held, mut earliest) = (VecDeque::new(), Bytes(0), 0);
    for start in starts.iter_mut().filter(|start| start.is_prefetched) {
        waiting.push_back((start.need, start.bytes));
        held += start.bytes;
        while let Some((need, bytes)) = waiting.pop_front_if(|_| held > budget) {
            (earliest, held) = (need, held - bytes);
        }
        start.at = start.at.max(earliest);
    }
}

/// A collective goes on the communication stream if there is work to do meanwhile, and more of it than the stream has
/// left. Otherwise it is on the critical path, and goes on the compute stream, where it waits behind no other.
fn choose_streams(starts: &mut [Start], routes: &[Option<Rc<Route>>], clock: &[Seconds], event: Seconds) {
    let (mut busy_until, mut stalled, mut last_axes) = (Seconds(0.0), Seconds(0.0), Vec::<AxisId>::new());
    for start in starts {
        let stages = routes[start.values[0].index()].iter().flat_map(|route| &route.stages);
        let axes: Vec<AxisId> = stages.flat_map(|stage| stage.axes.iter().copied()).collect();
        let (now, slack) = (clock[start.at] + stalled, clock[start.need] - clock[start.at]);
        // The calls of one group run in order whatever their streams, so there is then no queue to jump.
        if slack > event && (slack > busy_until - now || axes == last_axes) {
            (start.stream, busy_until, last_axes) = (Stream::Communication, busy_until.max(now) + start.time, axes);
        } else {
            stalled += start.time;
        }
    }
}
