//! Grouped matmuls and sorts, on CPUs and in the emulator, against the interpreter.

use crate::gpus::check;
use crate::harness::{plan, source, spread, verify};
use tg::runtime::{Options, Random};
use tg::{Model, Planned, SearchOptions};

use tg_virtual_gpus::{Architecture, VirtualGpus};

/// Runs a scenario on four virtual GPUs of a compute capability.
fn on_gpus(capability: u32, scenario: impl FnOnce()) {
    let output =
        VirtualGpus { architecture: Architecture(capability), ..VirtualGpus::new(4) }.run_test(scenario).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn verify_on_gpus(model: &Model, planned: &Planned) {
    check(model, &planned.compile().unwrap(), Random::weights(1), Options::default());
}

/// Routings of 2 slots for each of `tokens` rows among 5 experts.
const ROUTINGS: [&str; 3] = ["topk(x[:, :5], k: 2)[1]", "broadcast(3, [N, 2])", "topk(x[:, :2], k: 2)[1] * 3 + 1"];

/// A layer of experts and its gradients, in the plain spelling or with the builtin.
fn experts(dtype: &str, [tokens, width, hidden]: [u64; 3], routing: &str, is_plain: bool) -> Model {
    let layer = if is_plain {
        r#"let h = tanh(einsum("td,tsdf->tsf", x, take(up, ids, axis: 0)));
           let y = einsum("tsf,tsdf->tsd", h, take(down, ids, axis: 0));"#
    } else {
        "let y = gather_matmul(tanh(gather_matmul(x[:, None], up, ids)), down, ids, transposed: true);"
    };
    source(&format!(
        "const N = {tokens};
         param up: {dtype}[5, {width}, {hidden}];
         param down: {dtype}[5, {width}, {hidden}];
         entry main(x: {dtype}[N, {width}], g: f32[N, 2, {width}]) {{
             let ids = {routing};
             {layer}
             output y = y;
             output gradients = grad(sum(cast(y, f32) * g), [x, up, down]);
         }}"
    ))
}

#[test]
fn any_routing_is_right_on_one_to_four_devices() {
    for (number, routing) in (0..).zip(ROUTINGS) {
        let model = experts("f32", [75, 19, 27], routing, number == 1);
        verify(&model, &plan(&model, "cpu:1", &spread()));
        for devices in 2..=4 {
            let options = SearchOptions { scramble: Some(number * 4 + devices), ..spread() };
            assert!(verify(&model, &plan(&model, &format!("cpu:{devices}"), &options)) > 0);
        }
    }
}

#[test]
fn few_rows_and_deep_groups_are_right() {
    for (dtype, sizes) in [("f32", [2, 16, 40]), ("f32", [700, 24, 8]), ("bf16", [40, 32, 24]), ("f32", [9, 900, 21])] {
        let model = experts(dtype, sizes, ROUTINGS[0], true);
        verify(&model, &plan(&model, "cpu:1", &spread()));
    }
}

#[test]
fn rows_past_the_last_run_give_zeros() {
    let model = source(
        "param w: f32[3, 12, 20];
         entry main(x: f32[100, 12]) {
             let y = grouped_matmul(x, w, stack([41, 0, 20]));
             output y = y;
             output gradients = grad(sum(sin(y)), [x, w]);
         }",
    );
    for devices in 1..=3 {
        verify(&model, &plan(&model, &format!("cpu:{devices}"), &spread()));
    }
}

#[test]
fn hopper_runs_them_on_tensor_cores() {
    let cases = [
        ("dgx-h100:1", "bf16", [170, 64, 128], ROUTINGS[0]),
        ("dgx-h100:1", "bf16", [170, 64, 64], ROUTINGS[1]),
        ("dgx-h100:4", "f32", [40, 16, 16], ROUTINGS[2]),
        ("dgx-h100:1", "bf16", [2, 64, 32], ROUTINGS[0]),
    ];
    on_gpus(90, || check_on_gpus(&cases));
}

#[test]
fn so_does_ampere() {
    let cases = [("dgx-a100:2", "bf16", [50, 64, 64], ROUTINGS[2]), ("dgx-a100:3", "f32", [40, 19, 27], ROUTINGS[1])];
    on_gpus(80, || check_on_gpus(&cases));
}

fn check_on_gpus(cases: &[(&str, &str, [u64; 3], &str)]) {
    for &(topology, dtype, sizes, routing) in cases {
        let model = experts(dtype, sizes, routing, false);
        let planned = plan(&model, topology, &spread());
        let kernels = planned.outline().kernels.iter();
        let ragged =
            kernels.filter(|kernel| kernel.nest.matmul(false).is_some_and(|matmul| matmul.depth_range.is_some()));
        let configs: Vec<String> = ragged.map(|kernel| kernel.config.to_string()).collect();
        assert!(
            !configs.is_empty() && (dtype == "f32" || configs.iter().all(|config| config.contains("pipelined"))),
            "{configs:?}"
        );
        verify_on_gpus(&model, &planned);
    }
}

#[test]
fn looked_up_experts_cost_about_what_a_batched_matmul_does() {
    let figures = |body: &str| {
        let text = format!(
            "param w: bf16[64, 2048, 1024]; entry main(x: bf16[32768, 2048], ids: i32[32768]) {{ output y = {body}; }}"
        );
        let planned = plan(&source(&text), "dgx-h100:1", &SearchOptions::default());
        [planned.outline().entries[0].predicted.0, planned.outline().programs[0].arena.0 as f64]
    };
    let batched = figures("reshape(x, [64, 512, 2048]) @ w");
    let picked = figures(r#"einsum("tk,tkn->tn", x, take(w, ids, axis: 0))"#);
    assert!(picked[0] < 2.0 * batched[0] && picked[1] < 2.0 * batched[1], "{picked:?} against {batched:?}");
}

#[test]
fn sorts_are_stable_at_any_length() {
    for model in sorts() {
        verify(&model, &plan(&model, "cpu:2", &spread()));
    }
    on_gpus(90, || sorts().for_each(|model| verify_on_gpus(&model, &plan(&model, "dgx-h100:1", &spread()))));
}

fn sorts() -> impl Iterator<Item = Model> {
    let cases = [("f32", [3, 1000], 1), ("i8", [131, 2], 0), ("bf16", [2, 65], 1), ("bool", [4, 7], 1)];
    cases.into_iter().map(|(dtype, shape, axis)| {
        source(&format!(
            "entry main(x: f32{shape:?}) {{
                 let keys = cast(where(x > 1, nan, cast(cast(x * 9, i32), f32)), {dtype});
                 output up = argsort(keys, axis: {axis});
                 output down = argsort(keys, axis: {axis}, descending: true);
             }}"
        ))
    })
}

#[test]
fn some_groups_of_a_gradient_are_those_of_the_whole() {
    for part in ["g[3:5]", "take(g * 2, [9, 4], axis: 0)", "sum(g, axis: 0)"] {
        let model = source(&format!(
            "param w: f32[16, 64, 64];
             entry main(x: f32[32, 64], ids: i32[32]) {{
                 let g = grad(sum(tanh(gather_matmul(x, w, ids))), w);
                 output part = {part};
             }}"
        ));
        verify(&model, &plan(&model, "cpu:1", &spread()));
    }
}
