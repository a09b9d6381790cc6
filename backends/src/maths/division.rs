//! Floor division and its remainder, as in Python.

use super::float::FloatFormat;
use crate::builder::{ElementType, KernelValue};

pub struct DivisionResult<'k> {
    pub quotient: KernelValue<'k>,
    pub remainder: KernelValue<'k>,
}

/// The quotient rounded down, and the remainder with the divisor's sign.
pub fn floor_divide<'k>(x: KernelValue<'k>, y: KernelValue<'k>) -> DivisionResult<'k> {
    let [x, y] = x.broadcast_with(y);
    let DivisionResult { quotient, remainder } =
        if x.ty.element.is_float() { truncating_float_divide(x, y) } else { truncating_integer_divide(x, y) };
    // Rounding towards zero was rounding up if the division is inexact and the signs differ.
    let was_rounded_up = remainder.ne(0) & (remainder.lt(0) ^ y.lt(0)) & y.ne(0);
    DivisionResult {
        quotient: quotient.replace_if(was_rounded_up, quotient - 1).to(x.ty.element),
        remainder: remainder + was_rounded_up.select(y, 0),
    }
}

fn truncating_integer_divide<'k>(x: KernelValue<'k>, y: KernelValue<'k>) -> DivisionResult<'k> {
    // The hardware traps on a zero divisor, and on the least integer over -1. For both divisors the quotient is `x *
    // y`.
    let may_trap = y.eq(0) | y.eq(-1);
    let divisor = y.replace_if(may_trap, 1);
    let quotient = x.signed_div(divisor);
    DivisionResult { quotient: quotient.replace_if(may_trap, x * y), remainder: x - quotient * divisor }
}

/// The quotient is an f64, so that that of two f32 is rounded only once.
fn truncating_float_divide<'k>(x: KernelValue<'k>, y: KernelValue<'k>) -> DivisionResult<'k> {
    let remainder = fmod(x, y);
    let wide_x = x.to(ElementType::F64);
    let wide_y = y.to(ElementType::F64);
    let wide_remainder = remainder.to(ElementType::F64).replace_if(wide_y.eq(0.0), 0.0);
    DivisionResult { quotient: ((wide_x - wide_remainder) / wide_y).round(), remainder }
}

/// C's `fmod`, which is exact: long division, with digits of nearly a float's precision.
fn fmod<'k>(x: KernelValue<'k>, y: KernelValue<'k>) -> KernelValue<'k> {
    let k = x.k;
    let is_defined = x.abs().lt(f64::INFINITY) & y.abs().gt(0.0);
    let remainder = k.variable(is_defined.select(x.abs(), 0.0));
    let divisor = is_defined.select(y.abs(), 1.0);
    k.while_loop(
        || remainder.get().ge(divisor).any(),
        || {
            let dividend = remainder.get();
            let scaled_divisor = scale_to_leading_digit(divisor, dividend);
            let digit = (dividend / scaled_divisor).floor();
            let difference = (-digit).fma(scaled_divisor, dividend);
            let is_unfinished = dividend.ge(divisor);
            // The rounded digit may be one too great.
            let corrected = difference.replace_if(difference.lt(0.0), difference + scaled_divisor);
            remainder.set(dividend.replace_if(is_unfinished, corrected));
        },
    );
    is_defined.select(remainder.get().copy_sign(x), f64::NAN)
}

/// Multiplies the divisor by the radix for as long as it stays no greater than the dividend.
fn scale_to_leading_digit<'k>(divisor: KernelValue<'k>, dividend: KernelValue<'k>) -> KernelValue<'k> {
    let k = divisor.k;
    let radix = 2f64.powi(FloatFormat::of(divisor).fraction_bits - 2);
    let scaled = k.variable(divisor);
    let can_grow = || (scaled.get() * radix).le(dividend);
    k.while_loop(|| can_grow().any(), || scaled.set(scaled.get().replace_if(can_grow(), scaled.get() * radix)));
    scaled.get()
}
