//! The algebraic rules: that the search takes each where it pays, and that the interpreter agrees with the result.

use crate::harness::{defined, example, file, json, kinds, plan, source, spread, tg, verify};
use tg::{Model, ModelOptions, Planned, SearchOptions};
use tg_ir::kernel::NestKind;
use tg_passes::communicate::Overlap;

fn exact() -> SearchOptions {
    SearchOptions { exact_math: true, ..spread() }
}

fn flops(planned: &Planned) -> f64 {
    planned.outline().flops(0, 0).0
}

/// The plans with and without reassociation on two devices, both checked.
fn both(program: &str) -> [Planned; 2] {
    let model = source(program);
    [spread(), exact()].map(|options| {
        let planned = plan(&model, "cpu:2", &options);
        verify(&model, &planned);
        planned
    })
}

fn case(name: &str, defines: &str, entry: &str) -> Model {
    let options = ModelOptions { entries: vec![entry.into()], ..defined(defines) };
    Model::open(file(&format!("tests/cases/rewrites/{name}.tg")), &options).unwrap()
}

fn entries_of_rules() -> Vec<String> {
    let text = std::fs::read_to_string(file("tests/cases/rewrites/rules.tg")).unwrap();
    text.lines().filter_map(|line| Some(line.strip_prefix("entry ")?.split_once('(')?.0.into())).collect()
}

/// The rules that `tg explain` lists, each with what it saves.
fn rewrites(arguments: &str) -> Vec<(String, f64)> {
    let report = json(tg(&file("tests/cases/rewrites"), &format!("explain --json {arguments}")));
    let listed = report["rewrites"].as_array().unwrap().iter();
    listed.map(|each| (each["rule"].as_str().unwrap().into(), each["saved_s"].as_f64().unwrap())).collect()
}

#[test]
fn each_rule_is_taken_where_it_applies_and_exact_math_forbids_those_that_reorder_sums() {
    for entry in entries_of_rules() {
        let rule = entry.split_once("__").unwrap().0.replace('_', "-");
        let is_exact = ["slice-first", "look-up-first"].contains(&&*rule);
        for (flag, is_expected) in [("", rule != "none"), ("--exact-math", is_exact)] {
            let taken = rewrites(&format!("rules.tg -t cpu:1 --entry {entry} {flag}"));
            let rules: Vec<&String> = taken.iter().map(|(rule, _)| rule).collect();
            assert_eq!(rules, Vec::from_iter(is_expected.then_some(&rule)), "{entry} {flag}");
        }
    }
}

#[test]
fn each_rule_gives_the_interpreters_result_on_one_device_and_in_random_layouts() {
    for (seed, entry) in (0..).zip(entries_of_rules()) {
        let model = case("rules", "", &entry);
        verify(&model, &plan(&model, "cpu:1", &spread()));
        verify(&model, &plan(&model, "cpu:3", &SearchOptions { scramble: Some(seed), ..spread() }));
    }
}

#[test]
fn a_plain_spelling_is_as_fast_as_an_experts_and_explain_says_what_that_saves() {
    let cases = [
        ("last_token", "S=12 D=16 V=40"),
        ("latent_decode", "S=96 D=16 V=4"),
        ("low_rank_update", "S=2 D=256 V=2"),
        ("one_hot", "S=32 D=16 V=200"),
        ("sparse_update", "S=32 D=16 V=4000"),
    ];
    for (name, small) in cases {
        let time = |entry, options: &SearchOptions| {
            plan(&case(name, "", entry), "dgx-h100:1", options).outline().entries[0].predicted.0
        };
        let plain = time("plain", &Default::default());
        assert!(plain <= 1.1 * time("rewritten", &Default::default()), "{name}");

        let [(_, saved)] = rewrites(&format!("{name}.tg -t dgx-h100:1 --entry plain"))[..] else { panic!("{name}") };
        assert!(saved > 0.2 * plain, "{name}");
        if name != "last_token" {
            assert!((plain + saved - time("plain", &exact())).abs() < 1e-9, "{name}");
        }
        let model = case(name, &format!("{small} T=f32"), "plain");
        verify(&model, &plan(&model, "cpu:1", &spread()));
        verify(&model, &plan(&model, "cpu:4", &spread()));
    }
}

#[test]
fn a_chain_is_reassociated_unless_that_is_forbidden() {
    for chain in ["a @ b @ v", "einsum(\"ki,kj->ji\", v, einsum(\"km,jk->mj\", b, a))"] {
        let [free, exact] =
            both(&format!("entry main(a: f32[192, 128], b: f32[128, 160], v: f32[160, 2]) {{ output y = {chain}; }}"));
        assert!(flops(&free) < 100e3 && flops(&exact) >= 192.0 * 128.0 * 160.0, "{free}{exact}");
    }
}

#[test]
fn a_common_operand_is_factored_out() {
    let [free, exact] =
        both("entry main(a: f32[128, 192], b: f32[128, 192], w: f32[192, 256]) { output y = a @ w - b @ w; }");
    assert!(flops(&free) < 0.51 * flops(&exact), "{free}{exact}");
}

#[test]
fn narrow_sibling_matmuls_read_their_operand_once() {
    let program = |rows: u32| {
        source(&format!(
            "param v: f32[64, 3]; param w: f32[64, 5]; entry main(x: f32[{rows}, 64]) {{ output a = x @ v; output b = x @ w; }}"
        ))
    };
    let matmuls = |planned: &Planned| {
        planned.outline().kernels.iter().filter(|kernel| kernel.nest.kind() == NestKind::Matmul).count()
    };
    assert_eq!(matmuls(&plan(&program(1 << 22), "dgx-h100:1", &exact())), 1);
    let small = program(100);
    let random = (0..40).map(|seed| plan(&small, "cpu:1", &SearchOptions { scramble: Some(seed), ..exact() }));
    verify(&small, &random.into_iter().find(|planned| matmuls(planned) == 1).unwrap());
}

#[test]
fn sums_and_scales_move_ahead_of_a_reduction() {
    let model = source(
        "mesh { d: 4 }
         entry main(a: f32[8, 64] on [_, d], b: f32[8, 96] on [_, d], v: f32[64, 32] on [d, _], w: f32[96, 32] on [d, _]) {
             output y = sum((a @ v) * 0.5 - (b @ w) / 3, axis: 0) on [_];
         }",
    );
    let planned = plan(&model, "cpu:4", &spread());
    assert_eq!(kinds(planned.outline()), ["all_reduce"]);
    assert_eq!(verify(&model, &planned), 4 * 3 * 32 * 4);
}

#[test]
fn a_cast_goes_on_the_side_of_a_gather_where_less_is_sent() {
    for (from, to) in [("f32", "bf16"), ("bf16", "f32")] {
        let model = source(&format!(
            "mesh {{ d: 2 }} entry main(x: {from}[8192, 8192] on [d, _]) {{ output y = cast(x, {to}) on [_, _]; }}"
        ));
        assert_eq!(plan(&model, "dgx-a100:2", &Default::default()).outline().sent_bytes(0, 0).0, 4096 * 8192 * 2);
    }
}

#[test]
fn rewriting_and_partitioning_together_beat_either_order() {
    let time = |planned: &Planned| planned.outline().entries[0].predicted.0;
    let [free, exact] = [false, true].map(|exact_math| SearchOptions { exact_math, ..Default::default() });
    // In bf16, exact math would also widen the partial sums, and lose by that alone.
    let topology = tg::Topology::preset("dgx-h100").unwrap().with_tf32();
    let planned = |order: usize, options: &SearchOptions| {
        example("chain", &format!("T=f32 ORDER={order}")).plan(&topology, options).unwrap()
    };
    let spelt = |order: usize| planned(order, &exact);
    let together = time(&planned(0, &free));
    assert_eq!(together, (0..5).map(|order| time(&spelt(order))).fold(f64::INFINITY, f64::min));

    // Rewriting first gives the order with the least arithmetic.
    let rewritten_first = time(&spelt(3));
    // Partitioning first fixes the collectives, so no rewriting afterwards could save more than all the arithmetic.
    let partitioned = planned(0, &SearchOptions { overlap: Overlap::None, ..exact.clone() });
    let partitioned_first = tg_passes::simulate::simulate(partitioned.outline(), 0, &topology).exposed_communication.0;
    assert!(
        together * 1.2 < rewritten_first.min(partitioned_first),
        "{together}, {rewritten_first}, {partitioned_first}"
    );
}
