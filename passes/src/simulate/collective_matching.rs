//! Matches the calls that a whole group begins together: library calls, and calls of routines that communicate.
//!
//! The ranks of a group make such calls in the same order, so the n-th of each is one rendezvous. A library call takes
//! the time that was fitted to the library. Its bytes are counted on the links that a ring would cross, but they hold
//! up no exchange. Library calls of different streams do share a rank's network.

use super::fair_sharing::SharedLinks;
use super::{ListContext, RankInstruction};
use rustc_hash::FxHashMap;
use tg_ir::ids::AxisId;
use tg_ir::plan::{InstructionKind, LibraryOp};
use tg_topology::LinkChannel;

/// The matching calls of the simulated ranks of a group.
pub(super) struct MatchedCalls {
    pub calls: Vec<RankInstruction>,
    /// How many have yet to arrive.
    pub missing: usize,
    /// Whether it is a library call among several machines.
    pub uses_network: bool,
}

/// Groups that have the same representatives are simulated as one.
#[derive(PartialEq, Eq, Hash)]
struct GroupClass<'a> {
    axes: &'a [AxisId],
    /// Sorted, and each once.
    representatives: Vec<usize>,
}

/// What a rank sends in all its library calls within one group.
#[derive(Default)]
struct LibraryTraffic {
    /// The bytes that go around rings.
    ring_bytes: f64,
    /// The bytes that are spread over the whole group.
    all_to_all_bytes: f64,
}

#[derive(Default)]
pub(super) struct MatchedCollectives<'a> {
    pub rendezvous: Vec<MatchedCalls>,
    /// The numbers of each class's rendezvous, in order.
    rendezvous_by_class: FxHashMap<GroupClass<'a>, Vec<usize>>,
}

impl<'a> MatchedCollectives<'a> {
    /// Adds the group calls of `rank`, and the traffic of those that are library calls.
    pub fn add_rank(&mut self, context: &ListContext<'a>, rank: usize, links: &mut SharedLinks) {
        let mesh = &context.plan.mesh;
        let program = context.patterns.of_rank(context.plan, rank);
        let mut calls_by_axes: FxHashMap<&[AxisId], Vec<usize>> = FxHashMap::default();
        for call in &program.group_calls {
            calls_by_axes.entry(call.axes).or_default().push(call.index);
        }

        for (axes, calls) in calls_by_axes {
            let group = mesh.group(rank, axes);
            let mut representatives: Vec<usize> =
                group.iter().map(|&peer| context.symmetry.representative[peer]).collect();
            representatives.sort_unstable();
            representatives.dedup();
            let participants = representatives.len();
            let sequence = self.rendezvous_by_class.entry(GroupClass { axes, representatives }).or_default();

            let crosses_machines =
                group.iter().any(|&peer| context.locate(peer).machine != context.locate(rank).machine);
            let mut traffic = LibraryTraffic::default();
            for (position, index) in calls.into_iter().enumerate() {
                if position == sequence.len() {
                    sequence.push(self.rendezvous.len());
                    let uses_network =
                        crosses_machines && matches!(*program.instructions[index].kind, InstructionKind::Library(_));
                    self.rendezvous.push(MatchedCalls { calls: Vec::new(), missing: participants, uses_network });
                }
                self.rendezvous[sequence[position]].calls.push(RankInstruction { rank, index });
                if let InstructionKind::Library(call) = &*program.instructions[index].kind {
                    let bytes = call.sent(group.len(), mesh.group_rank(rank, axes)).0 as f64;
                    if call.operation == LibraryOp::AllToAll {
                        traffic.all_to_all_bytes += bytes;
                    } else {
                        traffic.ring_bytes += bytes;
                    }
                }
            }
            if traffic.ring_bytes > 0.0 || traffic.all_to_all_bytes > 0.0 {
                traffic.add_to_links(context, rank, &group, links);
            }
        }
    }
}

impl LibraryTraffic {
    /// Counts the bytes on the links of the machine of `rank`, which sends them.
    fn add_to_links(&self, context: &ListContext, rank: usize, group: &[usize], links: &mut SharedLinks) {
        let topology = context.topology;
        let sender = context.locate(rank);
        let machine = sender.machine;
        let local_ranks: Vec<usize> =
            group.iter().copied().filter(|&peer| context.locate(peer).machine == machine).collect();
        let remote_ranks = group.len() - local_ranks.len();

        // Each local rank takes one of the rings out of the machine, and passes the others to the next local rank.
        let ring_bytes_leaving = if remote_ranks > 0 { self.ring_bytes / local_ranks.len() as f64 } else { 0.0 };
        let next_in_ring = local_ranks.iter().copied().cycle().skip_while(|&peer| peer != rank).nth(1);
        let bytes_per_peer = self.all_to_all_bytes / (group.len() - 1) as f64;

        for &peer in &local_ranks {
            let ring_bytes = if Some(peer) == next_in_ring { self.ring_bytes - ring_bytes_leaving } else { 0.0 };
            for &hop in topology.hops_inside(sender, context.locate(peer).slot) {
                links.add_uncontended(topology, LinkChannel { machine, hop }, bytes_per_peer + ring_bytes);
            }
        }
        // As much comes back from other machines as goes out to them.
        let bytes_leaving = ring_bytes_leaving + bytes_per_peer * remote_ranks as f64;
        for &hop in topology.hops_to_network(sender) {
            links.add_uncontended(topology, LinkChannel { machine, hop }, bytes_leaving);
            links.add_uncontended(topology, LinkChannel { machine, hop: hop.reversed() }, bytes_leaving);
        }
    }
}
