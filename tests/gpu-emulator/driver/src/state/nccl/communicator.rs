//! Communicators and their ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use super::connection::NcclConnection;
use super::file_transport::FileTransport;
use crate::handles::Handle;
use crate::state::context::Context;
use crate::state::task_id::TaskId;

/// An `ncclUniqueId`. The stand-in keeps a serial number and the process in its first bytes.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct UniqueId([u8; 128]);

impl UniqueId {
    const SERIAL_BYTES: usize = size_of::<u64>();
    const USED_BYTES: usize = Self::SERIAL_BYTES + size_of::<u32>();

    pub fn new(serial: u64, process: u32) -> UniqueId {
        let mut bytes = [0; _];
        bytes[..Self::SERIAL_BYTES].copy_from_slice(&serial.to_le_bytes());
        bytes[Self::SERIAL_BYTES..Self::USED_BYTES].copy_from_slice(&process.to_le_bytes());
        UniqueId(bytes)
    }

    /// The name of the folder that the ranks of this communicator share.
    pub fn folder_name(&self) -> String {
        self.0[..Self::USED_BYTES].iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

/// An `ncclComm_t`: one rank of a communicator.
pub struct Member {
    pub context: Handle<Context>,
    /// Null until every rank of the parent has asked for the split that makes this member.
    pub communicator: Handle<Communicator>,
    pub rank: usize,
    /// Whether the member holds its device's primary context.
    pub retains_context: bool,
    /// How many splits this rank has asked for.
    pub splits: usize,
    /// The last task that uses this member.
    pub last: Option<TaskId>,
}

impl Member {
    pub fn new(context: Handle<Context>) -> Member {
        Member { context, communicator: Handle::NULL, rank: 0, retains_context: false, splits: 0, last: None }
    }
}

/// One rank's arguments to `ncclCommSplit`.
pub struct SplitRequest {
    pub color: c_int,
    pub key: c_int,
    pub rank: usize,
    pub child: Option<Handle<Member>>,
}

pub struct Communicator {
    pub id: Option<UniqueId>,
    /// Present if its ranks may be in several processes.
    pub transport: Option<FileTransport>,
    /// The device of each rank that has joined.
    pub devices: Vec<Option<usize>>,
    /// The ranks that have opened their end of each connection.
    pub connections: BTreeMap<NcclConnection, BTreeSet<usize>>,
    /// The requests for the first split, the second, and so on.
    pub splits: Vec<Vec<SplitRequest>>,
}

impl Communicator {
    pub fn new(id: Option<UniqueId>, ranks: usize) -> Communicator {
        let devices = vec![None; ranks];
        Communicator { id, transport: None, devices, connections: BTreeMap::new(), splits: Vec::new() }
    }

    pub fn ranks(&self) -> usize {
        self.devices.len()
    }

    /// Whether every rank has asked for the split with this index.
    pub fn has_split(&self, index: usize) -> bool {
        self.splits[index].len() == self.ranks()
    }
}
