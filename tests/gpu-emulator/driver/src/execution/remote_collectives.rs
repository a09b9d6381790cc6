//! NCCL calls on communicators whose ranks may be in several processes.
//!
//! Each call that a stream reaches writes one message to the communicator's file transport: a header, and the data that
//! it sends. It completes once the messages of all the calls that match it are there too.

use crate::failure::{DriverResult, Rule};
use crate::state::nccl::call::{NcclCall, Operation, PendingCall};
use crate::state::nccl::connection::NcclConnection;
use crate::state::nccl::file_transport::{RECEIVER, SENDER};
use crate::system::System;

fn endpoint(call: &NcclCall) -> usize {
    match call.operation {
        Operation::Send { .. } => SENDER,
        Operation::Receive { .. } => RECEIVER,
        _ => call.rank,
    }
}

/// What matching calls must agree on. A send and its receive differ in their operation, so they leave it out.
fn header(call: &NcclCall) -> String {
    let operation = (call.connection() == NcclConnection::AllRanks).then_some(call.operation);
    format!("{operation:?} of {} × {:?}\n", call.count, call.element)
}

/// What `call` writes to its destination, given the data that each endpoint sent.
fn received_bytes(call: &NcclCall, payloads: &[&[u8]]) -> Vec<u8> {
    match call.operation {
        Operation::Send { .. } => Vec::new(),
        Operation::Receive { .. } | Operation::AllGather => payloads.concat(),
        Operation::AllReduce(reduction) | Operation::ReduceScatter(reduction) => {
            let mut total = payloads[0].to_vec();
            for payload in &payloads[1..] {
                call.element.reduce(reduction, &mut total, payload);
            }
            // In a reduce-scatter the total has a share for each rank.
            let share = call.share_bytes();
            let start = if total.len() > share { call.rank * share } else { 0 };
            total[start..][..share].to_vec()
        }
    }
}

impl System {
    /// If the call's communicator has a file transport, writes the call's message and returns its sequence number.
    pub(super) fn send_if_remote(&mut self, call: &NcclCall) -> DriverResult<Option<u64>> {
        let communicator = self.network.communicators.get(call.communicator)?;
        if communicator.transport.is_none() {
            return Ok(None);
        }
        let shares = match call.operation {
            Operation::Receive { .. } => 0,
            Operation::ReduceScatter(_) => communicator.ranks(),
            _ => 1,
        };
        let payload_bytes = shares * call.share_bytes();
        let mut message = header(call).into_bytes();
        if payload_bytes > 0 {
            message.extend(self.memory_at(call.source)?.read(call.source, payload_bytes)?);
        }
        match &mut self.network.communicators.get_mut(call.communicator)?.transport {
            Some(transport) => transport.send(call.connection(), endpoint(call), &message).map(Some),
            None => Ok(None),
        }
    }

    /// Completes the pending calls for which the messages of all ranks have arrived.
    pub fn complete_remote_calls(&mut self) -> DriverResult {
        for pending in &self.network.pending.clone() {
            let communicator = self.network.communicators.get(pending.call.communicator)?;
            if let Some(sequence_number) = pending.sequence_number
                && let Some(transport) = &communicator.transport
                && let Some(messages) = transport.receive_all(pending.call.connection(), sequence_number)
            {
                self.complete_remote_call(pending, &messages)?;
            }
        }
        Ok(())
    }

    fn complete_remote_call(&mut self, pending: &PendingCall, messages: &[Vec<u8>]) -> DriverResult {
        let call = &pending.call;
        let header = header(call);
        let mut payloads = Vec::new();
        for message in messages {
            let Some(payload) = message.strip_prefix(header.as_bytes()) else {
                return Err(Rule::MismatchedCollective.broken(format_args!("{call}, but another process does not")));
            };
            payloads.push(payload);
        }
        let received = received_bytes(call, &payloads);
        if !received.is_empty() {
            self.memory_at(call.destination)?.write(call.destination, &received)?;
        }
        self.check_races(Some(pending.task), "a call of NCCL")?;
        self.retire_calls(|other| other.is_same_as(pending));
        Ok(())
    }
}
