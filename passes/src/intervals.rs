//! Interval analysis, or value range analysis: bounds on the integers of a graph that hold whatever its inputs are.
//!
//! The bounds are sound, since range checks are dropped on their word. An op without a rule here gets the range of its
//! type.

use tg_ir::check::Interval;
use tg_ir::graph::{Graph, Node};
use tg_ir::op::{Elementwise, Op, Reduction};

/// For each value of integers or bools, an interval that has all its elements. A value of floats has none.
pub fn value_intervals(graph: &Graph) -> Vec<Option<Interval>> {
    let mut intervals: Vec<Option<Interval>> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        if node.ty.dtype.is_float() {
            intervals.push(None);
            continue;
        }
        let operands: Vec<Option<Interval>> = node.operands.iter().map(|operand| intervals[operand.index()]).collect();
        let type_range = Interval::of_type(node.ty.dtype);
        // Integers wrap, so a bound that leaves the type says nothing.
        let interval = interval_of_op(graph, node, &operands).filter(|&interval| type_range.includes(interval));
        intervals.push(Some(interval.unwrap_or(type_range)));
    }
    intervals
}

/// The interval of a node's result in exact arithmetic, if one is known and fits in i64.
fn interval_of_op(graph: &Graph, node: &Node, operands: &[Option<Interval>]) -> Option<Interval> {
    let operand_type = |number: usize| &graph[node.operands[number]].ty;
    match &node.op {
        Op::Constant(value) => Some(point(value.as_i64())),
        Op::Iota => Some(indices_below(node.ty.elements())),
        Op::TopK { axis } | Op::ArgSort { axis } => Some(indices_below(operand_type(0).shape[*axis])),
        Op::Pad { value, .. } => Some(operands[0]?.hull(point(value.as_i64()))),
        // An index that is out of range gives zero.
        Op::Gather(_) => Some(operands[0]?.hull(point(0))),
        Op::Concat { .. } => {
            let mut hull = (*operands.first()?)?;
            for &operand in &operands[1..] {
                hull = hull.hull(operand?);
            }
            Some(hull)
        }
        Op::Scan { axis } => multiply(operands[0]?, Interval::new(1, node.ty.shape[*axis] as i64)),
        Op::Reduce { reduction: Reduction::Sum, axes } => {
            let terms: u64 = axes.iter().map(|&axis| operand_type(0).shape[axis]).product();
            multiply(operands[0]?, point(terms as i64))
        }
        // Of no elements, these give their identity.
        Op::Reduce { reduction: Reduction::Max | Reduction::Min, .. } if operand_type(0).elements() > 0 => operands[0],
        op if op.is_view() || op.is_alias() => operands[0],
        Op::Map(function) => interval_of_elementwise(*function, operands),
        _ => None,
    }
}

fn interval_of_elementwise(function: Elementwise, operands: &[Option<Interval>]) -> Option<Interval> {
    match (function, operands) {
        (Elementwise::Select, &[_, Some(if_true), Some(if_false)]) => Some(if_true.hull(if_false)),
        (Elementwise::Index, &[Some(_), Some(_), Some(last)]) => Some(Interval::new(0, last.greatest.max(0))),
        (_, &[Some(a)]) => interval_of_unary(function, a),
        (_, &[Some(a), Some(b)]) => interval_of_binary(function, a, b),
        _ => None,
    }
}

fn interval_of_unary(function: Elementwise, a: Interval) -> Option<Interval> {
    match function {
        Elementwise::Cast => Some(a),
        Elementwise::Neg => Some(Interval::new(a.greatest.checked_neg()?, a.least.checked_neg()?)),
        Elementwise::Abs => Some(Interval::new(0, a.least.checked_abs()?.max(a.greatest))),
        _ => None,
    }
}

fn interval_of_binary(function: Elementwise, a: Interval, b: Interval) -> Option<Interval> {
    use Elementwise::{Add, FloorDiv, Max, Min, Mod, Mul, Sub};
    match function {
        Add => Some(Interval::new(a.least.checked_add(b.least)?, a.greatest.checked_add(b.greatest)?)),
        Sub => Some(Interval::new(a.least.checked_sub(b.greatest)?, a.greatest.checked_sub(b.least)?)),
        Mul => multiply(a, b),
        Min => Some(Interval::new(a.least.min(b.least), a.greatest.min(b.greatest))),
        Max => Some(Interval::new(a.least.max(b.least), a.greatest.max(b.greatest))),
        Mod if b.least > 0 => Some(Interval::new(0, b.greatest - 1)),
        // The least divisor gives the quotients furthest from zero, and a large one may give zero itself.
        FloorDiv if b.least > 0 => {
            Some(Interval::new(a.least.min(0).div_euclid(b.least), a.greatest.max(0).div_euclid(b.least)))
        }
        _ => None,
    }
}

fn multiply(a: Interval, b: Interval) -> Option<Interval> {
    let corners = [
        a.least.checked_mul(b.least)?,
        a.least.checked_mul(b.greatest)?,
        a.greatest.checked_mul(b.least)?,
        a.greatest.checked_mul(b.greatest)?,
    ];
    Some(Interval::new(corners.into_iter().min()?, corners.into_iter().max()?))
}

fn point(value: i64) -> Interval {
    Interval::new(value, value)
}

/// The indices into a dimension of this size. For an empty one it is zero alone.
pub fn indices_below(size: u64) -> Interval {
    Interval::new(0, size.saturating_sub(1) as i64)
}
