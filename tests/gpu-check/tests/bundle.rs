//! Builds a small bundle and runs its script on virtual GPUs.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use tg_gpu_check::plan_file;
use tg_virtual_gpus::{Architecture, VirtualGpus};

/// The exit status and all that was printed.
fn run(bundle: &Path, machine: &VirtualGpus, only: &[&str]) -> (Option<i32>, String) {
    let path = format!("{}:/usr/bin:/bin", bundle.display());
    let output =
        machine.apply(Command::new(bundle.join("run")).env("PATH", path).args(only)).unwrap().output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_bundle_passes_and_can_fail() {
    let folder = tempfile::tempdir().unwrap();
    let (bundle, checker) = (folder.path().join("a bundle"), env!("CARGO_BIN_EXE_gpu-check"));
    let built =
        Command::new(env!("CARGO_BIN_EXE_gpu-check-bundle")).arg(&bundle).args([checker, "--small"]).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let libraries = String::from_utf8(Command::new("ldd").arg(checker).output().unwrap().stdout).unwrap();
    assert!(libraries.contains("libc.so") && !libraries.contains("LLVM"), "{libraries}");

    let kernels = tg_runtime::read_plan(&plan_file(&bundle, "kernels-bf16-x1", 90)).unwrap().kernels.into_iter();
    let kernels = kernels.chain(tg_runtime::read_plan(&plan_file(&bundle, "kernels-f32-x1", 90)).unwrap().kernels);
    let configs: Vec<String> = kernels.map(|kernel| format!("{} {}", kernel.nest.kind(), kernel.config)).collect();
    let kinds = [
        "map sweep",
        "rows sweep",
        "scatter sweep",
        "topk sweep",
        "tiled matmul, plain",
        "tiled matmul, tensor",
        "pipelined matmul, grouped",
        "attention, grouped",
        "attention, plain",
    ];
    assert!(kinds.iter().all(|kind| configs.iter().any(|config| config.contains(kind))), "{configs:#?}");

    let machine = VirtualGpus { architecture: Architecture(90), driver_version: 12_080, ..VirtualGpus::new(4) };
    let (status, table) = run(&bundle, &machine, &[]);
    assert_eq!(status, Some(0), "{table}");
    // The four planted faults, wmma, and the four collectives over NCCL on more devices than there are GPUs.
    assert!(table.contains(" passed, 9 skipped, 0 failed") && table.contains("emulated, so no times"), "{table}");
    let mut rows = table.lines().filter(|line| line.starts_with('|')).skip(2);
    assert!(rows.all(|row| row.split('|').skip(3).take(2).all(|time| time.trim().is_empty())), "{table}");

    let sanitizer = bundle.join("compute-sanitizer");
    fs::write(
        &sanitizer,
        "#!/bin/sh\n[ $2 = memcheck ] && shift 6 && exec \"$@\"\necho ========= Race reported; exit 1",
    )
    .unwrap();
    fs::set_permissions(&sanitizer, fs::Permissions::from_mode(0o755)).unwrap();
    let (status, table) = run(&bundle, &machine, &["f32-x1 scan"]);
    assert!(
        status == Some(1) && table.contains("2 passed, 0 skipped, 1 failed") && table.contains("Race reported"),
        "{table}"
    );
    fs::remove_file(sanitizer).unwrap();

    let expected = bundle.join("plans/kernels-f32-x1/scan.safetensors");
    let mut bytes = fs::read(&expected).unwrap();
    *bytes.last_mut().unwrap() ^= 0x80;
    fs::write(expected, bytes).unwrap();
    let (status, table) = run(&bundle, &machine, &["f32-x1 scan"]);
    assert!(status == Some(1) && table.contains("FAILED") && table.contains("`running` has"), "{table}");

    let (status, message) = run(&bundle, &VirtualGpus { driver_version: 0, ..machine }, &[]);
    assert!(status == Some(1) && message.lines().count() == 1 && message.contains("NVIDIA driver"), "{message}");
}
