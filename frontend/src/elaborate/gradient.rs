//! `grad` and `stop_gradient`: the autodiff pass on trees of values, with its errors in the language's terms.

use super::Elaborator;
use crate::diagnostics::{EvalError, EvalResult, refuse};
use crate::lower::value::ExprValue;
use crate::lower::{EntryBuilder, too_many_nodes};
use tg_autodiff::{AutodiffError, CustomGradient};
use tg_ir::ids::ValueId;

/// The pass looks at about this many nodes in the time of one step.
const NODES_PER_STEP: usize = 4;

impl Elaborator<'_> {
    /// The gradient of `loss` with respect to each leaf of `x`. A leaf that it does not depend on gets zeros.
    pub(super) fn grad(&mut self, loss: &ExprValue, x: &ExprValue) -> EvalResult<ExprValue> {
        let ExprValue::Tensor(loss) = *loss else { return self.builder.expected("a scalar tensor for the loss", loss) };
        let wanted = self.float_leaves(x)?;
        // The backward pass walks from the loss back to the earliest leaf.
        let first = wanted.iter().min().map_or(0, |first| first.index());
        self.spend(loss.index().saturating_sub(first) / NODES_PER_STEP)?;
        let gradients = self.builder.backward(loss, &wanted).map_err(|error| self.explain(error, x))?;
        self.map_leaves(std::slice::from_ref(x), &mut |this, leaf| {
            let leaf = this.builder.tensor(&leaf[0])?;
            let gradient = match gradients.get(&leaf) {
                Some(&gradient) => gradient,
                None => this.builder.zeros(&this.builder.ty(leaf).clone())?,
            };
            // Several leaves may have the same node for a gradient, but each is a value of its own.
            this.builder.copy(gradient).map(ExprValue::Tensor)
        })
    }

    fn float_leaves(&self, x: &ExprValue) -> EvalResult<Vec<ValueId>> {
        let mut floats = Vec::new();
        for leaf in x.leaves() {
            let ExprValue::Tensor(tensor) = *leaf else {
                return self.builder.expected("tensors to differentiate by", leaf);
            };
            if self.builder.ty(tensor).dtype.is_float() {
                floats.push(tensor);
            }
        }
        if floats.is_empty() {
            refuse!(
                "{} holds no floats to differentiate by", self.builder.describe(x);
                "integers and bools have no gradient"
            );
        }
        Ok(floats)
    }

    fn explain(&self, error: AutodiffError, x: &ExprValue) -> EvalError {
        let mut message = error.to_string();
        let help = match error {
            AutodiffError::TooManyNodes => return too_many_nodes(),
            AutodiffError::LossNotFloat(_) => Some("integers and bools have no gradient"),
            AutodiffError::LossNotScalar(_) => Some("reduce it with `sum` or `mean`"),
            AutodiffError::SecondDerivativeOfAttention => {
                Some("for second derivatives, write attention with `softmax` and `@`")
            }
            AutodiffError::Independent => {
                message = format!("the loss does not depend on the current value of {}", self.builder.describe(x));
                Some(
                    "an assignment or an operation makes a new value, which an earlier loss has not used; \
                     and no gradient passes through `stop_gradient`, integers or bools",
                )
            }
            _ => None,
        };
        EvalError::fault(message, help.map(Into::into))
    }

    /// `y` with a custom gradient on each float tensor, which `gradient` makes from the corresponding leaf of `x`.
    pub(super) fn with_gradient(
        &mut self,
        y: &ExprValue,
        x: &ExprValue,
        gradient: impl Fn(&EntryBuilder, ValueId) -> EvalResult<CustomGradient>,
    ) -> EvalResult<ExprValue> {
        self.map_leaves(&[y.clone(), x.clone()], &mut |this, leaves| match *leaves {
            [ExprValue::Tensor(y), ExprValue::Tensor(x)] if this.builder.ty(y).dtype.is_float() => {
                let gradient = gradient(&this.builder, x)?;
                this.builder.copy_with_gradient(y, gradient).map(ExprValue::Tensor)
            }
            _ => {
                // Integers and literals have no gradient and pass through. Anything else is refused here.
                this.builder.dtype(&leaves[0])?;
                Ok(leaves[0].clone())
            }
        })
    }
}
