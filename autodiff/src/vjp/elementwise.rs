//! The VJPs of elementwise functions.

use crate::builder::{Operand, Tracer};
use std::f64::consts::PI;
use tg_ir::op::Elementwise;

/// One gradient for each operand that can have one. Those that nothing needs are dropped later.
pub fn vjp<'b, 'g>(
    function: Elementwise,
    g: Tracer<'b, 'g>,
    y: Tracer<'b, 'g>,
    operands: &[Tracer<'b, 'g>],
) -> Vec<Option<Tracer<'b, 'g>>> {
    match *operands {
        [x] => vec![Some(unary(function, g, y, x))],
        [a, b] => binary(function, g, y, a, b).map(Some).into(),
        [condition, _, _] if function == Elementwise::Select => {
            vec![None, Some(g.zero_unless(condition)), Some(g.zero_if(condition))]
        }
        _ => unreachable!("{function} gives no float"),
    }
}

fn unary<'b, 'g>(function: Elementwise, g: Tracer<'b, 'g>, y: Tracer<'b, 'g>, x: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    match function {
        Elementwise::Neg => -g,
        Elementwise::Abs => {
            let is_positive = x.is_above(0.0);
            let is_negative = x.is_below(0.0);
            is_positive.select(g, (-g).zero_unless(is_negative))
        }
        Elementwise::Exp => g * y,
        Elementwise::Log => g / x,
        Elementwise::Sqrt => 0.5 * g / y,
        Elementwise::Rsqrt => -0.5 * g * (y * y * y),
        Elementwise::Tanh => g * (1.0 - y * y),
        Elementwise::Erf => g * (2.0 / PI.sqrt() * (-x * x).exp()),
        Elementwise::Sin => g * x.unary(Elementwise::Cos),
        Elementwise::Cos => -g * x.unary(Elementwise::Sin),
        _ => unreachable!("{function} gives no float"),
    }
}

fn binary<'b, 'g>(
    function: Elementwise,
    g: Tracer<'b, 'g>,
    y: Tracer<'b, 'g>,
    a: Tracer<'b, 'g>,
    b: Tracer<'b, 'g>,
) -> [Tracer<'b, 'g>; 2] {
    match function {
        Elementwise::Add => [g, g],
        Elementwise::Sub => [g, -g],
        Elementwise::Mul => [g * b, g * a],
        Elementwise::Div => [g / b, -g * (y / b)],
        Elementwise::FloorDiv => [g.builder.zeros(&g.ty()); 2],
        Elementwise::Mod => [g, -g * a.binary(Elementwise::FloorDiv, b)],
        Elementwise::Pow => [power_by_base(g, a, b), power_by_exponent(g, y, a, b)],
        Elementwise::Max => to_greater(g, a, b),
        // The lesser of `a` and `b` wins exactly where the greater of `b` and `a` does.
        Elementwise::Min => to_greater(g, b, a),
        _ => unreachable!("{function} gives no float"),
    }
}

/// All of `g` for the greater of the two, or half for each at a tie.
fn to_greater<'b, 'g>(g: Tracer<'b, 'g>, a: Tracer<'b, 'g>, b: Tracer<'b, 'g>) -> [Tracer<'b, 'g>; 2] {
    let share = a.equals(b).select(0.5 * g, g);
    [share.zero_if(a.is_below(b)), share.zero_if(a.is_above(b))]
}

/// It is 0 where the exponent is, even for a base of 0, where the formula would give NaN.
fn power_by_base<'b, 'g>(g: Tracer<'b, 'g>, base: Tracer<'b, 'g>, exponent: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    let is_zero = match exponent.as_constant() {
        Some(2.0) => return g * (2.0 * base),
        Some(constant) if constant != 0.0 => None,
        _ => Some(exponent.equals(0.0)),
    };
    let gradient = g * (exponent * base.binary(Elementwise::Pow, exponent - 1.0));
    is_zero.map_or(gradient, |is_zero| gradient.zero_if(is_zero))
}

/// It is 0 where the base is and the power is finite, where the formula would give NaN or -inf.
fn power_by_exponent<'b, 'g>(
    g: Tracer<'b, 'g>,
    y: Tracer<'b, 'g>,
    base: Tracer<'b, 'g>,
    exponent: Tracer<'b, 'g>,
) -> Tracer<'b, 'g> {
    let has_zero_base = base.equals(0.0);
    let is_finite = 0.0.beside(exponent).binary(Elementwise::Le, exponent);
    let vanishes = has_zero_base.binary(Elementwise::And, is_finite);
    g * (y * base.unary(Elementwise::Log)).zero_if(vanishes)
}
