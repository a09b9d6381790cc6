//! Calls the `.tg` function of an operator.
//!
//! A node's inputs are passed by position and its attributes by name, so a parameter such as `axes?` takes what was an
//! attribute in one opset and an input in the next. An attribute that the function lacks is refused. The name of a
//! parameter says whether it gets a tensor or a constant, and a function may ask for these as well:
//!
//! | Parameter | Gets |
//! | --- | --- |
//! | `opset` | The version of the operators |
//! | `outputs` | The number of the node's outputs |
//! | `element_type` | That of its first input |

use super::error::{OnnxError, Result};
use super::host::{SMALL, Source};
use super::proto::{self, AttributeKind};
use super::tensors::{Weight, element_type};
use super::walk::{Attributes, Importer};
use crate::lower::value::Value;
use crate::syntax::ast::Passing;
use tg_ir::ids::ValueId;
use tg_ir::op::Op;
use tg_ir::tensor::Tensor;
use tg_ir::types::{DType, Scalar};

/// Inputs that decide a shape or a branch. They get a number or a list of numbers.
const CONSTANT: [&str; 17] = [
    "axes",
    "axis",
    "delta",
    "depth",
    "ends",
    "k",
    "limit",
    "pads",
    "repeats",
    "roi",
    "scales",
    "sizes",
    "split",
    "start",
    "starts",
    "steps",
    "training_mode",
];
/// Inputs that get a number if they are constant scalars, since fewer or cheaper nodes then do.
const CONSTANT_IF_SCALAR: [&str; 4] = ["constant_value", "exponent", "position", "ratio"];
/// Attributes that get an element type in place of its number.
const ELEMENT_TYPES: [&str; 4] = ["dtype", "softmax_precision", "stash_type", "to"];

fn list(items: impl Iterator<Item = Value>) -> Result<Value> {
    Value::list(items).map_err(|_| OnnxError::Invalid("a list has too many items".into()))
}

fn constant(tensor: &Tensor) -> Result<Value> {
    let mut numbers = tensor.scalars().map(|element| match element {
        Scalar::Int(truth) if tensor.ty.dtype == DType::Bool => Value::Bool(truth != 0),
        Scalar::Int(number) => Value::Int(number),
        Scalar::Float(number) => Value::Float(number),
    });
    if tensor.ty.rank() == 0 { Ok(numbers.next().expect("a scalar has an element")) } else { list(numbers) }
}

impl Importer<'_, '_, '_> {
    /// The elements of a value that must be known when compiling.
    pub fn known(&mut self, value: ValueId, what: &str) -> Result<&Tensor> {
        let graph = &self.library.build().graph;
        if self.host.source(graph, value) == Source::Input {
            let needed = graph.needed_by([value]);
            let inputs = graph.nodes().filter_map(|(source, node)| match node.op {
                Op::Input(number) if needed[source.index()] => Some(self.inputs[number].name.clone()),
                _ => None,
            });
            return Err(OnnxError::NotConstant { what: what.into(), inputs: inputs.collect() });
        }
        self.host.fix(graph, value);
        self.host.value(graph, value, Source::Trained)?.ok_or_else(|| {
            OnnxError::Invalid(format!(
                "{what} must be known when compiling, but depends on a tensor of more than {SMALL} elements"
            ))
        })
    }

    fn input(&mut self, parameter: &str, value: ValueId) -> Result<Value> {
        if CONSTANT.contains(&parameter) {
            return constant(self.known(value, &format!("its input `{parameter}`"))?);
        }
        let graph = &self.library.build().graph;
        let wanted = CONSTANT_IF_SCALAR.contains(&parameter) && graph[value].ty.rank() == 0;
        if wanted && self.host.source(graph, value) == Source::Constants {
            return constant(self.known(value, parameter)?);
        }
        Ok(Value::Tensor(value))
    }

    fn attribute(&mut self, node: &proto::Node, name: &str, attribute: &proto::Attribute) -> Result<Value> {
        let what = || format!("the attribute {name:?}");
        if let Some(tensor) = &attribute.tensor {
            let weight = Weight::new(node.outputs.first().unwrap_or(&node.name), tensor)?;
            return self.read(weight, false, false).map(Value::Tensor);
        }
        match attribute.kind() {
            AttributeKind::Int if ELEMENT_TYPES.contains(&name) => element_type(attribute.int, what).map(Value::DType),
            AttributeKind::Int => Ok(Value::Int(attribute.int)),
            AttributeKind::Float => Ok(Value::Float(attribute.float.into())),
            AttributeKind::Text => Ok(Value::Text(String::from_utf8_lossy(&attribute.text).into())),
            AttributeKind::Ints => list(attribute.ints.iter().map(|&number| Value::Int(number))),
            AttributeKind::Floats => list(attribute.floats.iter().map(|&number| Value::Float(number.into()))),
            AttributeKind::Other => Err(OnnxError::Type { what: what(), found: format!("number {}", attribute.kind) }),
        }
    }

    /// Lowers a node of a supported operator, and gives its outputs.
    pub fn operator(
        &mut self,
        node: &proto::Node,
        inputs: &[Option<ValueId>],
        attributes: &Attributes<'_>,
        opset: i64,
    ) -> Result<Vec<ValueId>> {
        let function = self.library.function(&node.operator).expect("the operators have been checked");
        let parameter = |name: &str| function.parameters.iter().map(|each| each.name).find(|each| each.text == name);
        let mut positional = function.parameters.iter().filter(|each| !matches!(each.passing, Passing::Default(_)));
        let mut arguments = Vec::new();
        for input in &inputs[..inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1)] {
            let name = positional.next().map_or("", |parameter| parameter.name.text);
            arguments.push((None, input.map_or(Ok(Value::None), |value| self.input(name, value))?));
        }
        let first = inputs.first().copied().flatten();
        let context = [
            ("opset", Value::Int(opset)),
            ("outputs", Value::Int(node.outputs.len() as i64)),
            ("element_type", first.map_or(Value::None, |first| Value::DType(self.library.build().ty(first).dtype))),
        ];
        arguments.extend(context.into_iter().filter_map(|(name, value)| Some((Some(parameter(name)?), value))));
        for (name, attribute) in attributes {
            let unsupported = || OnnxError::Invalid(format!("the attribute {name:?} is not supported"));
            arguments.push((Some(parameter(name).ok_or_else(unsupported)?), self.attribute(node, name, attribute)?));
        }
        let result = self.library.call(function, arguments).map_err(OnnxError::Invalid)?;
        let tensor = |leaf: &Value| match leaf {
            Value::Tensor(tensor) => Ok(*tensor),
            _ => Err(OnnxError::Invalid("an input is missing, or is given as an attribute".into())),
        };
        result.leaves().into_iter().map(tensor).collect()
    }
}
