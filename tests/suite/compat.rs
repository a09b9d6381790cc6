//! The files in `tests/compat/` keep working.

#[path = "../compat/program.rs"]
mod program;

use crate::folder::{Folder, floats, numbers, tensor};
use crate::harness::{failure, file, json, stdout, tg, tg_on};
use tg::runtime::DType;
use tg_virtual_gpus::VirtualGpus;

/// NumPy's, in f64.
const LOSSES: [f64; 3] = [9.09375000, 7.58673750, 6.34035625];

#[test]
fn every_stored_file_still_runs() {
    let folder = tempfile::tempdir().unwrap();
    let (at, gpus) = (folder.path(), VirtualGpus::new(2));
    std::os::unix::fs::symlink(file("tests/compat"), at.join("old")).unwrap();
    let is_near = |got: f64, expected: f64| (got / expected - 1.0).abs() < 1e-5;
    let losses = program::train(&at.join("old"), at).unwrap();
    assert!(losses.len() == 3 && (0..3).all(|step| is_near(losses[step], LOSSES[step])), "{losses:?}");

    stdout(tg(
        at,
        "compile old/model.tg -t old/topology.toml --locked old/model.lock --profile old/tuned.json -o a.tgp",
    ));
    stdout(tg(at, "compile old/model.tg -t cpu:2 --profile old/run.json -o b.tgp"));
    assert!(stdout(tg(at, "opt old/model.ir --passes simplify,partition -t cpu:2 --spread")).contains("reshard"));
    for plan in [
        &format!("old/{}.tgp", std::env::consts::ARCH),
        "old/sm_80.tgp",
        "old/version-1/pipeline.tgp",
        "old/version-2/pipeline.tgp",
        "a.tgp",
        "b.tgp",
    ] {
        for start in ["--weights w.npz --steps 3", "--resume old"] {
            let printed = stdout(tg_on(&gpus, at, &format!("run {plan} {start} --inputs x.npz")));
            let loss = printed.lines().find_map(|line| line.strip_prefix("loss: f32[] = ")).unwrap();
            assert!(
                is_near(loss.parse().unwrap(), LOSSES[2]) && printed.contains("steps: i32[] = 3"),
                "{plan}: {printed}"
            );
        }
    }
}

const VERSIONS: [&str; 2] = ["old/version-1", "old/version-2"];

/// A folder in which `old` leads to the stored files.
fn beside_old_files() -> Folder {
    let folder = Folder::with_model("");
    std::os::unix::fs::symlink(file("tests/compat"), folder.at("old")).unwrap();
    folder
}

#[test]
fn stored_plans_of_imported_models_find_their_weights() {
    let folder = beside_old_files();
    let run = |plan: &str| {
        stdout(tg_on(&VirtualGpus::new(1), folder.path(), &format!("run {plan} --inputs in.npz -o out.npz")));
        numbers(&folder.tensor("out.npz", "y"))
    };
    folder.write_tensors("in.npz", [("x", floats(&[1.0, 2.0]))]);
    for version in VERSIONS {
        assert_eq!(run(&format!("{version}/affine.tgp")), [103.0, 205.0]);
        folder.write("alone.tgp", folder.read(&format!("{version}/affine.tgp")));
        let alone = tg_on(&VirtualGpus::new(1), folder.path(), "run alone.tgp --random");
        assert!(failure(alone, 1).contains("there is no such file"));
    }
    folder.write_tensors("in.npz", [("x", floats(&[1.0, 2.0])), ("shift", floats(&[7.0, 8.0]))]);
    for version in VERSIONS {
        assert_eq!(run(&format!("{version}/affine.tgp")), [10.0, 13.0]);
    }
}

#[test]
fn a_stored_plan_keeps_its_range_checks() {
    let folder = beside_old_files();
    for (given, computed, steps, bad) in [(4.0, 0.0, 1, 4), (0.0, 5.0, 1, 5), (0.0, 0.0, 4, 3)] {
        let given = tensor(DType::I32, &[], &[given]);
        let computed = tensor(DType::F32, &[], &[computed]);
        folder.write_tensors("in.npz", [("x", floats(&[0.0; 3])), ("given", given), ("computed", computed)]);
        let run = format!("run old/version-2/lookup.tgp --inputs in.npz --steps {steps}");
        let message = failure(tg_on(&VirtualGpus::new(1), folder.path(), &run), 1);
        assert!(message.contains(&format!("lookup.tg:4: the index {bad} is out of range")), "{message}");
    }
}

#[test]
fn stored_profiles_with_infinite_constants_are_used() {
    let folder = beside_old_files();
    let time = |flags: &str| {
        let report = json(folder.tg(&format!("plan old/version-1/masked.tg --json {flags}")));
        report["entries"][0]["time_s"].as_f64().unwrap()
    };
    for version in VERSIONS {
        assert_ne!(time(&format!("--profile {version}/run.json")), time(""));
        let tuning: serde_json::Value = serde_json::from_slice(&folder.read(&format!("{version}/tuned.json"))).unwrap();
        let least = |kernel: &serde_json::Value| {
            let own = kernel["candidates"].as_array().unwrap().iter().map(|candidate| &candidate["time_s"]);
            own.chain([&kernel["cublas_s"]]).filter_map(serde_json::Value::as_f64).fold(f64::INFINITY, f64::min)
        };
        let measured: f64 = tuning["tuned"].as_array().unwrap().iter().map(least).sum();
        let predicted = time(&format!("-t dgx-a100:1 --profile {version}/tuned.json"));
        assert!((predicted / measured - 1.0).abs() < 0.03, "{predicted} is not {measured}");
    }
}

#[test]
fn stored_checkpoints_go_on_with_the_next_batch_and_their_error_feedback() {
    let folder = beside_old_files();
    let rows = tensor(DType::F32, &[128, 32], &[1.0; 128 * 32]);
    folder.write_tensors("in.npz", [("x", floats(&[1.0, 10.0, 100.0])), ("rows", rows)]);
    for version in VERSIONS {
        let flags = format!("-t cpu:2 --compress int8 --inputs in.npz --steps 1 --resume {version}");
        let output = folder.tg(&format!("run old/version-1/tally.tg {flags}"));
        assert!(!String::from_utf8_lossy(&output.stderr).contains("starts at zero"));
        assert_eq!(stdout(output), "total: f32[] = 111.0\n");
    }
}
