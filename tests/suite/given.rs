//! The tensors that a user gives are used as they are, or refused. None is passed over, mangled or made up in silence.

use crate::folder::{Folder, floats, tensor};
use std::fs;
use tg::runtime::DType;

#[test]
fn a_value_beyond_its_type_is_refused_by_name() {
    let folder =
        Folder::with_model("param w: f16[2]; state s: f16[2]; entry main(x: f16[2]) { output y = x + w + s; }");
    let fine = || floats(&[65504.0, f64::NEG_INFINITY]);
    let large = || floats(&[1.0, 1e5]);
    let zeros = || floats(&[0.0, 0.0]);
    folder.write_tensors("fine.npz", [("w", zeros()), ("x", fine())]);
    folder.write_tensors("w.npz", [("w", large())]);
    folder.write_tensors("s.npz", [("w", zeros()), ("s", large())]);
    folder.write_tensors("x.npz", [("x", large())]);
    assert_eq!(folder.output("model.tg --weights fine.npz --inputs fine.npz", "y"), [65504.0, f64::NEG_INFINITY]);
    for (weights, inputs, name) in [("w", "fine", "w"), ("s", "fine", "s"), ("fine", "x", "x")] {
        let command = format!("run model.tg -t cpu:2 --spread --weights {weights}.npz --inputs {inputs}.npz");
        folder.refuse(&command, 1, &format!("tensor `{name}` holds 100000.0, which does not fit in f16"));
    }

    folder.write("model.tg", "entry main(x: f32[1]) { output y = x; }");
    folder.write_tensors("x.npz", [("x", tensor(DType::F64, &[1], &[1e39]))]);
    folder.refuse("run model.tg --inputs x.npz", 1, "does not fit in f32");

    let folder = Folder::with_onnx_models();
    folder.write_tensors("x.npz", [("x", large())]);
    folder.refuse("compile half.onnx --const x --inputs x.npz -o plan.tgp", 1, "does not fit in f16");
}

#[test]
fn weights_give_state_too() {
    let folder = Folder::with_model("param w: f32[2]; state s: f32[2]; entry main() { s = s + w; output y = s; }");
    folder.write_tensors("both.npz", [("w", floats(&[1.0, 2.0])), ("s", floats(&[10.0, 20.0]))]);
    folder.write_tensors("params.npz", [("w", floats(&[1.0, 2.0]))]);
    assert_eq!(folder.output("model.tg -t cpu:2 --spread --weights both.npz", "y"), [11.0, 22.0]);
    assert_eq!(folder.output("model.tg --weights params.npz", "y"), [1.0, 2.0]);
    folder.succeed("verify model.tg --weights both.npz");
}

/// `affine.onnx` is `x * gain + w + shift`. Its own `gain` is 2, `w` is [1, 1], and the input `shift` defaults to [100, 200].
fn affine() -> Folder {
    let folder = Folder::with_onnx_models();
    folder.write_tensors("x.npz", [("x", floats(&[1.0, 2.0]))]);
    folder.succeed("compile affine.onnx -o plan.tgp");
    folder
}

#[test]
fn weights_replace_an_initializer_of_one_element() {
    let folder = affine();
    let gain = tensor(DType::F32, &[], &[5.0]);
    folder.write_tensors("w.npz", [("gain", gain), ("w", floats(&[0.0, 0.0])), ("shift", floats(&[0.0, 0.0]))]);
    for model in ["affine.onnx", "plan.tgp"] {
        assert_eq!(folder.output(&format!("{model} --inputs x.npz"), "y"), [103.0, 205.0]);
        assert_eq!(folder.output(&format!("{model} --inputs x.npz --weights w.npz"), "y"), [5.0, 10.0]);
    }
}

#[test]
fn an_input_beats_its_default_and_may_not_contradict_a_constant() {
    let folder = affine();
    folder.write_tensors("both.npz", [("x", floats(&[1.0, 2.0])), ("shift", floats(&[7.0, 8.0]))]);
    for model in ["affine.onnx", "plan.tgp"] {
        assert_eq!(folder.output(&format!("{model} --inputs both.npz"), "y"), [10.0, 13.0]);
    }

    folder.succeed("compile reshape.onnx --const sizes --inputs reshape.inputs.safetensors -o fixed.tgp");
    folder.succeed("run fixed.tgp --inputs reshape.inputs.safetensors");
    folder.write_tensors("other.npz", [("x", floats(&[0.0; 6])), ("sizes", tensor(DType::I64, &[2], &[2.0, 3.0]))]);
    folder.refuse("run fixed.tgp --inputs other.npz", 1, "give `sizes` another value than the plan has");
}

const TWO_ENTRIES: &str = "param w: f32[2]; param head: f32[2];
entry train(x: f32[2]) { w = w + 1; output y = w + 0 * x; }
entry score() { output y = w * head; }";

fn trained() -> Folder {
    let folder = Folder::with_model(TWO_ENTRIES);
    folder.write_tensors("w.npz", [("w", floats(&[1.0, 2.0])), ("head", floats(&[10.0, 10.0]))]);
    folder.succeed("run model.tg --entry train --weights w.npz --random --save saved");
    folder
}

#[test]
fn weights_beside_a_checkpoint_fill_its_gaps_and_may_not_contradict_it() {
    let folder = trained();
    assert_eq!(folder.output("model.tg --entry score --resume saved --weights w.npz", "y"), [20.0, 30.0]);
    let contradiction = "run model.tg --entry train --random --resume saved --weights w.npz";
    folder.refuse(contradiction, 1, "--weights gives `w` another value");
}

#[test]
fn random_makes_up_inputs_beside_a_checkpoint_but_no_weights() {
    let folder = trained();
    assert_eq!(folder.output("model.tg --entry train --resume saved --random", "y"), [3.0, 4.0]);
    folder.refuse("run model.tg --entry score --resume saved --random", 1, "its run did not use `head`");

    let folder = affine();
    fs::remove_file(folder.at("plan.tgp.weights")).unwrap();
    folder.refuse("run plan.tgp --random", 1, "plan.tgp.weights: there is no such file");
}

#[test]
fn a_folder_is_read_as_transformers_reads_it() {
    let folder = Folder::with_model("param w: f32[1]; entry main() { output y = w; }");
    let index = r#"{"metadata": {}, "weight_map": {"w": "model-00001-of-00001.safetensors"}}"#;
    fs::create_dir(folder.at("hub")).unwrap();
    folder.write("hub/model.safetensors.index.json", index);
    folder.write_tensors("hub/model-00001-of-00001.safetensors", [("w", floats(&[1.0]))]);
    assert_eq!(folder.output("model.tg --weights hub", "y"), [1.0]);
    folder.write_tensors("hub/model.safetensors", [("w", floats(&[2.0]))]);
    assert_eq!(folder.output("model.tg --weights hub", "y"), [2.0]);

    fs::rename(folder.at("hub/model.safetensors"), folder.at("hub/unet.safetensors")).unwrap();
    fs::rename(folder.at("hub/model.safetensors.index.json"), folder.at("hub/unet.safetensors.index.json")).unwrap();
    folder.refuse("run model.tg --weights hub", 1, "is stale; name the one to read");
}

#[test]
fn a_plan_runs_only_with_the_weights_that_were_written_with_it() {
    let folder = affine();
    folder.succeed("compile retrained.onnx -o other.tgp");
    let own = folder.read("plan.tgp.weights");
    folder.write("plan.tgp.weights", folder.read("other.tgp.weights"));
    folder.refuse("run plan.tgp --inputs x.npz", 1, "it is not the file that was written with this plan");

    let mut flipped = own.clone();
    *flipped.last_mut().unwrap() ^= 1;
    folder.write("plan.tgp.weights", flipped);
    folder.refuse("run plan.tgp --inputs x.npz", 1, "it is not the file that was written with this plan");
    folder.write("plan.tgp.weights", own);
    assert_eq!(folder.output("plan.tgp --inputs x.npz", "y"), [103.0, 205.0]);
}

#[test]
fn batches_that_differ_only_in_the_middle_are_not_skipped_on_resume() {
    let folder =
        Folder::with_model("state total: f32[]; entry main(x: f32[]) { total = total + x; output y = total; }");
    folder.write_tensors("a.npz", [("x", floats(&[1.0, 10.0, 100.0]))]);
    folder.write_tensors("b.npz", [("x", floats(&[1.0, 20.0, 100.0]))]);
    folder.succeed("run model.tg --inputs a.npz --steps 2 --save saved");
    assert_eq!(folder.output("model.tg --inputs a.npz --steps 1 --resume saved", "y"), [111.0]);
    assert_eq!(folder.output("model.tg --inputs b.npz --steps 1 --resume saved", "y"), [12.0]);
}
