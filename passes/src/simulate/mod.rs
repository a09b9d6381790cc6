//! A discrete-event simulator that plays a plan against a topology's streams and links.
//!
//! Kernels take the time that the cost model gives them. A transfer starts when both ends have posted it, and shares
//! each link that it crosses with the others there. Of machines that are bound to behave alike, one is played.
//! A routine that stays within its stage is played once, and each call of it takes that time.

mod engine;
mod meetings;
mod patterns;
mod player;
mod pricing;
mod sharing;
mod symmetry;
#[cfg(test)]
mod tests;
mod transfers;

use engine::{Engine, Played};
use patterns::Patterns;
use pricing::{Pricer, boundary_time};
use std::collections::BTreeMap;
use std::mem::take;
use symmetry::Symmetry;
use tg_ir::ids::RoutineId;
use tg_ir::plan::{Plan, Reach};
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Channel, Topology};
use transfers::Matcher;

/// The predicted course of one call.
#[derive(Clone, Debug, PartialEq)]
pub struct Simulation {
    /// Infinite if devices would wait for each other for ever. On CPU devices it includes passing the inputs and
    /// outputs; on GPUs they are taken to be in device memory.
    pub time: Seconds,
    /// The kernels, copies and exchanges that held up the end, each waiting for the one before.
    pub critical_path: Vec<Step>,
    /// The part of the critical path that is spent in exchanges.
    pub exposed_communication: Seconds,
    /// One for each device that was played, in order of rank.
    pub devices: Vec<DeviceLoad>,
    /// The links of the machines that were played, busiest first. Idle ones are left out.
    pub links: Vec<LinkLoad>,
}

/// An instruction, and when it ran.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    pub rank: usize,
    /// Its place in the rank's main list, or that of the call that it is part of.
    pub instruction: usize,
    pub start: Seconds,
    pub end: Seconds,
}

/// How one device spent the call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceLoad {
    pub rank: usize,
    /// How many ranks behave like this one, itself included.
    pub alike: usize,
    /// The time in kernels and copies.
    pub compute: Seconds,
    /// The time in exchanges, waiting for peers included. On a GPU it may overlap `compute`.
    pub communication: Seconds,
}

/// What crossed one direction of one link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LinkLoad {
    pub channel: Channel,
    pub bytes: Bytes,
    /// The time that those bytes take at the link's sustained rate.
    pub busy: Seconds,
}

/// Every kernel, copy, exchange and call of one list, on the devices that were played.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// Rank after rank, and each rank's in an order in which they could run.
    pub steps: Vec<Step>,
    /// For each rank, the steps that held up its own end.
    pub paths: BTreeMap<usize, Vec<Step>>,
}

/// Plays one call of the entry with this number. The plan's mesh must lie on devices of `topology`.
pub fn simulate(plan: &Plan, entry: usize, topology: &Topology) -> Simulation {
    play(plan, entry, topology, false, |lists| Symmetry::find(plan, topology, lists)).0
}

/// Like [`simulate`], and also gives the timeline of each routine, from its own start, and last that of the main list.
pub fn timelines(plan: &Plan, entry: usize, topology: &Topology) -> (Simulation, Vec<Timeline>) {
    play(plan, entry, topology, true, |lists| Symmetry::find(plan, topology, lists))
}

fn play(
    plan: &Plan,
    entry: usize,
    topology: &Topology,
    with_timelines: bool,
    symmetry: impl FnOnce(&[Patterns]) -> Symmetry,
) -> (Simulation, Vec<Timeline>) {
    let (reaches, stage) = (plan.reaches(entry), plan.mesh.stage_axes());
    let by_itself = |number: usize| match reaches[number] {
        Reach::Pipeline => vec![vec![]; plan.programs.len()],
        _ => plan.script(entry, Some(RoutineId::new(number)), &reaches),
    };
    let scripts: Vec<_> = (0..reaches.len()).map(by_itself).chain([plan.script(entry, None, &reaches)]).collect();
    let lists: Vec<Patterns> = scripts.iter().map(|lines| Patterns::new(plan, lines, &reaches, &stage)).collect();
    let (symmetry, mut pricer, mut played) = (symmetry(&lists), Pricer::new(plan, entry, topology), Vec::new());
    for (number, patterns) in lists.iter().enumerate() {
        let routines = if number == reaches.len() { &played[..] } else { &[] };
        played.push(
            Engine::new(&Matcher { plan, topology, patterns, symmetry: &symmetry }, &mut pricer, routines)
                .run(with_timelines),
        );
    }
    let timeline = |list: &mut Played| Timeline { steps: take(&mut list.steps), paths: take(&mut list.paths) };
    let timelines = played.iter_mut().map(timeline).collect();
    let Played { devices, critical_path, links, .. } = played.pop().unwrap_or_default();
    let last = devices.values().reduce(|last, part| if part.end > last.end { part } else { last });
    let (end, exposed_communication) = last.map(|part| (part.end, part.exposed)).unwrap_or_default();
    let simulation = Simulation {
        time: end + boundary_time(plan, entry, topology),
        critical_path,
        exposed_communication,
        devices: devices.values().map(|part| part.load).collect(),
        links,
    };
    (simulation, timelines)
}
