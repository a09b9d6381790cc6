//! The search on one mesh: from the e-graphs of its axes to solutions, and from a solution to a module.

use super::choices::{Choices, Value};
use super::duty::Duty;
use super::egraph::{Candidate, Seeds, saturate};
use super::extract::{self, Domain, Extractor, Hub};
use super::fold::{Folded, Variable, fold};
use super::memory::Lifetimes;
use super::parts::{PartId, PartTable};
use super::prices::{LayoutId, Prices};
use super::shapes::Shape;
use super::shortlist::Shortlist;
use super::strategies::{AxisOffer, Strategy, flops, strategies};
use super::{Family, Options, apply};
use crate::reserve::likely_capacity;
use crate::solve::{Effort, PairwiseProblem, Solution, solve};
use rustc_hash::FxHashMap;
use std::sync::Arc;
use tg_ir::ids::AxisId;
use tg_ir::layout::{Mesh, Placement};
use tg_ir::module::{Module, StorageKind};
use tg_ir::op::{Op, split_mix};
use tg_ir::units::{Bytes, Seconds};
use tg_topology::{Device, Topology};

/// The solver's budget for ranking a mesh, and for one that is then lowered.
pub const GLANCE: Effort = Effort(20_000_000);
pub const THOROUGH: Effort = Effort(100_000_000);
/// What it costs, when work must be shared out, for one device to do twice its share of the largest op.
const HOARDING: Seconds = Seconds(1000.0);
/// Within this multiple of an equal share, work counts as shared out.
const FAIR: f64 = 1.34;
/// An op with less than this fraction of the largest one's arithmetic may be done in any way.
const NEGLIGIBLE: f64 = 0.02;

/// What all trials of one search share.
pub struct Bench<'a> {
    pub module: &'a Module,
    pub topology: &'a Topology,
    pub options: &'a Options,

    pub folded: Arc<Folded>,
    lifetimes: Lifetimes,
    pub parts: PartTable,
    saturated: FxHashMap<Seeds, Vec<Vec<Candidate>>>,
}

pub struct Trial<'a> {
    pub shape: Shape,
    pub family: Family,
    pub prices: Prices<'a>,
    pub domains: Vec<Domain>,
    pub problem: PairwiseProblem,
    hubs: Vec<Option<Hub>>,
    /// The least memory of any device, to which the others' usage is scaled.
    pub capacity: Bytes,
}

impl<'a> Bench<'a> {
    pub fn new(module: &'a Module, topology: &'a Topology, options: &'a Options) -> Self {
        let calls: Vec<f64> = module.entries.iter().map(|entry| options.calls_of(&entry.name)).collect();
        let folded = Arc::new(fold(Choices::new(module, options.exact_math), &calls));
        Self {
            lifetimes: Lifetimes::new(&folded),
            module,
            topology,
            options,
            folded,
            parts: PartTable::default(),
            saturated: FxHashMap::default(),
        }
    }

    /// What the e-graph of one axis starts from, where it cuts the pieces that the axes `under` have made.
    pub fn seeds(&self, shape: &Shape, mesh: &Mesh, axis: usize, under: &[AxisId]) -> Seeds {
        let duty = shape.duty(axis);
        let tensor = (0..shape.axes.len()).find(|&axis| shape.duty(axis) == Duty::Tensor);
        Seeds {
            ways: if duty == Duty::Stages { 1 } else { mesh.axes[axis].size },
            outer: under.iter().map(|&axis| mesh.size(axis)).collect(),
            proportions: if duty == Duty::Stages { vec![] } else { self.proportions(mesh) },
            declared: shape.declared.get(axis).filter(|_| under.is_empty() && duty != Duty::Stages).cloned(),
            for_data: matches!(duty, Duty::Data { .. }).then(|| tensor.map_or(1, |axis| shape.axes[axis].size)),
        }
    }

    /// Each axis of the mesh is taken to need a communicator.
    fn capacity(&self, device: &Device, mesh: &Mesh) -> Bytes {
        let communicators = mesh.axes.iter().filter(|axis| axis.size > 1).count();
        likely_capacity(device, communicators, self.options.memory_limit)
    }

    /// The proportions in which the devices of a one-axis mesh might share work, if they are unlike. A user's weights
    /// are the only ones; otherwise they follow compute or bandwidth, with no device given more than it can store.
    fn proportions(&self, mesh: &Mesh) -> Vec<Vec<u64>> {
        let devices: Vec<&Device> = mesh.devices.iter().map(|&device| self.topology.device(device)).collect();
        if mesh.axes.len() != 1 || devices.iter().all(|device| *device == devices[0]) {
            return vec![];
        }
        let whole = |shares: Vec<f64>| {
            let total: f64 = shares.iter().sum();
            shares.iter().map(|share| (share / total * 1e6).ceil() as u64).collect::<Vec<u64>>()
        };
        if devices.iter().any(|device| device.weight.is_some()) {
            return vec![whole(devices.iter().map(|device| device.weight.unwrap_or(1.0)).collect())];
        }
        let stored: f64 = self.module.storage.iter().map(|storage| storage.ty.bytes().0 as f64).sum();
        let room: Vec<f64> =
            devices.iter().map(|device| 0.9 * self.capacity(device, mesh).0 as f64 / stored.max(1.0)).collect();
        let rates: [fn(&Device) -> f64; 5] = [
            |_| 1.0,
            |device| device.speeds.f32.0,
            |device| device.speeds.tensor.unwrap_or(device.speeds.f32).0,
            |device| device.speeds.memory.0,
            |device| device.memory.0 as f64,
        ];
        let mut all: Vec<Vec<u64>> = Vec::new();
        for rates in rates.map(|rate| devices.iter().map(|device| rate(device)).collect::<Vec<f64>>()) {
            all.extend([whole(rates.clone()), whole(within_room(&rates, &room))]);
        }
        all.sort();
        all.dedup();
        all
    }

    /// Sets up the problem for one mesh, unless `family` leaves some variable with no strategy. An axis that has a shortlist
    /// keeps to it.
    pub fn trial(&mut self, shape: &Shape, mesh: Mesh, family: Family, shortlists: &[Shortlist]) -> Option<Trial<'a>> {
        let mut keys: Vec<Vec<(Vec<AxisId>, Seeds)>> = Vec::new();
        for number in 0..mesh.axes.len() {
            // Each subset of the nearest earlier axes may have cut a factor first, and so may all of them.
            let earlier = |subset: usize| {
                (0..number).filter(|at| subset >> (number - 1 - at).min(2) & 1 == 1).map(AxisId::new).collect()
            };
            let subsets = (0..1 << number.min(2)).chain((number > 2).then_some(7)).map(earlier);
            let may_nest = |under: &Vec<AxisId>| {
                let is_free = matches!(shape.duty(number), Duty::Free | Duty::Experts);
                under.iter().all(|axis| is_free && shape.duty(axis.index()) != Duty::Stages)
            };
            let seeds = |under: Vec<AxisId>| (under.clone(), self.seeds(shape, &mesh, number, &under));
            keys.push(subsets.filter(may_nest).map(seeds).collect());
        }
        for (_, seeds) in keys.iter().flatten() {
            if !self.saturated.contains_key(seeds) {
                let context = saturate(&self.folded, std::mem::take(&mut self.parts), seeds).analysis;
                self.parts = context.parts;
                self.saturated.insert(seeds.clone(), context.candidates);
            }
        }
        let offers: Vec<AxisOffer<'_>> = (keys.iter().enumerate())
            .map(|(number, keys)| AxisOffer {
                lists: keys.iter().map(|(under, seeds)| (under.clone(), &self.saturated[seeds][..])).collect(),
                declared: shape.declared.get(number).cloned(),
                duty: shape.duty(number),
                shortlist: shortlists.get(number),
            })
            .collect();
        let mut prices = Prices::new(mesh, self.topology, family == Family::DataParallel);
        let all: Vec<Vec<Strategy>> = (0..self.folded.variables.len())
            .map(|variable| strategies(&self.folded, variable, &offers, &mut self.parts, &mut prices))
            .collect();
        let domains = self.domains(all, family, &prices)?;
        let capacities: Vec<Bytes> = prices.devices.iter().map(|device| self.capacity(device, &prices.mesh)).collect();
        let capacity = capacities.iter().copied().min()?;
        let weights: Vec<f64> = capacities.iter().map(|own| capacity.0.max(1) as f64 / own.0.max(1) as f64).collect();
        let (mut problem, hubs) = Extractor { folded: &self.folded, domains: &domains, prices: &mut prices }.problem();
        problem.usages = self.lifetimes.usages(&domains, &prices, &weights);
        self.options.steering.steer(self, &domains, &prices, &mut problem);
        if let Some(seed) = self.options.scramble {
            let costs = problem.variables.iter_mut().take(domains.len()).flat_map(|variable| &mut variable.costs);
            costs.zip(0..).for_each(|(cost, counter)| *cost += split_mix(seed, counter) >> 20);
        }
        Some(Trial { shape: shape.clone(), family, prices, domains, problem, hubs, capacity })
    }

    fn domains(&self, all: Vec<Vec<Strategy>>, family: Family, prices: &Prices<'_>) -> Option<Vec<Domain>> {
        let Folded { variables, choices, .. } = &*self.folded;
        let work = |contractions: bool| -> Vec<f64> {
            let counted = |variable: &Variable| {
                let sharding = &variable.shardings[0];
                if contractions && !sharding.op.is_matmul() { 0.0 } else { flops(sharding) * variable.runs }
            };
            variables.iter().map(counted).collect()
        };
        // Where contractions are most of the work, they alone need to be shared out.
        let (heavy, every) = (work(true), work(false));
        let work = if 2.0 * heavy.iter().sum::<f64>() > every.iter().sum() { heavy } else { every };
        let most = work.iter().copied().fold(1.0, f64::max);
        let must_share = self.options.spread && self.options.scramble.is_none() || family == Family::TensorParallel;
        let devices = (prices.mesh.devices.len() / prices.mesh.stages()) as f64;
        let fair = self
            .proportions(&prices.mesh)
            .iter()
            .flatten()
            .fold(1.0f64, |most, &share| most.max(share as f64 / 1e6 * devices))
            * FAIR;
        let is_weight = |value: usize| {
            choices.weight(value).is_some_and(|storage| self.module.storage[storage.index()].kind == StorageKind::Param)
        };
        let is_split =
            |layout: LayoutId| prices[layout].layout.0.iter().all(|part| matches!(part, Placement::Split { .. }));
        let domain = |((variable, mut strategies), work): ((&Variable, Vec<Strategy>), f64)| {
            let value = &choices.values[variable.value];
            let uses_weights_as = |strategy: &Strategy, split: bool| {
                let operands = value.forms[strategy.form].operands.iter().zip(&strategy.operands);
                let mut weights =
                    operands.map(|(&operand, &layout)| (operand, layout)).chain([(variable.value, strategy.result)]);
                weights.all(|(operand, layout)| !is_weight(operand) || is_split(layout) == split)
            };
            let splits_batch = |strategy: &Strategy| {
                let is_by_batch = |part: &Placement| matches!(part, Placement::Split { dim: 0, .. });
                let has_batch =
                    matches!(value.op(), Op::Input(_)) && value.ty.shape.first().is_some_and(|&size| size > 1);
                !has_batch || prices[strategy.result].layout.0.iter().all(is_by_batch)
            };
            strategies.retain(|strategy| match family {
                Family::Free => true,
                Family::DataParallel => uses_weights_as(strategy, false) && splits_batch(strategy),
                Family::TensorParallel => uses_weights_as(strategy, true),
            });
            let weight = if must_share && work >= NEGLIGIBLE * most { work / most } else { 0.0 };
            let penalties = strategies
                .iter()
                .map(|strategy| HOARDING * (weight * (strategy.share * devices / fair).log2().max(0.0)))
                .collect();
            (!strategies.is_empty()).then_some(Domain { strategies, may_be_absent: !value.is_required, penalties })
        };
        variables.iter().zip(all).zip(work).map(domain).collect()
    }
}

/// Shares in proportion to `rates`, except that none is more than its `room`, as far as that can be.
fn within_room(rates: &[f64], room: &[f64]) -> Vec<f64> {
    let mut is_full = vec![false; rates.len()];
    loop {
        let total = |of: &[f64], full: bool| {
            of.iter().zip(&is_full).filter(|(_, own)| **own == full).map(|(each, _)| each).sum::<f64>()
        };
        let level = (1.0 - total(room, true)) / total(rates, false);
        match (0..rates.len()).find(|&at| !is_full[at] && rates[at] * level > room[at]) {
            Some(at) => is_full[at] = true,
            None => return (0..rates.len()).map(|at| if is_full[at] { room[at] } else { rates[at] * level }).collect(),
        }
    }
}

impl Trial<'_> {
    /// The cheapest solution whose estimated memory is within `limit`, or else the smallest.
    pub fn solve(&mut self, limit: Bytes, effort: Effort) -> Option<Solution> {
        self.problem.limit = Some(limit.0);
        // A small budget may end before the forms that were chosen fit together.
        solve(&self.problem, effort).or_else(|| solve(&self.problem, Effort(effort.0 * 20)))
    }

    /// The time that the cost model gives a solution, penalties included.
    pub fn time(solution: &Solution) -> Seconds {
        extract::time(solution.cost)
    }

    pub fn penalty(&self, solution: &Solution) -> Seconds {
        self.domains
            .iter()
            .zip(&solution.choices)
            .filter_map(|(domain, &choice)| domain.penalties.get(choice).copied())
            .sum()
    }

    pub fn apply(&mut self, bench: &Bench<'_>, solution: &Solution) -> Module {
        let strategy = |(value, variable): (&Value, &Option<usize>)| match *variable {
            Some(variable) => self.domains[variable].strategies.get(solution.choices[variable]).cloned(),
            None => {
                let result =
                    self.prices.layout(&bench.parts, &value.ty, vec![PartId::REPLICATED; self.shape.axes.len()]);
                Some(Strategy { form: 0, ways: vec![], operands: vec![], result, time: Seconds(0.0), share: 1.0 })
            }
        };
        let strategies: Vec<_> =
            bench.folded.choices.values.iter().zip(&bench.folded.variable_of).map(strategy).collect();
        let hub = |fan: usize| self.hubs[fan].as_ref().and_then(|hub| hub.held[solution.choices[hub.variable]]);
        apply::apply(bench.module, &bench.folded, &strategies, hub, &mut self.prices)
    }
}
