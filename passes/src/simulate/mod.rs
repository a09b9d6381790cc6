//! A discrete-event simulator that runs a plan against a topology's streams and links.
//!
//! Kernels take the time that the cost model gives them. A transfer starts when both ends have posted it, and shares
//! each link that it crosses with the others there. Of machines that are bound to behave alike, one is simulated.
//! A routine that stays within its pipeline stage is simulated once, and each call of it takes that time.
//!
//! | Module | Does |
//! | --- | --- |
//! | `patterns` | finds the distinct exchanges of an instruction list |
//! | `symmetry` | picks a representative for each class of ranks that behave alike |
//! | `durations` | costs the instructions that depend on no other rank |
//! | `transfers` | matches sends with receives |
//! | `collective_matching` | matches the calls that a whole group begins together |
//! | `fair_sharing` | gives transfers their max-min fair rates |
//! | `streams` | runs the streams of one rank |
//! | `engine` | runs the event loop |

mod collective_matching;
mod durations;
mod engine;
mod fair_sharing;
mod patterns;
mod streams;
mod symmetry;
#[cfg(test)]
mod tests;
mod transfers;

use durations::{InstructionDurations, host_io_time};
use engine::{Engine, ListResult, TimelineDetail};
use patterns::ListPatterns;
use std::collections::BTreeMap;
use symmetry::Symmetry;
use tg_ir::ids::RoutineId;
use tg_ir::plan::{Plan, Reach, in_loops};
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{DeviceLocation, LinkChannel, Topology};

/// What is predicted for one call.
#[derive(Clone, Debug, PartialEq)]
pub struct Simulation {
    /// Infinite if the devices would deadlock. On CPU devices it includes passing the inputs and outputs; on GPUs they
    /// are taken to be in device memory.
    pub time: Seconds,
    /// The kernels, copies and exchanges that held up the end, each waiting for the one before.
    pub critical_path: Vec<SimulatedStep>,
    /// The part of the critical path that is spent in exchanges.
    pub exposed_communication: Seconds,
    /// One for each device that was simulated, in order of rank.
    pub devices: Vec<DeviceLoad>,
    /// The links of the machines that were simulated, busiest first. Idle ones are left out.
    pub links: Vec<LinkLoad>,
}

/// An instruction, and when it ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SimulatedStep {
    pub rank: usize,
    /// Its index in the rank's main list, or that of the call that it is part of.
    pub instruction: usize,
    pub start: Seconds,
    pub end: Seconds,
}

/// How one device spent the call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceLoad {
    pub rank: usize,
    /// How many ranks this one represents, itself included.
    pub class_size: usize,
    /// The time in kernels and copies.
    pub compute: Seconds,
    /// The time in exchanges, waiting for peers included. On a GPU it may overlap `compute`.
    pub communication: Seconds,
}

/// What crossed one direction of one link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkLoad {
    pub channel: LinkChannel,
    pub bytes: Bytes,
    /// The time that those bytes take at the link's sustained rate.
    pub busy: Seconds,
}

/// Every kernel, copy, exchange and call of one instruction list, on the devices that were simulated.
#[derive(Clone, Debug, Default)]
pub struct SimulatedTimeline {
    /// Rank after rank, and each rank's in an order in which they could run.
    pub steps: Vec<SimulatedStep>,
    /// For each rank, the critical path to its own end.
    pub critical_paths: BTreeMap<usize, Vec<SimulatedStep>>,
}

/// An instruction of a simulated rank, by its index in the unrolled list that the rank runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct RankInstruction {
    rank: usize,
    index: usize,
}

/// One instruction list, which is a routine or the main list, with all that is needed to simulate it.
#[derive(Clone, Copy)]
struct ListContext<'a> {
    plan: &'a Plan,
    topology: &'a Topology,
    patterns: &'a ListPatterns<'a>,
    symmetry: &'a Symmetry,
}

impl ListContext<'_> {
    fn locate(&self, rank: usize) -> DeviceLocation {
        self.topology.locate(self.plan.mesh.devices[rank])
    }
}

/// Simulates one call of the entry with this number. The plan's mesh must lie on devices of `topology`.
pub fn simulate(plan: &Plan, entry: usize, topology: &Topology) -> Simulation {
    let (simulation, _) = simulate_with(plan, entry, topology, TimelineDetail::Empty, Symmetry::find);
    simulation
}

/// Like [`simulate`], and also gives the timeline of each routine, from its own start, and last that of the main list.
pub fn simulate_with_timelines(plan: &Plan, entry: usize, topology: &Topology) -> (Simulation, Vec<SimulatedTimeline>) {
    simulate_with(plan, entry, topology, TimelineDetail::Full, Symmetry::find)
}

/// `find_symmetry` is a parameter so that tests can compare with simulating every rank.
fn simulate_with(
    plan: &Plan,
    entry: usize,
    topology: &Topology,
    detail: TimelineDetail,
    find_symmetry: impl FnOnce(&Plan, &Topology, &[ListPatterns]) -> Symmetry,
) -> (Simulation, Vec<SimulatedTimeline>) {
    let _span = tracing::info_span!("simulate", entry = plan.entries[entry].name).entered();

    // The routines come first, by their numbers, and the main list last.
    let reaches = plan.reaches(entry);
    let mut unrolled_lists = Vec::new();
    for (number, reach) in reaches.iter().enumerate() {
        unrolled_lists.push(match reach {
            // A routine that waits for other pipeline stages has no time of its own. It is inlined in the main list.
            Reach::Pipeline => vec![Vec::new(); plan.programs.len()],
            Reach::Device | Reach::Stage => plan.unrolled_programs(entry, Some(RoutineId::new(number)), &reaches),
        });
    }
    unrolled_lists.push(plan.unrolled_programs(entry, None, &reaches));

    // Times assume that no loop runs.
    for list in unrolled_lists.iter_mut().flatten() {
        let is_in_loop: Vec<bool> = in_loops(list.iter().map(|instruction| &*instruction.kind)).collect();
        let mut is_in_loop = is_in_loop.into_iter();
        list.retain(|_| is_in_loop.next() == Some(false));
    }

    let stage_axes = plan.mesh.stage_axes();
    let lists: Vec<ListPatterns> =
        unrolled_lists.iter().map(|programs| ListPatterns::new(plan, programs, &reaches, &stage_axes)).collect();
    let symmetry = find_symmetry(plan, topology, &lists);
    let (main_list, routine_lists) = lists.split_last().expect("there is a main list");

    let mut durations = InstructionDurations::new(plan, entry, topology);
    let mut routines: Vec<ListResult> = Vec::new();
    for patterns in routine_lists {
        let context = ListContext { plan, topology, patterns, symmetry: &symmetry };
        routines.push(Engine::new(context, &mut durations, &[]).run(detail));
    }
    let context = ListContext { plan, topology, patterns: main_list, symmetry: &symmetry };
    let main = Engine::new(context, &mut durations, &routines).run(detail);

    let simulation = Simulation {
        time: main.end + host_io_time(plan, entry, topology),
        critical_path: main.critical_path,
        exposed_communication: main.exposed_communication,
        devices: main.ranks.values().map(|rank| rank.load).collect(),
        links: main.links,
    };
    tracing::debug!(
        time = %simulation.time,
        exposed_communication = %simulation.exposed_communication,
        ranks = plan.ranks.len(),
        simulated_ranks = simulation.devices.len(),
        routines = routines.len(),
        "simulated a call",
    );
    let timelines = routines.into_iter().map(|routine| routine.timeline).chain([main.timeline]).collect();
    (simulation, timelines)
}
