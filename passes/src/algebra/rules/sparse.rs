//! An update that is zero outside a few rows touches only those rows.
//!
//! | Spelling | Becomes |
//! | --- | --- |
//! | `a - s * scatter_add(0, i, u)`, as in SGD on a table | `scatter_add(a, i, -s * u)` |
//! | `a + one_hot(i) * u` | `scatter_add(a, i, u)` |
//! | `a + pad(u)` | `scatter_add(a, start + iota, u)` |
//! | `where(iota == i, u, a)`, as in a write to a cache | A scatter that replaces |

use super::indicators::{Indicated, Indicator, IndicatorKind, as_indicator, find_indicator, sum_of_product};
use crate::algebra::labels::{Label, Labelled};
use crate::algebra::rewriter::{Definition, Rewriter};
use crate::algebra::terms::Term;
use Elementwise::{Add, Cast, Div, Mul, Neg, Select, Sub};
use egg::Id;
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::{DType, Scalar, TensorType};

/// An update is followed through at most this many elementwise ops.
const MAX_DEPTH: usize = 6;
/// Rows that are known when compiling are few if they are at most one in so many.
const MIN_SPARSITY: u64 = 4;

/// A tensor that is the sum of `values`, each at the `positions` that `index` gives it.
struct SparseTerm {
    positions: Vec<Label>,
    index: Labelled,
    values: Labelled,
}

pub fn update_sparsely(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    // A fused elementwise op costs little where its operand is being computed anyway.
    let is_stored =
        |side: &usize| rewriter.is_defined_by(term.operands[*side], |op| matches!(op, Op::Read(_) | Op::Input(_)));
    let bases: &[usize] = match term.op {
        Op::Map(Select) => &[2],
        Op::Map(Sub) => &[0],
        _ => &[0, 1],
    };
    let bases: Vec<usize> = bases.iter().copied().filter(is_stored).collect();
    let mut equal = Vec::new();
    for side in bases {
        equal.extend(rewriter.attempt(|rewriter| {
            let root = rewriter.define_root(class, term)?;
            rewriter.labels.has_all(&root.operands[side].labels, &root.result.labels).then_some(())?;
            let updated =
                if term.op == Op::Map(Select) { replaced(rewriter, &root) } else { added(rewriter, &root, side) };
            rewriter.finish(&updated?, &root.result)
        }));
    }
    equal
}

fn replaced(rewriter: &mut Rewriter<'_>, root: &Definition) -> Option<Labelled> {
    let [condition, new, old] = &root.operands[..] else { return None };
    let Indicator { positions, kind: IndicatorKind::OneHot { index } } = as_indicator(rewriter, condition)? else {
        return None;
    };
    (!rewriter.labels.has_any(&new.labels, &positions)).then_some(())?;
    rewriter.scatter(old, &positions, &index, new, false)
}

fn added(rewriter: &mut Rewriter<'_>, root: &Definition, base_side: usize) -> Option<Labelled> {
    let mut total = root.operands[base_side].clone();
    let dtype = rewriter.dtype(&total);
    for SparseTerm { positions, index, mut values } in sparse_terms(rewriter, &root.operands[1 - base_side], MAX_DEPTH)?
    {
        // Updates of one row would each be rounded to 16 bits with it, and small ones lost, where their sum would not be.
        let may_repeat = !rewriter.labels.has_all(&root.result.labels, &index.labels);
        (!may_repeat || dtype.widened() == dtype).then_some(())?;
        if root.op == Op::Map(Sub) {
            values = rewriter.map(Neg, &[&values])?;
        }
        total = rewriter.scatter(&total, &positions, &index, &values, true)?;
    }
    Some(total)
}

/// The terms of which a tensor is the sum, if all are sparse.
fn sparse_terms(rewriter: &mut Rewriter<'_>, tensor: &Labelled, depth: usize) -> Option<Vec<SparseTerm>> {
    if rewriter.is_filled_with(tensor.class, 0.0) {
        return Some(Vec::new());
    }
    let depth = depth.checked_sub(1)?;
    let keeps_zeros = |op: &Op| {
        matches!(op, Op::Scatter { add: true, .. } | Op::Pad { .. } | Op::Map(Cast | Neg | Add | Sub | Mul | Div))
    };
    let definitions = rewriter.definitions(tensor, keeps_zeros);
    let found = definitions.iter().find_map(|definition| terms_of_definition(rewriter, definition, depth));
    found.or_else(|| Some(vec![one_hot_term(rewriter, tensor)?]))
}

fn terms_of_definition(rewriter: &mut Rewriter<'_>, definition: &Definition, depth: usize) -> Option<Vec<SparseTerm>> {
    let operands = &definition.operands;
    let dtype = rewriter.dtype(&definition.result);
    match definition.op {
        Op::Scatter { .. } => {
            let [base, index, values] = &operands[..] else { return None };
            let mut terms = sparse_terms(rewriter, base, depth)?;
            let positions = rewriter.labels.without(&base.labels, &values.labels);
            terms.push(SparseTerm { positions, index: index.clone(), values: values.clone() });
            Some(terms)
        }
        Op::Pad { .. } => Some(vec![padded_term(rewriter, &definition.result)?]),
        Op::Map(Cast) if rewriter.dtype(&operands[0]).widened() == dtype => {
            let terms = sparse_terms(rewriter, &operands[0], depth)?;
            with_values(terms, |term| rewriter.cast(&term.values, dtype))
        }
        Op::Map(Neg) => {
            let terms = sparse_terms(rewriter, &operands[0], depth)?;
            with_values(terms, |term| rewriter.map(Neg, &[&term.values]))
        }
        Op::Map(function @ (Add | Sub)) => {
            let mut terms = sparse_terms(rewriter, &operands[0], depth)?;
            let others = sparse_terms(rewriter, &operands[1], depth)?;
            let signed = |term: &SparseTerm| match function {
                Sub => rewriter.map(Neg, &[&term.values]),
                _ => Some(term.values.clone()),
            };
            terms.extend(with_values(others, signed)?);
            Some(terms)
        }
        Op::Map(function @ (Mul | Div)) => (0..if function == Mul { 2 } else { 1 }).find_map(|side| {
            let terms = sparse_terms(rewriter, &operands[side], depth)?;
            with_values(terms, |term| scaled(rewriter, term, function, &operands[1 - side]))
        }),
        _ => None,
    }
}

fn with_values(
    mut terms: Vec<SparseTerm>,
    mut new_values: impl FnMut(&SparseTerm) -> Option<Labelled>,
) -> Option<Vec<SparseTerm>> {
    for term in &mut terms {
        term.values = new_values(term)?;
    }
    Some(terms)
}

/// A scale that differs from row to row is looked up too.
fn scaled(rewriter: &mut Rewriter<'_>, term: &SparseTerm, function: Elementwise, scale: &Labelled) -> Option<Labelled> {
    let mut scale = scale.clone();
    if rewriter.labels.has_any(&scale.labels, &term.positions) {
        scale = rewriter.gather(&scale, &term.positions, &term.index)?;
    }
    rewriter.map(function, &[&term.values, &scale])
}

fn one_hot_term(rewriter: &mut Rewriter<'_>, tensor: &Labelled) -> Option<SparseTerm> {
    let Indicated { indicator: Indicator { positions, kind }, factors } = find_indicator(rewriter, tensor)?;
    let IndicatorKind::OneHot { index } = kind else { return None };
    factors.iter().all(|factor| !rewriter.labels.has_any(&factor.labels, &positions)).then_some(())?;
    let values = sum_of_product(rewriter, &factors, &tensor.labels, rewriter.dtype(tensor))?;
    Some(SparseTerm { positions, index, values })
}

/// Reads a tensor that is padded with zeros along one dimension.
fn padded_term(rewriter: &mut Rewriter<'_>, tensor: &Labelled) -> Option<SparseTerm> {
    let pad = rewriter.terms[tensor.class].iter().find(|term| matches!(term.op, Op::Pad { .. }))?.clone();
    let Op::Pad { before, value } = &pad.op else { return None };
    let inner = rewriter.ty(pad.operands[0]).shape.clone();
    let padded: Vec<usize> = (0..inner.len()).filter(|&dim| inner[dim] != pad.ty.shape[dim]).collect();
    let [dim] = padded[..] else { return None };
    (value.as_f64() == 0.0 && inner[dim] * MIN_SPARSITY <= pad.ty.shape[dim]).then_some(())?;

    let mut dims = rewriter.labels.dims(&tensor.labels, &pad.ty.shape)?;
    let offsets = rewriter.labels.fresh(inner[dim]);
    let positions = std::mem::replace(&mut dims[dim], offsets.clone());
    let iota =
        Labelled { class: rewriter.add(Op::Iota, &[], TensorType::new(DType::I64, [inner[dim]]))?, labels: offsets };
    let start = rewriter.constant(Scalar::Int(before[dim] as i64), DType::I64)?;
    let index = rewriter.map(Add, &[&iota, &start])?;
    Some(SparseTerm { positions, index, values: Labelled { class: pad.operands[0], labels: dims.concat() } })
}
