//! Runs queued commands. Nothing runs until the host waits, and then only as much as that wait needs.

mod local_collectives;
mod remote_collectives;

use std::ops::Range;

use tg_gpu_emulator::{Footprint, Launch};

use crate::failure::{DriverResult, Rule};
use crate::state::command::StreamCommand;
use crate::state::nccl::call::{NcclCall, PendingCall};
use crate::state::stream::QueuedCommand;
use crate::state::task_id::TaskId;
use crate::system::{Locked, System};

impl Locked {
    /// Runs one task, if any can run.
    pub fn step(&mut self) -> DriverResult {
        if self.network.waits_for_other_processes() {
            self.complete_remote_calls()?;
        }
        let Some((id, QueuedCommand { context, command, .. })) = self.tasks.start_next() else {
            return Ok(());
        };
        self.note_activity();
        let device = self.contexts.get(context)?.device;
        self.execute(id, device, command).map_err(|failure| failure.within(format_args!("on GPU {device}")))
    }

    /// Runs tasks until `wanted` have finished, and no further.
    pub fn finish(&mut self, wanted: &[TaskId]) -> DriverResult {
        for &id in wanted {
            while self.tasks.is_pending(id) {
                if !self.wait_for_progress(id)? {
                    return Err(Rule::Deadlock.broken(self.network.describe_waits()));
                }
                // Another host thread may have finished the task during the wait.
                if self.tasks.is_pending(id) {
                    self.step()?;
                }
            }
        }
        self.tasks.observe(wanted);
        Ok(())
    }

    /// Blocks until some task can run or `wanted` has finished. Returns false if neither happens in time.
    fn wait_for_progress(&mut self, wanted: TaskId) -> DriverResult<bool> {
        let can_progress = |system: &System| system.tasks.any_ready() || !system.tasks.is_pending(wanted);
        if !self.network.waits_for_other_processes() {
            return Ok(self.wait_until(can_progress));
        }
        self.poll_until(|system| {
            system.complete_remote_calls()?;
            Ok(can_progress(system))
        })
    }
}

/// A buffer of the host, as the list of ranges that a footprint takes.
fn host_ranges(address: usize, bytes: usize) -> Vec<Range<u64>> {
    let range = address as u64..(address + bytes) as u64;
    vec![range]
}

impl System {
    fn execute(&mut self, id: TaskId, device: usize, command: StreamCommand) -> DriverResult {
        let what = command.to_string();
        let memory = &mut self.devices[device].memory;
        match command {
            StreamCommand::Marker => {}
            StreamCommand::Launch { module, kernel, launch, params } => {
                // The module may have been unloaded since a graph captured the launch.
                self.modules.get(module)?;
                let seed = self.tasks.random.u64(..);
                kernel.launch(&Launch { seed, ..launch }, &params, memory)?;
            }
            StreamCommand::Fill { to, pattern, count } => memory.write(to, &pattern.repeat(count))?,
            StreamCommand::Upload { to, from_pinned, bytes } => {
                memory.write(to, self.pinned.bytes(from_pinned, bytes)?)?;
                let host_reads = Footprint::new(host_ranges(from_pinned, bytes), Vec::new());
                self.check_footprint(Some(id), &what, host_reads)?;
            }
            StreamCommand::Download { to_pinned, from, bytes } => {
                self.pinned.bytes(to_pinned, bytes)?.copy_from_slice(memory.read(from, bytes)?);
                let host_writes = Footprint::new(Vec::new(), host_ranges(to_pinned, bytes));
                self.check_footprint(Some(id), &what, host_writes)?;
            }
            StreamCommand::Copy { to, from, bytes } => self.copy(to, from, bytes)?,
            StreamCommand::Communicate(calls) => return self.start_nccl_calls(id, calls),
        }
        self.check_races(Some(id), &what)?;
        self.tasks.complete(id);
        Ok(())
    }

    /// Starts the task that makes `calls`. It completes when the last of them has been matched.
    fn start_nccl_calls(&mut self, task: TaskId, mut calls: Vec<NcclCall>) -> DriverResult {
        // The calls of a rank that has been aborted do nothing.
        calls.retain(|call| self.network.members.get(call.member).is_ok());
        if calls.is_empty() {
            self.tasks.complete(task);
        }
        let mut local_calls = Vec::new();
        for (index, call) in calls.into_iter().enumerate() {
            let sequence_number = self.send_if_remote(&call)?;
            if sequence_number.is_none() {
                local_calls.push(call.clone());
            }
            self.network.pending.push(PendingCall { task, index, sequence_number, call });
        }
        self.check_races(Some(task), "a call of NCCL")?;
        for call in &local_calls {
            self.complete_if_matched(call)?;
        }
        Ok(())
    }
}
