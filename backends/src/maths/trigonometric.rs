//! Sine and cosine, accurate for every finite argument.

use super::float::{FloatFormat, Polynomial, by_precision, round_product, subtract_multiple, to_bits};
use crate::builder::{ElementType, KernelValue};
use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

/// `(sin(r) - r) / r³` in r², for |r| up to a little over π/4.
const SIN_TAIL: Polynomial = Polynomial {
    single: &[-0.16666667, 0.008333332, -0.0001983999, 2.7237577e-6],
    double: &[
        -0.16666666666666666,
        0.008333333333333331,
        -0.0001984126984126402,
        2.7557319218542833e-6,
        -2.5052105961377e-8,
        1.605848950955874e-10,
        -7.584263996034069e-13,
    ],
};

/// `(cos(r) - 1) / r²` in r², over the same range.
const COS_TAIL: Polynomial = Polynomial {
    single: &[-0.5, 0.04166665, -0.0013887483, 2.4450232e-5],
    double: &[
        -0.5,
        0.04166666666666663,
        -0.0013888888888879001,
        2.4801587292340917e-5,
        -2.755731510594113e-7,
        2.0875815217557373e-9,
        -1.1363866153845664e-11,
    ],
};

/// The binary digits of 2/π after the point, as far as the greatest f64 needs them.
#[rustfmt::skip]
const TWO_OVER_PI: [u64; 19] = [
    0xa2f9_836e_4e44_1529, 0xfc27_57d1_f534_ddc0, 0xdb62_9599_3c43_9041, 0xfe51_63ab_debb_c561,
    0xb724_6e3a_424d_d2e0, 0x0649_2eea_09d1_921c, 0xfe1d_eb1c_b129_a73e, 0xe882_35f5_2ebb_4484,
    0xe99c_7026_b45f_7e41, 0x3991_d639_8353_39f4, 0x9c84_5f8b_bdf9_283b, 0x1ff8_97ff_de05_980f,
    0xef2f_118b_5a0a_6d1f, 0x6d36_7ecf_27cb_09b7, 0x4f46_3f66_9e5f_ea2d, 0x7527_bac7_ebe5_f17b,
    0x3d07_39f7_8a52_92ea, 0x6bfb_5fb1_1f8d_5d08, 0x5603_3046_fc7b_6bab,
];

/// An angle as `quadrant * π/2 + remainder`. Only the last two bits of the quadrant, an integer, are right.
struct ReducedAngle<'k> {
    quadrant: KernelValue<'k>,
    remainder: KernelValue<'k>,
}

pub fn sin(x: KernelValue<'_>) -> KernelValue<'_> {
    let sine = reduce_angle(x.abs()).sine();
    // The sign bit is tested, so that the sine of -0 is -0.
    sine.replace_if(to_bits(x).lt(0), -sine)
}

pub fn cos(x: KernelValue<'_>) -> KernelValue<'_> {
    let angle = reduce_angle(x.abs());
    ReducedAngle { quadrant: angle.quadrant + 1, ..angle }.sine()
}

impl<'k> ReducedAngle<'k> {
    fn sine(&self) -> KernelValue<'k> {
        let r = self.remainder;
        let r_squared = r * r;
        let sin_tail = SIN_TAIL.evaluate(r_squared);
        let cos_tail = COS_TAIL.evaluate(r_squared);
        let is_even_quadrant = (self.quadrant & 1).eq(0);
        let in_upper_half = is_even_quadrant.select(sin_tail.fma(r_squared * r, r), cos_tail.fma(r_squared, 1.0));
        in_upper_half.replace_if((self.quadrant & 2).ne(0), -in_upper_half)
    }
}

/// Reduces an angle that is not negative: by three terms of π/2, or on a slow path if it is too large for those.
fn reduce_angle(x: KernelValue<'_>) -> ReducedAngle<'_> {
    let k = x.k;
    let quarter_turns = round_product(x, FRAC_2_PI);
    let half_pi = by_precision(
        x,
        [f64::from(FRAC_PI_2 as f32), -4.371139e-8, -1.7151245e-15],
        [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33],
    );
    let fast_remainder = subtract_multiple(x, quarter_turns.float, &half_pi);
    let quadrant = k.variable(quarter_turns.integer);
    let remainder = k.variable(fast_remainder);

    let fast_path_limit = 2f64.powi(by_precision(x, 17, 40));
    let is_large = x.gt(fast_path_limit) & x.lt(f64::INFINITY);
    k.when(is_large.any(), || {
        let max_skipped_words = by_precision(x, 2, 16);
        let exact = payne_hanek(is_large.select(x, 1.0).to(ElementType::F64), max_skipped_words);
        quadrant.set(is_large.select(exact.quadrant.to(quadrant.ty.element), quadrant.get()));
        remainder.set(is_large.select(exact.remainder.to(x.ty.element), remainder.get()));
    });
    ReducedAngle { quadrant: quadrant.get(), remainder: remainder.get() }
}

/// The range reduction of Payne and Hanek, for an f64 of at least 1. The digits of 2/π that only add whole turns are
/// skipped, and a window of the next 192 is multiplied by the significand in integers.
fn payne_hanek(x: KernelValue<'_>, max_skipped_words: usize) -> ReducedAngle<'_> {
    let FloatFormat { fraction_bits, exponent_bias } = FloatFormat::DOUBLE;
    let implicit_one = 1u64 << fraction_bits;
    let significand = (to_bits(x) & (implicit_one - 1)) | implicit_one;
    // A word of zeros stands before the point. The window keeps two bits above the product's point, for the quadrant.
    let skipped_bits = (to_bits(x) >> fraction_bits) - (exponent_bias + fraction_bits + 2 - 64);
    let words = skip_words(skipped_bits, max_skipped_words);
    let shift = skipped_bits & 63;
    // Two shifts to the right, since one by 64 bits would be poison.
    let window = |index: usize| (words[index] << shift) | (words[index + 1] >> 1 >> (shift ^ 63));

    // The top 128 bits of the product, modulo whole turns. Flipping the sign bits makes the comparison unsigned.
    let carried_in = mul_high(significand, window(2));
    let low = significand * window(1) + carried_in;
    let carry = (low ^ i64::MIN).lt(carried_in ^ i64::MIN).zero_extend(ElementType::I64);
    let high = significand * window(0) + mul_high(significand, window(1)) + carry;

    // The top two bits are the quadrant. Taking the fraction below them as signed rounds the quadrant to the nearest.
    let fraction_high = ((high << 2) | (low >> 62)).to(ElementType::F64);
    let fraction_low = (low << 2 >> 1).to(ElementType::F64);
    let quadrant = (high + (1u64 << 61)) >> 62;
    let fraction = fraction_low.fma(2f64.powi(-63), fraction_high);
    ReducedAngle { quadrant, remainder: fraction * (FRAC_PI_2 * 2f64.powi(-64)) }
}

/// The four words of 2/π that the window overlaps. Each lane may skip a different number, so this is a barrel shifter
/// of selects, which needs neither a table in memory nor a gather.
fn skip_words(skipped_bits: KernelValue<'_>, max_skipped_words: usize) -> Vec<KernelValue<'_>> {
    const WINDOW_WORDS: usize = 4;
    let digits = [0].into_iter().chain(TWO_OVER_PI).take(max_skipped_words + WINDOW_WORDS);
    let mut words: Vec<KernelValue> = digits.map(|word| skipped_bits.like(word)).collect();
    for bit in (0..=max_skipped_words.ilog2()).rev() {
        let distance = 1 << bit;
        let skips = (skipped_bits & (64 << bit)).ne(0);
        // The later rounds skip fewer than `distance` words in all.
        words.truncate(WINDOW_WORDS - 1 + 2 * distance);
        for index in 0..words.len().saturating_sub(distance) {
            words[index] = skips.select(words[index + distance], words[index]);
        }
        words.truncate(WINDOW_WORDS - 1 + distance);
    }
    words
}

/// The upper half of the product of two unsigned i64.
fn mul_high<'k>(a: KernelValue<'k>, b: KernelValue<'k>) -> KernelValue<'k> {
    let a_high = a >> 32;
    let a_low = a & u32::MAX;
    let b_high = b >> 32;
    let b_low = b & u32::MAX;
    let middle = a_high * b_low + ((a_low * b_low) >> 32);
    a_high * b_high + (middle >> 32) + ((a_low * b_high + (middle & u32::MAX)) >> 32)
}
