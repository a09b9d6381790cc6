//! `grad` against finite differences, and training against PyTorch.

use crate::values::{load, run_all, stored};
use crate::{compile, read, workspace};
use std::collections::BTreeMap;
use tg_autodiff::{AutodiffError, differentiate};
use tg_ir::ids::StorageId;
use tg_ir::interpret::call;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op};
use tg_ir::tensor::Tensor;
use tg_ir::types::{Scalar, TensorType};

const INPUTS: [&str; 11] = [
    "s: T[]",
    "r: T[4]",
    "c: T[3, 1]",
    "a: T[3, 4]",
    "b: T[3, 4]",
    "t: T[2, 4, 3]",
    "x: T[1, 2, 11]",
    "f: T[4, 2, 3]",
    "p: T[1, 2, 5, 4]",
    "q: T[1, 4, 3, 4]",
    "z: T[3, 0]",
];

/// Expressions in the inputs, separated by `;`.
const EXPRESSIONS: &str = r#"
    -a; abs(a); exp(a); log(abs(a)); sqrt(abs(a)); rsqrt(abs(a)); tanh(a); erf(a); sin(a); cos(a); +a;
    a + r; c - r; a * a; s * c; a / (2 + c); 2 / (2 + a); 5 * a % (2 + r); floor_divide(a, 0.3); cast(a, T);
    pow(abs(a), r); pow(a, 2); pow(a, 3); pow(2, a); maximum(a, r); minimum(c, a); maximum(a, 0.1);
    where(a > 0, r, c); where(a > b, a, 1); where(true, a, r); a * cast(cast(3 * a, i32), T);
    relu(a); sigmoid(a); silu(a); gelu(a); gelu(a, tanh: true); sum(gelu([a, r]));
    sum(t); sum(t, axis: [0, 2]); mean(t, axis: 1, keepdims: true); max(t, axis: [0, 1]); min(a); max([a, r]);
    softmax(a); softmax(t, axis: [0, 2]); log_softmax(t, axis: 1); softmax(where(a >= min(a[:, 0]), b, -inf));
    cumsum(t, axis: 1); cumsum(a); cumsum(c, axis: 1); topk(t, k: 2, axis: 1)[0];
    a @ t; r @ r; t @ c; a @ r; t @ a @ t; einsum("ij,ij->j", a, b); einsum("i,jk->kij", r, a);
    einsum("ii->i", a[:, :3]); einsum("bij,jk,i->b", t, a, r); einsum("ij,ik->jk", c, a); einsum("ij,ij->i", a, c);
    conv(x, f); conv(x, f, stride: 2, pad: [[2, 1]]); conv(x, f, stride: 4); conv(x, f, stride: 3, dilation: 2);
    conv(x, f, dilation: 5); conv(x, f, dilation: 4, stride: 2); conv(x, f[:, :1], groups: 2); conv(x, x[..., :9]);
    conv(x, f, stride: 1099511627776); conv(p, p[:, :, :2, 1:], stride: [2, 1], pad: 1);
    conv(p[None], q[None, :, :2, :2, :2], pad: 1);
    max_pool(x, size: 3, stride: 2, pad: 1); max_pool(p, size: 2); max_pool(p, size: [2, 3], stride: 1, dilation: [2, 1]);
    reshape(t, [3, -1]); transpose(t, [1, 2, 0]); broadcast(c, [2, 3, 4]); concat([a, c, z, a], axis: 1);
    stack([a, b], axis: 1); pad(a, [[1, 0], [2, 3]], value: 7); a[1]; t[1:, 1:3, ::2]; x[..., 9:1:-3]; x[..., 1::4];
    a[::-1, ::-1]; a[:, 2:2]; a[:, :2] * a[:, 2:]; r[:2] * r[1:3] * r[2:] * r[:2]; a[0] * a[2] * a[:, 1:2];
    take(a, [2, 0, 2], axis: 0); take(t, iota(6) % 5 - 1, axis: 1); take(a, iota(2)); take(a, [1, 1], axis: 0) @ a[0];
    take_along_axis(a, reshape(iota(6), [3, 2]) % 3); take_along_axis(r[None], reshape(iota(6), [3, 2]));
    scatter_add(a, iota(3) * 2 - 1, b); scatter_add(a, [1, 1], s, axis: 1); dynamic_slice(t, cast(3, i32), size: 2, axis: 1);
    update(a, c, cast(2, i32), axis: 1); overwritten(a, r); sum(z) + s; softmax(z); z @ transpose(z); a on [d, _];
    dropout(3, a, rate: 0.4); dropout(3, a, rate: 0); layer_norm(a, r, b[0]); rms_norm(a, r);
    layer_norm(a, r, r, eps: 1 + s); cross_entropy(a, stack([1, -100, -1])); global_norm([a, r]);
    attention(q, p, p); attention(q, p, tanh(p), causal: true, offset: 1, scale: s);
    attention(q, q, q, mask: iota(3)[:, None] > iota(3));
    sort(a); gather_matmul(q[0], transpose(q[0], [0, 2, 1]), reshape(iota(shape(q)[1] * shape(q)[2]) % 2, shape(q)[1:3]));
    attention(q, p, tanh(p), window: 2, softcap: 0.7); attention(q, p, p, causal: true, sinks: sum(q, axis: [0, 2, 3]));
    grad(sum(tanh(a * r)), a); grad(sum(softmax(a) * b), a); grad(sum(log_softmax(a) * b), a);
    grad(cross_entropy(a, iota(3)), a); grad(sum(layer_norm(a, r, r) * b), a); grad(sum(rms_norm(a, r) * b), a);
    grad(sum(gelu(a) * silu(a) * relu(a)), a); grad(sum(sin(conv(x, f, stride: 2))), x);
    grad(sum(sin(max_pool(x, size: 2))), x); grad(sum(sin(take(a, [0, 0], axis: 0))) * max(a), a)
"#;

/// An entry that gives a weighted sum of `expression`, and then its gradient by each input.
fn weighted(expression: &str, dtype: &str) -> Entry {
    let code = expression.split('"').step_by(2).collect::<String>();
    let is_used = |input: &&str| code.split(|c: char| !c.is_alphanumeric()).any(|word| word == &input[..1]);
    let inputs: Vec<&str> = INPUTS.into_iter().filter(is_used).collect();
    let names: Vec<&str> = inputs.iter().map(|input| &input[..1]).collect();
    let text = format!(
        "const T = {dtype}; mesh {{ d: 2 }}
        fn overwritten(mut a, r) {{ a[::2, 1:3] = r[:2]; a }}
        entry main({}) {{
            let y = {expression};
            let loss = sum(y * cast(normal(1, shape(y)), T));
            output loss = loss;
            output slopes = grad(loss, [{}]);
        }}",
        inputs.join(", "),
        names.join(", ")
    );
    compile(&text, "").unwrap_or_else(|errors| panic!("{errors}")).entries.remove(0)
}

fn numbers(tensor: &Tensor) -> Vec<f64> {
    tensor.scalars().map(Scalar::as_f64).collect()
}

#[test]
fn gradients_are_the_finite_differences() {
    const STEP: f64 = 1e-6;
    let mut random = fastrand::Rng::with_seed(5);
    for expression in EXPRESSIONS.split(';') {
        let entry = weighted(expression, "f64");
        let draw = |ty: &TensorType| (0..ty.elements()).map(|_| 2.0 * random.f64() - 1.0).collect();
        let point: Vec<Vec<f64>> = entry.inputs.iter().map(|input| &input.ty).map(draw).collect();
        let outputs = |point: &[Vec<f64>]| {
            let tensors = entry.inputs.iter().zip(point).map(|(input, elements)| {
                Tensor::from_scalars(input.ty.clone(), elements.iter().copied().map(Scalar::Float))
            });
            call(&entry, &tensors.collect::<Vec<_>>(), &mut BTreeMap::new()).outputs
        };
        for (input, slopes) in outputs(&point)[1..].iter().enumerate() {
            assert_eq!(slopes.ty, entry.inputs[input].ty, "{expression}");
            for (at, slope) in numbers(slopes).into_iter().enumerate() {
                let [above, below] = [STEP, -STEP].map(|step| {
                    let mut moved = point.clone();
                    moved[input][at] += step;
                    numbers(&outputs(&moved)[0])[0]
                });
                let difference = (above - below) / (2.0 * STEP);
                assert!(
                    (slope - difference).abs() <= 1e-6 * difference.abs().max(1.0),
                    "{expression}: element {at} of {} has the slope {difference}, not {slope}",
                    entry.inputs[input].name
                );
            }
        }
    }
}

#[test]
fn narrow_gradients_have_the_types_of_their_values() {
    for expression in EXPRESSIONS.split(';').filter(|expression| !expression.contains("global_norm")) {
        let entry = weighted(expression, "bf16");
        let slopes = entry.outputs[1..].iter().map(|output| &entry.graph[output.1].ty);
        assert!(slopes.eq(entry.inputs.iter().map(|input| &input.ty)), "{expression}");
    }
}

#[test]
fn ties_kinks_and_optimizers_are_those_of_pytorch() {
    run_all(&workspace("tests/cases/training"), ["conventions", "optimizers"].into_iter());
}

#[test]
fn backward_graphs_are_lean_and_keep_their_lines() {
    let text = "
entry attend(x: f32[2, 3], mask: bool[2, 3], g: f32[2, 3]) {
    let y = softmax(where(mask, x, -inf));
    output slope = grad(sum(y * g), x);
}
entry classify(x: f32[2, 3], gain: f32[3], labels: i32[2]) {
    let h = rms_norm(x, gain);
    let loss = cross_entropy(h, labels);
    output slope = grad(loss, x);
}
entry split(x: f32[4] on [d]) {
    let y = x[:2] * x[2:] on [d];
    output slope = grad(sum(y), x);
}
entry convolve(x: f32[1, 2, 9], w: f32[4, 2, 3]) {
    let y = conv(x, w, stride: 2);
    output slope = grad(sum(y), x);
}
mesh { d: 2 }
";
    insta::assert_snapshot!(tg_ir::text::print(&compile(text, "").unwrap()));
}

const FORWARD: &str = "
param q: f64[1, 2, 3, 4];
param unused: f64[2];
entry main() {
    let y = attention(q, sin(q), cos(q), causal: true);
    let loss = sum(y * y);
    output loss = loss;
    output y = y;
}";

#[test]
fn the_pass_differentiates_a_finished_module_as_grad_does() {
    let params = [StorageId(0), StorageId(1)];
    let mut by_pass = compile(FORWARD, "").unwrap();
    differentiate(&mut by_pass, "main", "loss", &params, &Default::default()).unwrap();
    by_pass.verify().unwrap();
    let by_grad = compile(&FORWARD.replace("= y;", "= y; output slopes = grad(loss, [q, unused]);"), "").unwrap();

    let q = Tensor::from_scalars(by_pass.storage[0].ty.clone(), (0..24).map(|at| Scalar::Float(f64::from(at).sin())));
    let [got, expected] =
        [&by_pass, &by_grad].map(|module| call(&module.entries[0], &[], &mut [(params[0], q.clone())].into()).outputs);
    assert!(numbers(&got[2]).iter().all(|slope| slope.is_normal()));
    assert_eq!(got, expected);
}

#[test]
fn a_module_that_cannot_be_differentiated_is_left_alone() {
    let before = compile(FORWARD, "").unwrap();
    let refusal = |entry, loss, param| {
        let mut module = before.clone();
        let error = differentiate(&mut module, entry, loss, &[StorageId(param)], &Default::default()).unwrap_err();
        assert_eq!(module, before);
        error
    };
    assert_eq!(refusal("train", "loss", 0), AutodiffError::NoEntry("train".into()));
    assert_eq!(refusal("main", "cost", 0), AutodiffError::NoOutput("cost".into()));
    assert_eq!(refusal("main", "y", 0).to_string(), "the loss must be a scalar, but is f64[1, 2, 3, 4]");
    assert_eq!(refusal("main", "loss", 1), AutodiffError::Independent);
}

/// The greatest difference from PyTorch's losses and gradient norms over twenty steps, and the entry that took them.
fn train(dtype: &str) -> ([f64; 2], Entry) {
    let folder = workspace("tests/cases/training");
    let defines = format!("{} T={dtype}", read(folder.join("gpt.defines")));
    let mut module = crate::compile_entries(&read(workspace("examples/gpt2.tg")), &defines, &["train"]).unwrap();
    let mut storage = stored(&module, &load(&folder.join("gpt.weights.safetensors")));
    let (entry, steps) = (module.entries.remove(0), load(&folder.join("gpt.steps.safetensors")));
    let mut errors = [0.0; 2];
    for step in 0..20 {
        let batch = entry.inputs.iter().map(|input| {
            let elements = steps[&input.name].scalars().skip(step * input.ty.elements() as usize);
            Tensor::from_scalars(input.ty.clone(), elements)
        });
        let outputs = call(&entry, &batch.collect::<Vec<_>>(), &mut storage).outputs;
        for ((error, (name, _)), got) in errors.iter_mut().zip(&entry.outputs).zip(outputs) {
            let difference = (numbers(&got)[0] - numbers(&steps[name])[step]).abs();
            *error = std::cmp::max_by(*error, difference, f64::total_cmp);
        }
    }
    println!("{dtype}: the loss is off by {:.1e}, and the norm by {:.1e}", errors[0], errors[1]);
    (errors, entry)
}

#[test]
fn a_small_gpt_trains_as_in_pytorch() {
    assert!(train("f32").0.iter().all(|&error| error <= 1e-3));
}

#[test]
fn bf16_layers_train_f32_master_weights() {
    let ([loss_error, _], entry) = train("bf16");
    // One unit in the last place of a bf16 loss between 2 and 4.
    assert!(loss_error <= 1.0 / 64.0);
    for (_, node) in entry.graph.nodes() {
        match node.op {
            Op::Contract(_) => assert_eq!(entry.graph[node.operands[0]].ty.dtype.to_string(), "bf16"),
            Op::Read(_) | Op::Map(Elementwise::Sqrt) => assert_ne!(node.ty.dtype.to_string(), "bf16"),
            _ => {}
        }
    }
}
