//! The **simplify** pass: puts each entry into a canonical form before it is partitioned.
//!
//! | Module | Job |
//! | --- | --- |
//! | `builder` | Common subexpression elimination, as the graph is copied |
//! | `peephole` | Constant folding, and the local rules that cancel views and empty tensors |
//! | `attention` | Recognises attention however it was spelt, and spells out what its kernels do not take |
//! | `grouped` | Recognises a contraction with looked-up matrices |
//! | `range_checks` | Drops the range checks that are proven, and makes the others cheap |
//! | `dead_code` | Drops what no result needs |
//!
//! Each input, stored tensor and constant ends up just before its first use, so that repeated layers have the same form
//! however their source was written.

mod attention;
mod builder;
mod dead_code;
mod grouped;
mod peephole;
mod range_checks;

pub(crate) use attention::build_unfused;
pub(crate) use builder::SimplifyingBuilder;
pub(crate) use dead_code::{eliminate_dead_code, prune_in_order};

use attention::AttentionMatch;
use rustc_hash::FxHashMap;
use tg_ir::graph::Node;
use tg_ir::ids::ValueId;
use tg_ir::module::{Entry, Module};
use tg_ir::op::{Attention, MultiResultOp, Op, OpResult};

/// Simplifies a module that is not yet partitioned.
pub fn simplify(module: &Module) -> Module {
    let _span = tracing::info_span!("simplify").entered();
    Module { entries: module.entries.iter().map(simplify_entry).collect(), ..module.clone() }
}

/// A simplified module with plain ops in the place of attention.
pub fn unfuse_attention(module: &Module) -> Module {
    let entries = module.entries.iter().map(|entry| rebuild(entry, AttentionForm::Unfused, &FxHashMap::default()));
    Module { entries: entries.collect(), ..module.clone() }
}

pub(crate) fn simplify_entry(source: &Entry) -> Entry {
    // Attention is looked for only in the canonical form, where equal values are one and none has a dead use.
    let canonical = rebuild(source, AttentionForm::Fused, &FxHashMap::default());
    let mut entry = range_checks::simplify_range_checks(canonical);
    let matches = attention::find_all(&entry);
    if !matches.is_empty() {
        entry = rebuild(&entry, AttentionForm::Fused, &matches);
    }
    tracing::debug!(entry = %entry.name, "{} nodes became {}", source.graph.len(), entry.graph.len());
    entry
}

/// What becomes of the attention ops of a graph.
#[derive(Clone, Copy, PartialEq)]
enum AttentionForm {
    /// They stay, if there is a kernel for them.
    Fused,
    Unfused,
}

/// Copies an entry through the simplifying builder, with attention in the place of each of `matches`, and drops dead
/// code.
fn rebuild(entry: &Entry, form: AttentionForm, matches: &FxHashMap<ValueId, AttentionMatch<'_>>) -> Entry {
    let mut builder = SimplifyingBuilder::<Op>::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    for (old_value, node) in entry.graph.nodes() {
        builder.origin = node.origin;
        builder.phase = node.phase;
        let new_value = match matches.get(&old_value) {
            Some(found) => attention::build_fused(&mut builder, found, &new_values),
            None => {
                let mut operands: Vec<ValueId> =
                    node.operands.iter().map(|operand| new_values[operand.index()]).collect();
                if node.op.attention().is_some_and(|(attention, _)| attention.window.is_none()) {
                    attention::read_causality(&mut builder, &mut operands);
                }
                add_node(&mut builder, node, &operands, form)
            }
        };
        if let Some(name) = &node.name {
            builder.graph.name(new_value, name.clone());
        }
        new_values.push(new_value);
    }
    eliminate_dead_code(&entry.with_graph(builder.graph, |value| new_values[value.index()]))
}

/// Adds a node in the form that partitions best.
fn add_node(builder: &mut SimplifyingBuilder<Op>, node: &Node, operands: &[ValueId], form: AttentionForm) -> ValueId {
    if let Some((attributes, result)) = node.op.attention() {
        let has_kernel = attention::has_kernel(builder.ty(operands[Attention::Q]));
        if !has_kernel {
            tracing::debug!(line = node.origin.line, "attention unfused: no kernel takes its type or head dimension");
        }
        if !has_kernel || form == AttentionForm::Unfused {
            return attention::build_unfused(builder, attributes, result, operands, node.ty.clone());
        }
    }
    if let Some(grouped) = grouped::recognise(builder, &node.op, operands, &node.ty) {
        return grouped;
    }
    match &node.op {
        // A backward pass may be the first to want the log-sum-exp, and should find it here, where the output's kernel
        // writes it. Gradients stay where each was asked for, since one that is made early must be kept longer.
        &Op::Result(OpResult { op: op @ MultiResultOp::Attention(_), index }) => builder.add_all(op, operands)[index],
        Op::Reshape => {
            let mut operand = operands[0];
            if let Some(shape) = peephole::intermediate_shape(&builder.ty(operand).shape, &node.ty.shape) {
                operand = builder.reshape(operand, shape);
            }
            builder.reshape(operand, node.ty.shape.clone())
        }
        op => builder.add(op.clone(), operands, node.ty.clone()),
    }
}
