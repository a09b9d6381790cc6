//! The rules that follow from a contraction being linear in each operand.

use super::is_contraction;
use crate::algebra::labels::{Label, Labelled};
use crate::algebra::rewriter::{Definition, Rewriter};
use crate::algebra::terms::Term;
use Elementwise::{Add, Cast, Div, Mul, Neg, Sub};
use egg::Id;
use tg_ir::op::{Elementwise, Op};
use tg_ir::types::{DType, Scalar};

/// A sum is followed through at most this many elementwise ops.
const MAX_DEPTH: usize = 6;

/// A contraction that is being rewritten, with one operand singled out.
struct Outer {
    result: Labelled,
    operand: Labelled,
    other: Labelled,
    /// The number of `operand`.
    side: usize,
}

impl Outer {
    /// The same contraction of `operand` in the place of the one that is singled out, and `other` in the other's.
    fn contract(&self, rewriter: &mut Rewriter<'_>, operand: &Labelled, other: &Labelled) -> Option<Labelled> {
        let operands = if self.side == 0 { [operand, other] } else { [other, operand] };
        rewriter.contract(operands, &self.result.labels, rewriter.dtype(&self.result))
    }
}

/// Tries `rewrite` on each private definition, by an op that `is_wanted`, of each operand of a contraction.
fn for_each_operand(
    rewriter: &mut Rewriter<'_>,
    (class, term): (Id, &Term),
    is_wanted: impl Fn(&Op) -> bool + Copy,
    rewrite: impl Fn(&mut Rewriter<'_>, &Outer, &Definition) -> Vec<Labelled>,
) -> Vec<Id> {
    let mut equal = Vec::new();
    for side in 0..2 {
        if !rewriter.is_defined_by(term.operands[side], is_wanted) {
            continue;
        }
        rewriter.attempt(|rewriter| {
            let Some(Definition { result, operands, .. }) = rewriter.define_root(class, term) else { return };
            let outer = Outer { result, operand: operands[side].clone(), other: operands[1 - side].clone(), side };
            for inner in rewriter.private_definitions(&outer.operand, is_wanted) {
                for tensor in rewrite(rewriter, &outer, &inner) {
                    equal.extend(rewriter.finish(&tensor, &outer.result));
                }
            }
        });
    }
    equal
}

/// Whether a contraction's result has its operands' type. One that is widened was meant to be more precise than them.
fn is_plain(rewriter: &Rewriter<'_>, contraction: &Definition) -> bool {
    rewriter.dtype(&contraction.operands[0]) == rewriter.dtype(&contraction.result)
}

/// `(a b) c = a (b c)`, for any subscripts and across views.
pub fn reassociate(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    for_each_operand(rewriter, (class, term), is_contraction, |rewriter, outer, inner| {
        (0..2).filter_map(|joined| reassociated(rewriter, outer, inner, joined)).collect()
    })
}

/// Operand `joined` of `inner` is the `b` that meets `c` first.
fn reassociated(rewriter: &mut Rewriter<'_>, outer: &Outer, inner: &Definition, joined: usize) -> Option<Labelled> {
    let a = &inner.operands[1 - joined];
    let b = &inner.operands[joined];
    let [left, right] = if outer.side == 0 { [b, &outer.other] } else { [&outer.other, b] };
    let labels = &rewriter.labels;
    let all = labels.union(&left.labels, &right.labels);
    let kept = labels.common(&all, &labels.union(&a.labels, &outer.result.labels));
    let is_outer_product = kept.len() == all.len();
    if is_outer_product || !is_plain(rewriter, inner) {
        return None;
    }
    let product = rewriter.contract([left, right], &kept, rewriter.dtype(b))?;
    outer.contract(rewriter, a, &product)
}

/// `a w ± b w = (a ± b) w`.
pub fn factor_out(rewriter: &mut Rewriter<'_>, _: Id, term: &Term) -> Vec<Id> {
    let contractions = |class: Id| -> Vec<Term> {
        let is_private = !rewriter.terms[class].data.is_shared && *rewriter.ty(class) == term.ty;
        let is_plain = |inner: &&Term| {
            is_contraction(&inner.op)
                && inner.when == term.when
                && rewriter.ty(inner.operands[0]).dtype == term.ty.dtype
        };
        rewriter.terms[class].iter().filter(|inner| is_private && is_plain(inner)).cloned().collect()
    };
    let firsts = contractions(term.operands[0]);
    let seconds = contractions(term.operands[1]);
    let mut equal = Vec::new();
    for first in &firsts {
        for second in seconds.iter().filter(|second| second.op == first.op) {
            for side in (0..2).filter(|side| first.operands[1 - side] == second.operands[1 - side]) {
                let ty = rewriter.ty(first.operands[side]).clone();
                let terms = [first.operands[side], second.operands[side]];
                let Some(sum) = rewriter.add(term.op.clone(), &terms, ty) else { continue };
                let mut operands = first.operands.clone();
                operands[side] = sum;
                equal.extend(rewriter.add(first.op.clone(), &operands, term.ty.clone()));
            }
        }
    }
    equal
}

/// Whether a tensor is made of a private contraction by sums and scales. Only then is it worth taking apart.
fn has_contraction(rewriter: &mut Rewriter<'_>, tensor: &Labelled, depth: usize) -> bool {
    let is_linear = |op: &Op| matches!(op, Op::Contract(_) | Op::Map(Add | Sub | Mul | Div));
    for definition in rewriter.private_definitions(tensor, is_linear) {
        let terms = match definition.op {
            Op::Contract(_) => return true,
            _ if depth == 0 => continue,
            Op::Map(Add | Sub) => definition.operands,
            _ => Vec::from_iter(as_scaling(rewriter, &definition).map(|scaling| scaling.scaled)),
        };
        if terms.iter().any(|term| has_contraction(rewriter, term, depth - 1)) {
            return true;
        }
    }
    false
}

/// `x (a ± b) = x a ± x b`.
pub fn distribute(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    let is_sum = |op: &Op| matches!(op, Op::Map(Add | Sub));
    for_each_operand(rewriter, (class, term), is_sum, |rewriter, outer, sum| {
        Vec::from_iter(distributed(rewriter, outer, sum))
    })
}

fn distributed(rewriter: &mut Rewriter<'_>, outer: &Outer, sum: &Definition) -> Option<Labelled> {
    let Op::Map(function) = sum.op else { return None };
    sum.operands.iter().any(|term| has_contraction(rewriter, term, 2)).then_some(())?;
    let first = outer.contract(rewriter, &sum.operands[0], &outer.other)?;
    let second = outer.contract(rewriter, &sum.operands[1], &outer.other)?;
    rewriter.map(function, &[&first, &second])
}

/// A tensor times, or over, one with fewer labels.
struct Scaling {
    function: Elementwise,
    scaled: Labelled,
    scale: Labelled,
}

fn as_scaling(rewriter: &Rewriter<'_>, definition: &Definition) -> Option<Scaling> {
    let Op::Map(function @ (Mul | Div)) = definition.op else { return None };
    let is_whole = |side: usize| rewriter.labels.has_all(&definition.operands[side].labels, &definition.result.labels);
    let side = match (is_whole(0), is_whole(1)) {
        (true, false) => 0,
        (false, true) if function == Mul => 1,
        _ => return None,
    };
    Some(Scaling { function, scaled: definition.operands[side].clone(), scale: definition.operands[1 - side].clone() })
}

/// `x (s a) = s (x a)` if the contraction keeps the labels of `s`, and `(x s) a` if `x` has them.
pub fn move_scale(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    let is_product = |op: &Op| matches!(op, Op::Map(Mul | Div));
    for_each_operand(rewriter, (class, term), is_product, |rewriter, outer, product| {
        Vec::from_iter(with_scale_moved(rewriter, outer, product))
    })
}

fn with_scale_moved(rewriter: &mut Rewriter<'_>, outer: &Outer, product: &Definition) -> Option<Labelled> {
    let Scaling { function, scaled, scale } = as_scaling(rewriter, product)?;
    has_contraction(rewriter, &scaled, 1).then_some(())?;
    if rewriter.labels.has_all(&outer.result.labels, &scale.labels) {
        let unscaled = outer.contract(rewriter, &scaled, &outer.other)?;
        let scale = rewriter.cast(&scale, rewriter.dtype(&unscaled))?;
        return rewriter.map(function, &[&unscaled, &scale]);
    }
    rewriter.labels.has_all(&outer.other.labels, &scale.labels).then_some(())?;
    let other = rewriter.map(function, &[&outer.other, &scale])?;
    outer.contract(rewriter, &scaled, &other)
}

/// `table[i] w = (table w)[i]`, where there are more lookups than rows.
pub fn look_up_last(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    let is_lookup = |op: &Op| matches!(op, Op::Gather(_));
    for_each_operand(rewriter, (class, term), is_lookup, |rewriter, outer, lookup| {
        Vec::from_iter(looked_up_last(rewriter, outer, lookup))
    })
}

fn looked_up_last(rewriter: &mut Rewriter<'_>, outer: &Outer, lookup: &Definition) -> Option<Labelled> {
    let [table, index] = &lookup.operands[..] else { return None };
    let labels = &rewriter.labels;
    let positions = labels.without(&table.labels, &lookup.result.labels);
    let is_apart = !labels.has_any(&table.labels, &index.labels) && !labels.has_any(&outer.other.labels, &index.labels);
    let has_more_lookups = labels.size(&index.labels) > labels.size(&positions);
    (is_apart && has_more_lookups && labels.has_all(&outer.result.labels, &index.labels)).then_some(())?;
    let kept = labels.union(&positions, &labels.without(&outer.result.labels, &index.labels));
    let product = rewriter.contract([table, &outer.other], &kept, rewriter.dtype(&outer.result))?;
    rewriter.gather(&product, &positions, index)
}

/// `sum(x w) = sum(x) w`, through whatever is linear between the two.
pub fn sum_first(rewriter: &mut Rewriter<'_>, class: Id, term: &Term) -> Vec<Id> {
    let summed_first = |rewriter: &mut Rewriter<'_>| {
        let root = rewriter.define_root(class, term)?;
        let summed = rewriter.labels.without(&root.operands[0].labels, &root.result.labels);
        let sum = Summation { summed, dtype: term.ty.dtype.widened() };
        let total = sum.pushed_into(rewriter, &root.operands[0], MAX_DEPTH)?;
        rewriter.finish(&total, &root.result)
    };
    Vec::from_iter(summed_first(rewriter))
}

struct Summation {
    summed: Vec<Label>,
    dtype: DType,
}

impl Summation {
    /// The sum of a tensor, if that can be moved into a contraction.
    fn pushed_into(&self, rewriter: &mut Rewriter<'_>, tensor: &Labelled, depth: usize) -> Option<Labelled> {
        (depth > 0 && rewriter.labels.has_all(&tensor.labels, &self.summed)).then_some(())?;
        let is_linear = |op: &Op| matches!(op, Op::Contract(_) | Op::Map(Cast | Neg | Add | Sub | Mul | Div));
        let definitions = rewriter.private_definitions(tensor, is_linear);
        definitions.iter().find_map(|definition| self.pushed_through(rewriter, definition, depth - 1))
    }

    fn pushed_through(&self, rewriter: &mut Rewriter<'_>, definition: &Definition, depth: usize) -> Option<Labelled> {
        let operands = &definition.operands;
        let operand_type = rewriter.dtype(&operands[0]);
        let kept = rewriter.labels.without(&definition.result.labels, &self.summed);
        match definition.op {
            Op::Contract(_) if operand_type != DType::F16 => {
                rewriter.contract([&operands[0], &operands[1]], &kept, self.dtype)
            }
            Op::Map(Cast) if operand_type.widened() == rewriter.dtype(&definition.result) => {
                self.pushed_into(rewriter, &operands[0], depth)
            }
            Op::Map(Neg) => {
                let total = self.pushed_into(rewriter, &operands[0], depth)?;
                rewriter.map(Neg, &[&total])
            }
            Op::Map(function @ (Add | Sub)) => {
                let pushed = [0, 1].map(|side| self.pushed_into(rewriter, &operands[side], depth));
                pushed.iter().any(Option::is_some).then_some(())?;
                let [first, second] = pushed;
                let first = first.or_else(|| self.plain(rewriter, &operands[0]))?;
                let second = second.or_else(|| self.plain(rewriter, &operands[1]))?;
                rewriter.map(function, &[&first, &second])
            }
            Op::Map(function @ (Mul | Div)) => {
                let is_invariant = |side: usize| !rewriter.labels.has_any(&operands[side].labels, &self.summed);
                let side = if is_invariant(1) { 0 } else { (function == Mul && is_invariant(0)).then_some(1)? };
                let total = self.pushed_into(rewriter, &operands[side], depth)?;
                let scale = rewriter.cast(&operands[1 - side], self.dtype)?;
                rewriter.map(function, &[&total, &scale])
            }
            _ => None,
        }
    }

    /// The sum of a tensor as it is. Along a label that it lacks, it is so many times itself.
    fn plain(&self, rewriter: &mut Rewriter<'_>, tensor: &Labelled) -> Option<Labelled> {
        let total = rewriter.sum(tensor, &rewriter.labels.without(&tensor.labels, &self.summed), self.dtype)?;
        let repeats = rewriter.labels.size(&rewriter.labels.without(&self.summed, &tensor.labels));
        if repeats == 1 {
            return Some(total);
        }
        let repeats = rewriter.constant(Scalar::Int(repeats as i64), self.dtype)?;
        rewriter.map(Mul, &[&total, &repeats])
    }
}
