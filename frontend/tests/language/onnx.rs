//! ONNX models that Python scripts write, imported and run in the interpreter.

use crate::onnx_gradients::check_slopes;
use crate::values::{generate, load};
use crate::{read, workspace};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tg_frontend::onnx::{self, ImportOptions, ImportedModel, OnnxError, WeightData};
use tg_ir::ids::StorageId;
use tg_ir::op::{Elementwise, Op};
use tg_ir::tensor::Tensor;
use tg_ir::types::DType;

fn import(path: &Path, options: &ImportOptions) -> Result<ImportedModel, OnnxError> {
    let bytes = std::fs::read(path).unwrap().into();
    let imported = onnx::import("model.onnx", bytes, options, &|_, _, _| Err("no file is read".into()))?;
    imported.module.verify().unwrap();
    Ok(imported)
}

/// Imports a model, and fixes the inputs that the errors ask for.
fn import_fixing(path: &Path, inputs: &BTreeMap<String, Tensor>) -> Result<ImportedModel, OnnxError> {
    let mut options = ImportOptions::default();
    loop {
        let outcome = import(path, &options);
        let cause = if let Err(OnnxError::Node { cause, .. }) = &outcome { Some(&**cause) } else { None };
        let Some(OnnxError::NotConstant { inputs: names, .. }) = cause else { return outcome };
        options.constants.extend(names.iter().map(|name| (name.clone(), inputs[name].clone())));
    }
}

/// The first output that is not as expected. As in ONNX's own runner, bf16 is allowed two units in the last place.
fn difference(imported: &ImportedModel, case: &Path, [relative, absolute]: [f64; 2]) -> Option<String> {
    let [given, expected] =
        ["inputs", "expected"].map(|role| load(&case.with_extension(format!("{role}.safetensors"))));
    let storage = imported.weights.iter().enumerate().map(|(number, weight)| {
        let WeightData::Inline(bytes) = &weight.data else { panic!("{} is external", weight.name) };
        (StorageId::new(number), Tensor { ty: weight.ty.clone(), bytes: bytes.to_vec() })
    });
    let entry = &imported.module.entries[0];
    let inputs: Vec<Tensor> = entry.inputs.iter().map(|input| given[&input.name].clone()).collect();
    let outcome = tg_ir::interpret::call(entry, &inputs, &mut storage.collect());
    if let Some((_, value)) = outcome.failed_check {
        return Some(format!("{value} is taken to be out of range"));
    }
    entry.outputs.iter().zip(outcome.outputs).find_map(|((name, _), got)| {
        let want = &expected[name];
        if got.ty != want.ty {
            return Some(format!("{name} is {} but should be {}", got.ty, want.ty));
        }
        let relative = if got.ty.dtype == DType::Bf16 { relative.max(1.0 / 64.0) } else { relative };
        let is_near = |x: f64, y: f64| {
            x.is_nan() && y.is_nan() || y.is_finite() && (x - y).abs() <= absolute + relative * y.abs()
        };
        let mut pairs = got.scalars().zip(want.scalars());
        let (x, y) = pairs.find(|(x, y)| x != y && !(got.ty.dtype.is_float() && is_near(x.as_f64(), y.as_f64())))?;
        Some(format!("{name} has {x} where it should have {y}"))
    })
}

/// The snapshot lists the cases that use only supported operators and types, and yet do not pass. Those with a NaN gradient
/// take the softmax of a row of -inf and then replace it, so `where` has a NaN in its other branch.
#[test]
fn node_tests_pass_or_are_refused() {
    let (folder, _) = generate("onnx/node_cases.py");
    let folder = folder.path();
    let cases: Vec<serde_json::Value> = serde_json::from_str(&read(folder.join("cases.json"))).unwrap();
    let operators = onnx::operators();
    let (mut passed, mut others) = (0, String::new());
    let mut slopes = 0;
    for case in &cases {
        let name = case["name"].as_str().unwrap();
        let path = folder.join(format!("{name}.onnx"));
        let known = |name: &serde_json::Value| operators.iter().any(|operator| name == operator);
        if case["has_types"] == false || !case["operators"].as_array().unwrap().iter().all(known) {
            assert!(import(&path, &ImportOptions::default()).is_err(), "{name} is not refused");
            continue;
        }
        let tolerances = ["rtol", "atol"].map(|key| case[key].as_f64().unwrap());
        let inputs = load(&path.with_extension("inputs.safetensors"));
        let imported = import_fixing(&path, &inputs);
        match imported.as_ref().map_or(Ok(0), |imported| check_slopes(imported, &inputs)) {
            Ok(compared) => slopes += compared,
            Err(difference) => others += &format!("{name} has a wrong gradient: {difference}\n"),
        }
        match imported.map(|imported| difference(&imported, &path, tolerances)) {
            Ok(None) => passed += 1,
            Ok(Some(difference)) => others += &format!("{name} differs: {difference}\n"),
            Err(error) => others += &format!("{name} is refused: {error}\n"),
        }
    }
    insta::assert_snapshot!(format!("{passed} of {} pass, and {slopes} slopes are right\n{others}", cases.len()));
}

#[test]
fn the_manual_lists_the_operators() {
    let manual = read(workspace("docs/onnx.md"));
    let table = manual.split("\n## ").find(|section| section.starts_with("Operators")).unwrap();
    let rows =
        table.lines().filter(|line| line.starts_with('|')).skip(2).take_while(|row| !row.contains("| Operator |"));
    let mut listed: Vec<&str> = rows.flat_map(|row| row.split('|').nth(2).unwrap().split_whitespace()).collect();
    listed.sort_unstable();
    assert_eq!(listed, onnx::operators());
    assert!(table.contains(&format!("{} operators", listed.len())));
}

fn sized(defines: &[(&str, &str)]) -> ImportOptions {
    ImportOptions {
        defines: defines.iter().map(|&(name, size)| (name.into(), size.into())).collect(),
        ..ImportOptions::default()
    }
}

fn right(path: PathBuf, options: &ImportOptions) -> ImportedModel {
    let imported = import(&path, options).unwrap();
    assert_eq!(difference(&imported, &path, [1e-4, 1e-4]), None);
    imported
}

#[test]
fn the_habits_of_exporters_are_understood() {
    let (folder, _) = generate("onnx/models.py");
    let path = |name: &str| folder.path().join(format!("{name}.onnx"));
    let names =
        |imported: &ImportedModel| imported.weights.iter().map(|weight| weight.name.clone()).collect::<Vec<_>>();
    assert_eq!(names(&right(path("functions"), &ImportOptions::default())), ["row"]);
    right(path("opset11"), &ImportOptions::default());

    let transformer = right(path("transformer"), &sized(&[("batch", "2"), ("length", "5")]));
    let layers = (0..6).flat_map(|layer| ["gain", "w", "o"].map(|name| format!("{name}{layer}")));
    assert_eq!(names(&transformer), ["table".into(), "hidden".into()].into_iter().chain(layers).collect::<Vec<_>>());
    let module = &transformer.module;
    let nodes = || module.entries[0].graph.nodes().map(|(_, node)| node);
    assert!(!nodes().any(|node| matches!(node.op, Op::Concat { .. })));
    let exponentials = nodes().filter(|node| node.op == Op::Map(Elementwise::Exp));
    assert!(exponentials.map(|node| module.locate(node.origin)).eq((0..6).map(|n| format!("model.onnx:softmax{n}"))));
    assert_eq!(tg_ir::text::parse("printed", &tg_ir::text::print(module)).as_ref(), Ok(module));

    // No large tensor is read, since `import` lets no file be opened.
    let external = import(&path("external"), &sized(&[("batch", "2"), ("length", "5")])).unwrap();
    let mut large = external.weights.iter().filter(|weight| weight.name != "hidden");
    assert!(large.all(|weight| matches!(weight.data, WeightData::External { .. })));
}

#[test]
fn an_imported_model_is_differentiated() {
    let (folder, _) = generate("onnx/models.py");
    let path = folder.path().join("classifier.onnx");
    let differentiated = |with_custom_gradients: bool| {
        let mut imported = right(path.clone(), &ImportOptions::default());
        if !with_custom_gradients {
            imported.custom_gradients.clear();
        }
        let params: Vec<StorageId> = (0..imported.weights.len()).map(StorageId::new).collect();
        tg_autodiff::differentiate(&mut imported.module, "main", "loss", &params, &imported.custom_gradients).unwrap();
        imported.module.verify().unwrap();
        assert_eq!(imported.module.entries[0].outputs.len(), 4);
        difference(&imported, &path, [1e-5, 1e-6])
    };
    assert_eq!(differentiated(true), None);
    // Sigmoid must reach the pass as one function.
    assert!(differentiated(false).is_some());

    for number in 0..9 {
        let path = folder.path().join(format!("activation{number}.onnx"));
        let inputs = load(&path.with_extension("inputs.safetensors"));
        let compared = check_slopes(&import(&path, &ImportOptions::default()).unwrap(), &inputs);
        assert!(matches!(compared, Ok(1 | 2)), "activation {number}: {compared:?}");
    }
}

#[test]
fn wrong_models_are_refused_by_name() {
    let (folder, _) = generate("onnx/models.py");
    let fixing = |name: &str, dtype, elements: &[i64]| {
        let ty = tg_ir::types::TensorType::new(dtype, [elements.len() as u64]);
        let tensor = Tensor::from_scalars(ty, elements.iter().map(|&element| tg_ir::types::Scalar::Int(element)));
        ImportOptions { constants: [(name.into(), tensor)].into(), ..ImportOptions::default() }
    };
    let plain =
        ["operators", "attribute", "shapes", "undefined", "type", "sizes", "opset", "recursion", "parent", "absolute"];
    let cases = plain.map(|name| (format!("wrong_{name}"), ImportOptions::default())).into_iter().chain([
        ("wrong_sizes".into(), sized(&[("bacth", "2")])),
        ("wrong_sizes".into(), sized(&[("batch", "-2")])),
        ("wrong_sizes".into(), sized(&[("batch", "1099511627776"), ("x.1", "1099511627776")])),
        ("reshape".into(), ImportOptions::default()),
        ("reshape".into(), fixing("size", DType::I64, &[3, 2])),
        ("reshape".into(), fixing("sizes", DType::F32, &[3, 2])),
        ("reshape".into(), fixing("sizes", DType::I32, &[4, 2])),
    ]);
    let message = |(name, options): (String, ImportOptions)| {
        format!("{name}: {}\n", import(&folder.path().join(format!("{name}.onnx")), &options).unwrap_err())
    };
    insta::assert_snapshot!(cases.map(message).collect::<String>());
}

#[test]
fn a_damaged_file_never_panics_and_a_truncated_one_is_refused() {
    let (folder, _) = generate("onnx/models.py");
    let mut random = fastrand::Rng::with_seed(0);
    let import =
        |bytes: Vec<u8>| onnx::import("", bytes.into(), &ImportOptions::default(), &|_, _, _| Err(String::new()));
    for name in ["functions.onnx", "opset11.onnx"] {
        let whole = std::fs::read(folder.path().join(name)).unwrap();
        for _ in 0..100 {
            assert!(import(whole[..random.usize(..whole.len())].into()).is_err());
            let mut damaged = whole.clone();
            damaged[random.usize(..whole.len())] = random.u8(..);
            assert!(import(damaged).map_or(true, |imported| imported.module.verify().is_ok()));
        }
    }
}

#[test]
fn onnx_runtimes_own_operators_give_its_results() {
    let (folder, names) = generate("onnx/microsoft.py");
    let mut faults = Vec::new();
    for name in names.lines() {
        let path = folder.path().join(format!("{name}.onnx"));
        let fault = match import(&path, &ImportOptions::default()) {
            Ok(imported) => difference(&imported, &path, [1e-4, 1e-5]),
            Err(refusal) => Some(refusal.to_string()),
        };
        faults.extend(fault.map(|fault| format!("{name}: {fault}")));
    }
    assert!(names.lines().count() > 30 && faults.is_empty(), "{faults:#?}");
}
