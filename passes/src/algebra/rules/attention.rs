//! Attention is two contractions, and spelt as those, the projections of its keys and values can be reassociated to the
//! side of the queries. That is the weight absorption of multi-head latent attention (DeepSeek-V2).

use super::is_contraction;
use crate::algebra::build::subscripts;
use crate::algebra::rewriter::Rewriter;
use crate::algebra::terms::Term;
use crate::simplify::{SimplifyingBuilder, build_unfused};
use egg::Id;
use tg_ir::op::{Attention, AttentionResult, Op};

/// It pays only where there are fewer queries than keys, as in decoding.
pub fn absorb_projections(rewriter: &mut Rewriter<'_>, _: Id, term: &Term) -> Vec<Id> {
    let Some((attention, AttentionResult::Output)) = term.op.attention() else { return Vec::new() };
    let is_projected = |operand: usize| {
        let class = term.operands[operand];
        !rewriter.terms[class].data.is_shared && rewriter.is_defined_by(class, is_contraction)
    };
    let has_fewer_queries = term.ty.elements() < rewriter.ty(term.operands[Attention::K]).elements();
    if !has_fewer_queries || !is_projected(Attention::K) && !is_projected(Attention::V) {
        return Vec::new();
    }
    Vec::from_iter(unfused(rewriter, attention, term))
}

fn unfused(rewriter: &mut Rewriter<'_>, attention: Attention, term: &Term) -> Option<Id> {
    let mut builder = SimplifyingBuilder::<Op>::default();
    let mut operands = Vec::with_capacity(term.operands.len());
    for (number, &class) in term.operands.iter().enumerate() {
        let first = &rewriter.terms[class].nodes[0];
        let op = if let Op::Constant(_) = first.op { first.op.clone() } else { Op::Input(number) };
        operands.push(builder.push(op, &[], first.ty.clone()));
    }
    let output = build_unfused(&mut builder, attention, AttentionResult::Output, &operands, term.ty.clone());

    let mut classes: Vec<Id> = Vec::with_capacity(builder.graph.len());
    for (_, node) in builder.graph.nodes() {
        let operands: Vec<Id> = node.operands.iter().map(|operand| classes[operand.index()]).collect();
        let op = match &node.op {
            Op::Input(number) => {
                classes.push(term.operands[*number]);
                continue;
            }
            Op::Contract(own) => Op::Contract(subscripts(&[&own.operands[0], &own.operands[1]], &own.result)),
            op => op.clone(),
        };
        classes.push(rewriter.add(op, &operands, node.ty.clone())?);
    }
    Some(classes[output.index()])
}
