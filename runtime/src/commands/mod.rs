//! A plan's instructions as the commands that one device runs: calls unrolled, tables applied, peers named by rank, and
//! each transfer matched with its other end. All of this is worked out once, at load.

mod builder;
mod fallback;
mod lower;
mod ragged;

pub use fallback::{device_memory, fallback_scratch};
pub use lower::lower_plan;

use ragged::RaggedExchange;
use tg_ir::ids::{AxisId, EventId, KernelId};
use tg_ir::plan::{InstructionPosition, LibraryCall, Stream};

/// For each entry and each rank, its commands. A rank of another process has none.
pub type CommandLists = Vec<Vec<Vec<DeviceCommand>>>;

#[derive(Debug)]
pub struct DeviceCommand {
    pub stream: Stream,
    pub kind: CommandKind,
    /// The instruction that it is part of.
    pub position: InstructionPosition,
}

/// Addresses are offsets into the device's arena.
#[derive(Debug)]
pub enum CommandKind {
    Launch {
        kernel: KernelId,
        buffers: Vec<u64>,
    },
    Copy {
        from: u64,
        to: u64,
        bytes: u64,
    },
    Exchange(RankExchange),
    /// Its addresses are plain offsets.
    Library(LibraryCall),
    Record(EventId),
    Wait(EventId),
    /// Its body is the next `length` commands.
    While {
        condition: u64,
        length: usize,
        most_rounds: u64,
    },
}

impl CommandKind {
    /// Whether the host must read the device's memory to know what to queue.
    pub fn depends_on_data(&self) -> bool {
        matches!(self, Self::While { .. } | Self::Exchange(RankExchange { ragged: Some(_), .. }))
    }
}

/// One rank's sends and receives in an exchange. Transfers to itself have become copies.
#[derive(Debug, Default)]
pub struct RankExchange {
    pub rank: usize,
    /// The number of its command, which tells this exchange from the rank's others in the entry.
    pub id: usize,
    pub axes: Vec<AxisId>,
    pub sends: Vec<PeerTransfer>,
    pub receives: Vec<PeerTransfer>,
    pub ragged: Option<RaggedExchange>,
    /// In a loop, how often it has run before.
    pub round: u64,
}

/// A transfer between two devices.
#[derive(Clone, Copy, Debug)]
pub struct PeerTransfer {
    pub from: TransferEnd,
    pub to: TransferEnd,
    pub bytes: u64,
}

/// Of an end in another process, only `rank` and `group_rank` are known.
#[derive(Clone, Copy, Debug)]
pub struct TransferEnd {
    pub rank: usize,
    pub group_rank: usize,
    /// The [`RankExchange::id`] at this end.
    pub exchange: usize,
    pub stream: Stream,
    pub offset: u64,
    /// Where the bytes would be if the distinct ranges that the exchange sends, or receives, lay end to end.
    pub staging_offset: u64,
}

/// Whether the transport has a library of collectives, as NCCL is. If not, library calls become exchanges and kernels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CollectiveLibrary {
    Present,
    Absent,
}

/// Every exchange of every rank.
pub fn exchanges(lists: &CommandLists) -> impl Iterator<Item = &RankExchange> {
    lists.iter().flatten().flatten().filter_map(|command| match &command.kind {
        CommandKind::Exchange(exchange) => Some(exchange),
        _ => None,
    })
}
