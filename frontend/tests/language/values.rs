//! Runs folders of `NAME.tg`, `NAME.inputs.safetensors` and `NAME.expected.safetensors` in the interpreter.

use crate::{compile, read, workspace};
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::path::Path;
use tg_ir::ids::StorageId;
use tg_ir::module::{Module, StorageKind};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar, TensorType};

pub fn load(path: &Path) -> BTreeMap<String, Tensor> {
    let bytes = std::fs::read(path).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| {
        let dtype = match view.dtype() {
            Dtype::BOOL => DType::Bool,
            other => other.to_string().to_lowercase().parse().unwrap(),
        };
        let shape: Vec<u64> = view.shape().iter().map(|&size| size as u64).collect();
        (name, Tensor { ty: TensorType::new(dtype, shape), bytes: view.data().into() })
    });
    tensors.collect()
}

fn agree(got: Scalar, expected: Scalar, dtype: DType) -> bool {
    let (Scalar::Float(got), Scalar::Float(expected)) = (got, expected) else { return got == expected };
    // One unit in the last place of f16 is 2^-10.
    let tolerance = if dtype == DType::F16 { 1e-3 } else { 1e-5 };
    got == expected
        || got.is_nan() && expected.is_nan()
        || expected.is_finite() && (got - expected).abs() <= tolerance * expected.abs().max(1.0)
}

/// The params that `weights` has, and all state, before the first call.
pub fn stored(module: &Module, weights: &BTreeMap<String, Tensor>) -> BTreeMap<StorageId, Tensor> {
    let storage = module.storage.iter().enumerate().filter_map(|(number, stored)| match stored.kind {
        StorageKind::Param => Some((StorageId::new(number), weights.get(&stored.name)?.clone())),
        StorageKind::State => Some((StorageId::new(number), Tensor::zeros(stored.ty.clone()))),
    });
    storage.collect()
}

/// Calls every entry in turn, and compares all their outputs. Inputs and params come from one file.
fn run(program: &Path) -> Result<(), String> {
    let text = read(program);
    let module = compile(&text, "")?;
    let given = load(&program.with_extension("inputs.safetensors"));
    let mut expected = load(&program.with_extension("expected.safetensors"));
    let mut storage = stored(&module, &given);
    for entry in &module.entries {
        let inputs: Vec<Tensor> = entry.inputs.iter().map(|input| given[&input.name].clone()).collect();
        let outcome = tg_ir::interpret::call(entry, &inputs, &mut storage);
        if let Some((_, value)) = outcome.failed_check {
            return Err(format!("{text}\n{value} is taken to be out of range"));
        }
        for ((name, _), got) in entry.outputs.iter().zip(outcome.outputs) {
            let want = expected.remove(name).ok_or(format!("`{name}` is not expected"))?;
            if got.ty != want.ty || !got.scalars().zip(want.scalars()).all(|(a, b)| agree(a, b, got.ty.dtype)) {
                let [got, want] = [got, want].map(|tensor| {
                    format!("{} {:?}", tensor.ty, tensor.scalars().take(24).map(Scalar::as_f64).collect::<Vec<_>>())
                });
                return Err(format!("{text}\n`{name}` is {got}\nbut should be {want}"));
            }
        }
    }
    expected.keys().next().map_or(Ok(()), |name| Err(format!("`{name}` is missing")))
}

pub fn run_all<'a>(folder: &Path, names: impl Iterator<Item = &'a str>) {
    let outcomes: Vec<_> = names.map(|name| (name, run(&folder.join(format!("{name}.tg"))))).collect();
    let failures = outcomes.iter().filter_map(|(name, outcome)| Some(format!("{name}: {}", outcome.as_ref().err()?)));
    let failures: Vec<String> = failures.collect();
    assert!(!outcomes.is_empty() && failures.is_empty(), "{}", failures.join("\n\n"));
}

/// The folder that a script below `frontend/tests` has filled, and what it printed.
pub fn generate(script: &str) -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let python = std::env::var("TG_PYTHON").unwrap_or("python3".into());
    let script = workspace("frontend/tests").join(script);
    let output = std::process::Command::new(python).arg("-B").arg(script).arg(folder.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    (folder, String::from_utf8(output.stdout).unwrap())
}

/// Runs the cases that a script writes. It prints their names.
fn run_generated(script: &str) {
    let (folder, names) = generate(&format!("numpy/{script}"));
    run_all(folder.path(), names.lines());
}

#[test]
fn partitioning_cases_give_the_values_of_jax() {
    let folder = workspace("tests/cases/values");
    let index = read(folder.join("index.csv"));
    run_all(&folder, index.lines().skip(1).filter_map(|row| row.split(',').next()));
}

#[test]
fn operators_and_builtins_agree_with_numpy() {
    run_generated("expressions.py");
}

#[test]
fn programs_agree_with_numpy() {
    run_generated("programs.py");
}
