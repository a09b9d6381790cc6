//! The bytes that an instruction touches, and whether two instructions conflict.

use crate::plan::{ArenaAddress, InstructionKind, Plan, RaggedRows};
use crate::types::DType;
use std::ops::Range;

/// A read or a write of consecutive bytes of the arena.
#[derive(Clone, Copy)]
pub struct ArenaAccess {
    pub address: ArenaAddress,
    pub bytes: u64,
    pub alignment: u64,
    pub is_write: bool,
}

impl ArenaAccess {
    pub fn read(address: ArenaAddress, bytes: u64) -> Self {
        Self { address, bytes, alignment: 1, is_write: false }
    }

    pub fn write(address: ArenaAddress, bytes: u64) -> Self {
        Self { address, bytes, alignment: 1, is_write: true }
    }

    pub fn aligned_to(self, alignment: u64) -> Self {
        Self { alignment, ..self }
    }

    /// The same access as if its base were zero.
    pub fn without_base(self) -> Self {
        Self { address: ArenaAddress { base: None, ..self.address }, ..self }
    }
}

/// The accesses that an instruction itself makes, without the empty ones. A call makes none.
pub fn accesses(plan: &Plan, kind: &InstructionKind) -> Vec<ArenaAccess> {
    let mut accesses = Vec::new();
    match kind {
        InstructionKind::Launch { kernel, buffers } => {
            let arguments = plan.kernels[kernel.index()].nest.arguments();
            for ((buffer, is_write), &address) in arguments.zip(buffers) {
                let bytes = buffer.elements * buffer.dtype.size();
                accesses.push(ArenaAccess { address, bytes, alignment: buffer.alignment, is_write });
            }
        }
        InstructionKind::Copy { from, to, bytes } => {
            accesses.push(ArenaAccess::read(*from, bytes.0));
            accesses.push(ArenaAccess::write(*to, bytes.0));
        }
        InstructionKind::Exchange(exchange) => {
            accesses.extend(exchange.sends.iter().map(|send| ArenaAccess::read(send.address, send.bytes.0)));
            accesses
                .extend(exchange.receives.iter().map(|receive| ArenaAccess::write(receive.address, receive.bytes.0)));
        }
        InstructionKind::Library(call) => {
            let [read, written] = call.extents(plan.mesh.group_size(&call.axes));
            accesses.push(ArenaAccess::read(call.from, read.0).aligned_to(call.dtype.size()));
            accesses.push(ArenaAccess::write(call.to, written.0).aligned_to(call.dtype.size()));
            if let Some(rows) = call.ragged {
                let bytes = RaggedRows::count_bytes(plan.mesh.group_size(&call.axes));
                accesses.push(ArenaAccess::read(rows.counts, bytes.0).aligned_to(DType::I32.size()));
            }
        }
        InstructionKind::While { condition, .. } => {
            accesses.push(ArenaAccess::read(*condition, DType::I32.size()).aligned_to(DType::I32.size()));
        }
        InstructionKind::Record(_) | InstructionKind::Wait(_) | InstructionKind::Call { .. } => {}
    }
    accesses.retain(|access| access.bytes > 0);
    accesses
}

impl Plan {
    /// Whether a call of an entry of a verified plan writes to any param or state.
    pub fn changes_storage(&self, entry: usize) -> bool {
        // The devices of one program have shards of equal extents, so the first stands for all.
        self.ranks_by_program().into_iter().any(|ranks| self.changes_storage_of(ranks[0], entry))
    }

    fn changes_storage_of(&self, rank: usize, entry: usize) -> bool {
        let program = self.program(rank);
        let mut stored_ranges = Vec::new();
        for (stored, &offset) in self.storage.iter().zip(&program.storage) {
            let elements = stored.port.shard(&self.mesh, rank).map_or(0, |shard| shard.elements());
            if elements > 0 {
                stored_ranges.push(offset..offset + elements * stored.port.ty.dtype.size());
            }
        }
        for (instruction, _) in program.procedures[entry].instruction_counts() {
            for access in accesses(self, &instruction.kind) {
                // A base leads only to the activations of a micro-batch.
                if !access.is_write || access.address.base.is_some() {
                    continue;
                }
                let start = access.address.resolve(&self.ranks[rank].table, &[]);
                if stored_ranges.iter().any(|range| range.contains(&start)) {
                    return true;
                }
            }
        }
        false
    }
}

/// The bytes that an instruction reads and writes, as sorted ranges that do not overlap.
pub struct ArenaFootprint {
    pub reads: Vec<Range<i128>>,
    pub writes: Vec<Range<i128>>,
    writes_twice: bool,
}

impl ArenaFootprint {
    /// `range_of` says which bytes an access covers.
    pub fn new(accesses: &[ArenaAccess], range_of: impl Fn(&ArenaAccess) -> Range<i128>) -> Self {
        let mut reads = Vec::new();
        let mut writes = Vec::new();
        for access in accesses {
            if access.is_write {
                writes.push(range_of(access));
            } else {
                reads.push(range_of(access));
            }
        }
        let write_count = writes.len();
        merge_overlapping(&mut reads);
        merge_overlapping(&mut writes);
        Self { writes_twice: writes.len() < write_count, reads, writes }
    }

    pub fn conflicts_with_itself(&self) -> bool {
        self.writes_twice || intersect(&self.reads, &self.writes)
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        intersect(&self.writes, &other.writes)
            || intersect(&self.writes, &other.reads)
            || intersect(&self.reads, &other.writes)
    }
}

/// Sorts the ranges and joins those that overlap. Those that only touch stay apart.
fn merge_overlapping(ranges: &mut Vec<Range<i128>>) {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        if overlaps {
            last.end = last.end.max(next.end);
        }
        overlaps
    });
}

/// Whether two sorted lists of ranges have a byte in common.
fn intersect(a: &[Range<i128>], b: &[Range<i128>]) -> bool {
    let (few, many) = if a.len() < b.len() { (a, b) } else { (b, a) };
    few.iter().any(|range| {
        let first_not_before = many.partition_point(|other| other.end <= range.start);
        many.get(first_not_before).is_some_and(|other| other.start < range.end)
    })
}
