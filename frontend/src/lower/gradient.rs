//! Calls the autodiff pass on the graph that is being built.

use super::EntryBuilder;
use super::value::ExprValue;
use crate::diagnostics::{EvalError, EvalResult};
use crate::limits;
use rustc_hash::FxHashMap;
use tg_autodiff::{AutodiffError, Composite, Request};
use tg_ir::ids::ValueId;
use tg_ir::microbatch::Phase;
use tg_ir::types::TensorType;

impl EntryBuilder {
    /// Appends the backward pass. What follows it is the update.
    pub fn backward(
        &mut self,
        loss: ValueId,
        with_respect_to: &[ValueId],
    ) -> Result<FxHashMap<ValueId, ValueId>, AutodiffError> {
        let before = self.graph.len();
        let most_nodes = limits::NODES.saturating_sub(self.nodes);
        let request = Request { loss, with_respect_to, origin: self.origin, most_nodes };
        let gradients = tg_autodiff::backward(&mut self.graph, &mut self.custom_gradients, &request);
        self.nodes += self.graph.len() - before;
        self.phase = Phase::Update;
        gradients
    }

    pub fn zeros(&mut self, ty: &TensorType) -> EvalResult<ValueId> {
        let zero = self.cast(&ExprValue::Int(0), ty.dtype)?;
        self.broadcast(zero, &ty.shape)
    }

    fn number(&self, value: &ExprValue) -> EvalResult<f64> {
        match value.literal() {
            Some((number, _)) => Ok(number.as_f64()),
            None => self.expected("a constant number", value),
        }
    }

    /// The function of `x` that the library's `_composite` names, with what it saves.
    pub fn composite(&self, name: &str, x: ValueId, saved: &[ExprValue]) -> EvalResult<Composite> {
        Ok(match (name, saved) {
            ("relu", []) => Composite::Relu,
            ("sigmoid", []) => Composite::Sigmoid,
            ("silu", []) => Composite::Silu,
            ("softplus", []) => Composite::Softplus,
            ("log1p", []) => Composite::Log1p,
            ("expm1", []) => Composite::Expm1,
            ("elu", [alpha, width]) => Composite::Elu { alpha: self.number(alpha)?, width: self.number(width)? },
            ("gelu", [tanh]) => Composite::Gelu { is_tanh_approximation: self.truth(tanh, "`tanh`")? },
            ("softmax", [axis]) => Composite::Softmax { axes: self.sorted_axes(x, axis)? },
            ("log_softmax", [axis]) => Composite::LogSoftmax { axes: self.sorted_axes(x, axis)? },
            (
                "cross_entropy",
                &[ExprValue::Tensor(shifted), ExprValue::Tensor(log_sum_exp), ExprValue::Tensor(classes)],
            ) => Composite::CrossEntropy { shifted, log_sum_exp, classes },
            ("normalise", &[ExprValue::Tensor(inverse_deviation), ExprValue::Bool(is_centred)]) => {
                Composite::Normalise { inverse_deviation, is_centred }
            }
            ("max_pool", [ExprValue::Tensor(input), axes]) => {
                Composite::MaxPool { input: *input, axes: self.sorted_axes(x, axes)? }
            }
            _ => return Err(EvalError::fault(format!("`{name}` is no function with a gradient of its own"), None)),
        })
    }
}
