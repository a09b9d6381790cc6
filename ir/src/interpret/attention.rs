//! The meaning of attention and of its backward op, one query at a time.

use super::array::ScalarArray;
use crate::op::Attention;
use crate::types::{Scalar, for_each_index};

/// The logarithm of the sum of the exponentials.
pub(crate) fn log_sum_exp(scores: &[f64]) -> f64 {
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let shift = if max == f64::NEG_INFINITY { 0.0 } else { max };
    shift + scores.iter().map(|score| (score - shift).exp()).sum::<f64>().ln()
}

/// The softmax of `scores`. If they are all -inf it is NaN, or zero if it `is_guarded`.
pub(crate) fn softmax(scores: &[f64], is_guarded: bool) -> Vec<f64> {
    if is_guarded && scores.iter().all(|&score| score == f64::NEG_INFINITY) {
        return vec![0.0; scores.len()];
    }
    let max = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let sum: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    scores.iter().map(|score| (score - max).exp() / sum).collect()
}

pub(crate) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Adds `factor` times `row` to the start of `sums`.
fn add_scaled(sums: &mut [f64], factor: f64, row: &[f64]) {
    for (sum, term) in sums.iter_mut().zip(row) {
        *sum += factor * term;
    }
}

/// The index of a row of the keys or values that belongs with the row `query` of the queries.
fn key_row(query: &[u64], key: usize) -> [u64; 3] {
    [query[0], query[1], key as u64]
}

/// The score of a key before any mask, and its derivative by their dot product.
fn capped_score(attention: Attention, query: &[f64], key: &[f64]) -> (f64, f64) {
    let scale = attention.scale.as_f64();
    let score = scale * dot(query, key);
    let Some(cap) = attention.softcap.map(Scalar::as_f64) else { return (score, scale) };
    let squashed = (score / cap).tanh();
    (cap * squashed, scale * (1.0 - squashed * squashed))
}

/// Whether causality, the window and the segments let a query see a key.
fn is_visible(attention: Attention, operands: &[ScalarArray<'_>], query: &[u64], key: u64) -> bool {
    let of_query = [query[Attention::BATCH], query[Attention::QUERIES]];
    let last = operands[Attention::LAST].broadcast(&of_query).as_i64();
    let distance = last - operands[Attention::POSITIONS].broadcast(&[key]).as_i64();
    let shares_segment = attention.segment_operands(operands.len()).is_none_or(|[of_queries, of_keys]| {
        operands[of_queries].broadcast(&of_query) == operands[of_keys].broadcast(&[query[Attention::BATCH], key])
    });
    distance >= 0 && attention.window.is_none_or(|window| distance < window.into()) && shares_segment
}

/// The masked score of each key, for one query.
fn attention_scores(attention: Attention, operands: &[ScalarArray<'_>], query: &[u64]) -> Vec<f64> {
    let keys = &operands[Attention::K];
    let query_row = operands[Attention::Q].row(query);
    let mut scores = Vec::new();
    for key in 0..keys.shape[2] {
        let (score, _) = capped_score(attention, &query_row, &keys.row(&key_row(query, key as usize)));
        scores.push(match operands[Attention::MASK].broadcast(&[query, &[key]].concat()) {
            _ if !is_visible(attention, operands, query, key) => f64::NEG_INFINITY,
            Scalar::Float(fill) if attention.mask_replaces && fill <= Attention::HIDDEN => fill,
            Scalar::Float(bias) => score + bias,
            Scalar::Int(0) => f64::NEG_INFINITY,
            Scalar::Int(_) => score,
        });
    }
    scores
}

/// The output and the log-sum-exp.
pub(super) fn attention_forward(attention: Attention, operands: &[ScalarArray<'_>]) -> Vec<Vec<f64>> {
    let queries = &operands[Attention::Q];
    let mut output = vec![0.0; queries.elements.len()];
    let mut log_sums = Vec::new();
    for_each_index(&queries.shape[..4], |query| {
        let scores = attention_scores(attention, operands, query);
        log_sums.push(log_sum_exp(&scores));
        for (key, weight) in softmax(&scores, attention.is_guarded).into_iter().enumerate() {
            let value = operands[Attention::V].row(&key_row(query, key));
            add_scaled(&mut output[queries.row_start(query)..], weight, &value);
        }
    });
    vec![output, log_sums]
}

/// dQ, dK and dV.
pub(super) fn attention_backward(attention: Attention, operands: &[ScalarArray<'_>]) -> Vec<Vec<f64>> {
    let queries = &operands[Attention::Q];
    let keys = &operands[Attention::K];
    let mut dq = vec![0.0; queries.elements.len()];
    let mut dk = vec![0.0; keys.elements.len()];
    let mut dv = dk.clone();
    for_each_index(&queries.shape[..4], |query| {
        let scores = attention_scores(attention, operands, query);
        let query_row = queries.row(query);
        let output_gradient = operands[Attention::OUTPUT_GRADIENT].row(query);
        let log_sum = operands[Attention::LOG_SUM_EXP].row(query)[0];
        let delta = operands[Attention::DELTA].row(query)[0];
        let weights = if log_sum == f64::NEG_INFINITY {
            softmax(&scores, true)
        } else {
            scores.iter().map(|score| (score - log_sum).exp()).collect()
        };
        for (key, weight) in weights.into_iter().enumerate() {
            let key = key_row(query, key);
            let weight_gradient = dot(&output_gradient, &operands[Attention::V].row(&key));
            let (_, slope) = capped_score(attention, &query_row, &keys.row(&key));
            let score_gradient = weight * (weight_gradient - delta) * slope;
            add_scaled(&mut dq[queries.row_start(query)..], score_gradient, &keys.row(&key));
            add_scaled(&mut dk[keys.row_start(&key)..], score_gradient, &query_row);
            add_scaled(&mut dv[keys.row_start(&key)..], weight, &output_gradient);
        }
    });
    vec![dq, dk, dv]
}
