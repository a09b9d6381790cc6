//! `tg topo detect`, against a stand-in for NVIDIA's libraries and on this machine's processor.

use std::path::Path;
use std::process::{Command, Output};
use tg_ir::ids::DeviceId;
use tg_ir::units::{Bandwidth, Bytes, FlopRate};
use tg_topology::{Basis, Processor, Topology};

fn detect() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tg"));
    command.args(["topo", "detect"]);
    command
}

fn topology(output: Output) -> Topology {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    tg_topology::parse("detected", &output.stdout, None).unwrap()
}

fn build_stand_ins(folder: &Path) {
    let driver = folder.join("libcuda.so.1");
    let flags = ["--edition=2024", "--crate-type=cdylib", "tests/suite/detect/nvidia.rs", "-o"];
    assert!(Command::new("rustc").args(flags).arg(&driver).status().unwrap().success());
    std::fs::copy(driver, folder.join("libnvidia-ml.so.1")).unwrap();
}

#[test]
fn gpus_and_their_links_come_from_the_driver_and_nvml() {
    let folder = tempfile::tempdir().unwrap();
    build_stand_ins(folder.path());
    let found = topology(detect().env("LD_LIBRARY_PATH", folder.path()).output().unwrap());

    let known = found.device(DeviceId(1));
    let unknown = found.device(DeviceId(2));
    assert_eq!((known.kind.as_str(), known.memory, known.basis), ("a100-pcie", Bytes(79 << 30), Basis::Published));
    assert_eq!(unknown.kind, "NVIDIA \"Future\" 9000");
    assert!(matches!(unknown.processor, Processor::Cuda { capability: 120, multiprocessors: 100, .. }));
    // 100 multiprocessors of 128 lanes at 2 GHz, and 256 bits on both edges of 10 GHz.
    assert_eq!((unknown.speeds.f32, unknown.speeds.memory), (FlopRate(51.2e12), Bandwidth(640e9)));
    let bandwidths = [1, 2].map(|to| found.path(DeviceId(0), DeviceId(to)).bandwidth.to_string());
    assert_eq!(bandwidths, ["300 GB/s", "15.8 GB/s"]);

    let broken = detect().env("LD_LIBRARY_PATH", folder.path()).env("BROKEN", "1").output().unwrap();
    assert_eq!(broken.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&broken.stderr).contains("cuInit failed with status 803"));
}

#[test]
fn measuring_gives_a_topology_that_says_so() {
    let found = topology(detect().args(["--cpu", "2", "--measure"]).output().unwrap());
    assert_eq!(found.device(DeviceId(1)).basis, Basis::Measured);
    assert_eq!(found.device(DeviceId(1)).processor, Topology::preset("cpu:2").unwrap().device(DeviceId(1)).processor);
}
