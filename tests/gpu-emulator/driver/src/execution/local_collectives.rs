//! Matches the NCCL calls of ranks that are all in this process, and moves their data.
//!
//! A call is pending from when its stream reaches it. On each connection, the oldest pending calls of the ranks belong
//! together.

use crate::failure::{DriverResult, Rule};
use crate::state::nccl::Network;
use crate::state::nccl::call::{NcclCall, Operation, PendingCall};
use crate::state::nccl::connection::NcclConnection;
use crate::state::nccl::elements::Reduction;
use crate::system::System;

impl Network {
    /// The oldest calls on the connection of `call`, if all are there: a send and its receive, or one for each rank.
    fn matching_calls(&self, call: &NcclCall) -> DriverResult<Option<Vec<PendingCall>>> {
        let ranks = self.communicators.get(call.communicator)?.ranks();
        Ok(match call.connection() {
            NcclConnection::AllRanks => {
                (0..ranks).map(|rank| self.oldest_pending(call, |other| other.rank == rank)).collect()
            }
            NcclConnection::Pair { from, to } => {
                let ends = [Operation::Send { to }, Operation::Receive { from }];
                ends.iter().map(|&end| self.oldest_pending(call, |other| other.operation == end)).collect()
            }
        })
    }

    /// The oldest pending call on the connection of `call` that is `wanted`.
    fn oldest_pending(&self, call: &NcclCall, wanted: impl Fn(&NcclCall) -> bool) -> Option<PendingCall> {
        for pending in &self.pending {
            let other = &pending.call;
            if other.communicator == call.communicator && other.connection() == call.connection() && wanted(other) {
                return Some(pending.clone());
            }
        }
        None
    }
}

impl System {
    /// Carries out the oldest calls on the connection of `call`, if every rank has made its own.
    pub(super) fn complete_if_matched(&mut self, call: &NcclCall) -> DriverResult {
        let Some(matched) = self.network.matching_calls(call)? else {
            return Ok(());
        };
        let calls: Vec<_> = matched.iter().map(|pending| &pending.call).collect();
        self.exchange(&calls)?;
        let tasks: Vec<_> = matched.iter().map(|pending| pending.task).collect();
        self.tasks.merge_clocks(&tasks);
        // What was touched on a device counts as touched by the task of the rank that is on it.
        for PendingCall { task, call, .. } in &matched {
            let context = self.network.members.get(call.member)?.context;
            let device = self.contexts.get(context)?.device;
            self.check_races_on(device, Some(*task), &format!("NCCL's {:?}", call.operation))?;
        }
        self.retire_calls(|pending| matched.iter().any(|done| done.is_same_as(pending)));
        Ok(())
    }

    /// Moves the data of a send and its receive, or of one call for each rank in order.
    fn exchange(&mut self, calls: &[&NcclCall]) -> DriverResult {
        let first = calls[0];
        for other in &calls[1..] {
            let same_operation = first.connection() != NcclConnection::AllRanks || other.operation == first.operation;
            let agree = same_operation && other.count == first.count && other.element == first.element;
            Rule::MismatchedCollective.require(agree, format_args!("{first}, but {other}"))?;
        }
        let share = first.share_bytes();
        if share == 0 {
            return Ok(());
        }
        match first.operation {
            Operation::Send { .. } | Operation::Receive { .. } => {
                self.copy(calls[1].destination, first.source, share)?
            }
            Operation::AllGather => {
                for to in calls {
                    for from in calls {
                        self.copy(to.destination + (from.rank * share) as u64, from.source, share)?;
                    }
                }
            }
            Operation::AllReduce(reduction) => {
                let total = self.reduce_sources(calls, reduction, share)?;
                for to in calls {
                    self.memory_at(to.destination)?.write(to.destination, &total)?;
                }
            }
            Operation::ReduceScatter(reduction) => {
                let total = self.reduce_sources(calls, reduction, share * calls.len())?;
                for to in calls {
                    self.memory_at(to.destination)?.write(to.destination, &total[to.rank * share..][..share])?;
                }
            }
        }
        Ok(())
    }

    /// Reduces the first `bytes` of every call's source, in the order of the ranks.
    fn reduce_sources(&mut self, calls: &[&NcclCall], reduction: Reduction, bytes: usize) -> DriverResult<Vec<u8>> {
        let first = calls[0];
        let mut total = self.memory_at(first.source)?.read(first.source, bytes)?.to_vec();
        for other in &calls[1..] {
            let operand = self.memory_at(other.source)?.read(other.source, bytes)?;
            first.element.reduce(reduction, &mut total, operand);
        }
        Ok(total)
    }
}
