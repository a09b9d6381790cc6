//! What one device does for one call of an entry: a main list of instructions, and the routines that it calls.

use super::{Instruction, InstructionKind, Plan, Stream, in_loops};
use crate::ids::{EventId, RoutineId};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeSet;

/// Inputs are written before any stream starts, and a call may overwrite them. Outputs are read after all have ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Procedure {
    /// The offset of a tensor that the device does not hold is ignored.
    pub inputs: Vec<u64>,
    /// One for each of [`Signature::fetched`](super::Signature::fetched).
    pub outputs: Vec<u64>,
    /// The main list. Running it in order, ignoring streams and events, is valid too.
    pub instructions: Vec<Instruction>,
    /// They make no calls. The devices of a stage call those that communicate in the same order.
    pub routines: Vec<Vec<Instruction>>,
    /// What each routine is for, such as `forward pass of stage 2`.
    pub purposes: Vec<String>,
}

/// Where an instruction is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InstructionPosition {
    /// None for the main list.
    pub routine: Option<RoutineId>,
    pub instruction: usize,
}

/// An instruction as it is run: see [`Procedure::unrolled`].
#[derive(Clone, Debug)]
pub struct UnrolledInstruction<'a> {
    pub position: InstructionPosition,
    /// Its index in the list that is being run, or that of the call that it is part of.
    pub outer: usize,
    pub stream: Stream,
    pub kind: Cow<'a, InstructionKind>,
    pub bases: &'a [u64],
}

/// One more than the greatest event that a list records.
pub fn event_count(list: &[Instruction]) -> u32 {
    let mut count = 0;
    for instruction in list {
        if let InstructionKind::Record(event) = instruction.kind {
            count = count.max(event.0 + 1);
        }
    }
    count
}

impl Procedure {
    /// The main list or a routine. One that the procedure lacks is empty.
    pub fn list(&self, routine: Option<RoutineId>) -> &[Instruction] {
        match routine {
            None => &self.instructions,
            Some(routine) => self.routines.get(routine.index()).map_or(&[], Vec::as_slice),
        }
    }

    /// The names of the main list and of each routine.
    pub fn lists(&self) -> impl Iterator<Item = Option<RoutineId>> + use<> {
        [None].into_iter().chain((0..self.routines.len()).map(|number| Some(RoutineId::new(number))))
    }

    /// Each instruction of the main list and of the routines once, with how often it is expected to run. For the body of a
    /// loop that is never.
    pub fn instruction_counts(&self) -> impl Iterator<Item = (&Instruction, u64)> {
        let mut calls = vec![0; self.routines.len()];
        for instruction in &self.instructions {
            if let InstructionKind::Call { routine, .. } = instruction.kind {
                calls[routine.index()] += 1;
            }
        }
        let lists = [(&self.instructions, 1)].into_iter().chain(self.routines.iter().zip(calls));
        lists.flat_map(|(list, count)| {
            let in_loops = in_loops(list.iter().map(|instruction| &instruction.kind));
            list.iter()
                .zip(in_loops)
                .map(move |(instruction, is_in_loop)| (instruction, count * u64::from(!is_in_loop)))
        })
    }

    /// The instructions of one list as they run, with the routines that `inline` chooses in the place of their calls.
    /// Events stand for the order that a call imposes on its streams, and no two have one number.
    pub fn unrolled(
        &self,
        list: Option<RoutineId>,
        inline: impl Fn(RoutineId) -> bool,
    ) -> Vec<UnrolledInstruction<'_>> {
        // Only the main list makes calls.
        let mut callees: Vec<RoutineSummary> = match list {
            None => self.routines.iter().map(|routine| RoutineSummary::of(routine)).collect(),
            Some(_) => Vec::new(),
        };
        // Where calls stay whole, a stream that only routines use has nothing to be ordered with.
        if !(0..callees.len()).any(|routine| inline(RoutineId::new(routine))) {
            let used: BTreeSet<Stream> = self.list(list).iter().map(|instruction| instruction.stream).collect();
            callees.iter_mut().for_each(|callee| callee.streams.retain(|stream| used.contains(stream)));
        }
        let mut unroller = Unroller { unrolled: Vec::new(), next_event: event_count(self.list(list)) };
        for (index, instruction) in self.list(list).iter().enumerate() {
            let as_written = UnrolledInstruction {
                position: InstructionPosition { routine: list, instruction: index },
                outer: index,
                stream: instruction.stream,
                kind: Cow::Borrowed(&instruction.kind),
                bases: &[],
            };
            let InstructionKind::Call { routine, bases } = &instruction.kind else {
                unroller.unrolled.push(as_written);
                continue;
            };
            let callee = &callees[routine.index()];
            unroller.join_streams(&callee.streams, &as_written);
            if inline(*routine) {
                unroller.inline(*routine, callee, index, bases);
            } else {
                unroller.unrolled.push(as_written.clone());
            }
            unroller.join_streams(&callee.streams, &as_written);
        }
        unroller.unrolled
    }
}

/// What unrolling needs to know of a routine. It is found once, however often the routine is called.
struct RoutineSummary<'a> {
    instructions: &'a [Instruction],
    streams: BTreeSet<Stream>,
    event_count: u32,
}

impl<'a> RoutineSummary<'a> {
    fn of(instructions: &'a [Instruction]) -> Self {
        let streams = instructions.iter().map(|instruction| instruction.stream).collect();
        Self { instructions, streams, event_count: event_count(instructions) }
    }
}

struct Unroller<'a> {
    unrolled: Vec<UnrolledInstruction<'a>>,
    /// The first event number that is not in use.
    next_event: u32,
}

impl<'a> Unroller<'a> {
    /// Makes `streams` and that of `call` wait for all that any of them has done. The events are attributed to `call`.
    fn join_streams(&mut self, streams: &BTreeSet<Stream>, call: &UnrolledInstruction<'a>) {
        let others = streams.iter().copied().filter(|&stream| stream != call.stream);
        others.clone().for_each(|other| self.order_streams(other, call.stream, call));
        others.for_each(|other| self.order_streams(call.stream, other, call));
    }

    fn order_streams(&mut self, first: Stream, then: Stream, call: &UnrolledInstruction<'a>) {
        let event = EventId(self.next_event);
        self.next_event += 1;
        let record = Cow::Owned(InstructionKind::Record(event));
        let wait = Cow::Owned(InstructionKind::Wait(event));
        self.unrolled.push(UnrolledInstruction { stream: first, kind: record, ..*call });
        self.unrolled.push(UnrolledInstruction { stream: then, kind: wait, ..*call });
    }

    /// Appends the body of the call that is at index `outer` of the main list, with new numbers for its events.
    fn inline(&mut self, routine: RoutineId, callee: &RoutineSummary<'a>, outer: usize, bases: &'a [u64]) {
        let first_event = self.next_event;
        self.next_event += callee.event_count;
        self.unrolled.reserve(callee.instructions.len());
        for (index, instruction) in callee.instructions.iter().enumerate() {
            let kind = match instruction.kind {
                InstructionKind::Record(event) => Cow::Owned(InstructionKind::Record(EventId(first_event + event.0))),
                InstructionKind::Wait(event) => Cow::Owned(InstructionKind::Wait(EventId(first_event + event.0))),
                _ => Cow::Borrowed(&instruction.kind),
            };
            let position = InstructionPosition { routine: Some(routine), instruction: index };
            self.unrolled.push(UnrolledInstruction { position, outer, stream: instruction.stream, kind, bases });
        }
    }
}

/// How far the routines of one number communicate, in any program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    /// It does not communicate.
    Device,
    /// Each transfer has its other end in the same call, so the routine can be verified and timed once, by itself.
    Stage,
    /// It is verified and timed as part of the main list, at each call.
    Pipeline,
}

impl Plan {
    /// The reach of each routine of an entry.
    pub fn reaches(&self, entry: usize) -> Vec<Reach> {
        let pipeline_axis = self.mesh.pipeline();
        let mut reaches = Vec::new();
        for program in &self.programs {
            let routines = &program.procedures[entry].routines;
            reaches.resize(routines.len().max(reaches.len()), Reach::Device);
            for (reach, routine) in reaches.iter_mut().zip(routines) {
                for (_, axes) in routine.iter().filter_map(|instruction| instruction.kind.collective()) {
                    let crosses_stages = pipeline_axis.is_some_and(|axis| axes.contains(&axis));
                    *reach = if crosses_stages { Reach::Pipeline } else { Reach::Stage.max(*reach) };
                }
            }
        }
        reaches
    }

    /// For each program one list, unrolled with only the routines that reach other stages inlined.
    pub fn unrolled_programs(
        &self,
        entry: usize,
        list: Option<RoutineId>,
        reaches: &[Reach],
    ) -> Vec<Vec<UnrolledInstruction<'_>>> {
        let crosses_stages = |routine: RoutineId| reaches[routine.index()] == Reach::Pipeline;
        self.programs.iter().map(|program| program.procedures[entry].unrolled(list, crosses_stages)).collect()
    }
}
