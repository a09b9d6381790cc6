//! The online softmax of Milakov and Gimelshein, which takes a row a tile at a time.
//!
//! A row keeps its running maximum, and the sum of `exp(score - maximum)`. When the maximum rises, that sum and the
//! output's accumulators are rescaled.

use crate::builder::KernelValue;
use crate::generators::point::NestPoint;
use crate::maths::{exp, log};
use tg_ir::kernel::{AttentionLoops, Weighting};

/// What is subtracted from scores before their exponentials are taken: the row's maximum, or zero while all of the row
/// is masked, since `-inf - -inf` is NaN. A NaN score is never the maximum, but makes the sum NaN.
pub fn safe_max(row_max: KernelValue<'_>) -> KernelValue<'_> {
    row_max.replace_if(row_max.eq(f64::NEG_INFINITY), 0.0)
}

/// What earlier sums are multiplied by when the row's maximum rises.
pub fn rescale_factor<'k>(old_max: KernelValue<'k>, new_max: KernelValue<'k>) -> KernelValue<'k> {
    exp(old_max - safe_max(new_max))
}

/// Defines the row's log-sum-exp, if it is wanted, and gives the factor that normalizes its accumulators. Without a
/// softmax there is none.
pub fn finish_row<'k>(
    row: &mut NestPoint<'k>,
    attention: &AttentionLoops,
    row_max: KernelValue<'k>,
    row_sum: KernelValue<'k>,
) -> Option<KernelValue<'k>> {
    let Weighting::Softmax { is_guarded, log_sum_exp, .. } = attention.weighting else {
        return None;
    };
    if let Some(expr) = log_sum_exp {
        row.define(expr, safe_max(row_max) + log(row_sum));
    }
    // A guarded softmax gives zeros for a row that is wholly masked.
    let denominator = if is_guarded { row_sum.replace_if(row_sum.eq(0.0), 1.0) } else { row_sum };
    Some(row_sum.like(1.0) / denominator)
}
