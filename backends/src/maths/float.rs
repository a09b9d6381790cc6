//! What lets one function serve both f32 and f64: the formats' parameters, polynomials, and double-word arithmetic.

use crate::builder::{ElementType, IntoValue, KernelValue};

/// Picks what belongs to the precision of `x`.
pub fn by_precision<T>(x: KernelValue<'_>, single: T, double: T) -> T {
    if x.ty.element == ElementType::F32 { single } else { double }
}

#[derive(Clone, Copy)]
pub struct FloatFormat {
    pub fraction_bits: i32,
    pub exponent_bias: i32,
}

impl FloatFormat {
    const SINGLE: Self = Self { fraction_bits: 23, exponent_bias: 127 };
    pub const DOUBLE: Self = Self { fraction_bits: 52, exponent_bias: 1023 };

    pub fn of(x: KernelValue<'_>) -> Self {
        by_precision(x, Self::SINGLE, Self::DOUBLE)
    }
}

/// A float's bits, as an integer of the same width.
pub fn to_bits(x: KernelValue<'_>) -> KernelValue<'_> {
    x.bitcast(by_precision(x, ElementType::I32, ElementType::I64))
}

/// The coefficients of a polynomial for each precision, constant term first.
pub struct Polynomial {
    pub single: &'static [f64],
    pub double: &'static [f64],
}

impl Polynomial {
    /// Horner's rule.
    pub fn evaluate<'k>(&self, x: KernelValue<'k>) -> KernelValue<'k> {
        let coefficients = by_precision(x, self.single, self.double);
        let (&leading, others) = coefficients.split_last().expect("a polynomial has a coefficient");
        let mut sum = x.like(leading);
        for &coefficient in others.iter().rev() {
            sum = sum.fma(x, coefficient);
        }
        sum
    }
}

/// A whole number, as a float and as an integer of the same width.
pub struct WholeNumber<'k> {
    pub float: KernelValue<'k>,
    pub integer: KernelValue<'k>,
}

/// The whole number nearest to `x * factor`. It must be far below the size at which floats have no fraction.
pub fn round_product(x: KernelValue<'_>, factor: f64) -> WholeNumber<'_> {
    // At this size a float's last bit counts ones, so adding it rounds, and leaves the integer in the low bits.
    let magic = 1.5 * 2f64.powi(FloatFormat::of(x).fraction_bits);
    let shifted = x.fma(factor, magic);
    WholeNumber { float: shifted - magic, integer: to_bits(shifted) - to_bits(x.like(magic)) }
}

/// Cody and Waite's range reduction: `x - multiple * period`, where the period is the sum of `terms`, largest first.
pub fn subtract_multiple<'k>(x: KernelValue<'k>, multiple: KernelValue<'k>, terms: &[f64]) -> KernelValue<'k> {
    let mut remainder = x;
    for term in terms {
        remainder = multiple.fma(-term, remainder);
    }
    remainder
}

/// Two to the power of an integer in the range of normal numbers, with the element type of `like`.
pub fn power_of_two<'k>(exponent: KernelValue<'k>, like: KernelValue<'k>) -> KernelValue<'k> {
    let format = FloatFormat::of(like);
    ((exponent + format.exponent_bias) << format.fraction_bits).bitcast(like.ty.element)
}

/// A number with about twice a float's precision, as the unevaluated sum of `high` and a much smaller `low`.
#[derive(Clone, Copy)]
pub struct DoubleWord<'k> {
    pub high: KernelValue<'k>,
    pub low: KernelValue<'k>,
}

impl<'k> DoubleWord<'k> {
    pub fn constant(like: KernelValue<'k>, [high, low]: [f64; 2]) -> Self {
        Self { high: like.like(high), low: like.like(low) }
    }

    /// The exact sum, by Dekker's Fast2Sum. `a` is zero or no smaller in exponent than `b`.
    pub fn fast_two_sum(a: KernelValue<'k>, b: KernelValue<'k>) -> Self {
        let high = a + b;
        Self { high, low: b - (high - a) }
    }

    /// This number plus one that is no greater in exponent, unless this one is zero.
    pub fn plus(self, other: Self) -> Self {
        let Self { high, low } = Self::fast_two_sum(self.high, other.high);
        Self::fast_two_sum(high, low + self.low + other.low)
    }

    pub fn scaled(self, factor: impl IntoValue<'k>) -> Self {
        let high = self.high * factor;
        let rounding_error = self.high.fma(factor, -high);
        Self { high, low: self.low.fma(factor, rounding_error) }
    }

    pub fn times(self, other: Self) -> Self {
        let Self { high, low } = self.scaled(other.high);
        Self { high, low: self.high.fma(other.low, low) }
    }
}
