//! ONNX models through the whole compiler and its commands.

use crate::folder::{Folder, tensor};
use crate::harness::{defined, failure, json, plan, spread, stdout, tg, verify_spread};
use std::fs;
use std::path::Path;
use std::process::Command;
use tg::Model;
use tg::runtime::{DType, Role, TensorFiles};
use tg_ir::kernel::NestKind;

const SIZES: &str = "-D batch=2 -D length=5";

/// Compares `output` in `out.npz` with what ONNX's reference evaluator gave for `model`, and removes the file.
fn check(folder: &Path, model: &str, output: &str) {
    let [got, expected] = ["out.npz".into(), format!("{model}.expected.safetensors")]
        .map(|name| TensorFiles::open([folder.join(name)]).unwrap().as_stored(Role::Inputs, output).unwrap());
    assert_eq!(got.ty, expected.ty);
    assert!(got.scalars().zip(expected.scalars()).all(|(a, b)| (a.as_f64() - b.as_f64()).abs() < 1e-3));
    fs::remove_file(folder.join("out.npz")).unwrap();
}

#[test]
fn a_model_brings_its_weights_to_every_command() {
    let folder = Folder::with_onnx_models();
    let at = folder.path();
    let inputs = "--inputs external.inputs.safetensors";
    stdout(tg(at, &format!("run external.onnx {SIZES} {inputs} -t cpu:2 --spread -o out.npz")));
    check(at, "external", "logits");
    assert!(stdout(tg(at, &format!("verify external.onnx {SIZES} -t cpu:3 --spread"))).contains("All results match"));
    assert!(json(tg(at, &format!("bench external.onnx {SIZES} --random --steps 1 --json")))["min_s"].is_number());

    stdout(tg(at, &format!("compile external.onnx {SIZES} -t cpu:3 --spread -o plan.tgp")));
    ["external.onnx", "external.data"].iter().for_each(|name| fs::remove_file(at.join(name)).unwrap());
    stdout(tg(at, &format!("run plan.tgp {inputs} -o out.npz")));
    check(at, "external", "logits");
    let arguments = format!("plan.tgp {inputs} -o out.npz");
    stdout(Command::new(env!("CARGO_BIN_EXE_tg-run")).current_dir(at).args(arguments.split(' ')).output().unwrap());
    check(at, "external", "logits");

    stdout(tg(at, "compile wrong_sizes.onnx -D batch=2 -D x.1=3 -o plan.tgp"));
    assert!(!at.join("plan.tgp.weights").exists());
}

#[test]
fn an_input_that_decides_a_shape_is_fixed_from_the_inputs() {
    let folder = Folder::with_onnx_models();
    let at = folder.path();
    assert!(failure(tg(at, "check reshape.onnx"), 1).contains("give --const sizes with --inputs"));
    let fixed = "reshape.onnx --const sizes --inputs reshape.inputs.safetensors";
    assert_eq!(stdout(tg(at, &format!("check {fixed}"))), "entry main(x: f32[6]) -> (y: f32[3, 2])\n");
    stdout(tg(at, &format!("run {fixed} -o out.npz")));
    check(at, "reshape", "y");
    assert!(failure(tg(at, "check reshape.onnx --const sizes"), 2).contains("--inputs"));
}

/// The values are ONNX Runtime's. ONNX's reference evaluator interpolates the rows, and gives an empty slice.
#[test]
fn the_edges_of_resize_slice_and_pow_are_as_in_onnx_runtime() {
    let folder = Folder::with_onnx_models();
    let row = [1.0, 2.0, 3.0, 4.0, 5.0];
    folder.write_tensors("x.npz", [("x", tensor(DType::F32, &[1, 1, 5], &row))]);
    assert_eq!(folder.output("edges.onnx --inputs x.npz", "resized"), row);
    assert_eq!(folder.output("edges.onnx --inputs x.npz", "smoothed"), [row, row].concat());
    assert!(folder.output("edges.onnx --inputs x.npz", "power").iter().all(|power| power.is_nan()));
    assert_eq!(folder.output("edges.onnx --inputs x.npz", "reversed"), [5.0, 4.0, 3.0, 2.0, 1.0]);
}

#[test]
fn exported_attention_splits_by_heads_and_is_one_kernel() {
    let folder = Folder::with_onnx_models();
    let model = Model::open(folder.path().join("transformer.onnx"), &defined("batch=1 length=5")).unwrap();
    verify_spread(&model, 3);
    let planned = plan(&model, "cpu:1", &spread());
    let outline = planned.outline();
    let kernels: Vec<NestKind> = outline.kernels.iter().map(|kernel| kernel.nest.kind()).collect();
    let nodes: Vec<_> = outline.programs[0].procedures[0]
        .instructions
        .iter()
        .filter_map(|each| each.origin.node(&outline.files))
        .collect();
    assert!(kernels.contains(&NestKind::Attention) && !nodes.iter().any(|node| node.starts_with("guard")), "{outline}");
}

#[test]
fn the_search_decides_repeated_layers_once() {
    let folder = Folder::with_onnx_models();
    let decisions = ["transformer", "deeper"].map(|name| {
        let listing =
            stdout(tg(folder.path(), &format!("inspect {name}.onnx {SIZES} -t cpu:2 --spread --emit egraph")));
        listing.lines().filter(|line| line.starts_with('v')).count()
    });
    assert!(decisions[0] > 0 && decisions[0] == decisions[1], "{decisions:?}");
}

#[test]
fn reports_name_nodes() {
    let folder = Folder::with_onnx_models();
    let command =
        format!("plan transformer.onnx {SIZES} -t cpu:2 --spread --mesh d=2 --pin o*=[d,_] --pin logits=[_,_,_]");
    assert!(stdout(tg(folder.path(), &command)).contains("  node "));
    let collective = &json(tg(folder.path(), &format!("{command} --json")))["entries"][0]["collectives"][0];
    assert!(collective["file"] == "transformer.onnx" && collective["line"].is_string(), "{collective}");
}

#[test]
fn missing_and_damaged_files_are_refused_by_name() {
    let (folder, elsewhere) = (Folder::with_onnx_models(), tempfile::tempdir().unwrap());
    let (at, data) = (folder.path(), folder.path().join("external.data"));
    let refused = |name: &str, cause: &str| {
        let message = failure(tg(at, &format!("compile external.onnx {SIZES} -o plan.tgp")), 1);
        assert!(message.contains(name) && message.contains(cause), "{message}");
        assert!(!at.join("plan.tgp").exists() && !at.join("plan.tgp.weights").exists());
    };
    let (bytes, pointer) = (fs::read(&data).unwrap(), "version https://git-lfs.github.com/spec/v1\n");
    fs::write(&data, &bytes[..bytes.len() - 1]).unwrap();
    refused("external.data", "truncated");
    fs::write(&data, pointer).unwrap();
    refused("external.data", "Git LFS");
    fs::remove_file(&data).unwrap();
    refused("external.data", "No such file");
    stdout(tg(at, &format!("plan external.onnx {SIZES} -t dgx-h100")));
    fs::write(elsewhere.path().join("blob"), &bytes).unwrap();
    std::os::unix::fs::symlink(elsewhere.path().join("blob"), &data).unwrap();
    refused("external.data", "outside the model's folder");

    // In a download cache, the model is a link into the same folder.
    let (model, moved) = (at.join("external.onnx"), elsewhere.path().join("model"));
    fs::copy(&model, &moved).and_then(|_| fs::remove_file(&model)).unwrap();
    std::os::unix::fs::symlink(&moved, &model).unwrap();
    stdout(tg(at, &format!("run external.onnx {SIZES} --random")));
    fs::write(&moved, &fs::read(&moved).unwrap()[..1000]).unwrap();
    refused("external.onnx", "truncated");
    fs::write(&moved, pointer).unwrap();
    refused("external.onnx", "Git LFS");
}
