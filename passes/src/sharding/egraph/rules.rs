//! The three rules that spread placements from op to op: produce, consume and complete. A fourth, route, runs last.
//!
//! Each of the three matches a class. A class never changes its value or its placement, so each is matched once, in the round after
//! the one that made it.

use super::{AxisEGraph, EGraphContext, StrategySource};
use crate::pipeline::ValueRole;
use crate::sharding::dedup::VariableGraph;
use crate::sharding::placements::{PlacementId, PlacementInfo};
use std::ops::Range;
use tg_ir::layout::{IndexSet, Placement, ShardRanges};
use tg_ir::op::{DimMap, Op, OpStrategy};

/// A form takes no more strategies from its neighbours in one saturation once that has given it this many. This is what
/// bounds the e-graph.
const MAX_STRATEGIES: usize = 14;
/// A split of the groups is routed from this many splits of the rows.
const MAX_ROUTED_ROW_SPLITS: usize = 3;
/// A placement that gives one device this many times its fair share is good for one op, but is not spread further.
const LOPSIDED: f64 = 2.0;
/// Rounding may add this factor to that.
const LOPSIDED_SLACK: f64 = 1.1;
/// Even among two or three devices, it is lopsided for one to have more than this.
const NEARLY_ALL: f64 = 0.91;

/// The terms on which the rules run to a fixed point.
#[derive(Clone, Copy)]
pub struct Saturation<'a> {
    pub source: StrategySource,
    /// The greatest share that the axis gives one coordinate.
    pub fair_share: f64,
    /// Whether a form of a variable takes no strategies from its neighbours.
    pub is_closed: &'a dyn Fn(usize, usize) -> bool,
}

impl Saturation<'_> {
    /// A slice or a concatenation can leave a few devices with all of a value. To spread that would give ever more
    /// uneven cuts, which crowd out the good ones.
    fn is_lopsided(&self, info: &PlacementInfo) -> bool {
        let limit = (LOPSIDED * LOPSIDED_SLACK * self.fair_share).min(NEARLY_ALL.max(self.fair_share + 0.01));
        info.is_split() && info.is_partition() && info.fraction > limit
    }
}

impl AxisEGraph {
    pub(super) fn saturate(&mut self, context: &mut EGraphContext<'_>, saturation: Saturation<'_>) {
        while !self.fresh.is_empty() {
            let mut classes = std::mem::take(&mut self.fresh);
            // Every form is given its replicated strategy outright, so that placement has nothing to spread.
            classes.retain(|&(_, placement)| {
                placement != PlacementId::REPLICATED && !saturation.is_lopsided(&context.placements[placement])
            });
            for &(variable, placement) in &classes {
                self.produce(context, saturation, variable, placement);
            }
            for &(variable, placement) in &classes {
                self.consume(context, saturation, variable, placement);
            }
            for &(variable, placement) in &classes {
                self.complete(context, variable, placement);
            }
        }
    }

    /// A grouped matmul that can be split by its rows, and also by its groups, can send the one to the other. That needs no
    /// placement that is not there already.
    pub(super) fn route(&mut self, context: &mut EGraphContext<'_>) {
        let graph = context.graph;
        for (variable, form) in graph.forms() {
            let Some(numbers) = graph.rule(variable, form).grouped_factors() else { continue };
            let mut by_rows = Vec::new();
            let mut by_groups = Vec::new();
            for known in self.form_strategies((variable, form)) {
                match known.strategy.clone() {
                    OpStrategy::Split { factor, ranges } if factor == numbers.groups => {
                        by_groups.push((ranges, known.source))
                    }
                    OpStrategy::Split { factor, ranges } if numbers.rows.contains(&factor) => {
                        by_rows.push((factor, ranges, known.source));
                    }
                    _ => {}
                }
            }
            let nesting = |source| if let StrategySource::Nested(outer) = source { Some(outer) } else { None };
            for (groups, source) in by_groups {
                let alike = by_rows.iter().filter(|(_, _, of_rows)| nesting(*of_rows) == nesting(source));
                for (factor, ranges, _) in alike.take(MAX_ROUTED_ROW_SPLITS).cloned() {
                    let routed = OpStrategy::Routed { factor, ranges, groups: groups.clone() };
                    self.add_strategy(context, (variable, form), &routed, source);
                }
            }
        }
    }

    fn has_room(&self, saturation: Saturation<'_>, variable: usize, form: usize) -> bool {
        let of_saturation = self.form_strategies((variable, form)).filter(|known| known.source == saturation.source);
        !(saturation.is_closed)(variable, form) && of_saturation.count() < MAX_STRATEGIES
    }

    /// A value that is wanted in a placement might be computed in it. Only views and pads work on overlapping shards:
    /// any other op would repeat work, and widen the overlap that it needs in turn.
    fn produce(
        &mut self,
        context: &mut EGraphContext<'_>,
        saturation: Saturation<'_>,
        variable: usize,
        id: PlacementId,
    ) {
        let graph = context.graph;
        let info = context.placements[id].clone();
        for (form, rule) in graph.variables[variable].forms.iter().map(|form| &form.rule).enumerate() {
            let only_moves = rule.op.is_view() || matches!(rule.op, Op::Pad { .. });
            if info.is_complete && (only_moves || !info.overlaps) && self.has_room(saturation, variable, form) {
                for strategy in rule.strategies(None, &info.placement) {
                    self.add_strategy(context, (variable, form), &strategy, saturation.source);
                }
            }
        }
    }

    /// A value that exists in a placement might be used in it.
    fn consume(
        &mut self,
        context: &mut EGraphContext<'_>,
        saturation: Saturation<'_>,
        variable: usize,
        id: PlacementId,
    ) {
        let graph = context.graph;
        let info = context.placements[id].clone();
        // One iota may number the positions of unrelated dimensions, and a class must not pass from one to the other.
        let is_shared_by_chance =
            matches!(saturation.source, StrategySource::Class(_)) && graph.value(variable).role == ValueRole::Generated;
        if !info.is_partition() || is_shared_by_chance {
            return;
        }
        for user in &graph.variables[variable].uses {
            if self.has_room(saturation, user.variable, user.form) {
                for strategy in graph.rule(user.variable, user.form).strategies(Some(user.operand), &info.placement) {
                    self.add_strategy(context, (user.variable, user.form), &strategy, saturation.source);
                }
            }
        }
    }

    /// What one slice wants of a value suggests a placement of all of it: the ranges of the other slices are cut in the
    /// same proportions, and what is left goes with its neighbour. This is how a fused projection comes to be split by
    /// heads.
    fn complete(&mut self, context: &mut EGraphContext<'_>, variable: usize, id: PlacementId) {
        let info = context.placements[id].clone();
        let Some((dim, ranges)) = info.split().filter(|_| !info.is_complete && !info.overlaps) else { return };
        let held = ranges.held();
        let Some(sliced) = held.as_interval().filter(|range| range.end - range.start >= ranges.0.len() as u64) else {
            return;
        };
        let slices = disjoint_slices(context.graph, variable, dim, sliced);
        let whole = context.placements.id(Placement::split(dim, cut_slices_alike(ranges, &held, &slices)));
        let fraction_of_slice = info.fraction * ranges.size() as f64 / held.len() as f64;
        if context.placements[whole].fraction < LOPSIDED * fraction_of_slice {
            self.class(variable, whole);
        }
    }
}

/// The range `first`, and those that other slices take of the same dimension and that overlap none before them; sorted.
fn disjoint_slices(graph: &VariableGraph, variable: usize, dim: usize, first: Range<u64>) -> Vec<Range<u64>> {
    let mut slices = vec![first];
    for user in &graph.variables[variable].uses {
        let rule = graph.rule(user.variable, user.form);
        let (Op::Slice(_), DimMap::Affine { offset, terms }) = (&rule.op, &rule.factors.operands[user.operand][dim])
        else {
            continue;
        };
        let (_, step) = terms[0];
        let slice = *offset as u64..*offset as u64 + rule.result.shape[dim];
        if step == 1 && slices.iter().all(|other| other.end <= slice.start || slice.end <= other.start) {
            slices.push(slice);
        }
    }
    slices.sort_by_key(|slice| slice.start);
    slices
}

/// Cuts each of `slices` as `ranges` cut the positions `held`, and stretches them over the gaps.
fn cut_slices_alike(ranges: &ShardRanges, held: &IndexSet, slices: &[Range<u64>]) -> ShardRanges {
    let size = ranges.size();
    let ways = ranges.0.len();
    let mut runs: Vec<Vec<Range<u64>>> = vec![Vec::new(); ways];
    for (number, slice) in slices.iter().enumerate() {
        let length = slice.end - slice.start;
        let scaled = ranges.try_map(|set| set.within(held).scaled(length));
        let cut = scaled.unwrap_or_else(|| ShardRanges::even(length, &[], ways));
        let stretched_start = if number == 0 { 0 } else { slice.start };
        let stretched_end = slices.get(number + 1).map_or(size, |next| next.start);
        let stretch = |position: u64| match position {
            0 => stretched_start,
            _ if position == length => stretched_end,
            _ => slice.start + position,
        };
        for (runs, set) in runs.iter_mut().zip(cut.0.iter()) {
            runs.extend(set.runs().map(|run| stretch(run.start)..stretch(run.end)));
        }
    }
    runs.into_iter().map(|runs| IndexSet::new(size, runs)).collect()
}
