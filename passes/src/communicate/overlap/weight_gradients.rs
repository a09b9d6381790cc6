//! Gives the collectives of a backward pass something to hide behind.
//!
//! No later matmul waits for the gradient of a weight. So its matmul is held back, with all that follows from it, until a
//! collective on the critical path has started, and runs before that collective's first user.

use super::local_cost::LocalCostModel;
use crate::communicate::reshard_plan::ReshardPlanner;
use std::collections::VecDeque;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::Entry;
use tg_ir::units::Seconds;

/// Each matmul that is held keeps its operands live.
const MAX_HELD_MATMULS: usize = 4;
/// A collective is worth hiding if it takes as long as this many launches.
const MIN_LAUNCHES_HIDDEN: f64 = 8.0;

/// A weight's gradient, and the values that follow from it.
struct HeldMatmul {
    values: Vec<ValueId>,
    time: Seconds,
}

/// The entry in its new order, if it has any collective to hide.
pub fn delay_weight_gradients(
    entry: &Entry,
    planner: &mut ReshardPlanner<'_>,
    cost: LocalCostModel<'_>,
) -> Option<Entry> {
    let graph = &entry.graph;
    let is_critical = feeds_backward_matmul(graph);
    let mut unhidden = critical_collective_times(graph, &is_critical, planner, cost);
    unhidden.iter().any(Option::is_some).then_some(())?;

    let mut order = DelayedOrder { values: Vec::new(), held: VecDeque::new(), is_held: vec![false; graph.len()] };
    for (value, node) in graph.nodes() {
        let can_wait = node.phase == Phase::Backward && !is_critical[value.index()];
        let has_held_operand = node.operands.iter().any(|operand| order.is_held[operand.index()]);
        if can_wait && let Some(time) = cost.matmul_time(graph, node, None) {
            order.hold(value, time);
        } else if can_wait && has_held_operand {
            order.hold_with_operands(value, node);
        } else {
            let mut awaited: Seconds =
                node.operands.iter().filter_map(|operand| unhidden[operand.index()].take()).sum();
            while (has_held_operand || awaited > Seconds(0.0))
                && let Some(time) = order.release_oldest()
            {
                awaited = awaited - time;
            }
            order.values.push(value);
        }
    }
    while order.release_oldest().is_some() {}

    let mut reordered = Graph::default();
    let mut new_values = vec![None; graph.len()];
    for value in order.values {
        let operands = graph[value].operands.iter().map(|operand| new_values[operand.index()].expect("it is earlier"));
        new_values[value.index()] = Some(reordered.push(Node { operands: operands.collect(), ..graph[value].clone() }));
    }
    Some(entry.with_graph(reordered, |value| new_values[value.index()].expect("all values are copied")))
}

fn is_backward_matmul(node: &Node) -> bool {
    node.phase == Phase::Backward && node.op.is_matmul()
}

fn feeds_backward_matmul(graph: &Graph) -> Vec<bool> {
    let mut feeds = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        for operand in &node.operands {
            feeds[operand.index()] |= feeds[value.index()] || is_backward_matmul(node);
        }
    }
    feeds
}

/// The time of each collective that lies between two matmuls of the backward pass, and is worth hiding.
fn critical_collective_times(
    graph: &Graph,
    is_critical: &[bool],
    planner: &mut ReshardPlanner<'_>,
    cost: LocalCostModel<'_>,
) -> Vec<Option<Seconds>> {
    let mut follows_matmul = vec![false; graph.len()];
    let mut times = vec![None; graph.len()];
    for (value, node) in graph.nodes() {
        follows_matmul[value.index()] =
            is_backward_matmul(node) || node.operands.iter().any(|operand| follows_matmul[operand.index()]);
        if follows_matmul[value.index()] && is_critical[value.index()] {
            let plan = planner.plan_of(graph, node);
            times[value.index()] =
                plan.map(|plan| plan.time).filter(|&time| time > cost.launch_time() * MIN_LAUNCHES_HIDDEN);
        }
    }
    times
}

struct DelayedOrder {
    /// Those that have their place.
    values: Vec<ValueId>,
    held: VecDeque<HeldMatmul>,
    is_held: Vec<bool>,
}

impl DelayedOrder {
    fn hold(&mut self, matmul: ValueId, time: Seconds) {
        if self.held.len() == MAX_HELD_MATMULS {
            self.release_oldest();
        }
        self.held.push_back(HeldMatmul { values: vec![matmul], time });
        self.is_held[matmul.index()] = true;
    }

    fn hold_with_operands(&mut self, value: ValueId, node: &Node) {
        let has_operand = |held: &&mut HeldMatmul| node.operands.iter().any(|operand| held.values.contains(operand));
        self.held.iter_mut().rfind(has_operand).expect("an operand is held").values.push(value);
        self.is_held[value.index()] = true;
    }

    /// Gives the time of its matmul, if any is held.
    fn release_oldest(&mut self) -> Option<Seconds> {
        let HeldMatmul { values, time } = self.held.pop_front()?;
        for value in &values {
            self.is_held[value.index()] = false;
        }
        self.values.extend(values);
        Some(time)
    }
}
