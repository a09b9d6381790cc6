//! The simulated course of one call: what each device did when, and which of it held up the end.

use super::alike;
use crate::Planned;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use tg_ir::graph::Origin;
use tg_ir::ids::{CollectiveId, RoutineId};
use tg_ir::plan::{Instruction, InstructionKind};
use tg_ir::units::Seconds;
use tg_passes::simulate::{Simulation, Step, timelines};

/// One run of a kernel, a copy, an exchange or a routine.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub rank: usize,
    pub instruction: &'a Instruction,
    /// Those of the call that it is part of.
    pub bases: &'a [u64],
    pub start: Seconds,
    pub end: Seconds,
    pub is_critical: bool,
}

impl Span<'_> {
    pub fn time(&self) -> Seconds {
        self.end - self.start
    }

    pub fn collective(&self) -> Option<CollectiveId> {
        self.instruction.kind.collective().map(|collective| collective.0)
    }
}

/// The spans of a routine, from its own start.
struct Routine<'a> {
    spans: FxHashMap<usize, Vec<Span<'a>>>,
    /// For each rank, those that held up its end.
    paths: BTreeMap<usize, Vec<Span<'a>>>,
}

pub struct Course<'a> {
    pub entry: usize,
    pub simulation: Simulation,
    /// Those of the main list, rank after rank. Of ranks that are bound to behave alike, only one is here.
    spans: Vec<Span<'a>>,
    routines: Vec<Routine<'a>>,
}

impl<'a> Course<'a> {
    pub fn of(planned: &'a Planned, entry: usize) -> Self {
        let plan = planned.outline();
        let (simulation, mut timelines) = timelines(plan, entry, &planned.topology);
        let span = |list: Option<RoutineId>, &Step { rank, instruction, start, end }: &Step| {
            let instruction = &plan.program(rank).procedures[entry].list(list)[instruction];
            Span { rank, instruction, bases: &[], start, end, is_critical: false }
        };
        let critical: FxHashSet<_> =
            simulation.critical_path.iter().map(|step| (step.rank, step.instruction)).collect();
        let marked =
            |step: &Step| Span { is_critical: critical.contains(&(step.rank, step.instruction)), ..span(None, step) };
        let spans = timelines.pop().unwrap_or_default().steps.iter().map(marked).collect();
        let routines = timelines.iter().enumerate().map(|(number, timeline)| {
            let spans = |steps: &[Step]| steps.iter().map(|step| span(Some(RoutineId::new(number)), step)).collect();
            Routine {
                spans: timeline.steps.chunk_by(|a, b| a.rank == b.rank).map(|own| (own[0].rank, spans(own))).collect(),
                paths: timeline.paths.iter().map(|(&rank, path)| (rank, spans(path))).collect(),
            }
        });
        Self { entry, spans, routines: routines.collect(), simulation }
    }

    /// The spans of the main list of one of the simulation's devices, in an order in which they could run.
    pub fn of_rank(&self, rank: usize) -> &[Span<'a>] {
        let [first, last] = [rank, rank + 1].map(|rank| self.spans.partition_point(|span| span.rank < rank));
        &self.spans[first..last]
    }

    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        self.simulation.devices.iter().map(|device| device.rank)
    }

    pub fn critical(&self) -> impl Iterator<Item = &Span<'a>> {
        self.spans.iter().filter(|span| span.is_critical)
    }

    /// A span itself or, for a call, what `parts` gives of its routine.
    fn opened<'s>(
        &'s self,
        outer: &'s Span<'a>,
        parts: impl Fn(&'s Routine<'a>) -> Option<&'s Vec<Span<'a>>>,
    ) -> impl Iterator<Item = Span<'a>> + 's {
        let (parts, bases, start): (&[Span<'a>], &'a [u64], _) = match &outer.instruction.kind {
            InstructionKind::Call { routine, bases } => {
                (parts(&self.routines[routine.index()]).map_or(&[], |parts| parts), bases, outer.start)
            }
            _ => (std::slice::from_ref(outer), &[], Seconds(0.0)),
        };
        parts.iter().map(move |part| Span { bases, start: start + part.start, end: start + part.end, ..*part })
    }

    /// Like [`Self::of_rank`], with the instructions of each routine in the place of its calls.
    pub fn in_detail(&self, rank: usize) -> impl Iterator<Item = Span<'a>> {
        self.of_rank(rank).iter().flat_map(move |span| self.opened(span, move |routine| routine.spans.get(&rank)))
    }

    /// Like [`Self::critical`], with the critical path of each routine in the place of its calls.
    pub fn critical_in_detail(&self) -> impl Iterator<Item = Span<'a>> {
        self.critical().flat_map(|span| self.opened(span, |routine| routine.paths.get(&span.rank)))
    }

    /// The time that the kernels and copies of each line spend on the critical path.
    pub fn computing(&self) -> Vec<(Origin, Seconds)> {
        let computing = self.critical_in_detail().filter(|span| span.collective().is_none());
        let lines = alike(computing, |span| span.instruction.origin);
        lines.iter().map(|spans| (spans[0].instruction.origin, spans.iter().map(Span::time).sum())).collect()
    }
}
