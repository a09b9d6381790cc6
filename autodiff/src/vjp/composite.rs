//! The VJPs of [`Composite`] functions, and of the reductions to a maximum or minimum.

use crate::builder::{Operand, Tracer};
use crate::custom::{Composite, CustomGradient};
use std::f64::consts::PI;
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::types::{DType, Scalar};

/// The coefficient of the cube in the tanh approximation of GELU.
const GELU_CUBIC: f64 = 0.044715;

/// The gradient of `x`, where `y` is `function` of it.
pub fn vjp<'b, 'g>(function: &Composite, g: Tracer<'b, 'g>, y: Tracer<'b, 'g>, x: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    let builder = g.builder;
    match *function {
        Composite::Relu => g.zero_if(y.binary(Elementwise::Le, 0.0)),
        Composite::Sigmoid => g * y * (1.0 - y),
        Composite::Silu => {
            let gate = sigmoid(x);
            g * gate * (1.0 + x * (1.0 - gate))
        }
        Composite::Softplus => g * sigmoid(x),
        Composite::Log1p => g / (1.0 + x),
        Composite::Expm1 => g * x.exp(),
        Composite::Elu { alpha, width } => {
            // The exponential is kept finite where it is not taken, for the sake of second derivatives.
            let is_positive = x.is_above(0.0);
            is_positive.select(g, g * (alpha / width) * (x.zero_if(is_positive) / width).exp())
        }
        Composite::Gelu { is_tanh_approximation } => gelu(g, x, is_tanh_approximation),
        Composite::Softmax { ref axes } => y * (g - (g * y).sum(axes)),
        Composite::LogSoftmax { ref axes } => g - y.exp() * g.sum(axes),
        Composite::CrossEntropy { shifted, log_sum_exp, classes } => {
            let classes = builder.tensor(classes);
            let probabilities = (builder.tensor(shifted) - builder.tensor(log_sum_exp)).exp();
            let is_label = builder.iota(x.size(x.rank() - 1), classes.dtype()).equals(classes);
            g * is_label.select(probabilities - 1.0, probabilities)
        }
        Composite::Normalise { inverse_deviation, is_centred } => {
            // The norm removes any change of `x` along `y`, and if it centres, any change of the mean.
            let along_y = y * row_mean(g * y);
            let centred = if is_centred { g - row_mean(g) } else { g };
            builder.tensor(inverse_deviation) * (centred - along_y)
        }
        Composite::MaxPool { input, ref axes } => max_pool(g, x, builder.tensor(input), axes),
    }
}

fn sigmoid<'b, 'g>(x: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    (1.0 / (1.0 + (-x).exp())).with_gradient(CustomGradient::Composite { function: Composite::Sigmoid, x: x.id })
}

fn gelu<'b, 'g>(g: Tracer<'b, 'g>, x: Tracer<'b, 'g>, is_tanh_approximation: bool) -> Tracer<'b, 'g> {
    // GELU is `x * (1 + gate) / 2`. The gate is spelt as in the forward pass, so that the two merge.
    let gate;
    let half_slope;
    if is_tanh_approximation {
        let scale = (2.0 / PI).sqrt();
        gate = (x * (scale + GELU_CUBIC * scale * (x * x))).unary(Elementwise::Tanh);
        half_slope = (1.0 - gate * gate) * (0.5 * scale + 1.5 * GELU_CUBIC * scale * (x * x));
    } else {
        gate = (x * 0.5f64.sqrt()).unary(Elementwise::Erf);
        half_slope = (-0.5 * (x * x)).exp() * (1.0 / (2.0 * PI).sqrt());
    }
    g * (0.5 * (1.0 + gate) + x * half_slope)
}

/// The mean along the last axis, summed in f32.
fn row_mean<'b, 'g>(x: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    let last = x.rank() - 1;
    (x.widened().sum(&[last]) / x.size(last) as f64).cast(x.dtype())
}

/// Where `x` has its maximum or minimum along `axes`. A NaN is both.
fn is_extreme<'b, 'g>(reduction: Reduction, axes: &[usize], x: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    // The cast makes the reduction and the comparison see the same rounded value.
    let x = x.cast(x.dtype());
    x.equals(x.reduce(reduction, axes)).binary(Elementwise::Or, x.binary(Elementwise::Ne, x))
}

/// An equal share of `g` for each element of `x` that has the extreme.
pub fn extreme_vjp<'b, 'g>(
    reduction: Reduction,
    axes: &[usize],
    g: Tracer<'b, 'g>,
    x: Tracer<'b, 'g>,
) -> Tracer<'b, 'g> {
    let is_extreme = is_extreme(reduction, axes, x);
    let wide = g.widened();
    let ties = is_extreme.cast(wide.dtype()).sum(axes);
    (wide / ties).cast(g.dtype()).zero_unless(is_extreme)
}

/// All of a window's gradient goes to its first maximum that is not padding.
fn max_pool<'b, 'g>(g: Tracer<'b, 'g>, taps: Tracer<'b, 'g>, input: Tracer<'b, 'g>, axes: &[usize]) -> Tracer<'b, 'g> {
    let is_inside = is_not_padding(taps, input);
    let is_maximum = is_extreme(Reduction::Max, axes, taps).binary(Elementwise::And, is_inside);
    let positions = positions_in_window(taps, axes);
    let past_last: u64 = axes.iter().map(|&axis| taps.size(axis)).product();
    let first = is_maximum.select(positions, (past_last as f64).beside(positions)).reduce(Reduction::Min, axes);
    g.zero_unless(positions.equals(first))
}

/// Repeats the ops that lead from `input` to `view` on a tensor of `true`, with one batch and one channel, and pads with `false`.
fn is_not_padding<'b, 'g>(view: Tracer<'b, 'g>, input: Tracer<'b, 'g>) -> Tracer<'b, 'g> {
    let node = view.node();
    let mut shape = node.ty.shape;
    shape[..2].fill(1);
    if view.id == input.id {
        return view.builder.constant(Scalar::Int(1), DType::Bool).broadcast(&shape);
    }
    let op = match node.op {
        Op::Pad { before, .. } => Op::Pad { before, value: Scalar::Int(0) },
        window => window,
    };
    is_not_padding(view.builder.tensor(node.operands[0]), input).derive(op, shape)
}

/// The row-major number of each tap along `axes`, as i32.
fn positions_in_window<'b, 'g>(taps: Tracer<'b, 'g>, axes: &[usize]) -> Tracer<'b, 'g> {
    let mut terms = Vec::new();
    let mut stride = 1;
    for &axis in axes.iter().rev().filter(|&&axis| taps.size(axis) > 1) {
        let mut shape = vec![1; taps.rank() - axis];
        shape[0] = taps.size(axis);
        let steps = taps.builder.iota(shape[0], DType::I32).reshape(&shape);
        terms.push(if stride == 1 { steps } else { steps * stride as f64 });
        stride *= shape[0];
    }
    let sum = terms.into_iter().rev().reduce(|outer, inner| outer + inner);
    sum.unwrap_or_else(|| taps.builder.constant(Scalar::Int(0), DType::I32))
}
