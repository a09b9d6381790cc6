//! One member's part in an [`Itinerary`], as exchanges and local reductions.

use super::fragment::Fragment;
use super::itinerary::{Hop, Itinerary, Parcel};
use super::local::{LocalOp, Manner, Move, Piece, Strided};
use super::moves;
use tg_ir::ids::{AxisId, CollectiveId, ValueId};
use tg_ir::op::Reduction;
use tg_ir::plan::{LibraryOp, Peer};
use tg_ir::types::TensorType;

/// Consecutive elements of a vector: the vector, where they begin and how many they are.
pub type Span = (ValueId, u64, u64);

/// The spans, with those that run on from each other joined.
fn joined(spans: impl IntoIterator<Item = Span>) -> Vec<Span> {
    let mut spans: Vec<Span> = spans.into_iter().filter(|span| span.2 > 0).collect();
    spans.dedup_by(|next, last| {
        let runs_on = next.0 == last.0 && next.1 == last.1 + last.2;
        last.2 += if runs_on { next.2 } else { 0 };
        runs_on
    });
    spans
}

impl Fragment<'_> {
    /// The spans end to end. If there are none, the vector has the type of `like`.
    pub fn assemble(&mut self, like: ValueId, spans: impl IntoIterator<Item = Span>) -> ValueId {
        let (mut operands, mut moves, mut total) = (Vec::new(), Vec::new(), 0);
        for (value, offset, length) in joined(spans) {
            let operand = operands.iter().position(|&known| known == value).unwrap_or(operands.len());
            operands.extend((operand == operands.len()).then_some(value));
            let [from, to] = [offset, total].map(|offset| Strided { offset: offset as i64, strides: vec![1] });
            moves.push(Move { operand, extents: vec![length], from, to, shift: None });
            total += length;
        }
        operands.extend(operands.is_empty().then_some(like));
        self.rearrange(&operands, moves::merge(moves), vec![total])
    }

    /// `packed` has the blocks that this member starts with, and the result has those that it ends with, in order.
    pub fn relay(
        &mut self,
        packed: ValueId,
        axes: &[AxisId],
        (operation, reduction): (LibraryOp, Option<Reduction>),
        itinerary: &Itinerary,
    ) -> ValueId {
        let (own, dtype) = (self.mesh.group_rank(self.rank, axes), self.builder.ty(packed).dtype);
        // Where this member has its latest copy of each parcel that it has seen.
        let (mut places, mut start) = (Vec::<Span>::new(), 0);
        for (number, parcel) in itinerary.parcels.iter().enumerate() {
            places.push((packed, start, itinerary.length(number)));
            start += if operation.reduces() || parcel.owner == own { itinerary.length(number) } else { 0 };
        }
        for round in &itinerary.rounds {
            let messages = || round.hops.chunk_by(|a, b| (a.from, a.to) == (b.from, b.to));
            let outgoing: Vec<&[Hop]> = messages().filter(|hops| hops[0].from == own).collect();
            let incoming: Vec<&[Hop]> = messages().filter(|hops| hops[0].to == own).collect();
            if outgoing.is_empty() && incoming.is_empty() {
                continue;
            }
            let end_to_end = |messages: &[&[Hop]], peer: fn(&Hop) -> usize| -> Vec<Piece> {
                let mut end = 0;
                let piece = |hops: &&[Hop]| {
                    let elements = hops.iter().map(|hop| itinerary.length(hop.parcel)).sum();
                    end += elements;
                    Piece { peer: Peer::Member(peer(&hops[0])), offset: end - elements, elements }
                };
                messages.iter().map(piece).collect()
            };
            let (mut sends, receives) = (end_to_end(&outgoing, |hop| hop.to), end_to_end(&incoming, |hop| hop.from));
            let spans: Vec<_> = outgoing.iter().map(|hops| joined(hops.iter().map(|hop| places[hop.parcel]))).collect();
            let source = spans.first().map_or(packed, |spans| spans[0].0);
            let source = if spans.iter().all(|spans| matches!(spans[..], [(value, ..)] if value == source)) {
                sends.iter_mut().zip(&spans).for_each(|(send, spans)| send.offset = spans[0].1);
                source
            } else {
                self.assemble(packed, spans.concat())
            };
            let ty = TensorType::new(dtype, [receives.iter().map(|piece| piece.elements).sum()]);
            let (collective, axes, manner) = (CollectiveId(0), axes.into(), Manner::PLAIN);
            let exchange = LocalOp::Exchange { collective, axes, sends, receives: receives.clone(), manner };
            let received = self.builder.push(exchange, &[source], ty);
            for (hops, Piece { offset, elements, .. }) in incoming.into_iter().zip(receives) {
                let (mut value, mut offset) = (received, offset);
                if let Some(reduction) = reduction.filter(|_| round.reduces) {
                    let ours = self.assemble(packed, hops.iter().map(|hop| places[hop.parcel]));
                    let theirs = self.assemble(packed, [(received, offset, elements)]);
                    (value, offset) = (self.builder.map(reduction.combiner(), &[ours, theirs]), 0);
                }
                for hop in hops {
                    places[hop.parcel] = (value, offset, itinerary.length(hop.parcel));
                    offset += itinerary.length(hop.parcel);
                }
            }
        }
        let is_wanted = |parcel: &Parcel| match operation {
            LibraryOp::AllReduce | LibraryOp::AllGather => true,
            LibraryOp::ReduceScatter => parcel.owner == own,
            LibraryOp::AllToAll => parcel.receiver == Some(own),
        };
        self.assemble(packed, itinerary.parcels.iter().zip(places).filter(|each| is_wanted(each.0)).map(|each| each.1))
    }
}
