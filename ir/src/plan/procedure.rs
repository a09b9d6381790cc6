//! What one device does for one call of an entry: a main list of instructions, and the routines that it calls.

use super::{Instruction, InstructionKind, Plan, Stream};
use crate::ids::{EventId, RoutineId};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;

/// Inputs are written before both streams start, and a call may overwrite them. Outputs are read after both streams end.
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

/// An instruction as it is run: see [`Procedure::lines`].
#[derive(Clone, Debug)]
pub struct UnrolledInstruction<'a> {
    pub position: InstructionPosition,
    /// Its place in the list that is being run, or that of the call that it is part of.
    pub outer: usize,
    pub stream: Stream,
    pub kind: Cow<'a, InstructionKind>,
    pub bases: &'a [u64],
}

fn event_count(list: &[Instruction]) -> u32 {
    let recorded =
        list.iter().filter_map(|each| if let InstructionKind::Record(event) = each.kind { Some(event) } else { None });
    recorded.max().map_or(0, |last| last.0 + 1)
}

impl Procedure {
    /// The main list or a routine. One that the procedure lacks is empty.
    pub fn list(&self, routine: Option<RoutineId>) -> &[Instruction] {
        routine.map_or(&self.instructions, |id| self.routines.get(id.index()).map_or(&[], |routine| routine))
    }

    /// The names of the main list and of each routine.
    pub fn lists(&self) -> impl Iterator<Item = Option<RoutineId>> + use<> {
        [None].into_iter().chain((0..self.routines.len()).map(|number| Some(RoutineId::new(number))))
    }

    /// Each instruction of the main list and of the routines once, with how often it runs.
    pub fn counted(&self) -> impl Iterator<Item = (&Instruction, u64)> {
        let mut calls = vec![0; self.routines.len()];
        for each in &self.instructions {
            if let InstructionKind::Call { routine, .. } = each.kind {
                calls[routine.index()] += 1;
            }
        }
        let lists = [(&self.instructions, 1)].into_iter().chain(self.routines.iter().zip(calls));
        lists.flat_map(|(list, count)| list.iter().map(move |each| (each, count)))
    }

    /// The course of one list, with the routines that `inline` chooses in the place of their calls. Events stand for
    /// the order that a call imposes on the two streams, and no two have one number.
    pub fn unrolled(
        &self,
        list: Option<RoutineId>,
        inline: impl Fn(RoutineId) -> bool,
    ) -> Vec<UnrolledInstruction<'_>> {
        let describe = |routine: &Vec<Instruction>| {
            (routine.iter().any(|each| each.stream == Stream::Communication), event_count(routine))
        };
        let routines: Vec<(bool, u32)> = self.routines.iter().filter(|_| list.is_none()).map(describe).collect();
        let (mut lines, mut events) = (Vec::new(), event_count(self.list(list)));
        for (outer, each) in self.list(list).iter().enumerate() {
            let position = InstructionPosition { routine: list, instruction: outer };
            let line = UnrolledInstruction {
                position,
                outer,
                stream: each.stream,
                kind: Cow::Borrowed(&each.kind),
                bases: &[],
            };
            let InstructionKind::Call { routine, bases } = &each.kind else {
                lines.push(line);
                continue;
            };
            let (has_two_streams, own_events) = routines[routine.index()];
            let join = |lines: &mut Vec<_>, events: &mut u32| {
                let ways = [[Stream::Communication, Stream::Compute], [Stream::Compute, Stream::Communication]];
                for [first, then] in ways.into_iter().filter(|_| has_two_streams) {
                    let order = [
                        (first, InstructionKind::Record(EventId(*events))),
                        (then, InstructionKind::Wait(EventId(*events))),
                    ];
                    lines.extend(order.map(|(stream, action)| UnrolledInstruction {
                        stream,
                        kind: Cow::Owned(action),
                        ..line
                    }));
                    *events += 1;
                }
            };
            join(&mut lines, &mut events);
            if inline(*routine) {
                lines.extend(self.routines[routine.index()].iter().enumerate().map(|(instruction, each)| {
                    let action = match each.kind {
                        InstructionKind::Record(event) => {
                            Cow::Owned(InstructionKind::Record(EventId(events + event.0)))
                        }
                        InstructionKind::Wait(event) => Cow::Owned(InstructionKind::Wait(EventId(events + event.0))),
                        _ => Cow::Borrowed(&each.kind),
                    };
                    let position = InstructionPosition { routine: Some(*routine), instruction };
                    UnrolledInstruction { position, outer, stream: each.stream, kind: action, bases }
                }));
                events += own_events;
            } else {
                lines.push(line.clone());
            }
            join(&mut lines, &mut events);
        }
        lines
    }
}

/// Whom the routines of one number deal with, in any program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Device,
    /// Each transfer has its other end in the same call, so the routine can be verified and timed once, by itself.
    Stage,
    /// It is verified and timed as part of the main list, at each call.
    Pipeline,
}

impl Plan {
    /// The reach of each routine of an entry.
    pub fn reaches(&self, entry: usize) -> Vec<Reach> {
        let (mut reaches, pipeline) = (Vec::new(), self.mesh.pipeline());
        for routines in self.programs.iter().map(|program| &program.procedures[entry].routines) {
            reaches.resize(routines.len().max(reaches.len()), Reach::Device);
            for (reach, routine) in reaches.iter_mut().zip(routines) {
                for (_, axes) in routine.iter().filter_map(|each| each.kind.collective()) {
                    let crosses = pipeline.is_some_and(|axis| axes.contains(&axis));
                    *reach = if crosses { Reach::Pipeline } else { Reach::Stage.max(*reach) };
                }
            }
        }
        reaches
    }

    /// For each program the lines of one list, with only the routines that reach other stages inlined.
    pub fn script(
        &self,
        entry: usize,
        list: Option<RoutineId>,
        reaches: &[Reach],
    ) -> Vec<Vec<UnrolledInstruction<'_>>> {
        let crosses = |routine: RoutineId| reaches[routine.index()] == Reach::Pipeline;
        self.programs.iter().map(|program| program.procedures[entry].unrolled(list, crosses)).collect()
    }
}
