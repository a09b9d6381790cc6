//! Marks where each weight of an entry without micro-batches waits between its uses.
//!
//! The partitioner chooses a layout for the marked value apart from that of the stored tensor. That is what lets ZeRO-1
//! shard a master weight while its copy in the compute type is gathered once, for both the forward and the backward
//! pass. Micro-batching leaves the same marks when it hoists the weights out of its loop.

use super::dataflow::{is_cheap_to_recompute, weight_values};
use rustc_hash::FxHashMap;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Carry;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};

/// The entry with each weight saved from its first use to its last, once it has the type to compute in.
pub fn save_weights(entry: &Entry) -> Entry {
    let source = &entry.graph;
    let is_weight = weight_values(source);
    let mut graph = Graph::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(source.len());
    let mut saved_weights: FxHashMap<ValueId, ValueId> = FxHashMap::default();
    for (_, node) in source.nodes() {
        let takes_saved_weights = takes_saved_weights(source, node);
        let mut operands = Vec::with_capacity(node.operands.len());
        for &operand in &node.operands {
            let mut new_operand = new_values[operand.index()];
            if takes_saved_weights && is_weight[operand.index()] && !is_cheap_to_recompute(source, &source[operand]) {
                new_operand = *saved_weights.entry(operand).or_insert_with(|| {
                    let ty = source[operand].ty.clone();
                    graph.push(Node::new(Op::Carry(Carry::SavedForBackward), [new_operand], ty, node.origin))
                });
            }
            operands.push(new_operand);
        }
        new_values.push(graph.push(Node { operands, ..node.clone() }));
    }
    entry.with_graph(graph, |value| new_values[value.index()])
}

/// Whether a node computes with the weights among its operands, and neither prepares nor updates them.
fn takes_saved_weights(graph: &Graph, node: &Node) -> bool {
    if !node.phase.is_per_micro_batch() {
        return false;
    }
    match node.op {
        Op::Pin(_) | Op::Scatter { .. } => false,
        // A weight is saved in the narrower of its two types: after a cast that narrows it, and before one that widens
        // it.
        Op::Map(Elementwise::Cast) => is_cheap_to_recompute(graph, node),
        _ => true,
    }
}
