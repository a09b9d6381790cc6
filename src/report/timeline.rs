//! The simulated timeline of one call: what each device did when, and which of it is on the critical path.
//!
//! The simulator gives the main list and each routine apart. The `inlined` views put a routine in the place of its calls.

use super::group_by;
use crate::Planned;
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::graph::Origin;
use tg_ir::ids::{CollectiveId, RoutineId};
use tg_ir::plan::{Instruction, InstructionKind, Plan};
use tg_ir::units::Seconds;
use tg_passes::simulate::{SimulatedStep, SimulatedTimeline, Simulation, simulate_with_timelines};

/// One run of a kernel, a copy, an exchange or a routine.
#[derive(Clone, Copy)]
pub struct TimedInstruction<'a> {
    pub rank: usize,
    pub instruction: &'a Instruction,
    /// The base addresses of the routine call that it is part of.
    pub bases: &'a [u64],
    pub start: Seconds,
    pub end: Seconds,
    pub is_critical: bool,
}

impl<'a> TimedInstruction<'a> {
    /// A step of a routine of `entry`, or with none of its main list.
    fn new(plan: &'a Plan, entry: usize, routine: Option<RoutineId>, step: &SimulatedStep) -> Self {
        let instruction = &plan.program(step.rank).procedures[entry].list(routine)[step.instruction];
        Self { rank: step.rank, instruction, bases: &[], start: step.start, end: step.end, is_critical: false }
    }

    pub fn duration(&self) -> Seconds {
        self.end - self.start
    }

    pub fn collective(&self) -> Option<CollectiveId> {
        self.instruction.kind.collective().map(|(id, ..)| id)
    }
}

type InstructionsByRank<'a> = FxHashMap<usize, Vec<TimedInstruction<'a>>>;

/// The timeline of a routine, from its own start.
#[derive(Default)]
struct RoutineTimeline<'a> {
    all: InstructionsByRank<'a>,
    /// Those that held up each rank's end.
    critical: InstructionsByRank<'a>,
}

impl<'a> RoutineTimeline<'a> {
    fn new(plan: &'a Plan, entry: usize, routine: RoutineId, simulated: &SimulatedTimeline) -> Self {
        let timed = |step| TimedInstruction::new(plan, entry, Some(routine), step);
        let mut timeline = Self::default();
        for steps in simulated.steps.chunk_by(|a, b| a.rank == b.rank) {
            timeline.all.insert(steps[0].rank, steps.iter().map(timed).collect());
        }
        for (&rank, path) in &simulated.critical_paths {
            timeline.critical.insert(rank, path.iter().map(timed).collect());
        }
        timeline
    }
}

pub struct CallTimeline<'a> {
    pub entry: usize,
    pub simulation: Simulation,
    /// The main list, rank after rank. Of ranks that are bound to behave alike, only one is here.
    main: Vec<TimedInstruction<'a>>,
    routines: Vec<RoutineTimeline<'a>>,
}

/// The time that the kernels and copies of one source line spend on the critical path.
pub struct LineComputeTime {
    pub origin: Origin,
    pub time: Seconds,
}

impl<'a> CallTimeline<'a> {
    pub fn simulate(planned: &'a Planned, entry: usize) -> Self {
        let plan = planned.outline();
        let (simulation, mut simulated) = simulate_with_timelines(plan, entry, &planned.topology);
        let critical: FxHashSet<_> =
            simulation.critical_path.iter().map(|step| (step.rank, step.instruction)).collect();
        // The main list's timeline comes last, after those of the routines.
        let mut main = Vec::new();
        for step in &simulated.pop().unwrap_or_default().steps {
            let is_critical = critical.contains(&(step.rank, step.instruction));
            main.push(TimedInstruction { is_critical, ..TimedInstruction::new(plan, entry, None, step) });
        }
        let mut routines = Vec::new();
        for (index, timeline) in simulated.iter().enumerate() {
            routines.push(RoutineTimeline::new(plan, entry, RoutineId::new(index), timeline));
        }
        Self { entry, simulation, main, routines }
    }

    /// The ranks that were simulated.
    pub fn ranks(&self) -> impl Iterator<Item = usize> {
        self.simulation.devices.iter().map(|device| device.rank)
    }

    /// The main list of one of those ranks, in an order in which it could run.
    pub fn of_rank(&self, rank: usize) -> &[TimedInstruction<'a>] {
        let start = self.main.partition_point(|timed| timed.rank < rank);
        let end = self.main.partition_point(|timed| timed.rank <= rank);
        &self.main[start..end]
    }

    pub fn critical_path(&self) -> impl Iterator<Item = &TimedInstruction<'a>> {
        self.main.iter().filter(|timed| timed.is_critical)
    }

    /// Like [`Self::of_rank`], with the instructions of each routine in the place of its calls.
    pub fn of_rank_inlined(&self, rank: usize) -> impl Iterator<Item = TimedInstruction<'a>> {
        self.of_rank(rank).iter().flat_map(|timed| self.inline(timed, |routine| &routine.all))
    }

    /// Like [`Self::critical_path`], with the critical path of each routine in the place of its calls.
    pub fn critical_path_inlined(&self) -> impl Iterator<Item = TimedInstruction<'a>> {
        self.critical_path().flat_map(|timed| self.inline(timed, |routine| &routine.critical))
    }

    /// An instruction itself or, for a call, what `select` gives of its routine, moved to the time of the call.
    fn inline<'s>(
        &'s self,
        outer: &'s TimedInstruction<'a>,
        select: impl Fn(&'s RoutineTimeline<'a>) -> &'s InstructionsByRank<'a>,
    ) -> impl Iterator<Item = TimedInstruction<'a>> + 's {
        let mut body = std::slice::from_ref(outer);
        let mut bases: &'a [u64] = &[];
        let mut offset = Seconds(0.0);
        if let InstructionKind::Call { routine, bases: call_bases } = &outer.instruction.kind {
            body = select(&self.routines[routine.index()]).get(&outer.rank).map_or(&[], Vec::as_slice);
            bases = call_bases;
            offset = outer.start;
        }
        body.iter().map(move |inner| TimedInstruction {
            bases,
            start: offset + inner.start,
            end: offset + inner.end,
            ..*inner
        })
    }

    pub fn critical_compute_by_line(&self) -> Vec<LineComputeTime> {
        let compute = self.critical_path_inlined().filter(|timed| timed.collective().is_none());
        let mut lines = Vec::new();
        for of_line in group_by(compute, |timed| timed.instruction.origin) {
            let time = of_line.iter().map(TimedInstruction::duration).sum();
            lines.push(LineComputeTime { origin: of_line[0].instruction.origin, time });
        }
        lines
    }
}
