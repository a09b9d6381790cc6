//! The exponential, and the functions that are made of it: tanh and erf.

use super::float::{Polynomial, by_precision, power_of_two, round_product, subtract_multiple};
use crate::builder::KernelValue;
use std::f64::consts::{LN_2, LOG2_E};

/// `(exp(r) - 1 - r) / r²`, for |r| up to ln 2 / 2.
const EXP_TAIL: Polynomial = Polynomial {
    single: &[0.5, 0.16666573, 0.04166655, 0.008363774, 0.0013926927],
    double: &[
        0.5,
        0.1666666666666667,
        0.04166666666666667,
        0.008333333333325544,
        0.0013888888888883327,
        0.00019841269876864356,
        2.4801587327007187e-5,
        2.755725283351691e-6,
        2.75572718102198e-7,
        2.5106274733573296e-8,
        2.0915442297780116e-9,
    ],
};

/// `erf(x) / x - 1` in x², for |x| up to 1.
const ERF_NEAR_ZERO: Polynomial = Polynomial {
    single: &[0.12837917, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-5],
    double: &[
        0.1283791670955126,
        -0.3761263890318375,
        0.11283791670954879,
        -0.026866170645076792,
        0.0052239776248180145,
        -0.000854832698083379,
        0.0001205533111164271,
        -1.4925595266831182e-5,
        1.6461000484121368e-6,
        -1.6350312701054695e-7,
        1.4659775274047436e-8,
        -1.1372848856791674e-9,
        5.957176147748911e-11,
    ],
};

/// `ln(1 - erf |x|)` in |x| - 1, up to where erf rounds to 1. The fit is weighted by `1 - erf |x|`.
const LOG_ERFC: Polynomial = Polynomial {
    single: &[-1.8496056, -2.6389654, -0.8431367, -0.041419223, 0.009741133, -0.0017085726, 0.00015327828],
    double: &[
        -1.8496055099332485,
        -2.638967514234739,
        -0.8431072563613979,
        -0.041561097983899724,
        0.010033824742334387,
        -0.001977898481878764,
        0.0002373054477663589,
        2.632624235399927e-5,
        -2.725614199692073e-5,
        9.749819713046594e-6,
        -2.2102372934308803e-6,
        2.619286882398311e-7,
        2.7681413293558264e-8,
        -2.1834081375268757e-8,
        5.449599455140229e-9,
        -7.812524548521821e-10,
        6.356601009206598e-11,
        -2.2811664615746442e-12,
    ],
};

/// Below about this, the exponential of an f32 is denormal.
const SINGLE_DENORMAL_BELOW: f64 = -87.0;

/// ln 2 as the sum of two floats of the precision of `x`.
pub fn ln_2(x: KernelValue<'_>) -> [f64; 2] {
    by_precision(x, [f64::from(LN_2 as f32), -1.9046542e-9], [LN_2, 2.3190468138462996e-17])
}

/// The argument below which `exp` rounds to zero, in the precision of `x`.
pub fn exp_underflow_limit(x: KernelValue<'_>) -> f64 {
    by_precision(x, -104.0, -746.0)
}

/// An argument at which `exp` has overflowed, in the precision of `x`.
fn exp_overflow_limit(x: KernelValue<'_>) -> f64 {
    by_precision(x, 89.0, 710.0)
}

/// An exponential as `2^exponent * (1 + fraction)`.
struct ReducedExp<'k> {
    /// An integer.
    exponent: KernelValue<'k>,
    fraction: KernelValue<'k>,
}

/// Splits `x + low` into `n ln 2 + r`, and takes `exp(r) - 1` from a polynomial.
fn reduced_exp<'k>(x: KernelValue<'k>, low: Option<KernelValue<'k>>) -> ReducedExp<'k> {
    let n = round_product(x, LOG2_E);
    let mut r = subtract_multiple(x, n.float, &ln_2(x));
    if let Some(low) = low {
        r = r + low;
    }
    ReducedExp { exponent: n.integer, fraction: EXP_TAIL.evaluate(r).fma(r * r, r) }
}

/// `exp(x + low)`, where `low` is far smaller than `x`.
pub fn extended_exp<'k>(x: KernelValue<'k>, low: Option<KernelValue<'k>>) -> KernelValue<'k> {
    // Masked scores are common, and some CPUs take a hundred cycles over a product that underflows.
    let underflows = x.lt(exp_underflow_limit(x));
    let clamped = x.at_most(exp_overflow_limit(x)).replace_if(underflows, 0.0);
    let ReducedExp { exponent, fraction } = reduced_exp(clamped, low);
    // Scaling in two steps reaches the denormal numbers and the greatest ones.
    let half_exponent = exponent.signed_shift_right(1);
    let first_scale = power_of_two(half_exponent, x);
    let result = fraction.fma(first_scale, first_scale) * power_of_two(exponent - half_exponent, x);
    result.replace_if(underflows, 0.0)
}

pub fn exp(x: KernelValue<'_>) -> KernelValue<'_> {
    extended_exp(x, None)
}

/// A cheaper `exp` of an f32 that is not positive, for a softmax's term beside 1: what would be denormal is zero.
pub fn exp_of_nonpositive(x: KernelValue<'_>) -> KernelValue<'_> {
    let ReducedExp { exponent, fraction } = reduced_exp(x, None);
    let scale = power_of_two(exponent, x);
    fraction.fma(scale, scale).replace_if(x.lt(SINGLE_DENORMAL_BELOW), 0.0)
}

/// The GPU's approximate `exp`, for a result that will be rounded to 16 bits.
pub fn approx_exp(x: KernelValue<'_>) -> KernelValue<'_> {
    (x * LOG2_E).approx_exp2()
}

/// tanh |x| is `t / (t + 2)` for `t = exp(2 |x|) - 1`, which cancels nowhere.
pub fn tanh(x: KernelValue<'_>) -> KernelValue<'_> {
    let rounds_to_one_at = by_precision(x, 10.0, 20.0);
    let ReducedExp { exponent, fraction } = reduced_exp(x.abs().at_most(rounds_to_one_at) * 2.0, None);
    let scale = power_of_two(exponent, x);
    let t = fraction.fma(scale, scale - 1.0);
    (t / (t + 2.0)).copy_sign(x)
}

/// A polynomial for |x| below 1, and one minus the exponential of a polynomial above.
pub fn erf(x: KernelValue<'_>) -> KernelValue<'_> {
    let near_zero_tail = ERF_NEAR_ZERO.evaluate(x * x);
    let rounds_to_one_at = by_precision(x, 4.0, 6.0);
    let log_erfc = LOG_ERFC.evaluate(x.abs().at_most(rounds_to_one_at) - 1.0);
    let ReducedExp { exponent, fraction } = reduced_exp(log_erfc, None);
    let scale = power_of_two(exponent, x);
    let far_from_zero = (-fraction).fma(scale, x.like(1.0) - scale);
    let is_near_zero = x.abs().lt(1.0);
    is_near_zero.select(near_zero_tail.fma(x, x), far_from_zero.copy_sign(x))
}
