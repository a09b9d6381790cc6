//! The logarithm, from the series of atanh, and `pow`, which is made of it.

use super::exponential::{exp_underflow_limit, extended_exp, ln_2};
use super::float::{DoubleWord, FloatFormat, Polynomial, by_precision, to_bits};
use crate::builder::{ElementType, KernelValue};
use std::f64::consts::FRAC_1_SQRT_2;

/// With `s = f / (2 + f)`, `ln(1 + f)` is `2s + 2s³/3 + s⁵ LOG_TAIL(s²)`.
const LOG_TAIL: Polynomial = Polynomial {
    single: &[0.40000015, 0.28562218, 0.23049003],
    double: &[
        0.4000000000000003,
        0.2857142857133801,
        0.22222222271326808,
        0.1818180821092188,
        0.1538557746330829,
        0.1328586883754184,
        0.1291471218397585,
    ],
};

/// A number as `2^exponent * (1 + fraction)`, with `1 + fraction` between √½ and √2. Both are floats.
struct Decomposed<'k> {
    exponent: KernelValue<'k>,
    fraction: KernelValue<'k>,
}

/// `x` must be positive and finite.
fn decompose(x: KernelValue<'_>) -> Decomposed<'_> {
    let FloatFormat { fraction_bits, exponent_bias } = FloatFormat::of(x);
    let is_denormal = x.lt(2f64.powi(1 - exponent_bias));
    let normalized = to_bits(x.replace_if(is_denormal, x * 2f64.powi(fraction_bits)));
    // Subtracting the bits of √½ makes the exponent step there, instead of at 1.
    let exponent = (normalized - to_bits(x.like(FRAC_1_SQRT_2))).signed_shift_right(fraction_bits);
    let fraction = (normalized - (exponent << fraction_bits)).bitcast(x.ty.element) - 1.0;
    let exponent = exponent.to(ElementType::I32).to(x.ty.element);
    Decomposed { exponent: exponent.replace_if(is_denormal, exponent - fraction_bits), fraction }
}

/// `logarithm` where `x` is positive and finite, and what IEEE 754 asks for elsewhere.
fn with_special_cases<'k>(x: KernelValue<'k>, logarithm: KernelValue<'k>) -> KernelValue<'k> {
    // Infinity and NaN are their own logarithms.
    let result = x.lt(f64::INFINITY).select(logarithm, x);
    result.replace_if(x.eq(0.0), f64::NEG_INFINITY).replace_if(x.lt(0.0), f64::NAN)
}

pub fn log(x: KernelValue<'_>) -> KernelValue<'_> {
    let Decomposed { exponent, fraction: f } = decompose(x);
    let s = f / (f + 2.0);
    let s_squared = s * s;
    // As 2s is f - sf, the leading term can be the exact f.
    let correction = s * LOG_TAIL.evaluate(s_squared).fma(s_squared, 2.0 / 3.0).fma(s_squared, -f);
    let [ln_2_high, ln_2_low] = ln_2(x);
    with_special_cases(x, exponent.fma(ln_2_high, f + exponent.fma(ln_2_low, correction)))
}

/// The logarithm of a positive finite number, with the dozen further bits that `pow` magnifies.
fn extended_log(x: KernelValue<'_>) -> DoubleWord<'_> {
    let Decomposed { exponent, fraction: f } = decompose(x);
    let divisor = DoubleWord::fast_two_sum(f.like(2.0), f);
    let quotient = f / divisor.high;
    let residual = (-quotient).fma(divisor.low, (-quotient).fma(divisor.high, f));
    let s = DoubleWord { high: quotient, low: residual / divisor.high };

    let s_squared = s.times(s);
    let two_thirds = by_precision(x, [0.6666667, -1.9868216e-8], [2.0 / 3.0, 3.700743415417188e-17]);
    let tail = DoubleWord { high: LOG_TAIL.evaluate(s_squared.high) * s_squared.high, low: x.like(0.0) };
    let s_cubed = s_squared.times(s);
    let higher_terms = s_cubed.times(DoubleWord::constant(x, two_thirds).plus(tail));
    let log_of_power = DoubleWord::constant(x, ln_2(x)).scaled(exponent);
    log_of_power.plus(s.scaled(2.0).plus(higher_terms))
}

/// C's `pow`, as `exp(y * ln |x|)` and its special cases.
pub fn pow<'k>(x: KernelValue<'k>, y: KernelValue<'k>) -> KernelValue<'k> {
    let [x, y] = x.broadcast_with(y);
    let DoubleWord { high, low } = extended_log(x.abs());
    let exponent = DoubleWord { high: with_special_cases(x.abs(), high), low }.scaled(y);
    // Where the result is zero or infinite, the low word may be huge or NaN.
    let is_in_range = exponent.high.abs().lt(-exp_underflow_limit(x));
    let magnitude = extended_exp(exponent.high, Some(is_in_range.select(exponent.low, 0.0)));

    let y_is_whole = y.floor().eq(y);
    let y_is_odd = y_is_whole & ((y * 0.5).floor() * 2.0).ne(y);
    let has_unit_magnitude = y.eq(0.0) | x.eq(1.0) | (x.eq(-1.0) & y_is_whole);
    let magnitude = magnitude.replace_if(has_unit_magnitude, 1.0);
    let signed = magnitude.replace_if(y_is_odd, magnitude.copy_sign(x));
    let is_complex = x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !y_is_whole;
    signed.replace_if(is_complex, f64::NAN)
}
