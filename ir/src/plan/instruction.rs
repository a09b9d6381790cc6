//! The instructions that the runtime interprets.

use super::{ArenaAddress, LibraryCall, Stream};
use crate::graph::Origin;
use crate::ids::{AxisId, CollectiveId, EventId, KernelId, RoutineId};
use crate::layout::Mesh;
use crate::units::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Instruction {
    pub stream: Stream,
    #[serde(rename = "action")]
    pub kind: InstructionKind,
    pub origin: Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum InstructionKind {
    /// One address for each argument of the kernel's nest.
    Launch {
        kernel: KernelId,
        buffers: Vec<ArenaAddress>,
    },
    /// Within the device. The two ranges do not overlap.
    Copy {
        from: ArenaAddress,
        to: ArenaAddress,
        bytes: Bytes,
    },
    Exchange(Exchange),
    Library(LibraryCall),
    /// Events are numbered from 0 in each list. Each is recorded once, earlier in the list than its waits.
    Record(EventId),
    Wait(EventId),
    /// Runs a routine of the procedure. It is in the main list. On its own stream and on each that the routine uses, the
    /// call comes after all that precedes it, and before all that follows.
    Call {
        routine: RoutineId,
        bases: Vec<u64>,
    },
    /// Runs the `length` instructions that follow for as long as the i32 at `condition` is not zero, and at most
    /// `most_rounds` times. They are launches, copies and library calls, on the compute stream as this is. All ranks of
    /// their groups must find the same condition. Predicted times and traffic assume that it is zero.
    While {
        condition: ArenaAddress,
        length: usize,
        most_rounds: u64,
    },
}

/// For each instruction of a list, whether it is in the body of a loop.
pub fn in_loops<'a>(list: impl IntoIterator<Item = &'a InstructionKind>) -> impl Iterator<Item = bool> {
    list.into_iter().scan(0, |left: &mut usize, kind| {
        let is_in_loop = *left > 0;
        *left = match kind {
            InstructionKind::While { length, .. } => *length,
            _ => left.saturating_sub(1),
        };
        Some(is_in_loop)
    })
}

impl InstructionKind {
    /// The kernel that the instruction may launch.
    pub fn kernel(&self) -> Option<KernelId> {
        match self {
            Self::Launch { kernel, .. } => Some(*kernel),
            Self::Library(call) => call.adder,
            _ => None,
        }
    }

    /// The collective that an exchange or a library call serves, and its group.
    pub fn collective(&self) -> Option<(CollectiveId, &[AxisId])> {
        match self {
            Self::Exchange(Exchange { collective, axes, .. }) | Self::Library(LibraryCall { collective, axes, .. }) => {
                Some((*collective, axes))
            }
            _ => None,
        }
    }
}

/// Sends and receives within a group, which all proceed at once. The exchange ends when the received bytes have
/// arrived and the sent ones may be overwritten.
///
/// Transfers from one device to another match in order, and none is empty. A device may be its own peer, which is a
/// local copy and counts as no traffic. A device with nothing to send or receive leaves the exchange out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exchange {
    pub collective: CollectiveId,
    /// The group: see [`Mesh::group`].
    pub axes: Vec<AxisId>,
    pub sends: Vec<Transfer>,
    pub receives: Vec<Transfer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transfer {
    pub peer: Peer,
    #[serde(rename = "place")]
    pub address: ArenaAddress,
    pub bytes: Bytes,
}

/// A rank of the group, named so that devices can share a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Peer {
    /// The one that has this [group rank](Mesh::group_rank).
    Member(usize),
    /// This many ranks after the device itself, going round.
    Ahead(usize),
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Member(group_rank) => write!(f, "#{group_rank}"),
            Self::Ahead(steps) => write!(f, "+{steps}"),
        }
    }
}

impl Peer {
    /// The peer's index in the group of `rank` along `axes`.
    pub fn group_rank(self, mesh: &Mesh, rank: usize, axes: &[AxisId]) -> usize {
        match self {
            Self::Member(group_rank) => group_rank,
            Self::Ahead(steps) => (mesh.group_rank(rank, axes) + steps) % mesh.group_size(axes),
        }
    }

    pub fn rank(self, mesh: &Mesh, rank: usize, axes: &[AxisId]) -> usize {
        mesh.peer(rank, axes, self.group_rank(mesh, rank, axes))
    }
}
