//! Makes an entry's range checks as cheap as they can be: see [`tg_ir::check`].
//!
//! | The checked value is | The check |
//! | --- | --- |
//! | In range whatever the inputs, as the result of `argmax` is | Is dropped |
//! | An input, or a small stored tensor | Is made on the host before the call |
//! | Small | Fetches it |
//! | Large | Fetches a few **witnesses**, each of which is an offending element if its part of the value has one |

use super::{Builder, prune};
use crate::intervals::intervals;
use rustc_hash::{FxHashMap, FxHashSet};
use tg_ir::check::{CheckedTensor, Interval, RangeCheck, RangeRule};
use tg_ir::graph::Graph;
use tg_ir::ids::ValueId;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, Scalar, TensorType};

/// The host fetches no more elements than this for one check.
const MOST_FETCHED: u64 = 4096;

pub fn cheapen(mut entry: Entry) -> Entry {
    if entry.checks.is_empty() {
        return entry;
    }
    let known = intervals(&entry.graph);
    let mut seen = FxHashSet::default();
    for RangeCheck { mut tensor, rule } in std::mem::take(&mut entry.checks) {
        if let CheckedTensor::Computed(value) = tensor {
            let is_empty = entry.graph[value].ty.elements() == 0;
            if is_empty || known[value.index()].is_some_and(|interval| rule.allows(interval)) {
                continue;
            }
            tensor = source(&entry.graph, value);
        }
        // Of equal checks the first fails first.
        if seen.insert((tensor, rule.allowed.clone())) {
            entry.checks.push(RangeCheck { tensor, rule });
        }
    }
    prune(&with_witnesses(&entry))
}

/// The earliest tensor that has the same set of elements as `value`.
fn source(graph: &Graph, value: ValueId) -> CheckedTensor<ValueId> {
    let node = &graph[value];
    let keeps_elements = match node.op {
        Op::Input(number) => return CheckedTensor::Input(number),
        Op::Read(storage) if node.ty.elements() <= MOST_FETCHED => return CheckedTensor::Stored(storage),
        Op::Reshape | Op::Transpose(_) | Op::Pin(_) | Op::Map(Elementwise::Broadcast) => true,
        Op::Map(Elementwise::Cast) => {
            let from = graph[node.operands[0]].ty.dtype;
            from.is_integer() && Interval::of_type(node.ty.dtype).includes(Interval::of_type(from))
        }
        _ => false,
    };
    if keeps_elements { source(graph, node.operands[0]) } else { CheckedTensor::Computed(value) }
}

/// Puts the witnesses of each large value right after it, so that the check keeps nothing alive.
fn with_witnesses(entry: &Entry) -> Entry {
    let mut wanted: FxHashMap<ValueId, Vec<usize>> = FxHashMap::default();
    for (number, check) in entry.checks.iter().enumerate() {
        if let Some(&value) = check.computed().filter(|&&value| entry.graph[value].ty.elements() > MOST_FETCHED) {
            wanted.entry(value).or_default().push(number);
        }
    }
    if wanted.is_empty() {
        return entry.clone();
    }
    let mut builder = Builder::<Op>::default();
    let mut values: Vec<ValueId> = Vec::with_capacity(entry.graph.len());
    let mut witnessed = Vec::new();
    for (old, node) in entry.graph.nodes() {
        builder.origin = node.origin;
        builder.phase = node.phase;
        let operands: Vec<ValueId> = node.operands.iter().map(|operand| values[operand.index()]).collect();
        let value = builder.push(node.op.clone(), &operands, node.ty.clone());
        if let Some(name) = &node.name {
            builder.graph.name(value, name.clone());
        }
        values.push(value);
        for &number in wanted.get(&old).into_iter().flatten() {
            witnessed.push((number, witnesses(&mut builder, value, &entry.checks[number].rule)));
        }
    }
    let mut entry = entry.with_graph(builder.graph, |value| values[value.index()]);
    for (number, witnesses) in witnessed {
        entry.checks[number].tensor = CheckedTensor::Computed(witnesses);
    }
    entry
}

fn witnesses(builder: &mut Builder<Op>, value: ValueId, rule: &RangeRule) -> ValueId {
    use Elementwise::{Add, And, Le, Or, Select, Sub};
    let value = builder.cast(value, DType::I64);
    builder.origin = rule.origin;
    let mut is_allowed = builder.constant(Scalar::Int(0), DType::Bool);
    for interval in &rule.allowed {
        let least = builder.constant(Scalar::Int(interval.least), DType::I64);
        let greatest = builder.constant(Scalar::Int(interval.greatest), DType::I64);
        let bounds = [builder.map(Le, &[least, value]), builder.map(Le, &[value, greatest])];
        let is_inside = builder.map(And, &bounds);
        is_allowed = builder.map(Or, &[is_allowed, is_inside]);
    }
    // Integers wrap, so a shift can make one allowed value the least of all. With that in the place of every allowed element,
    // a maximum finds an offender if there is one, be it too large or too small.
    let innocent = rule.allowed.first().map_or(i64::MIN, |interval| interval.least);
    let shift = builder.constant(Scalar::Int(i64::MIN.wrapping_sub(innocent)), DType::I64);
    let least = builder.constant(Scalar::Int(i64::MIN), DType::I64);
    let shifted = builder.map(Add, &[value, shift]);
    let suspects = builder.map(Select, &[is_allowed, least, shifted]);

    // The first dimension is usually the batch, across which a maximum would need a collective.
    let mut shape = builder.ty(value).shape.clone();
    let kept = usize::from(shape[0] <= MOST_FETCHED);
    shape[kept..].fill(1);
    let maximum = Op::Reduce { reduction: Reduction::Max, axes: (kept..shape.len()).collect() };
    let worst = builder.add(maximum, &[suspects], TensorType::new(DType::I64, shape));
    builder.map(Sub, &[worst, shift])
}
