//! Compiles `model.tg`, stores the plan, and trains it for three steps, through the documented API alone.

use std::collections::BTreeMap;
use std::path::Path;
use tg::runtime::{
    Bytes, DType, Options, OutputFile, Plan, Scalar, Session, Tensor, TensorFiles, TensorType, read_plan,
};
use tg::{DeviceId, Model, ModelOptions, SearchOptions, Topology};

fn matrix(name: &str, [rows, columns]: [u64; 2], element: fn(u64, u64) -> f64) -> (String, Tensor) {
    let elements = (0..rows * columns).map(|at| Scalar::Float(element(at / columns, at % columns)));
    (name.into(), Tensor::from_scalars(TensorType::new(DType::F32, [rows, columns]), elements))
}

/// Leaves `w.npz` and `x.npz` in `scratch`, and gives each step's loss.
pub fn train(folder: &Path, scratch: &Path) -> Result<Vec<f64>, Box<dyn std::error::Error>> {
    let w = matrix("w", [4, 32], |row, column| row as f64 / 4.0 - column as f64 / 32.0);
    let x = matrix("x", [6, 4], |row, column| ((row + column) % 3) as f64 - 1.0);
    OutputFile::new(&scratch.join("w.npz"), 1)?.write(&[w])?;
    OutputFile::new(&scratch.join("x.npz"), 1)?.write(std::slice::from_ref(&x))?;

    let options = ModelOptions { defines: vec![("RATE".into(), "0.01".into())], ..Default::default() };
    let model = Model::open(folder.join("model.tg"), &options)?;
    let search = SearchOptions {
        spread: true,
        devices: Some(vec![DeviceId(0), DeviceId(2)]),
        memory_limit: Some(Bytes(1 << 30)),
        strategy: "recompute=none".parse()?,
        ..Default::default()
    };
    let gpus = tg::open_topology(&folder.join("topology.toml").to_string_lossy(), None)?;
    assert!(model.plan(&gpus, &Default::default())?.to_string().contains(gpus.name()));
    std::fs::write(scratch.join("model.tgp"), model.plan(&Topology::preset("cpu:3")?, &search)?.compile()?.to_bytes())?;

    let plan: Plan = read_plan(&scratch.join("model.tgp"))?;
    assert_eq!((plan.entries[0].name.as_str(), &plan.entries[0].inputs[0].ty), ("main", &x.1.ty));
    let mut session = Session::load(plan, &TensorFiles::open([scratch.join("w.npz")])?, &Options::default())?;
    let mut losses = Vec::from_iter(session.call("main", &BTreeMap::from([x]))?[0].1.scalars());
    let mut call = session.prepare("main", &TensorFiles::open([scratch.join("x.npz")])?)?;
    for _ in 0..2 {
        session.run(&mut call)?;
        losses.extend(call.outputs()[0].1.scalars());
    }
    assert_eq!(session.stored("steps")?.scalars().next(), Some(Scalar::Int(3)));
    Ok(losses.into_iter().map(Scalar::as_f64).collect())
}
