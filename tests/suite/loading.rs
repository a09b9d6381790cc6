//! Compiled plans that must not be loaded, and `tg-run` in a process of its own.

use crate::harness::{example, failure, json, plan, source, spread, stdout};
use std::fs::{self, File};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use tg::runtime::{Bytes, DType, OutputFile, Plan, Random, Scalar, Session, Tensor, TensorType};
use tg_ir::plan::{ArenaAddress, CodeImage, InstructionKind, Launch};

fn first_launch(plan: &mut Plan) -> &mut Vec<ArenaAddress> {
    let mut actions = plan.programs[0].procedures[0].instructions.iter_mut().map(|each| &mut each.kind);
    actions
        .find_map(|action| if let InstructionKind::Launch { buffers, .. } = action { Some(buffers) } else { None })
        .unwrap()
}

/// The architecture, the features and the object.
fn image(plan: &mut Plan) -> (&mut String, &mut Vec<String>, &mut Vec<u8>) {
    let CodeImage::Cpu { architecture, features, object } = &mut plan.code[0].image else { unreachable!() };
    (architecture, features, object)
}

#[test]
fn kernels_that_cannot_run_as_planned_are_refused() {
    type Edit = fn(&mut Plan);
    let faults: [(Edit, &str); 11] = [
        (|plan| _ = first_launch(plan).pop(), "buffers and is given"),
        (|plan| first_launch(plan)[0].offset += 2, "is not a multiple of"),
        (|plan| first_launch(plan)[0].offset = 1 << 40, "outside the arena"),
        (|plan| first_launch(plan).iter_mut().for_each(|place| place.offset = 0), "another of its operands"),
        (
            |plan| plan.kernels[0].launch = Launch::Cpu { tasks: 1, scratch_bytes: Bytes(1 << 30) },
            "1.00 GiB of scratch",
        ),
        (|plan| _ = plan.code[0].kernels.pop(), "is in 0 images"),
        (|plan| plan.code.clear(), "the plan has no code"),
        (|plan| plan.kernels[0].name = "other".into(), "it has no kernel `other`"),
        (|plan| *image(plan).0 = "riscv64".into(), "is for riscv64 and this machine is"),
        (|plan| image(plan).1.push("avx1024".into()), "needs avx1024, which this CPU lacks"),
        (|plan| image(plan).2.truncate(100), "code is malformed"),
    ];
    let sound = plan(&example("mlp", "B=4 D=16"), "cpu:1", &spread()).compile().unwrap();
    for (edit, fault) in faults {
        let mut plan = sound.clone();
        edit(&mut plan);
        let message = Session::load(plan, &Random::weights(0), &Default::default()).err().expect(fault).to_string();
        assert!(message.contains(fault), "{message}");
    }
}

fn command(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg-run"));
    command.current_dir(folder).args(arguments.split_whitespace());
    command
}

/// A folder with `sum.tgp`, for two devices, and `w.npy` and `x.npy`, which both hold 1 to 8.
fn folder() -> tempfile::TempDir {
    let model = source(
        "param w: f32[8]; state total: f32[];
         entry add(x: f32[8]) { total = total + sum(x * w); output total = total; output y = x - 4; }
         entry peek() { output total = total; }",
    );
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("sum.tgp"), plan(&model, "cpu:2", &spread()).compile().unwrap().to_bytes()).unwrap();
    for (name, dtype) in [("w", DType::F32), ("x", DType::F64)] {
        let tensor = Tensor::from_scalars(TensorType::new(dtype, [8]), (1..).map(Scalar::Int));
        OutputFile::new(&folder.path().join(format!("{name}.npy")), 1)
            .unwrap()
            .write(&[(name.into(), tensor)])
            .unwrap();
    }
    folder
}

const ADD: &str = "sum.tgp --entry add --weights w.npy --inputs x.npy";

#[test]
fn tg_run_prints_writes_and_times() {
    let folder = folder();
    let run = |more: &str| command(folder.path(), &format!("{ADD} {more}")).output().unwrap();
    let output = run("--steps 3");
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .starts_with("note: converted `x` from f64 to f32\nstep 1/3  total 204.0")
    );
    let y = "y: f32[8] = [-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, ...]\n  min -3.0, max 4.0, mean 0.5\n";
    assert_eq!(stdout(output), format!("total: f32[] = 612.0\n{y}"));

    assert_eq!(stdout(run("-o out.safetensors")), "");
    let written = fs::read(folder.path().join("out.safetensors")).unwrap();
    assert!(written.ends_with(&[204.0f32, -3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0].map(f32::to_le_bytes).concat()));

    let report = json(run("--json"));
    assert!(report["outputs"][0]["max"] == 204.0 && report["sent_bytes"][0].as_u64() > Some(0), "{report}");
    let times = json(run("--bench --json --steps 4"));
    assert!(
        times["calls"] == 4 && ["median_s", "min_s", "predicted_s"].iter().all(|key| times[key].is_f64()),
        "{times}"
    );
}

#[test]
fn tg_run_says_what_is_wrong() {
    let folder = folder();
    let whole = fs::read(folder.path().join("sum.tgp")).unwrap();
    fs::write(folder.path().join("cut.tgp"), &whole[..whole.len() / 2]).unwrap();
    for (arguments, status, expected) in [
        ("sum.tgp --random", 2, "choose an entry with --entry; the plan has `add`, `peek`"),
        ("sum.tgp --random --entry add --steps 0", 2, "--steps"),
        ("sum.tgp --random --entry add --transport nccl", 2, "only to a plan for GPUs"),
        ("sum.tgp --random --entry sub", 1, "no entry `sub`"),
        ("sum.tgp --entry add --inputs x.npy", 1, "the weights are missing (`w`): give --weights PATH, or --random"),
        ("sum.tgp --entry add --weights w.npy", 1, "the inputs are missing (`x`)"),
        ("sum.tgp --entry add --random -o y.npy", 1, "holds one tensor and there are 2"),
        ("sum.tgp --entry add --random -o no/y.npz", 1, "there is no folder no"),
        ("sum.tgp --entry add --random -o /dev/full", 1, "No space left"),
        ("cut.tgp", 1, "cannot load cut.tgp: the plan is truncated"),
        ("w.npy", 1, "it is not a plan"),
    ] {
        let message = failure(command(folder.path(), arguments).output().unwrap(), status);
        assert!(message.contains(expected), "{arguments}: {message}");
    }
}

#[test]
fn a_full_disk_and_a_closed_pipe_are_reported() {
    let folder = folder();
    let run = |stdout: Stdio| -> Output { command(folder.path(), ADD).stdout(stdout).output().unwrap() };
    assert!(failure(run(File::create("/dev/full").unwrap().into()), 1).contains("standard output: No space left"));
    // Unlike a pipe's other end, this cannot be kept open by a process that another test is starting.
    let (closed, _other) = UnixStream::pair().unwrap();
    closed.shutdown(Shutdown::Write).unwrap();
    assert!(failure(run(OwnedFd::from(closed).into()), 1).contains("standard output: Broken pipe"));
}

#[test]
fn tg_run_links_no_compiler() {
    let binary = env!("CARGO_BIN_EXE_tg-run");
    let libraries = stdout(Command::new("ldd").arg(binary).output().unwrap());
    assert!(libraries.contains("libc.so") && !libraries.contains("LLVM"), "{libraries}");
    let symbols = stdout(Command::new("nm").arg(binary).output().unwrap());
    let linked = ["tg_runtime", "LLVM", "3egg", "tg_frontend", "tg_passes"].map(|name| symbols.contains(name));
    assert_eq!(linked, [true, false, false, false, false]);
}
