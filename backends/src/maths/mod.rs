//! The elementwise functions, written once for every target and any number of lanes.
//!
//! They use only IEEE 754 arithmetic and fused multiply-adds, so the same input gives the same bits on a CPU and a GPU.
//! The polynomials are near-minimax fits at Chebyshev nodes; `docs/kernels.md` has the error bounds.

mod convert;
mod division;
mod exponential;
mod float;
mod trigonometric;

pub use convert::{cast, narrow, widen};
pub use exponential::{exp, log, rough_exp, small_exp};

use crate::builder::{Element, Value};
use tg_ir::op::{Elementwise, SPLIT_MIX};
use tg_ir::types::DType;

/// [`Elementwise::apply`]. The first operand has the type `from`, and the result the type `to`.
pub fn apply<'k>(function: Elementwise, operands: &[Value<'k>], from: DType, to: DType) -> Value<'k> {
    use Elementwise::*;
    let (x, y) = (operands[0], operands[operands.len().min(2) - 1]);
    let result = match function {
        Broadcast => return x,
        Cast => return cast(x, from, to),
        Select => return x.select(y, operands[2]),
        Eq => return x.eq(y),
        Ne => return x.ne(y),
        Lt if from == DType::Bool => return !x & y,
        Le if from == DType::Bool => return !x | y,
        Lt => return x.lt(y),
        Le => return x.le(y),
        Max | Min => return extreme(function == Max, x, y),
        Neg => -x,
        Abs => x.abs(),
        Exp => exponential::exp(x),
        Log => exponential::log(x),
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
        FloorDiv => division::divide(x, y).0,
        Mod => division::divide(x, y).1,
        Pow if from.is_float() => exponential::pow(x, y),
        Pow => integer_power(x, y),
        Index => {
            // The sum is exact: a negative index plus a negative size may not wrap.
            let [i, size, last] = [x, y, operands[2]].map(|operand| operand.to(Element::I64));
            i.unless(i.lt(0), i + size).at_most(last).at_least(0).to(x.ty.element)
        }
        Hash => split_mix(x, y),
    };
    if matches!(to, DType::I8 | DType::U8) { widen(narrow(result, to), to) } else { result }
}

/// `x` to the power of a constant, if a few multiplications give it with the special cases of `pow`.
pub fn small_power(x: Value<'_>, exponent: f64) -> Option<Value<'_>> {
    match exponent {
        -1.0 => Some(x.like(1.0) / x),
        1.0 => Some(x),
        2.0 => Some(x * x),
        3.0 => Some(x * x * x),
        _ => None,
    }
}

fn extreme<'k>(greatest: bool, x: Value<'k>, y: Value<'k>) -> Value<'k> {
    // A constant goes second, where the test for NaN folds away.
    let (x, y) = if x.is_constant() { (y, x) } else { (x, y) };
    let chosen = match (x.ty.element, greatest) {
        (Element::Bool, true) => x | y,
        (Element::Bool, false) => x & y,
        (_, true) => x.at_least(y),
        (_, false) => x.at_most(y),
    };
    if x.ty.element.is_float() { chosen.unless(y.is_nan(), y) } else { chosen }
}

fn integer_power<'k>(x: Value<'k>, y: Value<'k>) -> Value<'k> {
    let (k, x, y) = (x.k, y.like(x), x.like(y));
    // Only 1 and -1 have whole negative powers, which depend on the parity alone.
    let [power, square, bits] = [x.like(1), x, y.unless(y.lt(0), y & 1)].map(|initial| k.variable(initial));
    k.repeat_while(
        || bits.get().ne(0).any(),
        || {
            power.set(power.get().unless((bits.get() & 1).ne(0), power.get() * square.get()));
            square.set(square.get() * square.get());
            bits.set(bits.get() >> 1);
        },
    );
    power.get().unless(y.lt(0) & x.abs().ne(1), 0)
}

fn split_mix<'k>(key: Value<'k>, counter: Value<'k>) -> Value<'k> {
    let state = key + (counter + 1) * SPLIT_MIX[0];
    let state = (state ^ (state >> 30)) * SPLIT_MIX[1];
    let state = (state ^ (state >> 27)) * SPLIT_MIX[2];
    state ^ (state >> 31)
}
