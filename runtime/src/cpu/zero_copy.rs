//! Zero-copy I/O: lets kernels work on the caller's inputs and outputs where they lie, in the place of a range of the arena.
//!
//! That changes nothing if the range belongs to one tensor alone, no access crosses its ends, no peer reads it, and it is
//! not written if it is an input. The compiler sees to that where it can, and this checks it at load.

use crate::commands::{CommandKind, CommandLists, DeviceCommand, PeerTransfer};
use std::ops::Range;
use tg_ir::plan::{Plan, Port, RaggedRows, ZERO_COPY_MIN_BYTES};

/// For each entry and each rank, the ranges of the inputs and outputs that the caller may supply.
pub fn eligible_ranges(plan: &Plan, lists: &CommandLists) -> Vec<Vec<Vec<Range<u64>>>> {
    let mut entries = Vec::new();
    for (entry, ranks) in lists.iter().enumerate() {
        let ranks = ranks.iter().enumerate();
        entries.push(ranks.map(|(rank, commands)| eligible_ranges_of_rank(plan, entry, rank, commands)).collect());
    }
    entries
}

fn eligible_ranges_of_rank(plan: &Plan, entry: usize, rank: usize, commands: &[DeviceCommand]) -> Vec<Range<u64>> {
    let program = plan.program(rank);
    let signature = &plan.entries[entry];
    let procedure = &program.procedures[entry];
    let inputs = shard_ranges(plan, rank, signature.inputs.iter(), &procedure.inputs);
    let outputs = shard_ranges(plan, rank, signature.fetched(), &procedure.outputs);
    let stored = shard_ranges(plan, rank, plan.storage.iter().map(|stored| &stored.port), &program.storage);

    let mut eligible = Vec::new();
    for (number, range) in inputs.iter().chain(&outputs).enumerate() {
        if range.end - range.start < ZERO_COPY_MIN_BYTES {
            continue;
        }
        // The range overlaps itself, and must overlap nothing else.
        let tensors_in_range = inputs.iter().chain(&outputs).chain(&stored).filter(|other| overlap(range, other));
        let candidate = ZeroCopyCandidate { range, is_input: number < inputs.len() };
        if tensors_in_range.count() == 1 && commands.iter().all(|command| candidate.allows(plan, command)) {
            eligible.push(range.clone());
        }
    }
    eligible
}

/// Where the rank's shard of each port is in its arena.
fn shard_ranges<'a>(
    plan: &Plan,
    rank: usize,
    ports: impl Iterator<Item = &'a Port>,
    offsets: &[u64],
) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    for (port, &offset) in ports.zip(offsets) {
        let elements = port.shard(&plan.mesh, rank).map_or(0, |shard| shard.elements());
        ranges.push(offset..offset + elements * port.ty.dtype.size());
    }
    ranges
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

struct ZeroCopyCandidate<'a> {
    range: &'a Range<u64>,
    is_input: bool,
}

impl ZeroCopyCandidate<'_> {
    /// Whether the command would do the same with the range moved out of the arena.
    fn allows(&self, plan: &Plan, command: &DeviceCommand) -> bool {
        match &command.kind {
            CommandKind::Launch { kernel, buffers } => {
                let mut arguments = plan.kernels[kernel.index()].nest.arguments().zip(buffers);
                arguments.all(|((buffer, is_written), &start)| {
                    self.allows_access(start, buffer.elements * buffer.dtype.size(), is_written)
                })
            }
            CommandKind::Copy { from, to, bytes } => {
                self.allows_access(*from, *bytes, false) && self.allows_access(*to, *bytes, true)
            }
            // Transports address the arena itself.
            CommandKind::Exchange(exchange) => {
                let is_sent = exchange.sends.iter().any(|send| self.overlaps(send.from.offset, send.bytes));
                let is_received =
                    exchange.receives.iter().any(|receive| self.overlaps(receive.to.offset, receive.bytes));
                let is_ragged_here = exchange.ragged.is_some_and(|ragged| {
                    let PeerTransfer { from, to, bytes } = ragged.own;
                    self.overlaps(from.offset, bytes)
                        || self.overlaps(to.offset, bytes)
                        || self.overlaps(ragged.counts, RaggedRows::count_bytes(ragged.group_size).0)
                });
                !is_sent && !is_received && !is_ragged_here
            }
            CommandKind::While { condition, .. } => !self.overlaps(*condition, size_of::<i32>() as u64),
            CommandKind::Library(_) => false,
            CommandKind::Record(_) | CommandKind::Wait(_) => true,
        }
    }

    fn overlaps(&self, start: u64, bytes: u64) -> bool {
        overlap(self.range, &(start..start + bytes))
    }

    fn allows_access(&self, start: u64, bytes: u64, is_write: bool) -> bool {
        if !self.overlaps(start, bytes) {
            return true;
        }
        let is_inside = self.range.start <= start && start + bytes <= self.range.end;
        is_inside && !(is_write && self.is_input)
    }
}
