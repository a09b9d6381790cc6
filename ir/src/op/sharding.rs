//! The ways to run an op along one mesh axis, derived from its factors.

use super::{Attention, AttentionResult, DimMap, Elementwise, FactorKind, Factors, Op, Reduction};
use crate::layout::{IndexSet, Placement, ShardRanges};
use crate::microbatch::Carry;
use crate::types::{DType, TensorType};
use std::ops::Range;

/// What the coordinates of one mesh axis each do of an op.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum OpStrategy {
    /// All of it.
    Replicated,
    /// The values of `factor` that the cut gives them.
    Split { factor: usize, cut: ShardRanges },
    /// All of it, on their own partial results. The reduction commutes with the op, and is still owed afterwards.
    Linear(Reduction),
}

/// The layouts along one axis that a way needs and gives.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OpPlacements {
    pub operands: Vec<Placement>,
    pub result: Placement,
}

/// One op with its types, ready to answer questions about splitting it.
#[derive(Clone, Debug)]
pub struct ShardingRule {
    pub op: Op,
    pub operands: Vec<TensorType>,
    pub result: TensorType,
    pub factors: Factors,
    /// Forbids the ways that would round a partial sum to the result's type.
    pub has_exact_partials: bool,
    /// For each operand, whether it is a finite constant other than zero. Only such a scale may be applied to partial
    /// sums: zero times an infinite one, or infinity times an empty one, would make NaN where one device has none.
    scales: Vec<bool>,
}

impl ShardingRule {
    /// `operands` has the type of each operand and the op that computes it.
    pub fn new<'a>(op: &Op, operands: impl IntoIterator<Item = (&'a TensorType, &'a Op)>, result: &TensorType) -> Self {
        let is_scale = |op: &Op| matches!(op, Op::Constant(value) if value.as_f64().is_normal());
        let (types, scales): (Vec<_>, _) = operands.into_iter().map(|(ty, op)| (ty, is_scale(op))).unzip();
        let factors = Factors::of(op, &types, result);
        let operands = types.into_iter().cloned().collect();
        Self { op: op.clone(), operands, result: result.clone(), factors, has_exact_partials: false, scales }
    }

    /// The layouts of a way, if the op allows it.
    pub fn placements(&self, way: &OpStrategy) -> Option<OpPlacements> {
        let only_moves = self.op.is_view() || matches!(self.op, Op::Gather(_) | Op::Concat { .. } | Op::Carry(_));
        let rounds = |parts: &OpPlacements| parts.result == Placement::Partial(Reduction::Sum) && !only_moves;
        self.any_placements(way).filter(|parts| !(self.has_exact_partials && rounds(parts)))
    }

    fn any_placements(&self, way: &OpStrategy) -> Option<OpPlacements> {
        let (factor, cut) = match way {
            OpStrategy::Replicated => {
                return Some(OpPlacements {
                    operands: vec![Placement::Replicated; self.operands.len()],
                    result: Placement::Replicated,
                });
            }
            OpStrategy::Linear(reduction) => return self.linear(*reduction),
            OpStrategy::Split { factor, cut } => (*factor, cut),
        };
        let kind = self.factors.factors[factor].kind;
        let allowed = match kind {
            FactorKind::Whole => false,
            FactorKind::Parallel | FactorKind::Windowed => cut.held().is_full(),
            // In a row that a finite mask hides whole, the mask swallows the logarithm of each device's count of keys.
            FactorKind::Combined if self.has_float_mask() => {
                cut.is_partition() && cut.0.iter().all(|set| set.len() == cut.0[0].len())
            }
            FactorKind::Reduced(_) | FactorKind::Combined => cut.is_partition(),
        };
        // An offset breaks a cut's period, so its runs would have to be listed.
        let is_shifted = |map: &DimMap| matches!(map, DimMap::Affine { .. }) && map.uses(factor);
        if !allowed || cut.is_fragmented() && self.factors.operands.iter().flatten().any(is_shifted) {
            return None;
        }
        let part = |maps: &[DimMap], ty: &TensorType| match maps.iter().position(|map| map.uses(factor)) {
            Some(dim) if matches!(maps[dim], DimMap::Product(_)) && ty.shape[dim] == cut.size() => {
                Placement::split(dim, cut.clone())
            }
            Some(dim) => Placement::split(dim, cut.map(|set| self.image(&maps[dim], factor, set, ty.shape[dim]))),
            None => Placement::Replicated,
        };
        let mut operands: Vec<Placement> =
            self.factors.operands.iter().zip(&self.operands).map(|(a, b)| part(a, b)).collect();
        let mut result = part(&self.factors.result, &self.result);
        if let FactorKind::Reduced(reduction) = kind {
            // Bools have no sum; a looked-up bool is false on every device but its owner.
            let is_lookup_of_bools = reduction == Reduction::Sum && self.result.dtype == DType::Bool;
            result = Placement::Partial(if is_lookup_of_bools { Reduction::Max } else { reduction });
            if let Op::Scatter { .. } = self.op {
                operands[0] = result.clone();
            }
        }
        // Once devices know the log-sum-exp of all keys, each has its own keys' part of the output.
        if kind == FactorKind::Combined && matches!(self.op.attention(), Some((_, AttentionResult::Output))) {
            result = Placement::Partial(Reduction::Sum);
        }
        Some(OpPlacements { operands, result })
    }

    fn has_float_mask(&self) -> bool {
        self.op.attention().is_some() && self.operands[Attention::MASK].dtype.is_float()
    }

    fn linear(&self, reduction: Reduction) -> Option<OpPlacements> {
        let sums = reduction == Reduction::Sum;
        let mut operands = vec![Placement::Partial(reduction); self.operands.len()];
        let commutes = match &self.op {
            Op::Reshape | Op::Transpose(_) | Op::Slice(_) | Op::Concat { .. } => true,
            Op::Reduce { reduction: own, .. } => *own == reduction,
            Op::Map(Elementwise::Sub | Elementwise::Neg) | Op::Carry(Carry::Accumulator) => sums,
            Op::Map(function @ (Elementwise::Mul | Elementwise::Div)) => {
                let scale = usize::from(*function == Elementwise::Div || self.scales[1]);
                operands[scale] = Placement::Replicated;
                sums && self.scales[scale]
            }
            Op::Map(function) => *function == reduction.combiner(),
            _ => false,
        };
        commutes.then_some(OpPlacements { operands, result: Placement::Partial(reduction) })
    }

    /// The positions of a dimension that `set`, some values of `factor`, reaches. Windows and spaced positions are
    /// filled in, run by run.
    fn image(&self, map: &DimMap, factor: usize, set: &IndexSet, size: u64) -> IndexSet {
        match map {
            DimMap::Product(factors) => {
                let (outer, inner) = self.factors.around(factors, factor);
                set.expand(outer, inner)
            }
            DimMap::Affine { offset, terms } => {
                let (step, reach) = self.step_and_reach(terms, factor);
                let hull = |run: Range<u64>| {
                    let ends = [run.start, run.end - 1].map(|value| offset + step * value as i64);
                    ends[0].min(ends[1]).max(0) as u64..(ends[0].max(ends[1]) + reach + 1).max(0) as u64
                };
                IndexSet::new(size, set.runs().map(hull))
            }
        }
    }

    /// The step of `factor` in an affine map, and how far beyond its position the other terms reach.
    fn step_and_reach(&self, terms: &[(usize, i64)], factor: usize) -> (i64, i64) {
        terms.iter().fold((1, 0), |(step, reach), &(other, stride)| {
            let last = self.factors.factors[other].size as i64 - 1;
            if other == factor { (stride, reach) } else { (step, reach + stride * last) }
        })
    }

    /// The ways in which each device works on what it has of one operand, or of the result (`None`), that lies as `part`.
    pub fn strategies(&self, operand: Option<usize>, part: &Placement) -> Vec<OpStrategy> {
        let (dim, cut) = match part {
            Placement::Replicated => return vec![OpStrategy::Replicated],
            Placement::Partial(reduction) => return vec![OpStrategy::Linear(*reduction)],
            Placement::Split { dim, cut } => (*dim, cut),
        };
        match &operand.map_or(&self.factors.result, |operand| &self.factors.operands[operand])[dim] {
            DimMap::Product(factors) => {
                let way = |&factor: &usize| {
                    let (outer, inner) = self.factors.around(factors, factor);
                    let cut = if (outer, inner) == (1, 1) {
                        cut.clone()
                    } else {
                        cut.try_map(|set| set.contract(outer, inner))?
                    };
                    Some(OpStrategy::Split { factor, cut })
                };
                factors.iter().filter_map(way).collect()
            }
            DimMap::Affine { .. } if cut.is_fragmented() => vec![],
            DimMap::Affine { offset, terms } => {
                let factor = terms[0].0;
                let owners = cut.map(|set| self.owned(*offset, terms, set));
                let cuts = self.cut_like_one_operand(dim, cut).into_iter().chain([owners]);
                cuts.map(|cut| OpStrategy::Split { factor, cut }).collect()
            }
        }
    }

    /// The values of an affine map's first factor whose middle position is in `set`. Those that fall outside the
    /// dimension go with its nearest end.
    fn owned(&self, offset: i64, terms: &[(usize, i64)], set: &IndexSet) -> IndexSet {
        let (step, reach) = self.step_and_reach(terms, terms[0].0);
        let values = self.factors.factors[terms[0].0].size;
        let middle = offset + reach / 2;
        // The least value from which on the middle is past `position`, in the direction of the step.
        let crossing = |position: u64| match (position, step > 0) {
            (0, forward) => {
                if forward {
                    0
                } else {
                    values
                }
            }
            (end, forward) if end == set.size() => {
                if forward {
                    values
                } else {
                    0
                }
            }
            (_, true) => (position as i64 - middle + step - 1).div_euclid(step).max(0) as u64,
            (_, false) => ((middle - position as i64).div_euclid(-step) + 1).max(0) as u64,
        };
        IndexSet::new(
            values,
            set.runs().map(|run| {
                let ends = [run.start, run.end].map(crossing);
                ends[0].min(ends[1])..ends[0].max(ends[1])
            }),
        )
    }

    /// For a concatenation, the cut of the result that gives each device the same fractions of every operand.
    fn cut_like_one_operand(&self, dim: usize, cut: &ShardRanges) -> Option<ShardRanges> {
        matches!(self.op, Op::Concat { .. }).then_some(())?;
        let like = cut.try_map(|set| {
            let (mut runs, mut start) = (Vec::new(), 0);
            for operand in &self.operands {
                runs.extend(set.scaled(operand.shape[dim])?.runs().map(|run| start + run.start..start + run.end));
                start += operand.shape[dim];
            }
            Some(IndexSet::new(start, runs))
        });
        like.filter(|cut| !cut.is_fragmented())
    }

    /// The way that has these layouts, if there is one.
    pub fn strategy_of(&self, parts: &OpPlacements) -> Option<OpStrategy> {
        let operands = parts.operands.iter().enumerate().map(|(number, part)| (Some(number), part));
        let mut ways =
            [(None, &parts.result)].into_iter().chain(operands).flat_map(|(at, part)| self.strategies(at, part));
        ways.find(|way| self.placements(way).as_ref() == Some(parts))
    }

    /// Whether a device must have consecutive values of this factor.
    pub fn needs_interval(&self, factor: usize) -> bool {
        matches!(self.factors.factors[factor].kind, FactorKind::Windowed | FactorKind::Combined)
    }
}
