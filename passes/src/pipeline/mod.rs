//! Micro-batches, recomputation and pipelines.
//!
//! Before partitioning, an entry is rewritten, so that the partitioner sees one micro-batch and what it costs:
//!
//! | Module | Does |
//! | --- | --- |
//! | `batch` | follows the batch through the ops |
//! | `turns` | cuts it into micro-batches |
//! | `stages` | gives each op a stage |
//! | `recompute` | repeats in the backward pass what is not to be kept for it |
//!
//! After partitioning, it is taken apart:
//!
//! | Module | Does |
//! | --- | --- |
//! | `moments` | says when and where each value is made |
//! | `segments` | makes a graph of what a stage does without waiting for another |
//! | `timetable` | orders the passes of the turns |
//! | `course` | lists each device's calls and hand-overs, and what it keeps between them |

pub(crate) mod batch;
pub(crate) mod course;
pub(crate) mod moments;
pub(crate) mod recompute;
pub(crate) mod segments;
pub(crate) mod stages;
mod timetable;
pub(crate) mod turns;

pub use recompute::Recompute;

use tg_ir::graph::{Graph, Node};
use tg_ir::microbatch::Carry;
use tg_ir::op::{Elementwise, Op};

/// For each value, whether it is one that `is_source` or is computed from one.
pub(crate) fn descendants(graph: &Graph, is_source: impl Fn(&Node) -> bool) -> Vec<bool> {
    let mut marked: Vec<bool> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        marked.push(is_source(node) || node.operands.iter().any(|operand| marked[operand.index()]));
    }
    marked
}

/// For each value, whether it depends on an input.
pub(crate) fn varying(graph: &Graph) -> Vec<bool> {
    descendants(graph, |node| matches!(node.op, Op::Input(_)))
}

/// Whether an op gives its one operand's elements again, perhaps in another order or type.
pub(crate) fn passes_on(op: &Op) -> bool {
    op.is_view() || matches!(op, Op::Map(Elementwise::Cast) | Op::Pin(_) | Op::Carry(Carry::SavedForBackward))
}

/// For each value, whether it is a stored tensor that has only been passed on.
pub(crate) fn weights(graph: &Graph) -> Vec<bool> {
    let mut marked: Vec<bool> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let is_read = matches!(node.op, Op::Read(_)) && node.ty.rank() > 0;
        marked.push(is_read || passes_on(&node.op) && marked[node.operands[0].index()]);
    }
    marked
}

/// Whether it is better to compute a value again wherever it is needed than to keep it: it costs nothing once it is fused,
/// and is no smaller than its operands.
pub(crate) fn is_fleeting(graph: &Graph, node: &Node) -> bool {
    let largest = node.operands.iter().map(|&operand| graph[operand].ty.bytes()).max().unwrap_or_default();
    match &node.op {
        Op::Constant(_)
        | Op::Iota
        | Op::Carry(Carry::MicroBatchIndex)
        | Op::Reshape
        | Op::Transpose(_)
        | Op::Window { .. } => true,
        Op::Map(Elementwise::Cast | Elementwise::Broadcast) => node.ty.bytes() >= largest,
        Op::Map(function) => function.instructions() <= 1 && node.ty.bytes().0 > 4 * largest.0,
        _ => false,
    }
}
