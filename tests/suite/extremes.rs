//! Empty tensors, NaN and infinity on several topologies; and input without end, or too little memory.

use crate::harness::{file, shell, stdout, tg, tg_on};
use std::process::Command;
use tg::runtime::{Role, TensorFiles, TensorSource, read_plan};
use tg_virtual_gpus::VirtualGpus;

#[test]
fn empty_tensors_nan_and_infinity_are_as_in_numpy() {
    let folder = tempfile::tempdir().unwrap();
    let (at, gpus) = (folder.path(), VirtualGpus::new(2));
    stdout(Command::new(env!("TG_PYTHON")).arg(file("tests/suite/extremes.py")).current_dir(at).output().unwrap());
    for target in
        ["cpu:1", "cpu:3", "cpu:4 --scramble 1", "cpu:5 --scramble 2", "dgx-a100:1", "dgx-a100:2 --scramble 3"]
    {
        stdout(tg(at, &format!("compile model.tg --spread -t {target} -o model.tgp")));
        stdout(tg_on(&gpus, at, "run model.tgp --inputs inputs.npz -o got.npz"));
        let files = ["got.npz", "expected.safetensors"].map(|name| TensorFiles::open([at.join(name)]).unwrap());
        for port in &read_plan(&at.join("model.tgp")).unwrap().entries[0].outputs {
            let [got, expected] = files.each_ref().map(|own| own.tensor(Role::Inputs, port).unwrap());
            for (a, b) in got.scalars().zip(expected.scalars()).map(|(a, b)| (a.as_f64(), b.as_f64())) {
                assert!(
                    a == b || a.is_nan() && b.is_nan() || (a - b).abs() < 1e-5,
                    "{} on {target}: {a} for {b}",
                    port.name
                );
            }
        }
    }
}

#[test]
fn endless_input_and_too_little_memory_get_one_line() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.tg"), "const N = 1; entry main(x: f32[N]) { output y = -x; }").unwrap();
    stdout(tg(folder.path(), "compile a.tg -D N=800000000 -o a.tgp"));
    let cases = [
        ("tg check /dev/zero", "larger than the limit"),
        ("tg opt /dev/zero", "larger than the limit"),
        ("tg plan a.tg -t /dev/zero", "too large"),
        ("tg-run /dev/zero", "not a plan"),
        ("tg-run a.tgp --random", "memory"),
        ("tg verify a.tg -D N=100000000", "memory"),
        ("tg run a.tg --inputs /dev/zero", "memory"),
    ];
    for (command, expected) in cases {
        let output = shell(folder.path(), &format!("ulimit -v {}; {command}", 2 << 20));
        let message = String::from_utf8(output.stdout).unwrap();
        assert!(
            output.status.code() == Some(1) && message.contains(expected),
            "{command}: {}\n{message}",
            output.status
        );
    }
}
