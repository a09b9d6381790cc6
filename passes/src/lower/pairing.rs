//! Interleaves the instructions of two passes over different micro-batches, so that each computes while the other waits
//! for a collective. That hides what no matmul of the same pass can, such as the all-to-alls around experts.
//!
//! The passes take **turns**, each of which ends with a collective that would block the compute stream. A collective has
//! the same turn in all programs, so all devices agree on the order.

use crate::communicate::{LocalEntry, LocalOp};
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::graph::Origin;
use tg_ir::ids::{AxisId, CollectiveId, EventId};
use tg_ir::plan::{Instruction, InstructionKind, Stream, event_count};

pub struct PairedPass {
    pub instructions: Vec<Instruction>,
    pub turns: FxHashMap<CollectiveId, usize>,
}

/// The turn of each collective of a pass, given its graph in every program. A program may lack some of them.
pub fn turns_of_collectives<'a>(graphs: impl Iterator<Item = &'a LocalEntry>) -> FxHashMap<CollectiveId, usize> {
    let sequence_of = |entry: &LocalEntry| {
        let exchanges = entry.graph.nodes().filter_map(|(_, node)| match &node.op {
            LocalOp::Exchange { collective, mode, .. } => Some((*collective, mode.stream == Stream::Compute)),
            _ => None,
        });
        let mut seen = FxHashSet::default();
        exchanges.filter(|&(collective, _)| seen.insert(collective)).collect::<Vec<_>>()
    };
    let sequences: Vec<_> = graphs.map(sequence_of).collect();
    let mut turns = FxHashMap::default();
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for sequence in &sequences {
            let mut earliest = 0;
            for &(collective, blocks) in sequence {
                let turn = turns.entry(collective).or_insert(0);
                has_changed |= earliest > *turn;
                *turn = earliest.max(*turn);
                earliest = *turn + usize::from(blocks);
            }
        }
    }
    turns
}

fn blocks(instruction: &Instruction) -> bool {
    instruction.stream == Stream::Compute && instruction.kind.collective().is_some()
}

impl PairedPass {
    /// The instructions of each turn.
    fn into_turns(self) -> Vec<Vec<Instruction>> {
        let collective_of = |instruction: &Instruction| instruction.kind.collective().map(|(id, _)| id);
        let numbered = self.instructions.iter().enumerate();
        let last_rounds: FxHashMap<_, _> =
            numbered.filter_map(|(index, each)| Some((collective_of(each)?, index))).collect();
        let mut turns = vec![Vec::new()];
        for (index, instruction) in self.instructions.into_iter().enumerate() {
            let collective = collective_of(&instruction);
            let turn = collective.map_or(0, |id| self.turns[&id]).max(turns.len() - 1);
            let ends_turn = blocks(&instruction) && collective.is_some_and(|id| last_rounds[&id] == index);
            turns.resize_with(turn + 1 + usize::from(ends_turn), Vec::new);
            turns[turn].push(instruction);
        }
        turns
    }
}

/// The passes must touch no memory of each other. `async_stream` gives the stream for a group.
pub fn interleave(mut passes: [PairedPass; 2], mut async_stream: impl FnMut(&[AxisId]) -> Stream) -> Vec<Instruction> {
    let events_of_first = event_count(&passes[0].instructions);
    for instruction in &mut passes[1].instructions {
        if let InstructionKind::Record(event) | InstructionKind::Wait(event) = &mut instruction.kind {
            event.0 += events_of_first;
        }
    }
    let mut next_event = events_of_first.max(event_count(&passes[1].instructions));
    let mut passes = passes.map(|pass| pass.into_turns().into_iter());
    let mut merged = Vec::new();
    // For each pass, the wait with which it goes on.
    let mut waits = [None, None];
    while passes.iter().any(|turns| turns.len() > 0) {
        for pass in [0, 1] {
            let is_alone = passes[1 - pass].len() == 0;
            let Some(mut turn) = passes[pass].next() else { continue };
            let last = turn.pop_if(|last| blocks(last) && !is_alone);
            merged.extend(waits[pass].take().into_iter().chain(turn));
            let Some(last) = last else { continue };
            let stream = async_stream(last.kind.collective().expect("it blocks").1);
            let [ready, done] = [next_event, next_event + 1].map(EventId);
            next_event += 2;
            let origin = last.origin;
            merged.extend(started_on(stream, [Instruction { stream, ..last }], [ready, done], origin));
            waits[pass] = Some(Instruction { stream: Stream::Compute, kind: InstructionKind::Wait(done), origin });
        }
    }
    merged
}

/// The instructions that run `work` on `stream` after all that has been computed, and then record the second event.
pub fn started_on(
    stream: Stream,
    work: impl IntoIterator<Item = Instruction>,
    [ready, done]: [EventId; 2],
    origin: Origin,
) -> impl Iterator<Item = Instruction> {
    let on = |stream, kind| Instruction { stream, kind, origin };
    let start = [on(Stream::Compute, InstructionKind::Record(ready)), on(stream, InstructionKind::Wait(ready))];
    start.into_iter().chain(work).chain([on(stream, InstructionKind::Record(done))])
}
