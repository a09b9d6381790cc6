//! Carries out a plan's library calls where there is no library, by direct exchanges.
//!
//! A sum needs room for its terms, which the plan has not set aside. So it is made a row at a time, in a few megabytes
//! for each stream beyond the end of the arena.

use crate::steps::{Library, Piece, Work, Writer};
use std::ops::Range;
use tg_ir::layout::even_piece;
use tg_ir::plan::{ALIGNMENT, InstructionKind, LibraryCall, LibraryOp, Plan, Stream};
use tg_ir::units::Bytes;

/// The room that one stream of `rank` needs for a sum and its terms.
fn room(plan: &Plan, rank: usize) -> u64 {
    let instructions = plan.program(rank).procedures.iter().flat_map(|procedure| procedure.counted());
    let adders = instructions
        .filter_map(|(each, _)| if let InstructionKind::Library(call) = &each.kind { call.adder } else { None });
    let buffers = adders.map(|adder| plan.kernels[adder.index()].nest.buffers.iter());
    let bytes = buffers.map(|all| all.map(|it| (it.elements * it.dtype.size()).next_multiple_of(ALIGNMENT)).sum());
    bytes.max().unwrap_or(0)
}

/// The rooms of the two streams of `rank`. They must be cleared, since the adder reads whole rows.
pub fn rooms(plan: &Plan, rank: usize, library: Library) -> Range<u64> {
    let (arena, room) = (plan.program(rank).arena.0, if library == Library::Absent { room(plan, rank) } else { 0 });
    let start = if room == 0 { arena } else { arena.next_multiple_of(ALIGNMENT) };
    start..start.saturating_add(2 * room)
}

/// All the memory that `rank` needs.
pub fn memory(plan: &Plan, rank: usize, library: Library) -> Bytes {
    Bytes(rooms(plan, rank, library).end)
}

pub fn substitute(writer: &mut Writer, call: &LibraryCall) {
    let (mesh, element) = (&writer.plan.mesh, call.dtype.size());
    let (size, own, share) =
        (mesh.group_size(&call.axes), mesh.group_rank(writer.rank, &call.axes), call.elements * element);
    let (from, to) = (call.from.offset, call.to.offset);
    let each = |piece: &dyn Fn(usize) -> (u64, u64)| -> Vec<Piece> {
        (0..size).map(|member| (member, piece(member).0, piece(member).1)).collect()
    };
    let rows = |start: u64| each(&|member| (start + member as u64 * share, share));
    let Some(adder) = call.adder else {
        let sends = if call.operation == LibraryOp::AllGather { each(&|_| (from, share)) } else { rows(from) };
        return writer.exchange(&call.axes, sends, rows(to));
    };

    // The bytes of the operand that each member sums.
    let owned = |member: usize| {
        let all = if call.operation == LibraryOp::AllReduce { call.elements } else { call.elements * size as u64 };
        let Range { start, end } = even_piece(&(0..all), size, member);
        (start * element, (end - start) * element)
    };
    let row = writer.plan.kernels[adder.index()].nest.buffers[0].elements * element;
    let is_second = writer.line.stream == Stream::Communication;
    let sum = (writer.rooms.start + if is_second { writer.rooms.end } else { writer.rooms.start }) / 2;
    let terms = sum + row.next_multiple_of(ALIGNMENT);
    for done in (0..owned(0).1).step_by(row as usize) {
        let length = |member: usize| owned(member).1.saturating_sub(done).min(row);
        let of = |start: u64| each(&|member| (start + owned(member).0 + done, length(member)));
        writer.exchange(&call.axes, of(from), each(&|member| (terms + member as u64 * row, length(own))));
        writer.push(Work::Launch { kernel: adder, buffers: vec![sum, terms] });
        match call.operation {
            LibraryOp::AllReduce => writer.exchange(&call.axes, each(&|_| (sum, length(own))), of(to)),
            _ => writer.push(Work::Copy { from: sum, to: to + done, bytes: length(own) }),
        }
    }
}
