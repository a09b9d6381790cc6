//! Gradients that do not follow from a value's op, as with JAX's `stop_gradient` and `custom_vjp`.
//!
//! They are kept in a table beside the graph, and belong to **copies**: reshapes that change nothing. So one tensor may be
//! used both with and without its custom gradient, and the graph means the same to every other pass. The operand of a copy
//! is never itself a copy.

use rustc_hash::FxHashMap;
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::op::Op;

/// The custom gradients of one graph, by the copy that has each.
pub type CustomGradients = FxHashMap<ValueId, CustomGradient>;

/// Where the gradient of a copy goes.
#[derive(Clone, Debug, PartialEq)]
pub enum CustomGradient {
    /// Nowhere.
    Stop,
    /// To this value, unchanged.
    Identity(ValueId),
    /// The copy is `function` of `x`, and its gradient goes straight to `x`, past the ops between the two.
    Composite { function: Composite, x: ValueId },
}

/// A function of several ops with a VJP of its own, since that of its ops would be longer, would overflow or would break
/// ties in another way. The values in it are those that the forward pass saves for the rule.
#[derive(Clone, Debug, PartialEq)]
pub enum Composite {
    Relu,
    Sigmoid,
    Silu,
    Softplus,
    Log1p,
    Expm1,
    /// `alpha * expm1(x / width)` below zero, and `x` above.
    Elu {
        alpha: f64,
        width: f64,
    },
    Gelu {
        is_tanh_approximation: bool,
    },
    /// The axes are sorted.
    Softmax {
        axes: Vec<usize>,
    },
    LogSoftmax {
        axes: Vec<usize>,
    },
    /// The loss of each row of logits, along the last axis. `shifted` is the logits less their maximum, and `log_sum_exp`
    /// is of those.
    CrossEntropy {
        shifted: ValueId,
        log_sum_exp: ValueId,
        classes: ValueId,
    },
    /// Each row times `inverse_deviation`: layer norm if it `is_centred` first, and else RMS norm.
    Normalise {
        inverse_deviation: ValueId,
        is_centred: bool,
    },
    /// The maximum over the sorted `axes` of windows, which are made from `input` by padding and window ops alone.
    MaxPool {
        input: ValueId,
        axes: Vec<usize>,
    },
}

impl CustomGradient {
    /// The value that the gradient goes to.
    pub(crate) fn destination(&self) -> Option<ValueId> {
        match *self {
            Self::Stop => None,
            Self::Identity(x) | Self::Composite { x, .. } => Some(x),
        }
    }

    /// The same in a graph that was rebuilt, unless a value that it needs is gone.
    pub fn renumbered(&self, renumber: impl Fn(ValueId) -> Option<ValueId>) -> Option<Self> {
        let mut renumbered = self.clone();
        let values = match &mut renumbered {
            Self::Stop => vec![],
            Self::Identity(x) => vec![x],
            Self::Composite { function, x } => match function {
                Composite::CrossEntropy { shifted, log_sum_exp, classes } => vec![x, shifted, log_sum_exp, classes],
                Composite::Normalise { inverse_deviation, .. } => vec![x, inverse_deviation],
                Composite::MaxPool { input, .. } => vec![x, input],
                Composite::Relu
                | Composite::Sigmoid
                | Composite::Silu
                | Composite::Softplus
                | Composite::Log1p
                | Composite::Expm1
                | Composite::Elu { .. }
                | Composite::Gelu { .. }
                | Composite::Softmax { .. }
                | Composite::LogSoftmax { .. } => vec![x],
            },
        };
        for value in values {
            *value = renumber(*value)?;
        }
        Some(renumbered)
    }
}

/// The value that `value` is a copy of, or else `value`.
pub fn original(graph: &Graph, value: ValueId) -> ValueId {
    let node = &graph[value];
    match node.operands[..] {
        [source] if node.op == Op::Reshape && graph[source].ty == node.ty => source,
        _ => value,
    }
}
