//! Training steps, partitioned: against PyTorch's losses in `tests/cases/training/`, and against the interpreter.

use crate::examples::SMALL_LLAMA;
use crate::harness::{example_with, file, json, plan, spread, stdout, tg, verify};
use std::process::Command;
use tg::runtime::{Role, TensorFiles};
use tg_virtual_gpus::VirtualGpus;

/// The topology and any other flags of each run that must give PyTorch's losses.
const RUNS: [&str; 6] = ["cpu:1", "cpu:2", "cpu:3", "cpu:4", "cpu:8", "dgx-a100:4"];
const SCHEDULES: [&str; 5] = ["gpipe", "1f1b", "interleaved", "zero-bubble", "dualpipe-v"];

/// The small GPT. It has a tied embedding, clipping and dropout.
pub fn gpt_defines() -> String {
    let defines = std::fs::read_to_string(file("tests/cases/training/gpt.defines")).unwrap();
    let defines: String = defines.split_whitespace().map(|define| format!(" -D {define}")).collect();
    format!("{} --entry train{defines}", file("examples/gpt2.tg").display())
}

/// That with twenty batches, in which each sequence has its own number of labels.
pub fn gpt_batches() -> String {
    format!("{} --inputs {}", gpt_defines(), file("tests/cases/training/gpt.steps.safetensors").display())
}

/// That with its weights too.
pub fn gpt_flags() -> String {
    format!("{} --weights {}", gpt_batches(), file("tests/cases/training/gpt.weights.safetensors").display())
}

/// What PyTorch gave for an output at each step.
pub fn pytorch(output: &str) -> Vec<f64> {
    let steps = TensorFiles::open([file("tests/cases/training/gpt.steps.safetensors")]).unwrap();
    steps.as_stored(Role::Inputs, output).unwrap().scalars().map(|value| value.as_f64()).collect()
}

/// `run` is the topology and any other flags.
fn assert_trains_as_in_pytorch(run: &str) {
    let (preset, devices) = run.split(' ').next().unwrap().split_once(':').unwrap();
    let (devices, mut command) = (devices.parse().unwrap(), Command::new(env!("CARGO_BIN_EXE_tg")));
    command.args(format!("run {} --steps 20 --json --spread -t {run}", gpt_flags()).split(' '));
    if preset != "cpu" {
        VirtualGpus::new(devices).apply(&mut command).unwrap();
    }
    let report = json(command.output().unwrap());
    let sent = report["sent_bytes"].as_array().unwrap();
    assert!(sent.len() == devices && sent.iter().all(|bytes| (bytes == 0) == (devices == 1)), "{run}: {sent:?}");
    for name in ["loss", "grad_norm"] {
        for (step, expected) in pytorch(name).into_iter().enumerate() {
            let got = report["steps"][step]["scalars"][name].as_f64().unwrap();
            assert!((got - expected).abs() <= 1e-3, "{name} {step} on {run} is {got}, not {expected}");
        }
    }
}

#[test]
fn a_small_gpt_trains_as_in_pytorch_on_any_topology() {
    RUNS.into_iter().for_each(assert_trains_as_in_pytorch);
}

#[test]
fn every_schedule_trains_as_in_pytorch() {
    // With micro-batches of two, the eight stages have fewer of those than there are stages.
    let meshes = ["cpu:2 pp=2", "cpu:3 pp=3", "cpu:4 pp=2,dp=2", "cpu:8 pp=8", "dgx-a100:4 pp=2,tp=2"];
    for (topology, mesh) in meshes.map(|run| run.split_once(' ').unwrap()) {
        let size = if topology == "cpu:8" { 2 } else { 1 };
        for schedule in SCHEDULES {
            assert_trains_as_in_pytorch(&format!(
                "{topology} --strategy {mesh},micro_batch={size},schedule={schedule}"
            ));
        }
    }
}

#[test]
fn accumulation_zero_and_recomputation_train_as_in_pytorch() {
    let runs = [
        "cpu:1 --strategy micro_batch=2,schedule=gpipe",
        "cpu:1 --strategy micro_batch=1,schedule=zero-bubble,recompute=full",
        "cpu:2 --strategy dp=2,zero=1,micro_batch=1,recompute=selective",
        "cpu:3 --strategy dp=3,zero=2,micro_batch=1",
        "cpu:4 --strategy dp=4,zero=3,recompute=full",
        "cpu:8 --strategy dp=2,tp=2,pp=2,zero=3,micro_batch=1,recompute=attention,attention=unfused",
        "dgx-a100:4 --strategy dp=2,pp=2,zero=1,micro_batch=1,recompute=full",
    ];
    runs.into_iter().for_each(assert_trains_as_in_pytorch);
}

#[test]
fn the_other_examples_train_as_in_the_interpreter_when_split() {
    let untied = format!("{SMALL_LLAMA} TIED=false");
    for (name, defines, devices) in [("llama", SMALL_LLAMA, 3), ("llama", &untied, 2), ("moe", "S=8 LAYERS=1", 4)] {
        let model = example_with(name, defines, &["train"]);
        assert!(verify(&model, &plan(&model, &format!("cpu:{devices}"), &spread())) > 0);
    }
}

#[test]
fn the_search_of_a_training_step_does_not_grow_with_its_layers_or_its_stages() {
    let decisions = |flags: String| {
        let command = format!("inspect gpt2.tg --entry train -D B=8 --emit egraph {flags}");
        stdout(tg(&file("examples"), &command)).lines().filter(|line| line.starts_with('v')).count()
    };
    let by_layers = [12, 24].map(|layers| decisions(format!("-t dgx-h100:2 --spread -D LAYERS={layers}")));
    let sizes = "-D LAYERS=24 -D D=2048 -D HEADS=16 -D T=bf16 -D VOCAB=1024";
    let strategy = "tp=2,pp=2,micro_batch=2,recompute=none,schedule=1f1b";
    let by_stages = [1, 4].map(|virtual_stages| {
        decisions(format!("-t dgx-h100:4 {sizes} --strategy {strategy},interleave={virtual_stages}"))
    });
    for [few, many] in [by_layers, by_stages] {
        assert!(few > 0 && few == many, "{few} and {many}");
    }
}
