//! No command destroys a file, a checkpoint or a result that the user did not ask it to replace.

use crate::folder::{Folder, floats, numbers, tensor};
use crate::harness::{failure, file, shell};
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};
use tg::runtime::DType;

const COUNTER: &str = "param w: f32[2]; entry main(x: f32[2]) { w = w + x; output y = w; }";

/// A folder with a file of each kind that a command reads.
fn project() -> Folder {
    let folder = Folder::with_model(COUNTER);
    folder.write_tensors("w.safetensors", [("w", floats(&[1.0, 2.0]))]);
    folder.write_tensors("x.npz", [("x", floats(&[1.0, 1.0]))]);
    folder.write("machine.toml", "version = 1\n[[machines]]\nwiring = \"pcie\"\ndevices = [{ kind = \"l4\" }]\n");
    folder.succeed("compile model.tg -o plan.tgp --write-lock model.lock");
    folder.succeed("run plan.tgp --weights w.safetensors --inputs x.npz --save saved --profile run.json");
    folder.write("model.ir", folder.succeed("inspect model.tg --after parse"));
    folder
}

#[test]
fn no_command_writes_over_what_it_reads() {
    let folder = project();
    folder.write("config.json", "{}");
    let run = "--weights w.safetensors --inputs x.npz";
    for command in [
        "compile model.tg -o model.tg".to_owned(),
        "compile model.tg -t machine.toml -o machine.toml".to_owned(),
        "compile model.tg --locked model.lock -o model.lock".to_owned(),
        "compile model.tg --profile run.json -o run.json".to_owned(),
        "plan model.tg --html model.tg".to_owned(),
        "plan model.tg --write-lock model.tg".to_owned(),
        "plan model.tg -t machine.toml --write-lock machine.toml".to_owned(),
        "tune model.tg -t machine.toml -o machine.toml".to_owned(),
        "opt model.ir --passes simplify -o model.ir".to_owned(),
        "topo show -t machine.toml --svg machine.toml".to_owned(),
        format!("run model.tg {run} -o w.safetensors"),
        format!("run model.tg {run} -o x.npz"),
        format!("run model.tg {run} --trace model.tg"),
        format!("run plan.tgp {run} --profile plan.tgp"),
        format!("bench plan.tgp {run} --trace x.npz"),
        "run plan.tgp --weights . --inputs x.npz -o w.safetensors".to_owned(),
        "run plan.tgp --weights . --inputs x.npz --trace config.json".to_owned(),
        "run plan.tgp --resume saved --inputs x.npz -o saved/checkpoint.safetensors".to_owned(),
        "run plan.tgp --weights saved --inputs x.npz --save saved --overwrite".to_owned(),
    ] {
        folder.refuse(&command, 2, "which this command reads");
    }
    let before = folder.contents();
    let output = shell(folder.path(), &format!("tg-run plan.tgp {run} -o w.safetensors"));
    assert!(output.status.code() == Some(2) && folder.contents() == before);
}

#[test]
fn links_and_other_spellings_hide_nothing_from_the_guard() {
    let folder = project();
    symlink("model.tg", folder.at("soft")).unwrap();
    fs::hard_link(folder.at("model.tg"), folder.at("hard")).unwrap();
    symlink(".", folder.at("here")).unwrap();
    for name in ["soft", "hard", "here/model.tg", "saved/../model.tg"] {
        folder.refuse(&format!("compile model.tg -o {name}"), 2, "would replace the model");
    }
    symlink("new", folder.at("dangling")).unwrap();
    for command in [
        "compile model.tg -o new --html new",
        "compile model.tg -o new --write-lock here/dangling",
        "run model.tg --random --trace new --profile ./new",
        "run model.tg --random --save next -o next",
        "run model.tg --random --save next -o next/checkpoint.safetensors",
    ] {
        folder.refuse(command, 2, "would both write");
    }
    folder.succeed("run model.tg --random --trace /dev/null --profile /dev/null");
    let log = shell(folder.path(), "echo kept > log; tg topo detect -o /dev/stdout >> log; cat log");
    assert!(log.stdout.starts_with(b"kept\n") && log.stdout.len() > 50);
}

#[test]
fn external_data_and_a_plans_weights_are_guarded_too() {
    let folder = Folder::with_onnx_models();
    let model = "external.onnx -D batch=2 -D length=5";
    folder.refuse(&format!("compile {model} -o external.data"), 2, "would replace the model's external data");
    folder.succeed(&format!("compile {model} -o plan.tgp"));
    folder.refuse("run plan.tgp --random --trace plan.tgp.weights", 2, "would replace the plan's weights");
}

#[test]
fn compile_replaces_only_the_weights_that_it_wrote() {
    let folder = Folder::with_onnx_models();
    folder.write("model.tg", COUNTER);
    folder.write_tensors("mine.safetensors", [("w", floats(&[1.0, 2.0]))]);
    fs::rename(folder.at("mine.safetensors"), folder.at("p.weights")).unwrap();
    let mine = folder.read("p.weights");
    folder.refuse("compile affine.onnx -o p", 1, "which tg did not write");
    folder.succeed("compile model.tg -o p");
    assert_eq!(folder.read("p.weights"), mine);

    folder.succeed("compile affine.onnx -o q");
    let first = folder.read("q.weights");
    folder.succeed("compile retrained.onnx -o q");
    assert_ne!(folder.read("q.weights"), first);
    folder.succeed("compile model.tg -o q");
    assert!(!folder.at("q.weights").exists());
}

#[test]
fn weights_without_a_mark_are_replaced_only_by_their_own_values() {
    let folder = Folder::with_onnx_models();
    for name in ["affine.tgp", "affine.tgp.weights"] {
        folder.write(name, fs::read(file(&format!("tests/compat/version-1/{name}"))).unwrap());
    }
    folder.refuse("compile retrained.onnx -o affine.tgp", 1, "which tg did not write or cannot tell that it did");
    folder.succeed("compile affine.onnx -o affine.tgp");
    folder.succeed("compile retrained.onnx -o affine.tgp");
}

#[test]
fn a_plans_weights_stay_with_it_behind_a_link() {
    let folder = Folder::with_onnx_models();
    folder.write_tensors("x.npz", [("x", floats(&[1.0, 2.0]))]);
    folder.succeed("compile affine.onnx -o first.tgp");
    symlink("first.tgp", folder.at("current.tgp")).unwrap();
    assert_eq!(folder.output("current.tgp --inputs x.npz", "y"), [103.0, 205.0]);
    folder.succeed("compile retrained.onnx -o current.tgp");
    assert_eq!(folder.output("first.tgp --inputs x.npz", "y"), [105.0, 207.0]);
}

/// A limit on the size of files stands for a full disk. With `blocks` of 512 bytes, a small file is still written.
fn assert_nothing_changes_on_a_full_disk(folder: &Folder, blocks: u32, command: &str) {
    let before = folder.contents();
    let output = shell(folder.path(), &format!("trap '' XFSZ; ulimit -f {blocks}; tg {command}"));
    let message = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.code() == Some(1) && message.contains("File too large"), "{command}: {message}");
    assert!(folder.contents() == before, "`tg {command}` changed a file");
}

#[test]
fn a_failed_write_leaves_the_old_files_whole() {
    let folder = project();
    for name in ["old", "old.npz"] {
        folder.write(name, "kept");
    }
    for command in [
        "topo detect -o old",
        "topo show -t dgx-h100 --svg old",
        "plan model.tg --html old",
        "plan model.tg --write-lock old",
        "compile model.tg -o plan.tgp",
        "opt model.ir --passes simplify -o old",
        "run plan.tgp --random -o old.npz",
        "run plan.tgp --random --trace old",
        "run plan.tgp --random --profile old",
        "run plan.tgp --inputs x.npz --resume saved --save saved",
    ] {
        assert_nothing_changes_on_a_full_disk(&folder, 0, command);
    }

    let folder = Folder::with_onnx_models();
    folder.succeed("compile affine.onnx -o plan.tgp");
    assert!(folder.read("plan.tgp.weights").len() < 512 && folder.read("plan.tgp").len() > 1024);
    assert_nothing_changes_on_a_full_disk(&folder, 1, "compile retrained.onnx -o plan.tgp");
}

#[test]
fn save_replaces_only_the_checkpoint_that_was_resumed() {
    let folder = project();
    let fresh = "run plan.tgp --weights w.safetensors --inputs x.npz --steps 3";
    folder.refuse(&format!("{fresh} --save saved"), 1, "holds the checkpoint of another run");
    folder.succeed(&format!("{fresh} --save other"));
    folder.refuse("run plan.tgp --inputs x.npz --resume other --save saved", 1, "holds the checkpoint of another run");
    folder.succeed("run plan.tgp --inputs x.npz --resume saved --save ./saved/");
    assert_eq!(numbers(&folder.tensor("saved", "w")), [3.0, 4.0]);
    folder.succeed(&format!("{fresh} --save saved --overwrite"));
    assert_eq!(numbers(&folder.tensor("saved", "w")), [4.0, 5.0]);
}

#[test]
fn a_second_run_cannot_save_into_a_folder_while_the_first_lives() {
    let folder = project();
    let resume = "plan.tgp --inputs x.npz --resume saved --save saved";
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg-run"));
    command.args(resume.split(' ')).args(["--steps", "1000000000", "--save-every", "1000"]);
    let mut first = command.current_dir(folder.path()).stderr(Stdio::piped()).spawn().unwrap();
    let mut remarks = BufReader::new(first.stderr.take().unwrap()).lines();
    assert!(remarks.any(|line| line.unwrap().starts_with("saved step")));
    let second = folder.tg(&format!("run {resume}"));
    first.kill().and_then(|()| first.wait()).unwrap();
    assert!(failure(second, 1).contains("another run is saving there"));
    folder.succeed(&format!("run {resume}"));
}

#[test]
fn a_diverged_run_keeps_its_last_finite_checkpoint() {
    for (update, value) in [("sqrt(w) - 2", "NaN"), ("w * 1e15", "infinite")] {
        let folder = Folder::with_model(&format!("param w: f32[1]; entry main() {{ w = {update}; output y = w; }}"));
        folder.write_tensors("w.npz", [("w", floats(&[9.0]))]);
        let message = failure(folder.tg("run model.tg --weights w.npz --steps 5 --save saved --save-every 1"), 1);
        assert!(message.contains(&format!("after step 3, `w` has become {value}")), "{message}");
        assert!(numbers(&folder.tensor("saved", "w"))[0].is_finite());
        folder.refuse("run model.tg --resume saved --save saved", 1, "the last checkpoint stays");

        let output = folder.tg("run model.tg --resume saved -o y.npy");
        let remarks = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && remarks.contains("the output `y` is not finite in 1 of its 1"), "{remarks}");
    }
}

#[test]
fn a_save_under_a_narrower_type_keeps_the_bits_of_what_did_not_change() {
    let folder = Folder::with_model(
        "const T = f32; param w: T[2]; param frozen: T[1];
        entry main() { w = w + cast(iota(2), T) * frozen; }",
    );
    let fine = f64::from(1.0001_f32);
    folder.write_tensors("w.npz", [("w", floats(&[fine, 2.0])), ("frozen", floats(&[fine]))]);
    folder.succeed("run model.tg --weights w.npz --save saved");
    folder.succeed("run model.tg -D T=bf16 --resume saved --save saved");
    assert_eq!(folder.tensor("saved", "frozen"), floats(&[fine]));
    assert_eq!(folder.tensor("saved", "w"), floats(&[fine, 4.0]));
}

#[test]
fn the_results_of_all_batches_are_written_unless_the_entry_changes_something() {
    let folder = Folder::with_model(
        "state total: f32[];
        entry score(x: f32[2]) { output y = 2 * x + total; output sum = sum(x); }
        entry count(x: f32[2]) { total = total + sum(x); output sum = total; }",
    );
    folder.write_tensors("x.npz", [("x", tensor(DType::F32, &[3, 2], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]))]);
    folder.succeed("compile model.tg -t cpu:2 --spread -o plan.tgp");
    folder.succeed("run plan.tgp --entry score --inputs x.npz --steps 3 -o out.npz");
    assert_eq!(folder.tensor("out.npz", "y"), tensor(DType::F32, &[3, 2], &[2.0, 4.0, 6.0, 8.0, 10.0, 12.0]));
    assert_eq!(folder.tensor("out.npz", "sum"), floats(&[3.0, 7.0, 11.0]));
    assert_eq!(folder.output("plan.tgp --entry count --inputs x.npz --steps 3", "sum"), [21.0]);

    folder.succeed("run plan.tgp --entry count --inputs x.npz --steps 1 --save saved");
    let scores = folder.output("plan.tgp --entry score --inputs x.npz --steps 3 --resume saved", "sum");
    assert_eq!(scores, [3.0, 7.0, 11.0]);
}
