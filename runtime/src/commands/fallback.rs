//! The collective fallback: carries out a plan's library calls where there is no NCCL, by direct exchanges.
//!
//! A sum needs scratch for its terms, which the plan has not set aside. So it is made a row at a time, in a few megabytes
//! for each stream beyond the end of the arena.

use super::builder::{CommandBuilder, PeerArenaRange};
use super::{CollectiveLibrary, CommandKind};
use std::ops::Range;
use tg_ir::ids::KernelId;
use tg_ir::layout::even_chunk;
use tg_ir::plan::{ALIGNMENT, InstructionKind, LibraryCall, LibraryOp, Plan, Stream};
use tg_ir::units::Bytes;

/// Each has an equal part of the scratch.
const STREAMS: u64 = Stream::ALL.len() as u64;

/// The scratch that one stream of `rank` needs for a sum and its terms.
fn scratch_per_stream(plan: &Plan, rank: usize) -> u64 {
    let mut most = 0;
    for (instruction, _) in plan.program(rank).procedures.iter().flat_map(|procedure| procedure.instruction_counts()) {
        if let InstructionKind::Library(LibraryCall { adder: Some(adder), .. }) = &instruction.kind {
            let buffers = plan.kernels[adder.index()].nest.buffers.iter();
            let bytes = buffers.map(|buffer| (buffer.elements * buffer.dtype.size()).next_multiple_of(ALIGNMENT));
            most = most.max(bytes.sum());
        }
    }
    most
}

/// The scratch of all streams of `rank`. It must be cleared, since the adder reads whole rows.
pub fn fallback_scratch(plan: &Plan, rank: usize, library: CollectiveLibrary) -> Range<u64> {
    let arena_end = plan.program(rank).arena.0;
    let per_stream = match library {
        CollectiveLibrary::Present => 0,
        CollectiveLibrary::Absent => scratch_per_stream(plan, rank),
    };
    let start = if per_stream == 0 { arena_end } else { arena_end.next_multiple_of(ALIGNMENT) };
    start..start.saturating_add(STREAMS * per_stream)
}

/// All the memory that `rank` needs.
pub fn device_memory(plan: &Plan, rank: usize, library: CollectiveLibrary) -> Bytes {
    Bytes(fallback_scratch(plan, rank, library).end)
}

/// `scratch` is the rank's [`fallback_scratch`], and the call's addresses are plain offsets.
pub fn emulate_library_call(builder: &mut CommandBuilder, call: &LibraryCall, scratch: &Range<u64>) {
    match call.adder {
        Some(adder) => emulate_reduction(builder, call, adder, scratch),
        None => emulate_gather(builder, call),
    }
}

/// An all-gather or an all-to-all, which is one exchange.
fn emulate_gather(builder: &mut CommandBuilder, call: &LibraryCall) {
    let bytes = call.elements * call.dtype.size();
    let mut sends = Vec::new();
    let mut receives = Vec::new();
    for peer in 0..builder.plan.mesh.group_size(&call.axes) {
        let peer_offset = peer as u64 * bytes;
        let sent_offset = if call.operation == LibraryOp::AllGather { 0 } else { peer_offset };
        sends.push(PeerArenaRange { peer, offset: call.from.offset + sent_offset, bytes });
        receives.push(PeerArenaRange { peer, offset: call.to.offset + peer_offset, bytes });
    }
    builder.exchange(&call.axes, sends, receives);
}

/// A direct reduce-scatter, in which each rank sums one slice of the operand. An all-reduce then all-gathers the sums.
fn emulate_reduction(builder: &mut CommandBuilder, call: &LibraryCall, adder: KernelId, scratch: &Range<u64>) {
    let plan = builder.plan;
    let group_size = plan.mesh.group_size(&call.axes);
    let group_rank = plan.mesh.group_rank(builder.rank, &call.axes);
    let element_bytes = call.dtype.size();
    let is_all_reduce = call.operation == LibraryOp::AllReduce;

    // The bytes of the operand that each rank sums.
    let operand_elements = if is_all_reduce { call.elements } else { call.elements * group_size as u64 };
    let slices: Vec<Range<u64>> = (0..group_size)
        .map(|peer| even_chunk(&(0..operand_elements), group_size, peer))
        .map(|slice| slice.start * element_bytes..slice.end * element_bytes)
        .collect();

    // The stream's scratch holds a row for the sum, and then a row of terms from each rank.
    let row_bytes = plan.kernels[adder.index()].nest.buffers[0].elements * element_bytes;
    let sum = scratch.start + (scratch.end - scratch.start) / STREAMS * builder.stream as u64;
    let terms = sum + row_bytes.next_multiple_of(ALIGNMENT);

    // The first slice is the longest. A shorter one has less, or nothing, in the last row.
    for done in (0..slices[0].end - slices[0].start).step_by(row_bytes as usize) {
        let rows: Vec<PeerArenaRange> = (slices.iter().enumerate())
            .map(|(peer, slice)| {
                let offset = slice.start + done;
                PeerArenaRange { peer, offset, bytes: slice.end.saturating_sub(offset).min(row_bytes) }
            })
            .collect();
        let bytes = rows[group_rank].bytes;

        let term_rows =
            (0..group_size).map(|peer| PeerArenaRange { peer, offset: terms + peer as u64 * row_bytes, bytes });
        builder.exchange(&call.axes, within_buffer(call.from.offset, &rows), term_rows.collect());
        builder.push(CommandKind::Launch { kernel: adder, buffers: vec![sum, terms] });
        if is_all_reduce {
            let sum_to_all = (0..group_size).map(|peer| PeerArenaRange { peer, offset: sum, bytes });
            builder.exchange(&call.axes, sum_to_all.collect(), within_buffer(call.to.offset, &rows));
        } else {
            builder.push(CommandKind::Copy { from: sum, to: call.to.offset + done, bytes });
        }
    }
}

/// Makes ranges that are relative to the buffer at `start` relative to the arena.
fn within_buffer(start: u64, ranges: &[PeerArenaRange]) -> Vec<PeerArenaRange> {
    ranges.iter().map(|range| PeerArenaRange { offset: start + range.offset, ..*range }).collect()
}
