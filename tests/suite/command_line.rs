//! The commands as a user runs them, each in a fresh process.

use crate::harness::{failure, file, json, stdout, tg};
use std::fs;
use std::process::Command;
use tempfile::TempDir;

const SQUARE: &str = "const N = 6;
param weight: f32[N, N];
state calls: i32[];
entry main(x: f32[N, N]) { calls = calls + 1; output y = x @ weight @ weight; output count = calls; }
entry echo(weight: f32[N, N]) { output wieght = weight; }";

/// A folder that holds `model.tg`.
fn folder(model: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.tg"), model).unwrap();
    folder
}

#[test]
fn tg_run_runs_a_plan_by_itself_and_links_no_llvm() {
    let folder = folder(SQUARE);
    stdout(tg(folder.path(), "compile model.tg -t cpu:3 --spread -o plan.tgp"));
    stdout(tg(folder.path(), "run model.tg -t cpu:3 --spread --entry main --random --steps 3 -o direct.safetensors"));
    fs::remove_file(folder.path().join("model.tg")).unwrap();
    let runner = env!("CARGO_BIN_EXE_tg-run");
    let run = |arguments: &str| Command::new(runner).current_dir(&folder).args(arguments.split(' ')).output().unwrap();
    assert!(stdout(run("plan.tgp --random --steps 3")).contains("count: i32[] = 3"));
    stdout(run("plan.tgp --random --steps 3 -o planned.safetensors"));
    let [direct, planned] = ["direct", "planned"].map(|name| {
        let files = tg::runtime::TensorFiles::open([folder.path().join(format!("{name}.safetensors"))]).unwrap();
        let port = &tg::runtime::read_plan(&folder.path().join("plan.tgp")).unwrap().entries[0].outputs[0];
        tg::runtime::TensorSource::tensor(&files, tg::runtime::Role::Inputs, port).unwrap()
    });
    assert!(direct.scalars().zip(planned.scalars()).all(|(a, b)| (a.as_f64() - b.as_f64()).abs() < 1e-5));

    let mentions_llvm = |program: &str| fs::read(program).unwrap().windows(11).any(|bytes| bytes == b"LLVMContext");
    assert_eq!([env!("CARGO_BIN_EXE_tg"), runner].map(mentions_llvm), [true, false]);
}

#[test]
fn json_has_the_promised_fields() {
    let folder = folder(
        "mesh { d: 2 }\nentry main(x: f32[64, 32] on [_, d], w: f32[32, 16] on [d, _]) {\noutput y = x @ w on [_, _];\n}",
    );
    let entry = &json(tg(folder.path(), "plan model.tg -t cpu:2 --spread --json"))["entries"][0];
    assert_eq!((&entry["name"], &entry["sent_bytes"]), (&"main".into(), &(64 * 16 * 4).into()));
    // Half the product, and the sum of two partial results.
    assert_eq!(entry["flops"], 64 * 32 * 16 + 2 * 64 * 16);
    let collective = &entry["collectives"][0];
    assert_eq!(
        (&collective["kind"], &collective["bytes"], &collective["line"]),
        (&"all_reduce".into(), &4096.into(), &3.into())
    );
    assert!(entry["time_s"].as_f64().unwrap() > 0.0 && entry["peak_bytes"].as_u64().unwrap() >= 64 * 16 * 4);
    let times = json(tg(folder.path(), "bench model.tg -t cpu:2 --spread --random --steps 3 --json"));
    assert!(times["min_s"].as_f64() <= times["median_s"].as_f64());
    assert_eq!(times["predicted_s"], entry["time_s"]);
}

#[test]
fn verify_fails_on_a_difference() {
    let folder = folder("entry main(x: f32[64, 64]) { output y = tanh(x @ x); }");
    assert!(stdout(tg(folder.path(), "verify model.tg -t cpu:2 --spread")).contains("All results match"));
    let failed = tg(folder.path(), "verify model.tg --tolerance 1e-12");
    assert!(String::from_utf8_lossy(&failed.stdout).contains("WRONG output \"y\""));
    assert!(failure(failed, 1).contains("differ from the reference"));
}

#[test]
fn verify_fails_where_all_is_nan_and_nothing_can_be_compared() {
    let some = folder("entry main(x: f32[64]) { output y = where(x > 0, x, nan); }");
    assert!(stdout(tg(some.path(), "verify model.tg")).contains("All results match"));
    let all = folder("entry main(x: f32[64]) { output y = sqrt(-1 - x * x); }");
    let failed = tg(all.path(), "verify model.tg");
    assert!(String::from_utf8_lossy(&failed.stdout).contains("EMPTY output \"y\""));
    assert!(failure(failed, 1).contains("1 of the comparisons are empty"));
}

#[test]
fn each_stage_can_be_dumped_and_taken_up_again() {
    let folder = folder(&fs::read_to_string(file("examples/mlp.tg")).unwrap());
    let (at, target) = (folder.path(), "-t dgx-h100:4 --spread -D B=1 -D D=4096");
    for pass in ["parse", "partition"] {
        stdout(tg(at, &format!("inspect model.tg {target} --after {pass} --emit ir,dot,egraph,llvm,ptx -o dumps")));
    }
    let partitioned = fs::read_to_string(at.join("dumps/partition.ir")).unwrap();
    assert!(partitioned.contains("reshard"));
    assert_eq!(stdout(tg(at, "opt dumps/parse.ir --passes simplify,partition -t dgx-h100:4 --spread")), partitioned);
    assert_eq!(stdout(tg(at, "opt dumps/partition.ir")), partitioned);
    stdout(tg(at, &format!("compile model.tg {target} -o plan.tgp")));
    let allocated = stdout(tg(at, "opt dumps/partition.ir --passes allocate -t dgx-h100:4"));
    assert!(allocated.starts_with(&stdout(tg(at, "inspect plan.tgp"))), "{allocated}");
    assert!(stdout(tg(at, "inspect plan.tgp --emit ptx")).contains(".target sm_90"));

    fs::write(at.join("broken.ir"), partitioned.replace(" partial sum over tensor", "")).unwrap();
    assert!(failure(tg(at, "opt broken.ir"), 1).contains("cannot get its layout from its operands'"));
}

#[test]
fn mistakes_are_named_with_the_right_status() {
    let folder = folder(SQUARE);
    let at = folder.path();
    fs::write(
        at.join("wrong.tg"),
        "fn f(a) { a @ a }\nentry main(x: f32[2, 3]) {\n    output y = f(x);\n    output z = sofmax(x);\n}",
    )
    .unwrap();
    fs::write(at.join("meshed.tg"), "\nmesh { d: 4 } entry a(x: f32[1]) { output y = x; } entry b() { output y = 1; }")
        .unwrap();
    stdout(tg(at, "compile model.tg -o plan.tgp"));
    stdout(tg(at, "run plan.tgp --entry echo --random -o misnamed.safetensors"));
    let cases: [(&str, i32, &[&str]); 14] = [
        ("check wrong.tg", 1, &["wrong.tg:1", "^", "f32[2, 3]", "wrong.tg:4", "softmax"]),
        ("check absent.tg", 1, &["absent.tg", "No such file"]),
        ("check plan.tgp", 1, &["is a compiled plan"]),
        ("check model.tg -D M=3", 1, &["M"]),
        ("plan meshed.tg -t cpu:3", 1, &["meshed.tg:2", "4 devices", "3 to use"]),
        ("plan model.tg -t dgx-h101", 1, &["dgx-h100"]),
        ("plan model.tg -t cpu:2 --devices 0,2", 1, &["no device 2"]),
        ("plan model.tg -t cpu:2 --pin weight=[_]", 1, &["needs a mesh", "--mesh"]),
        ("plan model.tg --calls mian=3", 1, &["mian", "main"]),
        ("run plan.tgp --random --weights misnamed.safetensors", 1, &["`weight`", "`wieght`"]),
        ("run meshed.tg -t cpu:4 --random", 2, &["--entry", "\"a\", \"b\""]),
        ("run plan.tgp --random -t cpu:2", 2, &["already compiled"]),
        ("compile model.tg -o model.tg", 2, &["would replace"]),
        ("inspect model.tg --emit ptx", 2, &["only GPUs"]),
    ];
    for (command, status, words) in cases {
        let message = failure(tg(at, command), status);
        assert!(words.iter().all(|word| message.contains(word)), "tg {command}: {message}");
    }
}

#[test]
fn a_failure_leaves_the_old_output_as_it_was() {
    let folder = folder(SQUARE);
    for (name, command) in [("plan.tgp", "compile model.tg --memory-limit 100"), ("out.npz", "run model.tg")] {
        fs::write(folder.path().join(name), "old").unwrap();
        failure(tg(folder.path(), &format!("{command} -o {name}")), 1);
        assert_eq!(fs::read_to_string(folder.path().join(name)).unwrap(), "old");
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
}
