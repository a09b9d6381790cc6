//! Interleaves the instructions of two passes over different micro-batches, so that each computes while the other waits
//! for a collective. That hides what no matmul of the same pass can, such as the all-to-alls around experts.
//!
//! The passes take **turns**, each of which ends with a collective that would block the compute stream. The pass that can
//! start its collective sooner goes next, and while it waits for its last one, the other runs the first kernels of its own
//! turn. A collective has the same turn in all programs, and the first program decides the order of turns for all, so
//! all devices agree on the order of collectives.

use crate::communicate::{LocalEntry, LocalOp};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use tg_ir::graph::Origin;
use tg_ir::ids::{AxisId, CollectiveId, EventId};
use tg_ir::plan::{Instruction, InstructionKind, PerStream, Stream, event_count, in_loops};
use tg_ir::units::Seconds;

pub struct PairedPass {
    pub instructions: Vec<Instruction>,
    /// Roughly, for each instruction.
    pub times: Vec<Seconds>,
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

/// An instruction, or a loop with its body.
struct Step {
    instructions: Vec<Instruction>,
    time: Seconds,
    /// Whether other devices take part, so that its place in the order is fixed.
    communicates: bool,
}

#[derive(Default)]
struct Turn {
    steps: VecDeque<Step>,
    collective: Option<Step>,
}

impl PairedPass {
    fn into_turns(self) -> VecDeque<Turn> {
        let in_loops: Vec<bool> = in_loops(self.instructions.iter().map(|instruction| &instruction.kind)).collect();
        let numbered = self.instructions.iter().enumerate();
        let last_rounds: FxHashMap<_, _> =
            numbered.filter_map(|(index, each)| Some((each.kind.collective()?.0, index))).collect();
        // One turn follows the last collective of any program, so all programs have as many.
        let turn_count = self.turns.values().max().map_or(0, |last| last + 1) + 1;
        let mut turns: VecDeque<Turn> = (0..turn_count).map(|_| Turn::default()).collect();
        let mut current = 0;
        for (index, (instruction, time)) in self.instructions.into_iter().zip(self.times).enumerate() {
            if in_loops[index] {
                turns[current].steps.back_mut().expect("a body follows its loop").instructions.push(instruction);
                continue;
            }
            let collective = instruction.kind.collective().map(|(id, _)| id);
            current = collective.map_or(0, |id| self.turns[&id]).max(current);
            let ends_turn = blocks(&instruction) && collective.is_some_and(|id| last_rounds[&id] == index);
            let step = Step {
                time: if instruction.stream == Stream::Compute { time } else { Seconds(0.0) },
                communicates: collective.is_some() || matches!(instruction.kind, InstructionKind::While { .. }),
                instructions: vec![instruction],
            };
            if ends_turn {
                turns[current].collective = Some(step);
                current += 1;
            } else {
                turns[current].steps.push_back(step);
            }
        }
        turns
    }
}

struct PassProgress {
    turns: VecDeque<Turn>,
    /// The wait with which it goes on, and when that ends.
    wait: Option<Instruction>,
    ready_at: Seconds,
}

struct Interleaver {
    passes: [PassProgress; 2],
    merged: Vec<Instruction>,
    next_event: u32,
    /// When each stream will have done all that is merged.
    clocks: PerStream<Seconds>,
}

/// The passes must touch no memory of each other. `order` has the pass of each turn, and is filled in if it is empty.
/// `async_stream` gives the stream for a group.
pub fn interleave(
    mut passes: [PairedPass; 2],
    order: &mut Vec<usize>,
    mut async_stream: impl FnMut(&[AxisId]) -> Stream,
) -> Vec<Instruction> {
    let events_of_first = event_count(&passes[0].instructions);
    for instruction in &mut passes[1].instructions {
        if let InstructionKind::Record(event) | InstructionKind::Wait(event) = &mut instruction.kind {
            event.0 += events_of_first;
        }
    }
    let mut interleaver = Interleaver {
        next_event: events_of_first.max(event_count(&passes[1].instructions)),
        passes: passes.map(|pass| PassProgress { turns: pass.into_turns(), wait: None, ready_at: Seconds(0.0) }),
        merged: Vec::new(),
        clocks: PerStream::default(),
    };
    let turn_count = interleaver.passes.iter().map(|pass| pass.turns.len()).sum();
    for number in 0..turn_count {
        if number == order.len() {
            order.push(interleaver.sooner_pass());
        }
        interleaver.fill_wait_of(order[number]);
        interleaver.take_turn(order[number], &mut async_stream);
    }
    interleaver.merged
}

impl Interleaver {
    /// The pass that can start its next collective sooner. One that has none left is kept to compute under the other's.
    fn sooner_pass(&self) -> usize {
        let [first, second] = self.passes.each_ref().map(|pass| {
            let work = pass.turns.front().into_iter().flat_map(|turn| &turn.steps).map(|step| step.time);
            let end = pass.ready_at.max(self.clocks[Stream::Compute]) + work.sum();
            (pass.turns.is_empty(), pass.turns.len() == 1, end.0)
        });
        usize::from(second < first)
    }

    /// Runs kernels of the other pass for as long as `pass` would wait.
    fn fill_wait_of(&mut self, pass: usize) {
        let other = 1 - pass;
        while self.passes[other].ready_at.max(self.clocks[Stream::Compute]) < self.passes[pass].ready_at
            && let Some(turn) = self.passes[other].turns.front_mut()
            && let Some(step) = turn.steps.pop_front_if(|step| !step.communicates)
        {
            self.run(other, step);
        }
    }

    fn take_turn(&mut self, pass: usize, async_stream: &mut impl FnMut(&[AxisId]) -> Stream) {
        let Turn { steps, collective } = self.passes[pass].turns.pop_front().expect("all programs have as many turns");
        self.resume(pass);
        steps.into_iter().for_each(|step| self.run(pass, step));
        let Some(mut collective) = collective else { return };
        if self.passes[1 - pass].turns.is_empty() {
            return self.run(pass, collective);
        }
        let instruction = collective.instructions.remove(0);
        let origin = instruction.origin;
        let stream = async_stream(instruction.kind.collective().expect("it blocks").1);
        let [ready, done] = [self.next_event, self.next_event + 1].map(EventId);
        self.next_event += 2;
        self.merged.extend(started_on(stream, [Instruction { stream, ..instruction }], [ready, done], origin));
        self.clocks[stream] = self.clocks[stream].max(self.clocks[Stream::Compute]) + collective.time;
        self.passes[pass].ready_at = self.clocks[stream];
        self.passes[pass].wait =
            Some(Instruction { stream: Stream::Compute, kind: InstructionKind::Wait(done), origin });
    }

    fn resume(&mut self, pass: usize) {
        self.merged.extend(self.passes[pass].wait.take());
        self.clocks[Stream::Compute] = self.clocks[Stream::Compute].max(self.passes[pass].ready_at);
    }

    fn run(&mut self, pass: usize, step: Step) {
        self.resume(pass);
        self.merged.extend(step.instructions);
        self.clocks[Stream::Compute] += step.time;
    }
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
