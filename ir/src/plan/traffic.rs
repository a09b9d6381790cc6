//! Counts what devices send, with one pass over a program however many devices run it.

use super::{InstructionKind, LibraryCall, Peer, Plan, Procedure};
use crate::ids::AxisId;
use crate::layout::Mesh;
use crate::units::Bytes;
use rustc_hash::FxHashMap;

/// What a procedure sends within one kind of group.
#[derive(Default)]
struct Group<'a> {
    total: Bytes,
    /// The part of the total that goes to each member by number, which is no traffic for that member itself.
    to_member: FxHashMap<usize, Bytes>,
    /// Each distinct library call, with how often it is made.
    calls: Vec<(&'a LibraryCall, u64)>,
}

pub(super) struct Traffic<'a>(FxHashMap<&'a [AxisId], Group<'a>>);

impl<'a> Traffic<'a> {
    pub fn of(plan: &Plan, procedure: &'a Procedure) -> Self {
        let mut groups: FxHashMap<_, Group> = FxHashMap::default();
        for (instruction, count) in procedure.counted() {
            match &instruction.kind {
                InstructionKind::Exchange(exchange) => {
                    let group = groups.entry(&exchange.axes[..]).or_default();
                    let size = plan.mesh.group_size(&exchange.axes);
                    for send in &exchange.sends {
                        match send.peer {
                            Peer::Ahead(steps) if steps % size == 0 => continue,
                            Peer::Ahead(_) => {}
                            Peer::Member(member) => *group.to_member.entry(member).or_default() += send.bytes * count,
                        }
                        group.total += send.bytes * count;
                    }
                }
                InstructionKind::Library(call) => {
                    let calls = &mut groups.entry(&call.axes[..]).or_default().calls;
                    let form = |call: &LibraryCall| (call.operation, call.dtype, call.elements);
                    match calls.iter_mut().find(|known| form(known.0) == form(call)) {
                        Some(known) => known.1 += count,
                        None => calls.push((call, count)),
                    }
                }
                _ => {}
            }
        }
        Self(groups)
    }

    pub fn sent(&self, mesh: &Mesh, rank: usize) -> Bytes {
        let within = |(axes, group): (&&[AxisId], &Group)| {
            let (size, member) = (mesh.group_size(axes), mesh.group_rank(rank, axes));
            let by_library: Bytes = group.calls.iter().map(|(call, count)| call.sent(size, member) * *count).sum();
            group.total - group.to_member.get(&member).copied().unwrap_or_default() + by_library
        };
        self.0.iter().map(within).sum()
    }
}
