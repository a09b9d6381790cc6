//! The primitives. A node names one result of an op. Its type is given with the node, and checked by [`Op::check`].

mod attention;
mod elementwise;
mod factors;
mod grouped;
mod multi_result;
mod reshape;
mod routed;
mod sharding;
mod typing;

pub use crate::types::Reduction;
pub use attention::{Attention, AttentionResult, VisibleShare};
pub use elementwise::{Elementwise, SPLIT_MIX, from_end, split_mix};
pub use factors::{DimMap, Factor, FactorKind, Factors};
pub use grouped::{GroupedFactors, GroupedMatmul};
pub use multi_result::{MultiResultOp, OpResult};
pub use routed::{RoutedOp, Routing, RoutingStep, TableSections};
pub use sharding::{OpPlacements, OpStrategy, ShardingRule};
pub use typing::{TypeError, broadcast_shapes};

use crate::ids::StorageId;
use crate::layout::Pin;
use crate::microbatch::Carry;
use crate::types::Scalar;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Op {
    /// The entry's input of this number.
    Input(usize),
    /// A param or state, as it is when the call begins.
    Read(StorageId),
    /// A scalar. One of a narrow float type keeps the precision of f32.
    Constant(Scalar),
    /// The vector 0, 1, 2, … of i32 or i64.
    Iota,
    /// A function of each element. Operands broadcast to the result's shape as in NumPy.
    Map(Elementwise),
    /// Reduces the sorted `axes` to size 1. The result may have the widened type.
    Reduce {
        reduction: Reduction,
        axes: Vec<usize>,
    },
    /// An einsum of two operands, such as a matmul. Every label is in two or three of the lists. The result may have the
    /// widened type.
    Contract(Subscripts),
    /// A matmul of each row by the matrix that its index picks, or a gradient of one. The result may have the widened type.
    Grouped(GroupedMatmul),
    Reshape,
    /// Result dimension `d` is operand dimension `order[d]`.
    Transpose(Vec<usize>),
    /// One stride for each dimension; the result's shape says how many steps are taken.
    Slice(Vec<Stride>),
    /// Puts `before[d]` copies of `value` ahead of dimension `d`, and after it as many as fill the result.
    Pad {
        before: Vec<u64>,
        value: Scalar,
    },
    Concat {
        axis: usize,
    },
    /// Replaces dimension `axis` by two, (position, tap), which read element `position * stride + tap * dilation`.
    Window {
        axis: usize,
        stride: u64,
        dilation: u64,
    },
    /// `gather(table, indices)`, such as `vd,bs->bsd`. The one label that the result lacks is looked up, and an index
    /// outside it gives zero.
    Gather(Subscripts),
    /// `scatter(base, indices, updates)`, such as `vd,bs,bsd->vd`. The one label that `updates` lacks is looked up,
    /// and an index outside it is dropped. Updates are added, or else replace, in row-major order.
    Scatter {
        subscripts: Subscripts,
        add: bool,
    },
    /// The inclusive running sum along `axis`.
    Scan {
        axis: usize,
    },
    /// The i32 positions along `axis` of the greatest elements, greatest first. NaN is greatest, and a tie goes to the
    /// lower position.
    TopK {
        axis: usize,
    },
    /// The i32 positions along `axis` of the elements in ascending order. It is stable, and NaN is last.
    ArgSort {
        axis: usize,
    },
    /// One result of an op that has several.
    Result(OpResult),
    Carry(Carry),
    /// The operand, in a layout that the user has fixed: a sharding constraint.
    Pin(Pin),
    /// The operand, in the layout of this node. Partitioning inserts these.
    Reshard,
    /// A step of expert parallelism. Lowering inserts these.
    Routed(RoutedOp),
}

/// The op of a node in a graph that may have further ops of its own, as the graph of one device does.
pub trait AsOp: From<Op> {
    fn as_op(&self) -> Option<&Op>;
}

impl AsOp for Op {
    fn as_op(&self) -> Option<&Op> {
        Some(self)
    }
}

/// Which elements of one dimension a slice takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stride {
    pub start: u64,
    pub step: i64,
}

impl Stride {
    pub const WHOLE: Self = Self { start: 0, step: 1 };
}

/// A label for each dimension, as in einsum. No list repeats a label, and equal labels have equal sizes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subscripts {
    pub operands: Vec<Vec<u8>>,
    pub result: Vec<u8>,
}

impl Subscripts {
    /// Reads `"ik,kj->ij"`.
    pub fn parse(text: &str) -> Option<Self> {
        let (operands, result) = text.split_once("->")?;
        let operands = operands.split(',').map(Self::parse_labels).collect::<Option<_>>()?;
        Some(Self { operands, result: Self::parse_labels(result)? })
    }

    fn parse_labels(text: &str) -> Option<Vec<u8>> {
        text.bytes().all(|label| label.is_ascii_alphabetic()).then(|| text.into())
    }
}

impl std::fmt::Display for Subscripts {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let operands = self.operands.join(&b',');
        write!(f, "{}->{}", operands.escape_ascii(), self.result.escape_ascii())
    }
}

impl Op {
    /// The op's name in the text form.
    pub fn name(&self) -> String {
        let name = match self {
            Self::Map(function) => return function.to_string(),
            Self::Carry(carry) => return carry.to_string(),
            Self::Input(_) => "input",
            Self::Read(_) => "read",
            Self::Constant(_) => "constant",
            Self::Iota => "iota",
            Self::Reduce { .. } => "reduce",
            Self::Contract(_) => "contract",
            Self::Grouped(_) => "grouped_matmul",
            Self::Reshape => "reshape",
            Self::Transpose(_) => "transpose",
            Self::Slice(_) => "slice",
            Self::Pad { .. } => "pad",
            Self::Concat { .. } => "concat",
            Self::Window { .. } => "window",
            Self::Gather(_) => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Scan { .. } => "scan",
            Self::TopK { .. } => "topk",
            Self::ArgSort { .. } => "argsort",
            Self::Result(result) => result.op.name(),
            Self::Pin(_) => "pin",
            Self::Reshard => "reshard",
            Self::Routed(routed) => routed.step.into(),
        };
        name.into()
    }

    /// Whether the op only renumbers the elements of its one operand.
    pub fn is_view(&self) -> bool {
        use Op::*;
        matches!(self, Reshape | Transpose(_) | Slice(_) | Window { .. } | Map(Elementwise::Broadcast))
    }

    /// Whether the result is the operand's elements as they lie in memory.
    pub fn is_alias(&self) -> bool {
        matches!(self, Self::Reshape | Self::Pin(_) | Self::Carry(Carry::SavedForBackward))
    }

    /// Whether the op multiplies matrices, which is most of the work of most programs.
    pub fn is_matmul(&self) -> bool {
        self.is_contraction() || self.attention().is_some()
    }

    /// Whether the op is a sum of products of two tensors.
    pub fn is_contraction(&self) -> bool {
        matches!(
            self,
            Self::Contract(_) | Self::Grouped(_) | Self::Routed(RoutedOp { step: RoutingStep::Matmul(_), .. })
        )
    }

    /// If this is a result of attention or of its backward op, the op's attributes and which result it is.
    pub fn attention(&self) -> Option<(Attention, AttentionResult)> {
        match self {
            Self::Result(result) => result.attention(),
            _ => None,
        }
    }

    pub fn of_attention(attention: Attention, result: AttentionResult) -> Self {
        Self::Result(OpResult::of_attention(attention, result))
    }

    /// The dimension of the first operand that a gather or scatter looks up.
    pub fn lookup_dim(&self) -> Option<usize> {
        let (subscripts, others) = match self {
            Self::Gather(subscripts) => (subscripts, &subscripts.result),
            Self::Scatter { subscripts, .. } => (subscripts, subscripts.operands.get(2)?),
            _ => return None,
        };
        subscripts.operands.first()?.iter().position(|label| !others.contains(label))
    }
}
