//! The bytes that an instruction touches, and whether two instructions conflict.

use crate::plan::{ArenaAddress, InstructionKind, Plan, Transfer};
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct Access {
    pub place: ArenaAddress,
    pub bytes: u64,
    pub alignment: u64,
    pub writes: bool,
}

pub fn accesses(plan: &Plan, action: &InstructionKind) -> Vec<Access> {
    let plain = |place, bytes, writes| Access { place, bytes, alignment: 1, writes };
    let mut all: Vec<Access> = match action {
        InstructionKind::Launch { kernel, buffers } => {
            let nest = &plan.kernels[kernel.index()].nest;
            let each = nest.arguments().zip(buffers).map(|((buffer, writes), &place)| Access {
                place,
                bytes: buffer.elements * buffer.dtype.size(),
                alignment: buffer.alignment,
                writes,
            });
            each.collect()
        }
        InstructionKind::Copy { from, to, bytes } => vec![plain(*from, bytes.0, false), plain(*to, bytes.0, true)],
        InstructionKind::Exchange(exchange) => {
            let each = |writes| move |transfer: &Transfer| plain(transfer.place, transfer.bytes.0, writes);
            exchange.sends.iter().map(each(false)).chain(exchange.receives.iter().map(each(true))).collect()
        }
        InstructionKind::Library(call) => {
            let [read, written] = call.extents(plan.mesh.group_size(&call.axes));
            let typed = |access| Access { alignment: call.dtype.size(), ..access };
            vec![typed(plain(call.from, read.0, false)), typed(plain(call.to, written.0, true))]
        }
        InstructionKind::Record(_) | InstructionKind::Wait(_) | InstructionKind::Call { .. } => vec![],
    };
    all.retain(|access| access.bytes > 0);
    all
}

impl Plan {
    /// Whether a call of an entry of a verified plan writes to any param or state.
    pub fn changes_storage(&self, entry: usize) -> bool {
        self.ranks_by_program().into_iter().any(|ranks| {
            // The devices of one program have shards of equal extents, so the first stands for all.
            let rank = ranks[0];
            let program = self.program(rank);
            let mut stored = Vec::new();
            for (each, &offset) in self.storage.iter().zip(&program.storage) {
                let elements = each.port.shard(&self.mesh, rank).map_or(0, |shard| shard.elements());
                stored.extend((elements > 0).then(|| offset..offset + elements * each.port.ty.dtype.size()));
            }
            let all = program.procedures[entry].counted().flat_map(|(each, _)| accesses(self, &each.kind));
            // A base leads only to the values of a micro-batch.
            let mut written = all.filter(|access| access.writes && access.place.base.is_none());
            written.any(|access| {
                let start = access.place.resolve(&self.ranks[rank].table, &[]);
                stored.iter().any(|range| range.contains(&start))
            })
        })
    }
}

/// The bytes that an instruction reads and writes, as sorted ranges that do not overlap.
pub struct Footprint {
    pub reads: Vec<Range<i128>>,
    pub writes: Vec<Range<i128>>,
    writes_twice: bool,
}

impl Footprint {
    pub fn new(accesses: &[Access], range: impl Fn(&Access) -> Range<i128>) -> Self {
        let merged = |writes: bool| {
            let mut ranges: Vec<_> = accesses.iter().filter(|access| access.writes == writes).map(&range).collect();
            let count = ranges.len();
            ranges.sort_unstable_by_key(|range| range.start);
            ranges.dedup_by(|next, last| {
                let overlaps = next.start < last.end;
                last.end = if overlaps { last.end.max(next.end) } else { last.end };
                overlaps
            });
            (ranges.len() < count, ranges)
        };
        let (writes_twice, writes) = merged(true);
        Self { reads: merged(false).1, writes, writes_twice }
    }

    pub fn conflicts_with_itself(&self) -> bool {
        self.writes_twice || meet(&self.reads, &self.writes)
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        meet(&self.writes, &other.writes) || meet(&self.writes, &other.reads) || meet(&self.reads, &other.writes)
    }
}

fn meet(a: &[Range<i128>], b: &[Range<i128>]) -> bool {
    let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
    few.iter().any(|range| {
        many.get(many.partition_point(|other| other.end <= range.start)).is_some_and(|other| other.start < range.end)
    })
}
