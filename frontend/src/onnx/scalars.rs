//! Decides which initializers of one element become params, which `--weights` can replace without compiling again.
//!
//! Nothing in a file tells a learnt gain from an exporter's constant, so each is a param unless its value is worth much to
//! the compiler. That is so where it makes a constant tensor, such as a causal mask, which is then never stored. It is so
//! among the scores of attention too, which is fused only if they are scaled and masked by constants.

use super::host::Host;
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction};

/// The most ops between the matmul of queries and keys and their softmax.
const MOST_SCORE_OPS: usize = 12;

/// For each value, whether it is computed from such a param, and so must not be folded. The others are fixed in `host`.
pub fn replaceable(graph: &Graph, needed: &[bool], host: &mut Host<'_>) -> Vec<bool> {
    let from_inputs = descendants(graph, |op| matches!(op, Op::Input(_)));
    let from_data = descendants(graph, |op| match op {
        Op::Read(stored) => host.stored[stored.index()].is_trained(),
        _ => matches!(op, Op::Input(_)),
    });
    let is_constant_scalar = |value: &ValueId| graph[*value].ty.elements() == 1 && !from_data[value.index()];
    for (value, node) in graph.nodes().filter(|(value, _)| needed[value.index()]) {
        let mut wanted = Vec::new();
        match &node.op {
            _ if !from_data[value.index()] && node.ty.elements() != 1 => wanted.extend(&node.operands),
            // The guard of a softmax is `where(p != p, 0, p)`.
            Op::Map(Elementwise::Select) if is_nan_test(graph, node.operands[0]) => wanted.extend(&node.operands),
            Op::Reduce { reduction: Reduction::Max, .. } => {
                wanted = score_operands(graph, &from_inputs, node.operands[0], MOST_SCORE_OPS).unwrap_or_default();
            }
            _ => {}
        }
        wanted.into_iter().filter(is_constant_scalar).for_each(|scalar| host.fix(graph, scalar));
    }
    descendants(graph, |op| match op {
        Op::Read(stored) => {
            let stored = &host.stored[stored.index()];
            stored.is_named && !stored.is_fixed && stored.weight.ty.elements() == 1
        }
        _ => false,
    })
}

fn descendants(graph: &Graph, is_source: impl Fn(&Op) -> bool) -> Vec<bool> {
    let mut marked: Vec<bool> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        marked.push(is_source(&node.op) || node.operands.iter().any(|operand| marked[operand.index()]));
    }
    marked
}

fn is_nan_test(graph: &Graph, condition: ValueId) -> bool {
    let node = &graph[condition];
    node.op == Op::Map(Elementwise::Ne) && node.operands[0] == node.operands[1]
}

/// If `scores` are a matmul of two activations that is then scaled and masked, the operands of the ops that do that.
fn score_operands(graph: &Graph, from_inputs: &[bool], scores: ValueId, depth: usize) -> Option<Vec<ValueId>> {
    use Elementwise::{Add, Cast, Div, Mul, Select};
    let node = &graph[scores];
    match node.op {
        Op::Contract(_) => node.operands.iter().all(|operand| from_inputs[operand.index()]).then(Vec::new),
        Op::Reshape | Op::Map(Add | Cast | Div | Mul | Select) if depth > 0 => {
            let mut alike = node.operands.iter().filter(|&&operand| graph[operand].ty.elements() == node.ty.elements());
            let mut all = alike.find_map(|&operand| score_operands(graph, from_inputs, operand, depth - 1))?;
            all.extend(&node.operands);
            Some(all)
        }
        _ => None,
    }
}
