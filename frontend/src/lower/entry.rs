//! Makes an entry of the graph that has been built.

use super::EntryBuilder;
use tg_autodiff::original;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;

impl EntryBuilder {
    /// Gives `entry`, which has its inputs, outputs and writes, the graph and the range checks that those need.
    pub fn finish_entry(&mut self, mut entry: Entry) -> Entry {
        let pending_checks = std::mem::take(&mut self.checks);
        entry.graph = self.finish();
        // A check that always counts needs its value, which may itself come of a lookup whose check then counts too.
        let always_checked = pending_checks.iter().filter(|check| check.guarded.is_none()).map(|check| check.value);
        let needed = entry.graph.needed_by(entry.results().chain(always_checked));
        entry.checks = pending_checks.iter().filter_map(|check| check.if_live(&needed)).collect();
        without_dead_nodes(&entry)
    }
}

/// Drops copies, and what no result needs, so that a param is read only if it matters.
fn without_dead_nodes(entry: &Entry) -> Entry {
    let needed = entry.graph.needed_by(entry.results());
    let mut graph = Graph::default();
    let mut new_ids = vec![ValueId(0); needed.len()];
    for (value, node) in entry.graph.nodes() {
        if !needed[value.index()] {
            continue;
        }
        let copied = original(&entry.graph, value);
        if copied == value {
            let operands = node.operands.iter().map(|operand| new_ids[operand.index()]).collect();
            new_ids[value.index()] = graph.push(Node { operands, ..node.clone() });
        } else {
            // A copy hands its uses and its name to the original.
            new_ids[value.index()] = new_ids[copied.index()];
            if let Some(name) = &node.name {
                graph.name(new_ids[copied.index()], name.clone());
            }
        }
    }
    entry.with_graph(graph, |value| new_ids[value.index()])
}
