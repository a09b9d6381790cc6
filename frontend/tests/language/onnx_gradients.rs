//! The gradients of imported operators against finite differences. An operator that is spelt with `where` or `abs` for
//! the sake of its value can have the right value everywhere and yet a wrong gradient.

use std::collections::BTreeMap;
use tg_autodiff::{AutodiffError, Request, backward};
use tg_frontend::onnx::{ImportedModel, WeightData};
use tg_ir::graph::{Graph, Node};
use tg_ir::ids::{StorageId, ValueId};
use tg_ir::interpret::call;
use tg_ir::module::Entry;
use tg_ir::op::{Elementwise, Op, Reduction};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar, TensorType};

const STEP: f64 = 1e-7;
/// A greater difference is a jump, as that of `Sign` at 0.
const STEEPEST: f64 = 1e5;
/// Larger cases repeat what smaller ones show.
const MOST_ELEMENTS: u64 = 1000;

fn in_f64(ty: &TensorType) -> TensorType {
    TensorType::new(if ty.dtype.is_float() { DType::F64 } else { ty.dtype }, ty.shape.clone())
}

fn widened(tensor: &Tensor) -> Tensor {
    Tensor::from_scalars(in_f64(&tensor.ty), tensor.scalars())
}

/// The entry in f64, with one output: a weighted sum of the first of its own. Then come the gradients by its float inputs.
fn with_gradients(imported: &ImportedModel) -> Option<Entry> {
    let entry = &imported.module.entries[0];
    let mut graph = Graph::default();
    for (_, node) in entry.graph.nodes() {
        graph.push(Node { ty: in_f64(&node.ty), ..node.clone() });
    }
    let y = entry.outputs[0].1;
    let Node { ty, origin, .. } = graph[y].clone();
    if !ty.dtype.is_float() || ty.elements() > MOST_ELEMENTS {
        return None;
    }
    let vector = TensorType::new(DType::F64, [ty.elements()]);
    let mut add = |op, operands: &[ValueId], ty: &TensorType| graph.push(Node::new(op, operands, ty.clone(), origin));
    let positions = add(Op::Iota, &[], &TensorType::new(DType::I32, [ty.elements()]));
    let positions = add(Op::Map(Elementwise::Cast), &[positions], &vector);
    let weights = add(Op::Map(Elementwise::Cos), &[positions], &vector);
    let flat = add(Op::Reshape, &[y], &vector);
    let terms = add(Op::Map(Elementwise::Mul), &[flat, weights], &vector);
    let sum = add(Op::Reduce { reduction: Reduction::Sum, axes: vec![0] }, &[terms], &TensorType::new(DType::F64, [1]));
    let loss = add(Op::Reshape, &[sum], &TensorType::new(DType::F64, []));

    let inputs = graph.nodes().filter(|(_, node)| matches!(node.op, Op::Input(_)) && node.ty.dtype.is_float());
    let inputs: Vec<ValueId> = inputs.map(|(value, _)| value).collect();
    let request = Request { loss, with_respect_to: &inputs, origin, most_nodes: usize::MAX };
    let gradients = match backward(&mut graph, &mut imported.custom_gradients.clone(), &request) {
        Err(AutodiffError::Independent) => Default::default(),
        gradients => gradients.unwrap(),
    };
    let mut outputs = vec![(String::new(), loss)];
    for input in inputs {
        let Op::Input(number) = graph[input].op else { unreachable!() };
        outputs.extend(gradients.get(&input).map(|&gradient| (entry.inputs[number].name.clone(), gradient)));
    }
    Some(Entry { graph, outputs, inputs: entry.inputs.clone(), ..Entry::default() })
}

/// Compares the slope in one random direction, at the case's own inputs and at a point near them. Gives the number of
/// points at which the function was smooth enough for that.
pub fn check_slopes(imported: &ImportedModel, given: &BTreeMap<String, Tensor>) -> Result<usize, String> {
    let is_small = given.values().all(|tensor| tensor.ty.elements() <= MOST_ELEMENTS);
    let Some(entry) = is_small.then(|| with_gradients(imported)).flatten() else { return Ok(0) };
    let mut storage = BTreeMap::new();
    for (number, weight) in imported.weights.iter().enumerate() {
        let WeightData::Inline(bytes) = &weight.data else { panic!("{} is external", weight.name) };
        storage.insert(StorageId::new(number), widened(&Tensor { ty: weight.ty.clone(), bytes: bytes.to_vec() }));
    }
    let mut random = fastrand::Rng::with_seed(0);
    let mut direction = BTreeMap::new();
    for input in &entry.inputs {
        direction.insert(&input.name, (0..input.ty.elements()).map(|_| random.f64() - 0.5).collect::<Vec<f64>>());
    }
    let mut outputs_at = |distance: f64| {
        let moved = entry.inputs.iter().map(|input| {
            let elements = given[&input.name].scalars().zip(&direction[&input.name]);
            let elements =
                elements.map(|(x, step)| if let Scalar::Float(x) = x { Scalar::Float(x + distance * step) } else { x });
            Tensor::from_scalars(in_f64(&input.ty), elements)
        });
        call(&entry, &moved.collect::<Vec<_>>(), &mut storage).outputs
    };
    let mut compared = 0;
    for distance in [0.0, 0.01] {
        let outputs = [-STEP, 0.0, STEP].map(|step| outputs_at(distance + step));
        let [below, here, above] = outputs.each_ref().map(|all| all[0].scalars().next().unwrap().as_f64());
        let from_below = (here - below) / STEP;
        let from_above = (above - here) / STEP;
        let allowed = 1e-4 * from_above.abs().max(1.0) + 1e-7 * here.abs();
        let is_smooth = from_above.abs() < STEEPEST && (from_above - from_below).abs() <= allowed;
        if !is_smooth {
            continue;
        }
        let mut slope = 0.0;
        for ((name, _), gradient) in entry.outputs.iter().zip(&outputs[1]).skip(1) {
            slope += gradient.scalars().zip(&direction[name]).map(|(x, step)| x.as_f64() * step).sum::<f64>();
        }
        if slope.is_nan() || (slope - from_above).abs() > allowed {
            return Err(format!("the slope at {distance} is {slope}, not {from_above}"));
        }
        compared += 1;
    }
    Ok(compared)
}
