//! Profiles and traces, planning from them, and moving a run to another plan. No test here depends on how long anything takes.

use crate::folder::Folder;
use crate::harness::{example_with, failure, file, json, plan, spread, stdout, tg};
use crate::training::{gpt_flags, pytorch};
use clap::Parser;
use serde_json::{Value, json};
use std::fs;
use std::path::Path;
use std::process::Command;
use tg::rebalance::Rebalancer;
use tg::runtime::cli::{Replanner, RunArgs};
use tg::runtime::profile::Profile;
use tg::runtime::{Plan, Role, TensorFiles};
use tg_ir::units::Seconds;
use tg_virtual_gpus::VirtualGpus;

const MLP: &str = "-D B=96 -D D=512 --spread";

fn read(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn mlp(folder: &Path, command: &str, flags: &str) -> std::process::Output {
    tg(folder, &format!("{command} {} {MLP} {flags}", file("examples/mlp.tg").display()))
}

#[test]
fn a_profile_and_a_trace_account_for_every_kernel_and_byte() {
    let folder = tempfile::tempdir().unwrap();
    for topology in ["cpu:2", "dgx-a100:2"] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tg"));
        let run = format!(
            "run {} -t {topology} --strategy pp=2,micro_batch=2 --steps 3 --json --profile p.json --trace t.json",
            gpt_flags()
        );
        let report = json(
            VirtualGpus::new(2).apply(command.args(run.split(' ')).current_dir(&folder)).unwrap().output().unwrap(),
        );
        let (profile, trace) = (read(folder.path().join("p.json")), read(folder.path().join("t.json")));
        assert_eq!((&profile["version"], &profile["steps"]), (&json!(2), &json!(2)));
        let mut spans = 0;
        for device in profile["devices"].as_array().unwrap() {
            let total = |list: &str, key: &str| {
                device[list].as_array().unwrap().iter().map(|own| own[key].as_f64().unwrap()).sum::<f64>()
            };
            assert_eq!(
                total("collectives", "bytes"),
                report["sent_bytes"][device["rank"].as_u64().unwrap() as usize].as_f64().unwrap()
            );
            assert!((total("kernels", "time_s") - device["compute_s"].as_f64().unwrap()).abs() < 1e-9);
            assert!(total("kernels", "runs") > 50.0 && device["memory_bytes"].as_u64().unwrap() > 0);
            spans += device["timeline"].as_array().unwrap().len();
        }
        let events = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
        assert_eq!(events.filter(|event| event["args"]["at"].as_str().unwrap().contains("gpt2.tg:")).count(), spans);
    }
}

/// A real profile of two devices, with the times that it would have if each did 10 GFLOP/s over its slowness.
fn staged(folder: &Path, slowness: [f64; 2]) -> Value {
    stdout(mlp(folder, "run", "-t cpu:2 --random --steps 2 --profile p.json"));
    let mut profile = read(folder.join("p.json"));
    let definitions =
        serde_json::from_slice::<Profile>(&std::fs::read(folder.join("p.json")).unwrap()).unwrap().definitions;
    let seconds =
        |name: &Value| definitions.iter().find(|own| *name == own.name).map_or(0.0, |own| own.nest.flops().0 / 1e10);
    for (device, slowness) in profile["devices"].as_array_mut().unwrap().iter_mut().zip(slowness) {
        for kernel in device["kernels"].as_array_mut().unwrap() {
            kernel["time_s"] = json!(kernel["runs"].as_f64().unwrap() * seconds(&kernel["name"]) * slowness);
        }
        device["collectives"] = json!([]);
    }
    profile["time_s"] = json!(0.04 * slowness[1]);
    fs::write(folder.join("p.json"), profile.to_string()).unwrap();
    profile
}

#[test]
fn a_profile_sets_the_predicted_time_and_the_shares() {
    let folder = tempfile::tempdir().unwrap();
    let planned = || json(mlp(folder.path(), "plan", "-t cpu:2 --profile p.json --json"));
    let profile = staged(folder.path(), [1.0, 1.0]);
    let (even, kernels) = (planned(), profile["devices"][0]["kernels"].as_array().unwrap());
    let measured: f64 = kernels.iter().map(|own| own["time_s"].as_f64().unwrap()).sum();
    assert!((even["entries"][0]["time_s"].as_f64().unwrap() / measured - 1.0).abs() < 0.15, "{even} and {measured}");
    assert_eq!(even["basis"], "speeds measured in a profile");
    staged(folder.path(), [1.0, 2.0]);
    let share =
        planned()["entries"][0]["flops"].as_f64().unwrap() / even["entries"][0]["flops"].as_f64().unwrap() / 2.0;
    assert!((share - 2.0 / 3.0).abs() < 0.05, "{share}");

    assert!(failure(mlp(folder.path(), "plan", "-t dgx-h100 --profile p.json"), 1).contains("another kind of device"));
    assert!(failure(mlp(folder.path(), "plan", "-t cpu:1 --profile p.json"), 1).contains("has only 1"));
    fs::write(folder.path().join("p.json"), "{\"version\": 3}").unwrap();
    assert!(failure(mlp(folder.path(), "plan", "--profile p.json"), 1).contains("format version 3"));
}

#[test]
fn a_profile_of_kernels_with_constants_that_are_not_finite_is_read_back() {
    let folder = Folder::with_model(
        "entry main(x: f32[64, 64]) {
            output y = softmax(where(x > 0, x @ x, -inf));
            output z = where(x > 9, nan, minimum(x, inf));
        }",
    );
    folder.succeed("run model.tg --random --steps 2 --profile p.json");
    assert!(String::from_utf8(folder.read("p.json")).unwrap().contains("\"-inf\""));
    assert_eq!(json(folder.tg("plan model.tg --profile p.json --json"))["basis"], "speeds measured in a profile");
}

#[test]
fn rebalancing_waits_for_a_lasting_lag_that_is_worth_the_move() {
    let (folder, model) = (tempfile::tempdir().unwrap(), example_with("mlp", "B=96 D=512", &[]));
    let [even, lagging] =
        [1.0, 2.0].map(|slowness| serde_json::from_value::<Profile>(staged(folder.path(), [1.0, slowness])).unwrap());
    let decisions = |profiles: [&Profile; 3], remaining| {
        let mut rebalancer = Rebalancer::new(&model, spread(), plan(&model, "cpu:2", &spread()), Seconds(1.0));
        profiles.map(|profile| {
            rebalancer.replan(profile, remaining, Seconds(1.0)).is_some_and(|(_, why)| why.contains("2.0 times slower"))
        })
    };
    assert_eq!(decisions([&lagging; 3], 100_000), [false, true, false]);
    assert_eq!(decisions([&lagging, &even, &lagging], 100_000), [false; 3]);
    assert_eq!(decisions([&lagging; 3], 2), [false; 3]);
}

#[test]
fn a_run_that_moves_to_other_plans_keeps_its_params_and_state() {
    struct Restless(Vec<Plan>);
    impl Replanner for Restless {
        fn replan(&mut self, _: &Profile, _: u64, _: Seconds) -> Option<(Plan, String)> {
            Some((self.0.pop()?, "to try it".into()))
        }
    }
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        run: RunArgs,
    }
    let model =
        example_with("gpt2", &fs::read_to_string(file("tests/cases/training/gpt.defines")).unwrap(), &["train"]);
    let mut plans =
        Restless([3, 1, 2].map(|devices| plan(&model, &format!("cpu:{devices}"), &spread()).compile().unwrap()).into());
    let (folder, flags) = (tempfile::tempdir().unwrap(), gpt_flags());
    let output = folder.path().join("out.npz");
    let flags = format!("tg {} --steps 20 -o {}", &flags[flags.find("--inputs").unwrap()..], output.display());
    tg::runtime::cli::run(
        plans.0.pop().unwrap(),
        tg::runtime::cli::BundledWeights::OfModel(None),
        &Flags::parse_from(flags.split(' ')).run,
        Some(&mut plans),
    )
    .unwrap();
    let loss = TensorFiles::open([output])
        .unwrap()
        .as_stored(Role::Inputs, "loss")
        .unwrap()
        .scalars()
        .next()
        .unwrap()
        .as_f64();
    assert!(plans.0.is_empty() && (loss - pytorch("loss")[19]).abs() < 1e-3, "{loss}");
}
