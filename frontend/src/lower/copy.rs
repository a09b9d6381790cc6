//! Copies: values that equal another one, but are distinct from it for `grad`.
//!
//! A copy is a reshape that changes nothing, with a [`CustomGradient`]. In a `.tg` program none outlasts its entry's
//! elaboration, so the passes see no trace of them.

use super::EntryBuilder;
use super::value::ExprValue;
use crate::diagnostics::EvalResult;
use tg_autodiff::{CustomGradient, original};
use tg_ir::ids::ValueId;
use tg_ir::op::Op;

impl EntryBuilder {
    pub fn copy_with_gradient(&mut self, tensor: ValueId, gradient: CustomGradient) -> EvalResult<ValueId> {
        let copy = self.derive(Op::Reshape, &[original(&self.graph, tensor)], self.shape(tensor))?;
        self.custom_gradients.insert(copy, gradient);
        Ok(copy)
    }

    pub fn copy(&mut self, tensor: ValueId) -> EvalResult<ValueId> {
        self.copy_with_gradient(tensor, CustomGradient::Identity(tensor))
    }

    /// The result of an operation that began at `first_new_node`, as a value that nothing else shares.
    pub fn fresh(&mut self, result: &ExprValue, first_new_node: usize) -> EvalResult<ExprValue> {
        match *result {
            ExprValue::Tensor(tensor)
                if tensor.index() < first_new_node || matches!(self.graph[tensor].op, Op::Constant(_)) =>
            {
                self.copy(tensor).map(ExprValue::Tensor)
            }
            _ => Ok(result.clone()),
        }
    }
}
