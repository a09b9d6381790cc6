//! Decides which initializers of one element become params, which `--weights` can replace without compiling again.
//!
//! Nothing in a file tells a learnt gain from an exporter's constant, so each is a param unless its value is worth much
//! to the compiler. That is so where it makes a constant tensor, such as a causal mask, which is then never stored. It
//! is so among the scores of attention too, which is fused only if they are scaled and masked by constants.

use super::constant_folding::ConstantFolder;
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::op::{Elementwise, Op, Reduction};

/// The most ops between the matmul of queries and keys and their softmax.
const MAX_SCORE_OPS: usize = 12;

/// For each value, whether it is computed from such a param, and so must not be folded. The other scalars are fixed
/// in `folder`.
pub fn replaceable(graph: &Graph, needed: &[bool], folder: &mut ConstantFolder<'_>) -> Vec<bool> {
    let from_inputs = descendants(graph, |op| matches!(op, Op::Input(_)));
    let from_inputs_or_weights = descendants(graph, |op| match op {
        Op::Read(stored) => folder.stored[stored.index()].is_trained(),
        _ => matches!(op, Op::Input(_)),
    });
    for (value, node) in graph.nodes() {
        if !needed[value.index()] {
            continue;
        }
        let is_constant_tensor = !from_inputs_or_weights[value.index()] && node.ty.elements() != 1;
        let worth_knowing = match &node.op {
            _ if is_constant_tensor => node.operands.to_vec(),
            // The guard of a softmax is `where(p != p, 0, p)`.
            Op::Map(Elementwise::Select) if is_nan_test(graph, node.operands[0]) => node.operands.to_vec(),
            // A softmax begins with the maximum of its scores.
            Op::Reduce { reduction: Reduction::Max, .. } => {
                score_operands(graph, &from_inputs, node.operands[0], MAX_SCORE_OPS).unwrap_or_default()
            }
            _ => continue,
        };
        for operand in worth_knowing {
            if graph[operand].ty.elements() == 1 && !from_inputs_or_weights[operand.index()] {
                tracing::trace!(?operand, user = ?value, "fixed a scalar of a constant tensor or of attention");
                folder.fix(graph, operand);
            }
        }
    }
    descendants(graph, |op| {
        let Op::Read(stored) = op else { return false };
        let stored = &folder.stored[stored.index()];
        stored.is_named && !stored.is_fixed && stored.weight.ty.elements() == 1
    })
}

/// For each value, whether it is a source or is computed from one.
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

/// If `scores` are a matmul of two activations that at most `depth` ops then scale and mask, the operands of those.
fn score_operands(graph: &Graph, from_inputs: &[bool], scores: ValueId, depth: usize) -> Option<Vec<ValueId>> {
    use Elementwise::{Add, Cast, Div, Mul, Select};
    let node = &graph[scores];
    match node.op {
        Op::Contract(_) if node.operands.iter().all(|operand| from_inputs[operand.index()]) => Some(Vec::new()),
        Op::Reshape | Op::Map(Add | Cast | Div | Mul | Select) if depth > 0 => {
            for &operand in &node.operands {
                // An operand that is broadcast is a scale or a mask, not the scores.
                if graph[operand].ty.elements() == node.ty.elements()
                    && let Some(mut operands) = score_operands(graph, from_inputs, operand, depth - 1)
                {
                    operands.extend(&node.operands);
                    return Some(operands);
                }
            }
            None
        }
        _ => None,
    }
}
