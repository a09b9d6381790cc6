//! Calls the `.tg` function of an operator.
//!
//! Arguments are passed under their names in PyTorch's schema. A function may ask for these as well:
//!
//! | Parameter | Gets |
//! | --- | --- |
//! | `t`, `extents` | The element type and the shape of the first result, as PyTorch recorded them |
//! | `all_extents` | The shape of each result |
//! | `spatial_rank` | The number in a name such as `max_pool2d` |
//! | `seed` | A seed that no other node has, and no other call |
//! | `own_offset` | Where the first argument starts in its storage, or `None` if it is not contiguous |
//!
//! Casting operands to `t` is all that type promotion and autocast then need.

use super::error::{PytorchError, Result, invalid};
use super::importer::{Binding, Importer, Scope};
use super::operator::{IMPLICIT_PARAMETERS, Operator, spatial_rank};
use super::schema::{Argument, Node};
use crate::lower::value::ExprValue;
use crate::syntax::ast::CallArgument;
use tg_ir::ids::ValueId;
use tg_ir::types::TensorType;

/// An operator with its arguments. The first is the one that a view is of.
#[derive(Clone)]
pub struct OperatorCall<'a> {
    pub operator: Operator<'a>,
    pub arguments: Vec<(String, ExprValue)>,
}

fn shape_constant(ty: &TensorType) -> Result<ExprValue> {
    Ok(ExprValue::list(ty.shape.iter().map(|&size| ExprValue::Int(size as i64)))?)
}

fn list(items: impl Iterator<Item = Result<ExprValue>>) -> Result<ExprValue> {
    Ok(ExprValue::list(items.collect::<Result<Vec<_>>>()?)?)
}

impl<'a> Importer<'a> {
    pub fn prepare_call(
        &mut self,
        operator: Operator<'a>,
        node: &Node,
        results: &[TensorType],
        scope: &Scope<'_>,
    ) -> Result<OperatorCall<'a>> {
        let mut arguments = Vec::new();
        for input in node.inputs.iter().filter(|input| operator.parameter(&input.name).is_some()) {
            arguments.push((input.name.clone(), self.argument(&input.arg, scope)?));
        }
        for name in IMPLICIT_PARAMETERS.into_iter().filter(|name| operator.parameter(name).is_some()) {
            let value = match (name, results.first()) {
                ("t", Some(first)) => ExprValue::DType(first.dtype),
                ("extents", Some(first)) => shape_constant(first)?,
                ("all_extents", _) => list(results.iter().map(shape_constant))?,
                ("spatial_rank", _) if let Some(rank) = spatial_rank(node) => ExprValue::Int(rank as i64),
                ("seed", _) => self.next_seed()?,
                ("own_offset", _) => {
                    let offset = self.tensors.dense_offset(scope.first_tensor(node)?);
                    offset.map_or(ExprValue::None, |offset| ExprValue::Int(offset as i64))
                }
                _ => return invalid("it has no result"),
            };
            arguments.push((name.into(), value));
        }
        Ok(OperatorCall { operator, arguments })
    }

    pub fn argument(&mut self, argument: &Argument, scope: &Scope<'_>) -> Result<ExprValue> {
        match argument {
            Argument::None(_) => Ok(ExprValue::None),
            Argument::Tensor(tensor) => self.named_value(&tensor.name, scope),
            Argument::Symbol(name) => self.named_value(name, scope),
            Argument::Tensors(tensors) => list(tensors.iter().map(|tensor| self.named_value(&tensor.name, scope))),
            Argument::Int(number) => Ok(ExprValue::Int(*number)),
            Argument::Ints(numbers) => list(numbers.iter().map(|&number| Ok(ExprValue::Int(number)))),
            Argument::Float(number) => number.value().map(ExprValue::Float),
            Argument::Floats(numbers) => list(numbers.iter().map(|number| number.value().map(ExprValue::Float))),
            Argument::Bool(truth) => Ok(ExprValue::Bool(*truth)),
            Argument::Bools(truths) => list(truths.iter().map(|&truth| Ok(ExprValue::Bool(truth)))),
            Argument::Text(text) => Ok(ExprValue::Text(text.as_str().into())),
            Argument::Wrapped(inner) => self.argument(inner, scope),
            Argument::List(items) => list(items.iter().map(|item| self.argument(item, scope))),
            Argument::Graph(_) | Argument::Other(_) => invalid("an argument is of a kind that is not supported"),
        }
    }

    fn named_value(&mut self, name: &str, scope: &Scope<'_>) -> Result<ExprValue> {
        match scope.binding(name)? {
            Binding::Tensor(tensor) => self.read(tensor).map(ExprValue::Tensor),
            Binding::Size(size) => Ok(ExprValue::Int(size)),
        }
    }

    /// Gives the leaves of the result. Arguments that the function does not name are left out.
    pub fn invoke(&mut self, call: &OperatorCall<'a>) -> Result<Vec<ExprValue>> {
        let mut arguments = Vec::new();
        for (name, value) in &call.arguments {
            if let Some(label) = call.operator.parameter(name) {
                arguments.push(CallArgument { label: Some(label), value: value.clone() });
            }
        }
        let result = self.library.call(call.operator.function, arguments).map_err(PytorchError::Invalid)?;
        Ok(result.leaves().into_iter().filter(|leaf| **leaf != ExprValue::Nothing).cloned().collect())
    }

    /// Calls a function of the library that is no operator.
    pub fn call_function(&mut self, name: &str, arguments: Vec<ExprValue>) -> Result<ExprValue> {
        let function = self.library.function(name).expect("the library has the function");
        let arguments = arguments.into_iter().map(|value| CallArgument { label: None, value }).collect();
        self.library.call(function, arguments).map_err(PytorchError::Invalid)
    }

    /// The same, for a function from tensors to a tensor.
    pub fn call_on_tensors(&mut self, name: &str, tensors: &[ValueId]) -> Result<ValueId> {
        let result = self.call_function(name, tensors.iter().copied().map(ExprValue::Tensor).collect())?;
        Ok(self.library.builder().tensor(&result)?)
    }

    /// A function's result in the type that PyTorch gives it. A tensor of one element may have any rank.
    pub fn conformed(&mut self, result: &ExprValue, ty: &TensorType) -> Result<ValueId> {
        let builder = self.library.builder();
        let value = match *result {
            ExprValue::Tensor(value) if builder.ty(value).dtype == ty.dtype => value,
            _ => builder.cast(result, ty.dtype)?,
        };
        match builder.ty(value) {
            found if found == ty => Ok(value),
            found if found.elements() == 1 && ty.elements() == 1 => {
                Ok(builder.reshape_to(value, &shape_constant(ty)?)?)
            }
            found => invalid(format!("this form is not supported: it gives {found} here, and {ty} in PyTorch")),
        }
    }
}
