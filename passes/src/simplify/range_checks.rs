//! Makes an entry's range checks as cheap as they can be: see [`tg_ir::check`].
//!
//! | The checked value is | The check |
//! | --- | --- |
//! | In range whatever the inputs, as the result of `argmax` is | Is dropped |
//! | An input, or a small stored tensor | Is made on the host before the call |
//! | Small | Fetches it |
//! | Large | Fetches a few **witnesses**, each of which is an offending element if its slice of the value has one |

use super::builder::SimplifyingBuilder;
use super::dead_code::eliminate_dead_code;
use crate::intervals::value_intervals;
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::check::{CheckedTensor, Interval, RangeCheck, RangeRule};
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, Scalar, TensorType};

/// The host fetches no more elements than this for one check.
const MAX_FETCHED_ELEMENTS: u64 = 4096;

pub fn simplify_range_checks(mut entry: Entry) -> Entry {
    if entry.checks.is_empty() {
        return entry;
    }
    let known_intervals = value_intervals(&entry.graph);
    let mut seen = FxHashSet::default();
    for RangeCheck { mut tensor, rule } in std::mem::take(&mut entry.checks) {
        if let CheckedTensor::Computed(value) = tensor {
            let is_empty = entry.graph[value].ty.elements() == 0;
            if is_empty || known_intervals[value.index()].is_some_and(|interval| rule.allows(interval)) {
                tracing::debug!(line = rule.origin.line, "range check dropped: it holds whatever the inputs");
                continue;
            }
            tensor = earliest_with_same_elements(&entry.graph, value);
        }
        // Of equal checks the first fails first.
        if seen.insert((tensor, rule.allowed.clone())) {
            entry.checks.push(RangeCheck { tensor, rule });
        } else {
            tracing::debug!(line = rule.origin.line, "range check dropped: an earlier one is the same");
        }
    }
    eliminate_dead_code(&check_large_values_by_witnesses(entry))
}

/// The earliest tensor that has the same set of elements as `value`.
fn earliest_with_same_elements(graph: &Graph, value: ValueId) -> CheckedTensor<ValueId> {
    let node = &graph[value];
    let keeps_elements = match node.op {
        Op::Input(number) => return CheckedTensor::Input(number),
        Op::Read(storage) if node.ty.elements() <= MAX_FETCHED_ELEMENTS => return CheckedTensor::Stored(storage),
        Op::Reshape | Op::Transpose(_) | Op::Pin(_) | Op::Map(Elementwise::Broadcast) => true,
        Op::Map(Elementwise::Cast) => {
            let from = graph[node.operands[0]].ty.dtype;
            from.is_integer() && Interval::of_type(node.ty.dtype).includes(Interval::of_type(from))
        }
        _ => false,
    };
    if keeps_elements { earliest_with_same_elements(graph, node.operands[0]) } else { CheckedTensor::Computed(value) }
}

/// Puts the witnesses of each large value right after it, so that the check keeps nothing alive.
fn check_large_values_by_witnesses(entry: Entry) -> Entry {
    let mut checks_of_large_values: FxHashMap<ValueId, Vec<usize>> = FxHashMap::default();
    for (number, check) in entry.checks.iter().enumerate() {
        if let Some(&value) = check.computed()
            && entry.graph[value].ty.elements() > MAX_FETCHED_ELEMENTS
        {
            tracing::debug!(line = check.rule.origin.line, "range check fetches witnesses: its value is too large");
            checks_of_large_values.entry(value).or_default().push(number);
        }
    }
    if checks_of_large_values.is_empty() {
        return entry;
    }

    let mut builder = SimplifyingBuilder::<Op>::default();
    let mut new_values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    let mut witnesses_of_checks = vec![None; entry.checks.len()];
    for (old_value, node) in entry.graph.nodes() {
        builder.origin = node.origin;
        builder.phase = node.phase;
        let operands: Vec<ValueId> = node.operands.iter().map(|operand| new_values[operand.index()]).collect();
        let value = builder.push(node.op.clone(), &operands, node.ty.clone());
        if let Some(name) = &node.name {
            builder.graph.name(value, name.clone());
        }
        new_values.push(value);
        for &number in checks_of_large_values.get(&old_value).into_iter().flatten() {
            witnesses_of_checks[number] = Some(build_witnesses(&mut builder, value, &entry.checks[number].rule));
        }
    }

    let mut entry = entry.with_graph(builder.graph, |value| new_values[value.index()]);
    for (check, witnesses) in entry.checks.iter_mut().zip(witnesses_of_checks) {
        if let Some(witnesses) = witnesses {
            check.tensor = CheckedTensor::Computed(witnesses);
        }
    }
    entry
}

fn build_witnesses(builder: &mut SimplifyingBuilder<Op>, value: ValueId, rule: &RangeRule) -> ValueId {
    let value = builder.cast(value, DType::I64);
    builder.origin = rule.origin;
    let is_allowed = build_is_allowed(builder, value, &rule.allowed);

    // Integers wrap, so a shift can make one allowed value the least of all. With that in the place of every allowed
    // element, a maximum finds an offender if there is one, be it too large or too small.
    let allowed_value = rule.allowed.first().map_or(i64::MIN, |interval| interval.least);
    let shift = builder.constant(Scalar::Int(i64::MIN.wrapping_sub(allowed_value)), DType::I64);
    let least = builder.constant(Scalar::Int(i64::MIN), DType::I64);
    let shifted = builder.map(Elementwise::Add, &[value, shift]);
    let offenders = builder.map(Elementwise::Select, &[is_allowed, least, shifted]);

    // The first dimension is usually the batch, across which a maximum would need a collective.
    let mut shape = builder.ty(value).shape.clone();
    let first_reduced = if shape[0] <= MAX_FETCHED_ELEMENTS { 1 } else { 0 };
    shape[first_reduced..].fill(1);
    let maximum = Op::Reduce { reduction: Reduction::Max, axes: (first_reduced..shape.len()).collect() };
    let shifted_witnesses = builder.add(maximum, &[offenders], TensorType::new(DType::I64, shape));
    builder.map(Elementwise::Sub, &[shifted_witnesses, shift])
}

/// Whether each element of an i64 `value` is in one of the intervals.
fn build_is_allowed(builder: &mut SimplifyingBuilder<Op>, value: ValueId, allowed: &[Interval]) -> ValueId {
    let mut is_allowed = builder.constant(Scalar::Int(0), DType::Bool);
    for interval in allowed {
        let least = builder.constant(Scalar::Int(interval.least), DType::I64);
        let greatest = builder.constant(Scalar::Int(interval.greatest), DType::I64);
        let is_at_least = builder.map(Elementwise::Le, &[least, value]);
        let is_at_most = builder.map(Elementwise::Le, &[value, greatest]);
        let is_inside = builder.map(Elementwise::And, &[is_at_least, is_at_most]);
        is_allowed = builder.map(Elementwise::Or, &[is_allowed, is_inside]);
    }
    is_allowed
}
