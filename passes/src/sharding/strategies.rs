//! The strategies of each variable on a whole mesh: one local node from the e-graph of each axis, where they go together.

use super::allowed::AxisFilter;
use super::dedup::{VariableForm, VariableGraph};
use super::egraph::{AxisEGraph, AxisStrategy, StrategySource};
use super::layouts::{Cuts, DimId, LayoutId, LayoutTable};
use super::placements::PlacementId;
use super::reshards::ReshardCosts;
use crate::cost::{
    AxisSet, MeshLinks, OpShard, is_causal, launch_time, visible_share_of_shard, whole_extents, window_of,
};
use tg_ir::ids::AxisId;
use tg_ir::op::{Attention, FactorKind, Op, ShardingRule};
use tg_ir::units::{Bytes, Seconds};

/// A form keeps at most this many combinations; the strategies that were found last give way.
const MAX_COMBINATIONS: usize = 600;
/// Two cuts of one factor go together if they leave a device at most this much more than independent cuts would.
const CROSSING_SLACK: f64 = 1.25;
/// Within this multiple of its fair share, a device's part of an op counts as fair.
const FAIR_SHARE_SLACK: f64 = 1.34;
/// The kernels around an exchange of summaries: one makes them, one combines them and one corrects the result.
const KERNELS_PER_SUMMARY: f64 = 3.0;

#[derive(Clone, Debug)]
pub struct MeshStrategy {
    pub form: usize,
    /// For each axis, the number of a strategy in its e-graph.
    pub along_axes: Vec<usize>,
    pub operands: Vec<LayoutId>,
    pub result: LayoutId,
    pub time: Seconds,
    /// The greatest share of the op's arithmetic that one device does.
    pub share: f64,
}

/// By how many doublings the `share` of an op that its busiest device has exceeds a `fair` one.
pub fn imbalance(share: f64, fair: f64) -> f64 {
    (share / fair / FAIR_SHARE_SLACK).log2().max(0.0)
}

/// A strategy for each of the first axes.
#[derive(Clone)]
struct Combination {
    numbers: Vec<usize>,
    /// The sum of their places among those that are allowed.
    lateness: usize,
}

pub struct StrategyCombiner<'a> {
    pub graph: &'a VariableGraph,
    pub egraphs: &'a [AxisEGraph],
    pub filters: &'a [AxisFilter<'a>],
    pub layouts: &'a mut LayoutTable,
    pub reshards: &'a mut ReshardCosts,
}

impl<'a> StrategyCombiner<'a> {
    pub fn strategies(&mut self, variable: usize) -> Vec<MeshStrategy> {
        let mut strategies = Vec::new();
        for form in 0..self.graph.variables[variable].forms.len() {
            for Combination { numbers, .. } in self.combinations(variable, form) {
                strategies.extend(self.costed(variable, form, numbers));
            }
        }
        strategies
    }

    fn along_axes(&self, variable: usize, numbers: &[usize]) -> Vec<&'a AxisStrategy> {
        self.egraphs.iter().zip(numbers).map(|(egraph, &number)| egraph.strategy(variable, number)).collect()
    }

    fn combinations(&mut self, variable: usize, form: usize) -> Vec<Combination> {
        let rule = self.graph.rule(variable, form);
        let mut combinations = vec![Combination { numbers: Vec::new(), lateness: 0 }];
        for filter in self.filters {
            let allowed = filter.allowed(&self.layouts.placements, variable, form);
            // A pin holds even if it makes two axes cross.
            let is_pinned = self.graph.value(variable).pin.is_some() && allowed.len() == 1;
            let mut longer = Vec::new();
            for earlier in &combinations {
                for (place, &number) in allowed.iter().enumerate() {
                    let numbers = [&earlier.numbers[..], &[number]].concat();
                    if is_pinned || self.last_suits_others(rule, &self.along_axes(variable, &numbers)) {
                        longer.push(Combination { numbers, lateness: earlier.lateness + place });
                    }
                }
            }
            longer.sort_by_key(|combination| combination.lateness);
            longer.truncate(MAX_COMBINATIONS);
            combinations = longer;
        }
        combinations
    }

    fn last_suits_others(&mut self, rule: &ShardingRule, strategies: &[&AxisStrategy]) -> bool {
        let placements = &self.layouts.placements;
        let last = strategies[strategies.len() - 1];
        let owes_other_reduction =
            |other: &&AxisStrategy| other.result != last.result && placements[other.result].is_partial();
        if placements[last.result].is_partial() && strategies.iter().any(owes_other_reduction) {
            return false;
        }
        let splits = last.split.into_iter().chain(last.routed_groups);
        let factors: Vec<usize> = splits.filter_map(|split| Some(placements[split].split()?.0)).collect();
        factors.into_iter().all(|factor| self.last_cut_suits_others(rule, strategies, factor))
    }

    /// The axes that split a factor, and how.
    fn cuts_of(&self, strategies: &[&AxisStrategy], factor: usize) -> Cuts {
        let splits = strategies.iter().map(|strategy| strategy.split_of(factor, &self.layouts.placements));
        self.layouts.cuts_of(splits.map(|split| split.unwrap_or(PlacementId::REPLICATED)), factor)
    }

    fn last_cut_suits_others(&mut self, rule: &ShardingRule, strategies: &[&AxisStrategy], factor: usize) -> bool {
        let placements = &self.layouts.placements;
        let last = strategies[strategies.len() - 1];
        let cuts = self.cuts_of(strategies, factor);
        if let StrategySource::Nested(outer) = last.source
            && !outer.is_subset(cuts.iter().map(|&(axis, _)| axis).collect())
        {
            return false;
        }
        let fragmented = cuts.iter().filter(|&&(_, split)| placements[split].is_fragmented).count();
        if cuts.len() == 1 || fragmented > 0 {
            return cuts.len() == 1 || fragmented == cuts.len();
        }
        let size = rule.factors.factors[factor].size;
        let independent = cuts.iter().fold(size as f64, |length, &(_, split)| length * placements[split].fraction);
        let dim = self.layouts.dim(size, &cuts);
        self.layouts[dim].lengths.iter().all(|&length| length as f64 <= independent.ceil() * CROSSING_SLACK)
    }

    /// None if some device's share of a factor would have gaps that the op cannot take.
    fn costed(&mut self, variable: usize, form: usize, numbers: Vec<usize>) -> Option<MeshStrategy> {
        let variable_form = &self.graph.variables[variable].forms[form];
        let rule = &variable_form.rule;
        let strategies = self.along_axes(variable, &numbers);
        let mut factors = Vec::with_capacity(rule.factors.factors.len());
        let mut summary_axes = AxisSet::default();
        for (number, factor) in rule.factors.factors.iter().enumerate() {
            let cuts = self.cuts_of(&strategies, number);
            let dim = self.layouts.dim(factor.size, &cuts);
            if rule.needs_interval(number) && !self.layouts.gives_intervals(dim, &cuts) {
                return None;
            }
            if factor.kind == FactorKind::Combined {
                cuts.iter().for_each(|&(axis, _)| summary_axes.insert(axis));
            }
            factors.push(dim);
        }
        let result = self.layouts.layout(&rule.result, strategies.iter().map(|strategy| strategy.result).collect());
        let mut operands = Vec::with_capacity(rule.operands.len());
        for (number, ty) in rule.operands.iter().enumerate() {
            operands
                .push(self.layouts.layout(ty, strategies.iter().map(|strategy| strategy.operands[number]).collect()));
        }

        let mut strategy = MeshStrategy { form, along_axes: numbers, operands, result, time: Seconds(0.0), share: 0.0 };
        let along_axes = (0..).map(AxisId).zip(&strategies);
        let routed_axes: AxisSet =
            along_axes.filter(|(_, own)| own.routed_groups.is_some()).map(|(axis, _)| axis).collect();
        let routed_ways = routed_axes.iter().map(|axis| self.layouts.mesh.size(axis) as u64).product();
        self.time_on_slowest_sample(variable_form, &factors, routed_ways, &mut strategy);
        if routed_ways > 1 {
            let extents: Vec<u64> = factors.iter().map(|&factor| self.layouts[factor].lengths[0]).collect();
            let traffic = variable_form.cost.row_traffic(&extents, routed_ways);
            strategy.time +=
                traffic.time(&self.layouts.devices[0], self.reshards.links.fabric(routed_axes), strategy.time);
        }
        if !summary_axes.is_empty() {
            strategy.time += self.summary_time(rule, &factors, result, summary_axes);
        }
        Some(strategy)
    }

    /// Sets the strategy's time and share.
    fn time_on_slowest_sample(
        &self,
        form: &VariableForm,
        factors: &[DimId],
        routed_ways: u64,
        strategy: &mut MeshStrategy,
    ) {
        let layouts = &*self.layouts;
        let whole_flops = form.cost.flops(&whole_extents(&form.rule)).max(1.0);
        let mut extents = Vec::with_capacity(factors.len());
        let mut tensor_bytes = Vec::with_capacity(strategy.operands.len() + 1);
        for (sample, device) in layouts.devices.iter().enumerate() {
            extents.clear();
            extents.extend(factors.iter().map(|&factor| layouts[factor].lengths[sample]));
            tensor_bytes.clear();
            let tensors = strategy.operands.iter().chain([&strategy.result]);
            tensor_bytes.extend(tensors.map(|&layout| layouts[layout].bytes[sample]));
            let positions = |factor: usize| &layouts[factors[factor]].sets[sample];
            let visible_share = match is_causal(&form.rule) {
                true => visible_share_of_shard(
                    window_of(&form.rule),
                    positions(Attention::QUERIES),
                    positions(Attention::KEYS),
                ),
                false => 1.0,
            };
            let shard = OpShard { extents: &extents, tensor_bytes: &tensor_bytes, visible_share, routed_ways };
            strategy.time = strategy.time.max(form.cost.time(device, shard));
            strategy.share = strategy.share.max(form.cost.flops(&extents) * routed_ways as f64 / whole_flops);
        }
    }

    /// The time to all-gather what a scan, a top-k or attention must know of the other shards along `axes`.
    fn summary_time(&mut self, rule: &ShardingRule, factors: &[DimId], result: LayoutId, axes: AxisSet) -> Seconds {
        let layouts = &*self.layouts;
        let extent = |factor: usize| layouts[factors[factor]].lengths[0].max(1) as f64;
        let result_bytes = layouts[result].bytes[0];
        let (summary_bytes, exchanges) = match &rule.op {
            Op::Scan { axis } => (result_bytes / extent(*axis), 1.0),
            // An f32 log-sum-exp for each query.
            op if op.attention().is_some() => (4.0 * (0..Attention::KEYS).map(extent).product::<f64>(), 1.0),
            // The candidates, and their indices.
            _ => (result_bytes, 2.0),
        };
        let peers = layouts.mesh.group_size(&Vec::from_iter(axes.iter())) - 1;
        let exchange =
            self.reshards.links.fabric(axes).exchange_time(Bytes((summary_bytes * peers as f64) as u64), peers);
        (exchange + launch_time(&layouts.devices[0]) * KERNELS_PER_SUMMARY) * exchanges
    }
}
