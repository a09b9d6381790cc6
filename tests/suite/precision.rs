//! Splitting and rewriting add no rounding to a sum that is used in f32, and no f16 that could overflow.

use crate::folder::{Folder, tensor};
use crate::harness::json;
use tg::runtime::DType;

/// Each of three devices has two rows. Their sums are 1027, -1024 and 0, and bf16 rounds the first to 1024.
const ROWS: [f64; 6] = [1024.0, 3.0, -1024.0, 0.0, 0.0, 0.0];

/// A folder with `x: T[6, 1]` of `rows`, and `ones: T[6, 1]`, both split over three devices.
fn summing(dtype: DType, rows: &[f64], body: &str) -> Folder {
    let folder = Folder::with_model(&format!(
        "const T = {dtype}; mesh {{ a: 3 }} state w: f32[1, 1];
        entry main(x: T[6, 1] on [a, _], ones: T[6, 1] on [a, _]) {{ {body} }}"
    ));
    folder.write_tensors("in.npz", [("x", tensor(dtype, &[6, 1], rows)), ("ones", tensor(dtype, &[6, 1], &[1.0; 6]))]);
    folder
}

/// The output `y` on three devices, which must have exchanged partial sums for it.
#[track_caller]
fn split_result(folder: &Folder, flags: &str) -> Vec<f64> {
    let model = format!("model.tg -t cpu:3 --spread {flags}");
    let report = json(folder.tg(&format!("plan {model} --json")));
    let mut collectives = report["entries"][0]["collectives"].as_array().unwrap().iter();
    assert!(collectives.any(|collective| collective["kind"].as_str().unwrap().contains("reduce")), "{report}");
    folder.output(&format!("{model} --inputs in.npz"), "y")
}

#[test]
fn a_sum_that_is_used_in_f32_is_not_rounded_in_parts() {
    for (body, flags) in [
        ("output y = grad(sum(cast((x @ cast(w, T)) * ones, f32)), w);", ""),
        ("output y = cast(transpose(x) @ ones, f32);", ""),
        ("output y = sum(x * ones);", ""),
        ("output y = transpose(x) @ ones;", "--exact-math"),
    ] {
        let folder = summing(DType::Bf16, &ROWS, body);
        assert_eq!(split_result(&folder, flags), [3.0], "{body}");
    }
}

#[test]
fn a_weights_gradient_is_not_rounded_in_parts_whatever_comes_before_or_after_it() {
    for (weight, output) in [
        ("cast(w, T)", "cast(g, T)"),
        ("cast(w, T)", "where(g > 2, 3.0, 0.0)"),
        ("cumsum(cast(w, T), axis: 0)", "g"),
        ("(cast(w, T) @ cast(w + 1, T))", "g"),
    ] {
        let body = format!("let g = grad(sum(cast((x @ {weight}) * ones, f32)), w); output y = {output};");
        let folder = summing(DType::Bf16, &ROWS, &body);
        assert_eq!(split_result(&folder, ""), [3.0], "{body}");
    }
}

/// The logits are used in f32, so their matmul is widened in case it is split.
#[test]
fn a_widened_matmul_is_kept_for_the_backward_pass_in_16_bits() {
    let folder = Folder::with_model(
        "param w: f32[64, 32768];
        entry main(x: bf16[8192, 64], labels: i32[8192]) {
            w = w - grad(cross_entropy(cast(x @ cast(w, bf16), f32), labels), w);
        }",
    );
    let report = json(folder.tg("plan model.tg -t dgx-h100:1 --strategy micro_batch=8192,recompute=none --json"));
    let logits = 8192.0 * 32768.0 * 2.0;
    assert!(report["entries"][0]["peak_bytes"].as_f64().unwrap() < 1.1 * logits, "{report}");
}

#[test]
fn micro_batches_round_no_part_of_a_gradient() {
    let folder = Folder::with_model(
        "state w: f32[1, 1];
        entry main(x: bf16[6, 1]) { w = w + grad(sum(cast(x @ cast(w, bf16), f32)), w); output y = w; }",
    );
    folder.write_tensors("in.npz", [("x", tensor(DType::Bf16, &[6, 1], &ROWS))]);
    assert_eq!(folder.output("model.tg --strategy micro_batch=2 --inputs in.npz", "y"), [3.0]);
}

#[test]
fn only_activations_and_compressed_gradients_travel_in_bf16() {
    let folder = Folder::with_model(
        "mesh { a: 2 } param w: f32[512, 512] on [_, _];
        entry train(x: bf16[8192, 512] on [a, _]) { w = w - grad(sum(cast(tanh(x @ cast(w, bf16)), f32)), w); }
        entry apply(x: bf16[512, 8192] on [_, a], v: bf16[8192, 512] on [a, _]) { output y = x @ v on [_, _]; }",
    );
    let sent = |flags: &str| {
        let report = json(folder.tg(&format!("plan model.tg -t dgx-h100:2 --json {flags}")));
        report["entries"][0]["sent_bytes"].as_u64().unwrap()
    };
    // In an all-reduce of two, each sends as many elements as the tensor has.
    const ELEMENTS: u64 = 512 * 512;
    assert_eq!(sent("--entry train"), 4 * ELEMENTS);
    assert_eq!(sent("--entry train --compress bf16"), 2 * ELEMENTS);
    assert_eq!(sent("--entry apply"), 2 * ELEMENTS);
    assert!(sent("--entry apply --exact-math") > 2 * ELEMENTS);
}

#[test]
fn no_part_of_an_f16_sum_overflows_where_the_whole_does_not() {
    let rows = [60000.0, 60000.0, -60000.0, -60000.0, 3.0, 0.0];
    for body in ["output y = transpose(x) @ ones;", "output y = sum(x);"] {
        let folder = summing(DType::F16, &rows, body);
        assert_eq!(split_result(&folder, ""), [3.0], "{body}");
    }
}

/// Each has a cheaper form whose intermediate, `b @ c` or `b + c`, is beyond f16.
#[test]
fn rewrites_make_no_f16_intermediate_that_overflows() {
    const SIZE: u64 = 64;
    let full =
        |shape: &[u64], value: f64| tensor(DType::F16, shape, &vec![value; shape.iter().product::<u64>() as usize]);
    let tiny = 2.0_f64.powi(-14);
    for (expression, columns, large, expected) in
        [("(a @ b) @ c", 1, 256.0, 16384.0), ("a @ b + a @ c", SIZE, 49152.0, 384.0)]
    {
        let folder = Folder::with_model(&format!(
            "entry main(a: f16[{SIZE}, {SIZE}], b: f16[{SIZE}, {SIZE}], c: f16[{SIZE}, {columns}]) {{ output y = {expression}; }}"
        ));
        let inputs =
            [("a", full(&[SIZE, SIZE], tiny)), ("b", full(&[SIZE, SIZE], large)), ("c", full(&[SIZE, columns], large))];
        folder.write_tensors("in.npz", inputs);
        assert!(folder.output("model.tg --inputs in.npz", "y").iter().all(|&y| y == expected), "{expression}");
    }
}

/// The user wrote neither the product of the first two operands nor that of the queries and the scale.
#[test]
fn builtins_make_no_f16_intermediate_that_overflows() {
    for (expression, expected) in [
        ("einsum(\"abij,abjk,abkl->abil\", large, large, small)", 1024.0),
        ("attention(large, small, large, scale: large[0, 0, 0, 0])", 1024.0),
    ] {
        let folder = Folder::with_model(&format!(
            "entry main(large: f16[1, 1, 1, 1], small: f16[1, 1, 1, 1]) {{ output y = {expression}; }}"
        ));
        let lone = |value: f64| tensor(DType::F16, &[1; 4], &[value]);
        folder.write_tensors("in.npz", [("large", lone(1024.0)), ("small", lone(1.0 / 1024.0))]);
        assert_eq!(folder.output("model.tg --inputs in.npz", "y"), [expected], "{expression}");
    }
}
