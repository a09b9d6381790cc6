//! Ways to drive the compiler from a test: as a library, and as a command.

use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use tg::runtime::{Options, Plan, Random, Session};
use tg::verify::ReferenceInterpreter;
use tg::{Model, ModelOptions, Planned, SearchOptions, Topology};

/// A file of the repository.
pub fn file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn source(text: &str) -> Model {
    Model::parse("test.tg", text, &ModelOptions::default()).unwrap()
}

/// `defines` is like `B=4 T=bf16`.
pub fn defined(defines: &str) -> ModelOptions {
    let pairs = defines.split_whitespace().map(|define| define.split_once('=').unwrap());
    ModelOptions { defines: pairs.map(|(name, value)| (name.into(), value.into())).collect(), ..Default::default() }
}

/// An example with its only entry, or with `forward` if it has several.
pub fn example(name: &str, defines: &str) -> Model {
    example_with(name, defines, if ["gpt2", "llama", "moe"].contains(&name) { &["forward"] } else { &[] })
}

pub fn example_with(name: &str, defines: &str, entries: &[&str]) -> Model {
    let options = ModelOptions { entries: entries.iter().map(ToString::to_string).collect(), ..defined(defines) };
    Model::open(file(&format!("examples/{name}.tg")), &options).unwrap()
}

pub fn spread() -> SearchOptions {
    SearchOptions { spread: true, ..SearchOptions::default() }
}

pub fn plan(model: &Model, topology: &str, options: &SearchOptions) -> Planned {
    model.plan(&Topology::preset(topology).unwrap(), options).unwrap()
}

/// The kind of each collective, in order.
pub fn kinds(plan: &Plan) -> Vec<String> {
    plan.collectives.iter().map(|collective| collective.kind.to_string()).collect()
}

pub fn most_sent(plan: &Plan) -> u64 {
    plan.most_sent(0).0
}

/// Runs every entry on random data and compares every replica with the interpreter. Gives the bytes that were sent.
pub fn verify(model: &Model, planned: &Planned) -> u64 {
    let (plan, weights) = (planned.compile().unwrap(), Random::weights(1));
    let mut reference = ReferenceInterpreter::new(model, &plan, &weights, None).unwrap();
    let mut session = Session::load(plan, &weights, &Options { check_replicas: true, ..Options::default() }).unwrap();
    let mut sent = 0;
    for entry in 0..session.plan().entries.len() {
        for comparison in reference.check(&mut session, entry, &Random::inputs(2)).unwrap() {
            assert!(comparison.is_ok(), "{comparison}\n{planned}");
        }
        sent += session.sent_bytes().iter().map(|bytes| bytes.0).sum::<u64>();
    }
    sent
}

/// Checks that a model is right on `devices` CPU devices that each do their share and really communicate.
pub fn verify_spread(model: &Model, devices: usize) {
    let alone = plan(model, "cpu:1", &spread()).outline().flops(0, 0).0;
    let planned = plan(model, &format!("cpu:{devices}"), &spread());
    let shares: Vec<f64> =
        (0..devices).map(|rank| planned.outline().flops(0, rank).0 * devices as f64 / alone).collect();
    assert!(shares.iter().all(|share| (0.4..1.6).contains(share)), "shares {shares:?}\n{planned}");
    assert_eq!(verify(model, &planned) > 0, devices > 1, "{planned}");
}

fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg"));
    command.current_dir(folder).env("NO_COLOR", "1").args(arguments.split_whitespace());
    command
}

/// `tg` with arguments that hold no spaces, in a folder.
pub fn tg(folder: &Path, arguments: &str) -> Output {
    command(folder, arguments).output().unwrap()
}

pub fn tg_on(machine: &tg_virtual_gpus::VirtualGpus, folder: &Path, arguments: &str) -> Output {
    machine.apply(&mut command(folder, arguments)).unwrap().output().unwrap()
}

/// A line of `sh` in a folder, with the programs under test on its path and its messages among its output.
pub fn shell(folder: &Path, line: &str) -> Output {
    let programs = Path::new(env!("CARGO_BIN_EXE_tg")).parent().unwrap().display();
    let path = format!("{programs}:{}", std::env::var("PATH").unwrap());
    Command::new("sh")
        .args(["-c", &format!("exec 2>&1; {line}")])
        .current_dir(folder)
        .env("PATH", path)
        .output()
        .unwrap()
}

/// What a command that must succeed prints.
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn json(output: Output) -> Value {
    serde_json::from_str(&stdout(output)).unwrap()
}

/// The message of a command that must fail with `status`.
pub fn failure(output: Output, status: i32) -> String {
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{message}");
    message
}
