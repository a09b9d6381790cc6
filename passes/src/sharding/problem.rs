//! The sharding problem of one module on one mesh: from its e-graphs to solutions.

use super::allowed::AxisFilter;
use super::constraints::{AxisSolution, Constraints};
use super::cuts::AxisShares;
use super::dedup::VariableGraph;
use super::egraph::{AxisEGraph, saturate_axes};
use super::extract::{Domain, Extraction, Extractor, cost_of, time_of};
use super::layouts::LayoutTable;
use super::locked::{LockedLayouts, OTHER_PLACEMENT, departures};
use super::memory::Lifetimes;
use super::overlap::covers;
use super::placements::PlacementTable;
use super::reshards::ReshardCosts;
use super::strategies::{MeshStrategy, StrategyCombiner, imbalance};
use super::values::ValueGraph;
use crate::algebra::{Rewrite, RewriteOptions};
use crate::cost::{streaming_time, whole_flops};
use crate::reserve::likely_capacity;
use crate::solve::{Cost, Edge, Effort, FORBIDDEN, PairwiseProblem, solve};
use std::sync::Arc;
use tg_ir::layout::Mesh;
use tg_ir::microbatch::Carry;
use tg_ir::module::Module;
use tg_ir::op::{Op, split_mix};
use tg_ir::units::{Bytes, Flops, Seconds};
use tg_topology::Topology;

/// An op with less than this fraction of the largest one's arithmetic need not be shared out.
const NEGLIGIBLE_WORK: f64 = 0.02;
/// Of layouts that are as fast, the one that keeps least wins: it is charged this share of the time to read it.
const KEPT_BYTES_TIE_BREAK: f64 = 1e-5;
/// A departure from a preference weighs this many times as much as every op's slowest strategy, within these bounds.
const DEPARTURE_WEIGHT: Cost = 1000;
const DEPARTURE_COSTS: std::ops::RangeInclusive<Cost> = 1 << 40..=1 << 51;
/// A small budget may end before the forms that were chosen fit together. The solver then gets this many times as much.
const SECOND_TRY_FACTOR: u64 = 20;

/// A module with all that its problems on any mesh share.
pub struct PreparedModule {
    pub module: Arc<Module>,
    pub(super) graph: VariableGraph,
    lifetimes: Lifetimes,
    /// Those of the longest call.
    flops: Flops,
    /// For each variable, its share of the largest one's arithmetic, or zero if that is negligible.
    significance: Vec<f64>,
}

impl PreparedModule {
    /// `calls` says how often each entry is called.
    pub fn new(module: Module, calls: &[f64], options: RewriteOptions<'_>) -> Self {
        let _span = tracing::info_span!("deduplicate").entered();
        let graph = VariableGraph::new(ValueGraph::new(&module, options), calls);
        let mut flops_by_entry = vec![0.0; calls.len()];
        let mut work = Vec::with_capacity(graph.variables.len());
        for (number, variable) in graph.variables.iter().enumerate() {
            let entry = graph.value(number).entry;
            work.push(whole_flops(&variable.forms[0].rule) * variable.runs);
            flops_by_entry[entry] += work[number] / calls[entry].max(1.0);
        }
        tracing::debug!(values = graph.values.values.len(), variables = graph.variables.len(), "deduplicated layers");
        Self {
            module: Arc::new(module),
            lifetimes: Lifetimes::new(&graph),
            flops: Flops(flops_by_entry.into_iter().fold(0.0, f64::max)),
            significance: significance(&graph, work),
            graph,
        }
    }

    pub fn variable_count(&self) -> usize {
        self.graph.variables.len()
    }
}

/// Where matmuls are most of the `work`, they alone are significant.
fn significance(graph: &VariableGraph, mut work: Vec<f64>) -> Vec<f64> {
    let is_matmul = |variable: usize| graph.rule(variable, 0).op.is_matmul();
    let of_matmuls: f64 = (0..work.len()).filter(|&variable| is_matmul(variable)).map(|variable| work[variable]).sum();
    if 2.0 * of_matmuls > work.iter().sum() {
        (0..work.len()).filter(|&variable| !is_matmul(variable)).for_each(|variable| work[variable] = 0.0);
    }
    let most = work.iter().copied().fold(1.0, f64::max);
    work.into_iter().map(|work| if work >= NEGLIGIBLE_WORK * most { work / most } else { 0.0 }).collect()
}

pub struct ShardingProblem {
    pub prepared: Arc<PreparedModule>,
    pub(super) egraphs: Vec<AxisEGraph>,
    pub(super) layouts: LayoutTable,
    pub(super) reshards: ReshardCosts,
    pub(super) domains: Vec<Domain>,
    pub(super) extraction: Extraction,
    /// The times, the departures and the tie-breaks together.
    pub(super) pairwise: PairwiseProblem,
    /// The share of an op that is fair for one device.
    fair_share: f64,
    /// The least memory of any device, to which the others' usage is scaled.
    pub capacity: Bytes,
}

#[derive(Clone, Debug)]
pub struct ShardingSolution {
    pub(super) choices: Vec<usize>,
    /// Of all calls, as if one pipeline rank had every stage.
    pub time: Seconds,
    /// The estimated peak of memory.
    pub peak: Bytes,
    /// How often it departs from what the constraints prefer.
    pub departures: u64,
    /// How far the larger ops are from being shared out, in doublings of the largest.
    pub imbalance: f64,
}

impl ShardingSolution {
    pub fn has_choices_of(&self, other: &Self) -> bool {
        self.choices == other.choices
    }
}

impl ShardingProblem {
    /// None if the pins leave some variable with no strategy.
    pub fn new(
        prepared: &Arc<PreparedModule>,
        topology: &Topology,
        mesh: Mesh,
        constraints: &Constraints,
        memory_limit: Option<Bytes>,
    ) -> Option<Self> {
        let _span = tracing::info_span!("sharding_problem").entered();
        let PreparedModule { module, graph, .. } = &**prepared;
        let locked = constraints.lock.as_deref().map(|lock| LockedLayouts::new(lock, module, graph));
        let mut placements = PlacementTable::default();
        let egraphs = saturate_axes(graph, &mut placements, &mesh, constraints, locked.as_ref());
        let mut reshards = ReshardCosts::new(topology, &mesh, graph.values.values.len());
        let mut layouts = LayoutTable::new(mesh, placements, topology, prepared.flops);

        let mut filters = Vec::with_capacity(egraphs.len());
        let mut fair_share = 1.0;
        for (axis, (egraph, of_axis)) in egraphs.iter().zip(&constraints.axes).enumerate() {
            filters.push(AxisFilter::new(graph, egraph, of_axis, locked.as_ref(), axis));
            fair_share *= of_axis.shares.iter().map(AxisShares::largest).fold(0.0, f64::max);
        }
        let mut combiner = StrategyCombiner {
            graph,
            egraphs: &egraphs,
            filters: &filters,
            layouts: &mut layouts,
            reshards: &mut reshards,
        };
        let mut domains = Vec::with_capacity(graph.variables.len());
        for variable in 0..graph.variables.len() {
            let mut strategies = combiner.strategies(variable);
            if strategies.is_empty() {
                return None;
            }
            if constraints.shares_work && prepared.significance[variable] > 0.0 {
                keep_fairest(&mut strategies, fair_share);
            }
            domains.push(Domain { strategies, may_be_absent: !graph.value(variable).is_required });
        }

        let covers = covers(module, graph, &layouts.devices[0], &layouts.mesh, constraints.overlap);
        let mut extractor =
            Extractor { graph, domains: &domains, covers: &covers, layouts: &layouts, reshards: &mut reshards };
        let mut extraction = extractor.extraction();
        if let Some(avoided) = &constraints.avoided {
            extractor.prefer_to_avoid(avoided, &mut extraction.departures);
        }
        let mut problem = Self {
            prepared: Arc::clone(prepared),
            egraphs,
            layouts,
            reshards,
            domains,
            extraction,
            pairwise: PairwiseProblem::default(),
            fair_share,
            capacity: Bytes(0),
        };
        if let Some(locked) = &locked {
            problem.prefer_lock(locked);
        }
        problem.pose_costs(constraints.scramble);
        problem.pose_memory(memory_limit);
        Some(problem)
    }

    pub fn mesh(&self) -> &Mesh {
        &self.layouts.mesh
    }

    /// The entries of its tables, with which the time to pose and to solve it grows.
    pub fn size(&self) -> usize {
        self.pairwise.edges.iter().map(|edge| edge.costs.len()).sum()
    }

    fn prefer_lock(&mut self, locked: &LockedLayouts<'_>) {
        for (variable, domain) in self.domains.iter().enumerate() {
            let distance = |strategy: &MeshStrategy| {
                let ours = &self.layouts[strategy.result].layout.0;
                let layouts = locked.of(variable, strategy.form).iter();
                layouts.map(|layout| ours.iter().zip(&layout.0).map(|(a, b)| departures(a, b)).sum::<u32>()).min()
            };
            let distances: Vec<Option<u32>> = domain.strategies.iter().map(distance).collect();
            let least = distances.iter().flatten().copied().min().unwrap_or(0);
            // A form that the lock does not know is a departure only if it knows another, or if the value can be done without.
            let of_unknown_form = if domain.may_be_absent || locked.knows(variable) { OTHER_PLACEMENT } else { 0 };
            for (count, distance) in self.extraction.departures.variables[variable].costs.iter_mut().zip(distances) {
                *count += Cost::from(distance.map_or(of_unknown_form, |distance| distance - least));
            }
        }
    }

    fn pose_costs(&mut self, scramble: Option<u64>) {
        let Extraction { times, departures, .. } = &self.extraction;
        let allowed_costs =
            times.variables.iter().map(|variable| variable.costs.iter().filter(|&&cost| cost < FORBIDDEN));
        let slowest = allowed_costs.filter_map(Iterator::max).fold(0, |total: Cost, &cost| total.saturating_add(cost));
        let departure_cost =
            slowest.saturating_mul(DEPARTURE_WEIGHT).clamp(*DEPARTURE_COSTS.start(), *DEPARTURE_COSTS.end());
        let weighted = |count: &Cost| count.saturating_mul(departure_cost).min(FORBIDDEN / 2);

        let mut variables = times.variables.clone();
        for (variable, counts) in variables.iter_mut().zip(&departures.variables) {
            variable.costs.iter_mut().zip(&counts.costs).for_each(|(cost, count)| *cost += weighted(count));
        }
        let mut draws = 0..;
        for (number, domain) in self.domains.iter().enumerate() {
            let value = self.prepared.graph.value(number);
            let is_kept = value.storage.is_some() || *value.op() == Op::Carry(Carry::SavedForBackward);
            let runs = self.prepared.graph.variables[number].runs;
            for (cost, choice) in variables[number].costs.iter_mut().zip(domain.choices()) {
                if let Some(strategy) = choice.filter(|_| is_kept) {
                    let reading =
                        streaming_time(&self.layouts.devices[0], self.layouts[strategy.result].most_bytes, 0.0);
                    *cost += cost_of(reading * (runs * KEPT_BYTES_TIE_BREAK));
                }
                *cost += scramble.zip(draws.next()).map_or(0, |(seed, draw)| split_mix(seed, draw) >> 20);
            }
        }
        let departure_edges = departures
            .edges
            .iter()
            .map(|edge| Edge { ends: edge.ends, costs: edge.costs.iter().map(weighted).collect() });
        self.pairwise.variables = variables;
        self.pairwise.edges = times.edges.iter().cloned().chain(departure_edges).collect();
    }

    fn pose_memory(&mut self, limit: Option<Bytes>) {
        // Each axis of the mesh is taken to need a communicator.
        let communicators = self.mesh().axes.iter().filter(|axis| axis.size > 1).count();
        let capacities: Vec<Bytes> =
            self.layouts.devices.iter().map(|device| likely_capacity(device, communicators, limit)).collect();
        self.capacity = capacities.iter().copied().min().unwrap_or_default();
        let scales: Vec<f64> =
            capacities.iter().map(|own| self.capacity.0.max(1) as f64 / own.0.max(1) as f64).collect();
        self.pairwise.usages = self.prepared.lifetimes.usages(&self.domains, &self.layouts, &scales);
    }

    /// The best solution whose estimated memory is within `limit`, or else the smallest.
    pub fn solve(&mut self, limit: Option<Bytes>, effort: Effort) -> Option<ShardingSolution> {
        self.pairwise.limit = limit.map(|limit| limit.0);
        let found =
            solve(&self.pairwise, effort).or_else(|| solve(&self.pairwise, Effort(effort.0 * SECOND_TRY_FACTOR)))?;
        let mut total_imbalance = 0.0;
        for ((domain, &choice), significance) in
            self.domains.iter().zip(&found.choices).zip(&self.prepared.significance)
        {
            let strategy = domain.strategies.get(choice);
            total_imbalance +=
                strategy.map_or(0.0, |strategy| significance * imbalance(strategy.share, self.fair_share));
        }
        Some(ShardingSolution {
            time: time_of(self.extraction.times.total(&found.choices)),
            peak: Bytes(u64::try_from(found.peak).unwrap_or(u64::MAX)),
            departures: self.extraction.departures.total(&found.choices) as u64,
            imbalance: total_imbalance,
            choices: found.choices,
        })
    }

    pub(super) fn chosen(&self, solution: &ShardingSolution, variable: usize) -> Option<&MeshStrategy> {
        self.domains[variable].strategies.get(solution.choices[variable])
    }

    /// The forms that a solution has in the place of the source's.
    pub fn rewrites(&self, solution: &ShardingSolution) -> Vec<Rewrite> {
        let graph = &self.prepared.graph;
        let mut rewrites = Vec::new();
        for (value, variable) in graph.values.values.iter().zip(&graph.variable_of) {
            let chosen =
                variable.filter(|_| value.storage.is_none()).and_then(|variable| self.chosen(solution, variable));
            let rule = chosen.and_then(|chosen| value.forms[chosen.form].rule);
            rewrites.extend(rule.map(|rule| Rewrite { origin: value.origin, rule }));
        }
        rewrites
    }

    /// What a solution does along each axis, for a later problem on the same mesh to start from.
    pub fn along_axes(&self, solution: &ShardingSolution) -> Vec<AxisSolution> {
        let mut axes = Vec::with_capacity(self.egraphs.len());
        for (axis, egraph) in self.egraphs.iter().enumerate() {
            let along_axis = |variable: usize| {
                let chosen = self.chosen(solution, variable)?;
                Some((chosen.form, egraph.strategy(variable, chosen.along_axes[axis]).strategy.clone()))
            };
            axes.push((0..self.domains.len()).map(along_axis).collect());
        }
        axes
    }
}

/// Keeps the strategies of each form that come nearest to sharing it out.
fn keep_fairest(strategies: &mut Vec<MeshStrategy>, fair_share: f64) {
    let form_count = strategies.iter().map(|strategy| strategy.form + 1).max().unwrap_or(0);
    let mut least = vec![f64::INFINITY; form_count];
    for strategy in strategies.iter() {
        least[strategy.form] = least[strategy.form].min(imbalance(strategy.share, fair_share));
    }
    strategies.retain(|strategy| imbalance(strategy.share, fair_share) <= least[strategy.form] + f64::EPSILON.sqrt());
}
