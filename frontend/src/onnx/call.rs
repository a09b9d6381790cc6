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

use super::constant_folding::{MAX_FOLDED_ELEMENTS, ModelTensorKind, Provenance};
use super::error::{OnnxError, Result};
use super::importer::{Attributes, Importer, function_name};
use super::proto::{self, AttributeType};
use super::tensors::{Weight, element_type};
use crate::lower::value::ExprValue;
use crate::syntax::ast::{CallArgument, FunctionDecl, Name};
use tg_ir::ids::ValueId;
use tg_ir::op::Op;
use tg_ir::tensor::Tensor;

/// Inputs that decide a shape or a branch. They get a number or a list of numbers.
const CONSTANT_INPUTS: [&str; 18] = [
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
    "total_length",
    "training_mode",
];
/// Inputs that get a number if they are constant scalars, since fewer or cheaper nodes then do.
const CONSTANT_IF_SCALAR: [&str; 4] = ["constant_value", "exponent", "position", "ratio"];
/// Attributes that get an element type in place of its number.
const ELEMENT_TYPES: [&str; 4] = ["dtype", "softmax_precision", "stash_type", "to"];

fn list(items: impl Iterator<Item = ExprValue>) -> Result<ExprValue> {
    ExprValue::list(items).map_err(|_| OnnxError::Invalid("a list has too many items".into()))
}

/// A scalar as a number, and any other tensor as a flat list of them.
fn tensor_to_constant(tensor: &Tensor) -> Result<ExprValue> {
    let mut numbers = tensor.scalars().map(|element| ExprValue::from_scalar(element, tensor.ty.dtype));
    if tensor.ty.rank() == 0 { Ok(numbers.next().expect("a scalar has an element")) } else { list(numbers) }
}

fn find_parameter<'a>(function: &FunctionDecl<'a>, name: &str) -> Option<Name<'a>> {
    function.parameters.iter().map(|parameter| parameter.name).find(|parameter| parameter.text == name)
}

impl Importer<'_, '_, '_> {
    /// The elements of a value that must be known when compiling.
    pub fn require_constant(&mut self, value: ValueId, what: &str) -> Result<&Tensor> {
        let graph = &self.library.builder().graph;
        if self.folder.provenance(graph, value) == Provenance::Input {
            let needed = graph.needed_by([value]);
            let mut inputs = Vec::new();
            for (source, node) in graph.nodes() {
                if let Op::Input(number) = node.op
                    && needed[source.index()]
                {
                    inputs.push(self.inputs[number].name.clone());
                }
            }
            return Err(OnnxError::NotConstant { what: what.into(), inputs });
        }
        self.folder.fix(graph, value);
        match self.folder.evaluate(graph, value, Provenance::Trained)? {
            Some(tensor) => Ok(tensor),
            None => Err(OnnxError::Invalid(format!(
                "{what} must be known when compiling, but depends on a tensor of more than \
                 {MAX_FOLDED_ELEMENTS} elements"
            ))),
        }
    }

    /// An input of a node, as a tensor or as a constant, whichever the name of its `parameter` asks for.
    fn input_argument(&mut self, parameter: &str, value: ValueId) -> Result<ExprValue> {
        if CONSTANT_INPUTS.contains(&parameter) {
            return tensor_to_constant(self.require_constant(value, &format!("its input `{parameter}`"))?);
        }
        let graph = &self.library.builder().graph;
        let prefers_constant = CONSTANT_IF_SCALAR.contains(&parameter) && graph[value].ty.rank() == 0;
        if prefers_constant && self.folder.provenance(graph, value) == Provenance::Constants {
            return tensor_to_constant(self.require_constant(value, parameter)?);
        }
        Ok(ExprValue::Tensor(value))
    }

    fn attribute_argument(
        &mut self,
        node: &proto::NodeProto,
        name: &str,
        attribute: &proto::AttributeProto,
    ) -> Result<ExprValue> {
        let what = || format!("the attribute {name:?}");
        if let Some(tensor) = &attribute.tensor {
            let weight = Weight::new(node.outputs.first().unwrap_or(&node.name), tensor)?;
            return self.read_weight(weight, ModelTensorKind::Attribute).map(ExprValue::Tensor);
        }
        match attribute.kind() {
            AttributeType::Int if ELEMENT_TYPES.contains(&name) => {
                element_type(attribute.int, what).map(ExprValue::DType)
            }
            AttributeType::Int => Ok(ExprValue::Int(attribute.int)),
            AttributeType::Float => Ok(ExprValue::Float(attribute.float.into())),
            AttributeType::Text => Ok(ExprValue::Text(String::from_utf8_lossy(&attribute.text).into())),
            AttributeType::Ints => list(attribute.ints.iter().map(|&number| ExprValue::Int(number))),
            AttributeType::Floats => list(attribute.floats.iter().map(|&number| ExprValue::Float(number.into()))),
            AttributeType::Other => Err(OnnxError::Type { what: what(), found: format!("number {}", attribute.kind) }),
        }
    }

    /// Lowers a node of a supported operator, and gives its outputs.
    pub fn call_operator(
        &mut self,
        node: &proto::NodeProto,
        inputs: &[Option<ValueId>],
        attributes: &Attributes<'_>,
        opset: i64,
    ) -> Result<Vec<ValueId>> {
        let function =
            function_name(node).and_then(|name| self.library.function(&name)).expect("the operators have been checked");
        let mut arguments = Vec::new();

        // Inputs that are left out at the end are not passed, so that an attribute can take their place.
        let given_count = inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let mut positional = function.parameters.iter().filter(|parameter| parameter.is_positional());
        for input in &inputs[..given_count] {
            let parameter = positional.next().map_or("", |parameter| parameter.name.text);
            let value = match input {
                Some(input) => self.input_argument(parameter, *input)?,
                None => ExprValue::None,
            };
            arguments.push(CallArgument { label: None, value });
        }

        let first_dtype = match inputs.first() {
            Some(&Some(first)) => ExprValue::DType(self.library.builder().ty(first).dtype),
            _ => ExprValue::None,
        };
        let output_count = ExprValue::Int(node.outputs.len() as i64);
        for (name, value) in
            [("opset", ExprValue::Int(opset)), ("outputs", output_count), ("element_type", first_dtype)]
        {
            if let Some(label) = find_parameter(function, name) {
                arguments.push(CallArgument { label: Some(label), value });
            }
        }

        for (name, attribute) in attributes {
            let Some(label) = find_parameter(function, name) else {
                return Err(OnnxError::Invalid(format!("the attribute {name:?} is not supported")));
            };
            let value = self.attribute_argument(node, name, attribute)?;
            arguments.push(CallArgument { label: Some(label), value });
        }

        let result = self.library.call(function, arguments).map_err(OnnxError::Invalid)?;
        let mut outputs = Vec::new();
        for leaf in result.leaves() {
            let ExprValue::Tensor(tensor) = leaf else {
                return Err(OnnxError::Invalid("an input is missing, or is given as an attribute".into()));
            };
            outputs.push(*tensor);
        }
        Ok(outputs)
    }
}
