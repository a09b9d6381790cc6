//! Interval analysis: bounds on the integers of a graph that hold whatever its inputs are.

use tg_ir::check::Interval;
use tg_ir::graph::{Graph, Node};
use tg_ir::op::{Elementwise, Op, Reduction};

/// For each value of integers or bools, an interval that has all its elements.
pub fn intervals(graph: &Graph) -> Vec<Option<Interval>> {
    let mut all: Vec<Option<Interval>> = Vec::with_capacity(graph.len());
    for (_, node) in graph.nodes() {
        let operands: Vec<Option<Interval>> = node.operands.iter().map(|operand| all[operand.index()]).collect();
        let interval = (!node.ty.dtype.is_float()).then(|| {
            // Integers wrap, so a bound that leaves the type says nothing.
            let whole = Interval::of_type(node.ty.dtype);
            bound(graph, node, &operands).filter(|&own| whole.includes(own)).unwrap_or(whole)
        });
        all.push(interval);
    }
    all
}

fn bound(graph: &Graph, node: &Node, operands: &[Option<Interval>]) -> Option<Interval> {
    let point = |value: i64| Interval::new(value, value);
    let first_type = || &graph[node.operands[0]].ty;
    match &node.op {
        Op::Constant(value) => Some(point(value.as_i64())),
        Op::Iota => Some(Interval::new(0, node.ty.elements().saturating_sub(1) as i64)),
        Op::TopK { axis } => Some(Interval::new(0, first_type().shape[*axis].saturating_sub(1) as i64)),
        Op::Pad { value, .. } => Some(operands[0]?.hull(point(value.as_i64()))),
        Op::Gather(_) => Some(operands[0]?.hull(point(0))),
        Op::Concat { .. } => operands.iter().copied().reduce(|a, b| Some(a?.hull(b?)))?,
        Op::Scan { axis } => product(operands[0]?, Interval::new(1, node.ty.shape[*axis] as i64)),
        Op::Reduce { reduction: Reduction::Sum, axes } => {
            let terms: u64 = axes.iter().map(|&axis| first_type().shape[axis]).product();
            product(operands[0]?, point(terms as i64))
        }
        Op::Reduce { reduction: Reduction::Max | Reduction::Min, .. } if first_type().elements() > 0 => operands[0],
        op if op.is_view() || op.is_alias() => operands[0],
        Op::Map(function) => of_function(*function, operands),
        _ => None,
    }
}

fn of_function(function: Elementwise, operands: &[Option<Interval>]) -> Option<Interval> {
    use Elementwise::*;
    let a = operands[0]?;
    let b = operands[operands.len().min(2) - 1]?;
    Some(match function {
        Cast => a,
        Neg => Interval::new(a.greatest.checked_neg()?, a.least.checked_neg()?),
        Abs => Interval::new(0, a.least.checked_abs()?.max(a.greatest)),
        Add => Interval::new(a.least.checked_add(b.least)?, a.greatest.checked_add(b.greatest)?),
        Sub => Interval::new(a.least.checked_sub(b.greatest)?, a.greatest.checked_sub(b.least)?),
        Mul => product(a, b)?,
        Min => Interval::new(a.least.min(b.least), a.greatest.min(b.greatest)),
        Max => Interval::new(a.least.max(b.least), a.greatest.max(b.greatest)),
        Mod if b.least > 0 => Interval::new(0, b.greatest - 1),
        FloorDiv if b.least > 0 => {
            Interval::new(a.least.min(0).div_euclid(b.least), a.greatest.max(0).div_euclid(b.least))
        }
        Select => b.hull(operands[2]?),
        Index => Interval::new(0, operands[2]?.greatest.max(0)),
        _ => return None,
    })
}

fn product(a: Interval, b: Interval) -> Option<Interval> {
    let corners = [
        a.least.checked_mul(b.least)?,
        a.least.checked_mul(b.greatest)?,
        a.greatest.checked_mul(b.least)?,
        a.greatest.checked_mul(b.greatest)?,
    ];
    Some(Interval::new(corners.into_iter().min()?, corners.into_iter().max()?))
}
