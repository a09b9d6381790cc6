//! Packs a part of a shard into a send buffer, and unpacks a receive buffer into a shard, as a few strided copies.

use std::fmt;
use tg_ir::ids::SlotId;
use tg_ir::layout::Shard;
use tg_ir::types::strides;

/// A nest of loops that copies from an operand to a result. All numbers count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StridedCopy {
    pub operand: usize,
    /// The trip count of each loop, outermost first.
    pub extents: Vec<u64>,
    pub from: StridedAccess,
    pub to: StridedAccess,
    /// Where the source begins, if that differs from rank to rank.
    pub shift: Option<RankOffset>,
}

/// One side of a copy: its first element, and a stride for each loop.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StridedAccess {
    pub offset: i64,
    pub strides: Vec<i64>,
}

/// A number of bytes that each rank reads from its table, so that ranks can share a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RankOffset {
    pub slot: SlotId,
    /// A power of two that divides the offset.
    pub alignment: u64,
}

impl StridedCopy {
    /// A copy of `length` consecutive elements.
    pub(super) fn contiguous(operand: usize, from: u64, to: u64, length: u64) -> Self {
        Self {
            operand,
            extents: vec![length],
            from: StridedAccess { offset: from as i64, strides: vec![1] },
            to: StridedAccess { offset: to as i64, strides: vec![1] },
            shift: None,
        }
    }

    /// Fills `length` consecutive elements of the result with the first element of the first operand.
    pub(super) fn filler(to: u64, length: u64) -> Self {
        let mut copy = Self::contiguous(0, 0, to, length);
        copy.from.strides[0] = 0;
        copy
    }

    /// Whether both sides are consecutive elements.
    pub fn is_contiguous(&self) -> bool {
        self.extents.is_empty() || (self.from.strides == [1] && self.to.strides == [1])
    }

    /// Whether the copy fills a result of its own size in order, which makes it a view of its operand.
    pub fn is_view(&self) -> bool {
        let result_strides = self.to.strides.iter().map(|&stride| stride as u64);
        self.to.offset == 0 && result_strides.eq(strides(&self.extents))
    }

    /// One more than the distance from the first element read to the last.
    pub fn source_span(&self) -> u64 {
        let mut span = 1;
        for (extent, &stride) in self.extents.iter().zip(&self.from.strides) {
            span += (extent - 1) * stride as u64;
        }
        span
    }

    /// All but the offsets. Copies with the same loops can become iterations of one more.
    fn loop_nest(&self) -> impl Ord + '_ {
        (self.operand, &self.extents, &self.from.strides, &self.to.strides)
    }

    fn distance_to(&self, next: &Self) -> CopyDistance {
        CopyDistance { from: next.from.offset - self.from.offset, to: next.to.offset - self.to.offset }
    }

    /// Whether one iteration of loop `outer` ends, on both sides, where the next begins.
    fn continues_inner_loop(&self, outer: usize) -> bool {
        let Some(&inner_extent) = self.extents.get(outer + 1) else { return false };
        let sides = [&self.from, &self.to];
        sides.iter().all(|side| side.strides[outer] == side.strides[outer + 1] * inner_extent as i64)
    }

    /// Drops loops of one iteration, and collapses a loop into the one inside it wherever it only continues that.
    fn collapse_loops(mut self) -> Self {
        for dim in (0..self.extents.len()).rev() {
            if self.extents[dim] == 1 || self.continues_inner_loop(dim) {
                let extent = self.extents.remove(dim);
                self.from.strides.remove(dim);
                self.to.strides.remove(dim);
                if let Some(inner_extent) = self.extents.get_mut(dim) {
                    *inner_extent *= extent;
                }
            }
        }
        self
    }
}

impl fmt::Display for StridedCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operand, extents, from, to, shift } = self;
        write!(f, "{extents:?} of operand {operand} from {}", from.offset)?;
        if let Some(shift) = shift {
            write!(f, " + {}", shift.slot)?;
        }
        write!(f, " by {:?} to {} by {:?}", from.strides, to.offset, to.strides)
    }
}

/// How far one copy begins after another, on each side.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct CopyDistance {
    from: i64,
    to: i64,
}

/// The copies that pack `block`, a part of the shard `held`, from element `offset` of the result on.
pub fn pack(block: &Shard, held: &Shard, offset: u64) -> Vec<StridedCopy> {
    if block.elements() == 0 {
        return vec![];
    }
    let held_strides = strides(&held.shape());
    let packed_strides = strides(&block.shape());
    let mut copies = vec![StridedCopy {
        operand: 0,
        extents: vec![],
        from: StridedAccess { offset: 0, strides: vec![] },
        to: StridedAccess { offset: offset as i64, strides: vec![] },
        shift: None,
    }];

    // The indices of a dimension are a pattern of runs that repeats with some period. Each run needs a copy of its own,
    // with two more loops: one over the periods and one along the run.
    for (dim, global_indices) in block.0.iter().enumerate() {
        let indices = global_indices.within(&held.0[dim]);
        let periods = indices.size() / indices.period();
        let from_stride = held_strides[dim] as i64;
        let to_stride = packed_strides[dim] as i64;
        let from_period = indices.period() as i64 * from_stride;
        let to_period = indices.per_period() as i64 * to_stride;

        let mut extended = Vec::with_capacity(copies.len());
        for outer in &copies {
            let mut packed_so_far = 0;
            for run in indices.pattern() {
                let run_length = run.end - run.start;
                let mut copy = outer.clone();
                copy.extents.extend([periods, run_length]);
                copy.from.offset += run.start as i64 * from_stride;
                copy.from.strides.extend([from_period, from_stride]);
                copy.to.offset += packed_so_far * to_stride;
                copy.to.strides.extend([to_period, to_stride]);
                extended.push(copy);
                packed_so_far += run_length as i64;
            }
        }
        copies = extended;
    }
    copies.into_iter().map(StridedCopy::collapse_loops).collect()
}

/// The copies that put `block`, which lies packed in `operand` from element `offset` on, where it belongs in a shard
/// `held` that begins at element `base` of the result.
pub fn unpack(block: &Shard, operand: usize, offset: u64, held: &Shard, base: u64) -> Vec<StridedCopy> {
    let mut copies = pack(block, held, offset);
    for copy in &mut copies {
        std::mem::swap(&mut copy.from, &mut copy.to);
        copy.operand = operand;
        copy.to.offset += base as i64;
    }
    copies
}

/// Does the same with fewer copies, so that one kernel serves any number of peers.
pub fn coalesce(mut copies: Vec<StridedCopy>) -> Vec<StridedCopy> {
    join_adjacent(&mut copies);
    // Each round adds at most one loop, and the copies that it makes may be evenly spaced in their turn.
    loop {
        let count_before = copies.len();
        copies = roll_into_loops(copies);
        if copies.len() == count_before {
            return copies;
        }
    }
}

/// Joins contiguous copies of which one begins, on both sides, where another ends.
fn join_adjacent(copies: &mut Vec<StridedCopy>) {
    copies.sort_by_key(|copy| (copy.operand, copy.to.offset));
    copies.dedup_by(|next, previous| {
        if !previous.is_contiguous() || !next.is_contiguous() || previous.operand != next.operand {
            return false;
        }
        let length = previous.source_span() as i64;
        if previous.distance_to(next) != (CopyDistance { from: length, to: length }) {
            return false;
        }
        previous.extents = vec![previous.source_span() + next.source_span()];
        previous.from.strides = vec![1];
        previous.to.strides = vec![1];
        true
    });
}

/// Replaces each series of copies that have the same loops, and are evenly spaced on both sides, by one with an outer
/// loop.
fn roll_into_loops(mut copies: Vec<StridedCopy>) -> Vec<StridedCopy> {
    copies.sort_by(|a, b| a.loop_nest().cmp(&b.loop_nest()).then(a.to.offset.cmp(&b.to.offset)));
    let mut rolled = Vec::new();
    let mut remaining = &copies[..];
    while let [first, others @ ..] = remaining {
        let step = others.first().map(|second| first.distance_to(second)).unwrap_or_default();
        let mut count = 1;
        // A copy's span counts from its first element upwards, so the source may not run backwards.
        while step.from >= 0
            && let Some(next) = remaining.get(count)
            && next.loop_nest() == first.loop_nest()
            && remaining[count - 1].distance_to(next) == step
        {
            count += 1;
        }
        let mut series = first.clone();
        series.extents.insert(0, count as u64);
        series.from.strides.insert(0, step.from);
        series.to.strides.insert(0, step.to);
        rolled.push(series.collapse_loops());
        remaining = &remaining[count..];
    }
    rolled
}

#[cfg(test)]
mod tests {
    use super::*;
    use tg_ir::layout::{IndexSet, ShardRanges};

    #[test]
    fn packing_columns_for_many_peers_is_one_copy() {
        let held = Shard(vec![IndexSet::full(4), IndexSet::full(128)]);
        let mut copies = Vec::new();
        for (peer, columns) in (0..).zip(ShardRanges::even(128, &[], 64).0.iter()) {
            let block = Shard(vec![IndexSet::full(4), columns.clone()]);
            copies.extend(pack(&block, &held, peer * 8));
        }
        let copies: Vec<String> = coalesce(copies).iter().map(ToString::to_string).collect();
        assert_eq!(copies, ["[64, 4, 2] of operand 0 from 0 by [2, 128, 1] to 0 by [8, 2, 1]"]);
    }
}
