//! Jobs of several processes, started by Open MPI's `mpirun` and joined over loopback TCP.

use crate::harness::{file, json, stdout, tg};
use crate::indices::{BAD_LABEL, classifier};
use crate::training::{gpt_defines, pytorch};
use serde_json::Value;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Output, Stdio};
use tempfile::TempDir;
use tg_virtual_gpus::VirtualGpus;

const DATA: &str = "--weights weights.safetensors --inputs steps.safetensors";
const NOBODY: u32 = 65534;

/// A folder with `tg-run`, the small GPT's data and its plan. Open MPI does not run as root, so anyone may use it.
fn job(target: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_tg-run"), folder.path().join("tg-run")).unwrap();
    for name in ["weights.safetensors", "steps.safetensors"] {
        fs::write(folder.path().join(name), fs::read(file(&format!("tests/cases/training/gpt.{name}"))).unwrap())
            .unwrap();
    }
    stdout(tg(folder.path(), &format!("compile {} --spread -t {target} -o plan.tgp", gpt_defines())));
    folder
}

fn mpirun(folder: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new(std::env::var("MPIRUN").unwrap_or("mpirun".into()));
    command.args("--oversubscribe --bind-to none --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo".split(' '));
    command
        .args(arguments.split(' '))
        .current_dir(folder)
        .env("HOME", folder.path())
        .env("TMPDIR", folder.path())
        .stdin(Stdio::null());
    if folder.path().metadata().unwrap().uid() == 0 {
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

fn stderr(output: Output) -> String {
    assert!(!output.status.success());
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn losses(report: &Value) -> Vec<f64> {
    report["steps"].as_array().unwrap().iter().map(|step| step["scalars"]["loss"].as_f64().unwrap()).collect()
}

fn assert_as_in_pytorch(losses: &[f64], first: usize) {
    let agree = losses.iter().zip(&pytorch("loss")[first..]).all(|(got, expected)| (got - expected).abs() < 1e-3);
    assert!(agree && !losses.is_empty(), "{losses:?}");
}

#[test]
fn several_ranks_train_as_one_process_does() {
    for (strategy, ranks) in [("dp=2,pp=2,zero=1,micro_batch=1", 4), ("dp=2,tp=2", 4), ("dp=4,zero=3", 2)] {
        let folder = job(&format!("cpu:4 --strategy {strategy}"));
        let alone = json(tg(folder.path(), &format!("run plan.tgp {DATA} --steps 8 --json --save alone")));
        let run =
            format!("-n {ranks} ./tg-run plan.tgp {DATA} --steps 8 --json --save together --profile profile.json");
        let together = json(mpirun(&folder, &run).output().unwrap());
        assert_eq!((losses(&together), &together["sent_bytes"]), (losses(&alone), &alone["sent_bytes"]));
        assert_eq!(together["transport"], "mpi");
        assert_as_in_pytorch(&losses(&together), 0);
        let read = |name: &str| fs::read(folder.path().join(name)).unwrap();
        assert!(read("alone/checkpoint.safetensors") == read("together/checkpoint.safetensors"));
        assert_eq!(
            serde_json::from_slice::<Value>(&read("profile.json")).unwrap()["devices"].as_array().unwrap().len(),
            4
        );
    }
}

#[test]
fn nccl_starts_across_two_processes() {
    let folder = job("dgx-a100:4 --strategy dp=2,tp=2");
    let mut command = mpirun(&folder, &format!("-n 2 ./tg-run plan.tgp {DATA} --steps 3 --timeout 120 --json"));
    let [log, place] = ["calls", "meeting"].map(|name| folder.path().join(name));
    VirtualGpus { call_log: Some(log.clone()), meeting_place: Some(place), ..VirtualGpus::new(4) }
        .apply(&mut command)
        .unwrap();
    let path = command.get_envs().find(|(name, _)| *name == "LD_LIBRARY_PATH").and_then(|own| own.1).unwrap();
    let built = std::env::split_paths(path).next().unwrap();
    fs::copy(built.join("libcuda.so"), folder.path().join("libcuda.so")).unwrap();
    for name in ["libcuda.so.1", "libnccl.so.2"] {
        std::os::unix::fs::symlink("libcuda.so", folder.path().join(name)).unwrap();
    }
    let report = json(command.env("LD_LIBRARY_PATH", folder.path()).output().unwrap());
    assert_eq!(report["transport"], "nccl");
    assert_as_in_pytorch(&losses(&report), 0);
    let calls = tg_virtual_gpus::call_counts(&log).unwrap();
    assert!(calls["ncclCommInitRank"] >= 8 && !calls.contains_key("ncclCommInitAll"), "{calls:?}");
}

#[test]
fn a_label_out_of_range_on_one_rank_ends_the_job_with_its_line() {
    let folder = job("cpu:2 --strategy dp=2");
    let classifier = classifier();
    classifier.succeed("compile model.tg -t cpu:2 --strategy dp=2 -o classifier.tgp");
    for name in ["classifier.tgp", "in.npz"] {
        fs::write(folder.path().join(name), classifier.read(name)).unwrap();
    }
    let run = "-n 2 ./tg-run classifier.tgp --random --inputs in.npz --steps 3 --save saved --save-every 1";
    let message = stderr(mpirun(&folder, run).output().unwrap());
    assert!(message.contains(BAD_LABEL) && message.contains("saved step 2"), "{message}");
    assert!(!message.contains("saved step 3") && !message.contains("did not answer"), "{message}");
}

#[test]
fn ranks_that_disagree_are_refused() {
    let folder = job("cpu:2 --strategy dp=2");
    stdout(tg(folder.path(), &format!("compile {} -t cpu:2 --strategy tp=2 -o other.tgp", gpt_defines())));
    let refusal = |arguments: String| stderr(mpirun(&folder, &arguments).output().unwrap());
    let pair = |other: &str| refusal(format!("-n 1 ./tg-run plan.tgp {DATA} --steps 2 : -n 1 ./tg-run {other} {DATA}"));
    assert!(pair("other.tgp --steps 2").contains("rank 1 and rank 0 do not have the same plan"));
    assert!(pair("plan.tgp --steps 3").contains("do not have the same flags"));
    assert!(
        refusal(format!("-n 3 ./tg-run plan.tgp {DATA} --steps 2"))
            .contains("3 processes cannot share a plan for 2 devices")
    );
    let mut lone = Command::new(folder.path().join("tg-run"));
    lone.args(["plan.tgp", "--random"])
        .current_dir(&folder)
        .env("SLURM_STEP_NUM_TASKS", "2")
        .env("TG_MPI", "absent.so");
    assert!(stderr(lone.output().unwrap()).contains("they need an MPI library"));
}

#[test]
fn a_fault_ends_the_whole_job_and_the_last_checkpoint_resumes() {
    let folder = job("cpu:2 --strategy dp=2");
    let at = |name: &str| folder.path().join(name);
    fs::write(at("rank"), "echo $$ > pid.$OMPI_COMM_WORLD_RANK; exec ./tg-run \"$@\"").unwrap();
    for signal in ["KILL", "STOP", "INT"] {
        let run = format!("-n 2 sh rank plan.tgp {DATA} --steps 100000000 --save {signal} --save-every 5 --timeout 8");
        let mut job = mpirun(&folder, &run).stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        let (mut remarks, mut said) = (BufReader::new(job.stderr.take().unwrap()), String::new());
        while !said.contains("saved step") {
            assert!(remarks.read_line(&mut said).unwrap() > 0, "{said}");
        }
        let ranks = ["pid.0", "pid.1"].map(|name| fs::read_to_string(at(name)).unwrap().trim().to_string());
        let victim = if signal == "INT" { job.id().to_string() } else { ranks[1].clone() };
        assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {victim}")]).status().unwrap().success());
        remarks.read_to_string(&mut said).unwrap();
        assert!(!job.wait().unwrap().success());
        let expected = match signal {
            "KILL" => "rank 1",
            "STOP" => "rank 1 did not answer within 8s",
            _ => "",
        };
        assert!(said.contains(expected), "{said}");
        let resumed = json(tg(
            folder.path(),
            &format!("run plan.tgp --inputs steps.safetensors --steps 1 --json --resume {signal}"),
        ));
        assert_eq!(resumed["steps"][0]["step"].as_u64().unwrap() % 5, 1);
    }
}
