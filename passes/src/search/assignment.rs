//! An **assignment**: the dimension classes that one mesh axis splits, and what follows for each op and tensor.
//!
//! It does not depend on the size of the axis. Data parallelism is the assignment of the batch alone; Megatron's tensor
//! parallelism that of the MLP's width, the heads and the vocabulary; and expert parallelism that of the experts, with
//! the batch for the ops that have none.

use super::classes::{ClassId, ClassKind, ClassKinds};
use super::statistics::{FactorDigit, GraphStatistics, OpKind, OperandUse, UseKind};
use super::words::{AxisWords, TalliedOps, WorkTally};
use crate::cost::{whole_extents, whole_flops};
use crate::pipeline::ValueRole;
use tg_ir::microbatch::Phase;
use tg_ir::op::{AttentionResult, DimMap, FactorKind};

/// Assignments are compared by what they would send along an axis of this size.
const PROBE_SIZE: f64 = 8.0;
/// A weight with less than this share of the bytes of the largest that has its class, such as a router, is free to stay whole.
pub const MIN_BOUND_WEIGHT: f64 = 0.02;
/// How often every op is given the chance to change its class.
const RELAXATION_ROUNDS: usize = 3;

/// Where a tensor lies along an axis, whatever the size of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClassPlacement {
    Replicated,
    Split(ClassId),
    Partial,
    /// An activation without the axis's classes. A config has all of those sharded, or none.
    OtherActivation,
    /// The same for weights, gradients and optimizer state.
    OtherParameter,
    /// Wherever it is wanted, at no cost.
    Anywhere,
}

/// The placements of one [`UseKind`].
#[derive(Clone, Debug)]
pub struct UsePlacements {
    pub made: ClassPlacement,
    /// For each use.
    pub wanted: Vec<ClassPlacement>,
    /// Whether anything might have to be sent.
    pub may_communicate: bool,
}

#[derive(Clone, Debug)]
pub struct Assignment {
    /// In order of precedence.
    pub classes: Vec<ClassId>,
    /// The factor that attention splits in place of those.
    pub attention_factor: Option<usize>,
    /// Whether it has a class of the data, and so leaves weights whole that could be sharded.
    pub splits_data: bool,
    /// For each kind of op and of tensor, the index of its digit that is split.
    pub op_splits: Vec<Option<usize>>,
    pub tensor_splits: Vec<Option<usize>>,
    /// For each grouped matmul that splits its experts, the digit that its rows are routed from.
    pub routed_rows: Vec<Option<usize>>,
    pub uses: Vec<UsePlacements>,
    /// The bytes of activations that it sends, for comparison with other assignments.
    pub traffic: f64,
    pub words: AxisWords,
}

impl Assignment {
    pub fn new(
        statistics: &GraphStatistics,
        kinds: &ClassKinds,
        classes: Vec<ClassId>,
        attention_factor: Option<usize>,
    ) -> Self {
        let first_digit = |digits: &[super::classes::Digit]| {
            classes.iter().find_map(|&class| digits.iter().position(|digit| digit.class == class))
        };
        let mut assignment = Self {
            splits_data: classes.iter().any(|&class| kinds.kind(class).is_data()),
            op_splits: statistics.ops.iter().map(|op| first_split(op, &classes, attention_factor)).collect(),
            tensor_splits: statistics.tensors.iter().map(|tensor| first_digit(&tensor.digits)).collect(),
            routed_rows: statistics.ops.iter().map(|op| routed_rows(op, &classes, kinds)).collect(),
            classes,
            attention_factor,
            uses: Vec::new(),
            traffic: 0.0,
            words: AxisWords::default(),
        };
        if assignment.splits_data && assignment.classes.iter().any(|&class| !kinds.kind(class).is_data()) {
            assignment.relax(statistics, kinds);
        }
        assignment.uses = statistics.uses.iter().map(|used| assignment.placements(statistics, used)).collect();
        assignment.traffic = statistics.uses.iter().map(|used| assignment.probe_traffic(statistics, used)).sum();
        assignment.traffic += assignment.probe_routed_traffic(statistics);
        assignment.words = assignment.tally(statistics, kinds).words();
        assignment
    }

    /// An op that has both a weight's class and one of the data, but no large weight, takes the one that sends less. So
    /// tokens are dispatched to experts before they leave their device, and not after all are gathered.
    fn relax(&mut self, statistics: &GraphStatistics, kinds: &ClassKinds) {
        let weight_bytes =
            |op: &OpKind| op.weight.map_or(0, |weight| statistics.tensors[op.tensors[weight]].bytes) as f64;
        let lead = self.classes[0];
        let with_lead = statistics.ops.iter().filter(|op| op.digits.iter().any(|each| each.digit.class == lead));
        let largest_weight = with_lead.map(weight_bytes).fold(0.0, f64::max);
        let data_classes: Vec<ClassId> =
            self.classes.iter().copied().filter(|&class| kinds.kind(class).is_data()).collect();
        let mut uses_around = vec![Vec::new(); statistics.ops.len()];
        for used in &statistics.uses {
            used.uses.iter().map(|each| each.op).chain([used.producer]).for_each(|op| uses_around[op].push(used));
        }
        let mut free_ops = Vec::new();
        for (number, op) in
            statistics.ops.iter().enumerate().filter(|(_, op)| weight_bytes(op) <= MIN_BOUND_WEIGHT * largest_weight)
        {
            let by_data = first_split(op, &data_classes, None);
            if self.routed_rows[number].is_none() && by_data.is_some() && by_data != self.op_splits[number] {
                free_ops.push((number, [self.op_splits[number], by_data]));
            }
        }
        for &(number, splits) in std::iter::repeat_n(&free_ops, RELAXATION_ROUNDS).flatten() {
            let [by_weight, by_data] = splits.map(|split| {
                self.op_splits[number] = split;
                uses_around[number].iter().map(|used| self.probe_traffic(statistics, used)).sum::<f64>()
            });
            self.op_splits[number] = splits[usize::from(by_data <= by_weight)];
        }
    }

    /// The placement of an op's tensors if it has none of the classes.
    fn placement_without_class(&self, statistics: &GraphStatistics, op: &OpKind) -> ClassPlacement {
        let has_activation = op.tensors.iter().any(|&tensor| statistics.tensors[tensor].role == ValueRole::Activation);
        match statistics.result_of(op).role {
            ValueRole::Generated => ClassPlacement::Anywhere,
            _ if op.rule.op.is_matmul() => ClassPlacement::Replicated,
            _ if has_activation => ClassPlacement::OtherActivation,
            _ if self.splits_data => ClassPlacement::OtherParameter,
            _ => ClassPlacement::Anywhere,
        }
    }

    fn adds_partial_sums(&self, statistics: &GraphStatistics, op: usize) -> bool {
        let terms = &statistics.ops[op].summed_terms;
        self.op_splits[op].is_none()
            && !terms.is_empty()
            && terms.iter().all(|&term| self.made(statistics, term) == ClassPlacement::Partial)
    }

    /// The digit of an op by which the tensor that has `maps` is placed.
    fn split_reaching(&self, number: usize, op: &OpKind, maps: &[DimMap]) -> Option<FactorDigit> {
        let split = op.digits[self.op_splits[number]?];
        let has_split = maps.iter().any(|map| map.uses(split.factor));
        Some(self.routed_rows[number].filter(|_| !has_split).map_or(split, |digit| op.digits[digit]))
    }

    pub fn routes_rows(&self) -> bool {
        self.routed_rows.iter().any(Option::is_some)
    }

    /// That of a tensor which has a digit of an op that is split.
    fn placement_by(&self, split: FactorDigit) -> ClassPlacement {
        let class = split.digit.class;
        if self.classes.contains(&class) || self.attention_factor.is_some() {
            ClassPlacement::Split(class)
        } else {
            ClassPlacement::OtherActivation
        }
    }

    fn made(&self, statistics: &GraphStatistics, number: usize) -> ClassPlacement {
        let op = &statistics.ops[number];
        let Some(split) = self.split_reaching(number, op, &op.rule.factors.result) else {
            return match self.placement_without_class(statistics, op) {
                _ if self.adds_partial_sums(statistics, number) => ClassPlacement::Partial,
                // The gradient of a weight that the axis leaves to the solver.
                ClassPlacement::OtherActivation if statistics.result_of(op).role == ValueRole::Parameter => {
                    ClassPlacement::Anywhere
                }
                placement => placement,
            };
        };
        let is_output = matches!(op.rule.op.attention(), Some((_, AttentionResult::Output)));
        match op.rule.factors.factors[split.factor].kind {
            FactorKind::Reduced(_) => ClassPlacement::Partial,
            FactorKind::Combined if is_output => ClassPlacement::Partial,
            _ if statistics.result_of(op).has(split.digit.class) => self.placement_by(split),
            _ => ClassPlacement::Replicated,
        }
    }

    fn wanted(&self, statistics: &GraphStatistics, used: &UseKind, by: &OperandUse) -> ClassPlacement {
        let op = &statistics.ops[by.op];
        let value = statistics.result_of(&statistics.ops[used.producer]);
        let Some(split) = self.split_reaching(by.op, op, &op.rule.factors.operands[by.operand]) else {
            return match self.placement_without_class(statistics, op) {
                _ if self.adds_partial_sums(statistics, by.op) => ClassPlacement::Partial,
                ClassPlacement::OtherActivation if value.role == ValueRole::Parameter => ClassPlacement::Anywhere,
                placement => placement,
            };
        };
        let has_factor = op.rule.factors.operands[by.operand].iter().any(|map| map.uses(split.factor));
        if has_factor && value.has(split.digit.class) { self.placement_by(split) } else { ClassPlacement::Replicated }
    }

    fn placements(&self, statistics: &GraphStatistics, used: &UseKind) -> UsePlacements {
        let producer = &statistics.ops[used.producer];
        // The scalars of an update, such as the terms of a norm, are summed before they are sent.
        let is_scalar_of_update = producer.phase == Phase::Update && producer.rule.result.elements() <= 1;
        let made = if is_scalar_of_update { ClassPlacement::Anywhere } else { self.made(statistics, used.producer) };
        let wanted: Vec<ClassPlacement> = used.uses.iter().map(|by| self.wanted(statistics, used, by)).collect();
        let has_halo =
            used.uses.iter().flat_map(|by| &by.halos).any(|&(class, _)| made == ClassPlacement::Split(class));
        let is_moved = !matches!(made, ClassPlacement::Replicated | ClassPlacement::Anywhere)
            && wanted.iter().any(|&wanted| wanted != made && wanted != ClassPlacement::Anywhere);
        UsePlacements { made, wanted, may_communicate: is_moved || has_halo }
    }

    /// What a device would send of an activation, if those without a class were sharded.
    fn probe_traffic(&self, statistics: &GraphStatistics, used: &UseKind) -> f64 {
        use ClassPlacement::{OtherActivation, Partial, Replicated, Split};
        if statistics.result_of(&statistics.ops[used.producer]).role != ValueRole::Activation {
            return 0.0;
        }
        let made = self.made(statistics, used.producer);
        let mut by_pass = [0.0f64; 2];
        for by in &used.uses {
            let sent = match (made, self.wanted(statistics, used, by)) {
                (Partial, Replicated) => 2.0 * by.bytes as f64,
                (Partial, Split(_) | OtherActivation) | (Split(_) | OtherActivation, Replicated) => by.bytes as f64,
                (Split(class), Split(other)) if class != other => by.bytes as f64 / PROBE_SIZE,
                (Split(class), _) => by.halos.iter().filter(|halo| halo.0 == class).map(|halo| halo.1 as f64).sum(),
                _ => 0.0,
            };
            let pass = &mut by_pass[usize::from(statistics.ops[by.op].phase == Phase::Backward)];
            *pass = pass.max(sent);
        }
        used.count * by_pass.iter().sum::<f64>()
    }

    fn probe_routed_traffic(&self, statistics: &GraphStatistics) -> f64 {
        let routed = statistics.ops.iter().zip(&self.routed_rows).filter(|(_, rows)| rows.is_some());
        let sent_by = |op: &OpKind| op.cost.row_traffic(&whole_extents(&op.rule), 1).charged_bytes() / PROBE_SIZE;
        routed.map(|(op, _)| op.count * sent_by(op)).sum()
    }

    fn tally(&self, statistics: &GraphStatistics, kinds: &ClassKinds) -> WorkTally {
        let with_data = || statistics.ops.iter().zip(&self.op_splits).filter(|(op, _)| !op.digits.is_empty());
        let tallied = with_data().filter_map(|(op, _)| TalliedOps::of(&op.rule.op)).min();
        let mut tally = WorkTally::default();
        for (op, split) in with_data().filter(|(op, _)| TalliedOps::of(&op.rule.op) == tallied) {
            let of_op: Vec<ClassKind> = op.digits.iter().map(|each| kinds.kind(each.digit.class)).collect();
            let work = whole_flops(&op.rule).max(op.rule.result.elements() as f64) * op.count;
            tally.add(work, &of_op, split.map(|digit| of_op[digit]));
        }
        tally
    }
}

fn routed_rows(op: &OpKind, classes: &[ClassId], kinds: &ClassKinds) -> Option<usize> {
    let numbers = op.rule.grouped_factors()?;
    (op.digits[first_split(op, classes, None)?].factor == numbers.groups).then_some(())?;
    let data_classes: Vec<ClassId> = classes.iter().copied().filter(|&class| kinds.kind(class).is_data()).collect();
    let is_of_rows = |&digit: &usize| numbers.rows.contains(&op.digits[digit].factor);
    if data_classes.is_empty() {
        // Between its matmuls, tensor parallelism shards the activations anyway.
        return (0..op.digits.len()).filter(is_of_rows).max_by_key(|&digit| op.digits[digit].digit.size);
    }
    first_split(op, &data_classes, None).filter(is_of_rows)
}

/// The digit that an op splits under these classes. Of two factors with one class, attention splits its queries, and any
/// other op the one that leaves no partial result.
fn first_split(op: &OpKind, classes: &[ClassId], attention_factor: Option<usize>) -> Option<usize> {
    let factors = &op.rule.factors.factors;
    let is_attention = op.rule.op.attention().is_some();
    if let Some(factor) = attention_factor.filter(|_| is_attention)
        && let Some(digit) = op.digits.iter().position(|each| each.factor == factor)
    {
        return Some(digit);
    }
    classes.iter().find_map(|&class| {
        let of_class = op.digits.iter().enumerate().filter(|(_, each)| each.digit.class == class);
        let splittable = of_class.filter(|(_, each)| factors[each.factor].kind != FactorKind::Whole);
        let best =
            splittable.min_by_key(|(_, each)| !is_attention && factors[each.factor].kind != FactorKind::Parallel);
        best.map(|(digit, _)| digit)
    })
}
