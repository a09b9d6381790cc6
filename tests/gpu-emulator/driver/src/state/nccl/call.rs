//! A send, receive or collective, as one rank asks for it.

use std::fmt;

use super::communicator::{Communicator, Member};
use super::connection::NcclConnection;
use super::elements::{Element, Reduction};
use crate::handles::Handle;
use crate::state::task_id::TaskId;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Send { to: usize },
    Receive { from: usize },
    AllReduce(Reduction),
    AllGather,
    ReduceScatter(Reduction),
}

#[derive(Clone)]
pub struct NcclCall {
    pub member: Handle<Member>,
    pub communicator: Handle<Communicator>,
    pub rank: usize,
    pub operation: Operation,
    pub element: Element,
    /// The elements in one rank's share.
    pub count: usize,
    pub source: u64,
    pub destination: u64,
}

impl NcclCall {
    pub fn connection(&self) -> NcclConnection {
        match self.operation {
            Operation::Send { to } => NcclConnection::Pair { from: self.rank, to },
            Operation::Receive { from } => NcclConnection::Pair { from, to: self.rank },
            _ => NcclConnection::AllRanks,
        }
    }

    pub fn share_bytes(&self) -> usize {
        self.count.saturating_mul(self.element.bytes())
    }
}

impl fmt::Display for NcclCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let NcclCall { rank, communicator, operation, count, element, .. } = self;
        write!(f, "rank {rank} of communicator {:#x} calls {operation:?} on {count} × {element:?}", communicator.0)
    }
}

/// A call that its stream has reached, and that waits for other ranks.
#[derive(Clone)]
pub struct PendingCall {
    pub task: TaskId,
    /// The position of the call in its task.
    pub index: usize,
    /// Its number on its connection, if it goes through a file transport.
    pub sequence_number: Option<u64>,
    pub call: NcclCall,
}

impl PendingCall {
    pub fn is_same_as(&self, other: &PendingCall) -> bool {
        self.task == other.task && self.index == other.index
    }
}
