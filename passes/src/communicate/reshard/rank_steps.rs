//! One rank's steps in a [`CollectiveSchedule`]: an exchange for each round that it takes part in, and local
//! reductions.
//!
//! A received chunk stays in its receive buffer, and is sent on from there. Chunks are copied together only where a
//! message, an operand of a reduction or the result needs them end to end.

use crate::communicate::algorithms::{CollectiveSchedule, PeerMessage};
use crate::communicate::fragment::FragmentBuilder;
use crate::communicate::local_graph::{LocalOp, PeerRange};
use crate::communicate::strided_copy::{self, StridedCopy};
use tg_ir::ids::{AxisId, ValueId};
use tg_ir::op::Reduction;
use tg_ir::plan::Peer;
use tg_ir::types::TensorType;

/// Consecutive elements of a vector.
#[derive(Clone, Copy)]
struct VectorRange {
    vector: ValueId,
    offset: u64,
    elements: u64,
}

/// The ranges without the empty ones, and with each joined to the one before if it continues it.
fn join_adjacent(ranges: impl IntoIterator<Item = VectorRange>) -> Vec<VectorRange> {
    let mut joined: Vec<VectorRange> = Vec::new();
    for range in ranges.into_iter().filter(|range| range.elements > 0) {
        match joined.last_mut() {
            Some(last) if last.vector == range.vector && last.offset + last.elements == range.offset => {
                last.elements += range.elements;
            }
            _ => joined.push(range),
        }
    }
    joined
}

/// One rank on its way through a schedule.
struct RankSteps<'a, 'mesh> {
    fragment: &'a mut FragmentBuilder<'mesh>,
    schedule: &'a CollectiveSchedule,
    axes: &'a [AxisId],
    /// The blocks that the rank started with.
    input: ValueId,
    /// Where the rank has its latest copy of each chunk. That of a chunk which it has not seen means nothing.
    chunk_locations: Vec<VectorRange>,
}

impl FragmentBuilder<'_> {
    /// `input` has the blocks that this rank starts with, and the result has those that it ends with, in order.
    pub(super) fn follow_schedule(
        &mut self,
        input: ValueId,
        axes: &[AxisId],
        reduction: Option<Reduction>,
        schedule: &CollectiveSchedule,
    ) -> ValueId {
        let group_rank = self.group_rank(axes);
        let mut chunk_locations = Vec::with_capacity(schedule.chunks.len());
        let mut offset = 0;
        for chunk in &schedule.chunks {
            chunk_locations.push(VectorRange { vector: input, offset, elements: chunk.elements });
            if schedule.starts_with(group_rank, chunk) {
                offset += chunk.elements;
            }
        }

        let mut steps = RankSteps { fragment: self, schedule, axes, input, chunk_locations };
        for round in &schedule.rounds {
            let outgoing: Vec<_> = round.messages().filter(|message| message.sender == group_rank).collect();
            let incoming: Vec<_> = round.messages().filter(|message| message.receiver == group_rank).collect();
            if !outgoing.is_empty() || !incoming.is_empty() {
                steps.step(&outgoing, &incoming, reduction.filter(|_| round.reduces));
            }
        }

        let mut result = Vec::new();
        for (chunk, &location) in schedule.chunks.iter().zip(&steps.chunk_locations) {
            if schedule.ends_with(group_rank, chunk) {
                result.push(location);
            }
        }
        steps.concatenate(&join_adjacent(result))
    }
}

impl RankSteps<'_, '_> {
    fn step(&mut self, outgoing: &[PeerMessage<'_>], incoming: &[PeerMessage<'_>], reduction: Option<Reduction>) {
        let mut sends = self.end_to_end(outgoing, |message| message.receiver);
        let receives = self.end_to_end(incoming, |message| message.sender);
        let send_buffer = self.send_buffer(outgoing, &mut sends);

        let received_elements = receives.iter().map(|receive| receive.elements).sum();
        let ty = TensorType::new(self.fragment.dtype(self.input), [received_elements]);
        let exchange = LocalOp::unassigned_exchange(self.axes, sends, receives.clone(), None);
        let receive_buffer = self.fragment.builder.push(exchange, &[send_buffer], ty);

        for (message, receive) in incoming.iter().zip(receives) {
            let mut latest = VectorRange { vector: receive_buffer, offset: receive.offset, elements: receive.elements };
            if let Some(reduction) = reduction {
                let local_partial = self.concatenate(&self.locate(message));
                let received_partial = self.concatenate(&[latest]);
                latest.vector = self.fragment.builder.map(reduction.combiner(), &[local_partial, received_partial]);
                latest.offset = 0;
            }
            for chunk in message.chunks() {
                latest.elements = self.schedule.chunks[chunk].elements;
                self.chunk_locations[chunk] = latest;
                latest.offset += latest.elements;
            }
        }
    }

    /// The ranges of a buffer in which the messages lie one after another.
    fn end_to_end(&self, messages: &[PeerMessage<'_>], peer_of: fn(&PeerMessage<'_>) -> usize) -> Vec<PeerRange> {
        let mut ranges = Vec::with_capacity(messages.len());
        let mut offset = 0;
        for message in messages {
            let elements = self.schedule.message_elements(message);
            ranges.push(PeerRange { peer: Peer::Member(peer_of(message)), offset, elements });
            offset += elements;
        }
        ranges
    }

    /// Where the rank has the chunks of a message.
    fn locate(&self, message: &PeerMessage<'_>) -> Vec<VectorRange> {
        join_adjacent(message.chunks().map(|chunk| self.chunk_locations[chunk]))
    }

    /// The one vector that an exchange sends from. If each message is already one range of the same vector, that
    /// serves, and `sends` are pointed at those ranges. Otherwise the messages are packed end to end, where `sends`
    /// expect them.
    fn send_buffer(&mut self, outgoing: &[PeerMessage<'_>], sends: &mut [PeerRange]) -> ValueId {
        let locations: Vec<Vec<VectorRange>> = outgoing.iter().map(|message| self.locate(message)).collect();
        let vector = locations.first().map_or(self.input, |ranges| ranges[0].vector);
        let is_in_place = locations.iter().all(|ranges| ranges.len() == 1 && ranges[0].vector == vector);
        if !is_in_place {
            return self.concatenate(&join_adjacent(locations.concat()));
        }
        for (send, ranges) in sends.iter_mut().zip(&locations) {
            send.offset = ranges[0].offset;
        }
        vector
    }

    /// A vector of the ranges, end to end.
    fn concatenate(&mut self, ranges: &[VectorRange]) -> ValueId {
        let mut operands = Vec::new();
        let mut copies = Vec::new();
        let mut length = 0;
        for range in ranges {
            let operand = operands.iter().position(|&vector| vector == range.vector).unwrap_or(operands.len());
            if operand == operands.len() {
                operands.push(range.vector);
            }
            copies.push(StridedCopy::contiguous(operand, range.offset, length, range.elements));
            length += range.elements;
        }
        if operands.is_empty() {
            // An empty result still takes its element type from an operand.
            operands.push(self.input);
        }
        self.fragment.rearrange(&operands, strided_copy::coalesce(copies), vec![length])
    }
}
