//! What flash attention shares between CPUs and GPUs.
//!
//! The forward pass and the three gradients have one shape, which [`AttentionLoops`] describes: a first matmul of
//! **rows** by **terms** gives **scores**, a function of the scores gives **weights**, and a second matmul adds the
//! weighted **values** to the accumulators. In the forward pass and in dQ the rows are queries and the terms are keys.
//! In dK and dV it is the other way round. Either way the terms are the nest's reduced loops.

pub mod online_softmax;
pub mod visibility;

use tg_ir::ids::ExprId;
use tg_ir::kernel::{AttentionLoops, Nest, Store, Weighting};

/// One of the matmuls that give scores: Q·Kᵀ, or dO·Vᵀ in a gradient.
#[derive(Clone, Copy)]
pub struct ScoreMatmul {
    pub result: ExprId,
    pub row_operand: ExprId,
    pub term_operand: ExprId,
}

pub fn score_matmuls(attention: &AttentionLoops) -> Vec<ScoreMatmul> {
    let scores = attention.scores.iter();
    scores.map(|&[result, row_operand, term_operand]| ScoreMatmul { result, row_operand, term_operand }).collect()
}

/// The expressions that are evaluated for every score: the softmax's logits, or else each output's weights.
pub fn weight_exprs(attention: &AttentionLoops) -> Vec<ExprId> {
    match attention.weighting {
        Weighting::Softmax { scores, .. } => vec![scores],
        Weighting::Given => attention.outputs.iter().map(|output| output.weights).collect(),
    }
}

/// The stores of the log-sum-exp, of which a row has one.
pub fn log_sum_exp_stores<'a>(nest: &'a Nest, attention: &AttentionLoops) -> impl Iterator<Item = &'a Store> {
    nest.stores.iter().filter(move |store| is_log_sum_exp(attention, store.value))
}

/// The stores that happen for each row and column.
pub fn output_stores<'a>(nest: &'a Nest, attention: &AttentionLoops) -> impl Iterator<Item = &'a Store> {
    nest.stores.iter().filter(move |store| !is_log_sum_exp(attention, store.value))
}

fn is_log_sum_exp(attention: &AttentionLoops, expr: ExprId) -> bool {
    matches!(attention.weighting, Weighting::Softmax { log_sum_exp: Some(log_sum_exp), .. } if log_sum_exp == expr)
}
