//! Counts what devices send, with one pass over a program however many devices run it.

use super::{Exchange, InstructionKind, LibraryCall, Peer, Plan, Procedure};
use crate::ids::AxisId;
use crate::layout::Mesh;
use crate::units::Bytes;
use rustc_hash::FxHashMap;

impl Plan {
    /// The most that any device sends in one call of `entry`.
    pub fn most_sent(&self, entry: usize) -> Bytes {
        let procedures = self.programs.iter().map(|program| &program.procedures[entry]);
        let by_program: Vec<_> = procedures.map(|procedure| ProcedureTraffic::of(&self.mesh, procedure)).collect();
        let by_rank = (0..self.ranks.len()).map(|rank| by_program[self.ranks[rank].program].sent(&self.mesh, rank));
        by_rank.max().unwrap_or_default()
    }

    /// The bytes that `rank` sends to other devices in one call of `entry`.
    pub fn sent_bytes(&self, entry: usize, rank: usize) -> Bytes {
        ProcedureTraffic::of(&self.mesh, &self.program(rank).procedures[entry]).sent(&self.mesh, rank)
    }
}

/// What a procedure sends, in a form that holds for every rank that runs it.
struct ProcedureTraffic<'a> {
    by_axes: FxHashMap<&'a [AxisId], GroupTraffic<'a>>,
}

impl<'a> ProcedureTraffic<'a> {
    fn of(mesh: &Mesh, procedure: &'a Procedure) -> Self {
        let mut by_axes: FxHashMap<_, GroupTraffic> = FxHashMap::default();
        for (instruction, count) in procedure.instruction_counts() {
            match &instruction.kind {
                InstructionKind::Exchange(exchange) => {
                    let group_size = mesh.group_size(&exchange.axes);
                    by_axes.entry(&exchange.axes[..]).or_default().add_exchange(exchange, group_size, count);
                }
                InstructionKind::Library(call) => by_axes.entry(&call.axes[..]).or_default().add_call(call, count),
                _ => {}
            }
        }
        Self { by_axes }
    }

    fn sent(&self, mesh: &Mesh, rank: usize) -> Bytes {
        self.by_axes.iter().map(|(axes, group)| group.sent(mesh.group_size(axes), mesh.group_rank(rank, axes))).sum()
    }
}

/// What a procedure sends within the groups along one list of axes.
#[derive(Default)]
struct GroupTraffic<'a> {
    /// All that its exchanges send.
    exchanged: Bytes,
    /// How much of that is addressed to each group rank by number, which is no traffic for that rank itself.
    addressed_to: FxHashMap<usize, Bytes>,
    /// Each distinct library call, with how often it is made.
    calls: Vec<(&'a LibraryCall, u64)>,
}

impl<'a> GroupTraffic<'a> {
    fn add_exchange(&mut self, exchange: &Exchange, group_size: usize, count: u64) {
        for send in &exchange.sends {
            match send.peer {
                // This is a local copy on every rank.
                Peer::Ahead(steps) if steps % group_size == 0 => continue,
                Peer::Ahead(_) => {}
                Peer::Member(group_rank) => *self.addressed_to.entry(group_rank).or_default() += send.bytes * count,
            }
            self.exchanged += send.bytes * count;
        }
    }

    fn add_call(&mut self, call: &'a LibraryCall, count: u64) {
        for (known, known_count) in &mut self.calls {
            let has_same_size = known.dtype == call.dtype && known.expected_elements() == call.expected_elements();
            if known.operation == call.operation && has_same_size {
                *known_count += count;
                return;
            }
        }
        self.calls.push((call, count));
    }

    fn sent(&self, group_size: usize, group_rank: usize) -> Bytes {
        let to_itself = self.addressed_to.get(&group_rank).copied().unwrap_or_default();
        let by_library: Bytes = self.calls.iter().map(|&(call, count)| call.sent(group_size, group_rank) * count).sum();
        self.exchanged - to_itself + by_library
    }
}
