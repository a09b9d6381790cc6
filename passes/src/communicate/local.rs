//! The graph of one device: ops on shards, and the few more that move data between layouts.

use std::fmt;
use tg_ir::graph::Graph;
use tg_ir::ids::{AxisId, CollectiveId, SlotId, StorageId, ValueId};
use tg_ir::op::AsOp;
use tg_ir::op::Op;
use tg_ir::plan::{LibraryOp, Peer, Stream};
use tg_ir::types::DType;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum LocalOp {
    Compute(Op),
    /// An i64 scalar from the device's table.
    Table(SlotId),
    /// Copies boxes of the operands to the result, which they cover.
    Rearrange(Vec<Move>),
    /// Sends ranges of the one operand. The result is made of the received ranges.
    Exchange {
        collective: CollectiveId,
        axes: Vec<AxisId>,
        sends: Vec<Piece>,
        receives: Vec<Piece>,
        manner: Manner,
    },
}

/// How an exchange is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Manner {
    pub stream: Stream,
    /// If the library does it, there is one send, of the whole operand, and one receive, of the whole result.
    pub library: Option<(LibraryOp, DType)>,
}

impl Manner {
    pub const PLAIN: Self = Self { stream: Stream::Compute, library: None };
}

/// A strided copy; all numbers count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Move {
    pub operand: usize,
    pub extents: Vec<u64>,
    pub from: Strided,
    pub to: Strided,
    /// Where the source begins, if that differs from device to device.
    pub shift: Option<Shift>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Strided {
    pub offset: i64,
    pub strides: Vec<i64>,
}

/// A number of bytes in the device's table, and a power of two that divides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shift {
    pub slot: SlotId,
    pub alignment: u64,
}

/// Consecutive elements that go to, or come from, one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub peer: Peer,
    pub offset: u64,
    pub elements: u64,
}

/// One entry as one device runs it.
#[derive(Clone, Debug)]
pub struct LocalEntry {
    pub graph: Graph<LocalOp>,
    pub inputs: usize,
    pub outputs: Vec<ValueId>,
    pub writes: Vec<(StorageId, ValueId)>,
    /// Every result of 16 bits is rounded, even inside a kernel. Devices with different programs fuse differently, and replicas
    /// would disagree if one rounded a value that another kept wide.
    pub always_rounds: bool,
}

impl LocalEntry {
    /// What must be computed: the results, and the exchanges, which other devices count on.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> + '_ {
        let exchanges = self.graph.nodes().filter(|(_, node)| matches!(node.op, LocalOp::Exchange { .. }));
        self.outputs
            .iter()
            .copied()
            .chain(self.writes.iter().map(|write| write.1))
            .chain(exchanges.map(|(value, _)| value))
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

impl fmt::Display for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operand, extents, from, to, shift } = self;
        let shift = shift.map(|shift| format!(" + {}", shift.slot)).unwrap_or_default();
        write!(f, "{extents:?} of operand {operand} from {}{shift} by {:?}", from.offset, from.strides)?;
        write!(f, " to {} by {:?}", to.offset, to.strides)
    }
}

impl fmt::Display for Piece {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}..{}", self.peer, self.offset, self.offset + self.elements)
    }
}
