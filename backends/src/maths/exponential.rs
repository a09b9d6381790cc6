//! The exponential and the logarithm, and the functions that are made of them.

use super::float::{Double, bits, by_precision, format, nearest, polynomial, power_of_two};
use crate::builder::{Element, Value};
use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// ln 2 as the sum of two floats of the precision of `x`.
fn ln_2(x: Value<'_>) -> [f64; 2] {
    by_precision(x, [f64::from(LN_2 as f32), -1.9046542e-9], [LN_2, 2.3190468138462996e-17])
}

/// Splits `x + low` into `n ln 2 + r`, and gives the integer n and `exp(r) - 1`.
fn reduced_exp<'k>(x: Value<'k>, low: Option<Value<'k>>) -> (Value<'k>, Value<'k>) {
    let (whole, n) = nearest(x, LOG2_E);
    let r = ln_2(x).into_iter().fold(x, |r, part| whole.fma(-part, r));
    let r = low.map_or(r, |low| r + low);
    // (exp(r) - 1 - r) / r², for |r| up to ln 2 / 2.
    let rest = polynomial(
        r,
        &[0.5, 0.16666573, 0.04166655, 0.008363774, 0.0013926927],
        &[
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
    );
    (n, rest.fma(r * r, r))
}

/// The arguments below which `exp` rounds to zero, and above which it overflows.
fn exp_range(x: Value<'_>) -> (f64, f64) {
    by_precision(x, (-104.0, 89.0), (-746.0, 710.0))
}

fn extended_exp<'k>(x: Value<'k>, low: Option<Value<'k>>) -> Value<'k> {
    let (least, greatest) = exp_range(x);
    // Masked scores are common, and some CPUs take a hundred cycles over a product that underflows.
    let vanishes = x.lt(least);
    let (n, fraction) = reduced_exp(x.at_most(greatest).unless(vanishes, 0.0), low);
    // Scaling in two steps reaches the denormal numbers and the greatest ones.
    let half = n.signed_shift_right(1);
    let first = power_of_two(half, x);
    (fraction.fma(first, first) * power_of_two(n - half, x)).unless(vanishes, 0.0)
}

pub fn exp(x: Value<'_>) -> Value<'_> {
    extended_exp(x, None)
}

/// `exp` of an f32 that is not positive, for a term beside 1: what would be denormal is zero.
pub fn small_exp(x: Value<'_>) -> Value<'_> {
    let (n, fraction) = reduced_exp(x, None);
    let scale = power_of_two(n, x);
    fraction.fma(scale, scale).unless(x.lt(-87.0), 0.0)
}

/// `exp` on a GPU, for a result that will be rounded to 16 bits.
pub fn rough_exp(x: Value<'_>) -> Value<'_> {
    (x * LOG2_E).rough_exp2()
}

/// tanh |x| is `t / (t + 2)` for `t = exp(2 |x|) - 1`, which cancels nowhere.
pub fn tanh(x: Value<'_>) -> Value<'_> {
    let (n, fraction) = reduced_exp(x.abs().at_most(by_precision(x, 10.0, 20.0)) * 2.0, None);
    let scale = power_of_two(n, x);
    let t = fraction.fma(scale, scale - 1.0);
    (t / (t + 2.0)).copy_sign(x)
}

pub fn erf(x: Value<'_>) -> Value<'_> {
    // erf(x) / x - 1 in x², for |x| up to 1.
    let near = polynomial(
        x * x,
        &[0.12837917, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643, 7.875875e-5],
        &[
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
    );
    // ln(1 - erf |x|) in |x| - 1, up to where erf rounds to 1. The fit is weighted by 1 - erf |x|.
    let far = polynomial(
        x.abs().at_most(by_precision(x, 4.0, 6.0)) - 1.0,
        &[-1.8496056, -2.6389654, -0.8431367, -0.041419223, 0.009741133, -0.0017085726, 0.00015327828],
        &[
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
    );
    let (n, fraction) = reduced_exp(far, None);
    let scale = power_of_two(n, x);
    let far = (-fraction).fma(scale, x.like(1.0) - scale);
    x.abs().lt(1.0).select(near.fma(x, x), far.copy_sign(x))
}

/// Writes a positive finite `x` as `2^e (1 + f)` with `1 + f` between √½ and √2, and gives e and f.
fn split(x: Value<'_>) -> (Value<'_>, Value<'_>) {
    let (fraction, bias) = format(x);
    let denormal = x.lt(2f64.powi(1 - bias));
    let normal = bits(x.unless(denormal, x * 2f64.powi(fraction)));
    let e = (normal - bits(x.like(FRAC_1_SQRT_2))).signed_shift_right(fraction);
    let f = (normal - (e << fraction)).reinterpret(x.ty.element) - 1.0;
    let e = e.to(Element::I32).to(x.ty.element);
    (e.unless(denormal, e - fraction), f)
}

/// With `s = f / (2 + f)`, `ln(1 + f)` is `2s + 2s³/3 + s⁵ log_tail(s²)`.
fn log_tail(square: Value<'_>) -> Value<'_> {
    polynomial(
        square,
        &[0.40000015, 0.28562218, 0.23049003],
        &[
            0.4000000000000003,
            0.2857142857133801,
            0.22222222271326808,
            0.1818180821092188,
            0.1538557746330829,
            0.1328586883754184,
            0.1291471218397585,
        ],
    )
}

/// `logarithm` where `x` is positive and finite, and what IEEE 754 asks for elsewhere.
fn log_cases<'k>(x: Value<'k>, logarithm: Value<'k>) -> Value<'k> {
    x.lt(f64::INFINITY).select(logarithm, x).unless(x.eq(0.0), f64::NEG_INFINITY).unless(x.lt(0.0), f64::NAN)
}

pub fn log(x: Value<'_>) -> Value<'_> {
    let (e, f) = split(x);
    let s = f / (f + 2.0);
    let square = s * s;
    // As 2s is f - sf, the leading term can be the exact f.
    let correction = s * (log_tail(square).fma(square, 2.0 / 3.0).fma(square, -f));
    let [high, low] = ln_2(x);
    log_cases(x, e.fma(high, f + e.fma(low, correction)))
}

/// The logarithm of a positive finite number, with the dozen further bits that `pow` magnifies.
fn extended_log(x: Value<'_>) -> Double<'_> {
    let (e, f) = split(x);
    let divisor = Double::sum(f.like(2.0), f);
    let high = f / divisor.high;
    let s = Double { high, low: (-high).fma(divisor.low, (-high).fma(divisor.high, f)) / divisor.high };
    let square = s.times(s);
    let two_thirds = by_precision(x, [0.6666667, -1.9868216e-8], [2.0 / 3.0, 3.700743415417188e-17]);
    let tail = Double { high: log_tail(square.high) * square.high, low: x.like(0.0) };
    let series = square.times(s).times(Double::constant(x, two_thirds).plus(tail));
    Double::constant(x, ln_2(x)).scaled(e).plus(s.scaled(2.0).plus(series))
}

/// C's `pow`.
pub fn pow<'k>(x: Value<'k>, y: Value<'k>) -> Value<'k> {
    let (x, y) = (y.like(x), x.like(y));
    let Double { high, low } = extended_log(x.abs());
    let exponent = Double { high: log_cases(x.abs(), high), low }.scaled(y);
    let in_range = exponent.high.abs().lt(-exp_range(x).0);
    let magnitude = extended_exp(exponent.high, Some(in_range.select(exponent.low, 0.0)));
    let whole = y.floor().eq(y);
    let odd = whole & ((y * 0.5).floor() * 2.0).ne(y);
    let power = magnitude.unless(y.eq(0.0) | x.eq(1.0) | x.eq(-1.0) & whole, 1.0);
    power.unless(odd, power.copy_sign(x)).unless(x.lt(0.0) & x.gt(f64::NEG_INFINITY) & !whole, f64::NAN)
}
