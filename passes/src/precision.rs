//! Decides which sums of 16-bit floats are made in f32, so that splitting them over ranks or micro-batches rounds no
//! partial sum. A *narrow* float has 16 bits, and a *wide* one has more.
//!
//! | Sum | Is |
//! | --- | --- |
//! | A gradient that the program uses only in f32, as that of an f32 weight is | f32 from the matmul to its use |
//! | Any other that it uses in f32 | f32, and rounded once when it is whole |
//! | A reduction, whose result is small | The same |
//! | Any of f16, of which a partial sum could overflow where the whole does not | The same |
//! | Any under `--exact-math` | The same |
//! | Any other matmul of bf16, which is an activation | Left, since f32 would double its traffic |
//!
//! Attention's kernels give only their operands' type, so where the table says f32 its sums are not split.

use crate::pipeline::activation_values;
use crate::simplify::{SimplifyingBuilder, eliminate_dead_code};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::module::{Entry, Module};
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, TensorType};

/// In what precision a program goes on with one float value.
#[derive(Clone, Copy, Default)]
struct PrecisionUses {
    /// Of a wide value: a result or a matmul is computed from it with no rounding to 16 bits on the way. That is not so
    /// of the f32 inside a norm or a softmax of 16-bit floats.
    stays_wide: bool,
    /// Of a narrow value: it is cast to a wide one that matters, perhaps behind views.
    is_upcast: bool,
    /// Of a narrow value: all its uses end in values that stay wide, with no matmul on the way.
    is_only_upcast: bool,
    /// See [`weight_gradients`].
    is_weight_gradient: bool,
}

fn is_wide(node: &Node) -> bool {
    node.ty.dtype.is_float() && !node.ty.dtype.is_narrow()
}

fn is_cast(node: &Node) -> bool {
    node.op == Op::Map(Elementwise::Cast)
}

/// For each value, whether it is a result of the entry.
fn result_mask(entry: &Entry) -> Vec<bool> {
    let mut is_result = vec![false; entry.graph.len()];
    for result in entry.results() {
        is_result[result.index()] = true;
    }
    is_result
}

/// A backward dataflow analysis, which gives the uses of each value.
fn precision_uses(entry: &Entry) -> Vec<PrecisionUses> {
    let graph = &entry.graph;
    let is_result = result_mask(entry);
    let is_weight_gradient = weight_gradients(entry);
    let mut all_uses = vec![PrecisionUses::default(); graph.len()];
    for (value, node) in graph.nodes().rev() {
        let mut uses = PrecisionUses {
            stays_wide: is_wide(node) && is_result[value.index()],
            is_upcast: false,
            is_only_upcast: node.ty.dtype.is_narrow() && !is_result[value.index()],
            is_weight_gradient: is_weight_gradient[value.index()],
        };
        for user in graph.users(value) {
            uses.add_user(node, &graph[user], all_uses[user.index()]);
        }
        all_uses[value.index()] = uses;
    }
    all_uses
}

impl PrecisionUses {
    fn add_user(&mut self, node: &Node, user: &Node, uses_of_user: Self) {
        if is_wide(node) {
            // The gradient of a 16-bit table is scattered in f32 and cast back, on its way to being upcast again.
            let is_upcast_again = matches!(node.op, Op::Scatter { .. }) && uses_of_user.is_only_upcast;
            self.stays_wide |= uses_of_user.stays_wide || user.op.is_matmul() || is_upcast_again;
        } else if is_wide(user) && is_cast(user) {
            // In the backward pass such a cast is only the mirror of a rounding, so it matters only if it stays wide.
            self.is_upcast |= uses_of_user.stays_wide || user.phase != Phase::Backward;
            self.is_only_upcast &= uses_of_user.stays_wide;
        } else {
            self.is_upcast |= user.op.is_view() && uses_of_user.is_upcast;
            self.is_only_upcast &= uses_of_user.is_only_upcast && !user.op.is_matmul();
        }
    }
}

/// For each value of the backward pass, whether it is a weight's gradient that the program goes on with in f32, or is
/// all that such a gradient is made of besides weights. An activation's gradient is none, since it meets another
/// activation on its way.
fn weight_gradients(entry: &Entry) -> Vec<bool> {
    let graph = &entry.graph;
    let is_activation = activation_values(graph);
    let is_result = result_mask(entry);
    let mut is_weight_gradient = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        // A sum over micro-batches is wide whatever the program asks, so it says nothing about a narrow term.
        let only_accumulates = node.op == Op::Carry(Carry::Accumulator) && graph[node.operands[0]].ty.dtype.is_narrow();
        if node.phase != Phase::Backward || only_accumulates {
            continue;
        }
        let mut is_used_wide = is_result[value.index()] && is_wide(node);
        let mut has_backward_user = false;
        let mut feeds_only_weight_gradients = true;
        for user_value in graph.users(value) {
            let user = &graph[user_value];
            if user.phase == Phase::Backward {
                has_backward_user = true;
                feeds_only_weight_gradients &=
                    is_weight_gradient[user_value.index()] && passes_gradient_on(user, value, &is_activation);
            } else {
                is_used_wide |= is_wide(node) || is_wide(user);
            }
        }
        is_weight_gradient[value.index()] = is_used_wide || (has_backward_user && feeds_only_weight_gradients);
    }
    is_weight_gradient
}

/// Whether `user` only joins `gradient` to others, or combines it with nothing but weights and constants.
fn passes_gradient_on(user: &Node, gradient: ValueId, is_activation: &[bool]) -> bool {
    let joins_gradients = matches!(user.op, Op::Map(Elementwise::Add | Elementwise::Sub) | Op::Concat { .. });
    joins_gradients || user.operands.iter().all(|&operand| operand == gradient || !is_activation[operand.index()])
}

/// The reason, if the node has 16 bits and yet no partial sum of it may be rounded to them.
fn why_partials_must_be_exact(node: &Node, uses: PrecisionUses, exact_math: bool) -> Option<&'static str> {
    if !node.ty.dtype.is_narrow() {
        None
    } else if exact_math {
        Some("exact math was asked for")
    } else if matches!(node.op, Op::Reduce { reduction: Reduction::Sum, .. }) {
        Some("it is a reduction")
    } else if uses.is_weight_gradient {
        Some("it is a weight's gradient that is used in f32")
    } else if uses.is_upcast || uses.is_only_upcast {
        Some("it is used in f32")
    } else if node.ty.dtype == DType::F16 && partial_can_exceed_total(&node.op) {
        Some("a partial sum could overflow f16")
    } else {
        None
    }
}

fn partial_can_exceed_total(op: &Op) -> bool {
    match op.attention() {
        // A partial sum of attention's output is no larger than the values that it averages.
        Some((_, result)) => result.is_gradient(),
        None => op.is_contraction(),
    }
}

/// For each value, whether it has 16 bits and yet no partial sum of it may be rounded to them.
pub fn needs_exact_partials(entry: &Entry, exact_math: bool) -> Vec<bool> {
    let nodes = entry.graph.nodes().zip(precision_uses(entry));
    nodes.map(|((_, node), uses)| why_partials_must_be_exact(node, uses, exact_math).is_some()).collect()
}

/// A simplified module with those of its matmuls and reductions in f32 whose partial sums may not be rounded.
pub fn widen_sums(module: &Module, exact_math: bool) -> Module {
    let mut entries = Vec::with_capacity(module.entries.len());
    for entry in &module.entries {
        let has_narrow_floats = entry.graph.nodes().any(|(_, node)| node.ty.dtype.is_narrow());
        entries.push(if has_narrow_floats { widen_entry(entry, exact_math) } else { entry.clone() });
    }
    Module { entries, ..module.clone() }
}

fn widen_entry(entry: &Entry, exact_math: bool) -> Entry {
    let mut builder = SimplifyingBuilder::<Op>::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    for ((_, node), uses) in entry.graph.nodes().zip(precision_uses(entry)) {
        builder.origin = node.origin;
        builder.phase = node.phase;
        let mut operands: Vec<ValueId> = node.operands.iter().map(|operand| new_values[operand.index()]).collect();
        let wide_type = TensorType::new(DType::F32, node.ty.shape.clone());
        let is_sum = matches!(node.op, Op::Contract(_) | Op::Grouped(_) | Op::Reduce { reduction: Reduction::Sum, .. });
        let mut old_and_new = node.operands.iter().zip(&operands);
        let has_widened_operand = old_and_new.any(|(&old, &new)| entry.graph[old].ty != *builder.ty(new));

        let value = if has_widened_operand && !is_cast(node) {
            // The op lies between a gradient's matmul and its use in f32.
            for operand in &mut operands {
                if builder.ty(*operand).dtype.is_narrow() {
                    *operand = builder.cast(*operand, DType::F32);
                }
            }
            builder.add(node.op.clone(), &operands, wide_type)
        } else if is_sum && let Some(reason) = why_partials_must_be_exact(node, uses, exact_math) {
            let sum = builder.add(node.op.clone(), &operands, wide_type);
            // An activation is rounded again, so that it is saved in half the memory.
            let stays_wide = uses.is_only_upcast && node.phase == Phase::Backward;
            tracing::debug!(line = node.origin.line, stays_wide, "{} sums in f32: {reason}", node.op.name());
            if stays_wide { sum } else { builder.cast(sum, node.ty.dtype) }
        } else {
            builder.add(node.op.clone(), &operands, node.ty.clone())
        };
        if let Some(name) = &node.name {
            builder.graph.name(value, name.clone());
        }
        new_values.push(value);
    }
    eliminate_dead_code(&entry.with_graph(builder.graph, |value| new_values[value.index()]))
}

/// A partitioned entry in which each matmul of bf16 that was widened, and then not split along its sum, is as it was
/// written. That spares a result in f32. One of f16 stays, so that it overflows on all topologies or on none.
pub fn narrow_unsplit_matmuls(entry: &Entry) -> Entry {
    let old_graph = &entry.graph;
    let is_result = result_mask(entry);
    let mut is_narrowed = vec![false; old_graph.len()];
    let mut graph = Graph::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(old_graph.len());
    for (value, node) in old_graph.nodes() {
        let operands: Vec<ValueId> = node.operands.iter().map(|operand| new_values[operand.index()]).collect();
        if is_cast(node) && is_narrowed[node.operands[0].index()] {
            // The matmul now does this rounding itself.
            if let Some(name) = &node.name {
                graph.name(operands[0], name.clone());
            }
            new_values.push(operands[0]);
            continue;
        }
        let mut new_node = Node { operands, ..node.clone() };
        if !is_result[value.index()] && is_needlessly_wide_matmul(old_graph, value) {
            tracing::trace!(line = node.origin.line, "the matmul gives bf16 again: its sum is not split");
            is_narrowed[value.index()] = true;
            new_node.ty.dtype = DType::Bf16;
        }
        new_values.push(graph.push(new_node));
    }
    entry.with_graph(graph, |value| new_values[value.index()])
}

/// Whether a matmul of bf16 gives a whole sum in f32, which its users do nothing with but round.
fn is_needlessly_wide_matmul(graph: &Graph, value: ValueId) -> bool {
    let node = &graph[value];
    node.op.is_contraction()
        && is_wide(node)
        && graph[node.operands[0]].ty.dtype == DType::Bf16
        && node.layout.as_ref().is_some_and(|layout| layout.partial_reduction().is_none())
        && graph.users(value).all(|user| rounds_to_bf16_in_place(&graph[user], node))
}

fn rounds_to_bf16_in_place(user: &Node, operand: &Node) -> bool {
    let is_in_place = user.layout == operand.layout && user.stage == operand.stage && user.phase == operand.phase;
    is_cast(user) && user.ty.dtype == DType::Bf16 && is_in_place
}
