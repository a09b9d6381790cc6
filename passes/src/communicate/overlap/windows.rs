//! The window of each collective: from when its operand could be made to when its result is needed.
//!
//! A *position* is the number of a node, and means the moment just before it. The window is widened at both ends. Cheap
//! ops that only prepare the operand, such as a weight's cast, are hoisted with the collective. Cheap ops that only
//! adjust the result, such as a gradient's scaling, are deferred until something else needs them.

use crate::communicate::reshard_plan::ReshardPlan;
use crate::pipeline::weight_values;
use std::rc::Rc;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};

/// Each list is indexed by value.
pub struct OverlapWindows {
    /// The earliest position at which the value could be made, if a collective hoisted it.
    pub ready_at: Vec<usize>,
    /// The position of its first user that is not deferred, or else the end of the graph.
    pub needed_at: Vec<usize>,
    /// Whether it is put off until it is needed, because it only adjusts the result of a collective.
    pub is_deferred: Vec<bool>,
}

impl OverlapWindows {
    /// `plans` has one for each value that is a collective.
    pub fn new(entry: &Entry, plans: &[Option<Rc<ReshardPlan>>]) -> Self {
        let is_deferred = deferred_values(&entry.graph, plans);
        let ready_at = ready_positions(entry, plans, &is_deferred);
        let needed_at = needed_positions(&entry.graph, &is_deferred);
        Self { ready_at, needed_at, is_deferred }
    }
}

fn is_cheap(node: &Node) -> bool {
    matches!(node.op, Op::Map(_) | Op::Reshard) || node.op.is_view()
}

fn deferred_values(graph: &Graph, plans: &[Option<Rc<ReshardPlan>>]) -> Vec<bool> {
    let mut is_deferred = vec![false; graph.len()];
    for (value, node) in graph.nodes() {
        if plans[value.index()].is_some() || !is_cheap(node) {
            continue;
        }
        // What is only added to a stored accumulator, as a micro-batch's gradient is, can wait for the end.
        let is_final_add = node.op == Op::Map(Elementwise::Add) && graph.users(value).next().is_none();
        let mut awaits_collective = false;
        let mut has_other_operand = false;
        for &operand in &node.operands {
            if plans[operand.index()].is_some() || is_deferred[operand.index()] {
                awaits_collective = true;
                continue;
            }
            has_other_operand |= match graph[operand].op {
                Op::Constant(_) => false,
                Op::Read(_) => !is_final_add,
                _ => true,
            };
        }
        is_deferred[value.index()] = awaits_collective && !has_other_operand;
    }
    is_deferred
}

fn ready_positions(entry: &Entry, plans: &[Option<Rc<ReshardPlan>>], is_deferred: &[bool]) -> Vec<usize> {
    let graph = &entry.graph;
    let mut is_result = vec![false; graph.len()];
    for value in entry.results() {
        is_result[value.index()] = true;
    }
    let mut ready_at = vec![0; graph.len()];
    // Whether hoisting the value would hoist a wait for an earlier collective with it.
    let mut follows_collective = vec![false; graph.len()];
    // A weight may be resharded twice on its way to a matmul. Both collectives are then prefetched.
    let is_weight = weight_values(graph);
    // Routed rows keep their order. Otherwise those that only a weight's gradient needs would hold up the critical path.
    let mut after_routed_rows = 0;
    for (value, node) in graph.nodes() {
        let position = value.index();
        let operands = node.operands.iter().map(|operand| operand.index());
        let has_at_most_one_use = !is_result[position] && graph.users(value).nth(1).is_none();
        let is_movable = plans[position].is_some() || (is_cheap(node) && has_at_most_one_use);
        let waits = |operand: usize| plans[operand].is_some() || is_deferred[operand] || follows_collective[operand];
        follows_collective[position] = is_movable && !is_weight[position] && operands.clone().any(waits);

        let can_hoist = node.operands.is_empty() || (is_movable && !follows_collective[position]);
        ready_at[position] =
            if can_hoist { operands.map(|operand| ready_at[operand]).max().unwrap_or(0) } else { position + 1 };
        if plans[position].is_some() && matches!(node.op, Op::Routed(_)) {
            ready_at[position] = ready_at[position].max(after_routed_rows);
            after_routed_rows = position + 1;
        }
    }
    ready_at
}

fn needed_positions(graph: &Graph, is_deferred: &[bool]) -> Vec<usize> {
    let mut needed_at = vec![graph.len(); graph.len()];
    for position in (0..graph.len()).rev() {
        let runs_at = if is_deferred[position] { needed_at[position] } else { position };
        for operand in &graph[ValueId::new(position)].operands {
            needed_at[operand.index()] = runs_at.min(needed_at[operand.index()]);
        }
    }
    needed_at
}
