//! Decides which sums of 16-bit floats are made in f32, so that splitting them over devices or micro-batches rounds no part.
//!
//! | Sum | Is |
//! | --- | --- |
//! | A gradient that the program uses only in f32, as that of an f32 weight is | f32 from the matmul to its use |
//! | Any other that it uses in f32 | f32, and rounded once when it is whole |
//! | A reduction, whose result is small | The same |
//! | Any of f16, of which a part could overflow where the whole does not | The same |
//! | Any under `--exact-math` | The same |
//! | Any other matmul of bf16, which is an activation | Left, since f32 would double its traffic |
//!
//! Attention's kernels give only their operands' type, so where the table says f32 its sums are not split.

use crate::pipeline::varying;
use crate::simplify::{Builder, prune};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::module::{Entry, Module};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, TensorType};

/// How a program goes on with one float value.
#[derive(Clone, Copy, Default)]
struct Uses {
    /// Of a wide value: a result or a matmul is computed from it with no rounding to 16 bits on the way. The f32 inside a
    /// norm or a softmax of 16-bit floats does not last.
    lasts: bool,
    /// Of a narrow value: it is cast to a wide one that matters, perhaps behind views.
    is_widened: bool,
    /// Of a narrow value: all its uses end in wide values that last, with no matmul on the way.
    is_only_widened: bool,
    /// See [`weight_gradients`].
    is_weight_gradient: bool,
}

fn is_wide(node: &Node) -> bool {
    node.ty.dtype.is_float() && !node.ty.dtype.is_narrow()
}

fn uses(entry: &Entry) -> Vec<Uses> {
    let graph = &entry.graph;
    let mut is_result = vec![false; graph.len()];
    entry.results().for_each(|result| is_result[result.index()] = true);
    let is_weight_gradient = weight_gradients(entry);
    let mut all = vec![Uses::default(); graph.len()];
    for (value, node) in graph.nodes().rev() {
        let mut own = Uses {
            lasts: is_wide(node) && is_result[value.index()],
            is_widened: false,
            is_only_widened: node.ty.dtype.is_narrow() && !is_result[value.index()],
            is_weight_gradient: is_weight_gradient[value.index()],
        };
        for user in graph.users(value) {
            let theirs = all[user.index()];
            let user = &graph[user];
            if is_wide(node) {
                // The gradient of a 16-bit table is scattered in f32 and cast back, on its way to being widened again.
                let resumes = matches!(node.op, Op::Scatter { .. }) && theirs.is_only_widened;
                own.lasts |= theirs.lasts || user.op.is_matmul() || resumes;
            } else if is_wide(user) && user.op == Op::Map(Elementwise::Cast) {
                // In the backward pass such a cast is only the mirror of a rounding, so it matters only if it lasts.
                own.is_widened |= theirs.lasts || user.phase != Phase::Backward;
                own.is_only_widened &= theirs.lasts;
            } else {
                own.is_widened |= user.op.is_view() && theirs.is_widened;
                own.is_only_widened &= theirs.is_only_widened && !user.op.is_matmul();
            }
        }
        all[value.index()] = own;
    }
    all
}

/// For each value of the backward pass, whether it is a weight's gradient that the program goes on with in f32, or is all that
/// such a gradient is made of besides weights. An activation's gradient is none, since it meets another activation on its way.
fn weight_gradients(entry: &Entry) -> Vec<bool> {
    let graph = &entry.graph;
    let is_varying = varying(graph);
    let mut marked = vec![false; graph.len()];
    entry.results().for_each(|result| marked[result.index()] = is_wide(&graph[result]));
    for (value, node) in graph.nodes().rev() {
        let (backward, others): (Vec<ValueId>, Vec<ValueId>) =
            graph.users(value).partition(|&user| graph[user].phase == Phase::Backward);
        let is_used_wide = others.iter().any(|&user| is_wide(node) || is_wide(&graph[user]));
        let passes_on = |&user: &ValueId| {
            let is_joined = matches!(graph[user].op, Op::Map(Elementwise::Add | Elementwise::Sub) | Op::Concat { .. });
            let is_plain = |operand: &ValueId| *operand == value || !is_varying[operand.index()];
            marked[user.index()] && (is_joined || graph[user].operands.iter().all(is_plain))
        };
        let is_passed_on = !backward.is_empty() && backward.iter().all(passes_on);
        marked[value.index()] =
            node.phase == Phase::Backward && (marked[value.index()] || is_used_wide || is_passed_on);
    }
    marked
}

fn has_exact_parts(node: &Node, uses: Uses, exact_math: bool) -> bool {
    let can_overflow = match &node.op {
        // A part of an average is no larger than the values.
        op if let Some((_, result)) = op.attention() => result.is_gradient(),
        op => matches!(op, Op::Contract(_)),
    };
    let is_reduction = matches!(node.op, Op::Reduce { reduction: Reduction::Sum, .. });
    let must = exact_math || is_reduction || uses.is_widened || uses.is_only_widened || uses.is_weight_gradient;
    node.ty.dtype.is_narrow() && (must || can_overflow && node.ty.dtype == DType::F16)
}

/// For each value, whether it has 16 bits and yet no partial sum of it may be rounded to them.
pub fn exact_parts(entry: &Entry, exact_math: bool) -> Vec<bool> {
    let nodes = entry.graph.nodes().zip(uses(entry));
    nodes.map(|((_, node), uses)| has_exact_parts(node, uses, exact_math)).collect()
}

/// A simplified module with those of its matmuls and reductions in f32 whose parts may not be rounded.
pub fn widen_sums(module: &Module, exact_math: bool) -> Module {
    let has_narrow = |graph: &Graph| graph.nodes().any(|(_, node)| node.ty.dtype.is_narrow());
    let widened = |entry: &Entry| if has_narrow(&entry.graph) { widen(entry, exact_math) } else { entry.clone() };
    Module { entries: module.entries.iter().map(widened).collect(), ..module.clone() }
}

fn widen(entry: &Entry, exact_math: bool) -> Entry {
    let mut builder = Builder::<Op>::default();
    let mut values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    for ((_, node), uses) in entry.graph.nodes().zip(uses(entry)) {
        builder.origin = node.origin;
        builder.phase = node.phase;
        let mut operands: Vec<ValueId> = node.operands.iter().map(|operand| values[operand.index()]).collect();
        let wide = TensorType::new(DType::F32, node.ty.shape.clone());
        let is_sum = matches!(node.op, Op::Contract(_) | Op::Reduce { reduction: Reduction::Sum, .. });
        let has_widened_operand =
            node.operands.iter().zip(&operands).any(|(&old, &new)| entry.graph[old].ty != *builder.ty(new));
        let value = if has_widened_operand && node.op != Op::Map(Elementwise::Cast) {
            // The op lies between a gradient's matmul and its use in f32.
            for operand in &mut operands {
                if builder.ty(*operand).dtype.is_narrow() {
                    *operand = builder.cast(*operand, DType::F32);
                }
            }
            builder.add(node.op.clone(), &operands, wide)
        } else if is_sum && has_exact_parts(node, uses, exact_math) {
            let sum = builder.add(node.op.clone(), &operands, wide);
            // An activation is rounded again, so that it is kept in half the memory.
            let stays_wide = uses.is_only_widened && node.phase == Phase::Backward;
            if stays_wide { sum } else { builder.cast(sum, node.ty.dtype) }
        } else {
            builder.add(node.op.clone(), &operands, node.ty.clone())
        };
        if let Some(name) = &node.name {
            builder.graph.name(value, name.clone());
        }
        values.push(value);
    }
    prune(&entry.with_graph(builder.graph, |value| values[value.index()]))
}

/// A partitioned entry in which each matmul of bf16 that was widened, and then not split along its sum, is as it was written.
/// That spares a result in f32. One of f16 stays, so that it overflows on all topologies or on none.
pub fn narrow_whole_sums(entry: &Entry) -> Entry {
    let source = &entry.graph;
    let mut is_result = vec![false; source.len()];
    entry.results().for_each(|result| is_result[result.index()] = true);
    let is_narrowed = |value: ValueId| {
        let node = &source[value];
        let only_rounds = |user: ValueId| {
            let user = &source[user];
            let is_in_place = user.layout == node.layout && user.stage == node.stage && user.phase == node.phase;
            user.op == Op::Map(Elementwise::Cast) && user.ty.dtype == DType::Bf16 && is_in_place
        };
        matches!(node.op, Op::Contract(_))
            && is_wide(node)
            && source[node.operands[0]].ty.dtype == DType::Bf16
            && node.layout.as_ref().is_some_and(|layout| layout.partial_reduction().is_none())
            && !is_result[value.index()]
            && source.users(value).all(only_rounds)
    };
    let mut graph = Graph::default();
    let mut values: Vec<ValueId> = Vec::with_capacity(source.len());
    for (value, node) in source.nodes() {
        let operands: Vec<ValueId> = node.operands.iter().map(|operand| values[operand.index()]).collect();
        if node.op == Op::Map(Elementwise::Cast) && is_narrowed(node.operands[0]) {
            node.name.iter().for_each(|name| graph.name(operands[0], name.clone()));
            values.push(operands[0]);
            continue;
        }
        let mut copy = Node { operands, ..node.clone() };
        if is_narrowed(value) {
            copy.ty.dtype = DType::Bf16;
        }
        values.push(graph.push(copy));
    }
    entry.with_graph(graph, |value| values[value.index()])
}
