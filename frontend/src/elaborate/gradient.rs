//! `grad` and `stop_gradient`: the autodiff pass on trees of values, with its errors in the language's terms.

use super::Elaborator;
use crate::diagnostics::{Outcome, Stop, refuse};
use crate::lower::value::Value;
use crate::lower::{Builder, too_many_nodes};
use tg_autodiff::{AutodiffError, CustomGradient};
use tg_ir::ids::ValueId;

/// The pass looks at about this many nodes in the time of one step.
const NODES_PER_STEP: usize = 4;

impl Elaborator<'_> {
    pub(super) fn grad(&mut self, loss: &Value, x: &Value) -> Outcome<Value> {
        let Value::Tensor(loss) = *loss else { return self.build.expected("a scalar tensor for the loss", loss) };
        let wanted = self.float_leaves(x)?;
        let first = wanted.iter().min().map_or(0, |first| first.index());
        self.spend(loss.index().saturating_sub(first) / NODES_PER_STEP)?;
        let gradients = self.build.backward(loss, &wanted).map_err(|error| self.explain(error, x))?;
        self.map_leaves(std::slice::from_ref(x), &mut |this, leaf| {
            let leaf = this.build.tensor(&leaf[0])?;
            let gradient = match gradients.get(&leaf) {
                Some(&gradient) => gradient,
                None => this.build.zeros(&this.build.ty(leaf).clone())?,
            };
            this.build.copy(gradient).map(Value::Tensor)
        })
    }

    fn float_leaves(&self, x: &Value) -> Outcome<Vec<ValueId>> {
        let mut floats = Vec::new();
        for leaf in x.leaves() {
            let Value::Tensor(tensor) = *leaf else { return self.build.expected("tensors to differentiate by", leaf) };
            if self.build.ty(tensor).dtype.is_float() {
                floats.push(tensor);
            }
        }
        if floats.is_empty() {
            refuse!("{} holds no floats to differentiate by", self.build.describe(x); "integers and bools have no gradient");
        }
        Ok(floats)
    }

    fn explain(&self, error: AutodiffError, x: &Value) -> Stop {
        let mut message = error.to_string();
        let help = match error {
            AutodiffError::TooManyNodes => return too_many_nodes(),
            AutodiffError::LossNotFloat(_) => Some("integers and bools have no gradient"),
            AutodiffError::LossNotScalar(_) => Some("reduce it with `sum` or `mean`"),
            AutodiffError::SecondDerivativeOfAttention => {
                Some("for second derivatives, write attention with `softmax` and `@`")
            }
            AutodiffError::Independent => {
                message = format!("the loss does not depend on the current value of {}", self.build.describe(x));
                Some(
                    "an assignment or an operation makes a new value, which an earlier loss has not used; \
                     and no gradient passes through `stop_gradient`, integers or bools",
                )
            }
            _ => None,
        };
        Stop::fault(message, help.map(Into::into))
    }

    /// `y` with a custom gradient on each float tensor, which `gradient` makes from the corresponding leaf of `x`.
    pub(super) fn with_gradient(
        &mut self,
        y: &Value,
        x: &Value,
        gradient: impl Fn(&Builder, ValueId) -> Outcome<CustomGradient>,
    ) -> Outcome<Value> {
        self.map_leaves(&[y.clone(), x.clone()], &mut |this, leaves| match *leaves {
            [Value::Tensor(y), Value::Tensor(x)] if this.build.ty(y).dtype.is_float() => {
                let gradient = gradient(&this.build, x)?;
                this.build.copy_with_gradient(y, gradient).map(Value::Tensor)
            }
            _ => this.build.dtype(&leaves[0]).map(|_| leaves[0].clone()),
        })
    }
}
