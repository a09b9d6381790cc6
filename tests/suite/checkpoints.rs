//! `tg run --steps`, `--save` and `--resume`, as a user runs them.

use crate::harness::{failure, json, stdout, tg};
use crate::training::{gpt_batches, gpt_flags, pytorch};
use serde_json::Value;
use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;
use tg::runtime::{DType, OutputFile, Role, Scalar, Tensor, TensorFiles, TensorType};

const TALLY: &str = "const N = 3; const LAYERS = 2;
param w: [f32[N]; LAYERS]; param spare: f32[N]; state total: f32[]; state peeks: i32[]; state __carry: f32[];
entry main(x: f32[N], scale: f32[]) {
    w = w + 1; total = total + scale * sum(x); __carry = __carry + 1;
    output total = total; output carry = __carry;
}
entry peek() { peeks = peeks + 1; output peeks = peeks; output sum = sum(spare) * 0 + total; }";

/// A folder with `model.tg`, and `in.npz`, whose four batches of `x` add up to 6, 15, 24 and 33.
fn folder() -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.tg"), TALLY).unwrap();
    write_inputs(&folder.path().join("in.npz"), &[4, 3], &[]);
    folder
}

/// Each tensor counts up from 1.
fn write_inputs(path: &Path, x: &[u64], scale: &[u64]) {
    let tensor = |shape| Tensor::from_scalars(TensorType::new(DType::F64, shape), (1..).map(Scalar::Int));
    OutputFile::new(path, 2).unwrap().write(&[("x".into(), tensor(x)), ("scale".into(), tensor(scale))]).unwrap();
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// A scalar output at each step of a run with `--json`.
fn series(report: &Value, name: &str) -> Vec<f64> {
    report["steps"].as_array().unwrap().iter().map(|step| step["scalars"][name].as_f64().unwrap()).collect()
}

fn tally(at: &Path, flags: &str) -> Output {
    tg(at, &format!("run model.tg --random --json {flags}"))
}

#[test]
fn each_step_takes_the_next_batch_and_shows_its_scalars() {
    let folder = folder();
    let at = folder.path();
    let output = tally(at, "--inputs in.npz --steps 5");
    let shown = stderr(&output);
    assert!(shown.contains("step 2/5  total 21.0  carry 2.0") && shown.contains("the 4 batches run out"), "{shown}");
    assert_eq!(series(&json(output), "total"), [6.0, 21.0, 45.0, 78.0, 84.0]);

    assert!(failure(tally(at, "--inputs in.npz"), 1).contains("give --steps 4"));
    write_inputs(&at.join("odd.npz"), &[4, 3], &[2]);
    assert!(failure(tally(at, "--inputs odd.npz --steps 2"), 1).contains("`x` has 4 batches, and `scale` has 2"));
    write_inputs(&at.join("none.npz"), &[0, 3], &[]);
    assert!(failure(tally(at, "--inputs none.npz --steps 2"), 1).contains("is f64[0, 3], and the model needs f32[3]"));
}

#[test]
fn training_saved_on_four_devices_goes_on_unbroken_on_three() {
    let folder = TempDir::new().unwrap();
    let run = |flags: String| series(&json(tg(folder.path(), &format!("run {flags} --spread --json"))), "loss");
    let first = run(gpt_flags() + " -t cpu:4 --steps 7 --save saved");
    let losses = [first, run(gpt_batches() + " -t cpu:3 --steps 13 --resume saved")].concat();
    let expected = pytorch("loss");
    assert_eq!(losses.len(), expected.len());
    assert!(losses.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-3), "{losses:?} is not {expected:?}");
}

#[test]
fn a_resumed_run_goes_on_with_the_same_batches_and_starts_other_ones() {
    let folder = folder();
    let at = folder.path();
    let saves = stderr(&tally(at, "--inputs in.npz --steps 3 --save a/b --save-every 2"));
    assert_eq!(Vec::from_iter(saves.lines().filter(|line| line.contains("saved"))), ["saved step 2", "saved step 3"]);
    let resumed = json(tally(at, "--inputs in.npz --steps 1 --resume a/b"));
    assert_eq!((series(&resumed, "total"), &resumed["steps"][0]["step"]), (vec![78.0], &4.into()));
    write_inputs(&at.join("other.npz"), &[5, 3], &[]);
    assert_eq!(series(&json(tally(at, "--inputs other.npz --steps 1 --resume a/b")), "total"), [51.0]);
}

#[test]
fn the_compilers_state_resets_only_on_another_topology() {
    let folder = folder();
    let at = folder.path();
    stdout(tally(at, "-t cpu:2 --spread --steps 2 --save saved"));
    assert_eq!(series(&json(tally(at, "-t cpu:2 --spread --resume saved")), "carry"), [3.0]);
    let moved = tally(at, "-t cpu:3 --spread --resume saved");
    assert!(stderr(&moved).contains("starts at zero: `__carry`"));
    assert_eq!(series(&json(moved), "carry"), [1.0]);
}

#[test]
fn a_checkpoint_serves_other_entries_and_loses_nothing_to_them() {
    let folder = folder();
    let at = folder.path();
    stdout(tally(at, "--inputs in.npz --steps 2 --save saved"));
    assert!(failure(tg(at, "run model.tg --entry peek --resume saved"), 1).contains("its run did not use `spare`"));
    let spare = Tensor::zeros(TensorType::new(DType::F32, [3]));
    OutputFile::new(&at.join("spare.npy"), 1).unwrap().write(&[("spare".into(), spare)]).unwrap();
    let peeked = json(tally(at, "--entry peek --resume saved --weights spare.npy --save saved"));
    assert_eq!([series(&peeked, "peeks"), series(&peeked, "sum")], [[1.0], [21.0]]);
    let saved = TensorFiles::open([at.join("saved")]).unwrap();
    assert!(["w.1", "spare", "peeks"].iter().all(|name| saved.as_stored(Role::Weights, name).is_ok()));
    // As weights, it gives all but the compiler's own state, and draws no warning.
    let fresh = tally(at, "--weights saved");
    assert_eq!((stderr(&fresh), series(&json(fresh), "carry")), (String::new(), vec![1.0]));
}

#[test]
fn what_cannot_be_resumed_or_saved_is_refused_with_the_cause() {
    let folder = folder();
    let at = folder.path();
    stdout(tally(at, "--save saved -o outputs.safetensors"));
    let whole = fs::read(at.join("saved/checkpoint.safetensors")).unwrap();
    fs::write(at.join("cut"), &whole[..whole.len() - 1]).unwrap();
    let (mut newer, version) = (whole.clone(), br#"\"version\":2"#);
    newer[whole.windows(version.len()).position(|bytes| bytes == version).unwrap() + version.len() - 1] = b'3';
    fs::write(at.join("newer"), newer).unwrap();
    for (flags, status, cause) in [
        ("--resume saved -D N=4", 1, "another model: `w.0` is f32[3] there and f32[4] here, and 1 more differ"),
        ("--resume saved -D LAYERS=3", 1, "another model: it lacks `w.2`"),
        ("--resume saved -D LAYERS=1", 1, "another model: it has `w.1`, which this model does not declare"),
        ("--resume .", 1, "there is no ./checkpoint.safetensors"),
        ("--resume outputs.safetensors", 1, "use --weights"),
        ("--resume cut", 1, "truncated"),
        ("--resume newer", 1, "format version 3"),
        ("--save model.tg", 1, "cannot write model.tg"),
        ("--save-every 2", 2, "--save"),
    ] {
        let message = failure(tally(at, flags), status);
        assert!(message.contains(cause), "{flags}: {message}");
    }

    let twins = "param a: f32[2] from \"w\"; param b: f32[2] from \"w\"; entry main() { a = a + b; }";
    fs::write(at.join("model.tg"), twins).unwrap();
    assert!(failure(tally(at, "--save saved --overwrite"), 1).contains("two params are stored as `w`"));
    assert_eq!(fs::read(at.join("saved/checkpoint.safetensors")).unwrap(), whole);
}

/// Every element of the state counts the steps, so a mixture of two checkpoints would show.
#[test]
fn a_kill_during_a_save_leaves_the_last_checkpoint_whole() {
    let folder = TempDir::new().unwrap();
    let (at, saved) = (folder.path(), folder.path().join("saved"));
    let model = "state s: [i32[1048576]; 4];
        entry main() { s = s + 1; output least = min(concat(s)); output most = max(concat(s)); }";
    fs::write(at.join("model.tg"), model).unwrap();
    stdout(tg(at, "compile model.tg -t cpu:2 --spread -o plan.tgp"));
    stdout(tg(at, "run plan.tgp --save saved"));
    let files = || saved.read_dir().unwrap().flatten().filter(|entry| entry.file_name() != ".tg-lock").count();
    // The process may finish a save between the look and the kill, so this goes on until a kill has left its trace.
    let start = Instant::now();
    while files() == 1 {
        let arguments = "plan.tgp --steps 1000000 --resume saved --save saved --save-every 1".split(' ');
        let mut command = Command::new(env!("CARGO_BIN_EXE_tg-run"));
        let mut child = command.current_dir(at).args(arguments).stderr(Stdio::null()).spawn().unwrap();
        while files() == 1 && start.elapsed() < Duration::from_secs(120) {
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(start.elapsed() < Duration::from_secs(120), "no save was caught half done");
    }
    let resumed = json(tg(at, "run plan.tgp --resume saved --save saved --json"));
    let step = resumed["steps"][0]["step"].as_f64().unwrap();
    assert_eq!([series(&resumed, "least"), series(&resumed, "most")], [[step]; 2]);
    assert!(step >= 2.0 && files() == 1);
}
