//! What takes most of a call's critical path: exposed collectives, and the kernels of source lines.

use super::collectives::{self, CollectiveTimes, RepeatedCollective};
use super::conflict::LayoutConflict;
use super::phrases::{abridged, percent};
use super::pins::{PinTracer, SourcePin};
use super::timeline::CallTimeline;
use tg_ir::graph::{Graph, Node, Origin};
use tg_ir::ids::{AxisId, CollectiveId, ValueId};
use tg_ir::layout::Placement;
use tg_ir::op::Op;
use tg_ir::plan::Plan;
use tg_ir::units::Seconds;

const MAX_BOTTLENECKS: usize = 5;
/// Compute that is evenly sharded is the model's own cost, so it must not crowd out the collectives.
const MAX_EVENLY_SHARDED: usize = 2;
/// What costs less than this share of the call is not worth a sentence.
const MIN_SHARE: f64 = 0.01;

/// Time on the critical path, and what it is spent in.
pub struct CriticalCost<'a> {
    pub time: Seconds,
    pub origin: Origin,
    /// None for the kernels of a line.
    pub collective: Option<&'a RepeatedCollective<'a>>,
}

/// What each of `collectives` and each source line adds to the critical path, dearest first.
pub fn critical_costs<'a>(
    plan: &Plan,
    timeline: &CallTimeline<'_>,
    collectives: impl IntoIterator<Item = &'a RepeatedCollective<'a>>,
) -> Vec<CriticalCost<'a>> {
    let times = CollectiveTimes::new(plan, timeline);
    let mut costs = Vec::new();
    for repeated in collectives {
        let time = times.sum(&repeated.ids).exposed;
        costs.push(CriticalCost { time, origin: repeated.first.origin, collective: Some(repeated) });
    }
    for line in timeline.critical_compute_by_line() {
        costs.push(CriticalCost { time: line.time, origin: line.origin, collective: None });
    }
    costs.sort_by(|a, b| b.time.0.total_cmp(&a.time.0));
    costs
}

/// A cost on the critical path, with the sentences that explain it.
pub struct CriticalPathFinding {
    pub time: Seconds,
    pub origin: Origin,
    pub collective: Option<CollectiveId>,
    pub sentences: Vec<String>,
}

/// The few collectives and lines that take most of the critical path, dearest first.
pub fn bottlenecks(plan: &Plan, tracer: &PinTracer<'_>, timeline: &CallTimeline<'_>) -> Vec<CriticalPathFinding> {
    let call_time = timeline.simulation.time;
    let all_collectives = collectives::grouped(plan);
    let costs = critical_costs(plan, timeline, &all_collectives);

    let mut bottlenecks = Vec::new();
    let mut evenly_sharded = 0;
    for CriticalCost { time, origin, collective } in costs.into_iter().filter(|cost| cost.time >= call_time * MIN_SHARE)
    {
        let line = origin.brief(&plan.files);
        let cost = format!("{time} ({})", percent(time.0, call_time.0));
        let mut sentences = Vec::new();
        if let Some(repeated) = collective {
            let id = repeated.first_id();
            sentences.push(format!("The call waits {cost} for {} at {line} ({id}).", repeated.title(plan)));
            sentences.push(format!("Why: {}.", repeated.reason()));
            if let Some(conflict) = LayoutConflict::find(tracer, repeated.first) {
                sentences.extend(pins_sentence(&conflict.pins()));
            }
        } else {
            let sharding = LineSharding::of(plan, tracer, timeline.entry, origin);
            if !sharding.is_redundant {
                evenly_sharded += 1;
                if evenly_sharded > MAX_EVENLY_SHARDED {
                    continue;
                }
            }
            sentences.push(format!("The kernels of {line} take {cost}."));
            sentences.extend(sharding.sentences);
        }
        bottlenecks.push(CriticalPathFinding {
            time,
            origin,
            collective: collective.map(RepeatedCollective::first_id),
            sentences,
        });
        if bottlenecks.len() == MAX_BOTTLENECKS {
            break;
        }
    }
    bottlenecks
}

fn pins_sentence(pins: &[SourcePin]) -> Option<String> {
    if pins.is_empty() {
        return None;
    }
    let texts: Vec<&str> = pins.iter().map(|pin| pin.text.as_str()).collect();
    Some(format!("Near it: {}.", texts.join("; ")))
}

/// How the largest op of a line is sharded.
#[derive(Default)]
struct LineSharding {
    sentences: Vec<String>,
    /// Whether several devices each do the same work.
    is_redundant: bool,
}

impl LineSharding {
    fn of(plan: &Plan, tracer: &PinTracer<'_>, entry: usize, origin: Origin) -> Self {
        let graph = &tracer.partitioned.entries[entry].graph;
        let Some((value, node)) = largest_op(graph, origin) else { return Self::default() };
        let mut replicated_axes = plan.mesh.stage_axes();
        replicated_axes.retain(|&axis| !is_split_along(graph, node, axis));
        let replicas = plan.mesh.group_size(&replicated_axes);

        let gives = format!("Its largest op, {}, gives {}", node.op.name(), node.ty);
        let layout = abridged(&tracer.layout_text(node));
        let mut sentences = Vec::new();
        if plan.mesh.devices.len() == 1 {
            sentences.push(format!("{gives}."));
        } else if replicas == 1 {
            sentences.push(format!("{gives} as {layout}, and no device repeats another's work."));
        } else {
            let axes = plan.mesh.names(&replicated_axes);
            sentences.push(format!("{gives} as {layout}: {replicas} devices along {axes} each repeat the same work."));
            sentences.extend(pins_sentence(&tracer.nearest_pins(entry, value, |_| true)));
        }
        Self { sentences, is_redundant: replicas > 1 }
    }
}

/// The op of a line that has the largest iteration space, and of equals the first.
fn largest_op(graph: &Graph, origin: Origin) -> Option<(ValueId, &Node)> {
    let of_line = graph.nodes().filter(|(_, node)| node.origin == origin && computes(node));
    of_line.rev().max_by(|(_, a), (_, b)| iteration_space(graph, a).total_cmp(&iteration_space(graph, b)))
}

fn computes(node: &Node) -> bool {
    !node.op.is_view() && !node.operands.is_empty() && node.op != Op::Reshard
}

fn iteration_space(graph: &Graph, node: &Node) -> f64 {
    graph.sharding_rule(node).factors.factors.iter().map(|factor| factor.size as f64).product()
}

/// Whether the result or any operand of `node` is split along `axis`.
fn is_split_along(graph: &Graph, node: &Node, axis: AxisId) -> bool {
    let nodes = node.operands.iter().map(|&operand| &graph[operand]).chain([node]);
    let mut layouts = nodes.filter_map(|node| node.layout.as_ref());
    layouts.any(|layout| matches!(layout.0.get(axis.index()), Some(Placement::Split { .. })))
}
