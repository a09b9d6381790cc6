//! The end of the search. The best few solutions are lowered to real plans: the arena says whether one fits, and the
//! simulator which is fastest.

use super::shapes::Shape;
use super::trial::{Bench, GLANCE, THOROUGH, Trial};
use super::{Candidate, Options, PartitionError, Partitioned, Strategy, refusal};
use crate::lower::{LoweredPlan, lower_within};
use crate::reserve::arena_capacities;
use crate::simulate::simulate;
use crate::solve::Solution;
use std::cmp::Ordering;
use std::sync::Arc;
use tg_ir::module::{Module, ModuleMesh};
use tg_ir::plan::Plan;
use tg_ir::units::{Bytes, Seconds};
use tg_topology::Topology;
use tg_topology::assignment::assign_devices;

/// How many solutions are lowered and simulated, once one fits.
const FINALISTS: usize = 3;
/// Of plans that are as fast, the one with fewer axes wins.
const PER_AXIS: f64 = 1e-6;
/// A declared axis is divided only to save this much of the time, since reports then name axes that the user did not.
const PER_DIVISION: f64 = 0.01;
/// And only to save this much, if more is then sent.
const PER_WASTEFUL_DIVISION: f64 = 0.15;
/// How often the solver's limit is corrected by what the real arena turned out to be.
const CALIBRATIONS: usize = 5;
/// The solver's estimate of memory is taken to be within this factor of the truth.
const MEMORY_ERROR: f64 = 1.5;

/// On more devices than this, a solution that is so many times slower than one that fits is not lowered just to be compared.
/// Such a one often has every device talk to all the others in its own way, which takes quadratic time to write out.
const FEW_DEVICES: usize = 128;
const HOPELESS: f64 = 8.0;

/// A strategy's plan is solved again with less memory if it overflows by no more than this factor.
const WORTH_SQUEEZING: f64 = 1.15;

/// Less is better: first by how far a plan is over its memory, and then by time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Merit {
    /// The ratio of memory to its limit, or 1 for all that fit.
    pub fullness: f64,
    time: f64,
}

impl Merit {
    pub fn new(fullness: f64, time: Seconds, shape: &Shape) -> Self {
        let handicap = PER_AXIS * shape.axes.len() as f64 + PER_DIVISION * shape.divisions() as f64;
        Self { fullness: fullness.max(1.0), time: time.0 }.slower_by(handicap)
    }

    pub fn slower_by(self, fraction: f64) -> Self {
        Self { time: self.time * (1.0 + fraction), ..self }
    }
}

impl Eq for Merit {}

impl Ord for Merit {
    fn cmp(&self, other: &Self) -> Ordering {
        self.fullness.total_cmp(&other.fullness).then(self.time.total_cmp(&other.time))
    }
}

impl PartialOrd for Merit {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub struct Solved<'a> {
    pub trial: Trial<'a>,
    pub solution: Solution,
}

impl Solved<'_> {
    /// As the solver estimates it.
    pub fn merit(&self) -> Merit {
        Merit::new(
            self.solution.peak as f64 / self.trial.capacity.0.max(1) as f64,
            Trial::time(&self.solution),
            &self.trial.shape,
        )
    }
}

pub struct Finalist {
    pub merit: Merit,
    /// The greatest ratio of an arena to its limit.
    pub fullness: f64,
    pub candidate: Candidate,
}

impl Finalist {
    pub fn following(mut self, strategy: Strategy) -> Self {
        self.candidate.strategy = strategy;
        self
    }
}

pub struct Judge<'a> {
    pub topology: &'a Topology,
    pub options: &'a Options,
}

impl Judge<'_> {
    /// `solved` is sorted, best first. The `plain` strategies compete with its first few. `module` is that of `bench`.
    pub fn realise_best(
        &self,
        bench: &Bench<'_>,
        module: &Arc<Module>,
        mut solved: Vec<Solved<'_>>,
        mut plain: Vec<Solved<'_>>,
    ) -> Result<Vec<Finalist>, PartitionError> {
        let Some(best) = solved.first().map(Solved::merit) else {
            let origin = if let Some(ModuleMesh::Declared { origin, .. }) = module.mesh { Some(origin) } else { None };
            return Err(PartitionError::Pins { at: origin.map_or("the mesh".into(), |origin| module.locate(origin)) });
        };
        let realise = |each| self.realise(bench, module, each);
        // A faster solution that only seems not to fit is worth a look.
        let hopeful =
            solved.iter().position(|other| other.merit().fullness < MEMORY_ERROR && other.merit().time < best.time);
        hopeful.into_iter().for_each(|at| solved[1..=at].rotate_right(1));
        let is_as_declared = |shape: &Shape| !shape.declared.is_empty() && shape.divisions() == 0;
        let mut finalists: Vec<Finalist> = Vec::new();
        let is_hopeless = |each: &Solved<'_>, finalists: &[Finalist]| {
            let is_far_behind = each.merit().time > HOPELESS * best.time;
            each.trial.shape.devices() > FEW_DEVICES && is_far_behind && finalists.iter().any(|own| own.candidate.fits)
        };
        for each in solved {
            let none_fits = finalists.iter().all(|finalist| !finalist.candidate.fits);
            let might_fit = each.merit().fullness < MEMORY_ERROR * best.fullness;
            let has_room = finalists.len() < FINALISTS && !is_hopeless(&each, &finalists);
            if has_room || is_as_declared(&each.trial.shape) || none_fits && might_fit {
                finalists.push(realise(each));
            } else {
                tracing::debug!(mesh = %each.trial.shape, "dropped the mesh: the solver ranks others higher");
            }
        }
        plain.retain(|each| !is_hopeless(each, &finalists));
        finalists.extend(plain.into_iter().map(realise));
        let sent = |Finalist { candidate: Candidate { plan, .. }, .. }: &Finalist| {
            (0..plan.entries.len()).map(|entry| plan.most_sent(entry)).sum::<Bytes>()
        };
        if let Some(as_declared) = finalists.iter().find(|each| is_as_declared(&each.candidate.shape)).map(sent) {
            let wasteful = finalists.iter_mut().filter(|each| sent(each) > as_declared);
            wasteful.for_each(|each| each.merit = each.merit.slower_by(PER_WASTEFUL_DIVISION));
        }
        Ok(finalists)
    }

    /// The best of at least one finalist, if it fits. `module` still has its pins.
    pub fn choose(&self, module: &Module, mut finalists: Vec<Finalist>) -> Result<Partitioned, PartitionError> {
        finalists.sort_by_key(|finalist| finalist.merit);
        let mut others: Vec<Candidate> = finalists.into_iter().map(|finalist| finalist.candidate).collect();
        let mut best = others.remove(0);
        if !best.fits {
            let rank = self.fullest(&best.plan).0;
            return Err(refusal::too_large(module, &best, rank, self.limits(&best.plan)[rank]));
        }
        self.place_again(&mut best);
        tracing::debug!(
            mesh = %best.shape,
            strategy = %best.strategy,
            predicted_time = %self.time(&best.plan),
            "chose the plan"
        );
        others.sort_by(|a, b| self.time(&a.plan).0.total_cmp(&self.time(&b.plan).0));
        Ok(Partitioned { best, others })
    }

    /// The time of all calls together.
    fn time(&self, plan: &Plan) -> Seconds {
        plan.entries.iter().map(|entry| entry.predicted * self.options.calls_of(&entry.name)).sum()
    }

    fn limits(&self, plan: &Plan) -> Vec<Bytes> {
        arena_capacities(plan, self.topology, self.options.memory_limit)
    }

    /// The rank whose arena is greatest for its limit, and by what ratio.
    fn fullest(&self, plan: &Plan) -> (usize, f64) {
        let limits = self.limits(plan);
        let ratio = |rank: usize| (rank, plan.program(rank).arena.0 as f64 / limits[rank].0.max(1) as f64);
        (0..plan.ranks.len()).rev().map(ratio).max_by(|a, b| a.1.total_cmp(&b.1)).expect("a mesh has a device")
    }

    fn lowered(&self, bench: &Bench<'_>, source: &Arc<Module>, trial: &mut Trial<'_>, solution: &Solution) -> Finalist {
        let module = trial.apply(bench, solution);
        let LoweredPlan { plan, communication, .. } =
            lower_within(&module, self.topology, self.options.communication(), &|plan| self.limits(plan));
        let fullness = self.fullest(&plan).1;
        tracing::debug!(
            mesh = %trial.shape,
            family = ?trial.family,
            predicted_time = %self.time(&plan),
            memory_ratio = fullness,
            "lowered and simulated"
        );
        let penalty = if self.options.spread { trial.penalty(solution) } else { Seconds(0.0) };
        Finalist {
            merit: Merit::new(fullness, self.time(&plan) + penalty, &trial.shape),
            fullness,
            candidate: Candidate {
                strategy: Strategy::default(),
                source: source.clone(),
                family: trial.family,
                shape: trial.shape.clone(),
                module,
                communication,
                plan,
                fits: fullness <= 1.0,
            },
        }
    }

    /// Lowers a solution. The solver only estimates memory, so while the real arena overflows, or has room that the
    /// solver was denied, it solves again with a limit corrected by the ratio of the two.
    fn realise(
        &self,
        bench: &Bench<'_>,
        source: &Arc<Module>,
        Solved { mut trial, mut solution }: Solved<'_>,
    ) -> Finalist {
        let has_duties = !trial.shape.duties.is_empty();
        if !solution.optimal {
            solution =
                trial.solve(if has_duties { Bytes(u64::MAX) } else { trial.capacity }, THOROUGH).unwrap_or(solution);
        }
        if has_duties {
            let fastest = self.lowered(bench, source, &mut trial, &solution);
            let limit = Bytes((solution.peak as f64 / fastest.fullness * 0.95) as u64);
            let smaller =
                (1.0..WORTH_SQUEEZING).contains(&fastest.fullness).then(|| trial.solve(limit, GLANCE)).flatten();
            let smaller = smaller
                .filter(|own| own.peak <= limit.0.into())
                .map(|own| self.lowered(bench, source, &mut trial, &own));
            return smaller.filter(|smaller| smaller.candidate.fits).unwrap_or(fastest);
        }
        let unlimited = trial.solve(Bytes(u64::MAX), GLANCE).map_or(solution.cost, |unlimited| unlimited.cost);
        let (mut tried, mut choices, mut limit) = (Vec::new(), Vec::new(), trial.capacity.0 as f64);
        // The greatest limit known to give a plan that fits, and the least known not to.
        let (mut enough, mut too_much) = (0.0, f64::INFINITY);
        while tried.len() <= CALIBRATIONS && !choices.contains(&solution.choices) {
            let finalist = self.lowered(bench, source, &mut trial, &solution);
            let (fullness, peak) = (self.fullest(&finalist.candidate.plan).1, solution.peak as f64);
            tried.push(finalist);
            if fullness <= 1.0 && solution.cost <= unlimited {
                break;
            } else if fullness <= 1.0 {
                enough = limit.max(peak);
            } else if peak <= limit {
                too_much = peak;
            } else {
                // The solution of least estimated memory need not have the least arena, so try some near it too.
                for slack in [1.15, 1.3, MEMORY_ERROR].into_iter().filter(|_| enough == 0.0 && fullness < MEMORY_ERROR)
                {
                    let near = trial.solve(Bytes((peak * slack) as u64), GLANCE);
                    tried.extend(near.map(|near| self.lowered(bench, source, &mut trial, &near)));
                }
                break;
            }
            limit = peak / fullness * 0.99;
            if limit <= enough {
                limit = if too_much.is_finite() { (enough + too_much) / 2.0 } else { enough / fullness };
            }
            limit = limit.min(too_much * 0.99);
            choices.push(solution.choices);
            let Some(next) = trial.solve(Bytes(limit as u64), THOROUGH) else { break };
            solution = next;
        }
        tried.into_iter().min_by_key(|finalist| finalist.merit).expect("the first solution is always lowered")
    }

    /// Lays the mesh onto its devices again, now that the traffic of each axis is known, if that is faster.
    fn place_again(&self, candidate: &mut Candidate) {
        let (topology, plan) = (self.topology, &candidate.plan);
        let traffic =
            |axis| plan.collectives.iter().filter(|each| each.axes.contains(&axis)).map(|each| each.bytes).sum();
        let traffic: Vec<Bytes> = plan.mesh.axis_ids().map(traffic).collect();
        let devices = assign_devices(topology, &plan.mesh.devices, &candidate.shape.sizes(), &traffic);
        let is_alike =
            devices.iter().zip(&plan.mesh.devices).all(|(&new, &old)| topology.device(new) == topology.device(old));
        if is_alike && devices != plan.mesh.devices {
            let mut moved = plan.clone();
            moved.mesh.devices = devices;
            (0..moved.entries.len())
                .for_each(|entry| moved.entries[entry].predicted = simulate(&moved, entry, topology).time);
            // Other neighbours mean other buffers for NCCL.
            if self.time(&moved) < self.time(plan) * (1.0 - PER_AXIS) && self.fullest(&moved).1 <= 1.0 {
                candidate.module.mesh = Some(ModuleMesh::Placed(moved.mesh.clone()));
                candidate.plan = moved;
            }
        }
    }
}
