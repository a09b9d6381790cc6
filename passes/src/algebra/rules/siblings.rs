//! `x v` and `x w` are slices of `x [v w]`, where `v` and `w` are stored tensors. They must be narrow enough for reading
//! `x` to be what takes the time, and smaller than it, so that reading it once saves more than joining them costs.

use crate::algebra::rewriter::Rewriter;
use crate::algebra::terms::{Term, Terms, type_of};
use egg::Id;
use tg_ir::op::{Op, Stride};

/// A matmul with more columns than this is bound by arithmetic on any device.
const MAX_MERGED_COLUMNS: u64 = 512;

pub fn merge_siblings(rewriter: &mut Rewriter<'_>, _: Id, term: &Term) -> Vec<Id> {
    Vec::from_iter(slice_of_merged(rewriter, term))
}

fn slice_of_merged(rewriter: &mut Rewriter<'_>, term: &Term) -> Option<Id> {
    let (Op::Contract(subscripts), &[shared, own]) = (&term.op, &term.operands[..]) else { return None };
    let axis = subscripts.operands[1].iter().rposition(|label| !subscripts.operands[0].contains(label))?;
    let weights = sibling_weights(rewriter.terms, term, axis);
    let place = weights.iter().position(|&weight| weight == own)?;
    let columns: Vec<u64> = weights.iter().map(|&weight| rewriter.ty(weight).shape[axis]).collect();

    let mut merged_type = rewriter.ty(own).clone();
    merged_type.shape[axis] = columns.iter().sum();
    let is_narrow =
        merged_type.shape[axis] <= MAX_MERGED_COLUMNS && merged_type.elements() < rewriter.ty(shared).elements();
    if weights.len() < 2 || !is_narrow {
        return None;
    }
    let result_dim = subscripts.result.iter().position(|&label| label == subscripts.operands[1][axis])?;
    let mut product_type = term.ty.clone();
    product_type.shape[result_dim] = merged_type.shape[axis];

    let merged = rewriter.add(Op::Concat { axis }, &weights, merged_type)?;
    let product = rewriter.add(term.op.clone(), &[shared, merged], product_type)?;
    let mut strides = vec![Stride::WHOLE; term.ty.rank()];
    strides[result_dim].start = columns[..place].iter().sum();
    rewriter.add(Op::Slice(strides), &[product], term.ty.clone())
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
