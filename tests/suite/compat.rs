//! The files in `tests/compat/` keep working.

#[path = "../compat/program.rs"]
mod program;

use crate::harness::{file, stdout, tg, tg_on};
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
    for plan in [&format!("old/{}.tgp", std::env::consts::ARCH), "old/sm_80.tgp", "a.tgp", "b.tgp"] {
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
