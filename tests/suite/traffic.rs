//! Ops along a split dimension send about what changes owner, and never gather the tensor. Each ceiling is worked out
//! from the shapes.

use crate::harness::{most_sent, plan, source};
use tg::SearchOptions;

/// One row of `x`.
const ROW: u64 = 4096 * 4;

fn check(mesh: &str, inputs: &str, result: &str, ceiling: u64) {
    let program = format!("mesh {{ {mesh} }} entry main({inputs}) {{ output y = {result}; }}");
    let planned = plan(&source(&program), "dgx-h100", &SearchOptions::default());
    assert!(most_sent(planned.outline()) <= ceiling, "above {ceiling}: {program}\n{planned}");
}

#[test]
fn views_move_only_what_changes_owner() {
    let cases = [
        ("pad(x, [[3, 5], [0, 0]]) on [d, _]", 4 * ROW),
        ("x[1:] - x[:-1] on [d, _]", ROW),
        ("x[::2] on [d, _]", 0),
        ("x[::-1] on [d, _]", 1024 * ROW),
        ("x[-1] on [_]", 7 * ROW),
        ("concat([x, x[:8]], axis: 0) on [d, _]", 15 * ROW),
        ("reshape(x[1:], [4096, 8191]) on [d, _]", 2 * ROW),
        ("dropout(1, x, rate: 0.1) + normal(3, [8192, 4096]) on [d, _]", 0),
    ];
    for (result, ceiling) in cases {
        check("d: 8", "x: f32[8192, 4096] on [d, _]", result, ceiling);
    }
}

#[test]
fn a_change_of_layout_sends_at_most_one_shard() {
    for (from, to) in [("[a, b]", "[b, a]"), ("[(a, b), _]", "[(b, a), _]"), ("[(b, a), _]", "[a, b]")] {
        check("a: 4, b: 2", &format!("x: f32[4096, 4096] on {from}"), &format!("x on {to}"), 512 * ROW);
    }
}

#[test]
fn windows_send_their_halos() {
    let inputs = |pin: &str| format!("x: f32[1, 64, 2048, 2048] on {pin}, w: f32[64, 64, 3, 3] on [_, _, _, _]");
    let (crossed, nested) = ("[_, _, a, b]", "[_, _, (b, a), _]");
    // The rim of a tile of 512 × 1024, on the three sides that have a neighbour.
    check("a: 4, b: 2", &inputs(crossed), &format!("conv(x, w, pad: [1, 1]) on {crossed}"), 64 * 4 * (2 * 1026 + 512));
    // Where two axes cut one dimension, the outer one's halo row also goes to each end of the inner one's pieces.
    check(
        "a: 4, b: 2",
        &inputs(nested),
        &format!("max_pool(x, size: [3, 3], stride: [2, 2], pad: [1, 1]) on {nested}"),
        3 * 64 * 4 * 2050,
    );
}

#[test]
fn a_split_table_stays_where_it_is() {
    let inputs = "t: f32[131072, 4096] on [d, _], ids: i32[256] on [d], rows: f32[256, 4096] on [d, _], at: i32[]";
    check("d: 8", inputs, "take(t, ids, axis: 0) on [d, _]", 256 * ROW);
    check("d: 8", inputs, "scatter_add(t, ids, rows, axis: 0) on [d, _]", 256 * ROW);
    check("d: 8", inputs, "dynamic_slice(t, at, size: 16, axis: 0) on [d, _]", 16 * ROW);
}

#[test]
fn only_summaries_of_a_split_row_travel() {
    for result in ["argmax(x, axis: 1)", "cumsum(x, axis: 1) on [_, (b, a)]", "softmax(x, axis: 1) on [_, (b, a)]"] {
        check("a: 4, b: 2", "x: f32[256, 131071] on [_, (b, a)]", result, 2 * 7 * 256 * 4);
    }
}

#[test]
fn attention_splits_every_way_without_gathering_the_split_operand() {
    let inputs = |queries: u32, q: &str, kv: &str| {
        format!(
            "q: f32[8, 32, {queries}, 128] on {q}, k: f32[8, 2, 8192, 128] on {kv}, v: f32[8, 2, 8192, 128] on {kv}, at: i32[]"
        )
    };
    let (whole, attention) = ("[_, _, _, _]", "attention(q, k, v, causal: true, offset: at)");
    // Two key heads serve eight devices.
    for (q, kv) in [("[d, _, _, _]", "[d, _, _, _]"), ("[_, d, _, _]", whole)] {
        check("d: 8", &inputs(1024, q, kv), &format!("{attention} on {q}"), 0);
    }
    let queries = "[_, _, d, _]";
    check("d: 8", &inputs(1024, queries, whole), &format!("attention(q, k, v) on {queries}"), 0);
    check("d: 8", &inputs(128, queries, whole), &format!("{attention} on {queries}"), 0);
    // The last of many causal queries see more keys, so it may pay to even the work out by an all-to-all each way.
    check("d: 8", &inputs(1024, queries, whole), &format!("{attention} on {queries}"), 2 * 7 * 32 * 128 * 128 * 4);
    // Split by keys, each device shares a maximum, a sum and a result for each query.
    check("d: 8", &inputs(1, whole, "[_, _, d, _]"), &format!("{attention} on {whole}"), 7 * 8 * 32 * (2 + 128) * 4);
}
