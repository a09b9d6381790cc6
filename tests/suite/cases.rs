//! The cases in `tests/cases/`: faults that other partitioners have had, with JAX's results and XLA's traffic.

use crate::folder::numbers;
use crate::harness::{file, json, stdout, tg};
use std::path::Path;
use tg::runtime::{Port, Role, Scalar, TensorFiles, TensorSource};
use tg::{Model, SearchOptions, Topology};

pub fn rows(folder: &Path) -> Vec<Vec<String>> {
    csv::Reader::from_path(folder.join("index.csv")).unwrap().deserialize().map(Result::unwrap).collect()
}

/// Checks that `got` has the expected value of each port: floats to within 1e-4, and integers exactly.
pub fn assert_expected(name: &str, ports: &[Port], got: &dyn TensorSource) {
    let expected = TensorFiles::open([file(&format!("tests/cases/values/{name}.expected.safetensors"))]).unwrap();
    assert_eq!(expected.names().len(), ports.len());
    for port in ports {
        let [expected, got] = [&expected, got].map(|source| source.tensor(Role::Inputs, port).unwrap());
        let is_close = |pair| match pair {
            (Scalar::Float(a), Scalar::Float(b)) => (a - b).abs() <= 1e-4,
            (a, b) => a == b,
        };
        assert!(expected.scalars().zip(got.scalars()).all(is_close), "{} of {name}", port.name);
    }
}

#[test]
fn values_are_those_of_one_device() {
    let folder = file("tests/cases/values");
    for row in rows(&folder) {
        let (name, topology) = (&row[0], Topology::preset(&format!("cpu:{}", row[1])).unwrap());
        let model = Model::open(folder.join(format!("{name}.tg")), &Default::default()).unwrap();
        let inputs = TensorFiles::open([folder.join(format!("{name}.inputs.safetensors"))]).unwrap();
        // At these sizes the cheapest plan often gathers first; spreading makes the split ops run.
        for spread in [false, true] {
            let plan =
                model.plan(&topology, &SearchOptions { spread, ..Default::default() }).unwrap().compile().unwrap();
            let ports = plan.entries[0].outputs.clone();
            let mut session =
                tg::runtime::Session::load(plan, &std::collections::BTreeMap::new(), &Default::default()).unwrap();
            let outputs: std::collections::BTreeMap<_, _> =
                session.call("main", &inputs).unwrap().into_iter().collect();
            assert_expected(name, &ports, &outputs);
        }
    }
}

#[test]
fn traffic_stays_within_its_ceiling() {
    let folder = file("tests/cases/traffic");
    for row in rows(&folder) {
        let report = json(tg(&folder, &format!("plan {}.tg -t dgx-h100 --json", row[0])));
        let sent = report["entries"][0]["sent_bytes"].as_u64().unwrap();
        assert!(sent <= row[1].parse().unwrap(), "{} sends {sent} bytes, above {}", row[0], row[1]);
    }
}

/// Shapes and integers must be equal, and floats within `tolerance` times the largest finite magnitude.
fn assert_same_tensors(case: &str, expected: &TensorFiles, got: &TensorFiles, tolerance: f64) {
    assert!(!expected.names().is_empty());
    for name in expected.names() {
        let [expected, got] = [expected, got].map(|files| files.as_stored(Role::Inputs, name).unwrap());
        assert_eq!(got.ty.shape, expected.ty.shape, "{name} of {case}");
        let is_float = expected.ty.dtype.is_float();
        let [expected, got] = [&expected, &got].map(numbers);
        let largest = expected.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most));
        let allowed = if is_float { tolerance * largest } else { 0.0 };
        let is_close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= allowed;
        assert!(expected.iter().zip(&got).all(is_close), "{name} of {case}: {got:?} is not {expected:?}");
    }
}

#[test]
fn faults_reported_of_other_compilers_are_absent() {
    let reports = file("tests/cases/reports");
    let scratch = tempfile::tempdir().unwrap();
    let written = scratch.path().join("out.safetensors");
    for row in rows(&reports) {
        let [name, flags, tolerance, _about] = &row[..] else { panic!("{row:?}") };
        let folder = reports.join(name);
        let model = if folder.join("model.tg").exists() { "model.tg" } else { "model.onnx" };
        let weights = if folder.join("weights.safetensors").exists() { "--weights weights.safetensors" } else { "" };
        let expected = TensorFiles::open([folder.join("expected.safetensors")]).unwrap();
        for flags in ["-t cpu:1", flags] {
            let data = format!("{weights} --inputs inputs.safetensors -o {}", written.display());
            stdout(tg(&folder, &format!("run {model} {flags} {data}")));
            let got = TensorFiles::open([&written]).unwrap();
            assert_same_tensors(&format!("{name} {flags}"), &expected, &got, tolerance.parse().unwrap());
        }
    }
}
