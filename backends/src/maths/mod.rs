//! The elementwise functions, written once for every target and any number of lanes.
//!
//! They use only IEEE 754 arithmetic and fused multiply-adds, so the same input gives the same bits on a CPU and a GPU.
//! The polynomials are near-minimax fits at Chebyshev nodes; `docs/kernels.md` has the error bounds.

mod convert;
mod division;
mod exponential;
mod float;
mod logarithm;
mod trigonometric;

pub use convert::{cast, narrow, widen};
pub use exponential::{approx_exp, exp, exp_of_nonpositive};
pub use logarithm::log;

use crate::builder::{ElementType, KernelValue};
use tg_ir::op::{Elementwise, SPLIT_MIX};
use tg_ir::types::DType;

/// [`Elementwise::apply`]. The first operand has the type `from`, and the result the type `to`.
pub fn apply<'k>(function: Elementwise, operands: &[KernelValue<'k>], from: DType, to: DType) -> KernelValue<'k> {
    use Elementwise::*;
    let x = operands[0];
    // A unary function does not use it.
    let y = operands.get(1).copied().unwrap_or(x);
    let result = match function {
        // These cannot leave the range of the result's type.
        Broadcast => return x,
        Cast => return cast(x, from, to),
        Select => return x.select(y, operands[2]),
        Eq => return x.eq(y),
        Ne => return x.ne(y),
        Lt if from == DType::Bool => return !x & y,
        Le if from == DType::Bool => return !x | y,
        Lt => return x.lt(y),
        Le => return x.le(y),
        Max | Min => return max_or_min(function, x, y),

        Neg => -x,
        Abs => x.abs(),
        Exp => exponential::exp(x),
        Log => logarithm::log(x),
        Sqrt => x.sqrt(),
        Rsqrt => x.like(1.0) / x.sqrt(),
        Tanh => exponential::tanh(x),
        Erf => exponential::erf(x),
        Sin => trigonometric::sin(x),
        Cos => trigonometric::cos(x),
        Not => !x,
        And => x & y,
        Or => x | y,
        Add => x + y,
        Sub => x - y,
        Mul => x * y,
        Div => x / y,
        FloorDiv => division::floor_divide(x, y).quotient,
        Mod => division::floor_divide(x, y).remainder,
        Pow if from.is_float() => logarithm::pow(x, y),
        Pow => integer_power(x, y),
        Index => wrap_and_clamp_index(x, y, operands[2]),
        Hash => split_mix_64(x, y),
    };
    // Bytes are computed in 32 bits, and have to wrap round as bytes.
    if matches!(to, DType::I8 | DType::U8) { widen(narrow(result, to), to) } else { result }
}

/// `x` to the power of a constant, if a few multiplications give it with the special cases of `pow`.
pub fn small_power(x: KernelValue<'_>, exponent: f64) -> Option<KernelValue<'_>> {
    match exponent {
        -1.0 => Some(x.like(1.0) / x),
        1.0 => Some(x),
        2.0 => Some(x * x),
        3.0 => Some(x * x * x),
        _ => None,
    }
}

/// The result is NaN if either operand is.
fn max_or_min<'k>(function: Elementwise, mut x: KernelValue<'k>, mut y: KernelValue<'k>) -> KernelValue<'k> {
    // A constant goes second, where the test for NaN folds away.
    if x.is_constant() {
        std::mem::swap(&mut x, &mut y);
    }
    let is_max = function == Elementwise::Max;
    if x.ty.element == ElementType::Bool {
        return if is_max { x | y } else { x & y };
    }
    let result = if is_max { x.at_least(y) } else { x.at_most(y) };
    if x.ty.element.is_float() { result.replace_if(y.is_nan(), y) } else { result }
}

/// Counts a negative index from the end, and clamps the result to `0..=last`.
fn wrap_and_clamp_index<'k>(index: KernelValue<'k>, size: KernelValue<'k>, last: KernelValue<'k>) -> KernelValue<'k> {
    // In 64 bits the sum is exact: a negative index plus a negative size may not wrap.
    let wide_index = index.to(ElementType::I64);
    let size = size.to(ElementType::I64);
    let last = last.to(ElementType::I64);
    let wrapped = wide_index.replace_if(wide_index.lt(0), wide_index + size);
    wrapped.at_most(last).at_least(0).to(index.ty.element)
}

/// Exponentiation by squaring.
fn integer_power<'k>(base: KernelValue<'k>, exponent: KernelValue<'k>) -> KernelValue<'k> {
    let k = base.k;
    let [base, exponent] = base.broadcast_with(exponent);
    // Only 1 and -1 have whole negative powers, which depend on the parity alone.
    let usable_exponent = exponent.replace_if(exponent.lt(0), exponent & 1);
    let power = k.variable(base.like(1));
    let square = k.variable(base);
    let remaining_bits = k.variable(usable_exponent);
    k.while_loop(
        || remaining_bits.get().ne(0).any(),
        || {
            power.set(power.get().replace_if((remaining_bits.get() & 1).ne(0), power.get() * square.get()));
            square.set(square.get() * square.get());
            remaining_bits.set(remaining_bits.get() >> 1);
        },
    );
    power.get().replace_if(exponent.lt(0) & base.abs().ne(1), 0)
}

/// The output of SplitMix64 that has the index `counter`, from the seed `key`.
fn split_mix_64<'k>(key: KernelValue<'k>, counter: KernelValue<'k>) -> KernelValue<'k> {
    let [increment, first_multiplier, second_multiplier] = SPLIT_MIX;
    let state = key + (counter + 1) * increment;
    let state = (state ^ (state >> 30)) * first_multiplier;
    let state = (state ^ (state >> 27)) * second_multiplier;
    state ^ (state >> 31)
}
