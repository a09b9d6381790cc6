//! Simple dataflow facts about the values of a graph: which are activations, which are weights, and which are too cheap
//! to be worth storing. They follow from the ops alone, never from names.

use tg_ir::graph::{Graph, Node};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::{Carry, Phase};
use tg_ir::op::{Elementwise, Op};

/// A one-instruction elementwise op is recomputed if its result is more than this many times as large as any operand,
/// as a mask made from two vectors of positions is.
const MIN_EXPANSION_TO_RECOMPUTE: u64 = 4;

/// For each value, whether `is_source` holds for it or for a value that it is computed from.
pub(crate) fn descendants(graph: &Graph, is_source: impl Fn(&Node) -> bool) -> Vec<bool> {
    let mut is_descendant: Vec<bool> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let inherits = node.operands.iter().any(|operand| is_descendant[operand.index()]);
        is_descendant.push(inherits || is_source(node));
    }
    is_descendant
}

/// For each value, whether it depends on an input, which makes it an activation.
pub(crate) fn activation_values(graph: &Graph) -> Vec<bool> {
    descendants(graph, |node| matches!(node.op, Op::Input(_)))
}

/// Whether an op gives its one operand's elements again, perhaps in another order or type.
pub(crate) fn is_pass_through(op: &Op) -> bool {
    op.is_view() || matches!(op, Op::Map(Elementwise::Cast) | Op::Pin(_) | Op::Carry(Carry::SavedForBackward))
}

/// For each value, whether it is a weight: a stored tensor other than a scalar, or a view, cast or reshard of one.
pub(crate) fn weight_values(graph: &Graph) -> Vec<bool> {
    let mut is_weight: Vec<bool> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let reads_tensor = matches!(node.op, Op::Read(_)) && node.ty.rank() > 0;
        let passes_weight_through =
            (is_pass_through(&node.op) || node.op == Op::Reshard) && is_weight[node.operands[0].index()];
        is_weight.push(reads_tensor || passes_weight_through);
    }
    is_weight
}

/// Whether it is better to recompute a value wherever it is needed than to store it: it costs nothing once it is fused
/// into its user, and it is no smaller than its operands.
pub(super) fn is_cheap_to_recompute(graph: &Graph, node: &Node) -> bool {
    let operand_sizes = node.operands.iter().map(|&operand| graph[operand].ty.bytes());
    let largest_operand = operand_sizes.max().unwrap_or_default();
    match &node.op {
        Op::Constant(_)
        | Op::Iota
        | Op::Carry(Carry::MicroBatchIndex)
        | Op::Reshape
        | Op::Transpose(_)
        | Op::Window { .. } => true,
        Op::Map(Elementwise::Cast | Elementwise::Broadcast) => node.ty.bytes() >= largest_operand,
        Op::Map(function) => {
            function.instructions() <= 1 && node.ty.bytes().0 > MIN_EXPANSION_TO_RECOMPUTE * largest_operand.0
        }
        _ => false,
    }
}

/// Whether a node of the backward pass takes a total of all forward passes.
pub(super) fn reads_total_in_loop(graph: &Graph, node: &Node) -> bool {
    node.phase == Phase::Backward && node.operands.iter().any(|&each| graph[each].op == Op::Carry(Carry::Accumulator))
}

/// Whether a value is the constant zero, perhaps broadcast or resharded.
pub(super) fn is_zeros(graph: &Graph, value: ValueId) -> bool {
    let node = &graph[value];
    match &node.op {
        Op::Constant(number) => number.as_f64() == 0.0,
        Op::Map(Elementwise::Broadcast) | Op::Reshard => is_zeros(graph, node.operands[0]),
        _ => false,
    }
}

/// What a value is to its entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ValueRole {
    /// No tensor goes into it, so any device can make any part of it: a mask, positions or random bits.
    Generated,
    Activation,
    /// A stored tensor, its gradient, or a step of its update.
    Parameter,
}

pub(crate) fn value_roles(graph: &Graph) -> Vec<ValueRole> {
    let has_data = values_with_data(graph);
    let is_activation = activation_values(graph);
    // A gradient is what the backward pass hands to the update, perhaps through casts and views.
    let mut only_feeds_update = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        let passes_on = |user: ValueId| {
            let op = &graph[user].op;
            let is_cheap = op.is_view() || matches!(op, Op::Map(_) | Op::Carry(_) | Op::Reshard);
            graph[user].phase == Phase::Update || (is_cheap && only_feeds_update[user.index()])
        };
        only_feeds_update[value.index()] = node.phase == Phase::Update
            || (node.phase == Phase::Backward
                && graph.users(value).next().is_some()
                && graph.users(value).all(passes_on));
    }
    let role = |index: usize| match () {
        () if !has_data[index] => ValueRole::Generated,
        () if is_activation[index] && !only_feeds_update[index] => ValueRole::Activation,
        () => ValueRole::Parameter,
    };
    (0..graph.len()).map(role).collect()
}

/// For each value, whether an input or a stored tensor goes into it. Scalars, such as a seed, do not count.
pub(crate) fn values_with_data(graph: &Graph) -> Vec<bool> {
    descendants(graph, |node| matches!(node.op, Op::Input(_) | Op::Read(_)) && node.ty.rank() > 0)
}
