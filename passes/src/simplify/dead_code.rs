//! Dead code elimination.

use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::Op;

/// Keeps the inputs and what the results need, with each node that has no operands moved to just before its first use.
pub(crate) fn eliminate_dead_code(entry: &Entry) -> Entry {
    let is_live = entry.graph.needed_by(entry.results());
    let mut copier = LiveNodeCopier { old: &entry.graph, new: Graph::default(), new_values: vec![None; is_live.len()] };
    for (value, node) in entry.graph.nodes() {
        if is_live[value.index()] && !node.operands.is_empty() {
            for &operand in &node.operands {
                copier.copy_once(operand);
            }
            copier.copy_once(value);
        }
    }
    for result in entry.results() {
        copier.copy_once(result);
    }

    // An input that nothing uses is still part of the entry's signature.
    let LiveNodeCopier { new: mut graph, new_values, .. } = copier;
    for (number, input) in entry.inputs.iter().enumerate() {
        if !graph.nodes().any(|(_, node)| node.op == Op::Input(number)) {
            graph.push(Node::new(Op::Input(number), [], input.ty.clone(), input.origin));
        }
    }
    entry.with_graph(graph, |value| new_values[value.index()].expect("every result was copied"))
}

struct LiveNodeCopier<'a> {
    old: &'a Graph,
    new: Graph,
    /// For each old value that has been copied, the copy.
    new_values: Vec<Option<ValueId>>,
}

impl LiveNodeCopier<'_> {
    /// The node's operands must have been copied.
    fn copy_once(&mut self, value: ValueId) {
        if self.new_values[value.index()].is_none() {
            let node = &self.old[value];
            let operands = node.operands.iter().filter_map(|operand| self.new_values[operand.index()]).collect();
            self.new_values[value.index()] = Some(self.new.push(Node { operands, ..node.clone() }));
        }
    }
}

/// Like [`eliminate_dead_code`], but the nodes keep their order, and unused inputs their layouts.
pub fn prune_in_order(entry: &Entry) -> Entry {
    let inputs = entry.graph.nodes().filter(|(_, node)| matches!(node.op, Op::Input(_))).map(|(value, _)| value);
    let is_live = entry.graph.needed_by(entry.results().chain(inputs));
    let mut copier = LiveNodeCopier { old: &entry.graph, new: Graph::default(), new_values: vec![None; is_live.len()] };
    for (value, _) in entry.graph.nodes().filter(|(value, _)| is_live[value.index()]) {
        copier.copy_once(value);
    }
    let LiveNodeCopier { new: graph, new_values, .. } = copier;
    entry.with_graph(graph, |value| new_values[value.index()].expect("every result was copied"))
}
