//! What `run` and `bench` print.

use crate::session::Session;
use serde_json::{Value, json};
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};
use tg_ir::units::Seconds;

/// How many elements of an output are shown.
const ELEMENTS_SHOWN: usize = 6;

#[derive(Clone, Copy)]
struct FiniteStatistics {
    min: Scalar,
    max: Scalar,
    mean: f64,
}

struct TensorStatistics {
    /// Of the finite elements, if there are any.
    finite: Option<FiniteStatistics>,
    not_finite: u64,
}

impl TensorStatistics {
    fn of(tensor: &Tensor) -> Self {
        let mut extremes = None;
        let mut sum = 0.0;
        let mut count = 0;
        for element in tensor.scalars().filter(|element| element.as_f64().is_finite()) {
            let (min, max) = extremes.get_or_insert((element, element));
            if element.as_f64() < min.as_f64() {
                *min = element;
            } else if element.as_f64() > max.as_f64() {
                *max = element;
            }
            sum += element.as_f64();
            count += 1;
        }
        let finite = extremes.map(|(min, max)| FiniteStatistics { min, max, mean: sum / count as f64 });
        Self { finite, not_finite: tensor.ty.elements() - count }
    }
}

/// A float has no more digits than its type needs.
pub fn format_scalar(element: Scalar, dtype: DType) -> String {
    match (element, dtype) {
        (Scalar::Int(value), DType::Bool) => (value != 0).to_string(),
        (Scalar::Float(value), DType::F32 | DType::Bf16 | DType::F16) if !value.is_nan() => {
            format!("{:?}", value as f32)
        }
        _ => element.to_string(),
    }
}

pub fn json_number(element: Scalar) -> Value {
    if let Scalar::Int(value) = element { json!(value) } else { json!(element.as_f64()) }
}

pub fn outputs_summary(outputs: &[(String, Tensor)]) -> String {
    outputs.iter().map(|(name, tensor)| tensor_summary(name, tensor)).collect()
}

fn tensor_summary(name: &str, tensor: &Tensor) -> String {
    let ty = &tensor.ty;
    let shown: Vec<String> =
        tensor.scalars().take(ELEMENTS_SHOWN).map(|element| format_scalar(element, ty.dtype)).collect();
    let shown = shown.join(", ");
    if ty.rank() == 0 {
        return format!("{name}: {ty} = {shown}\n");
    }
    if ty.elements() <= ELEMENTS_SHOWN as u64 {
        return format!("{name}: {ty} = [{shown}]\n");
    }

    let TensorStatistics { finite, not_finite } = TensorStatistics::of(tensor);
    let mut facts = Vec::new();
    if let Some(FiniteStatistics { min, max, mean }) = finite {
        facts.push(format!("min {}", format_scalar(min, ty.dtype)));
        facts.push(format!("max {}", format_scalar(max, ty.dtype)));
        facts.push(format!("mean {:?}", mean as f32));
    }
    if not_finite > 0 {
        facts.push(format!("{not_finite} not finite"));
    }
    format!("{name}: {ty} = [{shown}, ...]\n  {}\n", facts.join(", "))
}

/// The JSON fields that both commands have.
fn common_fields(session: &Session, entry: usize) -> Value {
    json!({
        "entry": session.plan().entries[entry].name,
        "hardware": session.hardware(),
        "transport": session.transport(),
        "sent_bytes": session.sent_bytes(),
    })
}

fn tensor_json(name: &str, tensor: &Tensor) -> Value {
    let TensorStatistics { finite, not_finite } = TensorStatistics::of(tensor);
    json!({
        "name": name,
        "dtype": tensor.ty.dtype.to_string(),
        "shape": tensor.ty.shape,
        "min": finite.map(|finite| json_number(finite.min)),
        "max": finite.map(|finite| json_number(finite.max)),
        "mean": finite.map(|finite| finite.mean),
        "not_finite": not_finite,
    })
}

pub fn outputs_json(session: &Session, entry: usize, outputs: &[(String, Tensor)], steps: Vec<Value>) -> String {
    let mut object = common_fields(session, entry);
    object["outputs"] = outputs.iter().map(|(name, tensor)| tensor_json(name, tensor)).collect();
    object["steps"] = steps.into();
    format!("{object:#}\n")
}

/// There must be at least one time.
pub fn call_times(session: &Session, entry: usize, mut times: Vec<Seconds>, as_json: bool) -> String {
    times.sort_by(|a, b| a.0.total_cmp(&b.0));
    let calls = times.len();
    let median = (times[calls / 2] + times[(calls - 1) / 2]) * 0.5;
    let least = times[0];
    let plan = session.plan();
    let predicted = plan.entries[entry].predicted;
    if as_json {
        let mut object = common_fields(session, entry);
        object["median_s"] = json!(median);
        object["min_s"] = json!(least);
        object["predicted_s"] = json!(predicted);
        object["calls"] = json!(calls);
        return format!("{object:#}\n");
    }
    let mut text = format!("{} on {}\n", plan.entries[entry].name, session.hardware());
    text += &format!("  measured   {median} median, {least} least, over {calls} calls\n");
    text += &format!("  predicted  {predicted} on {}\n", plan.topology);
    text
}
