//! Sums of products in which one factor is an **indicator**: 1 at some positions of a label, and 0 at the others.
//!
//! | Indicator | If its label is summed | If it is kept |
//! | --- | --- | --- |
//! | One-hot, `iota == index` | A lookup | A scatter |
//! | Range, such as `iota < 5` | A slice | A slice, padded again |

use crate::algebra::labels::{Label, Labelled};
use crate::algebra::rewriter::{Definition, Rewriter};
use crate::algebra::terms::Term;
use Elementwise::{And, Cast, Eq, Le, Lt, Mul, Select};
use egg::Id;
use std::ops::Range;
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::{DType, Scalar};

/// An indicator is looked for through at most this many products and casts.
const MAX_DEPTH: usize = 4;

pub struct Indicator {
    /// The labels of the iota, which together count its positions.
    pub positions: Vec<Label>,
    pub kind: IndicatorKind,
}

pub enum IndicatorKind {
    OneHot { index: Labelled },
    Range(Range<u64>),
}

/// A tensor, as an indicator times the product of some others.
pub struct Indicated {
    pub indicator: Indicator,
    pub factors: Vec<Labelled>,
}

pub fn remove_indicator(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    let mut equal = Vec::new();
    for side in 0..term.operands.len() {
        if rewriter.is_defined_by(term.operands[side], may_hold_indicator) {
            equal.extend(rewriter.attempt(|rewriter| without_indicator(rewriter, class, term, side)));
        }
    }
    equal
}

fn may_hold_indicator(op: &Op) -> bool {
    matches!(op, Op::Map(Cast | Select | Mul))
}

fn without_indicator(rewriter: &mut Rewriter<'_>, class: Id, term: &Term, side: usize) -> Option<Id> {
    let root = rewriter.define_root(class, term)?;
    let Indicated { indicator, mut factors } = find_indicator(rewriter, &root.operands[side])?;
    let others = root.operands.iter().enumerate().filter(|&(other, _)| other != side);
    factors.extend(others.map(|(_, operand)| operand.clone()));

    // A label that no factor has only counts the terms, which is not worth a rule.
    let labels = &rewriter.labels;
    let Indicator { positions, kind } = indicator;
    let mut known = labels.union(&root.result.labels, &positions);
    if let IndicatorKind::OneHot { index } = &kind {
        known = labels.union(&known, &index.labels);
    }
    known = factors.iter().fold(known, |known, factor| labels.union(&known, &factor.labels));
    labels.has_all(&known, &root.operands[side].labels).then_some(())?;

    let is_summed = !labels.has_any(&root.result.labels, &positions);
    let is_in_factors = factors.iter().any(|factor| labels.has_any(&factor.labels, &positions));
    (is_summed || labels.has_all(&root.result.labels, &positions)).then_some(())?;
    let total = match kind {
        IndicatorKind::OneHot { index } if is_summed && is_in_factors => {
            let factors =
                pick(rewriter, factors, &positions, |rewriter, each| rewriter.gather(each, &positions, &index))?;
            sum_of_product(rewriter, &factors, &root.result.labels, term.ty.dtype)?
        }
        IndicatorKind::OneHot { index } if !is_summed && !is_in_factors => {
            scattered(rewriter, &root, &factors, &positions, &index)?
        }
        IndicatorKind::Range(range) if is_in_factors => {
            let offsets = rewriter.labels.fresh(range.end - range.start);
            let slice =
                |rewriter: &mut Rewriter<'_>, each: &Labelled| rewriter.slice(each, &positions, range.start, &offsets);
            let factors = pick(rewriter, factors, &positions, slice)?;
            let mut kept = rewriter.labels.leaves(&root.result.labels);
            if !is_summed {
                let first = kept.iter().position(|&label| rewriter.labels.has_any(&positions, &[label]))?;
                kept.splice(first..first, offsets.iter().copied());
            }
            let total = sum_of_product(rewriter, &factors, &kept, term.ty.dtype)?;
            if is_summed { total } else { rewriter.pad(&total, &positions, range.start, &offsets)? }
        }
        _ => return None,
    };
    rewriter.finish(&total, &root.result)
}

/// Applies `select` to those factors that have `positions`.
fn pick(
    rewriter: &mut Rewriter<'_>,
    mut factors: Vec<Labelled>,
    positions: &[Label],
    select: impl Fn(&mut Rewriter<'_>, &Labelled) -> Option<Labelled>,
) -> Option<Vec<Labelled>> {
    for factor in &mut factors {
        if rewriter.labels.has_any(&factor.labels, positions) {
            *factor = select(rewriter, factor)?;
        }
    }
    Some(factors)
}

/// A sum of many terms in one place is made in the widened type, as a contraction's is.
fn scattered(
    rewriter: &mut Rewriter<'_>,
    root: &Definition,
    factors: &[Labelled],
    positions: &[Label],
    index: &Labelled,
) -> Option<Labelled> {
    let dtype = rewriter.dtype(&root.result).widened();
    let kept = rewriter.labels.union(&index.labels, &rewriter.labels.without(&root.result.labels, positions));
    let updates = sum_of_product(rewriter, factors, &kept, dtype)?;
    let zero = rewriter.constant(Scalar::Int(0), dtype)?;
    let zeros = rewriter.broadcast(&zero, &root.result.labels)?;
    rewriter.scatter(&zeros, positions, index, &updates, true)
}

/// The product of `factors`, summed over all labels but the `kept` ones.
pub fn sum_of_product(
    rewriter: &mut Rewriter<'_>,
    factors: &[Labelled],
    kept: &[Label],
    dtype: DType,
) -> Option<Labelled> {
    let Some((last, earlier)) = factors.split_last() else { return rewriter.constant(Scalar::Int(1), dtype) };
    let Some((first, between)) = earlier.split_first() else { return rewriter.sum(last, kept, dtype) };
    let mut product = first.clone();
    for factor in between {
        product = rewriter.map(Mul, &[&product, factor])?;
    }
    rewriter.contract([&product, last], kept, dtype)
}

/// Its factors have the type of `tensor`.
pub fn find_indicator(rewriter: &mut Rewriter<'_>, tensor: &Labelled) -> Option<Indicated> {
    find_within(rewriter, tensor, MAX_DEPTH)
}

fn find_within(rewriter: &mut Rewriter<'_>, tensor: &Labelled, depth: usize) -> Option<Indicated> {
    if rewriter.dtype(tensor) == DType::Bool {
        return Some(Indicated { indicator: as_indicator(rewriter, tensor)?, factors: Vec::new() });
    }
    let depth = depth.checked_sub(1)?;
    let definitions = rewriter.definitions(tensor, may_hold_indicator);
    definitions.into_iter().find_map(|Definition { op, operands, .. }| match op {
        Op::Map(Cast) => find_within(rewriter, &operands[0], depth).filter(|found| found.factors.is_empty()),
        Op::Map(Select) if rewriter.is_filled_with(operands[2].class, 0.0) => {
            let factor = Some(operands[1].clone()).filter(|factor| !rewriter.is_filled_with(factor.class, 1.0));
            Some(Indicated { indicator: as_indicator(rewriter, &operands[0])?, factors: Vec::from_iter(factor) })
        }
        Op::Map(Mul) => (0..2).find_map(|side| {
            let mut found = find_within(rewriter, &operands[side], depth)?;
            found.factors.push(operands[1 - side].clone());
            Some(found)
        }),
        _ => None,
    })
}

/// Reads a tensor of bools.
pub fn as_indicator(rewriter: &mut Rewriter<'_>, condition: &Labelled) -> Option<Indicator> {
    let definitions = rewriter.definitions(condition, |op| matches!(op, Op::Map(Eq | Lt | Le | And)));
    definitions.into_iter().find_map(|Definition { op, operands, .. }| match op {
        Op::Map(And) => {
            let first = as_indicator(rewriter, &operands[0])?;
            let second = as_indicator(rewriter, &operands[1])?;
            let (IndicatorKind::Range(a), IndicatorKind::Range(b)) = (first.kind, second.kind) else { return None };
            let is_one_iota = rewriter.labels.leaves(&first.positions) == rewriter.labels.leaves(&second.positions);
            let range =
                Some(a.start.max(b.start)..a.end.min(b.end)).filter(|range| is_one_iota && !range.is_empty())?;
            Some(Indicator { positions: first.positions, kind: IndicatorKind::Range(range) })
        }
        Op::Map(comparison) => (0..2).rev().find_map(|side| compared_iota(rewriter, comparison, &operands, side)),
        _ => None,
    })
}

/// Reads a comparison of which operand `side` is an iota.
fn compared_iota(
    rewriter: &mut Rewriter<'_>,
    comparison: Elementwise,
    operands: &[Labelled],
    side: usize,
) -> Option<Indicator> {
    let positions = iota_labels(rewriter, &operands[side])?;
    let other = &operands[1 - side];
    if positions.is_empty() || rewriter.labels.has_any(&other.labels, &positions) {
        return None;
    }
    if comparison == Eq {
        return Some(Indicator { positions, kind: IndicatorKind::OneHot { index: other.clone() } });
    }
    let size = rewriter.labels.size(&positions);
    let includes_bound = (comparison == Le) == (side == 0);
    let bound = rewriter.fill_of(other.class)?.as_i64().saturating_add(includes_bound.into());
    let bound = bound.clamp(0, size as i64) as u64;
    let range = if side == 0 { 0..bound } else { bound..size };
    (!range.is_empty()).then_some(Indicator { positions, kind: IndicatorKind::Range(range) })
}

/// The labels that a tensor counts, if it is an iota.
fn iota_labels(rewriter: &mut Rewriter<'_>, tensor: &Labelled) -> Option<Vec<Label>> {
    let definition = rewriter.definitions(tensor, |op| matches!(op, Op::Iota | Op::Map(Cast))).pop()?;
    match &definition.operands[..] {
        [] => Some(definition.result.labels),
        [narrow] if rewriter.dtype(tensor) == DType::I64 && rewriter.dtype(narrow) == DType::I32 => {
            iota_labels(rewriter, narrow)
        }
        _ => None,
    }
}
