//! The **allocate** pass, or buffer assignment: packs the buffers of a call into the arena, so that two overlap only if
//! they are never live at the same time.
//!
//! It is greedy by size: larger buffers are placed first, each in the lowest gap that holds it.

use crate::fuse::{BufferKind, TaskList};
use crate::schedule::StreamSchedule;
use std::cmp::Reverse;
use std::ops::Range;
use tg_ir::plan::ALIGNMENT;
use tg_ir::units::Bytes;

/// Time is cut into so many periods, so that a short-lived buffer is compared with few others.
const PERIODS: usize = 32;

pub struct Allocation {
    /// For each buffer that lives within the call, its offset from the start of the call's workspace.
    pub offsets: Vec<u64>,
    pub size: Bytes,
}

/// A buffer to be placed. One with no bytes or an empty lifetime takes no space.
#[derive(Clone, Debug)]
pub struct BufferRequest {
    pub bytes: Bytes,
    pub lifetime: Range<usize>,
}

#[derive(Clone)]
struct PlacedBuffer {
    addresses: Range<u64>,
    lifetime: Range<usize>,
}

pub fn allocate(tasks: &TaskList, schedule: &StreamSchedule) -> Allocation {
    let _span = tracing::info_span!("allocate").entered();
    let mut requests = Vec::with_capacity(tasks.buffers.len());
    for (buffer, lifetime) in tasks.buffers.iter().zip(lifetimes(tasks, schedule)) {
        // Stored tensors and the table have their own part of the arena.
        let lifetime = match lifetime {
            Some(lifetime) if buffer.kind == BufferKind::Temporary => lifetime,
            _ => 0..0,
        };
        requests.push(BufferRequest { bytes: buffer.bytes, lifetime });
    }
    let allocation = pack(&requests);
    tracing::debug!(buffers = requests.len(), workspace = %allocation.size, "packed");
    allocation
}

/// When each buffer is live, if it ever is. Task `n` runs at time `n + 1`, after the inputs arrive and before the
/// outputs leave.
fn lifetimes(tasks: &TaskList, schedule: &StreamSchedule) -> Vec<Option<Range<usize>>> {
    let outputs_leave = tasks.tasks.len() + 1;
    let mut lifetimes: Vec<Option<Range<usize>>> = vec![None; tasks.buffers.len()];
    // Zero-copy I/O puts the caller's memory in place of a range of the arena, so no other buffer may share it.
    for buffer in tasks.zero_copy_buffers() {
        extend_lifetime(&mut lifetimes[buffer], 0..outputs_leave + 1);
    }
    for &buffer in &tasks.inputs {
        extend_lifetime(&mut lifetimes[buffer], 0..1);
    }
    // A task on the communication stream may still be running during later tasks.
    for (task, running) in tasks.tasks.iter().zip(&schedule.running_during) {
        for (buffer, _) in task.kind.buffers() {
            extend_lifetime(&mut lifetimes[buffer], running.start + 1..running.end + 1);
        }
    }
    for &buffer in &tasks.outputs {
        extend_lifetime(&mut lifetimes[buffer], outputs_leave..outputs_leave + 1);
    }
    lifetimes
}

/// The first use sets the start.
fn extend_lifetime(lifetime: &mut Option<Range<usize>>, in_use: Range<usize>) {
    match lifetime {
        Some(lifetime) => lifetime.end = lifetime.end.max(in_use.end),
        None => *lifetime = Some(in_use),
    }
}

/// Gives each request an aligned offset.
pub fn pack(requests: &[BufferRequest]) -> Allocation {
    let mut order: Vec<usize> = (0..requests.len()).collect();
    order.retain(|&number| requests[number].bytes.0 > 0 && !requests[number].lifetime.is_empty());
    order.sort_by_key(|&number| (Reverse(requests[number].bytes), requests[number].lifetime.start));

    let mut allocation = Allocation { offsets: vec![0; requests.len()], size: Bytes(0) };
    // For each period of time, the buffers that are live in some of it, sorted by offset.
    let end_of_time = order.iter().map(|&number| requests[number].lifetime.end).max().unwrap_or(0);
    let period = end_of_time.div_ceil(PERIODS).max(1);
    let mut placed: Vec<Vec<PlacedBuffer>> = vec![Vec::new(); PERIODS];
    for number in order {
        let BufferRequest { bytes, lifetime } = requests[number].clone();
        let size = bytes.0.next_multiple_of(ALIGNMENT);
        let periods = &mut placed[lifetime.start / period..=(lifetime.end - 1) / period];
        let mut offset = 0;
        loop {
            let past_all = periods.iter().fold(offset, |offset, placed| lowest_gap(placed, offset, size, &lifetime));
            if std::mem::replace(&mut offset, past_all) == past_all || periods.len() == 1 {
                break;
            }
        }
        tracing::trace!(buffer = number, offset, size, ?lifetime, "placed");
        for placed in periods {
            let position = placed.partition_point(|other| other.addresses.start < offset);
            placed.insert(position, PlacedBuffer { addresses: offset..offset + size, lifetime: lifetime.clone() });
        }
        allocation.offsets[number] = offset;
        allocation.size = allocation.size.max(Bytes(offset + size));
    }
    allocation
}

/// The lowest offset from `offset` on at which `size` bytes are free for all of `lifetime`. `placed` is sorted by offset.
fn lowest_gap(placed: &[PlacedBuffer], mut offset: u64, size: u64, lifetime: &Range<usize>) -> u64 {
    for other in placed {
        let is_live_meanwhile = other.lifetime.start < lifetime.end && lifetime.start < other.lifetime.end;
        if !is_live_meanwhile {
            continue;
        }
        if other.addresses.start >= offset + size {
            break;
        }
        offset = offset.max(other.addresses.end);
    }
    offset
}
