//! Every elementwise function and cast, on every type, against `Elementwise::apply`.

use crate::nest_builder::TestNestBuilder;
use crate::run::{self, CPU, GPU};
use fastrand::Rng;
use std::f64::consts::FRAC_PI_2;
use strum::VariantArray;
use tg_ir::kernel::{ExprKind, LoopRole, Nest};
use tg_ir::op::Elementwise;
use tg_ir::types::{DType, Scalar};

/// The most units in the last place by which a result may differ from the f64 reference, rounded to its type.
fn ulp_bound(function: Elementwise) -> u64 {
    use Elementwise::*;
    match function {
        Exp | Log | Rsqrt | Erf | Pow => 1,
        Sin | Cos => 2,
        Tanh => 3,
        _ => 0,
    }
}

fn special_values(dtype: DType) -> Vec<Scalar> {
    let floats = [
        [0.0, 1.0, 2.0, 3.0, 0.5, 0.1, 2.5, f64::INFINITY, f64::NAN],
        [1e-45, 1e-39, 5e-324, 1e-310, f32::MAX.into(), f64::MAX, 65520.0, 255.5, 1.00390625],
        // The limits of `exp` and of the integers, and the f32 and the f64 that are nearest to multiples of π/2.
        [88.7, 103.9, 709.7, 745.1, 2f64.powi(31), 2f64.powi(63), 7.729179e28, 5.319372648326541e255, FRAC_PI_2],
    ];
    let integers = [0, 1, 2, 3, 7, 127, 128, 255, (1 << 24) + 1, i32::MAX.into(), 1 << 31, (1 << 53) + 1, i64::MAX];
    let values: Vec<Scalar> = match dtype.is_float() {
        true => floats.concat().into_iter().flat_map(|x| [x, -x]).map(Scalar::Float).collect(),
        false => integers.into_iter().flat_map(|n| [n, -n]).chain([i64::MIN]).map(Scalar::Int).collect(),
    };
    let mut values: Vec<Scalar> = values.into_iter().map(|value| value.cast(dtype)).collect();
    values.sort();
    values.dedup();
    values
}

fn random_value(dtype: DType, rng: &mut Rng) -> Scalar {
    let signed = rng.f64() * 2.0 - 1.0;
    match rng.u8(..6) {
        0 | 1 => Scalar::read(dtype, &rng.u64(..).to_le_bytes()[..dtype.size() as usize]),
        2 => Scalar::Float(1.0 + signed * 0.5f64.powi(rng.i32(0..12))).cast(dtype),
        3 => Scalar::Float((signed * 1000.0).round() * FRAC_PI_2).cast(dtype),
        _ => Scalar::Float(signed * 2f64.powi(rng.i32(-4..11))).cast(dtype),
    }
}

/// Three columns of arguments: every pair of special values, and then `count` random rows.
fn arguments(dtype: DType, count: usize) -> [Vec<Scalar>; 3] {
    let special = special_values(dtype);
    let mut rng = Rng::with_seed(1);
    let pairs = special.iter().flat_map(|&x| special.iter().map(move |&y| [x, y]));
    let mut rows: Vec<[Scalar; 3]> = pairs.map(|[x, y]| [x, y, special[rng.usize(..special.len())]]).collect();
    rows.extend((0..count).map(|_| [0; 3].map(|_| random_value(dtype, &mut rng))));
    [0, 1, 2].map(|column| rows.iter().map(|row| row[column]).collect())
}

/// A nest that stores every function that takes `dtype`, and every cast of it.
pub fn all_functions(dtype: DType, count: usize) -> Nest {
    let mut builder = TestNestBuilder::new(&[(LoopRole::Parallel, count as u64)]);
    let [x, y, z] = [0; 3].map(|_| builder.load(dtype, &[1]));
    let condition = builder.map(Elementwise::Lt, &[y, z]);
    for &function in Elementwise::VARIANTS {
        let operands =
            if function == Elementwise::Select { &[condition, x, y] } else { &[x, y, z][..function.arity()] };
        if function.result(&operands.iter().map(|&operand| builder.dtype(operand)).collect::<Vec<_>>()).is_some() {
            let value = builder.map(function, operands);
            builder.store(value, &[1]);
        }
    }
    for power in [-1, 1, 2, 3].into_iter().filter(|_| dtype.is_float()) {
        let power = builder.constant(power, dtype);
        let value = builder.map(Elementwise::Pow, &[x, power]);
        builder.store(value, &[1]);
    }
    for &to in DType::VARIANTS {
        let value = builder.cast(x, to);
        builder.store(value, &[1]);
    }
    builder.nest
}

/// How many steps of `dtype` lie between two values. Only NaN is near NaN, and only the same zero is near a zero.
fn ulp_distance(a: Scalar, b: Scalar, dtype: DType) -> u64 {
    let x = a.as_f64();
    let y = b.as_f64();
    if a == b || (x.is_nan() && y.is_nan()) {
        return 0;
    }
    if !dtype.is_float() || x.is_nan() || y.is_nan() || x.signum() != y.signum() {
        return u64::MAX;
    }
    magnitude_bits(x, dtype).abs_diff(magnitude_bits(y, dtype))
}

fn magnitude_bits(value: f64, dtype: DType) -> u64 {
    let mut bytes = [0; 8];
    Scalar::Float(value.abs()).write(dtype, &mut bytes[..dtype.size() as usize]);
    u64::from_le_bytes(bytes)
}

fn check(dtype: DType, count: usize) {
    let mut buffers = arguments(dtype, count).to_vec();
    let nest = all_functions(dtype, buffers[0].len());
    buffers.resize(nest.buffers.len(), vec![Scalar::Int(0); buffers[0].len()]);
    let [on_cpu, on_gpu] = [CPU, GPU].map(|processor| run::run(&nest, processor, &buffers));
    nest.evaluate(&mut buffers);
    for store in &nest.stores {
        let buffer = store.address.buffer;
        let to = nest.buffers[buffer].dtype;
        let ExprKind::Map(function, _) = nest.exprs[store.value.index()].kind else { panic!("not a function") };
        for (at, &expected) in buffers[buffer].iter().enumerate() {
            let got = on_cpu[buffer][at];
            let x = buffers[0][at];
            let y = buffers[1][at];
            // The reference does not say which of two zeros is the greater.
            let either_zero = matches!(function, Elementwise::Max | Elementwise::Min)
                && got.as_f64() == expected.as_f64()
                && to.is_float();
            let allowed = if to.is_float() { ulp_bound(function) } else { 0 };
            assert!(
                either_zero || ulp_distance(got, expected, to) <= allowed,
                "{function}({x}, {y}) from {dtype} to {to} is {got}, not {expected}"
            );
            assert_eq!(
                ulp_distance(got, on_gpu[buffer][at], to),
                0,
                "the GPU differs on {function}({x}, {y}) in {dtype}"
            );
        }
    }
}

/// `TG_SEEDS` lengthens these runs too.
fn samples() -> usize {
    crate::reference::seeds(8).count() * 1000 + 1
}

#[test]
fn single_precision() {
    check(DType::F32, samples());
}

#[test]
fn double_precision() {
    check(DType::F64, samples());
}

#[test]
fn narrow_floats() {
    [DType::Bf16, DType::F16].into_iter().for_each(|dtype| check(dtype, 500));
}

#[test]
fn integers_and_bools() {
    DType::VARIANTS.iter().filter(|dtype| !dtype.is_float()).for_each(|&dtype| check(dtype, 500));
}
