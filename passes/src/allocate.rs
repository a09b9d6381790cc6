//! The **allocate** pass: packs the buffers of a call into the arena, so that two overlap only if they are never
//! needed at the same time. Larger buffers are placed first, each in the lowest gap that holds it.

use crate::fuse::{Home, Work};
use crate::schedule::Schedule;
use std::cmp::Reverse;
use std::ops::Range;
use tg_ir::plan::ALIGNMENT;
use tg_ir::units::Bytes;

pub struct Allocation {
    /// For each buffer that lives within the call, its offset from the start of the space that calls share.
    pub offsets: Vec<u64>,
    pub size: Bytes,
}

/// When each buffer is needed. Task `n` runs at time `n + 1`, after the inputs arrive and before the outputs leave.
fn lifetimes(work: &Work, schedule: &Schedule) -> Vec<Option<Range<usize>>> {
    let mut lifetimes: Vec<Option<Range<usize>>> = vec![None; work.buffers.len()];
    work.lent().for_each(|buffer| lifetimes[buffer] = Some(0..work.tasks.len() + 2));
    let mut need = |buffer: usize, during: Range<usize>| {
        let lifetime = lifetimes[buffer].get_or_insert(during.clone());
        lifetime.end = lifetime.end.max(during.end);
    };
    work.inputs.iter().for_each(|&buffer| need(buffer, 0..1));
    for (task, span) in work.tasks.iter().zip(&schedule.spans) {
        task.job.buffers().into_iter().for_each(|(buffer, _)| need(buffer, span.start + 1..span.end + 1));
    }
    let end = work.tasks.len() + 1;
    work.outputs.iter().for_each(|&buffer| need(buffer, end..end + 1));
    lifetimes
}

pub fn allocate(work: &Work, schedule: &Schedule) -> Allocation {
    let buffers = work.buffers.iter().zip(lifetimes(work, schedule));
    pack(
        buffers
            .map(|(buffer, lifetime)| (buffer.bytes, lifetime.filter(|_| buffer.home == Home::Call).unwrap_or(0..0))),
    )
}

/// Packs buffers that are given as a size and a lifetime.
pub fn pack(buffers: impl Iterator<Item = (Bytes, Range<usize>)>) -> Allocation {
    let mut pending: Vec<_> = buffers.enumerate().collect();
    let mut allocation = Allocation { offsets: vec![0; pending.len()], size: Bytes(0) };
    pending.retain(|(_, (bytes, lifetime))| bytes.0 > 0 && !lifetime.is_empty());
    pending.sort_by_key(|(_, (bytes, lifetime))| (Reverse(*bytes), lifetime.start));
    // The space and time of what has been placed, sorted by offset.
    let mut placed: Vec<(Range<u64>, Range<usize>)> = Vec::new();
    for (buffer, (bytes, lifetime)) in pending {
        let size = bytes.0.next_multiple_of(ALIGNMENT);
        let mut offset = 0;
        for (space, _) in placed.iter().filter(|(_, time)| time.start < lifetime.end && lifetime.start < time.end) {
            if space.start >= offset + size {
                break;
            }
            offset = offset.max(space.end);
        }
        placed.insert(placed.partition_point(|(space, _)| space.start < offset), (offset..offset + size, lifetime));
        allocation.offsets[buffer] = offset;
        allocation.size = allocation.size.max(Bytes(offset + size));
    }
    allocation
}
