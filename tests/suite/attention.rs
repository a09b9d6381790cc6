//! The attention op: its kernels and splits against the interpreter, and its meaning against plain ops.

use crate::harness::{kinds, plan, source, spread, verify};
use tg::{Model, SearchOptions};
use tg_ir::kernel::NestKind;
use tg_ir::plan::{InstructionKind, Plan};

/// Sizes that are ragged for every tile, with each way of hiding keys, forward and backward.
pub fn programs(dtype: &str) -> Vec<Model> {
    let cases = [
        ([2, 4, 2], [70, 70, 24], "causal: true"),
        ([1, 3, 1], [1, 130, 64], "causal: true, offset: at"),
        ([1, 2, 2], [19, 5, 7], "causal: true, offset: -3, mask: keep"),
        ([1, 1, 1], [33, 49, 144], "scale: -0.1"),
        ([2, 2, 1], [150, 150, 16], "window: 37, softcap: 1.5, sinks: sinks"),
        ([2, 2, 2], [140, 140, 16], "causal: true, segments: floor_divide(iota(140) + rows[:, None] * 9, 70)"),
        ([3, 2, 1], [2, 200, 8], "offset: at + rows * 50, window: 70, segments: (iota(200) + rows[:, None]) % 2"),
        ([1, 2, 1], [20, 20, 8], "segments: floor_divide(iota(20), 7)[None], sinks: sinks"),
    ];
    let program = |([b, h, g], [q, k, d], settings): ([u64; 3], [u64; 3], &str)| {
        source(&format!(
            "entry main(q: {dtype}[{b}, {h}, {q}, {d}], k: {dtype}[{b}, {g}, {k}, {d}], v: {dtype}[{b}, {g}, {k}, {d}],
                        g: f32[{b}, {h}, {q}, {d}], keep: bool[{h}, 1, {k}], shift: i32[], sinks: f32[{h}]) {{
                let at = 70 + shift;
                let rows = iota({b});
                let y = attention(q, k, v, {settings});
                output y = y;
                output gradients = grad(sum(cast(y, f32) * g), [q, k, v, sinks]);
            }}"
        ))
    };
    cases.into_iter().map(program).collect()
}

fn forms(plan: &Plan) -> Vec<NestKind> {
    let form = |instruction: &tg_ir::plan::Instruction| match instruction.kind {
        InstructionKind::Launch { kernel, .. } => Some(plan.kernels[kernel.index()].nest.kind()),
        _ => None,
    };
    plan.programs[0].procedures[0].instructions.iter().filter_map(form).collect()
}

fn count(plan: &Plan, form: NestKind) -> usize {
    forms(plan).into_iter().filter(|&own| own == form).count()
}

#[test]
fn three_kernels_give_attention_and_its_gradients() {
    for model in programs("f32").iter().chain(&programs("bf16")[..1]) {
        let planned = plan(model, "cpu:1", &spread());
        assert_eq!((count(planned.outline(), NestKind::Attention), count(planned.outline(), NestKind::Matmul)), (3, 0));
        verify(model, &planned);
    }
}

#[test]
fn any_split_of_it_is_right() {
    for (seed, model) in (0..).zip(programs("f32")[1..3].iter().chain(&programs("f32")[4..])) {
        for devices in [2, 3, 6] {
            let options = SearchOptions { scramble: Some(seed + devices), ..spread() };
            assert!(verify(model, &plan(model, &format!("cpu:{devices}"), &options)) > 0);
        }
    }
}

/// The interpreter runs the op, and the plan its decomposition.
#[test]
fn it_means_what_its_decomposition_does() {
    let unfused = SearchOptions { strategy: "attention=unfused".parse().unwrap(), ..spread() };
    for (dtype, case, options) in
        [("f32", 2, &unfused), ("f64", 2, &spread()), ("f32", 4, &unfused), ("f32", 6, &unfused)]
    {
        let model = &programs(dtype)[case];
        let planned = plan(model, "cpu:1", options);
        assert_eq!(count(planned.outline(), NestKind::Attention), 0);
        verify(model, &planned);
    }
}

#[test]
fn split_keys_cost_one_small_gather_and_one_sum() {
    let model = source(
        "mesh { d: 3 }
        entry main(q: f32[1, 2, 3, 8] on [_, _, _, _], k: f32[1, 1, 400, 8] on [_, _, d, _], v: f32[1, 1, 400, 8] on [_, _, d, _]) {
            output y = attention(q, k, v, causal: true, offset: 200) on [_, _, _, _];
            output blind = attention(q, k, v, causal: true, offset: -2) on [_, _, _, _];
        }",
    );
    let planned = plan(&model, "cpu:3", &spread());
    assert_eq!(kinds(planned.outline()).iter().filter(|kind| *kind == "all_gather").count(), 2, "{planned}");
    assert!(verify(&model, &planned) < 4000, "{planned}");
}

#[test]
fn no_table_of_scores_is_in_memory_forward_or_backward() {
    let model = source(
        "entry main(q: bf16[1, 2, 8192, 64], k: bf16[1, 2, 8192, 64], v: bf16[1, 2, 8192, 64]) {
            output gradients = grad(sum(cast(attention(q, k, v, causal: true), f32)), [q, k, v]);
        }",
    );
    assert!(plan(&model, "dgx-h100:1", &spread()).outline().programs[0].arena.0 < 10 * 2 * 8192 * 64 * 2);
}

#[test]
fn it_is_recognised_however_it_is_spelt() {
    let scores = "einsum(\"bhqd,bhkd->bhqk\", q, k)";
    let spellings = [
        (format!("softmax({scores} / 3) @ v"), 1),
        ("softmax(q @ transpose(k, [0, 1, 3, 2]) * 0.3 + bias) @ v".into(), 1),
        (format!("softmax(where(keep, {scores}, -inf)) @ v"), 1),
        (format!("softmax(where(keep, -3.4e38, 0.5 * {scores}) + bias) @ v"), 1),
        (format!("guard(softmax({scores} + where(keep, bias, -inf))) @ v"), 1),
        (format!("softmax(reshape({scores} + bias, [6, 5, 3])) @ reshape(v, [6, 3, 4])"), 1),
        (format!("einsum(\"bhkd,bhqk->qbdh\", v, softmax({scores}))"), 1),
        (format!("softmax({scores}, axis: 2) @ v"), 0),
        (format!("softmax(({scores} + bias) * 2) @ v"), 0),
        (format!("softmax(where(keep, {scores}, -1)) @ v"), 0),
    ];
    for (spelling, expected) in spellings {
        let model = source(&format!(
            "fn guard(x) {{ where(x != x, 0, x) }}
            entry main(q: f32[2, 3, 5, 4], k: f32[2, 3, 3, 4], v: f32[2, 3, 3, 4], bias: f32[5, 3], keep: bool[2, 1, 5, 3]) {{
                output y = {spelling};
            }}"
        ));
        let planned = plan(&model, "cpu:1", &spread());
        assert_eq!(count(planned.outline(), NestKind::Attention), expected, "{spelling}");
        verify(&model, &planned);
    }
}

#[test]
fn a_causal_mask_is_recognised_only_where_it_changes_nothing() {
    let masks = [
        ("where(key <= query + 8, 0.0, -3.4e38)", true),
        ("where(query + 9 > key, 0.0, -3.4e38)", true),
        ("where(key <= reshape(iota(1) + broadcast(8, [24]), [24, 1]), 0.0, -3.4e38)", false),
        ("where(key <= query + 7, 0.0, -3.4e38)", false),
        ("where(key <= query + 8, 0.0, -5.0)", false),
        ("where((key <= query + 8) & keep, 0.0, -3.4e38)", false),
    ];
    for (bias, is_causal) in masks {
        let model = source(&format!(
            "entry main(q: f32[2, 24, 8], k: f32[2, 32, 8], v: f32[2, 32, 8], keep: bool[32]) {{
                let (query, key) = (reshape(iota(24), [24, 1]), iota(32));
                output y = softmax(einsum(\"hqd,hkd->hqk\", q, k) + {bias}, axis: -1) @ v;
            }}"
        ));
        let planned = plan(&model, "cpu:1", &spread());
        let attention = planned.outline().kernels.iter().find_map(|kernel| kernel.nest.attention()).unwrap();
        assert_eq!(!attention.visibility.is_empty(), is_causal, "{bias}");
        verify(&model, &planned);
    }
}
