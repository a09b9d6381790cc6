//! Which ops share a kernel, and how much memory that leaves.

use crate::folder::Folder;
use crate::harness::{json, plan, source, spread, verify};
use tg_ir::kernel::NestKind::{self, Matmul, Pointwise, Reduction, Scatter};
use tg_ir::plan::InstructionKind;

/// Checks the kernels that a program runs on one device and its results, and gives its arena on a GPU.
fn check(program: &str, expected: &[NestKind]) -> u64 {
    let model = source(program);
    let planned = plan(&model, "cpu:1", &spread());
    let outline = planned.outline();
    let forms = outline.programs[0].procedures[0].instructions.iter().map(|instruction| match instruction.kind {
        InstructionKind::Launch { kernel, .. } => outline.kernels[kernel.index()].nest.kind(),
        _ => panic!("only kernels should run:\n{outline}"),
    });
    assert_eq!(forms.collect::<Vec<_>>(), expected, "{outline}");
    verify(&model, &planned);
    plan(&model, "dgx-h100:1", &spread()).outline().programs[0].arena.0
}

#[test]
fn an_elementwise_chain_is_one_kernel_through_any_views() {
    let chain = "gelu(reshape(transpose(x, [1, 0])[::2], [8, 3]) * b + 1)";
    check(&format!("entry main(x: f32[6, 8], b: f32[3]) {{ output y = tanh({chain}); }}"), &[Pointwise]);
    check("entry main(x: f32[4, 8]) { output y = x * 2 + concat([-x[:, 4:], x[:, :4]], axis: 1); }", &[Pointwise]);
}

#[test]
fn a_row_reduction_joins_what_is_before_and_after_it() {
    check("entry main(x: f32[1, 5, 32], b: f32[32]) { output y = softmax(x * 0.5 + b, axis: -1); }", &[Reduction]);
    check("entry main(x: bf16[1, 5, 32], w: bf16[32]) { output y = layer_norm(x + 1, w, w); }", &[Reduction]);
    check("entry main(x: f32[5, 32]) { output y = sqrt(mean(x * x, axis: 0) + 1); }", &[Reduction]);
}

#[test]
fn a_matmul_takes_its_epilogue_and_the_views_of_its_operands() {
    check("entry main(x: f32[2, 8, 16], w: f32[16, 16], b: f32[16]) { output y = x + gelu(x @ w + b); }", &[Matmul]);
    check("entry main(x: f32[8, 16], w: bf16[4, 16]) { output y = x @ transpose(cast(w, f32), [1, 0]); }", &[Matmul]);
    check(
        "entry main(x: f32[1, 2, 9, 9], w: f32[3, 2, 3, 3]) { output y = relu(conv(x, w, pad: [1, 1])); }",
        &[Matmul],
    );
}

#[test]
fn a_long_chain_needs_only_two_buffers() {
    let program = "param w: f32[64, 64];
        entry main(x: f32[64, 64]) { let mut h = x; for i in 0..6 { h = tanh(h @ w); } output y = h; }";
    assert_eq!(check(program, &[Matmul; 6]), 3 * 64 * 64 * 4);
}

#[test]
fn stored_tensors_are_updated_in_place() {
    let cache = "state cache: f32[64, 64];
        entry main(row: f32[1, 64], at: i32[]) { cache = update(cache, row, at, axis: 0); }";
    assert!(check(cache, &[Scatter]) < 2 * 64 * 64 * 4);
    assert_eq!(check("param w: f32[64, 64]; entry main(g: f32[64]) { w = w - 0.1 * g; }", &[Pointwise]), 65 * 64 * 4);
}

/// Each row is a few vectors, some with a half that lies wholly in the padding.
#[test]
fn padding_is_right_wherever_it_falls_in_a_vector() {
    for (dtype, width) in [("f32", 3), ("f32", 1), ("f64", 2), ("i32", 4)] {
        let outputs: String = (0..24)
            .map(|case| format!("output y{case} = pad(x, [[2, 1], [{}, {}], [0, 0]]);", case / 6 * 3 + 1, case % 6 * 2))
            .collect();
        let model = source(&format!("entry main(x: {dtype}[3, 7, {width}]) {{ {outputs} }}"));
        verify(&model, &plan(&model, "cpu:1", &spread()));
    }
}

/// Only some devices own the row of `mean`, so they fuse differently from its other readers.
#[test]
fn replicas_agree_although_their_programs_differ() {
    let model = source(
        "mesh { a: 2, b: 2, c: 2 }
        param p: bf16[3, 12];
        entry main(x: bf16[1, 12], w: bf16[1, 12]) {
            let mean = sum(p, axis: [0], keepdims: true) * 3.3 on [(c, a), b];
            let y = tanh(mean) * x;
            let slopes = grad(sum(y * w), [y, x, mean]);
            output y = y;
            output by_y = slopes[0] on [(b, a), ?];
            output by_x = slopes[1] on [(b, a), ?];
            output by_mean = slopes[2];
        }",
    );
    verify(&model, &plan(&model, "cpu:8", &spread()));
}

#[test]
fn an_adamw_step_moves_28_bytes_for_each_element() {
    let program = "param w: f32[1024, 1024]; state m: f32[1024, 1024]; state v: f32[1024, 1024];
        entry main(g: f32[1024, 1024]) { let new = adamw(w, g, m, v, 3, lr: 0.01); w = new[0]; m = new[1]; v = new[2]; }";
    let report = json(Folder::with_model(program).tg("plan model.tg -t dgx-h100:1 --json"));
    // It reads w, g, m and v, and writes all but g.
    assert_eq!(report["entries"][0]["memory_traffic_bytes"], 28 << 20);
    assert_eq!(report["entries"][0]["launches"], 1);
    check(&program.replace("1024", "24"), &[Pointwise]);
}

#[test]
fn a_norm_and_its_statistics_are_one_kernel() {
    let norm =
        "let scale = rsqrt(mean(x * x, axis: 1, keepdims: true) + 0.001); output y = x * scale; output scale = scale;";
    check(&format!("entry main(x: f32[40, 32]) {{ {norm} }}"), &[Reduction]);
}
