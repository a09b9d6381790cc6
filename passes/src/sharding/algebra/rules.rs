//! The algebraic rules.

use super::terms::{LabelledOperand, Term, Terms, contraction, type_of};
use egg::Id;
use tg_ir::op::{Elementwise, Op, Stride, Subscripts};

/// A matmul with more columns than this is bound by arithmetic on any device.
const MAX_MERGED_COLUMNS: u64 = 512;
/// A label with this bit set is no letter.
const FRESH_LABEL: u8 = 0x80;

struct InnerContraction {
    subscripts: Subscripts,
    operands: [Id; 2],
}

/// The contractions in a class whose one use is `user`, in the same phase and stage.
fn inner_contractions(terms: &Terms, class: Id, user: &Term) -> Vec<InnerContraction> {
    let mut found = Vec::new();
    let has_several_uses = terms[class].data;
    for term in terms[class].iter().filter(|term| !has_several_uses && term.when == user.when) {
        if let Op::Contract(subscripts) = &term.op
            && type_of(terms, term.operands[0]).dtype == term.ty.dtype
        {
            let operands = [term.operands[0], term.operands[1]];
            found.push(InnerContraction { subscripts: subscripts.clone(), operands });
        }
    }
    found
}

/// `(a b) c = a (b c)` and its mirror image, for any subscripts.
pub fn reassociate(terms: &mut Terms, term: &Term) -> Vec<Term> {
    let Op::Contract(outer) = &term.op else { return Vec::new() };
    let mut equal = Vec::new();
    for side in 0..2 {
        for inner in inner_contractions(terms, term.operands[side], term) {
            equal.extend(reassociated(terms, term, outer, side, &inner));
        }
    }
    equal
}

/// With `inner` on the left, its operands are `a` and `b`, and the other of `term` is `c`.
fn reassociated(
    terms: &mut Terms,
    term: &Term,
    outer: &Subscripts,
    side: usize,
    inner: &InnerContraction,
) -> Option<Term> {
    let in_outer_labels = |label: &u8| match inner.subscripts.result.iter().position(|kept| kept == label) {
        Some(dim) => outer.operands[side][dim],
        None => label | FRESH_LABEL,
    };
    let labels_of_a: Vec<u8> = inner.subscripts.operands[side].iter().map(in_outer_labels).collect();
    let labels_of_b: Vec<u8> = inner.subscripts.operands[1 - side].iter().map(in_outer_labels).collect();
    let a = LabelledOperand { class: inner.operands[side], labels: &labels_of_a };
    let b = LabelledOperand { class: inner.operands[1 - side], labels: &labels_of_b };
    let c = LabelledOperand { class: term.operands[1 - side], labels: &outer.operands[1 - side] };

    let [left, right] = if side == 0 { [b, c] } else { [c, b] };
    let mut kept = left.labels.to_vec();
    kept.extend(right.labels.iter().filter(|label| !left.labels.contains(label)));
    let label_count = kept.len();
    kept.retain(|label| a.labels.contains(label) || outer.result.contains(label));
    let joined = contraction(terms, [left, right], &kept, type_of(terms, inner.operands[0]).dtype, term.when);
    let is_outer_product = kept.len() == label_count;
    if is_outer_product || !joined.ty.is_within_limits() {
        return None;
    }
    let joined = LabelledOperand { class: terms.add(joined), labels: &kept };
    let operands = if side == 0 { [a, joined] } else { [joined, a] };
    Some(contraction(terms, operands, &outer.result, term.ty.dtype, term.when))
}

/// `a w ± b w = (a ± b) w`.
pub fn factor_out(terms: &mut Terms, term: &Term) -> Vec<Term> {
    let is_sum = matches!(term.op, Op::Map(Elementwise::Add | Elementwise::Sub));
    if !is_sum || term.operands.iter().any(|&operand| *type_of(terms, operand) != term.ty) {
        return Vec::new();
    }
    let mut equal = Vec::new();
    for first in inner_contractions(terms, term.operands[0], term) {
        for second in inner_contractions(terms, term.operands[1], term) {
            for side in 0..2 {
                if first.subscripts != second.subscripts || first.operands[1 - side] != second.operands[1 - side] {
                    continue;
                }
                let ty = type_of(terms, first.operands[side]).clone();
                let sum = Term { ty, operands: vec![first.operands[side], second.operands[side]], ..term.clone() };
                let mut operands = first.operands.to_vec();
                operands[side] = terms.add(sum);
                equal.push(Term { op: Op::Contract(first.subscripts.clone()), operands, ..term.clone() });
            }
        }
    }
    equal
}

/// `x v` and `x w` are slices of `x [v w]`, where `v` and `w` are stored tensors. They must be narrow enough for reading
/// `x` to be what takes the time, and smaller than it, so that reading it once saves more than joining them costs.
pub fn merge_siblings(terms: &mut Terms, term: &Term) -> Vec<Term> {
    Vec::from_iter(slice_of_merged(terms, term))
}

fn slice_of_merged(terms: &mut Terms, term: &Term) -> Option<Term> {
    let (Op::Contract(subscripts), &[shared, own]) = (&term.op, &term.operands[..]) else { return None };
    let axis = subscripts.operands[1].iter().rposition(|label| !subscripts.operands[0].contains(label))?;
    let weights = sibling_weights(terms, term, axis);
    let place = weights.iter().position(|&weight| weight == own)?;
    let columns: Vec<u64> = weights.iter().map(|&weight| type_of(terms, weight).shape[axis]).collect();

    let mut merged_type = type_of(terms, own).clone();
    merged_type.shape[axis] = columns.iter().sum();
    let is_narrow =
        merged_type.shape[axis] <= MAX_MERGED_COLUMNS && merged_type.elements() < type_of(terms, shared).elements();
    let result_dim = subscripts.result.iter().position(|&label| label == subscripts.operands[1][axis])?;
    let mut product_type = term.ty.clone();
    product_type.shape[result_dim] = merged_type.shape[axis];
    if weights.len() < 2 || !is_narrow || !product_type.is_within_limits() {
        return None;
    }

    let merged = terms.add(Term { op: Op::Concat { axis }, ty: merged_type, operands: weights, when: term.when });
    let product = terms.add(Term { ty: product_type, operands: vec![shared, merged], ..term.clone() });
    let mut strides = vec![Stride::WHOLE; term.ty.rank()];
    strides[result_dim].start = columns[..place].iter().sum();
    Some(Term { op: Op::Slice(strides), operands: vec![product], ..term.clone() })
}

/// The stored tensors that meet the first operand of a contraction as its second does, and differ only along `axis`.
fn sibling_weights(terms: &Terms, term: &Term, axis: usize) -> Vec<Id> {
    let shared = term.operands[0];
    let own_shape = &type_of(terms, term.operands[1]).shape;
    let mut weights = Vec::new();
    for other in terms[shared].parents().flat_map(|user| &terms[user].nodes) {
        let is_alike = other.op == term.op && other.ty.dtype == term.ty.dtype && other.when == term.when;
        if is_alike && terms.find(other.operands[0]) == terms.find(shared) {
            let weight = other.operands[1];
            let shape = &type_of(terms, weight).shape;
            let can_be_joined = (0..shape.len()).all(|dim| dim == axis || shape[dim] == own_shape[dim]);
            if can_be_joined && matches!(terms[weight].nodes[0].op, Op::Read(_)) {
                weights.push(weight);
            }
        }
    }
    weights.sort();
    weights.dedup();
    weights
}
