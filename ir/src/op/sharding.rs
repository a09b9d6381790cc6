//! Sharding rules: the strategies by which an op can run along one mesh axis, derived from its factors.
//!
//! A rule answers in both directions. [`ShardingRule::placements`] gives the placements that a strategy needs and
//! produces, and [`ShardingRule::strategies`] gives the strategies that suit the placement of one tensor. For a matmul
//! `ik,kj->ij`:
//!
//! | Strategy | Operands | Result | Known as |
//! | --- | --- | --- | --- |
//! | split i | split by rows, replicated | split by rows | data parallel |
//! | split j | replicated, split by columns | split by columns | column parallel |
//! | split k | split by columns, split by rows | a partial sum | row parallel |

use super::{
    Attention, AttentionResult, DimMap, Elementwise, FactorKind, Factors, GroupedFactors, GroupedMatmul, Op, Reduction,
};
use crate::layout::{IndexSet, Placement, ShardRanges};
use crate::microbatch::Carry;
use crate::types::{DType, TensorType};
use std::ops::Range;

/// What the coordinates of one mesh axis each do of an op.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OpStrategy {
    /// All of it.
    Replicated,
    /// The values of `factor` that are in their ranges.
    Split { factor: usize, ranges: ShardRanges },
    /// All of it, on their own partial results. The reduction commutes with the op, so the result is partial too.
    Linear(Reduction),
    /// Of a grouped matmul: the rows of their own `groups`, wherever those begin and end, which is in the `ranges` of
    /// `factor`. This is expert parallelism.
    Routed { factor: usize, ranges: ShardRanges, groups: ShardRanges },
}

/// The placements along one axis that a strategy needs and gives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OpPlacements {
    pub operands: Vec<Placement>,
    pub result: Placement,
}

/// One op with its types, ready to answer questions about sharding it.
#[derive(Clone, Debug)]
pub struct ShardingRule {
    pub op: Op,
    pub operands: Vec<TensorType>,
    pub result: TensorType,
    pub factors: Factors,
    /// Forbids the strategies that would round a partial sum to the result's type.
    pub requires_exact_partials: bool,
    /// For each operand, whether it is a finite constant other than zero. Only such a scale may be applied to partial
    /// sums: zero times an infinite one, or infinity times an empty one, would make NaN where one device has none.
    is_safe_scale: Vec<bool>,
}

impl ShardingRule {
    /// `operands` has the type of each operand and the op that computes it.
    pub fn new<'a>(op: &Op, operands: impl IntoIterator<Item = (&'a TensorType, &'a Op)>, result: &TensorType) -> Self {
        let mut types = Vec::new();
        let mut is_safe_scale = Vec::new();
        for (ty, producer) in operands {
            types.push(ty);
            is_safe_scale.push(matches!(producer, Op::Constant(value) if value.as_f64().is_normal()));
        }
        Self {
            op: op.clone(),
            factors: Factors::of(op, &types, result),
            operands: types.into_iter().cloned().collect(),
            result: result.clone(),
            requires_exact_partials: false,
            is_safe_scale,
        }
    }

    /// The placements of a strategy, if the op allows it.
    pub fn placements(&self, strategy: &OpStrategy) -> Option<OpPlacements> {
        let placements = match strategy {
            OpStrategy::Replicated => OpPlacements {
                operands: vec![Placement::Replicated; self.operands.len()],
                result: Placement::Replicated,
            },
            OpStrategy::Split { factor, ranges } => self.split_placements(*factor, ranges)?,
            OpStrategy::Linear(reduction) => self.linear_placements(*reduction)?,
            OpStrategy::Routed { factor, ranges, groups } => self.routed_placements(*factor, ranges, groups)?,
        };
        if self.requires_exact_partials && self.rounds_partial_sum(&placements.result) {
            return None;
        }
        Some(placements)
    }

    fn rounds_partial_sum(&self, result: &Placement) -> bool {
        let only_moves_data = self.op.is_view() || matches!(self.op, Op::Gather(_) | Op::Concat { .. } | Op::Carry(_));
        *result == Placement::Partial(Reduction::Sum) && !only_moves_data
    }

    fn split_placements(&self, factor: usize, ranges: &ShardRanges) -> Option<OpPlacements> {
        if !self.can_split(factor, ranges) {
            return None;
        }
        let mut operands = Vec::with_capacity(self.operands.len());
        for (maps, ty) in self.factors.operands.iter().zip(&self.operands) {
            operands.push(self.tensor_placement(maps, ty, factor, ranges));
        }
        let result = match self.factors.factors[factor].kind {
            FactorKind::Reduced(reduction) => {
                // Bools have no sum; a looked-up bool is false on every device but its owner.
                let is_lookup_of_bools = reduction == Reduction::Sum && self.result.dtype == DType::Bool;
                let partial = Placement::Partial(if is_lookup_of_bools { Reduction::Max } else { reduction });
                // A scatter adds to its base, which would count once for each device if it were replicated.
                if let Op::Scatter { .. } = self.op {
                    operands[0] = partial.clone();
                }
                partial
            }
            // Once devices know the log-sum-exp of all keys, each has its own keys' share of the output.
            FactorKind::Combined if matches!(self.op.attention(), Some((_, AttentionResult::Output))) => {
                Placement::Partial(Reduction::Sum)
            }
            _ => self.tensor_placement(&self.factors.result, &self.result, factor, ranges),
        };
        Some(OpPlacements { operands, result })
    }

    /// The numbers of the factors of a grouped matmul.
    pub fn grouped_factors(&self) -> Option<GroupedFactors> {
        let Op::Grouped(form) = self.op else { return None };
        Some(form.factor_numbers(self.operands[GroupedMatmul::IDS].rank()))
    }

    /// The tensor that has the groups is split by them, and the others by their rows.
    fn routed_placements(&self, factor: usize, ranges: &ShardRanges, groups: &ShardRanges) -> Option<OpPlacements> {
        let numbers = self.grouped_factors()?;
        let is_shared_out = |ranges: &ShardRanges| ranges.size() > 1 && ranges.0.len() > 1 && ranges.is_partition();
        if !numbers.rows.contains(&factor) || !is_shared_out(ranges) || !is_shared_out(groups) {
            return None;
        }
        let mut placements = self.split_placements(factor, ranges)?;
        let with_groups = match self.op {
            Op::Grouped(GroupedMatmul::Weights) => &mut placements.result,
            _ => &mut placements.operands[GroupedMatmul::OTHER],
        };
        *with_groups = Placement::split(0, groups.clone());
        Some(placements)
    }

    /// The only routed strategy that could have these placements.
    fn routed_strategy(&self, placements: &OpPlacements) -> Option<OpStrategy> {
        let first_row_factor = self.grouped_factors()?.rows.start;
        let with_groups = match self.op {
            Op::Grouped(GroupedMatmul::Weights) => &placements.result,
            _ => &placements.operands[GroupedMatmul::OTHER],
        };
        match (&placements.operands[GroupedMatmul::IDS], with_groups) {
            (Placement::Split { dim, ranges }, Placement::Split { dim: 0, ranges: groups }) => {
                Some(OpStrategy::Routed {
                    factor: first_row_factor + dim,
                    ranges: ranges.clone(),
                    groups: groups.clone(),
                })
            }
            _ => None,
        }
    }

    fn can_split(&self, factor: usize, ranges: &ShardRanges) -> bool {
        let suits_kind = match self.factors.factors[factor].kind {
            FactorKind::Whole => false,
            // Two devices may compute the same value, but a term of a reduction must count exactly once.
            FactorKind::Parallel | FactorKind::Windowed => ranges.held().is_full(),
            // In a row that a finite mask hides whole, the mask swallows the logarithm of each device's count of keys.
            FactorKind::Combined if self.has_float_mask() => ranges.is_partition() && ranges.has_equal_shards(),
            FactorKind::Reduced(_) | FactorKind::Combined => ranges.is_partition(),
        };
        // An offset breaks the period of the ranges, so all their runs would have to be listed.
        suits_kind && !(ranges.is_fragmented() && self.is_in_affine_map(factor))
    }

    fn is_in_affine_map(&self, factor: usize) -> bool {
        let mut maps = self.factors.operands.iter().flatten();
        maps.any(|map| matches!(map, DimMap::Affine { .. }) && map.uses(factor))
    }

    fn has_float_mask(&self) -> bool {
        self.op.attention().is_some() && self.operands[Attention::MASK].dtype.is_float()
    }

    /// The placement of the tensor whose dimensions have `maps`, when `factor` is split into `ranges`.
    fn tensor_placement(&self, maps: &[DimMap], ty: &TensorType, factor: usize, ranges: &ShardRanges) -> Placement {
        let Some(dim) = maps.iter().position(|map| map.uses(factor)) else { return Placement::Replicated };
        let size = ty.shape[dim];
        let is_the_factor_itself = matches!(maps[dim], DimMap::Product(_)) && size == ranges.size();
        if is_the_factor_itself {
            Placement::split(dim, ranges.clone())
        } else {
            Placement::split(dim, ranges.map(|values| self.image(&maps[dim], factor, values, size)))
        }
    }

    fn linear_placements(&self, reduction: Reduction) -> Option<OpPlacements> {
        let is_sum = reduction == Reduction::Sum;
        let mut operands = vec![Placement::Partial(reduction); self.operands.len()];
        let commutes = match &self.op {
            Op::Reshape | Op::Transpose(_) | Op::Slice(_) | Op::Concat { .. } => true,
            Op::Reduce { reduction: op_reduction, .. } => *op_reduction == reduction,
            Op::Map(Elementwise::Sub | Elementwise::Neg) | Op::Carry(Carry::Accumulator) => is_sum,
            Op::Map(function @ (Elementwise::Mul | Elementwise::Div)) => {
                // A multiplication may have its scale on either side, and a division only on the right.
                let scale = if *function == Elementwise::Div || self.is_safe_scale[1] { 1 } else { 0 };
                operands[scale] = Placement::Replicated;
                is_sum && self.is_safe_scale[scale]
            }
            Op::Map(function) => *function == reduction.combiner(),
            _ => false,
        };
        commutes.then_some(OpPlacements { operands, result: Placement::Partial(reduction) })
    }

    /// The positions of a dimension of `size` that some `values` of `factor` reach. Windows and spaced positions are
    /// filled in, run by run.
    fn image(&self, map: &DimMap, factor: usize, values: &IndexSet, size: u64) -> IndexSet {
        match map {
            DimMap::Product(factors) => {
                let (outer, inner) = self.factors.outer_and_inner_sizes(factors, factor);
                values.expand(outer, inner)
            }
            DimMap::Affine { offset, terms } => {
                let window = SlidingWindow::new(&self.factors, *offset, terms, factor);
                IndexSet::new(size, values.runs().map(|run| window.positions_read_by(run)))
            }
        }
    }

    /// The strategies in which each device works on what it has of one operand, or of the result (`None`), that has this
    /// `placement`.
    pub fn strategies(&self, operand: Option<usize>, placement: &Placement) -> Vec<OpStrategy> {
        let (dim, ranges) = match placement {
            Placement::Replicated => return vec![OpStrategy::Replicated],
            Placement::Partial(reduction) => return vec![OpStrategy::Linear(*reduction)],
            Placement::Split { dim, ranges } => (*dim, ranges),
        };
        let maps = match operand {
            Some(operand) => &self.factors.operands[operand],
            None => &self.factors.result,
        };
        match &maps[dim] {
            DimMap::Product(factors) => {
                factors.iter().filter_map(|&factor| self.split_of_product(factors, factor, ranges)).collect()
            }
            DimMap::Affine { .. } if ranges.is_fragmented() => vec![],
            DimMap::Affine { offset, terms } => {
                // Any further term is a window's tap, which cannot be split.
                let (factor, _) = terms[0];
                let window = SlidingWindow::new(&self.factors, *offset, terms, factor);
                let owned_values = ranges.map(|positions| window.values_centred_in(positions));
                let candidates = self.proportional_concat_ranges(dim, ranges).into_iter().chain([owned_values]);
                candidates.map(|ranges| OpStrategy::Split { factor, ranges }).collect()
            }
        }
    }

    /// The split of `factor` that gives these `ranges` of a dimension that is the product of `factors`, if one does.
    fn split_of_product(&self, factors: &[usize], factor: usize, ranges: &ShardRanges) -> Option<OpStrategy> {
        let ranges = match self.factors.outer_and_inner_sizes(factors, factor) {
            (1, 1) => ranges.clone(),
            (outer, inner) => ranges.try_map(|positions| positions.contract(outer, inner))?,
        };
        Some(OpStrategy::Split { factor, ranges })
    }

    /// For a concatenation, the ranges of the result that give each device the same fractions of every operand as
    /// `ranges` give it of one. This is how a fused QKV projection is split by heads.
    fn proportional_concat_ranges(&self, dim: usize, ranges: &ShardRanges) -> Option<ShardRanges> {
        if !matches!(self.op, Op::Concat { .. }) {
            return None;
        }
        let result_ranges = ranges.try_map(|positions| {
            let mut runs = Vec::new();
            let mut start = 0;
            for operand in &self.operands {
                let share = positions.scaled(operand.shape[dim])?;
                runs.extend(share.runs().map(|run| start + run.start..start + run.end));
                start += operand.shape[dim];
            }
            Some(IndexSet::new(start, runs))
        })?;
        if result_ranges.is_fragmented() { None } else { Some(result_ranges) }
    }

    /// The strategy that has these placements, if there is one.
    pub fn strategy_of(&self, placements: &OpPlacements) -> Option<OpStrategy> {
        let operands = placements.operands.iter().enumerate().map(|(number, placement)| (Some(number), placement));
        for (tensor, placement) in std::iter::once((None, &placements.result)).chain(operands) {
            for strategy in self.strategies(tensor, placement) {
                if self.placements(&strategy).as_ref() == Some(placements) {
                    return Some(strategy);
                }
            }
        }
        self.routed_strategy(placements).filter(|strategy| self.placements(strategy).as_ref() == Some(placements))
    }

    /// Whether a device must have consecutive values of this factor.
    pub fn needs_interval(&self, factor: usize) -> bool {
        matches!(self.factors.factors[factor].kind, FactorKind::Windowed | FactorKind::Combined)
    }
}

/// An affine map as one of its factors sees it: value `v` reads the positions from `offset + step * v` to `halo` beyond.
struct SlidingWindow {
    offset: i64,
    step: i64,
    /// How far the other terms of the map reach.
    halo: i64,
    /// The size of the factor.
    value_count: u64,
}

impl SlidingWindow {
    fn new(factors: &Factors, offset: i64, terms: &[(usize, i64)], factor: usize) -> Self {
        let mut window = Self { offset, step: 1, halo: 0, value_count: factors.factors[factor].size };
        for &(term_factor, step) in terms {
            if term_factor == factor {
                window.step = step;
            } else {
                window.halo += step * (factors.factors[term_factor].size as i64 - 1);
            }
        }
        window
    }

    /// The hull of the positions that a run of values reads, without the negative ones.
    fn positions_read_by(&self, values: Range<u64>) -> Range<u64> {
        // A negative step puts the last value's position first.
        let first = self.offset + self.step * values.start as i64;
        let last = self.offset + self.step * (values.end - 1) as i64;
        let start = first.min(last);
        let end = first.max(last) + self.halo + 1;
        start.max(0) as u64..end.max(0) as u64
    }

    /// The values whose window has its centre among `positions`. Those whose centre falls outside the dimension go with
    /// its nearest end.
    fn values_centred_in(&self, positions: &IndexSet) -> IndexSet {
        let runs = positions.runs().map(|run| {
            let at_start = self.first_value_past(run.start, positions.size());
            let at_end = self.first_value_past(run.end, positions.size());
            at_start.min(at_end)..at_start.max(at_end)
        });
        IndexSet::new(self.value_count, runs)
    }

    /// The least value from which on the centre has passed `boundary`, in the direction of the step.
    fn first_value_past(&self, boundary: u64, dim_size: u64) -> u64 {
        let is_forward = self.step > 0;
        if boundary == 0 {
            return if is_forward { 0 } else { self.value_count };
        }
        if boundary == dim_size {
            return if is_forward { self.value_count } else { 0 };
        }
        let first_centre = self.offset + self.halo / 2;
        let value = if is_forward {
            (boundary as i64 - first_centre + self.step - 1).div_euclid(self.step)
        } else {
            (first_centre - boundary as i64).div_euclid(-self.step) + 1
        };
        value.max(0) as u64
    }
}
