//! The state of NCCL: communicators, their ranks, and the calls that wait for other ranks.

pub mod call;
pub mod communicator;
pub mod connection;
pub mod elements;
pub mod file_transport;

use std::ffi::c_int;

use call::PendingCall;
use communicator::{Communicator, Member};

use crate::handles::Table;

/// `ncclInvalidUsage`
pub const INVALID_USAGE: c_int = 5;

#[derive(Default)]
pub struct Network {
    pub members: Table<Member>,
    pub communicators: Table<Communicator>,
    /// Oldest first.
    pub pending: Vec<PendingCall>,
    pub ids_issued: u64,
}

impl Network {
    pub fn describe_waits(&self) -> String {
        let waits: Vec<_> = self.pending.iter().map(|pending| pending.call.to_string()).collect();
        format!("no stream can advance: {}", waits.join("; "))
    }

    pub fn waits_for_other_processes(&self) -> bool {
        self.pending.iter().any(|pending| pending.sequence_number.is_some())
    }
}
