//! The graph that one rank runs: ops on its shards, and the few more that reshards are made of.

use super::strided_copy::StridedCopy;
use std::fmt;
use std::sync::Arc;
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{AxisId, CollectiveId, SlotId, StorageId, ValueId};
use tg_ir::op::{AsOp, Op, VisibleShare};
use tg_ir::plan::{LibraryOp, Peer, Stream};
use tg_ir::types::DType;

/// An op of one rank's graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LocalOp {
    /// An ordinary op, on local shapes.
    Compute(Op),
    Kernel(LocalKernel),
    /// An i64 scalar from the rank's table.
    Table(SlotId),
    /// Copies boxes of the operands to the result, which they cover.
    Rearrange(Vec<StridedCopy>),
    /// A group of sends and receives. It sends ranges of the one operand, and the received ranges make up the result.
    Exchange {
        collective: CollectiveId,
        axes: Vec<AxisId>,
        sends: Vec<PeerRange>,
        receives: Vec<PeerRange>,
        mode: ExchangeMode,
    },
    Loop(LocalLoop),
}

/// Runs its body for as long as the first element of its second operand, an i32, is not zero. Its result is what becomes
/// of its first operand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LocalLoop {
    /// What the placeholders of the body stand for: the collective of its exchanges, and where its part of the table begins.
    pub collective: CollectiveId,
    pub first_slot: usize,
    pub most_rounds: u64,
    pub body: Arc<LoopBody>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct LoopBody {
    /// A graph in which the loop's operands are stored tensors.
    pub nodes: Vec<Node<LocalOp>>,
    /// The values there that replace the first two operands.
    pub carried: [ValueId; 2],
}

/// A step of a grouped matmul or of a sort, which has a kernel of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LocalKernel {
    /// Of `tiles: [T, R, K]`, `groups: i32[T]` and a matrix for each group, gives `[rows, N]`. Unless `R` is 1, a
    /// fourth operand has the row of each of the `T * R` results, or -1, and names each row once. A tile whose group is
    /// past the last gives zeros, and the `used` share are expected not to.
    TileMatmul { is_transposed: bool, used: VisibleShare },
    /// Of `x: [rows, M]`, `y: [rows, N]`, and the start and the end of each group's rows, gives `xᵀ y` for each group, plus
    /// any fifth operand. A group is expected to have the `used` share of the rows.
    RaggedMatmul { used: VisibleShare },
    /// Of `[pairs, 2 * length]`, each row two sorted runs, gives the i32 position in its row of each element in order.
    MergeRuns,
}

impl fmt::Display for LocalKernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TileMatmul { is_transposed: false, .. } => "tile_matmul",
            Self::TileMatmul { is_transposed: true, .. } => "tile_matmul transposed",
            Self::RaggedMatmul { .. } => "ragged_matmul",
            Self::MergeRuns => "merge_runs",
        })
    }
}

impl LocalOp {
    /// An exchange of a fragment. Equal ops share a fragment, so the collective and the stream are placeholders until
    /// the fragment is appended to a graph.
    pub(super) fn unassigned_exchange(
        axes: &[AxisId],
        sends: Vec<PeerRange>,
        receives: Vec<PeerRange>,
        library: Option<(LibraryOp, DType)>,
    ) -> Self {
        let mode = ExchangeMode { stream: Stream::Compute, library, ragged: None };
        Self::Exchange { collective: CollectiveId(0), axes: axes.into(), sends, receives, mode }
    }

    pub(super) fn is_exchange(&self) -> bool {
        matches!(self, Self::Exchange { .. })
    }

    /// Whether other ranks count on it.
    pub fn communicates(&self) -> bool {
        matches!(self, Self::Exchange { .. } | Self::Loop(_))
    }
}

impl From<Op> for LocalOp {
    fn from(op: Op) -> Self {
        Self::Compute(op)
    }
}

impl AsOp for LocalOp {
    fn as_op(&self) -> Option<&Op> {
        if let Self::Compute(op) = self { Some(op) } else { None }
    }
}

/// How an exchange is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ExchangeMode {
    pub stream: Stream,
    /// The call, if NCCL does the exchange. There is then one send, of the whole operand, and one receive, of the whole
    /// result.
    pub library: Option<(LibraryOp, DType)>,
    pub ragged: Option<RaggedMode>,
}

/// Makes an all-to-all [ragged](tg_ir::plan::RaggedRows). The exchange then has a second operand, with the counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RaggedMode {
    /// The element of that operand at which they begin.
    pub first_count: u64,
    pub row_elements: u64,
    pub expected_rows: u64,
}

/// Consecutive elements that go to, or come from, one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PeerRange {
    pub peer: Peer,
    pub offset: u64,
    pub elements: u64,
}

impl fmt::Display for PeerRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}..{}", self.peer, self.offset, self.offset + self.elements)
    }
}

/// One entry as one rank runs it.
#[derive(Clone, Debug)]
pub struct LocalEntry {
    pub graph: Graph<LocalOp>,
    /// How many inputs the entry has.
    pub inputs: usize,
    pub outputs: Vec<ValueId>,
    pub writes: Vec<(StorageId, ValueId)>,
    /// Every result of 16 bits is rounded, even inside a kernel. Ranks with different programs fuse differently, and
    /// replicas would disagree if one rounded a value that another kept wide.
    pub always_rounds: bool,
}

impl LocalEntry {
    /// What must be computed: the results, and the exchanges, which other ranks count on.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> + '_ {
        let written = self.writes.iter().map(|&(_, value)| value);
        let exchanges = self.graph.nodes().filter(|(_, node)| node.op.communicates());
        self.outputs.iter().copied().chain(written).chain(exchanges.map(|(value, _)| value))
    }
}
