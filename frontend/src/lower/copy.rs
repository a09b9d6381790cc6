//! Copies: values that equal another one, but are distinct from it for `grad`.
//!
//! A copy is a reshape that changes nothing, with a [`CustomGradient`]. In a `.tg` program none outlasts its entry's
//! elaboration, so the passes see no trace of them.

use super::Builder;
use super::value::Value;
use crate::diagnostics::Outcome;
use tg_autodiff::{CustomGradient, original};
use tg_ir::ids::ValueId;
use tg_ir::op::Op;

impl Builder {
    pub fn copy_with_gradient(&mut self, tensor: ValueId, gradient: CustomGradient) -> Outcome<ValueId> {
        let copy = self.derive(Op::Reshape, &[original(&self.graph, tensor)], self.shape(tensor))?;
        self.custom_gradients.insert(copy, gradient);
        Ok(copy)
    }

    pub fn copy(&mut self, tensor: ValueId) -> Outcome<ValueId> {
        self.copy_with_gradient(tensor, CustomGradient::Identity(tensor))
    }

    /// The result of an operation that began when the graph had `start` nodes, as a value that nothing else shares.
    pub fn fresh(&mut self, result: &Value, start: usize) -> Outcome<Value> {
        match *result {
            Value::Tensor(tensor) if tensor.index() < start || matches!(self.graph[tensor].op, Op::Constant(_)) => {
                self.copy(tensor).map(Value::Tensor)
            }
            _ => Ok(result.clone()),
        }
    }
}
