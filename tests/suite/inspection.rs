//! `explain`, `diff`, `inspect`, the gates, locks and sweeps.

use crate::harness::{failure, file, json, stdout, tg};
use crate::training::gpt_defines;
use serde_json::Value;
use std::fs;
use tempfile::TempDir;

const PINNED: &str = "pinned.tg -t dgx-h100";

fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let source = fs::read_to_string(file("examples/pinned.tg")).unwrap();
    fs::write(folder.path().join("cured.tg"), source.replace("D] on [_, model],\n}", "D] on [model, _],\n}")).unwrap();
    fs::write(folder.path().join("pinned.tg"), source).unwrap();
    folder
}

fn figures(entry: &Value) -> [&Value; 3] {
    ["time_s", "peak_bytes", "sent_bytes"].map(|key| &entry[key])
}

#[test]
fn the_alternatives_of_explain_cost_what_it_claims() {
    let folder = folder();
    let run = |arguments: String| json(tg(folder.path(), &format!("{arguments} --json")));
    let explained = run(format!("explain {PINNED} c0 --write-lock other.lock"));
    let [keeping, loosened] = &explained["collective"]["alternatives"].as_array().unwrap()[..] else {
        panic!("{explained}")
    };
    let locked = run(format!("plan {PINNED} --locked other.lock"));
    assert_eq!(figures(&locked["entries"][0]), figures(keeping));
    let gathers = |plan: &Value| {
        let all = plan["entries"][0]["collectives"].as_array().unwrap().iter();
        all.filter(|each| each["kind"] == "all_gather" && each["bytes"] == explained["collective"]["bytes"]).count()
    };
    assert_eq!([gathers(&run(format!("plan {PINNED}"))), gathers(&locked)], [2, 0]);

    let layout = loosened["changes"]["tensors"][0]["after"]["layout"].as_str().unwrap();
    let source = fs::read_to_string(folder.path().join("pinned.tg")).unwrap();
    fs::write(
        folder.path().join("repinned.tg"),
        source.replace("D] on [_, model],\n}", &format!("D] on {layout},\n}}")),
    )
    .unwrap();
    assert_eq!(figures(&run("plan repinned.tg -t dgx-h100".into())["entries"][0]), figures(loosened));
}

#[test]
fn what_fills_memory_adds_up_to_the_arena_in_a_pipeline_too() {
    let folder = folder();
    for model in
        [PINNED.into(), format!("{} -t dgx-a100:4 --strategy pp=2,dp=2,micro_batch=1 --compress int8", gpt_defines())]
    {
        let entry = &json(tg(folder.path(), &format!("explain {model} --json")))["entries"][0];
        let held: u64 = entry["memory"].as_array().unwrap().iter().map(|own| own["bytes"].as_u64().unwrap()).sum();
        assert_eq!(entry["peak_bytes"], held);
        assert!(!entry["decisions"].as_array().unwrap().is_empty());
    }
}

#[test]
fn gates_point_at_the_line_and_nothing_is_written() {
    let folder = folder();
    for gate in ["--deny all_gather", "--max-sent 4MiB", "--max-time 190us"] {
        let message =
            failure(tg(folder.path(), &format!("compile {PINNED} {gate} -o plan.tgp --write-lock a.lock")), 1);
        assert!(message.contains("pinned.tg:19") && message.contains("19 | h = h + hidden @ block.down;"), "{message}");
        assert!(!folder.path().join("plan.tgp").exists() && !folder.path().join("a.lock").exists());
        stdout(tg(folder.path(), &format!("plan cured.tg -t dgx-h100 {gate}")));
    }
}

#[test]
fn a_lock_brings_its_plan_back_or_says_where_it_cannot() {
    let folder = folder();
    let run = |arguments: &str| tg(folder.path(), arguments);
    stdout(run("plan cured.tg -t dgx-h100 --write-lock a.lock"));
    let message = failure(run(&format!("plan {PINNED} --locked a.lock")), 1);
    assert!(message.contains("pinned.tg:10") && message.contains("a.lock:4"), "{message}");
    let gpt = format!("plan {} -t dgx-a100:4 --json", gpt_defines());
    for flags in [
        "--spread",
        "--strategy dp=4,zero=3,recompute=full",
        "--strategy pp=2,tp=2,micro_batch=2,schedule=gpipe,interleave=2",
        "--strategy dp=4,micro_batch=1,schedule=zero-bubble",
        "--strategy dp=2,pp=2,micro_batch=1,schedule=dualpipe-v",
    ] {
        let [written, locked] = [format!("{flags} --write-lock b.lock"), "--locked b.lock".into()]
            .map(|own| json(run(&format!("{gpt} {own}"))));
        assert_eq!(figures(&written["entries"][0]), figures(&locked["entries"][0]), "{flags}");
    }
}

#[test]
fn a_lock_holds_though_it_allows_like_ops_several_layouts() {
    let folder = folder();
    let sizes = "--entry train -D S=2048 -D D=2048 -D HEADS=16 -D T=bf16 -D B=2";
    let plan = format!("plan {} {sizes} -t dgx-h100:4 --json", file("examples/moe.tg").display());
    for flags in [["--spread --write-lock", "--spread --locked"], ["--strategy tp=2,cp=2 --write-lock", "--locked"]] {
        let [written, locked] = flags.map(|flags| json(tg(folder.path(), &format!("{plan} {flags} a.lock"))));
        assert_eq!(figures(&written["entries"][0]), figures(&locked["entries"][0]));
    }
}

#[test]
fn diff_and_sweep_agree_with_plan() {
    let folder = folder();
    let run = |arguments: &str| json(tg(folder.path(), &format!("{arguments} --json")));
    let [before, after] = ["pinned", "cured"].map(|name| run(&format!("compile {name}.tg -t dgx-h100 -o {name}.tgp")));
    let difference = run("diff pinned.tgp cured.tgp");
    assert_eq!(figures(&difference["entries"][0]["before"]), figures(&before["entries"][0]));
    assert_eq!(figures(&difference["entries"][0]["after"]), figures(&after["entries"][0]));
    assert_eq!(difference["tensors"][0]["after"]["layout"], "[model, _]");
    assert!(run("diff cured.tgp cured.tgp")["collectives"].as_array().unwrap().is_empty());

    let mlp = format!("plan {} -D B=4096 -D D=4096", file("examples/mlp.tg").display());
    let (sweep, alone) = (run(&format!("{mlp} -t dgx-h100 --sweep 2,16")), run(&format!("{mlp} -t dgx-h100:16")));
    assert_eq!(figures(&sweep["sweep"][1]), figures(&alone["entries"][0]));
}

#[test]
fn every_dump_goes_back_into_opt() {
    let folder = folder();
    for (model, target) in
        [("pinned.tg".into(), "-t dgx-h100"), (gpt_defines(), "-t cpu:2 --strategy pp=2,micro_batch=3")]
    {
        let table = stdout(tg(folder.path(), &format!("inspect {model} {target} --all -o dumps")));
        let read = |name: &str| fs::read_to_string(folder.path().join("dumps").join(name)).unwrap();
        let names: Vec<&str> = table.split_whitespace().filter(|word| word.ends_with(".ir")).collect();
        assert_eq!(names.len(), 8);
        for (number, name) in names.iter().enumerate() {
            let passes = ["simplify,partition,allocate", "partition,allocate", "allocate"][number.min(2)];
            assert!(
                stdout(tg(folder.path(), &format!("opt dumps/{name} {target} -p {passes}"))) == read(names[7]),
                "{name}"
            );
        }
    }
    let one = stdout(tg(folder.path(), &format!("inspect {PINNED} --device 3 --after schedule")));
    assert_eq!(one.lines().filter(|line| line.starts_with("program ")).count(), 1);
    let changes = stdout(tg(folder.path(), &format!("inspect {PINNED} --after partition --diff")));
    assert_eq!(changes.lines().filter(|line| line.starts_with('+') && line.contains("= reshard")).count(), 5);
}

#[test]
fn unknown_names_get_the_nearest_and_odd_ones_stay_text() {
    let folder = folder();
    assert!(
        failure(tg(folder.path(), &format!("explain {PINNED} hiden")), 1).contains("the nearest names are \"hidden\"")
    );
    assert!(failure(tg(folder.path(), &format!("inspect {PINNED} --after fusee")), 2).contains("'fuse'"));
    let source = fs::read_to_string(folder.path().join("pinned.tg")).unwrap();
    let source = source.replace("[Block; 2];", "[Block; 2] from \"a\u{1b}[31m\u{9b}'</script>\";");
    fs::write(folder.path().join("pinned.tg"), source.replace("block.down;", "block.down; // \u{1b}]0;title\u{7}"))
        .unwrap();
    let commands = [
        "plan",
        "plan --json",
        "plan --deny all_gather",
        "explain",
        "inspect --emit ir,dot,egraph",
        "inspect --after fuse",
        "inspect --after allocate",
    ];
    let commands =
        commands.map(|command| format!("{command} {PINNED}")).into_iter().chain([format!("explain {PINNED} c0")]);
    for command in commands {
        let output = tg(folder.path(), &command);
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("[31m") && !text.contains(|c: char| c.is_control() && c != '\n'), "{command}: {text:?}");
    }
}

#[test]
fn tg_log_shows_decisions_and_the_time_of_each_pass() {
    let logged = |filter: &str| {
        let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tg"));
        command.arg("plan").arg(file("examples/pinned.tg")).args(["-t", "dgx-h100", "--json"]).env("TG_LOG", filter);
        let output = command.output().unwrap();
        (output.status.code(), output.stdout, String::from_utf8(output.stderr).unwrap())
    };
    let (status, plan, log) = logged("tg_passes=debug");
    assert_eq!((status, plan, String::new()), logged(""), "tracing changes nothing else");
    for pass in
        ["simplify", "partition", "communicate", "fuse", "arrange", "select", "schedule", "allocate", "simulate"]
    {
        // A line is its time, its level and then its spans, such as `partition:lower:simulate{entry="main"}:`.
        let closed = log.lines().filter(|line| line.contains("close time.busy="));
        let mut innermost = closed.filter_map(|line| line.split_whitespace().nth(2)?.rsplit(':').nth(1));
        assert!(innermost.any(|span| span.starts_with(pass)), "{pass} has no time in\n{log}");
    }
    assert!(log.lines().any(|line| line.contains("DEBUG") && line.contains("tg_passes::fuse")));

    let (_, _, log) = logged("off, tg-passes::fuse=debug");
    assert!(!log.is_empty() && log.lines().all(|line| line.contains("tg_passes::fuse")), "{log}");
    let (status, _, message) = logged("tg_passes=loud");
    assert!(status == Some(2) && message.contains("TG_LOG"), "{message}");
}

#[test]
fn explain_tells_apart_equal_collectives_of_one_line() {
    let folder = tempfile::tempdir().unwrap();
    let source = "mesh { s: 2 }
        entry main(a: f32[64, 64] on [s, _], b: f32[64, 64] on [s, _]) {
            output y = (((exp(a) on [s, _]) on [_, _]) + (b on [_, _])) on [_, _];
        }";
    fs::write(folder.path().join("two.tg"), source).unwrap();
    let [first, second] = ["c0", "c1"].map(|id| stdout(tg(folder.path(), &format!("explain two.tg -t cpu:2 {id}"))));
    assert!(first.contains("exp at line 3 makes"), "{first}");
    assert!(second.contains("\"b\" is passed in") && !second.contains("exp at line 3"), "{second}");
}
