//! Folds lookups and scans of positions that no input decides.
//!
//! Models build their masks from such tensors, as when they look for packed sequences among positions that simply count up.
//! A result that is one number throughout, or an iota, is written as that, so that the mask is seen to be causal.

use crate::lower::EntryBuilder;
use crate::onnx::ConstantPattern;
use std::collections::{BTreeMap, BTreeSet};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};
use tg_ir::tensor::Tensor;

const MAX_ELEMENTS: u64 = 1 << 20;
const MAX_NODES: usize = 64;

/// None unless `value` is computed from constants alone, in a few small steps.
fn evaluate(graph: &Graph, value: ValueId) -> Option<Tensor> {
    let mut sources = BTreeSet::new();
    let mut pending = vec![value];
    while let Some(next) = pending.pop() {
        let node = &graph[next];
        let is_small = node.ty.elements() <= MAX_ELEMENTS && sources.len() < MAX_NODES;
        if matches!(node.op, Op::Input(_) | Op::Read(_)) || node.op.is_matmul() || node.ty.dtype.is_float() || !is_small
        {
            return None;
        }
        if sources.insert(next) {
            pending.extend(&node.operands);
        }
    }
    let mut entry = Entry::default();
    let mut copies = BTreeMap::new();
    for source in sources {
        let operands = graph[source].operands.iter().map(|operand| copies[operand]).collect();
        copies.insert(source, entry.graph.push(Node { operands, ..graph[source].clone() }));
    }
    entry.outputs.push((String::new(), copies[&value]));
    tg_ir::interpret::call(&entry, &[], &mut BTreeMap::new()).outputs.pop()
}

/// The first row, if all rows of the batch are the same.
fn without_repeated_rows(mut tensor: Tensor) -> Tensor {
    if let Some(&rows) = tensor.ty.shape.first().filter(|_| !tensor.bytes.is_empty()) {
        let length = tensor.bytes.len() / rows as usize;
        if tensor.bytes.chunks(length).all(|row| *row == tensor.bytes[..length]) {
            tensor.bytes.truncate(length);
            tensor.ty.shape[0] = 1;
        }
    }
    tensor
}

/// `value`, or a simpler one that equals it. The range checks from `first_check` on are those of its operator.
pub fn folded(builder: &mut EntryBuilder, value: ValueId, first_check: usize) -> ValueId {
    let graph = &builder.graph;
    if !matches!(graph[value].op, Op::Gather(_) | Op::Scan { .. }) {
        return value;
    }
    let Some(row) = evaluate(graph, value).map(without_repeated_rows) else { return value };
    let Some(pattern) = ConstantPattern::of(&row) else { return value };
    for check in &builder.checks[first_check..] {
        if evaluate(graph, check.value).is_none_or(|indices| check.rule.first_violation(&indices).is_some()) {
            return value;
        }
    }
    let ty = graph[value].ty.clone();
    let simple = pattern.emit(&mut builder.graph, &row.ty, builder.origin);
    if row.ty == ty {
        simple
    } else {
        builder.graph.push(Node::new(Op::Map(Elementwise::Broadcast), [simple], ty, builder.origin))
    }
}
