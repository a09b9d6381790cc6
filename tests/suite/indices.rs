//! An index, label or start that is out of range fails the call, unless `mode:` says what to do with it.

use crate::differential::seeds;
use crate::examples::{SMALL_GPT2, SMALL_LLAMA};
use crate::folder::{Folder, floats, integers, numbers, tensor};
use crate::harness::{example_with, failure, file, json, plan, source, spread, tg_on};
use crate::random_program::generate;
use std::collections::BTreeMap;
use tg::runtime::{DType, Error, Options, Random, Role, Session, TensorSource};
use tg::verify::ReferenceInterpreter;
use tg_virtual_gpus::VirtualGpus;

/// An entry whose second line is `expression`, of `x = [10, 20, 30]` and the integers `i`.
fn lookup(expression: &str, i: &[f64]) -> Folder {
    let folder = Folder::with_model(&format!("entry main(x: f32[3], i: i32[2]) {{\noutput y = {expression};\n}}"));
    folder.write_tensors("in.npz", [("x", floats(&[10.0, 20.0, 30.0])), ("i", integers(i))]);
    folder
}

#[test]
fn each_lookup_names_the_line_the_value_and_the_range() {
    for (expression, i, cause) in [
        ("take(x, i)", [0.0, 3.0], "the index 3 is out of range: it must be from -3 to 2"),
        ("take(x, i)", [-4.0, 0.0], "the index -4 is out of range: it must be from -3 to 2"),
        ("x[i]", [7.0, 0.0], "the index 7 is out of range: it must be from -3 to 2"),
        ("take(x, i * 2 + 1)", [0.0, 1.0], "the index 3 is out of range: it must be from -3 to 2"),
        ("take(x, cast(x, i32))", [0.0, 0.0], "the index 10 is out of range: it must be from -3 to 2"),
        ("take_along_axis(x, i)", [1.0, 5.0], "the index 5 is out of range: it must be from -3 to 2"),
        ("scatter_add(x, i, x[:2])", [1.0, 3.0], "the index 3 is out of range: it must be from -3 to 2"),
        ("dynamic_slice(x, i[0], size: 2)", [2.0, 0.0], "the start 2 is out of range: it must be from 0 to 1"),
        ("update(x, x[:2], i[1])", [0.0, 2.0], "the start 2 is out of range: it must be from 0 to 1"),
        ("grad(sum(take(x, i)), x)", [0.0, 3.0], "the index 3 is out of range: it must be from -3 to 2"),
        ("cross_entropy(stack([x, x]), i)", [7.0, 0.0], "the label 7 is out of range: it must be from 0 to 2, or -100"),
        ("cross_entropy(stack([x, x]), i)", [0.0, -1.0], "the label -1 is out of range"),
        ("grad(cross_entropy(stack([x, x]), i, ignore: None), x)", [0.0, -100.0], "the label -100 is out of range"),
        (
            "require_range(i, 1, 8, name: \"length\")",
            [8.0, 9.0],
            "the length 9 is out of range: it must be from 1 to 8",
        ),
    ] {
        let folder = lookup(expression, &i);
        for target in ["cpu:1", "cpu:3 --spread"] {
            let command = format!("run model.tg -t {target} --inputs in.npz -o out.npz");
            folder.refuse(&command, 1, &format!("model.tg:2: {cause}"));
        }
    }
}

/// The values are NumPy's, and for `drop` JAX's.
#[test]
fn a_mode_clips_or_drops_and_a_negative_index_counts_from_the_end() {
    for (expression, i, expected) in [
        ("take(x, i)", [-1.0, -3.0], &[30.0, 10.0][..]),
        ("take(x, i, mode: \"clip\")", [7.0, -9.0], &[30.0, 10.0]),
        ("take_along_axis(x, i, mode: \"clip\")", [3.0, 1.0], &[30.0, 20.0]),
        ("scatter_add(x, i, x[:2], mode: \"drop\")", [3.0, 0.0], &[30.0, 20.0, 30.0]),
        ("scatter_add(x, i, x[:2], mode: \"clip\")", [3.0, 0.0], &[30.0, 20.0, 40.0]),
        ("dynamic_slice(x, i[0], size: 2, mode: \"clip\")", [2.0, 0.0], &[20.0, 30.0]),
        ("update(x, x[:2], i[0], mode: \"clip\")", [2.0, 0.0], &[10.0, 10.0, 20.0]),
        ("update(x, x[:2], i[0], mode: \"drop\")", [2.0, 0.0], &[10.0, 20.0, 10.0]),
        ("grad(sum(take(x, i, mode: \"clip\")), x)", [7.0, 2.0], &[0.0, 0.0, 2.0]),
        ("cast(cross_entropy(stack([x, x]), i, ignore: -1), i32)", [-1.0, 1.0], &[10.0]),
    ] {
        let folder = lookup(expression, &i);
        assert_eq!(folder.output("model.tg -t cpu:2 --spread --inputs in.npz", "y"), expected, "{expression}");
    }
}

/// The labels are computed on the devices, so the step that has a bad one has changed `w` before anyone knows.
const CLASSIFIER: &str = "param w: [f32[4, 4]; 2]; state steps: i32[];
entry train(x: f32[4, 4], labels: f32[4]) {
    let loss = cross_entropy(tanh(x @ w[0]) @ w[1], cast(labels, i32));
    w = w - 0.1 * grad(loss, w);
    steps = steps + 1;
    output loss = loss;
}";

/// The last label of the third batch is bad.
pub fn classifier() -> Folder {
    let folder = Folder::with_model(CLASSIFIER);
    let x: Vec<f64> = (0..16).map(|at| f64::from(at).sin()).collect();
    let labels = [0.0, 1.0, 2.0, 3.0, 3.0, 2.0, 1.0, 0.0, 0.0, 1.0, 2.0, 7.0];
    let inputs = [("x", tensor(DType::F32, &[4, 4], &x)), ("labels", tensor(DType::F32, &[3, 4], &labels))];
    folder.write_tensors("in.npz", inputs);
    folder
}

pub const BAD_LABEL: &str = "model.tg:3: the label 7 is out of range: it must be from 0 to 3, or -100";

#[test]
fn no_checkpoint_holds_a_failed_step_on_any_topology() {
    let gpus = VirtualGpus::new(2);
    for target in [
        "cpu:1",
        "cpu:4 --strategy dp=4",
        "cpu:2 --strategy tp=2",
        "cpu:4 --strategy dp=2,pp=2,micro_batch=1",
        "dgx-a100:1",
        "dgx-a100:2 --strategy dp=2",
        "dgx-a100:2 --strategy pp=2,micro_batch=2",
    ] {
        let folder = classifier();
        let command =
            format!("run model.tg -t {target} --random --inputs in.npz --steps 3 --save saved --save-every 1");
        let message = failure(tg_on(&gpus, folder.path(), &command), 1);
        assert!(
            message.contains(BAD_LABEL) && message.contains("step 3 fails, on batch 3 of 3"),
            "{target}: {message}"
        );
        assert_eq!(numbers(&folder.tensor("saved", "steps")), [2.0], "{target}");
    }
}

#[test]
fn a_session_goes_on_after_a_bad_input_but_not_after_a_step_that_went_wrong() {
    let model = source(
        "state total: f32[];
        entry main(x: f32[3], given: i32[], computed: f32[]) {
            total = total + x[given] + x[cast(computed, i32)];
            output total = total;
        }",
    );
    let plan = plan(&model, "cpu:1", &spread()).compile().unwrap();
    let mut session = Session::load(plan, &BTreeMap::new(), &Options::default()).unwrap();
    let mut call = |given: f64, computed: f64| {
        let inputs = BTreeMap::from([
            ("x".to_owned(), floats(&[10.0, 20.0, 30.0])),
            ("given".to_owned(), tensor(DType::I32, &[], &[given])),
            ("computed".to_owned(), tensor(DType::F32, &[], &[computed])),
        ]);
        session.call("main", &inputs).map(|outputs| numbers(&outputs[0].1))
    };
    assert!(matches!(call(3.0, 0.0), Err(Error::OutOfRange(error)) if error.value == 3));
    assert_eq!(call(1.0, 2.0).unwrap(), [50.0]);
    assert!(matches!(call(0.0, 4.0), Err(Error::OutOfRange(error)) if error.value == 4));
    assert!(matches!(call(0.0, 0.0), Err(Error::Spoilt)));
    assert!(matches!(session.stored("total"), Err(Error::Spoilt)));
}

#[test]
fn one_bad_index_among_many_is_found_on_whichever_device_has_it() {
    const COUNT: usize = 9000;
    let folder = Folder::with_model(&format!(
        "mesh {{ a: 3 }} entry main(x: f32[5], at: f32[{COUNT}] on [a]) {{ output y = x[cast(at, i32)] on [a]; }}"
    ));
    folder.succeed("compile model.tg -t cpu:3 -o plan.tgp");
    for (place, bad) in [(0, 5.0), (COUNT / 2, -6.0), (COUNT - 1, 99.0)] {
        let mut at = vec![4.0; COUNT];
        at[place] = bad;
        folder.write_tensors("in.npz", [("x", floats(&[0.0; 5])), ("at", floats(&at))]);
        folder.refuse("run plan.tgp --inputs in.npz", 1, &format!("the index {bad} is out of range"));
    }
}

#[test]
fn a_prompt_that_is_too_long_and_a_full_cache_are_refused() {
    for (name, sizes) in [("gpt2", SMALL_GPT2), ("llama", SMALL_LLAMA)] {
        let folder = Folder::with_model(&std::fs::read_to_string(file(&format!("examples/{name}.tg"))).unwrap());
        let defines: String =
            format!("{sizes} B=1 S=4 CONTEXT=6").split(' ').map(|each| format!(" -D {each}")).collect();
        let ids = tensor(DType::I32, &[1, 4], &[1.0, 2.0, 3.0, 4.0]);
        folder.write_tensors("in.npz", [("ids", ids), ("length", tensor(DType::I32, &[], &[5.0]))]);
        let prefill = format!("run model.tg{defines} --entry prefill --random --inputs in.npz");
        folder.refuse(&prefill, 1, "the length 5 is out of range: it must be from 1 to 4");

        folder.succeed(&format!("compile model.tg{defines} --entry decode -o decode.tgp"));
        folder.succeed("run decode.tgp --random --steps 6");
        folder.refuse("run decode.tgp --random --steps 7", 1, " 6 is out of range");
        assert!(json(folder.tg("bench decode.tgp --random --json"))["median_s"].is_f64());
    }
}

#[test]
fn onnx_lookups_and_scatters_name_their_node() {
    let folder = Folder::with_onnx_models();
    let run = "run lookups.onnx -t cpu:2 --spread --inputs in.npz";
    let nodes = ["gather", "elements", "nd", "scatter_elements", "scatter_nd", "loss"];
    let write = |bad: &str| {
        let ids = |node: &str| tensor(DType::I64, &[2], &[0.0, if node == bad { 3.0 } else { 2.0 }]);
        let [a, b, c, d, e, f] = nodes.map(|node| (node, ids(node)));
        folder.write_tensors("in.npz", [("x", floats(&[1.0, 2.0, 3.0])), a, b, c, d, e, f]);
    };
    write("");
    folder.succeed(run);
    for node in nodes {
        write(node);
        let message = failure(folder.tg(run), 1);
        assert!(message.contains(&format!("at_{node}")) && message.contains(" 3 is out of range"), "{node}: {message}");
    }
}

#[test]
fn onnx_attention_checks_its_lengths_and_rotary_embedding_its_positions() {
    let folder = Folder::with_onnx_models();
    let write = |length: f64, position: f64| {
        let x = tensor(DType::F32, &[1, 1, 3, 2], &[1.0; 6]);
        let positions = tensor(DType::I64, &[1, 3], &[0.0, 1.0, position]);
        folder.write_tensors("in.npz", [("x", x), ("lengths", tensor(DType::I64, &[1], &[length])), ("at", positions)]);
    };
    let run = "run padded.onnx --inputs in.npz";
    write(3.0, 3.0);
    folder.succeed(run);
    write(4.0, 3.0);
    folder.refuse(run, 1, "the length 4 is out of range: it must be from 0 to 3");
    write(3.0, -1.0);
    folder.refuse(run, 1, "the position -1 is out of range: it must be from 0 to 3");
}

#[test]
fn made_up_integers_stay_in_range_through_sums_and_quotients() {
    for index in ["cumsum(i)", "sum(i)", "floor_divide(i, 4)", "i * 3 + 2"] {
        let folder = Folder::with_model(&format!("entry main(x: f32[40], i: i32[9]) {{ output y = x[{index}]; }}"));
        folder.succeed("verify model.tg --steps 2");
    }
}

#[test]
fn a_check_survives_text_ir() {
    let folder = lookup("take(x, i) + take(x, i * 2)", &[0.0, 0.0]);
    folder.write("model.ir", folder.succeed("inspect model.tg --after simplify"));
    let text = folder.succeed("opt model.ir --passes simplify");
    assert_eq!(text.lines().filter(|line| line.trim_start().starts_with("check ")).count(), 2, "{text}");
}

#[test]
fn ids_and_labels_are_checked_on_the_host_which_costs_the_devices_nothing() {
    let model = example_with("gpt2", SMALL_GPT2, &["forward", "decode", "train"]);
    for entry in &plan(&model, "cpu:2", &spread()).outline().entries {
        assert!(!entry.checks.is_empty() && entry.checks.iter().all(|check| check.computed().is_none()), "{entry:?}");
    }
}

/// With their modes taken away, the wild indices of random programs are often out of range.
#[test]
fn random_plans_fail_just_when_the_interpreter_does() {
    let all = seeds(3000..3400);
    let mut failed = 0;
    for seed in all.clone() {
        let program = generate(seed, "f32", None);
        let strict = program.source.replace(", mode: \"clip\"", "").replace(", mode: \"drop\"", "");
        if strict == program.source {
            continue;
        }
        let model = source(&strict);
        let plan = plan(&model, &format!("cpu:{}", program.devices), &spread()).compile().unwrap();
        let data = Random::inputs(seed);
        let inputs: Vec<_> =
            plan.entries[0].inputs.iter().map(|port| data.tensor(Role::Inputs, port).unwrap()).collect();
        let must_fail = ReferenceInterpreter::new(&model, &plan, &data, None).unwrap().call(0, &inputs).is_err();
        match Session::load(plan, &data, &Options::default()).unwrap().call("main", &data) {
            Ok(_) => assert!(!must_fail, "seed {seed} did not fail\n{strict}"),
            Err(error) => assert!(must_fail && matches!(error, Error::OutOfRange(_)), "seed {seed}: {error}\n{strict}"),
        }
        failed += u64::from(must_fail);
    }
    assert!(30 * failed > all.end - all.start, "only {failed} failed");
}
